//! A package's own C interface, from `torch/csrc/inductor/aoti_runtime/interface.h`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use memmap2::Mmap;

use super::torch::{Handle, Raw, Torch, functions};
use crate::protocol::{Load, Loaded};

type Opaque = *mut c_void;

functions! {
    struct Interface in "AOTInductorModelContainer" {
        create = "CreateWithDevice" (*mut Opaque, usize, *const c_char, *const c_char);
        call_spec = "GetCallSpec" (Opaque, *mut *const c_char, *mut *const c_char);
        input_count = "GetNumInputs" (Opaque, *mut usize);
        output_count = "GetNumOutputs" (Opaque, *mut usize);
        run = "Run" (Opaque, *mut Raw, usize, *mut Raw, usize, Opaque, Opaque);
    }
}

functions! {
    struct Weights in "AOTInductorModel" {
        update = "UpdateConstantsFromBlob" (Opaque, *const u8);
    }
}

/// A loaded model, which lives until the process exits.
pub struct Container {
    torch: &'static Torch,
    interface: Interface,
    raw: Opaque,
    output_count: usize,
}

impl Container {
    pub fn load(torch: &'static Torch, load: &Load) -> Result<Self> {
        // SAFETY: the operator chose this package, and this process exists to run it.
        let library = unsafe { Library::open(Some(&load.library), RTLD_NOW | RTLD_LOCAL) };
        let library = library.with_context(|| {
            format!(
                "it does not link with {}; serve it with the version of torch that exported it, \
                 and with a TMPDIR that allows programs",
                load.libtorch.display()
            )
        })?;
        let library: &Library = Box::leak(Box::new(library));
        let interface = Interface::find(library).context("another version of torch made it")?;
        let device = CString::new(load.device.to_string())?;
        let kernels = CString::new(load.kernels.as_os_str().as_bytes())?;
        let (mut raw, mut output_count) = (ptr::null_mut(), 0);
        // SAFETY: the strings end in zero and are copied. `raw` is used only if it was created.
        let is_created = unsafe {
            (interface.create)(&mut raw, 1, device.as_ptr(), kernels.as_ptr()) == 0
                && (interface.output_count)(raw, &mut output_count) == 0
        };
        ensure!(is_created, "it cannot be loaded on {}", load.device);
        let container = Self { torch, interface, raw, output_count };
        if let Some(weights) = &load.weights {
            container.load_weights(library, weights)?;
        }
        Ok(container)
    }

    fn load_weights(&self, library: &'static Library, path: &Path) -> Result<()> {
        let update = Weights::find(library)?.update;
        // SAFETY: the file is the server's own copy, which nothing changes. It stays mapped, since
        // a model on the CPU may use it in place.
        let code = unsafe {
            update(self.raw, Box::leak(Box::new(Mmap::map(&File::open(path)?)?)).as_ptr())
        };
        ensure!(code == 0, "its weights cannot be loaded");
        Ok(())
    }

    pub fn describe(&self) -> Result<Loaded> {
        let (mut inputs, mut outputs, mut input_count) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the container is alive, and lends two strings that end in zero.
        let [input_spec, output_spec] = unsafe {
            let is_described = (self.interface.call_spec)(self.raw, &mut inputs, &mut outputs) == 0
                && (self.interface.input_count)(self.raw, &mut input_count) == 0;
            ensure!(is_described, "it does not describe its arguments");
            [inputs, outputs].map(|spec| CStr::from_ptr(spec).to_string_lossy().into_owned())
        };
        Ok(Loaded { input_spec, output_spec, input_count, output_count: self.output_count })
    }

    /// On a GPU it uses the default stream, as torch's copies do.
    pub fn run(&self, inputs: Vec<Handle>) -> Result<Vec<Option<Handle>>> {
        let mut inputs = Vec::from_iter(inputs.into_iter().map(Handle::into_raw));
        let mut outputs = vec![ptr::null_mut(); self.output_count];
        let (stream, proxy_executor) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the server has checked the inputs' number, types and shapes. The package sets those
        // that it takes to null, and whatever is left in either list is ours.
        let (code, outputs) = unsafe {
            let (taken, given) = (inputs.as_mut_ptr(), outputs.as_mut_ptr());
            let run = self.interface.run;
            let code =
                run(self.raw, taken, inputs.len(), given, outputs.len(), stream, proxy_executor);
            inputs.into_iter().for_each(|raw| drop(self.torch.own(raw)));
            (code, outputs.into_iter().map(|raw| self.torch.own(raw)).collect())
        };
        ensure!(code == 0, "the model failed");
        Ok(outputs)
    }
}
