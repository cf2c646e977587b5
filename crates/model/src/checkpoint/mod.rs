//! Hands out the tensors of a folder by name, and records which were taken.

mod bytes;
#[allow(unsafe_code)]
mod mapped;
#[allow(unsafe_code)]
mod memory;
mod shards;
#[allow(unsafe_code)]
mod sigbus;
mod stored;
mod tensor;
mod tensors;
mod trained;
mod transposed;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use safetensors::Dtype;

pub(crate) use self::{
    bytes::Bytes, shards::open_file, stored::Stored, tensor::Array, trained::check_trained,
};
pub use self::{
    mapped::MappedFiles,
    shards::WeightFiles,
    tensor::{DType, Tensor},
    tensors::{SentTensor, Tensors},
    transposed::TransposedWeight,
};
use crate::{Fp8Weight, ModelError, QuantMethod, Result, Weight, quant::Quantization};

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
    /// `declared` is what `config.json` says.
    pub fn open(folder: &Path, declared: Option<&Quantization>) -> Result<Self> {
        Self::over(folder, &Tensors::map(folder)?, declared)
    }

    /// With `tensors` in place of the folder's.
    pub fn over(folder: &Path, tensors: &Tensors, declared: Option<&Quantization>) -> Result<Self> {
        let (files, tensors) = (tensors.files.clone(), BTreeMap::clone(&tensors.stored));
        let quantization = match declared {
            None if tensors.values().any(Stored::is_quantized) => {
                Quantization::read_beside(folder)?
            }
            declared => declared.cloned(),
        };
        let (unused, record) = (tensors.into(), RefCell::default());
        Ok(Self { folder: folder.into(), files, quantization, unused, record })
    }

    pub fn quant_method(&self) -> Option<QuantMethod> {
        self.quantization.as_ref().map(|quantization| quantization.method)
    }

    pub fn files(&self) -> MappedFiles {
        self.files.clone()
    }

    pub fn has(&self, name: &str) -> bool {
        self.unused.borrow().contains_key(name)
    }

    pub fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.unused.borrow().get(name).is_some_and(|stored| stored.shape() == shape)
    }

    /// Whether there is a matrix of this name, in any format.
    pub fn has_weight(&self, name: &str) -> bool {
        self.has(name) || self.packed_under(name).is_some()
    }

    /// The tensor that has the codes of the matrix `name`, if it has another name.
    fn packed_under(&self, name: &str) -> Option<String> {
        let names = Quantization::code_names(name.strip_suffix(".weight")?);
        names.into_iter().find(|name| self.has(name))
    }

    /// `None` if there is no such tensor.
    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        self.unused.borrow().get(name).map(|stored| stored.dtype)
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
        if let (Some(declared), Some(module), &[outputs, inputs]) =
            (&self.quantization, name.strip_suffix(".weight"), shape)
            && let Some(packed) = declared.take_packed(self, module, [outputs, inputs])?
        {
            return Ok(Weight::Packed(packed));
        }
        let stored = self.remove(&self.packed_under(name).unwrap_or_else(|| name.into()))?;
        match (stored.dtype, &self.quantization) {
            (Dtype::F8_E4M3, Some(declared)) if stored.name == name => {
                Fp8Weight::take(self, declared, &stored, shape).map(Weight::Fp8)
            }
            _ if stored.is_quantized() || stored.name != name => Err(stored
                .wrong_type("config.json has no `quantization_config` that says how to read it")),
            _ => stored.tensor(shape).map(Weight::Dense),
        }
    }

    /// Calls `take`, and returns what it took in a record of its own.
    pub fn apart<T>(&self, take: impl FnOnce() -> T) -> (T, Vec<Weight>) {
        let before = self.record.take();
        let taken = take();
        (taken, self.record.replace(before))
    }

    pub fn record(&self, weight: Weight) -> Weight {
        self.record.borrow_mut().push(weight.clone());
        weight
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

    /// Takes a tensor unchecked and unrecorded.
    pub fn remove(&self, name: &str) -> Result<Stored> {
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
            if stored.is_derived() || quantized && stored.is_idle_if_quantized() {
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
