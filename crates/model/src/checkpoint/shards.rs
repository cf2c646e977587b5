//! Which files hold a folder's weights, and what is in them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use safetensors::{SafeTensorError, SafeTensors};

use super::{Array, MappedFiles, Stored, bytes::Bytes, mapped::MappedFile};
use crate::{ModelError, Result, config::Fields, files};

/// What a clone made without Git LFS has in place of a large file.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// The safetensors files of a folder. None has a name that leads out of the folder.
pub struct WeightFiles {
    /// The file that the index names for each tensor; `None` for a single file.
    index: Option<BTreeMap<String, String>>,
}

impl WeightFiles {
    /// Reads only the index. As in `transformers`, a single file wins over an index.
    pub fn find(folder: &Path) -> Result<Self> {
        let single = folder.join(files::WEIGHTS).exists();
        if single { Ok(Self { index: None }) } else { Self::indexed(folder) }
    }

    /// Those of the index if there is one, whatever else the folder has.
    fn indexed(folder: &Path) -> Result<Self> {
        let path = folder.join(files::WEIGHTS_INDEX);
        let Some(text) = files::read_optional(&path)? else { return Ok(Self { index: None }) };
        let fields = Fields::parse(&path, &text)?;
        let index: BTreeMap<String, String> = fields.require("weight_map")?;
        let plain =
            |name: &str| name.ends_with(".safetensors") && !name.contains(['/', '\\', ':', '\0']);
        if let Some(name) = index.values().find(|name| !plain(name)) {
            let problem = format!("{name:?} is not a .safetensors file of the same folder");
            return Err(fields.invalid(problem));
        }
        Ok(Self { index: Some(index) })
    }

    pub fn names(&self) -> BTreeSet<&str> {
        match &self.index {
            Some(index) => index.values().map(String::as_str).collect(),
            None => [files::WEIGHTS].into(),
        }
    }

    /// The files, and their tensors. Of several with one name, the index says which counts.
    pub(super) fn open(
        &self,
        folder: &Path,
        open: fn(&Path) -> Result<MappedFile>,
    ) -> Result<(MappedFiles, BTreeMap<String, Stored>)> {
        let mut files = Vec::new();
        let mut copies = BTreeMap::<_, Vec<_>>::new();
        for path in self.names().into_iter().map(|name| folder.join(name)) {
            let file = Arc::new(map(&path, open)?);
            files.push(file.clone());
            for stored in tensors(&path, &Bytes::of_file(file))? {
                copies.entry(stored.name.clone()).or_default().push(stored);
            }
        }
        let chosen = copies.into_iter().map(|(name, copies)| Ok((name, self.choose(copies)?)));
        Ok((MappedFiles(files), chosen.collect::<Result<_>>()?))
    }

    fn choose(&self, mut copies: Vec<Stored>) -> Result<Stored> {
        let named = self.index.as_ref().and_then(|index| index.get(&copies[0].name));
        let is_named = |copy: &Stored| named.is_some_and(|file| copy.path.ends_with(file));
        match (copies.iter().position(is_named), &copies[..]) {
            (None, [first, second, ..]) => Err(second.invalid(format!(
                "is also in {}, and the index names neither file for it",
                first.path.display()
            ))),
            (named, _) => Ok(copies.swap_remove(named.unwrap_or(0))),
        }
    }
}

/// When `transformers` saves shards, it leaves the single file of an earlier save beside them, and
/// would load that one. Nothing says which is newer, so `single` must have all that the shards have.
pub(super) fn check_shards_agree(folder: &Path, single: &BTreeMap<String, Stored>) -> Result<()> {
    let is_there = |shards: &WeightFiles| {
        shards.names().iter().all(|&name| name != files::WEIGHTS && folder.join(name).exists())
    };
    let Some(shards) = WeightFiles::indexed(folder).ok().filter(is_there) else { return Ok(()) };
    let (_files, tensors) = shards.open(folder, MappedFile::open)?;
    let problem = format!("differs in {}; remove the older weights", files::WEIGHTS);
    match tensors.values().find(|it| single.get(&it.name).is_none_or(|own| !own.equals(it))) {
        Some(stored) => Err(stored.invalid(problem)),
        None => Ok(()),
    }
}

/// One file on its own, and its tensors.
pub(crate) fn open_file(path: &Path) -> Result<(MappedFiles, Vec<Stored>)> {
    let file = Arc::new(map(path, MappedFile::open)?);
    Ok((MappedFiles(vec![file.clone()]), tensors(path, &Bytes::of_file(file))?))
}

fn map(path: &Path, open: fn(&Path) -> Result<MappedFile>) -> Result<MappedFile> {
    if matches!(path.try_exists(), Ok(false)) {
        let remedy = "the weights must be complete and in the safetensors format";
        let missing = ModelError::Missing { path: path.into(), remedy };
        return Err(if path.is_symlink() { files::dangling_link(path) } else { missing });
    }
    open(path)
}

fn tensors(path: &Path, file: &Bytes) -> Result<Vec<Stored>> {
    let (header_bytes, metadata) =
        SafeTensors::read_metadata(file).map_err(|error| damaged(path, file, &error))?;
    let data = file.slice(size_of::<u64>() + header_bytes..file.len());
    let path = Arc::<Path>::from(path);
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let contents = Array { bytes: data.slice(start..end), shape: info.shape.clone() };
        Stored { name, path: path.clone(), dtype: info.dtype, contents }
    });
    Ok(tensors.collect())
}

fn damaged(path: &Path, bytes: &[u8], error: &SafeTensorError) -> ModelError {
    if bytes.starts_with(LFS_POINTER) {
        return ModelError::invalid(path, "this is a Git LFS pointer; run `git lfs pull`");
    }
    let size = bytes.len();
    let problem = format!("truncated or damaged at {size} bytes ({error}); fetch the file again");
    ModelError::invalid(path, problem)
}
