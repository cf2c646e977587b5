//! Settings that follow their files.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

/// Reading, unlike notifications, also sees a swapped link and a change on a network file system.
const READ_INTERVAL: Duration = Duration::from_secs(1);
const FILE_BYTES_MAX: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {path:?}: {problem}")]
pub struct FileError {
    path: PathBuf,
    problem: String,
}

impl FileError {
    /// `problem` must not quote the file.
    pub fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// The last good value that some files had. Clones share it.
pub struct Watched<T>(Arc<RwLock<Arc<T>>>);

impl<T: Send + Sync + 'static> Watched<T> {
    pub fn fixed(value: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(value))))
    }

    /// Calls `parse` with the contents of `paths` now, and whenever they have changed. Only the
    /// first failure is an error; a later one is logged, as one of `what`, and changes nothing.
    pub fn files(
        what: &'static str,
        paths: Vec<PathBuf>,
        parse: impl Fn(&[Vec<u8>]) -> Result<T, FileError> + Send + 'static,
    ) -> Result<Self, FileError> {
        let read_all = move || paths.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>();
        let parse = move |contents: &Result<Vec<_>, FileError>| parse(&contents.clone()?);
        let mut seen = read_all();
        let watched = Self::fixed(parse(&seen)?);
        let shared = Arc::downgrade(&watched.0);
        thread::spawn(move || {
            loop {
                thread::sleep(READ_INTERVAL);
                let Some(shared) = shared.upgrade() else { return };
                let contents = read_all();
                if contents == seen {
                    continue;
                }
                match parse(&contents) {
                    Ok(value) => {
                        *shared.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(value);
                        tracing::info!("reloaded {what}");
                    }
                    Err(error) => tracing::error!(%error, "keeping {what} as before"),
                }
                seen = contents;
            }
        });
        Ok(watched)
    }

    pub fn get(&self) -> Arc<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl<T> Clone for Watched<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

fn read(path: &Path) -> Result<Vec<u8>, FileError> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
        match bytes.len() {
            ..=FILE_BYTES_MAX => Ok(bytes),
            _ => Err(io::Error::other(format!("it has more than {FILE_BYTES_MAX} bytes"))),
        }
    };
    read().map_err(|error| FileError::new(path, error))
}
