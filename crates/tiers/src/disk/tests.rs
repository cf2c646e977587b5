use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use tempfile::tempdir;

use super::*;

const PAGE: usize = 64;
const FIRST: PageHash = PageHash([1; 32]);
const SECOND: PageHash = PageHash([2; 32]);

fn open(parent: &Path, owner: &str) -> (Disk, Vec<(PageHash, u32)>) {
    let (disk, found) = Disk::open(parent, owner, PAGE as u64).unwrap();
    (disk, found.blocks)
}

fn pages(count: usize) -> Vec<u8> {
    (0..count * PAGE).map(|at| at as u8).collect()
}

#[test]
fn a_block_survives_a_restart_and_only_its_user_can_reach_it() {
    let parent = tempdir().unwrap();
    let parent = parent.path().join("made/on/demand");
    open(&parent, "a").0.put(FIRST, &pages(3)).unwrap();
    fs::set_permissions(parent.join("baton-kv-0"), PermissionsExt::from_mode(0o777)).unwrap();

    let (disk, blocks) = open(&parent, "a");
    assert_eq!(blocks, [(FIRST, 3)]);
    assert_eq!(disk.get(FIRST, 3 * PAGE).unwrap(), pages(3));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(
        [&parent, &disk.folder.path, &disk.path(FIRST)].map(|it| mode(it)),
        [0o700, 0o700, 0o600]
    );
}

#[test]
fn a_damaged_block_is_a_miss() {
    let parent = tempdir().unwrap();
    let (disk, _) = open(parent.path(), "a");
    [FIRST, SECOND].into_iter().for_each(|name| disk.put(name, &pages(2)).unwrap());
    let whole = fs::read(disk.path(FIRST)).unwrap();
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    let damaged = [
        Vec::new(),
        whole[..whole.len() - 1].to_vec(),
        vec![0; whole.len()],
        flipped(70),
        flipped(whole.len() - 1),
        fs::read(disk.path(SECOND)).unwrap(),
    ];
    for bytes in damaged {
        fs::write(disk.path(FIRST), &bytes).unwrap();
        assert!(disk.get(FIRST, 2 * PAGE).is_err(), "{bytes:?}");
    }
    assert!(disk.get(SECOND, PAGE).is_err());
}

#[test]
fn a_start_deletes_torn_blocks_and_no_other_file() {
    let parent = tempdir().unwrap();
    let (disk, _) = open(parent.path(), "a");
    let (torn, other) = (disk.path(FIRST), disk.folder.path.join("notes.txt"));
    [&torn, &other].into_iter().for_each(|path| fs::write(path, pages(1)).unwrap());
    drop(disk);
    assert_eq!(open(parent.path(), "a").1, []);
    assert_eq!([torn.exists(), other.exists()], [false, true]);
}

#[test]
fn a_write_to_a_full_disk_leaves_no_file() {
    let parent = tempdir().unwrap();
    let (disk, _) = open(parent.path(), "a");
    symlink("/dev/full", disk.path(FIRST)).unwrap();
    assert_eq!(disk.put(FIRST, &pages(1)).unwrap_err().kind(), io::ErrorKind::StorageFull);
    assert!(disk.path(FIRST).symlink_metadata().is_err());
}

#[test]
fn engines_that_share_a_folder_find_their_own_blocks_and_leave_no_folder_unused() {
    let parent = tempdir().unwrap();
    let running = [("a", FIRST), ("b", SECOND)].map(|(owner, name)| {
        let (disk, _) = open(parent.path(), owner);
        disk.put(name, &pages(1)).unwrap();
        disk
    });
    drop(running);
    let (_second, blocks) = open(parent.path(), "b");
    assert_eq!(blocks, [(SECOND, 1)]);
    let (newcomer, blocks) = open(parent.path(), "c");
    assert_eq!((blocks, newcomer.path(FIRST).exists()), (vec![], false));
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 2);
}

#[test]
fn a_link_in_place_of_a_folder_is_not_followed() {
    let (parent, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    symlink(elsewhere.path(), parent.path().join("baton-kv-0")).unwrap();
    open(parent.path(), "a").0.put(FIRST, &pages(1)).unwrap();
    assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 0);
}

/// As NFS does when it squashes users.
#[test]
fn a_file_system_that_gives_new_folders_to_another_user_is_refused() {
    let parent = tempdir().unwrap();
    let user = parent.path().metadata().unwrap().uid() + 1;
    let error = Folder::claim_as(user, parent.path(), "a").err().unwrap();
    assert!(error.to_string().contains("another user"), "{error}");
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
}
