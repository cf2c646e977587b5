//! Hands out the tensors of a folder by name, and records which were taken.

mod bytes;
#[allow(unsafe_code)]
mod mapped;
mod shards;
#[allow(unsafe_code)]
mod sigbus;
mod stored;
mod tensor;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use safetensors::Dtype;

use self::stored::Stored;
pub(crate) use self::tensor::Array;
pub use self::{
    mapped::MappedFiles,
    shards::WeightFiles,
    tensor::{DType, Tensor},
};
use crate::{
    Fp8Weight, ModelError, Result, Weight,
    quant::{Quantization, Scales},
};

/// What follows a weight's name in that of its scales. Despite its name, the second multiplies too.
const SCALE_SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];

pub(crate) struct Checkpoint {
    folder: PathBuf,
    files: MappedFiles,
    quantization: Option<Quantization>,
    /// The tensors that nobody has taken yet.
    unused: RefCell<BTreeMap<String, Stored>>,
    /// What was taken, in order. The fingerprint is a hash of this.
    record: RefCell<Vec<Weight>>,
}

impl Checkpoint {
    pub fn open(folder: &Path, quantization: Option<Quantization>) -> Result<Self> {
        let (files, tensors) = WeightFiles::find(folder)?.open(folder)?;
        let (unused, record) = (tensors.into(), RefCell::default());
        Ok(Self { folder: folder.into(), files, quantization, unused, record })
    }

    pub fn files(&self) -> MappedFiles {
        self.files.clone()
    }

    pub fn has(&self, name: &str) -> bool {
        self.unused.borrow().contains_key(name)
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.unused.borrow().keys().any(|name| name.starts_with(prefix))
    }

    /// Takes a tensor that cannot be quantized.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.remove(name)?.tensor(shape)?;
        self.record(Weight::Dense(tensor.clone()));
        Ok(tensor)
    }

    /// Takes a matrix, with its scales if it is quantized.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        Ok(self.record(self.unrecorded_weight(name, shape)?))
    }

    /// For a tensor that checkpoints store in several ways. The caller must [`Self::record`] the
    /// parts that it uses, so that all those ways have one fingerprint.
    pub fn unrecorded_weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let stored = self.remove(name)?;
        match (stored.dtype, self.quantization) {
            (Dtype::F8_E4M3, Some(quantization)) => Ok(Weight::Fp8(Fp8Weight {
                array: stored.array(shape)?,
                scales: self.scales(name, shape, quantization)?,
            })),
            (Dtype::F8_E4M3, None) => {
                Err(stored.wrong_type("it needs a `quantization_config` in config.json"))
            }
            _ => stored.tensor(shape).map(Weight::Dense),
        }
    }

    pub fn record(&self, weight: Weight) -> Weight {
        self.record.borrow_mut().push(weight.clone());
        weight
    }

    fn scales(&self, weight: &str, shape: &[usize], quantization: Quantization) -> Result<Scales> {
        let [usual, other] = SCALE_SUFFIXES.map(|suffix| format!("{weight}{suffix}"));
        let stored = self.remove(if self.has(&other) { &other } else { &usual })?;
        let found = stored.shape();
        let block = Scales::block_for(shape, found, quantization.block);
        let Some((block, &matrix)) = block.zip(shape.last_chunk()) else {
            return Err(stored.invalid(format!(
                "is {found:?}, which for a weight of {shape:?} is neither one scale, nor one for \
                 each row, nor one for each block that config.json declares"
            )));
        };
        let grid = stored.tensor(found)?.to_f32();
        if let Some(scale) = grid.iter().find(|scale| !(0.0..=f32::MAX).contains(*scale)) {
            let problem = format!("holds the scale {scale}; quantize the model again");
            return Err(stored.invalid(problem));
        }
        Ok(Scales { grid: grid.into(), block, matrix, first_row: 0 })
    }

    /// Takes a scale that was calibrated for an activation, if there is one. Where each head has
    /// its own, the largest is safe for all. Most settings never use these, so they are no part of
    /// the fingerprint, and a senseless one is passed over.
    pub fn calibration(&self, name: &str) -> Option<f32> {
        let stored = self.unused.borrow_mut().remove(name)?;
        let values = stored.tensor(stored.shape()).map(|x| x.to_f32()).unwrap_or_default();
        let sound = values.iter().all(|&x| x > 0.0 && x.is_normal());
        let scale = values.into_iter().reduce(f32::max).filter(|_| sound);
        if scale.is_none() {
            tracing::warn!("ignoring `{name}`, which does not hold a scale above 0");
        }
        scale
    }

    pub fn integers(&self, name: &str, len: usize) -> Result<Vec<i64>> {
        self.remove(name)?.integers(len)
    }

    fn remove(&self, name: &str) -> Result<Stored> {
        self.unused.borrow_mut().remove(name).ok_or_else(|| {
            let problem = format!("the weights lack the tensor `{name}`, which config.json needs");
            ModelError::invalid(&self.folder, problem)
        })
    }

    /// Lets the tensors whose names start with `prefix` go unused.
    pub fn discard(&self, prefix: &str) {
        self.unused.borrow_mut().retain(|name, _| !name.starts_with(prefix));
    }

    /// Returns the record. A tensor that was never taken is refused if its name starts with one of
    /// `modules`, since whoever saved it there computes with it. Others belong to something else,
    /// such as a vision tower or a trainer's value head, and are left aside.
    pub fn finish(self, modules: &[String]) -> Result<Vec<Weight>> {
        let mut aside = BTreeSet::new();
        let quantized = self.quantization.is_some();
        for (name, stored) in self.unused.into_inner() {
            if stored.is_derived() || quantized && stored.is_idle_in_fp8() {
                continue;
            }
            if modules.iter().any(|module| name.starts_with(module)) {
                return Err(stored.has_no_place());
            }
            aside.insert(name.split('.').take(2).collect::<Vec<_>>().join("."));
        }
        if !aside.is_empty() {
            tracing::info!("leaving aside tensors that are not the text model's: {aside:?}");
        }
        Ok(self.record.into_inner())
    }
}
