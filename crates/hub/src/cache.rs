//! One repository's place in the cache: `blobs/HASH`, `snapshots/COMMIT/FILE` linking to a blob,
//! `refs/REVISION` holding a commit, and `.no_exist/COMMIT/FILE` for what a commit lacks.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use baton_model::WeightFiles;

use crate::{Contents, HubError};

const COMMIT_DIGITS: usize = 40;

/// Hexadecimal, so safe as a file name whoever sent it.
pub(crate) struct Commit(String);

impl Commit {
    pub fn parse(text: &str) -> Option<Self> {
        (text.len() == COMMIT_DIGITS && is_hex(text)).then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) struct Cache {
    repository: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    /// Refuses a name or revision that is not one, and so any that would lead out of `root`.
    pub fn new(root: &Path, name: &str, revision: &str) -> Result<Self, String> {
        if !is_plain_path(name, "-_.") || name.matches('/').count() > 1 || name.contains("--") {
            return Err("it is neither a folder nor a Hugging Face name like owner/model".into());
        }
        if !is_plain_path(revision, "-_.+@=,#") {
            return Err(format!("the revision {revision:?} is not a branch, tag or commit"));
        }
        let folder = format!("models--{}", name.replace('/', "--"));
        Ok(Self {
            repository: root.join(&folder),
            locks: root.join(".locks").join(folder),
            revision: revision.into(),
        })
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.repository.join("snapshots").join(commit.as_str())
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.repository.join("blobs").join(etag)
    }

    fn reference(&self) -> PathBuf {
        self.repository.join("refs").join(&self.revision)
    }

    fn absence_marker(&self, commit: &Commit, file: &str) -> PathBuf {
        self.repository.join(".no_exist").join(commit.as_str()).join(file)
    }

    fn cached_commit(&self) -> Option<Commit> {
        Commit::parse(&self.revision)
            .or_else(|| Commit::parse(fs::read_to_string(self.reference()).ok()?.trim()))
    }

    /// The revision's snapshot, if it has its weights, its config, and a tokenizer if it needs one.
    pub fn complete_snapshot(&self, contents: &Contents) -> Option<PathBuf> {
        let folder = self.snapshot(&self.cached_commit()?);
        let Contents { config, weights, tokenizers, .. } = contents;
        let exists = |file: &&str| folder.join(file).exists();
        let has_weights = match weights {
            Some(file) => exists(file),
            None => WeightFiles::find(&folder).ok()?.names().iter().all(exists),
        };
        let has_tokenizer = tokenizers.is_empty() || tokenizers.iter().any(exists);
        (has_weights && has_tokenizer && exists(config)).then_some(folder)
    }

    /// Points the revision at `commit`. It writes nothing when that is so already, which lets a
    /// read-only cache be used.
    pub fn record(&self, commit: &Commit) -> Result<(), HubError> {
        if self.cached_commit().is_some_and(|cached| cached.0 == commit.0) {
            return Ok(());
        }
        let path = self.reference();
        let write = || {
            let mut file = tempfile::Builder::new()
                .make_in(create_parent(&path)?, |path| File::create_new(path))?;
            file.write_all(commit.as_str().as_bytes())?;
            file.persist(&path).map(drop).map_err(io::Error::from)
        };
        write().map_err(HubError::io("write", &path))
    }

    pub fn is_known_absent(&self, commit: &Commit, file: &str) -> bool {
        self.absence_marker(commit, file).exists()
    }

    /// The marker only saves a request, so a cache that cannot be written does without.
    pub fn mark_absent(&self, commit: &Commit, file: &str) {
        let path = self.absence_marker(commit, file);
        if let Err(error) = create_parent(&path).and_then(|_| File::create(&path)) {
            tracing::debug!("cannot write {}: {error}", path.display());
        }
    }

    /// Takes the lock that the Python client takes for the same blob, until the file is dropped.
    pub fn lock(&self, etag: &str) -> Result<File, HubError> {
        let path = self.locks.join(format!("{etag}.lock"));
        let lock = || {
            create_parent(&path)?;
            let file = File::options().create(true).append(true).open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another download that holds {}", path.display());
                    file.lock()?;
                }
                other => other?,
            }
            Ok(file)
        };
        lock().map_err(HubError::io("lock", &path))
    }

    /// Links a snapshot's file to its blob, in place of a dangling link. Needs the blob's lock.
    pub fn link(&self, commit: &Commit, file: &str, etag: &str) -> Result<(), HubError> {
        let path = self.snapshot(commit).join(file);
        if path.exists() {
            return Ok(());
        }
        let link = || {
            create_parent(&path)?;
            if path.is_symlink() {
                fs::remove_file(&path)?;
            }
            let blobs = "../".repeat(file.split('/').count()) + "../blobs";
            // On a file system without links the Python client moves the blob, too.
            symlink(Path::new(&blobs).join(etag), &path)
                .or_else(|_| fs::rename(self.blob(etag), &path))
        };
        link().map_err(HubError::io("write", &path))
    }
}

pub(crate) fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("cache paths lie inside the cache");
    fs::create_dir_all(parent).map(|()| parent)
}

/// Whether `path` is relative, never climbs, and has only letters, digits and `punctuation`.
fn is_plain_path(path: &str, punctuation: &str) -> bool {
    path.split('/').all(|part| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_alphanumeric() || punctuation.contains(c))
    })
}
