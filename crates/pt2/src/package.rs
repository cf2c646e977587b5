//! Unpacks a `.pt2` archive, and refuses one that cannot run here.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use zip::ZipArchive;

use crate::device::{Device, DeviceKind, Target};
use crate::scratch::Scratch;
use crate::signature::{self, Parameter};

/// A package's files, which stay unpacked until this is dropped. A restart therefore runs the same
/// code, even if the archive has been replaced.
pub struct Package {
    scratch: Scratch,
    pub(crate) library: PathBuf,
    /// Present if the library does not hold the weights itself.
    pub(crate) weights: Option<PathBuf>,
    target: Target,
    kind: DeviceKind,
    parameters: Vec<Parameter>,
}

impl Package {
    pub fn open(path: &Path) -> Result<Self> {
        let archive = ZipArchive::new(BufReader::new(File::open(path)?));
        let archive = archive.context("it is not a PT2 package, or is cut short")?;
        let scratch = Scratch::new().context("cannot make a temporary folder; set TMPDIR")?;
        let files = unpack(archive, scratch.path())?;
        let find = |end: &str| files.iter().find(|it| it.to_string_lossy().ends_with(end)).cloned();
        let (Some(library), Some(metadata)) = (find(".so"), find("wrapper_metadata.json")) else {
            bail!("it holds no compiled model; make it with aoti_compile_and_package");
        };
        if let Some(nodes) = find(".wrapper.json") {
            bail!(
                "it needs torch's proxy executor, which has no C interface, for {}; export the \
                 model without these operators",
                proxied_operators(&nodes)?.join(", ")
            );
        }
        let target: Target = serde_json::from_slice(&fs::read(metadata)?)?;
        let kind = target.kind()?;
        target.check_processor()?;
        let source = find(".wrapper.cpp").map(fs::read_to_string).transpose()?;
        let parameters = signature::read(&source.unwrap_or_default())?;
        forbid_executable_stack(&library).context("its library is damaged")?;
        Ok(Self { weights: find("_weights.blob"), scratch, library, target, kind, parameters })
    }

    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// What each input was compiled for. Empty if the package does not say.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// For a program that exits without dropping this. No process can start afterwards.
    pub fn remove_files(&self) {
        fs::remove_dir_all(self.folder()).ok();
    }

    pub(crate) fn check_device(&self, device: Device) -> Result<()> {
        match device {
            Device::Cpu => Ok(()),
            Device::Cuda(index) => self.target.check_gpu(index),
        }
    }

    /// Where its GPU kernels are.
    pub(crate) fn folder(&self) -> &Path {
        self.scratch.path()
    }
}

/// Copies the files of `NAME/data/aotinductor/MODEL` into `folder`, and returns their new paths.
fn unpack(mut archive: ZipArchive<BufReader<File>>, folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut first_model) = (Vec::new(), None);
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let Some(path) = entry.enclosed_name().filter(|_| entry.is_file()) else { continue };
        let (Some(model), Some(name)) = (path.parent(), path.file_name()) else { continue };
        if !model.parent().is_some_and(|it| it.ends_with("data/aotinductor")) {
            continue;
        }
        let first_model = first_model.get_or_insert_with(|| model.to_owned());
        ensure!(first_model == model, "it holds several models; package each by itself");
        let file = folder.join(name);
        let copied = File::create(&file).and_then(|mut file| io::copy(&mut entry, &mut file));
        copied.with_context(|| format!("cannot unpack it into {}", folder.display()))?;
        files.push(file);
    }
    Ok(files)
}

fn proxied_operators(nodes: &Path) -> Result<Vec<String>> {
    let graph: serde_json::Value = serde_json::from_slice(&fs::read(nodes)?)?;
    let nodes = graph["nodes"].as_array().into_iter().flatten();
    let targets = nodes.filter_map(|it| it["node"]["target"].as_str());
    let mut operators = Vec::from_iter(targets.map(String::from));
    operators.sort();
    operators.dedup();
    Ok(operators)
}

/// The library asks for an executable stack, which it does not need and glibc 2.41 refuses.
fn forbid_executable_stack(library: &Path) -> io::Result<()> {
    const PT_GNU_STACK: u64 = 0x6474_e551;
    const PF_X: u8 = 1;
    let file = File::options().read(true).write(true).open(library)?;
    let read = |offset: u64, bytes: usize| {
        let mut number = [0; 8];
        file.read_exact_at(&mut number[..bytes], offset).map(|()| u64::from_le_bytes(number))
    };
    // The fields e_phoff, e_phentsize and e_phnum of a 64-bit ELF file.
    let (table, entry_bytes, entries) = (read(0x20, 8)?, read(0x36, 2)?, read(0x38, 2)?);
    for entry in (0..entries).map(|index| table.saturating_add(index * entry_bytes)) {
        if read(entry, 4)? == PT_GNU_STACK {
            let flags = read(entry + 4, 1)? as u8;
            file.write_all_at(&[flags & !PF_X], entry + 4)?;
        }
    }
    Ok(())
}
