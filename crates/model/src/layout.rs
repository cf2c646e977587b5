//! Which tensor of a checkpoint plays which role.

use crate::{
    GatedMlp, LayerWeights, Linear, Mlp, ModelError, Tensor, Weights, checkpoint::Checkpoint,
    config::Config,
};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

pub(crate) fn weights(mut checkpoint: Checkpoint, config: &Config) -> Result<Weights, ModelError> {
    let (embedding, head) = embedding_and_head(&mut checkpoint, config)?;
    let layers = (0..config.spec.layers.len())
        .map(|index| Layer { checkpoint: &mut checkpoint, index }.take(config))
        .collect::<Result<_, _>>()?;
    let final_norm = checkpoint.take("model.norm.weight", &[config.spec.hidden_size])?;
    checkpoint.finish()?;
    Ok(Weights { embedding, layers, final_norm, head })
}

/// A tied pair may be stored under either name or both. `transformers` unties two that differ.
fn embedding_and_head(
    checkpoint: &mut Checkpoint,
    config: &Config,
) -> Result<(Tensor, Option<Tensor>), ModelError> {
    let shape = [config.spec.vocab_size, config.spec.hidden_size];
    if config.tied_embeddings && checkpoint.has(EMBEDDING) != checkpoint.has(HEAD) {
        let name = if checkpoint.has(HEAD) { HEAD } else { EMBEDDING };
        return Ok((checkpoint.take(name, &shape)?, None));
    }
    let embedding = checkpoint.take(EMBEDDING, &shape)?;
    let head = checkpoint.take(HEAD, &shape)?;
    let copy = config.tied_embeddings
        && head.dtype() == embedding.dtype()
        && head.bytes() == embedding.bytes();
    Ok((embedding, (!copy).then_some(head)))
}

struct Layer<'a> {
    checkpoint: &'a mut Checkpoint,
    index: usize,
}

impl Layer<'_> {
    fn take(mut self, config: &Config) -> Result<LayerWeights, ModelError> {
        let spec = &config.spec;
        let (hidden, inner) = (spec.hidden_size, spec.intermediate_size);
        let queries = spec.num_heads * spec.head_dim;
        let keys = spec.num_kv_heads * spec.head_dim;
        let qk_norm = if config.family.qk_norm {
            let q = self.tensor("self_attn.q_norm.weight", &[spec.head_dim])?;
            Some((q, self.tensor("self_attn.k_norm.weight", &[spec.head_dim])?))
        } else {
            None
        };
        Ok(LayerWeights {
            attention_norm: self.tensor("input_layernorm.weight", &[hidden])?,
            q: self.linear("self_attn.q_proj", [queries, hidden], config.qkv_bias)?,
            k: self.linear("self_attn.k_proj", [keys, hidden], config.qkv_bias)?,
            v: self.linear("self_attn.v_proj", [keys, hidden], config.qkv_bias)?,
            qk_norm,
            o: self.linear("self_attn.o_proj", [hidden, queries], config.output_bias)?,
            mlp_norm: self.tensor("post_attention_layernorm.weight", &[hidden])?,
            mlp: Mlp::Dense(GatedMlp {
                gate: self.linear("mlp.gate_proj", [inner, hidden], config.mlp_bias)?,
                up: self.linear("mlp.up_proj", [inner, hidden], config.mlp_bias)?,
                down: self.linear("mlp.down_proj", [hidden, inner], config.mlp_bias)?,
            }),
        })
    }

    fn linear(&mut self, name: &str, shape: [usize; 2], bias: bool) -> Result<Linear, ModelError> {
        Ok(Linear {
            weight: self.tensor(&format!("{name}.weight"), &shape)?,
            bias: bias.then(|| self.tensor(&format!("{name}.bias"), &shape[..1])).transpose()?,
        })
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        self.checkpoint.take(&format!("model.layers.{}.{name}", self.index), shape)
    }
}
