//! The part of a multimodal checkpoint that reads images. Each family is one file.

mod gemma4;
mod kit;
mod qwen;
mod siglip;
mod slots;

use std::path::Path;

use baton_core::{ImageSupport, TokenId};
use baton_vision::{Filter, ImageProcessor, Layout, Markers};
use serde::Deserialize;
use serde_json::json;

pub use self::slots::{ImageSlots, PlaceholderRun, StepImages, TokenPlace};
use crate::{
    Affine, ImageSight, ImageTokens, Mrope, Result, TextFiles, Tower, Weight,
    checkpoint::Checkpoint,
    config::{Config, Fields},
    families::Module,
    files,
    model::hash_tensors,
};

#[derive(Clone, Debug)]
pub struct Vision {
    pub tower: Tower,
    pub tokens: ImageTokens,
    /// Without the tower's hash.
    pub(crate) processor: ImageProcessor,
    tensors: Vec<Weight>,
}

/// What a family's reader works from.
struct Sources<'a> {
    /// All of `config.json`.
    file: &'a Fields,
    /// Its `vision_config`.
    config: Fields,
    /// The image processor's settings.
    processor: Fields,
    /// With the text model's config.
    root: Module<'a>,
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: TokenId,
    content: String,
}

/// What it makes of them.
struct Parts {
    tower: Tower,
    layout: Layout,
    filter: Filter,
    placeholder: TokenId,
    markers: Markers,
    sight: ImageSight,
    mrope: Option<Mrope>,
}

impl Vision {
    /// `None` if the folder has no tower that can be used. Its text model is served all the same.
    pub(crate) fn open(
        folder: &Path,
        file: &Fields,
        config: &Config,
        text: &TextFiles,
        checkpoint: &Checkpoint,
    ) -> Option<Self> {
        let root = Module::root(checkpoint, config);
        let (vision, tensors) = checkpoint.apart(|| Self::read(folder, file, text, root));
        let vision = vision.inspect_err(|error| tracing::warn!("serving text only: {error}"));
        Some(Self { tensors, ..vision.ok()?? })
    }

    fn read(folder: &Path, file: &Fields, text: &TextFiles, root: Module) -> Result<Option<Self>> {
        let read = match file.require::<String>("model_type")?.as_str() {
            "gemma3" => siglip::gemma3,
            "gemma4" => gemma4::read,
            "gemma4_unified" => gemma4::read_unified,
            "idefics3" | "smolvlm" => siglip::smolvlm,
            "qwen3_5" | "qwen3_5_moe" => qwen::qwen3_5,
            "qwen3_vl" | "qwen3_vl_moe" => qwen::qwen3_vl,
            _ => return Ok(None),
        };
        let Some(config) = file.object("vision_config")? else { return Ok(None) };
        let Some(processor) = processor_settings(folder)? else {
            tracing::info!("serving text only: the folder has no {}", files::PROCESSOR_FILES[0]);
            return Ok(None);
        };
        processor.refuse_unless("do_resize", &[json!(true)])?;
        let (padding, vocab_size) = (root.config.get("pad_token_id"), root.config.vocab_size);
        let added_tokens = added_tokens(folder, text)?;
        let Parts { tower, layout, filter, placeholder, markers, sight, mrope } =
            read(Sources { file, config, processor, root, added_tokens })?;
        if placeholder as usize >= vocab_size {
            return Err(file.invalid("the image token is outside the vocabulary"));
        }
        let padding = padding.ok().flatten().filter(|&id| (id as usize) < vocab_size).unwrap_or(0);
        let (side, planes) = ((tower.patch * tower.merge) as u32, tower.sections.len());
        Ok(Some(Self {
            tower,
            tokens: ImageTokens { placeholder, padding, side, planes, sight, mrope },
            processor: ImageProcessor {
                layout,
                filter,
                token_side: side,
                token_id: placeholder,
                markers,
                tower: String::new(),
            },
            tensors: Vec::new(),
        }))
    }

    pub fn support(&self) -> ImageSupport {
        let is_bidirectional = self.tokens.sight != ImageSight::Causal;
        ImageSupport {
            bidirectional_tokens: self.processor.tokens_max().filter(|_| is_bidirectional),
        }
    }

    /// All that the tower takes from the checkpoint.
    pub fn weights(&self) -> &[Weight] {
        &self.tensors
    }

    /// The most placeholders of one tile.
    pub fn tile_tokens_max(&self) -> usize {
        self.processor.tile_tokens_max() as usize
    }

    /// The model's fingerprint has `config.json`, and this has all else that features depend on.
    pub(crate) fn processor(&self) -> ImageProcessor {
        let mut hasher = blake3::Hasher::new_derive_key("baton tower fingerprint 1");
        for Affine { scale, offset } in self.tower.pixels {
            hasher.update(&scale.to_le_bytes()).update(&offset.to_le_bytes());
        }
        hash_tensors(&mut hasher, &self.tensors);
        ImageProcessor { tower: hasher.finalize().to_string(), ..self.processor.clone() }
    }
}

/// Newer folders nest the settings in the processor's file, and that has the last word.
fn processor_settings(folder: &Path) -> Result<Option<Fields>> {
    let [own, outer] = files::PROCESSOR_FILES.map(|name| {
        let path = folder.join(name);
        files::read_optional(&path)?.map(|text| Fields::parse(&path, &text)).transpose()
    });
    match outer?.map(|outer| outer.object("image_processor")).transpose()?.flatten() {
        None => own,
        nested => Ok(nested),
    }
}

fn added_tokens(folder: &Path, text: &TextFiles) -> Result<Vec<AddedToken>> {
    #[derive(Deserialize)]
    struct Tokenizer {
        added_tokens: Vec<AddedToken>,
    }
    let invalid = |error: serde_json::Error| {
        crate::ModelError::invalid(&folder.join(files::TOKENIZER), error.to_string())
    };
    Ok(serde_json::from_str::<Tokenizer>(&text.tokenizer).map_err(invalid)?.added_tokens)
}
