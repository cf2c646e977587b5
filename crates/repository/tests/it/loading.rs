use std::fs::{self, File};
use std::io::{Read, Write};

use baton_repository::{ErrorKind, Options, Repository};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::harness::*;

#[track_caller]
fn assert_contains(text: &str, fragment: &str) {
    assert!(text.contains(fragment), "{text}");
}

#[tokio::test]
async fn the_version_policy_chooses_among_numbered_folders() {
    let cases: [(_, &[u64]); 4] = [
        ("", &[10]),
        ("latest { num_versions: 2 }", &[2, 10]),
        ("all {}", &[1, 2, 10]),
        ("specific { versions: 2 }", &[2]),
    ];
    for (policy, wanted) in cases {
        let folder = Folder::new("affine", &[("", &format!("version_policy {{ {policy} }}"))]);
        ["2", "10", "011", "old"].into_iter().for_each(|version| folder.add_version(version));
        fs::create_dir(folder.path("../other")).unwrap();
        fs::write(folder.path("../other/config.pbtxt"), "backend: 'onnxruntime'").unwrap();
        let repository = Repository::load(folder.options()).await.unwrap();
        assert_eq!(Vec::from_iter(repository.models().iter().map(|it| it.version())), wanted);
        assert_eq!(Some(&repository.model(&folder.name, None).unwrap().version()), wanted.last());
        assert_eq!(
            repository.model(&folder.name, Some(3)).err().unwrap().kind,
            ErrorKind::NotFound
        );
    }
}

#[tokio::test]
async fn a_configuration_that_disagrees_with_its_package_is_refused() {
    let bias = r#"{ name: "KWARGS[bias]" data_type: TYPE_FP32 dims: [ 3 ] }"#;
    for (edit, cause) in [
        (("TYPE_FP32", "TYPE_INT32"), "it takes ARGS[0] as FP32, and config.pbtxt says INT32"),
        (("[ 4 ]", "[ 5 ]"), "in the shape [1 to 8, 4], and config.pbtxt gives it [-1, 5]"),
        (("[ 4 ]", "[ 4, 1 ]"), "in the shape [1 to 8, 4]"),
        (("size: 8", "size: 9"), "max_batch_size is 9, but it takes 1 to 8 rows of ARGS[0]"),
        (("KWARGS[bias]", "bias"), "no input bias; its inputs are ARGS[0], KWARGS[bias]"),
        (("KWARGS[bias]", "INPUT__0"), "ARGS[0] and INPUT__0 are both its input ARGS[0]"),
        ((&format!(",\n  {bias}"), ""), "config.pbtxt lacks its input KWARGS[bias]"),
        (
            ("RESULT[y]", "OUTPUT__2"),
            "no output OUTPUT__2; its outputs are RESULT[y], RESULT[sums]",
        ),
        (("KIND_CPU", "KIND_GPU"), "compiled for the CPU, and its instance_group has KIND_GPU"),
        (("", "version_policy { specific { versions: 4 } }"), "version 4, which has no folder"),
        (("torch_aoti", "pytorch_libtorch"), "holds no model with the platform \"torch_aoti\""),
    ] {
        assert_contains(&Folder::new("affine", &[edit]).refusal().await, cause);
    }
}

/// `affine`, with `old` replaced in the files of its package whose names end in `suffix`.
fn repacked(suffix: &str, old: &str, new: &str) -> Folder {
    let folder = Folder::new("affine", &[]);
    let mut archive = ZipArchive::new(File::open(&folder.package).unwrap()).unwrap();
    fs::remove_file(folder.path("1/model.pt2")).unwrap();
    let mut copy = ZipWriter::new(File::create(folder.path("1/model.pt2")).unwrap());
    for index in 0..archive.len() {
        let (mut entry, mut bytes) = (archive.by_index(index).unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        let name = entry.name().unwrap();
        if name.ends_with(suffix) {
            let at = bytes.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
            bytes.splice(at..at + old.len(), new.bytes());
        }
        copy.start_file(name, SimpleFileOptions::default()).unwrap();
        copy.write_all(&bytes).unwrap();
    }
    copy.finish().unwrap();
    folder
}

#[tokio::test]
async fn a_package_that_cannot_run_here_is_refused_with_the_cause() {
    let metadata = |key: &str, value: &str| {
        repacked("_metadata.json", &format!("{key}\":"), &format!("{key}\": \"{value}\", \"was\":"))
    };
    let narrowed = repacked(".wrapper.cpp", "_size[0] < 2)", "_size[0] < 16)");
    let newer_torch = repacked(".so", "aoti_torch_empty_strided", "aoti_torch_of_the_future");
    let (cut_short, unconfigured) = (repacked("nothing", "", ""), Folder::new("affine", &[]));
    let file = File::options().write(true).open(cut_short.path("1/model.pt2"));
    file.unwrap().set_len(1000).unwrap();
    fs::remove_file(unconfigured.path("config.pbtxt")).unwrap();
    for (folder, cause) in [
        (Folder::new("inverse", &[]), "proxy executor, which has no C interface, for aten::"),
        (metadata("AOTI_MACHINE", "s390x"), "compiled for s390x"),
        (metadata("AOTI_CPU_ISA", "ZVECTOR"), "a processor with zvector"),
        (metadata("AOTI_DEVICE_KEY", "xpu"), "for the device \"xpu\""),
        (metadata("AOTI_DEVICE_KEY", "cuda"), "compiled for CUDA"),
        (narrowed, "if it has convolutions, turn off torch.backends.mkldnn"),
        (newer_torch, "serve it with the version of torch that exported it"),
        (cut_short, "1/model.pt2: it is not a PT2 package, or is cut short"),
        (unconfigured, "config.pbtxt is missing"),
    ] {
        assert_contains(&folder.refusal().await, cause);
    }
}

#[tokio::test]
async fn a_folder_without_libtorch_is_named() {
    let folder = Folder::new("affine", &[]);
    let options = Options { libtorch: Some(folder.path("1")), ..folder.options() };
    let error = Repository::load(options).await.err().unwrap();
    assert_contains(&error.to_string(), "there is no libtorch.so in");
}
