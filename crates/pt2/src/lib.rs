//! Runs PyTorch's compiled packages (`.pt2`, from AOTInductor) in child processes.
//! Invariant: neither libtorch nor a package is ever loaded into the server's own process.

mod call_spec;
#[allow(unsafe_code)]
mod child;
#[allow(unsafe_code)]
mod device;
mod libtorch;
mod openmp;
mod package;
mod process;
#[allow(unsafe_code)]
mod protocol;
mod scratch;
mod signature;
mod tensor;

pub use call_spec::CallSpec;
pub use child::run_child;
pub use device::{Device, DeviceKind, gpu_count};
pub use libtorch::find_libtorch;
pub use package::Package;
pub use process::{Input, Lane, Launch, Process, RunError, Timings};
pub use signature::{Axis, Parameter, Size};
pub use tensor::{DataType, Tensor};
