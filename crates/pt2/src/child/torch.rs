//! libtorch's C interface to tensors, from `torch/csrc/inductor/aoti_torch/c/shim.h`.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::{DataType, Device};

/// An `AtenTensorHandle`.
pub type Raw = *mut c_void;

/// Declares a struct of C functions, each of which returns 0 on success. A function's symbol is
/// `$prefix` followed by what stands after `=`.
macro_rules! functions {
    (struct $name:ident in $prefix:literal { $($field:ident = $symbol:literal ($($argument:ty),*);)* }) => {
        struct $name {
            $($field: unsafe extern "C" fn($($argument),*) -> i32,)*
        }

        impl $name {
            fn find(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of torch's headers, and the library stays loaded.
                unsafe { Ok(Self { $($field: *library.get(concat!($prefix, $symbol))?,)* }) }
            }
        }
    };
}
pub(super) use functions;

functions! {
    struct Shim in "aoti_torch_" {
        empty = "empty_strided" (i64, *const i64, *const i64, i32, i32, i32, *mut Raw);
        view = "create_tensor_from_blob" (*mut u8, i64, *const i64, *const i64, i64, i32, i32, i32, *mut Raw);
        copy = "copy_" (Raw, Raw, i32);
        rank = "get_dim" (Raw, *mut i64);
        sizes = "get_sizes" (Raw, *mut *const i64);
        dtype = "get_dtype" (Raw, *mut i32);
        delete = "delete_tensor_object" (Raw);
    }
}

pub struct Torch(Shim);

impl Torch {
    pub fn load(path: &Path, device: Device) -> Result<&'static Self> {
        let name = path.display();
        // SAFETY: the operator chose this library, and this process exists to run it.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) };
        let library: &Library =
            Box::leak(Box::new(library.with_context(|| format!("cannot load {name}"))?));
        // SAFETY: the symbol is not used.
        let has_cuda = unsafe { library.get::<Raw>("aoti_torch_create_cuda_guard") }.is_ok();
        ensure!(device == Device::Cpu || has_cuda, "{name} was built without CUDA");
        let shim = Shim::find(library).with_context(|| format!("{name} is too old"))?;
        Ok(Box::leak(Box::new(Self(shim))))
    }

    pub fn empty(
        &'static self,
        datatype: DataType,
        shape: &[usize],
        device: Device,
    ) -> Result<Handle> {
        let (rank, sizes, strides) = contiguous(shape);
        let (dtype, (kind, index)) = (datatype.scalar_type(), numbers(device));
        let (sizes, strides, mut raw) = (sizes.as_ptr(), strides.as_ptr(), ptr::null_mut());
        // SAFETY: `sizes` and `strides` have `rank` entries.
        let code = unsafe { (self.0.empty)(rank, sizes, strides, dtype, kind, index, &mut raw) };
        ensure!(code == 0, "cannot allocate a tensor on {device}");
        Ok(Handle { torch: self, raw })
    }

    /// # Safety
    /// `data` holds a tensor of this type and shape for as long as torch uses it.
    pub unsafe fn view(
        &'static self,
        data: *mut u8,
        datatype: DataType,
        shape: &[usize],
    ) -> Result<Handle> {
        let (rank, sizes, strides) = contiguous(shape);
        let (dtype, (kind, index)) = (datatype.scalar_type(), numbers(Device::Cpu));
        let (sizes, strides, mut raw) = (sizes.as_ptr(), strides.as_ptr(), ptr::null_mut());
        // SAFETY: `sizes` and `strides` have `rank` entries, and the caller vouches for `data`.
        let code =
            unsafe { (self.0.view)(data, rank, sizes, strides, 0, dtype, kind, index, &mut raw) };
        ensure!(code == 0, "cannot make a tensor");
        Ok(Handle { torch: self, raw })
    }

    /// # Safety
    /// `raw` is null, or a tensor that nothing else will delete.
    pub unsafe fn own(&'static self, raw: Raw) -> Option<Handle> {
        (!raw.is_null()).then(|| Handle { torch: self, raw })
    }
}

/// The rank, sizes and strides of a row-major tensor.
fn contiguous(shape: &[usize]) -> (i64, Vec<i64>, Vec<i64>) {
    let sizes = Vec::from_iter(shape.iter().map(|&size| size as i64));
    let strides = (1..=sizes.len()).map(|next| sizes[next..].iter().product()).collect();
    (sizes.len() as i64, sizes, strides)
}

/// torch's `DeviceType` and index.
fn numbers(device: Device) -> (i32, i32) {
    match device {
        Device::Cpu => (0, -1),
        Device::Cuda(index) => (1, index as i32),
    }
}

/// Owns a reference to one of torch's tensors.
pub struct Handle {
    torch: &'static Torch,
    raw: Raw,
}

impl Handle {
    pub fn into_raw(self) -> Raw {
        ManuallyDrop::new(self).raw
    }

    /// `source` may have any strides, and be on any device. The copy is complete on return.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        // SAFETY: both tensors are alive.
        let code = unsafe { (self.torch.0.copy)(self.raw, source.raw, 0) };
        ensure!(code == 0, "cannot copy a tensor");
        Ok(())
    }

    pub fn datatype(&self) -> Result<DataType> {
        let mut number = -1;
        // SAFETY: the tensor is alive.
        unsafe { (self.torch.0.dtype)(self.raw, &mut number) };
        DataType::from_scalar_type(number).context("an output has a type that KServe lacks")
    }

    pub fn shape(&self) -> Result<Vec<usize>> {
        let (shim, mut rank, mut sizes) = (&self.torch.0, 0, ptr::null());
        // SAFETY: the tensor is alive, and lends its `rank` sizes.
        let sizes = unsafe {
            let codes = [(shim.rank)(self.raw, &mut rank), (shim.sizes)(self.raw, &mut sizes)];
            ensure!(codes == [0, 0], "an output has no shape");
            if rank == 0 { &[] } else { slice::from_raw_parts(sizes, rank as usize) }
        };
        Ok(sizes.iter().map(|&size| size as usize).collect())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe { (self.torch.0.delete)(self.raw) };
    }
}
