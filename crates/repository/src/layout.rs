//! Finds the models in a repository's folder: `MODEL/config.pbtxt` and `MODEL/VERSION/model.pt2`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_proto::inference::ModelConfig;
use baton_proto::inference::model_version_policy::PolicyChoice;

use crate::config::{self, Settings};

/// One version of a model that is to be served.
pub struct Version {
    pub number: u64,
    pub package: PathBuf,
    pub config: ModelConfig,
    pub settings: Settings,
}

/// By name and then by number.
pub fn read(repository: &Path) -> Result<Vec<Version>> {
    let mut versions = Vec::new();
    for (name, folder) in folders(repository)? {
        let path = folder.join("config.pbtxt");
        if path.exists() {
            versions
                .extend(model(&name, &folder, &path).with_context(|| crate::cannot_serve(&path))?);
        } else {
            let has_package = folders(&folder).is_ok_and(|versions| {
                versions.iter().any(|(_, version)| version.join(config::PACKAGE).exists())
            });
            ensure!(!has_package, "{} is missing", path.display());
            tracing::warn!(model = name, "skipped a folder that has no config.pbtxt");
        }
    }
    ensure!(
        !versions.is_empty(),
        "{} holds no model with the platform \"{}\"; a model is a folder in it with a config.pbtxt",
        repository.display(),
        config::PLATFORM
    );
    Ok(versions)
}

fn model(name: &str, folder: &Path, config: &Path) -> Result<Vec<Version>> {
    let mut config = config::parse(&fs::read_to_string(config)?)?;
    if config.platform != config::PLATFORM {
        let (platform, backend) = (&config.platform, &config.backend);
        tracing::warn!(model = name, platform, backend, "skipped a model that is not torch_aoti");
        return Ok(Vec::new());
    }
    config::complete(&mut config, name)?;
    let settings = Settings::new(&config, folder)?;
    // Like Triton, this passes over a name such as `007`.
    let number = |name: String| name.parse().ok().filter(|it: &u64| it.to_string() == name);
    let present = folders(folder)?.into_iter().filter_map(|(name, _)| number(name));
    let policy = config.version_policy.as_ref().and_then(|it| it.policy_choice.as_ref());
    let version = |number: u64| Version {
        number,
        package: folder.join(number.to_string()).join(&config.default_model_filename),
        config: config.clone(),
        settings: settings.clone(),
    };
    Ok(choose(present.collect(), policy)?.into_iter().map(version).collect())
}

fn choose(mut numbers: Vec<u64>, policy: Option<&PolicyChoice>) -> Result<Vec<u64>> {
    numbers.sort_unstable();
    ensure!(!numbers.is_empty(), "the model has no version; put its package in a folder named 1");
    match policy {
        Some(PolicyChoice::Latest(latest)) => {
            numbers.drain(..numbers.len().saturating_sub(latest.num_versions as usize));
        }
        Some(PolicyChoice::Specific(specific)) => {
            for &wanted in &specific.versions {
                let is_present = numbers.contains(&(wanted as u64));
                ensure!(is_present, "version_policy names version {wanted}, which has no folder");
            }
            numbers.retain(|&number| specific.versions.contains(&(number as i64)));
        }
        Some(PolicyChoice::All(_)) | None => {}
    }
    ensure!(!numbers.is_empty(), "version_policy chooses no version");
    Ok(numbers)
}

/// The folders in `parent` that are not hidden, by name.
fn folders(parent: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut folders = Vec::new();
    for entry in
        fs::read_dir(parent).with_context(|| format!("cannot read {}", parent.display()))?
    {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_dir() && !name.starts_with('.') {
            folders.push((name, entry.path()));
        }
    }
    folders.sort();
    Ok(folders)
}
