//! The multi-token prediction layer that a model carries in its own checkpoint.

use crate::{
    Decoder, DraftModel, Head, InputJoin, Model, ModelError, Result, StateInput,
    checkpoint::Checkpoint,
    config::Fields,
    families::{Module, PredictionStyle, recognize},
    files,
};

impl DraftModel {
    /// Opens the first such layer of `target`, which serves every pass.
    pub fn mtp(target: &Model) -> Result<Self> {
        let (folder, theirs) = (&target.folder, &target.decoder);
        let file = Fields::parse(&folder.join(files::CONFIG), &target.config_json)?;
        let (family, config) = recognize(&file)?;
        let architecture = (family.read)(&config)?;
        let checkpoint = Checkpoint::over(folder, &target.stored, config.quantization.as_ref())?;
        let Some(layer) = architecture.prediction_layer(&Module::root(&checkpoint, &config))?
        else {
            let family = config.model_type;
            let problem = format!("this {family} model has no multi-token prediction layer");
            return Err(ModelError::misfit(folder, problem));
        };

        let decoder = Decoder {
            embedding: theirs.embedding.clone(),
            blocks: layer.blocks,
            head: Head { norm: layer.final_norm, ..theirs.head.clone() },
            files: checkpoint.files(),
            ..*theirs
        };
        let is_mimo = layer.style == PredictionStyle::Mimo;
        let states = StateInput {
            taps: vec![theirs.num_layers()],
            tap_norm: (!is_mimo).then(|| theirs.head.norm.clone()),
            tap_projection: None,
            token_norm: layer.token_norm,
            state_norm: layer.state_norm,
            join: InputJoin::Projection { linear: layer.projection.into(), state_first: is_mimo },
            next_state_normed: true,
            zero_first_token: layer.style != PredictionStyle::Usual,
        };
        Ok(Self {
            decoder,
            shares_embedding: true,
            shares_head: true,
            target_ids: None,
            states: Some(states),
        })
    }
}
