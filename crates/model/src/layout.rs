//! Which tensor of a checkpoint plays which role.

use crate::{
    ExpertsSpec, GatedMlp, LayerWeights, Linear, Mlp, ModelError, Tensor, Weights,
    checkpoint::Checkpoint,
    config::Config,
    experts::ExpertsConfig,
    family::{ExpertLayout, MLP_PROJECTIONS},
};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

pub(crate) fn weights(mut checkpoint: Checkpoint, config: &Config) -> Result<Weights, ModelError> {
    let (embedding, head) = embedding_and_head(&mut checkpoint, config)?;
    let layer = |index| {
        let experts = config.experts.as_ref().filter(|experts| experts.layers.contains(&index));
        let layer =
            Layer { checkpoint: &mut checkpoint, prefix: &format!("model.layers.{index}.") };
        layer.take(config, config.spec.hidden_size, experts)
    };
    let layers = (0..config.spec.layers.len()).map(layer).collect::<Result<_, _>>()?;
    let final_norm = checkpoint.take("model.norm.weight", &[config.spec.hidden_size])?;
    if let Some(prefix) = config.family.prediction_layers {
        checkpoint.discard(prefix);
    }
    checkpoint.finish()?;
    Ok(Weights { embedding, layers, final_norm, head })
}

/// The layer whose names start with `prefix`, and whose q, k and v have `inputs` inputs.
pub(crate) fn dense_layer(
    checkpoint: &mut Checkpoint,
    prefix: &str,
    inputs: usize,
    config: &Config,
) -> Result<LayerWeights, ModelError> {
    Layer { checkpoint, prefix }.take(config, inputs, None)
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
        && head.scales == embedding.scales
        && head.bytes() == embedding.bytes();
    Ok((embedding, (!copy).then_some(head)))
}

struct Layer<'a> {
    checkpoint: &'a mut Checkpoint,
    prefix: &'a str,
}

impl Layer<'_> {
    fn take(
        mut self,
        config: &Config,
        inputs: usize,
        experts: Option<&ExpertsConfig>,
    ) -> Result<LayerWeights, ModelError> {
        let spec = &config.spec;
        let hidden = spec.hidden_size;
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
            q: self.linear("self_attn.q_proj", [queries, inputs], config.qkv_bias)?,
            k: self.linear("self_attn.k_proj", [keys, inputs], config.qkv_bias)?,
            v: self.linear("self_attn.v_proj", [keys, inputs], config.qkv_bias)?,
            qk_norm,
            o: self.linear("self_attn.o_proj", [hidden, queries], config.output_bias)?,
            mlp_norm: self.tensor("post_attention_layernorm.weight", &[hidden])?,
            mlp: self.mlp(config, experts)?,
        })
    }

    fn mlp(&mut self, config: &Config, experts: Option<&ExpertsConfig>) -> Result<Mlp, ModelError> {
        let hidden = config.spec.hidden_size;
        match experts {
            Some(experts) => self.experts(experts, hidden),
            None => {
                let shape = [config.spec.intermediate_size, hidden];
                self.gated("mlp", MLP_PROJECTIONS, shape, config.mlp_bias).map(Mlp::Dense)
            }
        }
    }

    fn experts(&mut self, config: &ExpertsConfig, hidden: usize) -> Result<Mlp, ModelError> {
        let ExpertsSpec { count, intermediate_size: inner, .. } = config.spec;
        let [published, resaved] = config.layouts;
        let layout = if self.is_stored_as(resaved) { resaved } else { published };
        let (ExpertLayout::Separate { router, .. } | ExpertLayout::Fused { router, .. }) = layout;
        let router = self.tensor(router, &[count, hidden])?;
        let experts = match layout {
            ExpertLayout::Separate { experts, projections, .. } => (0..count)
                .map(|i| self.gated(&format!("{experts}.{i}"), projections, [inner, hidden], false))
                .collect::<Result<_, _>>()?,
            ExpertLayout::Fused { gate_up, down, .. } => {
                let gate_up = self.tensor(gate_up, &[count, 2 * inner, hidden])?;
                let down = self.tensor(down, &[count, hidden, inner])?;
                let expert = |index| GatedMlp {
                    gate: gate_up.entry(index).rows(0..inner).into(),
                    up: gate_up.entry(index).rows(inner..2 * inner).into(),
                    down: down.entry(index).into(),
                };
                (0..count).map(expert).collect()
            }
        };
        Ok(Mlp::Experts { router, experts })
    }

    fn is_stored_as(&self, layout: ExpertLayout) -> bool {
        let first = match layout {
            ExpertLayout::Separate { experts, projections: [gate, ..], .. } => {
                &format!("{experts}.0.{gate}.weight")
            }
            ExpertLayout::Fused { gate_up, .. } => gate_up,
        };
        self.checkpoint.has(&self.full_name(first))
    }

    fn gated(
        &mut self,
        prefix: &str,
        [gate, up, down]: [&str; 3],
        [inner, hidden]: [usize; 2],
        bias: bool,
    ) -> Result<GatedMlp, ModelError> {
        Ok(GatedMlp {
            gate: self.linear(&format!("{prefix}.{gate}"), [inner, hidden], bias)?,
            up: self.linear(&format!("{prefix}.{up}"), [inner, hidden], bias)?,
            down: self.linear(&format!("{prefix}.{down}"), [hidden, inner], bias)?,
        })
    }

    fn linear(&mut self, name: &str, shape: [usize; 2], bias: bool) -> Result<Linear, ModelError> {
        Ok(Linear {
            weight: self.tensor(&format!("{name}.weight"), &shape)?,
            bias: bias.then(|| self.tensor(&format!("{name}.bias"), &shape[..1])).transpose()?,
        })
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor, ModelError> {
        self.checkpoint.take(&self.full_name(name), shape)
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}
