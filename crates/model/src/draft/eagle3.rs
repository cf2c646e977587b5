//! An EAGLE-3 head, as its authors, SpecForge and the `speculators` library save one.

use std::{collections::HashSet, path::Path};

use baton_core::TokenId;

use super::require_same;
use crate::{
    DraftModel, InputJoin, Model, ModelError, StateInput, Weights, checkpoint::Checkpoint,
    config::Config, family::Switch, files, json::Fields, layout,
};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
const EMBEDDING: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// For each row of the head, what to add to its index to get its token.
const OFFSETS: &str = "d2t";

/// Variants with other arithmetic, each as a key and the value that asks for it.
const VARIANTS: [(&str, bool); 3] =
    [("use_aux_hidden_state", false), ("norm_before_fc", true), ("fc_norm", true)];

pub(crate) struct HeadConfig {
    decoder: Config,
    head_size: usize,
    target_hidden_size: Option<usize>,
    taps: Option<Vec<i64>>,
    normed_residual: bool,
    next_state_normed: bool,
}

impl HeadConfig {
    pub fn read(fields: &Fields) -> Result<Self, ModelError> {
        // `speculators` keeps the decoder's keys apart, and has its own default for the residual.
        let nested = fields.object("transformer_layer_config")?;
        let decoder = Config::read_decoder(nested.as_ref().unwrap_or(fields))?;
        let layers = decoder.spec.layers.len();
        if layers != 1 || decoder.experts.is_some() {
            let what = format!("a {}-layer {} head", layers, decoder.family.model_type);
            return Err(fields.unsupported(what, "an EAGLE-3 head is one dense layer"));
        }
        let options = fields.object("eagle_config")?;
        let mut taps = None;
        for fields in options.iter().chain([fields]) {
            for (key, value) in VARIANTS {
                if fields.get(key)? == Some(value) {
                    let what = format!("`{key}: {value}`");
                    return Err(fields.unsupported(what, "use a plain EAGLE-3 head"));
                }
            }
            taps = fields.get::<Vec<i64>>(TAPS)?.filter(|taps| !taps.is_empty()).or(taps);
        }
        Ok(Self {
            head_size: fields.size("draft_vocab_size", None)?.unwrap_or(decoder.spec.vocab_size),
            target_hidden_size: fields.size("target_hidden_size", None)?,
            taps,
            normed_residual: fields.get("norm_before_residual")?.unwrap_or(nested.is_some()),
            next_state_normed: fields.is_on(Switch::If("norm_output"))?,
            decoder,
        })
    }

    /// The streams are laid side by side in the target's order, however the config lists them.
    fn taps(&self, folder: &Path, layers: usize) -> Result<Vec<usize>, ModelError> {
        let last = layers as i64;
        let mut taps = self.taps.clone().unwrap_or_else(|| vec![2, last / 2, last - 3]);
        taps.sort_unstable();
        if !taps.is_sorted_by(|a, b| a < b) || taps.iter().any(|tap| !(0..=last).contains(tap)) {
            let problem = format!(
                "it reads the states that enter layers {taps:?}, which must differ and be from 0 \
                 to the model's {layers} (`{TAPS}`)"
            );
            return Err(ModelError::misfit(folder, problem));
        }
        Ok(taps.into_iter().map(|tap| tap as usize).collect())
    }
}

impl DraftModel {
    /// Opens a head that was trained for `target`.
    pub fn eagle3(folder: &Path, target: &Model) -> Result<Self, ModelError> {
        let path = folder.join(files::CONFIG);
        let json = files::read_required(&path, "give the folder of an EAGLE-3 head")?;
        let config = HeadConfig::read(&Fields::parse(&path, &json)?)?;
        let mut spec = config.decoder.spec.clone();
        let (vocabulary, hidden) = (target.spec.vocab_size, target.spec.hidden_size);
        require_same(folder, "vocabulary size", spec.vocab_size, vocabulary)?;
        require_same(folder, "hidden size", spec.hidden_size, hidden)?;
        let read = config.target_hidden_size.unwrap_or(hidden);
        require_same(folder, "`target_hidden_size`", read, hidden)?;
        let taps = config.taps(folder, target.spec.layers.len())?;

        let mut checkpoint = Checkpoint::open(folder, &config.decoder)?;
        let numbered = checkpoint.has("layers.0.hidden_norm.weight");
        let prefix = if numbered { "layers.0." } else { "midlayer." };
        let layer = layout::dense_layer(&mut checkpoint, prefix, 2 * hidden, &config.decoder)?;
        let states = StateInput {
            tap_projection: Some(checkpoint.take("fc.weight", &[hidden, taps.len() * hidden])?),
            taps,
            token_norm: layer.attention_norm.clone(),
            state_norm: checkpoint.take(&format!("{prefix}hidden_norm.weight"), &[hidden])?,
            join: InputJoin::Attention { normed_residual: config.normed_residual },
            next_state_normed: config.next_state_normed,
            zero_first_token: false,
        };
        let target_ids = target_ids(folder, &mut checkpoint, config.head_size, vocabulary)?;
        let theirs = &target.weights;
        let shares_embedding = !checkpoint.has(EMBEDDING);
        let embedding = if shares_embedding {
            theirs.embedding.clone()
        } else {
            checkpoint.take(EMBEDDING, &[vocabulary, hidden])?
        };
        let shares_head = !checkpoint.has(HEAD) && target_ids.is_none();
        let head = if shares_head {
            spec.logit_scale = target.spec.logit_scale;
            theirs.head.as_ref().unwrap_or(&theirs.embedding).clone()
        } else {
            checkpoint.take(HEAD, &[config.head_size, hidden])?
        };
        let final_norm = checkpoint.take("norm.weight", &[hidden])?;
        // It marks the tokens that the head has, which follows from the offsets.
        checkpoint.discard("t2d");
        checkpoint.finish()?;
        Ok(Self {
            spec,
            weights: Weights { embedding, layers: vec![layer], final_norm, head: Some(head) },
            shares_embedding,
            shares_head,
            target_ids,
            states: Some(states),
        })
    }
}

fn target_ids(
    folder: &Path,
    checkpoint: &mut Checkpoint,
    head_size: usize,
    vocabulary: usize,
) -> Result<Option<Vec<TokenId>>, ModelError> {
    if head_size == vocabulary && !checkpoint.has(OFFSETS) {
        return Ok(None);
    }
    let mut seen = HashSet::new();
    let ids = (0..).zip(checkpoint.take_integers(OFFSETS, head_size)?).map(|(row, offset)| {
        let id = offset.saturating_add(row);
        if (0..vocabulary as i64).contains(&id) && seen.insert(id) {
            return Ok(id as TokenId);
        }
        let problem = format!(
            "`{OFFSETS}` makes token {id} of row {row}, which is taken or not among the model's \
             {vocabulary}"
        );
        Err(ModelError::misfit(folder, problem))
    });
    let ids: Vec<_> = ids.collect::<Result<_, _>>()?;
    Ok((head_size < vocabulary || !ids.is_sorted()).then_some(ids))
}
