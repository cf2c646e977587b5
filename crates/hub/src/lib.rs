//! Fetches a model by name into the cache that the Hugging Face Python client also uses.
//! Invariant: no weights are fetched for a config that is refused.

mod cache;
mod download;
mod error;
mod progress;
mod remote;
mod retry;

use std::{
    env, fmt,
    path::{Path, PathBuf},
};

use baton_model::{AdapterTargets, DraftModel, Model, ModelError, WeightFiles, files};

pub use self::error::HubError;
use self::{cache::Cache, error::FetchError, remote::Remote, retry::retry};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_REVISION: &str = "main";

const OPTIONAL_FILES: [&str; 12] = [
    files::GENERATION_CONFIG,
    files::TOKENIZER_CONFIG,
    files::SPECIAL_TOKENS_MAP,
    files::CHAT_TEMPLATE_JINJA,
    files::CHAT_TEMPLATE_JSON,
    files::TOOL_TEMPLATE,
    files::MODELOPT_CONFIG,
    files::GPTQ_CONFIG,
    files::AWQ_CONFIG,
    files::MODULES,
    files::PROCESSOR_FILES[0],
    files::PROCESSOR_FILES[1],
];

/// What a repository has to hold.
struct Contents {
    config: &'static str,
    /// Its one file of weights. Unset, they are a model's, which may be in shards.
    weights: Option<&'static str>,
    check_config: fn(&Path) -> Result<(), ModelError>,
    /// The first of these that it has is fetched. Empty if it needs no tokenizer.
    tokenizers: &'static [&'static str],
    optional: &'static [&'static str],
}

const MODEL: Contents = Contents {
    config: files::CONFIG,
    weights: None,
    check_config: Model::check_config,
    tokenizers: &[files::TOKENIZER, files::TIKTOKEN],
    optional: &OPTIONAL_FILES,
};

const HEAD: Contents = Contents {
    check_config: DraftModel::check_eagle3_config,
    tokenizers: &[],
    optional: &[],
    ..MODEL
};

const ADAPTER: Contents = Contents {
    config: files::ADAPTER_CONFIG,
    weights: Some(files::ADAPTER_WEIGHTS),
    check_config: AdapterTargets::check_config,
    ..HEAD
};

/// The folder for `model`: itself if it is one, or else that name's snapshot in the cache, fetched
/// as the `HF_*` variables direct. It blocks, so async code calls it on a thread of its own.
pub fn locate(model: &str, revision: Option<&str>) -> Result<PathBuf, HubError> {
    HubSettings::default().locate(model, revision)
}

/// What an operator sets in place of the `HF_*` variables.
#[derive(Clone, Default)]
pub struct HubSettings {
    pub cache: Option<PathBuf>,
    pub token: Option<String>,
}

impl fmt::Debug for HubSettings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("HubSettings").field("cache", &self.cache).finish_non_exhaustive()
    }
}

impl HubSettings {
    /// Like [`locate`].
    pub fn locate(&self, model: &str, revision: Option<&str>) -> Result<PathBuf, HubError> {
        self.find(model, revision, &MODEL)
    }

    /// The same for an EAGLE-3 head.
    pub fn locate_head(&self, head: &str, revision: Option<&str>) -> Result<PathBuf, HubError> {
        self.find(head, revision, &HEAD)
    }

    /// The same for a LoRA adapter.
    pub fn locate_adapter(&self, adapter: &str) -> Result<PathBuf, HubError> {
        self.find(adapter, None, &ADAPTER)
    }

    fn find(
        &self,
        model: &str,
        revision: Option<&str>,
        contents: &Contents,
    ) -> Result<PathBuf, HubError> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(path.into());
        }
        if path.exists() {
            return Err(HubError::NotAFolder(path.into()));
        }
        let usual = Hub::from_vars(|name| env::var(name).ok());
        let Self { cache, token } = self.clone();
        let hub =
            Hub { cache: cache.unwrap_or(usual.cache), token: token.or(usual.token), ..usual };
        hub.snapshot(model, revision, contents)
    }
}

/// Where models come from and where they are kept.
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// Use the cache alone.
    pub offline: bool,
}

impl Hub {
    /// Reads the settings from environment variables, with the Python client's precedence.
    pub fn from_vars(var: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[&str]| names.iter().find_map(|x| var(x).filter(|x| !x.is_empty()));
        let user = first(&["HOME"]).map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        let path = |names: &[&str]| {
            let path = PathBuf::from(first(names)?);
            Some(path.strip_prefix("~").map(|rest| user.join(rest)).unwrap_or(path))
        };
        let home = path(&["HF_HOME"]).unwrap_or_else(|| {
            path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user.join(".cache")).join("huggingface")
        });
        let token = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
            let file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
            files::read_optional(&file).ok()?
        });
        let offline = first(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).unwrap_or_default();
        Self {
            endpoint: first(&["HF_ENDPOINT"]).unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
                .unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: ["1", "on", "yes", "true"].contains(&offline.to_lowercase().as_str()),
        }
    }

    /// The snapshot folder of `name` at a branch, tag or commit, with every file that loading it
    /// needs. When it cannot be fetched or stored, a complete copy in the cache stands in.
    pub fn fetch(&self, name: &str, revision: Option<&str>) -> Result<PathBuf, HubError> {
        self.snapshot(name, revision, &MODEL)
    }

    /// The same for an EAGLE-3 head.
    pub fn fetch_head(&self, name: &str, revision: Option<&str>) -> Result<PathBuf, HubError> {
        self.snapshot(name, revision, &HEAD)
    }

    /// The same for a LoRA adapter.
    pub fn fetch_adapter(&self, name: &str) -> Result<PathBuf, HubError> {
        self.snapshot(name, None, &ADAPTER)
    }

    fn snapshot(
        &self,
        name: &str,
        revision: Option<&str>,
        contents: &Contents,
    ) -> Result<PathBuf, HubError> {
        let fail = |problem: String| HubError::Unavailable { model: name.into(), problem };
        let revision = revision.unwrap_or(DEFAULT_REVISION);
        let cache = Cache::new(&self.cache, name, revision).map_err(fail)?;
        if self.offline {
            return cache.complete_snapshot(contents).ok_or_else(|| {
                fail(format!(
                    "revision {revision:?} is not complete in {}; unset HF_HUB_OFFLINE to fetch it",
                    self.cache.display()
                ))
            });
        }
        let remote = Remote::new(self, name, contents.config).map_err(fail)?;
        let problem = match update(&remote, &cache, revision, contents) {
            Ok(folder) => return Ok(folder),
            Err(FetchError::Local(error @ HubError::Io { .. })) => error.to_string(),
            Err(FetchError::Local(error)) => return Err(error),
            Err(FetchError::Refused(problem) | FetchError::Interrupted(problem)) => problem,
            Err(FetchError::Busy { status, wait }) => {
                format!("the hub answered {status}; try again in {wait:.0?}")
            }
        };
        let folder = cache.complete_snapshot(contents).ok_or_else(|| fail(problem.clone()))?;
        tracing::warn!("using the cached copy of {name}: {problem}");
        Ok(folder)
    }
}

/// Brings the cache up to date. The revision is pinned to a commit first, so that a push in the
/// meantime cannot mix two versions, and recorded last, so that it never names a partial snapshot.
fn update(
    remote: &Remote,
    cache: &Cache,
    revision: &str,
    contents: &Contents,
) -> Result<PathBuf, FetchError> {
    // A model that is in the cache does not wait for a hub that is busy or away.
    let commit = match cache.complete_snapshot(contents) {
        Some(_) => remote.commit(revision)?,
        None => retry(|| remote.commit(revision))?,
    };
    let folder = cache.snapshot(&commit);
    let fetch = |file: &str| download::ensure(remote, cache, &commit, file);
    let lacks = |file: &str| FetchError::Refused(format!("its repository has no {file}"));
    let require = |file: &str| fetch(file)?.ok_or_else(|| lacks(file));

    // Refuse an unsupported model before its weights are fetched. Weights that are here already are
    // left to the load, which can tell whether a quantizer's config is theirs or a leftover.
    let has_weights = cache.complete_snapshot(&Contents { tokenizers: &[], ..*contents }).as_ref()
        == Some(&folder);
    let check = || if has_weights { Ok(()) } else { (contents.check_config)(&folder) };
    require(contents.config)?;
    check().map_err(HubError::Model)?;
    if let [usual, ..] = contents.tokenizers {
        let found = contents.tokenizers.iter().find_map(|file| fetch(file).transpose());
        found.unwrap_or_else(|| Err(lacks(usual)))?;
    }
    for file in contents.optional {
        fetch(file)?;
    }
    for file in files::sentence_transformers_files(&folder) {
        fetch(&file)?;
    }
    // A quantizer's own config is among those.
    check().map_err(HubError::Model)?;
    if let Some(weights) = contents.weights {
        require(weights)?;
    } else if fetch(files::WEIGHTS)?.is_none() {
        fetch(files::WEIGHTS_INDEX)?.ok_or_else(|| {
            FetchError::Refused("its repository has no weights in the safetensors format".into())
        })?;
        for shard in WeightFiles::find(&folder).map_err(HubError::Model)?.names() {
            require(shard)?;
        }
    }
    cache.record(&commit)?;
    Ok(folder)
}
