//! What only a store in a file has to show.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use baton_sessions::Error;
use tempfile::TempDir;

use crate::rig::{Rig, add, begin, key, open_with, turn, turn_ids};

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn a_file_as_a_crash_leaves_it_has_every_committed_turn_and_no_lock() {
    let folder = TempDir::new().unwrap();
    let [path, copy] = ["new/sessions", "copy"].map(|name| folder.path().join(name));
    let store = Rig::in_file(&path).store();
    open_with(&store, "s", &["a"]).await;
    let _running = begin(&store, "s").await.unwrap();
    // This commit takes the lock of the other session to the disk with it.
    open_with(&store, "t", &["b"]).await;
    fs::copy(&path, &copy).unwrap();
    fs::set_permissions(&copy, Permissions::from_mode(0o644)).unwrap();

    let restarted = Rig::in_file(&copy).store();
    assert_eq!(restarted.used_bytes().await, store.used_bytes().await);
    add(&restarted, "s", turn("c", 10)).await.unwrap();
    assert_eq!(turn_ids(&restarted, "s").await, ["a", "c"]);
    assert_eq!(turn_ids(&restarted, "t").await, ["b"]);
    assert_eq!([path.parent().unwrap(), &path, &copy].map(mode), [0o700, 0o600, 0o600]);
}

#[tokio::test]
async fn a_file_that_is_held_is_used_once_it_is_free() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("sessions");
    let (first, second) = (Rig::in_file(&path).store(), Rig::in_file(&path).store());
    first.open(&key("s")).await.unwrap();
    assert_eq!(second.get(&key("s")).await, Err(Error::FileInUse(path)));
    drop(first);
    assert_eq!(turn_ids(&second, "s").await, [""; 0]);
}

#[tokio::test]
async fn a_file_that_is_foreign_or_cut_short_is_refused_and_left_as_it_is() {
    let folder = TempDir::new().unwrap();
    let [whole, path] = ["whole", "other"].map(|name| folder.path().join(name));
    let store = Rig::in_file(&whole).store();
    open_with(&store, "s", &["a"]).await;
    for contents in [b"notes\n".repeat(1000), fs::read(&whole).unwrap()[..5000].to_vec()] {
        fs::write(&path, &contents).unwrap();
        let error = Rig::in_file(&path).store().open(&key("s")).await.unwrap_err();
        assert!(matches!(error, Error::File { .. }), "{error}");
        assert!(fs::read(&path).unwrap() == contents);
    }
}
