//! A model folder, opened and checked.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::{
    Decoder, GenerationDefaults, Overrides, QuantMethod, Result, TextFiles, Weight,
    checkpoint::Checkpoint,
    config::Fields,
    families::{build_decoder, recognize},
    files,
    overrides::patch,
    quant::Quantization,
};

/// The unit of parallel hashing. Changing it changes every fingerprint.
const FINGERPRINT_CHUNK_BYTES: usize = 4 << 20;
const NOT_A_MODEL: &str = "give the folder of a model in the Hugging Face format";

#[derive(Clone, Debug)]
pub struct Model {
    pub decoder: Decoder,
    pub generation: GenerationDefaults,
    pub text: TextFiles,
    /// `None` if the checkpoint is not quantized.
    pub quant_method: Option<QuantMethod>,
    tensors: Vec<Weight>,
    pub(crate) folder: PathBuf,
    pub(crate) config_json: String,
    generation_json: Option<String>,
}

impl Model {
    /// Refuses an unsupported model without its weights: from `config.json`, and from a quantizer's
    /// own config if the folder has one.
    pub fn check_config(folder: &Path) -> Result<()> {
        let (family, config) = recognize(&read_config(folder, &Overrides::default())?.1)?;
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
        let (config_json, file) = read_config(folder, overrides)?;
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

        let mut text = TextFiles::read(folder)?;
        if let Some(template) = &overrides.chat_template {
            (text.chat_template_jinja, text.tool_template) = (Some(template.clone()), None);
        }

        let checkpoint = Checkpoint::open(folder, config.quantization.as_ref())?;
        let quant_method = checkpoint.quant_method();
        let (decoder, tensors) = build_decoder(&*architecture, &config, checkpoint)?;
        let folder = folder.into();
        Ok(Self {
            decoder,
            generation,
            text,
            quant_method,
            tensors,
            folder,
            config_json,
            generation_json,
        })
    }

    /// Every tensor that the decoder was built from, in an order that does not depend on how they
    /// are stored.
    pub fn tensors(&self) -> &[Weight] {
        &self.tensors
    }

    /// The files that a tokenizer is built from, by name.
    pub fn text_files(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let files = [
            (files::CONFIG, Some(&self.config_json)),
            (files::TOKENIZER, Some(&self.text.tokenizer)),
            (files::TOKENIZER_CONFIG, self.text.tokenizer_config.as_ref()),
            (files::SPECIAL_TOKENS_MAP, self.text.special_tokens_map.as_ref()),
            (files::CHAT_TEMPLATE_JINJA, self.text.chat_template_jinja.as_ref()),
            (files::CHAT_TEMPLATE_JSON, self.text.chat_template_json.as_ref()),
            (files::TOOL_TEMPLATE, self.text.tool_template.as_ref()),
        ];
        files.into_iter().filter_map(|(name, text)| Some((name, text?.as_str())))
    }

    /// A hash of the weights' contents, both configs and the text files. It reads every weight, on
    /// all cores, and does not depend on the folder's name or on how the weights are sharded.
    pub fn fingerprint(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new_derive_key("baton model fingerprint 1");
        let texts = [
            Some(&self.config_json),
            self.generation_json.as_ref(),
            Some(&self.text.tokenizer),
            self.text.tokenizer_config.as_ref(),
            self.text.special_tokens_map.as_ref(),
            self.text.chat_template_jinja.as_ref(),
            self.text.chat_template_json.as_ref(),
        ];
        for text in texts.into_iter().chain(self.text.tool_template.as_ref().map(Some)) {
            hasher.update(&text.map_or([0; 32], |text| blake3::hash(text.as_bytes()).into()));
        }
        let mut chunks = Vec::new();
        for tensor in &self.tensors {
            tensor.hash_format(&mut hasher);
            chunks.extend(
                tensor.stored().into_iter().flat_map(|x| x.chunks(FINGERPRINT_CHUNK_BYTES)),
            );
        }
        for hash in chunks.into_par_iter().map(blake3::hash).collect::<Vec<_>>() {
            hasher.update(hash.as_bytes());
        }
        hasher.finalize().into()
    }
}

/// The text of `config.json` with the overrides made, and its keys.
fn read_config(folder: &Path, overrides: &Overrides) -> Result<(String, Fields)> {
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
