//! Reads what sentence-transformers saves beside a model.

use std::path::{Component, Path};

use serde::Deserialize;
use serde_json::Value;

use crate::{ModelError, Pooling, Result, config::Fields, files};

/// Older files have a flag for each way to pool.
const MODE_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_lasttoken", "lasttoken"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
];
const FETCH_IT: &str = "modules.json names it, so copy or fetch it too";

/// All is unset for a folder that sentence-transformers did not save.
#[derive(Default)]
pub(super) struct SentenceFiles {
    pub pooling: Option<Pooling>,
    pub normalizes: bool,
    /// A decoder's score is the logit of the first of these tokens, less that of any second.
    pub score_tokens: Option<(u32, Option<u32>)>,
    pub max_length: Option<usize>,
    pub lower_case: bool,
    /// The default prompt.
    pub prompt: String,
    pub dimensions: Option<u32>,
    /// The class of PyTorch that a score goes through.
    pub activation: Option<String>,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

impl Module {
    /// Classes have moved between releases, but kept their names.
    fn class(&self) -> &str {
        let name = self.r#type.rsplit('.').next();
        name.filter(|_| self.r#type.starts_with("sentence_transformers.")).unwrap_or(&self.r#type)
    }

    /// `None` if it has none that matters, or if that would lie outside the model's folder.
    fn config_file(&self) -> Option<String> {
        let is_inside =
            Path::new(&self.path).components().all(|x| matches!(x, Component::Normal(_)));
        (is_inside && !self.path.is_empty() && ["Pooling", "LogitScore"].contains(&self.class()))
            .then(|| format!("{}/{}", self.path, files::CONFIG))
    }

    fn config(&self, folder: &Path) -> Result<Fields> {
        let problem = format!("the path {:?} names no folder inside the model's", self.path);
        let outside = || ModelError::invalid(&folder.join(files::MODULES), problem);
        let path = folder.join(self.config_file().ok_or_else(outside)?);
        Fields::parse(&path, &files::read_required(&path, FETCH_IT)?)
    }
}

fn modules(folder: &Path) -> Result<Vec<Module>> {
    let path = folder.join(files::MODULES);
    let Some(json) = files::read_optional(&path)? else { return Ok(Vec::new()) };
    serde_json::from_str(&json).map_err(|error| {
        let problem = format!("not a list of modules ({error}); correct it or fetch it again");
        ModelError::invalid(&path, problem)
    })
}

/// The further files that the folder's `modules.json` calls for. Loading reports any fault of it.
pub fn sentence_transformers_files(folder: &Path) -> Vec<String> {
    let modules = modules(folder).unwrap_or_default();
    let settings = [files::TRANSFORMER_CONFIG, files::SENTENCE_CONFIG].map(String::from);
    let settings = settings.into_iter().filter(|_| !modules.is_empty());
    settings.chain(modules.iter().filter_map(Module::config_file)).collect()
}

/// Whether the folder is that of a model for embeddings.
pub(super) fn has_pooling(folder: &Path) -> Result<bool> {
    Ok(modules(folder)?.iter().any(|module| module.class() == "Pooling"))
}

impl SentenceFiles {
    pub fn read(folder: &Path) -> Result<Self> {
        let optional = |name| {
            let path = folder.join(name);
            Fields::parse(&path, files::read_optional(&path)?.as_deref().unwrap_or("{}"))
        };
        let transformer = optional(files::TRANSFORMER_CONFIG)?;
        let model = optional(files::SENTENCE_CONFIG)?;
        let prompt = match (model.object("prompts")?, model.get::<String>("default_prompt_name")?) {
            (Some(prompts), Some(name)) => prompts.require(&name)?,
            _ => String::new(),
        };
        let mut found = Self {
            max_length: transformer.size("max_seq_length")?,
            lower_case: transformer.flag("do_lower_case")?,
            prompt,
            dimensions: model.get("truncate_dim")?,
            activation: model.get("activation_fn")?,
            ..Self::default()
        };
        for module in modules(folder)? {
            match module.class() {
                "Transformer" | "Dropout" => {}
                "Normalize" => found.normalizes = true,
                "Pooling" => {
                    let config = module.config(folder)?;
                    if !found.prompt.is_empty() {
                        config.refuse_unless("include_prompt", &[true.into()])?;
                    }
                    found.pooling = Some(pooling(&config)?);
                }
                "LogitScore" => {
                    let config = module.config(folder)?;
                    let yes = config.require("true_token_id")?;
                    found.score_tokens = Some((yes, config.get("false_token_id")?));
                }
                other => {
                    let remedy = "only Transformer, Pooling, Normalize and LogitScore are";
                    let (path, what) =
                        (folder.join(files::MODULES), format!("the module {other:?}"));
                    return Err(ModelError::unsupported(&path, what, remedy));
                }
            }
        }
        Ok(found)
    }
}

fn pooling(config: &Fields) -> Result<Pooling> {
    let mut modes = match config.get("pooling_mode")? {
        Some(Value::Array(modes)) => modes,
        mode => Vec::from_iter(mode),
    };
    if modes.is_empty() {
        for (flag, mode) in MODE_FLAGS {
            modes.extend(config.flag(flag)?.then(|| mode.into()));
        }
    }
    let only = match &modes[..] {
        [] => Some(Pooling::Mean),
        [mode] => Pooling::deserialize(mode).ok(),
        _ => None,
    };
    only.ok_or_else(|| {
        let what = format!("pooling by {}", Value::from(modes));
        config.unsupported(what, "only one of cls, lasttoken, mean and max is")
    })
}
