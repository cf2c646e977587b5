//! Maps the safetensors files of a folder and hands out their tensors by name.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::TensorInfo};

use crate::{
    DType, ModelError, Tensor, config::Config, files, json::Fields, quantization::Quantization,
    scales::Scales,
};

/// What a clone made without Git LFS has in place of a large file.
const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// What follows a weight's name in that of its scales. Despite its name, the second multiplies too.
const SCALE_SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];
/// What an FP8 checkpoint may have calibrated. Executors round activations by their own rules.
const ACTIVATIONS: [&str; 8] =
    [".input", ".output", "activation", ".q", ".k", ".v", ".kv", ".prob_output"];

pub(crate) struct Checkpoint {
    folder: PathBuf,
    quantization: Option<Quantization>,
    /// The tensors that nobody has taken yet.
    stored: BTreeMap<String, Stored>,
}

struct Stored {
    path: PathBuf,
    file: Arc<Mmap>,
    data_start: usize,
    info: TensorInfo,
}

impl Checkpoint {
    pub fn open(folder: &Path, config: &Config) -> Result<Self, ModelError> {
        let mut checkpoint = Self {
            folder: folder.into(),
            quantization: config.quantization,
            stored: BTreeMap::new(),
        };
        for name in file_names(folder)? {
            checkpoint.add(&folder.join(name))?;
        }
        if config.quantization.is_some() {
            checkpoint.stored.retain(|name, stored| !stored.is_idle_in_fp8(name));
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<(), ModelError> {
        let file = Arc::new(map(path)?);
        let (header_bytes, metadata) =
            SafeTensors::read_metadata(&file).map_err(|error| damaged(path, &file, &error))?;
        let data_start = size_of::<u64>() + header_bytes;
        for (name, info) in metadata.tensors() {
            let stored =
                Stored { path: path.into(), file: file.clone(), data_start, info: info.clone() };
            if let Some(first) = self.stored.insert(name.clone(), stored) {
                let problem = format!("the tensor `{name}` is also in {}", first.path.display());
                return Err(ModelError::invalid(path, problem));
            }
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.stored.contains_key(name)
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        let stored = self.remove(name)?;
        match (stored.info.dtype, self.quantization) {
            (Dtype::F8_E4M3, Some(quantization)) => {
                let range = stored.range(name, shape)?;
                let scales = Some(self.take_scales(name, shape, quantization)?);
                let shape = shape.into();
                Ok(Tensor { file: stored.file, range, dtype: DType::Fp8, shape, scales })
            }
            (Dtype::F8_E4M3, None) => {
                Err(stored.wrong_type(name, "it needs a `quantization_config` in config.json"))
            }
            _ => stored.unscaled(name, shape),
        }
    }

    fn take_scales(
        &mut self,
        weight: &str,
        shape: &[usize],
        quantization: Quantization,
    ) -> Result<Scales, ModelError> {
        let [usual, other] = SCALE_SUFFIXES.map(|suffix| format!("{weight}{suffix}"));
        let name = if self.has(&other) { other } else { usual };
        let stored = self.remove(&name)?;
        let found = &stored.info.shape;
        let invalid = |problem| ModelError::invalid(&stored.path, format!("`{name}` {problem}"));
        let block = Scales::block_for(shape, found, quantization.block);
        let Some((block, &matrix)) = block.zip(shape.last_chunk()) else {
            return Err(invalid(format!(
                "is {found:?}, which for a weight of {shape:?} is neither one scale, nor one for \
                 each row, nor one for each block that config.json declares"
            )));
        };
        let grid = stored.unscaled(&name, found)?.to_f32();
        if let Some(scale) = grid.iter().find(|scale| !(0.0..=f32::MAX).contains(*scale)) {
            return Err(invalid(format!("holds the scale {scale}; quantize the model again")));
        }
        Ok(Scales { grid: grid.into(), block, matrix, first_row: 0 })
    }

    pub fn take_integers(&mut self, name: &str, len: usize) -> Result<Vec<i64>, ModelError> {
        let stored = self.remove(name)?;
        let bytes = &stored.file[stored.range(name, &[len])?];
        match stored.info.dtype {
            Dtype::I64 => Ok(bytes.as_chunks().0.iter().map(|&x| i64::from_le_bytes(x)).collect()),
            Dtype::I32 => {
                Ok(bytes.as_chunks().0.iter().map(|&x| i32::from_le_bytes(x).into()).collect())
            }
            _ => Err(stored.wrong_type(name, "it must hold 32-bit or 64-bit integers")),
        }
    }

    fn remove(&mut self, name: &str) -> Result<Stored, ModelError> {
        self.stored.remove(name).ok_or_else(|| {
            let problem = format!("the weights lack the tensor `{name}`, which config.json needs");
            ModelError::invalid(&self.folder, problem)
        })
    }

    /// Lets the tensors whose names start with `prefix` go unused.
    pub fn discard(&mut self, prefix: &str) {
        self.stored.retain(|name, _| !name.starts_with(prefix));
    }

    /// Refuses a tensor that was never taken, since the model that it belongs to computes with it.
    pub fn finish(self) -> Result<(), ModelError> {
        // Older checkpoints store the RoPE frequencies, which follow from the config.
        match self.stored.iter().find(|(name, _)| !name.ends_with(".rotary_emb.inv_freq")) {
            Some((name, stored)) => Err(ModelError::unsupported(
                &stored.path,
                format!("the tensor `{name}`"),
                "the model that config.json describes has no place for it",
            )),
            None => Ok(()),
        }
    }
}

impl Stored {
    fn unscaled(&self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        let dtype = match self.info.dtype {
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            _ => return Err(self.wrong_type(name, "use a checkpoint with bf16, f16 or f32 there")),
        };
        let range = self.range(name, shape)?;
        Ok(Tensor { file: self.file.clone(), range, dtype, shape: shape.into(), scales: None })
    }

    /// Whether it is a part of an FP8 checkpoint that has no bearing on the weights.
    fn is_idle_in_fp8(&self, name: &str) -> bool {
        if name.ends_with(".weight_zero_point") {
            let (start, end) = self.info.data_offsets;
            return self.file[self.data_start..][start..end].iter().all(|&byte| byte == 0);
        }
        let subject = name.strip_suffix("_scale").or_else(|| name.strip_suffix("_zero_point"));
        subject.is_some_and(|subject| ACTIVATIONS.iter().any(|x| subject.ends_with(x)))
    }

    /// Where in the file its bytes are, provided that it has this shape.
    fn range(&self, name: &str, shape: &[usize]) -> Result<Range<usize>, ModelError> {
        let TensorInfo { shape: found, data_offsets: (start, end), .. } = &self.info;
        if found != shape {
            let problem =
                format!("the tensor `{name}` is {found:?} but config.json needs {shape:?}");
            return Err(ModelError::invalid(&self.path, problem));
        }
        Ok(self.data_start + start..self.data_start + end)
    }

    fn wrong_type(&self, name: &str, remedy: &str) -> ModelError {
        let what = format!("the type {} of the tensor `{name}`", self.info.dtype);
        ModelError::unsupported(&self.path, what, remedy)
    }
}

/// As in `transformers`, a single file wins over an index.
pub(crate) fn file_names(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    let index = folder.join(files::WEIGHTS_INDEX);
    if !folder.join(files::WEIGHTS).exists()
        && let Some(text) = files::read_optional(&index)?
    {
        return shard_names(&index, &text);
    }
    Ok([files::WEIGHTS.to_owned()].into())
}

/// The files that an index lists. None can name a place outside the index's folder.
pub(crate) fn shard_names(index: &Path, text: &str) -> Result<BTreeSet<String>, ModelError> {
    let fields = Fields::parse(index, text)?;
    let shards: BTreeMap<String, String> = fields.require("weight_map")?;
    let plain =
        |name: &str| name.ends_with(".safetensors") && !name.contains(['/', '\\', ':', '\0']);
    match shards.values().find(|name| !plain(name)) {
        Some(name) => {
            Err(fields.invalid(format!("{name:?} is not a .safetensors file of the same folder")))
        }
        None => Ok(shards.into_values().collect()),
    }
}

#[allow(unsafe_code)]
fn map(path: &Path) -> Result<Mmap, ModelError> {
    if matches!(path.try_exists(), Ok(false)) {
        let remedy = "the weights must be complete and in the safetensors format";
        let missing = ModelError::Missing { path: path.into(), remedy };
        return Err(if path.is_symlink() { files::dangling_link(path) } else { missing });
    }
    let file = File::open(path).map_err(ModelError::io("read", path))?;
    // SAFETY: the mapping is read-only and stays valid for as long as nobody rewrites the file in
    // place. Downloads only ever rename a finished file, and the manual asks the same of users.
    unsafe { Mmap::map(&file) }.map_err(ModelError::io("map", path))
}

fn damaged(path: &Path, bytes: &[u8], error: &SafeTensorError) -> ModelError {
    if bytes.starts_with(LFS_POINTER) {
        return ModelError::invalid(path, "this is a Git LFS pointer; run `git lfs pull`");
    }
    let size = bytes.len();
    let problem = format!("truncated or damaged at {size} bytes ({error}); fetch the file again");
    ModelError::invalid(path, problem)
}
