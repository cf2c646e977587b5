//! The wheel, which has the binary as a script and no Python.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{command, copy, empty_folder, root, run};
use crate::tools;

/// `baton` is another project's name on PyPI. `baton-cuda` looks for this one beside the binary.
const NAME: &str = "baton_server";
/// The start of 2000, like the files of the archive.
const EPOCH: &str = "946684800";

/// Packs a stripped `binary`, and leaves the wheel in `parent`.
pub fn pack(binary: &Path, version: &str, parent: &Path) -> Result<PathBuf> {
    // Python spells 1.0.0-rc.1 as 1.0.0rc1.
    let version = match version.split_once('-') {
        Some((release, candidate)) => format!("{release}{}", candidate.replace('.', "")),
        None => version.to_owned(),
    };
    let work = empty_folder(parent.join("wheel"))?;
    let scripts = empty_folder(work.join(format!("files/{NAME}-{version}.data/scripts")))?;
    let info = empty_folder(work.join(format!("files/{NAME}-{version}.dist-info")))?;
    copy(binary, &scripts.join("baton"))?;
    copy(&root().join("LICENSE"), &empty_folder(info.join("licenses"))?)?;
    fs::write(info.join("METADATA"), metadata(&version)?)?;
    let tag = format!("py3-none-linux_{ARCH}");
    // NVIDIA's wheels are purelib too, so all land in one folder even where there is a lib64.
    let about =
        format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: true\nTag: {tag}\n");
    fs::write(info.join("WHEEL"), about)?;

    let python = tools::python("packaging", "packaging/requirements.txt")?;
    let module = |args: &str| {
        let mut command = command(&python);
        command.current_dir(&work).env("SOURCE_DATE_EPOCH", EPOCH).arg("-m");
        run(command.args(args.split_whitespace()))
    };
    module("wheel pack files")?;
    // This reads from the binary's symbols which manylinux it can claim. With no patcher, it fails
    // if the binary needs a library that such a system may lack.
    module(&format!("auditwheel repair --patcher none -w tagged {NAME}-{version}-{tag}.whl"))?;

    let tagged = work.join("tagged").read_dir()?.next().context("auditwheel wrote no wheel")??;
    let wheel = parent.join(tagged.file_name());
    fs::rename(tagged.path(), &wheel)?;
    fs::remove_dir_all(work)?;
    Ok(wheel)
}

fn metadata(version: &str) -> Result<String> {
    let mut text = format!(
        "Metadata-Version: 2.4\n\
         Name: {}\n\
         Version: {version}\n\
         Summary: A language-model inference server\n\
         License-Expression: {}\n\
         License-File: LICENSE\n\
         Description-Content-Type: text/markdown\n\
         Provides-Extra: cuda\n",
        NAME.replace('_', "-"),
        env!("CARGO_PKG_LICENSE"),
    );
    let cuda = fs::read_to_string(root().join("packaging/cuda-requirements.txt"))?;
    for requirement in cuda.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        text += &format!("Requires-Dist: {requirement}; extra == \"cuda\"\n");
    }
    Ok(text + "\n" + &fs::read_to_string(root().join("README.md"))?)
}
