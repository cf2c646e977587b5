//! Runs PyTorch's compiled packages (`.pt2`, from AOTInductor) in child processes.
//! Invariant: neither libtorch nor a package is ever loaded into the server's own process.

mod tensor;

pub use tensor::{DataType, Tensor};

/// Runs a package for the parent process, and exits when that process has gone.
pub fn run_child() -> ! {
    unimplemented!()
}
