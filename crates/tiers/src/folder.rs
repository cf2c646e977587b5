//! An engine's own part of the folder that the operator names.
//!
//! Several engines may be given one folder, so each locks a numbered folder inside it. It prefers
//! one that has its own blocks, and else takes over any that is free. So there are never more of
//! them than engines have run at once.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Blocks reveal prompts, and a planted one would change answers.
const PRIVATE_FOLDER: u32 = 0o700;
const PRIVATE_FILE: u32 = 0o600;
/// It is the lock, and says whose blocks the folder has.
const OWNER_FILE: &str = "owner";

pub(crate) struct Folder {
    pub path: PathBuf,
    lock: File,
}

impl Folder {
    pub fn claim(parent: &Path, owner: &str) -> io::Result<Self> {
        Self::claim_as(rustix::process::geteuid().as_raw(), parent, owner)
    }

    pub fn claim_as(user: u32, parent: &Path, owner: &str) -> io::Result<Self> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(PRIVATE_FOLDER).create(parent)?;
        builder.recursive(false);
        let paths = || (0..).map(|number| parent.join(format!("baton-kv-{number}")));
        for path in paths().take_while(|path| path.symlink_metadata().is_ok()) {
            if is_folder_of(user, &path)?
                && names_owner(&path, owner)
                && let Some(folder) = Self::lock(path)?
            {
                return Ok(folder);
            }
        }
        for path in paths() {
            let is_new = match builder.create(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
                created => created.map(|()| true)?,
            };
            let is_own = is_folder_of(user, &path)?;
            if is_new && !is_own {
                fs::remove_dir(&path)?;
                return Err(io::Error::other(
                    "its file system gives new folders to another user, so they cannot be private; \
                     choose a local disk, or mount it for this user",
                ));
            }
            if is_own && let Some(folder) = Self::lock(path)? {
                return Ok(folder);
            }
        }
        unreachable!("some number is free")
    }

    /// `None` if another engine has the folder.
    fn lock(path: PathBuf) -> io::Result<Option<Self>> {
        // Kubernetes opens a volume's folders to the pod's group at each mount.
        fs::set_permissions(&path, Permissions::from_mode(PRIVATE_FOLDER))?;
        let lock = private().append(true).open(path.join(OWNER_FILE))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { path, lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn has_blocks_of(&self, owner: &str) -> bool {
        names_owner(&self.path, owner)
    }

    /// Call it once the blocks of the earlier owner are gone.
    pub fn set_owner(&mut self, owner: &str) -> io::Result<()> {
        self.lock.set_len(0)?;
        self.lock.write_all(owner.as_bytes())
    }

    /// What its file system has free for this user.
    pub fn free_bytes(&self) -> io::Result<u64> {
        let system = rustix::fs::statvfs(&self.path)?;
        Ok(system.f_bavail * system.f_frsize)
    }
}

/// A link is not followed.
fn is_folder_of(user: u32, path: &Path) -> io::Result<bool> {
    path.symlink_metadata().map(|metadata| metadata.is_dir() && metadata.uid() == user)
}

fn names_owner(folder: &Path, owner: &str) -> bool {
    fs::read(folder.join(OWNER_FILE)).is_ok_and(|text| text == owner.as_bytes())
}

/// Opens a file, which is created for this user alone if it is missing.
pub(crate) fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.create(true).mode(PRIVATE_FILE);
    options
}
