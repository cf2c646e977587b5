//! Installs, under the target folder, what the checks need beyond Rust.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::shell::{command, output, root, run, target_dir};

/// Programs that the checks start, each with the conda-forge package that has it.
const PROGRAMS: &[(&str, &str)] = &[
    ("actionlint", "actionlint"),
    ("buf", "buf"),
    ("etcd", "etcd"),
    ("grpcurl", "grpcurl"),
    ("helm", "kubernetes-helm"),
    // With kube-controller-manager.
    ("kube-apiserver", "kubernetes-server"),
];

/// An environment in which the installed tools are found.
pub struct Tools {
    path: OsString,
    library_path: OsString,
}

impl Tools {
    /// Installs whatever is missing; with everything in place this needs no network.
    pub fn install() -> Result<Self> {
        let home = target_dir()?.join("tools");
        let python = python("python", "xtask/requirements.txt")?;

        let mut folders = vec![python.with_file_name("")];
        for (program, package) in PROGRAMS {
            if !is_on_path(program) {
                folders.push(install_program(program, package, &home.join(program))?);
            }
        }
        if !is_on_path("promtool") || !is_on_path("prometheus") {
            folders.push(install_prometheus(&home.join("prometheus"))?);
        }
        Ok(Self {
            path: prepend(folders, "PATH")?,
            library_path: prepend(vec![nvrtc_folder(&python)?], "LD_LIBRARY_PATH")?,
        })
    }

    /// A command that runs in the repository's root, and finds the tools.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command(program);
        command.env("PATH", &self.path).env("LD_LIBRARY_PATH", &self.library_path);
        command
    }
}

/// Finds or installs one program alone, whose conda-forge package has its name.
pub fn program(name: &str) -> Result<PathBuf> {
    if let Some(program) = find_on_path(name) {
        return Ok(program);
    }
    Ok(install_program(name, name, &target_dir()?.join("tools").join(name))?.join(name))
}

/// Finds or makes the environment `name` with these requirements, and returns its interpreter.
pub fn python(name: &str, requirements: &str) -> Result<PathBuf> {
    let (venv, requirements) = (target_dir()?.join("tools").join(name), root().join(requirements));
    // Written last, so that an interrupted install starts over. A venv cannot be moved, so its
    // path is part of what must match.
    let receipt = venv.join("installed.txt");
    let wanted = format!("{}\n{}", venv.display(), fs::read_to_string(&requirements)?);
    let python = venv.join("bin/python");
    if python.exists() && fs::read_to_string(&receipt).is_ok_and(|installed| installed == wanted) {
        return Ok(python);
    }
    run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&venv))
        .context("the checks need Python 3.11 or later with its venv module (python3-venv)")?;
    let install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r"];
    run(Command::new(&python).args(install).arg(requirements))?;
    fs::write(receipt, wanted)?;
    Ok(python)
}

/// Where the NVRTC wheel keeps its libraries, with which kernels compile without a GPU.
fn nvrtc_folder(python: &Path) -> Result<PathBuf> {
    let script = "import sysconfig; print(sysconfig.get_path('platlib'))";
    let packages = output(Command::new(python).args(["-c", script]))?;
    Ok(Path::new(&packages).join("nvidia/cu13/lib"))
}

/// Returns the folder that holds `program`.
fn install_program(program: &str, package: &str, prefix: &Path) -> Result<PathBuf> {
    let folder = prefix.join("bin");
    if folder.join(program).exists() {
        return Ok(folder);
    }
    if !is_on_path("micromamba") {
        bail!(
            "{program} is needed; put it on PATH, or install micromamba, with which it is \
             fetched from conda-forge"
        );
    }
    let create = ["create", "--yes", "--quiet", "--channel", "conda-forge", package, "--prefix"];
    run(Command::new("micromamba").args(create).arg(prefix))?;
    Ok(folder)
}

/// conda-forge's package lacks promtool, so this unpacks Debian's. With package lists of its own,
/// apt needs no root and changes nothing outside `prefix`.
fn install_prometheus(prefix: &Path) -> Result<PathBuf> {
    const SCRIPT: &str = r#"
        set -e
        mkdir -p lists/partial cache
        apt="apt-get -qq -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD/cache"
        apt="$apt -o APT::Sandbox::User=$(id -un)"
        $apt update
        $apt download prometheus
        dpkg-deb --extract prometheus_*.deb .
        # Since Debian 13 it is a package of its own.
        [ -e usr/bin/promtool ] || { $apt download promtool; dpkg-deb --extract promtool_*.deb .; }
        mv usr/bin ../bin
    "#;
    let (folder, download) = (prefix.join("bin"), prefix.join("download"));
    if !folder.exists() {
        fs::create_dir_all(&download)?;
        run(Command::new("sh").args(["-c", SCRIPT]).current_dir(&download))
            .context("prometheus and promtool are needed; put them on PATH")?;
        fs::remove_dir_all(download)?;
    }
    Ok(folder)
}

fn is_on_path(program: &str) -> bool {
    find_on_path(program).is_some()
}

fn find_on_path(program: &str) -> Option<PathBuf> {
    folders_in("PATH").iter().map(|folder| folder.join(program)).find(|path| path.is_file())
}

pub fn prepend(folders: Vec<PathBuf>, variable: &str) -> Result<OsString> {
    Ok(env::join_paths([folders, folders_in(variable)].concat())?)
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).iter().flat_map(env::split_paths).collect()
}
