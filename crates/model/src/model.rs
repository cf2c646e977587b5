//! A model folder, opened and checked.

use std::path::{Path, PathBuf};

use baton_core::Runner;
use rayon::prelude::*;

use crate::{
    Decoder, GenerationDefaults, ImageProcessor, Overrides, Pooler, PoolerConfig, Pooling,
    QuantMethod, Result, Tensors, TextFiles, Vision, Weight,
    checkpoint::Checkpoint,
    config::Fields,
    families::{bert, build_decoder, recognize},
    files,
    overrides::patch,
    pooling::Recipe,
    quant::Quantization,
};

/// The unit of parallel hashing. Changing it changes every fingerprint.
const FINGERPRINT_CHUNK_BYTES: usize = 4 << 20;
const NOT_A_MODEL: &str = "give the folder of a model in the Hugging Face format";

#[derive(Clone, Debug)]
pub struct Model {
    pub decoder: Decoder,
    /// Set for a model that gives embeddings or scores. Its decoder's logits then go unused.
    pub pooler: Option<(Pooler, PoolerConfig)>,
    /// Set for a model that takes images. Without it, the model serves text as before.
    pub vision: Option<Vision>,
    pub generation: GenerationDefaults,
    pub text: TextFiles,
    /// `None` if the checkpoint is not quantized.
    pub quant_method: Option<QuantMethod>,
    tensors: Vec<Weight>,
    /// All of the checkpoint's, used or not.
    pub(crate) stored: Tensors,
    pub(crate) folder: PathBuf,
    pub(crate) config_json: String,
    generation_json: Option<String>,
}

impl Model {
    /// Refuses an unsupported model without its weights: from `config.json`, and from a quantizer's
    /// own config if the folder has one.
    pub fn check_config(folder: &Path) -> Result<()> {
        let (_, file) = read_config(folder, &Overrides::default())?;
        if bert::Bert::read(&file)?.is_some() {
            return Ok(());
        }
        let (family, config) = recognize(&file)?;
        if config.quantization.is_none() {
            Quantization::read_beside(folder)?;
        }
        (family.read)(&config).map(drop)
    }

    /// Reads the small files and maps the weights.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_with(folder, &Overrides::default())
    }

    pub fn open_with(folder: &Path, overrides: &Overrides) -> Result<Self> {
        Self::open_over(folder, overrides, || Tensors::map(folder))
    }

    pub(crate) fn open_over(
        folder: &Path,
        overrides: &Overrides,
        stored: impl FnOnce() -> Result<Tensors>,
    ) -> Result<Self> {
        let config = read_config(folder, overrides)?;
        Self::assemble(folder, overrides, config, || TextFiles::read(folder, overrides), stored)
    }

    /// With a config, text files and tensors that need not be the folder's.
    pub(crate) fn assemble(
        folder: &Path,
        overrides: &Overrides,
        (config_json, file): (String, Fields),
        text: impl FnOnce() -> Result<TextFiles>,
        stored: impl FnOnce() -> Result<Tensors>,
    ) -> Result<Self> {
        let (family, mut config) = recognize(&file)?;
        config.context_limit = overrides.context_limit;
        let architecture = (family.read)(&config)?;

        let generation_path = folder.join(files::GENERATION_CONFIG);
        // Without that file, its keys are those of `config.json`.
        let fallback = || (!overrides.generation.is_empty()).then(|| config_json.clone());
        let generation_json = files::read_optional(&generation_path)?
            .or_else(fallback)
            .map(|json| patch(&generation_path, json, &overrides.generation))
            .transpose()?;
        let generation = generation_json
            .as_ref()
            .map(|text| Fields::parse(&generation_path, text))
            .transpose()?;
        let generation = GenerationDefaults::read(generation.as_ref(), &file, &config)?;

        let (text, stored) = (text()?, stored()?);
        let checkpoint = Checkpoint::over(folder, &stored, config.quantization.as_ref())?;
        let quant_method = checkpoint.quant_method();
        let recipe = Recipe::for_decoder(folder, &file, &text, &checkpoint, overrides)?;
        let classifier = recipe.as_ref().map(|x| x.take_classifier(&checkpoint, &config));
        let classifier = classifier.transpose()?.flatten();
        // A pooling model need not have a head for logits.
        config.tied_embeddings |= recipe.as_ref().is_some_and(|x| !x.reads_logits());
        let generates = recipe.is_none();
        let vision = generates.then(|| Vision::open(folder, &file, &config, &text, &checkpoint));
        let (mut decoder, tensors) = build_decoder(&*architecture, &config, checkpoint)?;
        let pooler = recipe.map(|x| x.finish_decoder(&mut decoder, classifier)).transpose()?;
        let folder = folder.into();
        Ok(Self {
            decoder,
            pooler,
            vision: vision.flatten(),
            generation,
            text,
            quant_method,
            tensors,
            stored,
            folder,
            config_json,
            generation_json,
        })
    }

    pub fn runner(&self) -> Runner {
        match self.pooler.as_ref().map(|(pooler, _)| pooler.pooling) {
            None => Runner::Generate,
            Some(Pooling::Last) => Runner::PoolLastToken,
            Some(_) => Runner::PoolWholePrompt,
        }
    }

    /// `None` for a model that takes only text. It reads every weight of the tower.
    pub fn image_processor(&self) -> Option<ImageProcessor> {
        self.vision.as_ref().map(Vision::processor)
    }

    /// Every tensor that the decoder was built from, in an order that does not depend on how they
    /// are stored.
    pub fn tensors(&self) -> &[Weight] {
        &self.tensors
    }

    /// The files that a tokenizer is built from, by name.
    pub fn text_files(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.text.named(&self.config_json)
    }

    /// A hash of the weights' contents, both configs and the text files. It reads every weight, on
    /// all cores, and does not depend on the folder's name or on how the weights are sharded.
    pub fn fingerprint(&self) -> [u8; 32] {
        let pooler = self.pooler.as_ref().map(|(_, config)| config.to_json());
        let settings = pooler.as_ref().or(self.generation_json.as_ref());
        fingerprint(&self.config_json, settings, &self.text, &self.tensors)
    }
}

/// `settings` say how the model generates or pools.
pub(crate) fn fingerprint(
    config_json: &String,
    settings: Option<&String>,
    text: &TextFiles,
    tensors: &[Weight],
) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new_derive_key("baton model fingerprint 1");
    let texts = [
        Some(config_json),
        settings,
        Some(&text.tokenizer),
        text.tokenizer_config.as_ref(),
        text.special_tokens_map.as_ref(),
        text.chat_template_jinja.as_ref(),
        text.chat_template_json.as_ref(),
    ];
    for text in texts.into_iter().chain(text.tool_template.as_ref().map(Some)) {
        hasher.update(&text.map_or([0; 32], |text| blake3::hash(text.as_bytes()).into()));
    }
    hash_tensors(&mut hasher, tensors);
    hasher.finalize().into()
}

pub(crate) fn hash_tensors(hasher: &mut blake3::Hasher, tensors: &[Weight]) {
    let mut chunks = Vec::new();
    for tensor in tensors {
        tensor.hash_format(hasher);
        chunks.extend(tensor.stored().into_iter().flat_map(|x| x.chunks(FINGERPRINT_CHUNK_BYTES)));
    }
    for hash in chunks.into_par_iter().map(blake3::hash).collect::<Vec<_>>() {
        hasher.update(hash.as_bytes());
    }
}

/// The text of `config.json` with the overrides made, and its keys.
pub(crate) fn read_config(folder: &Path, overrides: &Overrides) -> Result<(String, Fields)> {
    let path = folder.join(files::CONFIG);
    let json = without_infinities(&files::read_required(&path, NOT_A_MODEL)?);
    let json = patch(&path, json, &overrides.config)?;
    let fields = Fields::parse(&path, &json)?;
    Ok((json, fields))
}

/// Python writes an infinite number as a bare `Infinity`, which is not JSON. Nemotron-H's configs
/// have one, for a limit that is not set, so it becomes null.
fn without_infinities(json: &str) -> String {
    let (mut cleaned, mut is_quoted) = (String::new(), false);
    for part in json.split_inclusive('"') {
        if is_quoted {
            cleaned.push_str(part);
        } else {
            cleaned.push_str(&part.replace("Infinity", "null"));
        }
        let backslashes = part.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        is_quoted ^= backslashes.is_multiple_of(2);
    }
    cleaned
}
