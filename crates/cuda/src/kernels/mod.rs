//! Loads the kernels of `kernels/` for one GPU.

mod shape;
mod sources;

use std::path::Path;

use rayon::prelude::*;

pub use self::{
    shape::{Fp8, Shape},
    sources::*,
};
use crate::{
    compile::Source,
    driver::{Gpu, Kernel},
    error::Result,
};

/// Which instructions the products and attention use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `wgmma` and bulk copies.
    Hopper,
    /// `mma.sync` attention, and cuBLASLt for every product.
    Portable,
}

/// Turns sources into kernels for one GPU, from any thread.
#[derive(Clone, Copy)]
pub struct Loader<'a> {
    pub gpu: &'a Gpu,
    pub family: Family,
    pub cache: Option<&'a Path>,
    pub dependent_launch: bool,
}

impl Loader<'_> {
    /// Compiles whatever the cache lacks on all cores. A failure shows when the kernel is loaded.
    pub fn warm_cache(&self, shape: Shape, fp8_weights: bool) {
        if self.cache.is_some() {
            common(shape, self.family, fp8_weights).into_par_iter().for_each(|source| {
                let _ = source.cubin(self.gpu.capability, self.cache);
            });
        }
    }

    /// For a kernel that calls `wait_for_inputs`.
    pub fn overlapping(&self, source: Source) -> Result<Kernel> {
        self.load(source, self.dependent_launch && self.gpu.capability >= 90)
    }

    /// For a kernel that starts only when everything before it has ended.
    pub fn ordered(&self, source: Source) -> Result<Kernel> {
        self.load(source, false)
    }

    fn load(&self, source: Source, overlaps: bool) -> Result<Kernel> {
        let cubin = source.cubin(self.gpu.capability, self.cache)?;
        self.gpu.bind()?;
        Kernel::load(self.gpu, &cubin, source.entry, overlaps)
    }
}
