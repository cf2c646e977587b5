//! A model folder, opened and checked.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::{
    GenerationDefaults, ModelError, ModelSpec, Overrides, TextFiles, Weights,
    checkpoint::Checkpoint, config::Config, files, json::Fields, layout, overrides::patch,
};

/// The unit of parallel hashing. Changing it changes every fingerprint.
const FINGERPRINT_CHUNK_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Model {
    pub spec: ModelSpec,
    pub weights: Weights,
    pub generation: GenerationDefaults,
    pub text: TextFiles,
    pub(crate) folder: PathBuf,
    pub(crate) config_json: String,
    generation_json: Option<String>,
}

impl Model {
    /// Reads the small files and maps the weights.
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        Self::open_with(folder, &Overrides::default())
    }

    pub fn open_with(folder: &Path, overrides: &Overrides) -> Result<Self, ModelError> {
        let config_path = folder.join(files::CONFIG);
        let remedy = "give the folder of a model in the Hugging Face format";
        let config_json = files::read_required(&config_path, remedy)?;
        let config_json = patch(&config_path, config_json, &overrides.config)?;
        let fields = Fields::parse(&config_path, &config_json)?;
        let config = Config::read(&fields)?;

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

        let mut text = TextFiles::read(folder)?;
        text.chat_template_jinja = overrides.chat_template.clone().or(text.chat_template_jinja);

        Ok(Self {
            generation: GenerationDefaults::read(generation.as_ref(), &fields, &config)?,
            weights: layout::weights(Checkpoint::open(folder, &config)?, &config)?,
            text,
            spec: config.spec,
            folder: folder.into(),
            config_json,
            generation_json,
        })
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
        for text in texts {
            hasher.update(&text.map_or([0; 32], |text| blake3::hash(text.as_bytes()).into()));
        }
        let mut chunks = Vec::new();
        for tensor in self.weights.tensors() {
            hasher.update(tensor.dtype().name().as_bytes());
            if let Some(scales) = &tensor.scales {
                scales.hash(&mut hasher, tensor.shape()[0]);
            }
            chunks.extend(tensor.bytes().chunks(FINGERPRINT_CHUNK_BYTES));
        }
        for hash in chunks.into_par_iter().map(blake3::hash).collect::<Vec<_>>() {
            hasher.update(hash.as_bytes());
        }
        hasher.finalize().into()
    }
}
