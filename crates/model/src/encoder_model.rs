//! The folder of an encoder, opened and checked.

use std::path::Path;

use crate::{
    MappedFiles, Model, Overrides, Pooler, PoolerConfig, Result, Task, TextEncoder, TextFiles,
    Weight,
    checkpoint::Checkpoint,
    families::bert::Bert,
    model::{fingerprint, read_config},
    pooling::Recipe,
};

/// Whatever a model's folder holds.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a process has one")]
pub enum AnyModel {
    Decoder(Model),
    Encoder(EncoderModel),
}

/// A model that reads a whole prompt at once, and gives its embedding or score.
#[derive(Clone, Debug)]
pub struct EncoderModel {
    pub encoder: TextEncoder,
    pub pooler: Pooler,
    pub pooler_config: PoolerConfig,
    pub files: MappedFiles,
    text: TextFiles,
    tensors: Vec<Weight>,
    config_json: String,
}

impl AnyModel {
    /// Reads the small files and maps the weights.
    pub fn open(folder: &Path, overrides: &Overrides) -> Result<Self> {
        let (config_json, file) = read_config(folder, overrides)?;
        let Some(bert) = Bert::read(&file)? else {
            return Model::open_with(folder, overrides).map(Self::Decoder);
        };
        let text = TextFiles::read(folder, overrides)?;
        let recipe = Recipe::for_encoder(folder, &file, &text, overrides)?;
        let checkpoint = Checkpoint::open(folder, None)?;
        let (files, mut pooler) = (checkpoint.files(), recipe.pooler());
        let classifies = recipe.config.task == Task::Score;
        let (mut encoder, tensors) = bert.build(checkpoint, &mut pooler, classifies)?;
        let pooler_config = recipe.finish(bert.config.hidden_size, &mut encoder.max_positions)?;
        let model =
            EncoderModel { encoder, pooler, pooler_config, files, text, tensors, config_json };
        Ok(Self::Encoder(model))
    }
}

impl EncoderModel {
    /// As [`Model::text_files`].
    pub fn text_files(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.text.named(&self.config_json)
    }

    /// As [`Model::fingerprint`].
    pub fn fingerprint(&self) -> [u8; 32] {
        let settings = self.pooler_config.to_json();
        fingerprint(&self.config_json, Some(&settings), &self.text, &self.tensors)
    }
}
