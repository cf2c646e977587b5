//! The multi-token prediction layer that a model carries in its own checkpoint.

use crate::{
    DraftModel, InputJoin, LayerSpec, Model, ModelError, ModelSpec, StateInput, Weights,
    checkpoint::Checkpoint, config::Config, files, json::Fields, layout,
};

impl DraftModel {
    /// Opens the first such layer of `target`, which serves every pass.
    pub fn mtp(target: &Model) -> Result<Self, ModelError> {
        let folder = &target.folder;
        let fields = Fields::parse(&folder.join(files::CONFIG), &target.config_json)?;
        let config = Config::read(&fields)?;
        let Some(prefix) = config.family.prediction_layers else {
            let family = config.family.model_type;
            let problem = format!("a {family} model has no multi-token prediction layer");
            return Err(ModelError::misfit(folder, problem));
        };
        if fields.get::<u32>("num_nextn_predict_layers")?.unwrap_or(0) == 0 {
            let problem = "it has no multi-token prediction layer (`num_nextn_predict_layers`)";
            return Err(ModelError::misfit(folder, problem));
        }

        let (prefix, hidden) = (format!("{prefix}0."), target.spec.hidden_size);
        let mut checkpoint = Checkpoint::open(folder, &config)?;
        let layer = layout::dense_layer(&mut checkpoint, &prefix, hidden, &config)?;
        let mut take =
            |name: &str, shape: &[usize]| checkpoint.take(&format!("{prefix}{name}.weight"), shape);
        let states = StateInput {
            taps: vec![target.spec.layers.len()],
            tap_projection: None,
            token_norm: take("token_layernorm", &[hidden])?,
            state_norm: take("hidden_layernorm", &[hidden])?,
            join: InputJoin::Projection(take("input_proj", &[hidden, 2 * hidden])?),
            next_state_normed: true,
            zero_first_token: true,
        };
        let final_norm = take("final_layernorm", &[hidden])?;
        let Weights { embedding, head, .. } = target.weights.clone();
        Ok(Self {
            spec: ModelSpec { layers: vec![LayerSpec { window: None }], ..config.spec },
            weights: Weights { embedding, layers: vec![layer], final_norm, head },
            shares_embedding: true,
            shares_head: true,
            target_ids: None,
            states: Some(states),
        })
    }
}
