//! Reads the shape of latent attention and of its indexer from a config, and takes their tensors.

use super::Module;
use crate::{
    Bottleneck, Indexer, KeyChoice, Latent, LayerNorm, Pairing, Result, config::Config,
    rope::RopeConfig,
};

/// Far above any real model; it keeps a damaged config from exhausting memory.
const DIM_MAX: usize = 1 << 16;
/// Of the indexer's norm. No config has a key for it.
const INDEX_NORM_EPS: f32 = 1e-6;

/// A [`Latent`] without its tensors.
pub(crate) struct LatentSpec {
    pub rope: RopeConfig,
    heads: usize,
    query_rank: Option<usize>,
    latent_dim: usize,
    nope_dim: usize,
    rope_dim: usize,
    value_dim: usize,
    scale: f32,
    pairing: Pairing,
    bias: bool,
    indexer: Option<IndexerSpec>,
}

struct IndexerSpec {
    heads: usize,
    head_dim: usize,
    top_k: usize,
    pairing: Pairing,
    /// For each layer, whether it reuses an earlier one's choice.
    reuses: Vec<bool>,
}

impl LatentSpec {
    /// Of attention to all positions.
    pub fn read(config: &Config) -> Result<Self> {
        let (nope_dim, rope_dim) =
            (dim(config, "qk_nope_head_dim")?, dim(config, "qk_rope_head_dim")?);
        if !rope_dim.is_multiple_of(2) {
            return Err(
                config.invalid(format!("`qk_rope_head_dim` is {rope_dim} but must be even"))
            );
        }
        let scale = ((nope_dim + rope_dim) as f64).powf(-0.5) * RopeConfig::sharpening(config)?;
        Ok(Self {
            rope: RopeConfig::read(config, rope_dim)?,
            heads: dim(config, "num_attention_heads")?,
            query_rank: config.size("q_lora_rank")?,
            latent_dim: dim(config, "kv_lora_rank")?,
            nope_dim,
            rope_dim,
            value_dim: dim(config, "v_head_dim")?,
            scale: scale as f32,
            pairing: pairing(config, "rope_interleave")?,
            bias: config.flag("attention_bias")?,
            indexer: None,
        })
    }

    /// Of attention to the positions that an indexer chooses.
    pub fn read_sparse(config: &Config) -> Result<Self> {
        let dense = Self::read(config)?;
        let head_dim = dim(config, "index_head_dim")?;
        if head_dim < dense.rope_dim {
            return Err(config.invalid("`index_head_dim` must be at least `qk_rope_head_dim`"));
        }
        let indexer = IndexerSpec {
            heads: dim(config, "index_n_heads")?,
            head_dim,
            top_k: config.required_size("index_topk")?,
            pairing: pairing(config, "indexer_rope_interleave")?,
            reuses: reusing_layers(config)?,
        };
        let query_rank = Some(config.required_size("q_lora_rank")?);
        Ok(Self { indexer: Some(indexer), query_rank, ..dense })
    }

    /// A prediction layer has the `cache_layer` 0, and so an indexer of its own.
    pub fn take(&self, module: &Module, cache_layer: usize) -> Result<Latent> {
        let &Self { heads, latent_dim, nope_dim, rope_dim, value_dim, scale, bias, .. } = self;
        let hidden = module.config.hidden_size;
        let bottleneck = |rank| {
            let linear = module.linear("q_a_proj", [rank, hidden], bias)?;
            Ok(Bottleneck { linear, norm: module.norm_of("q_a_layernorm", rank)? })
        };
        let (q_name, q_inputs) = self.query_rank.map_or(("q_proj", hidden), |x| ("q_b_proj", x));
        let up_shape = [heads * (nope_dim + value_dim), latent_dim];
        Ok(Latent {
            heads,
            latent_dim,
            nope_dim,
            rope_dim,
            value_dim,
            scale,
            rope: self.rope.rope.clone(),
            pairing: self.pairing,
            q_down: self.query_rank.map(bottleneck).transpose()?,
            q: module.linear(q_name, [heads * (nope_dim + rope_dim), q_inputs], false)?,
            kv_down: module.linear("kv_a_proj_with_mqa", [latent_dim + rope_dim, hidden], bias)?,
            kv_norm: module.norm_of("kv_a_layernorm", latent_dim)?,
            kv_up: module.linear("kv_b_proj", up_shape, false)?,
            o: module.linear("o_proj", [hidden, heads * value_dim], bias)?,
            keys: match &self.indexer {
                None => KeyChoice::All,
                Some(spec) if spec.reuses[cache_layer] => {
                    // Some checkpoints keep the indexers that such layers no longer use.
                    module.discard("indexer.");
                    KeyChoice::Reused
                }
                Some(spec) => {
                    KeyChoice::Indexed(spec.take(&module.child("indexer"), q_inputs)?.into())
                }
            },
            cache_layer,
        })
    }
}

impl IndexerSpec {
    fn take(&self, module: &Module, query_rank: usize) -> Result<Indexer> {
        let &Self { heads, head_dim, top_k, pairing, .. } = self;
        let hidden = module.config.hidden_size;
        Ok(Indexer {
            heads,
            head_dim,
            top_k,
            pairing,
            q: module.linear("wq_b", [heads * head_dim, query_rank], false)?,
            k: module.linear("wk", [head_dim, hidden], false)?,
            k_norm: LayerNorm {
                weight: module.tensor("k_norm.weight", &[head_dim])?,
                bias: module.tensor("k_norm.bias", &[head_dim])?,
                eps: INDEX_NORM_EPS,
            },
            weights: module.linear("weights_proj", [heads, hidden], false)?,
        })
    }
}

fn dim(config: &Config, key: &str) -> Result<usize> {
    match config.required_size(key)? {
        size @ ..=DIM_MAX => Ok(size),
        size => Err(config.invalid(format!("`{key}` is {size} but must be at most {DIM_MAX}"))),
    }
}

fn pairing(config: &Config, key: &str) -> Result<Pairing> {
    Ok(if config.flag(key)? { Pairing::Interleaved } else { Pairing::Halves })
}

/// A config lists them, spells them with a letter each, or gives their period.
fn reusing_layers(config: &Config) -> Result<Vec<bool>> {
    let reuses = match config.layer_flags("indexer_types", ["full", "shared"])? {
        Some(listed) => Some(listed),
        None => config.layer_flags("index_topk_pattern", ["full", "shared"])?,
    };
    let period = config.count("index_topk_freq")?.max(1);
    let offset = config.get::<u32>("index_skip_topk_offset")?.unwrap_or(2) as usize;
    let is_off_period = |layer: usize| !(layer + 1).saturating_sub(offset).is_multiple_of(period);
    let reuses = reuses.unwrap_or_else(|| (0..config.num_layers).map(is_off_period).collect());
    if reuses.first() != Some(&false) {
        return Err(config.invalid("the first layer needs an indexer, but shares an earlier one's"));
    }
    Ok(reuses)
}
