//! A temporary folder that a killed server does not leave behind for good.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{env, io};

use tempfile::{Builder, TempDir};

const PREFIX: &str = "baton-pt2-";
/// The folder holds a model's weights, which other users may not be allowed to read.
const PRIVATE: u32 = 0o700;

/// It is locked while in use, which also keeps systemd from clearing it out.
pub struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    /// Also removes the folders of servers that are gone.
    pub fn new() -> io::Result<Self> {
        for entry in fs::read_dir(env::temp_dir())?.flatten() {
            let is_folder = entry.file_type().is_ok_and(|it| it.is_dir());
            if is_folder && entry.file_name().to_string_lossy().starts_with(PREFIX) {
                // It may be another user's.
                remove_if_abandoned(&entry.path()).ok();
            }
        }
        let folder =
            Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(PRIVATE)).tempdir()?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        Ok(Self { folder, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn remove_if_abandoned(folder: &Path) -> io::Result<()> {
    let lock = File::open(folder)?;
    lock.try_lock()?;
    // An empty one may be new, and about to be locked.
    if fs::read_dir(folder)?.next().is_some() {
        fs::remove_dir_all(folder)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_abandoned_folders_are_removed() {
        let (in_use, abandoned) = (Scratch::new().unwrap(), Scratch::new().unwrap());
        let Scratch { folder: abandoned, _lock: lock } = abandoned;
        for folder in [in_use.path(), abandoned.path()] {
            fs::write(folder.join("file"), "").unwrap();
        }
        drop(lock);
        Scratch::new().unwrap();
        assert!(in_use.path().exists() && !abandoned.path().exists());
    }

    #[test]
    fn other_users_cannot_enter() {
        let scratch = Scratch::new().unwrap();
        assert_eq!(scratch.path().metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}
