//! An EAGLE-3 head, as its authors, SpecForge and the `speculators` library save one.

use std::{collections::HashSet, path::Path};

use baton_core::TokenId;

use super::require_same;
use crate::{
    Decoder, DraftModel, Embedding, Head, InputJoin, Model, ModelError, Result, StateInput,
    checkpoint::Checkpoint,
    config::{Config, Fields},
    families::{Architecture, LlamaLike, Module, recognize_text_model},
    files,
};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
const EMBEDDING: &str = "embed_tokens.weight";
/// For each row of the head, what to add to its index to get its token.
const OFFSETS: &str = "d2t";

/// Variants with other arithmetic, each as a key and the value that asks for it.
const VARIANTS: [(&str, bool); 3] =
    [("use_aux_hidden_state", false), ("norm_before_fc", true), ("fc_norm", true)];

struct HeadConfig {
    decoder: Config,
    architecture: LlamaLike,
    head_size: usize,
    target_hidden_size: Option<usize>,
    taps: Taps,
    normed_residual: bool,
    next_state_normed: bool,
}

/// How a config names the target's states that the head reads.
enum Taps {
    Default,
    /// By the layers that they enter, as `speculators` does at the top level.
    Inputs(Vec<i64>),
    /// By the layers that they leave, as SpecForge does under `eagle_config`.
    Outputs(Vec<i64>),
}

impl HeadConfig {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(files::CONFIG);
        let json = files::read_required(&path, "give the folder of an EAGLE-3 head")?;
        let fields = &Fields::parse(&path, &json)?;
        // `speculators` keeps the decoder's keys apart, and has its own default for the residual.
        let nested = fields.object("transformer_layer_config")?;
        let (family, decoder) = recognize_text_model(nested.as_ref().unwrap_or(fields))?;
        let architecture = (family.read)(&decoder)?.as_llama_like().cloned();
        let Some(mut architecture) =
            architecture.filter(|x| x.layers.len() == 1 && x.layers[0].experts.is_none())
        else {
            let what = format!("a {}-layer {} head", decoder.num_layers, decoder.model_type);
            return Err(fields.unsupported(what, "an EAGLE-3 head is one dense layer like Llama's"));
        };
        architecture.layers[0].attention.inputs = 2 * decoder.hidden_size;

        let options = fields.object("eagle_config")?.unwrap_or_else(|| fields.empty());
        for (key, value) in VARIANTS {
            if [options.get(key)?, fields.get(key)?].contains(&Some(value)) {
                let what = format!("`{key}: {value}`");
                return Err(fields.unsupported(what, "use a plain EAGLE-3 head"));
            }
        }
        let ids = |x: &Fields| x.get::<Vec<i64>>(TAPS).map(|ids| ids.filter(|x| !x.is_empty()));
        let taps = ids(fields)?.map(Taps::Inputs).or(ids(&options)?.map(Taps::Outputs));
        Ok(Self {
            head_size: fields.size("draft_vocab_size")?.unwrap_or(decoder.vocab_size),
            target_hidden_size: fields.size("target_hidden_size")?,
            taps: taps.unwrap_or(Taps::Default),
            normed_residual: fields.get("norm_before_residual")?.unwrap_or(nested.is_some()),
            next_state_normed: fields.flag("norm_output")?,
            decoder,
            architecture,
        })
    }

    /// The streams are laid side by side in the target's order, however the config lists them.
    fn taps(&self, folder: &Path, layers: usize) -> Result<Vec<usize>> {
        let last = layers as i64;
        let mut taps = match &self.taps {
            Taps::Default => vec![2, last / 2, last - 3],
            Taps::Outputs(ids) if !ids.contains(&last) => {
                ids.iter().map(|id| id.saturating_add(1)).collect()
            }
            // No layer has the index `last`, so a list with it counts inputs wherever it stands.
            Taps::Inputs(ids) | Taps::Outputs(ids) => ids.clone(),
        };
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
    /// Refuses an unsupported EAGLE-3 head from its `config.json` alone.
    pub fn check_eagle3_config(folder: &Path) -> Result<()> {
        HeadConfig::read(folder).map(drop)
    }

    /// Opens a head that was trained for `target`.
    pub fn eagle3(folder: &Path, target: &Model) -> Result<Self> {
        let (config, theirs) = (HeadConfig::read(folder)?, &target.decoder);
        let (vocabulary, hidden) = (theirs.vocab_size, theirs.hidden_size);
        require_same(folder, "vocabulary size", config.decoder.vocab_size, vocabulary)?;
        require_same(folder, "hidden size", config.decoder.hidden_size, hidden)?;
        let read = config.target_hidden_size.unwrap_or(hidden);
        require_same(folder, "`target_hidden_size`", read, hidden)?;
        let taps = config.taps(folder, theirs.num_layers())?;

        let stored = target.stored.open_alike(folder)?;
        let checkpoint = Checkpoint::over(folder, &stored, config.decoder.quantization.as_ref())?;
        let root = Module::root(&checkpoint, &config.decoder);
        let numbered = root.has("layers.0.hidden_norm.weight");
        let layer = root.child(if numbered { "layers.0" } else { "midlayer" });
        let mut blocks = config.architecture.layer(0, &layer)?;
        let states = StateInput {
            tap_norm: None,
            tap_projection: Some(root.linear("fc", [hidden, taps.len() * hidden], false)?),
            taps,
            token_norm: blocks[0]
                .branch
                .pre
                .take()
                .expect("a layer like Llama's starts with a norm"),
            state_norm: layer.norm("hidden_norm")?,
            join: InputJoin::Attention { normed_residual: config.normed_residual },
            next_state_normed: config.next_state_normed,
            zero_first_token: false,
        };

        let shares_embedding = !root.has(EMBEDDING);
        let table = if shares_embedding {
            theirs.embedding.table.clone()
        } else {
            root.tensor(EMBEDDING, &[vocabulary, hidden])?
        };
        let target_ids = target_ids(folder, &checkpoint, config.head_size, vocabulary)?;
        let shares_head = !checkpoint.has_weight("lm_head.weight") && target_ids.is_none();
        let norm = root.norm("norm")?;
        let head = if shares_head {
            Head { norm, tied: theirs.head.tied && shares_embedding, ..theirs.head.clone() }
        } else {
            let linear = root.linear("lm_head", [config.head_size, hidden], false)?;
            Head {
                norm,
                linear,
                tied: false,
                scale: config.architecture.logit_scale,
                softcap: None,
            }
        };
        let decoder = Decoder {
            max_positions: config.architecture.rope.max_positions,
            embedding: Embedding {
                table,
                scale: config.architecture.embedding_scale,
                per_layer: None,
            },
            blocks,
            head,
            files: checkpoint.files(),
            ..*theirs
        };
        // It marks the tokens that the head has, which follows from the offsets.
        root.discard("t2d");
        // Every tensor of the folder is the head's, so none may be left.
        checkpoint.finish(&[String::new()])?;
        Ok(Self { decoder, shares_embedding, shares_head, target_ids, states: Some(states) })
    }
}

fn target_ids(
    folder: &Path,
    checkpoint: &Checkpoint,
    head_size: usize,
    vocabulary: usize,
) -> Result<Option<Vec<TokenId>>> {
    if head_size == vocabulary && !checkpoint.has(OFFSETS) {
        return Ok(None);
    }
    let mut seen = HashSet::new();
    let ids = (0..).zip(checkpoint.integers(OFFSETS, head_size)?).map(|(row, offset)| {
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
    let ids: Vec<_> = ids.collect::<Result<_>>()?;
    Ok((head_size < vocabulary || !ids.is_sorted()).then_some(ids))
}
