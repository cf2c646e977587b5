//! All tensors of a checkpoint by name: views of a folder's files, copies of them, or what a trainer has sent.

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    sync::{Arc, LazyLock},
};

use rayon::prelude::*;
use safetensors::Dtype;

use super::{
    Array, Bytes, MappedFiles, Stored, WeightFiles, mapped::MappedFile, memory::Memory,
    shards::check_shards_agree,
};
use crate::{ModelError, Result, files};

/// What errors name in place of a file.
static TRANSFER: LazyLock<Arc<Path>> = LazyLock::new(|| Path::new("the transfer").into());

/// Cloning shares them.
#[derive(Clone, Default)]
pub struct Tensors {
    /// None, if they are in memory.
    pub(super) files: MappedFiles,
    pub(super) stored: Arc<BTreeMap<String, Stored>>,
}

impl Tensors {
    pub fn map(folder: &Path) -> Result<Self> {
        Self::open(folder, MappedFile::open)
    }

    /// Reads them into memory, on all cores, and fails if a file changed meanwhile. `has_room` gets their bytes first.
    pub fn copy(folder: &Path, has_room: impl FnOnce(usize) -> Result<(), String>) -> Result<Self> {
        let Self { files, stored } = Self::open(folder, MappedFile::open_to_copy)?;
        let bytes = stored.values().map(|it| it.contents.bytes.len()).sum();
        has_room(bytes).map_err(|problem| ModelError::invalid(folder, problem))?;
        let copy = |(name, it): (&String, &Stored)| {
            let contents = Array { bytes: it.contents.bytes.copy()?, shape: it.shape().into() };
            Ok((name.clone(), Stored { contents, ..it.clone() }))
        };
        let copies = stored.par_iter().map(copy).collect::<Result<BTreeMap<_, _>>>();
        files.check_unchanged()?;
        let copies = copies?;
        let verify = |(name, it): (&String, &Stored)| {
            it.contents.bytes.check_copy(&copies[name].contents.bytes)
        };
        stored.par_iter().try_for_each(verify)?;
        Ok(Self { files: MappedFiles::default(), stored: copies.into() })
    }

    fn open(folder: &Path, map: fn(&Path) -> Result<MappedFile>) -> Result<Self> {
        let (files, stored) = WeightFiles::find(folder)?.open(folder, map)?;
        if folder.join(files::WEIGHTS).exists() {
            check_shards_agree(folder, &stored)?;
        }
        Ok(Self { files, stored: stored.into() })
    }

    /// Those of another folder, which are in memory if these are.
    pub(crate) fn open_alike(&self, folder: &Path) -> Result<Self> {
        if self.files.0.is_empty() { Self::copy(folder, |_| Ok(())) } else { Self::map(folder) }
    }

    /// Adds a tensor, or replaces the one of its name.
    pub fn insert(&mut self, SentTensor { name, dtype, shape, memory }: SentTensor) {
        let contents = Array { bytes: Bytes::new(memory), shape };
        let stored = Stored { name: name.clone(), path: TRANSFER.clone(), dtype, contents };
        Arc::make_mut(&mut self.stored).insert(name, stored);
    }

    pub fn is_empty(&self) -> bool {
        self.stored.is_empty()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.stored.keys().map(String::as_str)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.stored.contains_key(name)
    }

    /// Adds those tensors of `base` that these lack and that are `wanted`. Both must be in memory.
    pub(crate) fn filled_from(mut self, base: &Self, wanted: impl Fn(&str) -> bool) -> Self {
        let own = Arc::make_mut(&mut self.stored);
        for (name, stored) in base.stored.iter().filter(|(name, _)| wanted(name)) {
            own.entry(name.clone()).or_insert_with(|| stored.clone());
        }
        self
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} tensors", self.stored.len())
    }
}

/// Room for a tensor that a trainer is about to send. It must be filled whole, and takes memory only then.
pub struct SentTensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    memory: Memory,
}

impl SentTensor {
    /// `dtype` is PyTorch's name for it.
    pub fn new(name: &str, dtype: &str, shape: &[u64]) -> Result<Self> {
        let invalid = |problem: String| {
            ModelError::invalid(&TRANSFER, format!("the tensor {name:?} {problem}"))
        };
        let dtype = match dtype {
            "bfloat16" => Dtype::BF16,
            "float16" => Dtype::F16,
            "float32" => Dtype::F32,
            "float64" => Dtype::F64,
            "float8_e4m3fn" => Dtype::F8_E4M3,
            "float8_e5m2" => Dtype::F8_E5M2,
            "bool" => Dtype::BOOL,
            "uint8" => Dtype::U8,
            "int8" => Dtype::I8,
            "int16" => Dtype::I16,
            "int32" => Dtype::I32,
            "int64" => Dtype::I64,
            _ => return Err(invalid(format!("has the unknown type {dtype:?}"))),
        };
        let shape = Vec::from_iter(shape.iter().map(|&size| size as usize));
        let bytes = shape.iter().try_fold(dtype.bitsize() / 8, |bytes, &it| bytes.checked_mul(it));
        let memory = bytes.and_then(|bytes| Memory::new(bytes).ok());
        let memory =
            memory.ok_or_else(|| invalid(format!("of {shape:?} does not fit in memory")))?;
        Ok(Self { name: name.into(), dtype, shape, memory })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut()
    }
}
