//! Hands out kernels for one GPU. Each is compiled once, however many layers ask for it.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
};

use rayon::prelude::*;

use super::{Gpu, Launch, Ledger, Source, Stream, function::Function};
use crate::error::Result;

/// Which instructions the matmuls and attention use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelSet {
    /// `wgmma` and bulk copies.
    Hopper,
    /// `mma.sync` attention, and cuBLASLt for every dense matmul.
    Portable,
}

pub struct Loader {
    pub gpu: Gpu,
    pub kernel_set: KernelSet,
    cache: Option<PathBuf>,
    dependent_launch: bool,
    requested: Mutex<HashMap<String, Kernel>>,
}

impl Loader {
    /// Compiled kernels are kept in the folder `cache`.
    pub fn new(
        gpu: &Gpu,
        kernel_set: KernelSet,
        cache: Option<PathBuf>,
        dependent_launch: bool,
    ) -> Self {
        let dependent_launch = dependent_launch && gpu.capability >= 90;
        Self { gpu: gpu.clone(), kernel_set, cache, dependent_launch, requested: Mutex::default() }
    }

    /// For a kernel that calls `wait_for_inputs`, and so may start before the one ahead has ended.
    pub fn overlapping(&self, source: Source) -> Kernel {
        self.request(source, self.dependent_launch)
    }

    /// For a kernel that starts only when everything before it has ended.
    pub fn ordered(&self, source: Source) -> Kernel {
        self.request(source, false)
    }

    fn request(&self, source: Source, overlaps: bool) -> Kernel {
        let mut requested = self.requested.lock().expect("a request does not panic");
        let kernel = requested.entry(format!("{source} {overlaps}")).or_insert_with(|| {
            let (gpu, cache, function) = (self.gpu.clone(), self.cache.clone(), OnceLock::new());
            Kernel(Arc::new(Requested { gpu, source, cache, overlaps, function }))
        });
        kernel.clone()
    }

    /// Loads, on all cores, every kernel that has been asked for, so that no step waits for one.
    pub fn load_all(&self) -> Result<()> {
        if Ledger::is_rehearsing() {
            return Ok(());
        }
        let requested = self.requested.lock().expect("a request does not panic");
        let kernels: Vec<_> = requested.values().cloned().collect();
        drop(requested);
        kernels.par_iter().with_max_len(1).try_for_each(|kernel| kernel.function().map(drop))
    }
}

/// It is loaded by [`Loader::load_all`], or else at its first launch.
#[derive(Clone)]
pub struct Kernel(Arc<Requested>);

struct Requested {
    gpu: Gpu,
    source: Source,
    cache: Option<PathBuf>,
    overlaps: bool,
    function: OnceLock<Function>,
}

impl Kernel {
    /// `args` must be the kernel's own `Args`.
    pub fn launch<Args>(&self, stream: &Stream, launch: Launch, args: &Args) -> Result<()> {
        if Ledger::is_rehearsing() {
            return Ok(());
        }
        self.function()?.launch(stream, launch, args)
    }

    fn function(&self) -> Result<&Function> {
        let Requested { gpu, source, cache, overlaps, function } = &*self.0;
        if let Some(function) = function.get() {
            return Ok(function);
        }
        let cubin = source.cubin(gpu.capability, cache.as_deref())?;
        gpu.bind()?;
        let loaded = Function::load(gpu, &cubin, source.entry(), *overlaps)?;
        Ok(function.get_or_init(|| loaded))
    }
}
