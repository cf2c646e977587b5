//! Weights files that change while a model is open.

use std::{
    convert::Infallible,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use baton_model::{DraftModel, Tensor};

use crate::folder::Folder;

const SHARD: &str = "model-00002-of-00003.safetensors";

fn open_for_writing(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

fn overwrite_last_value(path: &Path) {
    let at = fs::metadata(path).unwrap().len() - 2;
    open_for_writing(path).write_all_at(&[0x12, 0x34], at).unwrap();
}

#[track_caller]
fn check(change: impl FnOnce(&Path), is_refused: bool) {
    let folder = Folder::of("llama3");
    let model = folder.open();
    let want = model.fingerprint();
    change(&folder.path(SHARD));
    let got = model.fingerprint();
    match model.decoder.files.check_unchanged() {
        Ok(()) => assert!(!is_refused && got == want),
        Err(error) => assert!(is_refused && error.to_string().contains(SHARD), "{error}"),
    }
}

#[test]
fn a_write_is_refused_and_a_replacement_is_not() {
    let keeping_its_time = |path: &Path| {
        let modified = fs::metadata(path).unwrap().modified().unwrap();
        overwrite_last_value(path);
        open_for_writing(path).set_modified(modified).unwrap();
    };
    let replace = |path: &Path| {
        fs::write(path.with_extension("new"), "other").unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };
    check(overwrite_last_value, true);
    check(keeping_its_time, true);
    check(|path| open_for_writing(path).set_len(0).unwrap(), true);
    check(|path| fs::remove_file(path).unwrap(), false);
    check(replace, false);
}

#[test]
fn each_kind_of_drafter_checks_its_own_files() {
    let [llama, head, small, mimo] = ["llama", "llama-eagle3", "qwen3", "mimo"].map(Folder::of);
    for (folder, drafter) in [
        (&head, DraftModel::eagle3(&head.path(""), &llama.open())),
        (&small, DraftModel::standalone(&small.path(""), &llama.open())),
        (&mimo, DraftModel::mtp(&mimo.open())),
    ] {
        let files = drafter.unwrap().decoder.files;
        files.check_unchanged().unwrap();
        overwrite_last_value(&folder.path("model.safetensors"));
        files.check_unchanged().unwrap_err();
    }
}

#[test]
fn a_tensor_is_copied_into_memory_once_and_outlasts_its_file() {
    let folder = Folder::of("llama");
    let table = folder.open().decoder.embedding.table;
    let copy = |x: &Tensor| x.in_memory(|bytes| Ok::<_, Infallible>(bytes.to_vec())).unwrap();
    let (want, first) = (table.to_f32(), copy(&table));
    open_for_writing(&folder.path("model.safetensors")).set_len(0).unwrap();
    assert_eq!(first.to_f32(), want);
    for other in [copy(&table.clone()), copy(&first)] {
        assert_eq!(other.bytes().as_ptr(), first.bytes().as_ptr());
    }
}
