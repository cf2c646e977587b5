//! Decides whether a model gives embeddings or scores, and how: from the operator's flags, then the
//! files of sentence-transformers, then `config.json`.

mod sentence;

use std::path::Path;

use serde_json::{Value, json};

use self::sentence::SentenceFiles;
pub use self::sentence::sentence_transformers_files;
use crate::{
    Decoder, Linear, Overrides, Pooler, Pooling, Result, Tensor, TextFiles,
    checkpoint::Checkpoint,
    config::{Config, Fields},
    families::Module,
};

/// How the names of architectures end: one without a head, and one with a head for scores.
pub(crate) const BARE_MODEL: &str = "Model";
pub(crate) const CLASSIFIER: &str = "ForSequenceClassification";
/// A decoder's own head for scores.
const SCORE: &str = "score";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// A text becomes a vector.
    Embed,
    /// A query and a document together become a logit.
    Score,
}

/// What is unset follows from the model's files.
#[derive(Clone, Debug, Default)]
pub struct PoolingOverrides {
    /// Whether the model pools or generates.
    pub pools: Option<bool>,
    pub task: Option<Task>,
    pub pooling: Option<Pooling>,
    pub use_activation: Option<bool>,
    pub dimensions: Option<u32>,
}

/// How a query and a document become one prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PairFormat {
    Separated,
    Template,
    Concatenated,
}

/// What is done before and after a pooling model. The link's `LinkPooler` explains the fields.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolerConfig {
    pub task: Task,
    pub pooling: Pooling,
    pub width: u32,
    pub use_activation: bool,
    pub dimensions: Option<u32>,
    pub allowed_dimensions: Vec<u32>,
    pub lower_case: bool,
    pub prompt: String,
    pub pair_format: PairFormat,
    /// A decoder's score is the logit of the first of these tokens, less that of any second.
    score_tokens: Option<(u32, Option<u32>)>,
}

impl PoolerConfig {
    /// For the fingerprint, so it must not change once it is released.
    pub(crate) fn to_json(&self) -> String {
        let kinds = [self.task as u8, self.pooling as u8, self.pair_format as u8];
        let Self { use_activation, dimensions, lower_case, prompt, score_tokens, .. } = self;
        json!([kinds, use_activation, dimensions, lower_case, prompt, score_tokens]).to_string()
    }
}

/// All that is known of a pooler before the weights are taken.
pub(crate) struct Recipe {
    pub config: PoolerConfig,
    max_length: Option<usize>,
    file: Fields,
}

impl Recipe {
    pub fn for_encoder(
        folder: &Path,
        file: &Fields,
        text: &TextFiles,
        overrides: &Overrides,
    ) -> Result<Self> {
        if overrides.pooling.pools == Some(false) {
            let problem = "the model is an encoder, which generates no text; use --runner pooling";
            return Err(file.invalid(problem));
        }
        let recipe = Self::new(folder, file, text, overrides, Pooling::First)?;
        if recipe.config.task == Task::Score {
            recipe.check_labels()?;
        }
        Ok(recipe)
    }

    /// `None` for one that generates.
    pub fn for_decoder(
        folder: &Path,
        file: &Fields,
        text: &TextFiles,
        checkpoint: &Checkpoint,
        overrides: &Overrides,
    ) -> Result<Option<Self>> {
        let asked = &overrides.pooling;
        let pools = match asked.pools.or(asked.task.map(|_| true)) {
            Some(pools) => pools,
            None => {
                is_a(file, BARE_MODEL)? || is_a(file, CLASSIFIER)? || sentence::has_pooling(folder)?
            }
        };
        if !pools {
            return Ok(None);
        }
        let mut recipe = Self::new(folder, file, text, overrides, Pooling::Last)?;
        let config = &mut recipe.config;
        if config.task == Task::Embed {
            return Ok(Some(recipe));
        }
        if config.pair_format == PairFormat::Separated {
            config.pair_format = PairFormat::Concatenated;
            tracing::warn!(
                "the model has no template for a query and a document, so each pair is joined as it \
                 is; give --chat-template, unless clients send the prompt that the model expects"
            );
        }
        if checkpoint.has_weight(&format!("{SCORE}.weight")) {
            config.score_tokens = None;
        } else if let Some(words) = file.get::<Vec<String>>("classifier_from_token")? {
            config.score_tokens = Some(score_tokens(file, text, &words)?);
        } else if config.score_tokens.is_none() {
            return Err(file.invalid(
                "the model has no head for scores; name the tokens that stand for one, as in \
                 --hf-overrides '{\"classifier_from_token\": [\"no\", \"yes\"]}'",
            ));
        }
        Ok(Some(recipe))
    }

    fn new(
        folder: &Path,
        file: &Fields,
        text: &TextFiles,
        overrides: &Overrides,
        usual: Pooling,
    ) -> Result<Self> {
        let (asked, found) = (&overrides.pooling, SentenceFiles::read(folder)?);
        let scores = is_a(file, CLASSIFIER)?
            || file.has("classifier_from_token")
            || found.score_tokens.is_some();
        let task = asked.task.unwrap_or(if scores { Task::Score } else { Task::Embed });
        let use_activation = match (asked.use_activation, task) {
            (Some(asked), _) => asked,
            (None, Task::Embed) => found.normalizes || found.pooling.is_none(),
            (None, Task::Score) => has_sigmoid(file, found.activation)?,
        };
        let has_template = overrides.chat_template.is_some() || has_pair_template(text);
        let config = PoolerConfig {
            task,
            pooling: asked.pooling.or(found.pooling).unwrap_or(usual),
            width: 1,
            use_activation,
            dimensions: asked.dimensions.or(found.dimensions),
            allowed_dimensions: file.get("matryoshka_dimensions")?.unwrap_or_default(),
            lower_case: found.lower_case,
            prompt: found.prompt,
            pair_format: if has_template { PairFormat::Template } else { PairFormat::Separated },
            score_tokens: found.score_tokens.filter(|_| task == Task::Score),
        };
        // The operator may ask for more than the model was trained on.
        let trained = found.max_length.or_else(|| tokenizer_limit(text));
        let max_length = trained.map(|length| length.max(overrides.context_limit.unwrap_or(0)));
        Ok(Self { config, max_length, file: file.clone() })
    }

    fn check_labels(&self) -> Result<()> {
        let named = self.file.object("id2label")?.map(|labels| labels.keys().count());
        match named.or(self.file.size("num_labels")?) {
            None | Some(1) => Ok(()),
            Some(labels) => Err(self.file.unsupported(
                format!("a classifier with {labels} labels"),
                "use a reranker, which has one, or --convert embed",
            )),
        }
    }

    /// Without any matrices yet.
    pub fn pooler(&self) -> Pooler {
        Pooler { pooling: self.config.pooling, dense: None, classifier: None }
    }

    pub fn reads_logits(&self) -> bool {
        self.config.score_tokens.is_some()
    }

    /// A decoder's own head for scores, if that is what it uses.
    pub fn take_classifier(
        &self,
        checkpoint: &Checkpoint,
        config: &Config,
    ) -> Result<Option<Linear>> {
        if self.config.task == Task::Embed || self.reads_logits() {
            return Ok(None);
        }
        self.check_labels()?;
        let root = Module::root(checkpoint, config);
        root.linear(SCORE, [1, config.hidden_size], root.child(SCORE).has("bias")).map(Some)
    }

    pub fn finish_decoder(
        self,
        decoder: &mut Decoder,
        mut classifier: Option<Linear>,
    ) -> Result<(Pooler, PoolerConfig)> {
        if let Some((yes, no)) = self.config.score_tokens {
            let head = &decoder.head;
            if head.softcap.is_some() || yes.max(no.unwrap_or(0)) as usize >= decoder.vocab_size {
                let problem = "a score needs tokens of the vocabulary, and logits with no soft cap";
                return Err(self.file.invalid(problem));
            }
            let row = |id: u32| head.linear.weight.rows(id as usize..id as usize + 1).to_f32();
            let no = no.map_or_else(|| vec![0.0; decoder.hidden_size], row);
            let weight = row(yes).into_iter().zip(no).map(|(yes, no)| (yes - no) * head.scale);
            let weight = Tensor::from_f32(&Vec::from_iter(weight), &[1, decoder.hidden_size]);
            classifier = Some(weight.into());
        }
        let pooler = Pooler { classifier, ..self.pooler() };
        Ok((pooler, self.finish(decoder.hidden_size, &mut decoder.max_positions)?))
    }

    /// Lowers `max_positions` to the length that the model's files give.
    pub fn finish(mut self, hidden_size: usize, max_positions: &mut usize) -> Result<PoolerConfig> {
        *max_positions = self.max_length.unwrap_or(usize::MAX).min(*max_positions);
        if self.config.task == Task::Embed {
            self.config.width = hidden_size as u32;
        }
        let width = self.config.width;
        match self.config.dimensions {
            Some(asked) if !(1..=width).contains(&asked) => Err(self.file.invalid(format!(
                "the model's vectors have {width} dimensions, so they cannot be cut to {asked}"
            ))),
            _ => Ok(self.config),
        }
    }
}

fn is_a(file: &Fields, kind: &str) -> Result<bool> {
    let architectures: Vec<String> = file.get("architectures")?.unwrap_or_default();
    Ok(architectures.iter().any(|name| name.ends_with(kind)))
}

/// Releases of sentence-transformers have saved a score's activation in three places.
fn has_sigmoid(file: &Fields, newest: Option<String>) -> Result<bool> {
    let newer = file.object("sentence_transformers")?.map(|it| it.get("activation_fn"));
    let oldest = file.get("sbert_ce_default_activation_function")?;
    let Some(class) = newest.or(newer.transpose()?.flatten()).or(oldest) else { return Ok(true) };
    match class.rsplit('.').next() {
        Some("Sigmoid") => Ok(true),
        Some("Identity") => Ok(false),
        _ => {
            Err(file
                .unsupported(format!("the activation {class:?}"), "only Sigmoid and Identity are"))
        }
    }
}

/// Most rerankers have the template of the chat model that they were made from, which is of no use.
fn has_pair_template(text: &TextFiles) -> bool {
    let config = tokenizer_config(text);
    let template = text.chat_template_jinja.as_deref().or(config["chat_template"].as_str());
    let template = template.unwrap_or_default().replace('\'', "\"");
    template.contains("\"query\"") && template.contains("\"document\"")
}

/// Where there is no limit, `transformers` writes a number that fits no integer.
fn tokenizer_limit(text: &TextFiles) -> Option<usize> {
    let limit = tokenizer_config(text)["model_max_length"].as_u64()?;
    usize::try_from(limit).ok().filter(|&limit| limit > 0)
}

/// The tokenizer reports a file that is damaged.
fn tokenizer_config(text: &TextFiles) -> Value {
    serde_json::from_str(text.tokenizer_config.as_deref().unwrap_or_default()).unwrap_or_default()
}

/// `words` are the one for yes, or those for no and yes.
fn score_tokens(file: &Fields, text: &TextFiles, words: &[String]) -> Result<(u32, Option<u32>)> {
    let tokenizer: Value = serde_json::from_str(&text.tokenizer).unwrap_or_default();
    let id = |word: &String| {
        let id = tokenizer["model"]["vocab"][word].as_u64().and_then(|id| u32::try_from(id).ok());
        id.ok_or_else(|| {
            file.invalid(format!("`classifier_from_token` has {word:?}, which is no token"))
        })
    };
    match words {
        [yes] => Ok((id(yes)?, None)),
        [no, yes] => Ok((id(yes)?, Some(id(no)?))),
        _ => Err(file.invalid("`classifier_from_token` must have one token or two")),
    }
}
