//! The multi-token prediction layer that a model carries in its own checkpoint.

use crate::{
    Decoder, DraftModel, Head, InputJoin, Model, ModelError, Result, StateInput,
    checkpoint::Checkpoint,
    config::{Config, Fields},
    families::{Architecture, Module},
    files,
};

impl DraftModel {
    /// Opens the first such layer of `target`, which serves every pass.
    pub fn mtp(target: &Model) -> Result<Self> {
        let (folder, theirs) = (&target.folder, &target.decoder);
        let file = Fields::parse(&folder.join(files::CONFIG), &target.config_json)?;
        let config = Config::read(&file)?;
        let architecture = (config.family.read)(&config)?;
        let found = architecture.as_llama_like().and_then(|x| Some((x.prediction_layers?, x)));
        let Some((list, architecture)) = found else {
            let family = config.family.model_type;
            let problem = format!("a {family} model has no multi-token prediction layer");
            return Err(ModelError::misfit(folder, problem));
        };
        if config.count("num_nextn_predict_layers")? == 0 {
            let problem = "it has no multi-token prediction layer (`num_nextn_predict_layers`)";
            return Err(ModelError::misfit(folder, problem));
        }

        let mut architecture = architecture.clone();
        architecture.layers[0].attention.window = None;
        let checkpoint = Checkpoint::open(folder, config.quantization.as_ref())?;
        let layer = Module::root(&checkpoint, &config).child(&format!("{list}.0"));
        let hidden = theirs.hidden_size;
        let decoder = Decoder {
            embedding: theirs.embedding.clone(),
            blocks: architecture.layer(0, &layer)?,
            head: Head { norm: layer.norm("final_layernorm")?, ..theirs.head.clone() },
            files: checkpoint.files(),
            ..*theirs
        };
        let states = StateInput {
            taps: vec![theirs.num_layers()],
            tap_projection: None,
            token_norm: layer.norm("token_layernorm")?,
            state_norm: layer.norm("hidden_layernorm")?,
            join: InputJoin::Projection(layer.linear("input_proj", [hidden, 2 * hidden], false)?),
            next_state_normed: true,
            zero_first_token: true,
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
