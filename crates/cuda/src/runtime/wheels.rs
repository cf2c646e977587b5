//! Finds NVIDIA's wheels, when pip has installed them together with Baton's.
//!
//! Only the environment that holds Baton's own wheel is searched. A binary that was installed in
//! another way never takes the libraries of a Python that happens to share its prefix.

use std::{
    env,
    path::{Path, PathBuf},
};

/// How the name of the folder starts in which pip records this version's wheel. Python spells a
/// pre-release in its own way, so that part is left out.
const RECORD: &str = concat!(
    "baton_server-",
    env!("CARGO_PKG_VERSION_MAJOR"),
    ".",
    env!("CARGO_PKG_VERSION_MINOR"),
    ".",
    env!("CARGO_PKG_VERSION_PATCH"),
);
/// CUDA 13's wheels share this folder.
const CUDA: &str = "nvidia/cu13/lib";
/// NCCL for CUDA 12 has the same folder, so it counts only beside [`CUDA`].
const NCCL: &str = "nvidia/nccl/lib";

/// The path of the library `file`, if one of the wheels has it.
pub fn find(file: &str) -> Option<PathBuf> {
    // This is the binary itself, and not the link to it that pipx or uv has put on `PATH`.
    find_beside(&env::current_exe().ok()?, file)
}

fn find_beside(program: &Path, file: &str) -> Option<PathBuf> {
    let packages = package_folders(program.parent()?.parent()?).find(|packages| {
        packages.join(CUDA).is_dir() && entries(packages, RECORD).next().is_some()
    })?;
    [CUDA, NCCL].map(|folder| packages.join(folder).join(file)).into_iter().find(|it| it.is_file())
}

/// Where pip may put packages when it puts their programs in `prefix/bin`: `site-packages` for an
/// environment or `--user`, `dist-packages` for Debian's own Python, and `prefix` for `--target`.
fn package_folders(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    let pythons = entries(&prefix.join("lib"), "python3");
    let names = ["site-packages", "dist-packages"];
    pythons.flat_map(move |python| names.map(|name| python.join(name))).chain([prefix.to_owned()])
}

/// What `folder` has under names that begin with `start`, in order.
fn entries(folder: &Path, start: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const BATON: &str = concat!("baton_server-", env!("CARGO_PKG_VERSION"), ".dist-info/RECORD");
    const OLD_BATON: &str = "baton_server-0.0.1.dist-info/RECORD";
    const NVRTC: &str = "nvidia/cu13/lib/libnvrtc.so.13";
    const LIBNCCL: &str = "nvidia/nccl/lib/libnccl.so.2";
    const SITE: &str = "lib/python3.12/site-packages";

    /// `installed` has folders of packages, each with its files. `want` is the one with both libraries.
    #[track_caller]
    fn check(installed: &[(&str, &[&str])], want: Option<&str>) {
        let prefix = tempfile::tempdir().unwrap();
        for (packages, files) in installed {
            for path in files.iter().map(|file| prefix.path().join(packages).join(file)) {
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, "").unwrap();
            }
        }
        let find = |file| find_beside(&prefix.path().join("bin/baton"), file);
        let path = |file| want.map(|packages| prefix.path().join(packages).join(file));
        assert_eq!(find("libnvrtc.so.13"), path(NVRTC));
        assert_eq!(find("libnccl.so.2"), path(LIBNCCL));
        assert_eq!(find("libcublasLt.so.13"), None);
    }

    #[test]
    fn libraries_come_from_the_environment_that_has_batons_wheel() {
        let all = &[BATON, NVRTC, LIBNCCL][..];
        for packages in [SITE, "lib/python3.13t/site-packages", "lib/python3.11/dist-packages", ""]
        {
            check(&[(packages, all)], Some(packages));
        }
        let other_python = ("lib/python3.10/site-packages", &[OLD_BATON, NVRTC, LIBNCCL][..]);
        check(&[other_python, (SITE, all)], Some(SITE));
        check(&[other_python, (SITE, &[BATON])], None);
        check(&[other_python], None); // installed by cargo
        check(&[(SITE, &[BATON, LIBNCCL])], None); // beside a PyTorch for CUDA 12
        check(&[], None);
    }
}
