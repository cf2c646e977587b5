//! Installs PyTorch, and compiles with it the packages that the tests serve.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::shell::{command, empty_folder, root, run, target_dir};

/// conda-forge has a build for the CPU. PyPI's needs gigabytes of CUDA's libraries.
const FROM_CONDA: &str = "pytorch=2.13.0=cpu_generic_py311* torchvision=0.28.0 pip";
const FROM_PYPI: &str =
    "peft==0.22.0 timm==1.0.32 transformers==5.27.1 tritonclient[grpc,http]==2.75.0";
/// The guide exports this model, and is tested with no network.
const DOWNLOAD: &str = "import timm; timm.create_model('resnet18.a1_in1k', pretrained=True)";
const SCRIPT: &str = "tools/models/make_pt2_repository.py";

/// Fills target/tools/torch and target/tools/pt2, unless they are up to date.
pub fn install() -> Result<()> {
    let tools = target_dir()?.join("tools");
    let (torch, packages) = (tools.join("torch"), tools.join("pt2"));
    let python = || command(torch.join("bin/python"));
    let versions = format!("{}\n{FROM_CONDA}\n{FROM_PYPI}", torch.display());
    make(&torch, &versions, || {
        fs::remove_dir(&torch)?;
        let create = ["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"];
        run(command("micromamba").args(create).arg(&torch).args(FROM_CONDA.split(' ')))?;
        run(python().args(["-m", "pip", "install", "--quiet"]).args(FROM_PYPI.split(' ')))
    })?;
    run(python().args(["-c", DOWNLOAD]))?;

    // A package runs only on the kind of processor that compiled it.
    let processor = fs::read_to_string("/proc/cpuinfo")?;
    let features = processor.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    let recipe = format!("{versions}\n{features}\n{}", fs::read_to_string(root().join(SCRIPT))?);
    make(&packages, &recipe, || run(python().arg(SCRIPT).arg(&packages)))
}

/// Has `fill` fill the emptied `folder`, unless that was last done to the end by the same recipe.
fn make(folder: &Path, recipe: &str, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    let receipt = folder.join("installed.txt");
    if !fs::read_to_string(&receipt).is_ok_and(|installed| installed == recipe) {
        empty_folder(folder.to_owned())?;
        fill()?;
        fs::write(receipt, recipe)?;
    }
    Ok(())
}
