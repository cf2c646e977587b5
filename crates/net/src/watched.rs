//! Settings that follow their files.

use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

use crate::file::{FileError, read_text};

/// Reading, unlike notifications, also sees a swapped link and a change on a network file system.
const READ_INTERVAL: Duration = Duration::from_secs(1);

/// The last good value that some files had. Clones share it.
pub struct Watched<T>(Arc<RwLock<Arc<T>>>);

impl<T: Send + Sync + 'static> Watched<T> {
    pub fn fixed(value: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(value))))
    }

    /// Calls `parse` with the texts of `paths` now, and whenever they have changed. Only the
    /// first failure is an error; a later one is logged, as one of `what`, and changes nothing.
    pub fn files(
        what: &'static str,
        paths: Vec<PathBuf>,
        parse: impl Fn(&[String]) -> Result<T, FileError> + Send + 'static,
    ) -> Result<Self, FileError> {
        Self::files_or_else(what, paths, parse, |_, _| None)
    }

    /// Like [`Watched::files`], but texts that `parse` refuses go to `amend` with the value so far,
    /// which it may replace.
    pub fn files_or_else(
        what: &'static str,
        paths: Vec<PathBuf>,
        parse: impl Fn(&[String]) -> Result<T, FileError> + Send + 'static,
        amend: impl Fn(&T, &[String]) -> Option<T> + Send + 'static,
    ) -> Result<Self, FileError> {
        let read_all = move || paths.iter().map(|it| read_text(it)).collect::<Result<Vec<_>, _>>();
        let parse = move |contents: &Result<Vec<_>, FileError>| parse(&contents.clone()?);
        let mut seen = read_all();
        let watched = Self::fixed(parse(&seen)?);
        let shared = Arc::downgrade(&watched.0);
        thread::spawn(move || {
            loop {
                thread::sleep(READ_INTERVAL);
                let Some(watched) = shared.upgrade().map(Self) else { return };
                let contents = read_all();
                if contents == seen {
                    continue;
                }
                match parse(&contents) {
                    Ok(value) => {
                        watched.set(value);
                        tracing::info!("reloaded {what}");
                    }
                    Err(error) => {
                        tracing::error!(%error, "keeping {what} as before");
                        let texts = contents.as_deref().ok();
                        if let Some(value) = texts.and_then(|texts| amend(&watched.get(), texts)) {
                            watched.set(value);
                        }
                    }
                }
                seen = contents;
            }
        });
        Ok(watched)
    }

    pub fn get(&self) -> Arc<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set(&self, value: T) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(value);
    }
}

impl<T> Clone for Watched<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
