//! Qwen3-Next and Qwen3.5, whose layout Qwen3.6 and 3.8 keep. Most layers have gated DeltaNet, and
//! the others have attention with an output gate.

use serde_json::{Value, json};

use super::{
    Architecture, Family, PredictionLayer, PredictionStyle,
    kit::{
        AttentionSpec, ExpertSizes, Experts, Module, RecurrentSizes, expert_count, layer_types,
        require_attention,
    },
    qwen::sparse_layers,
};
use crate::{
    Activation, Attention, Block, Branch, Decoder, HeadNorm, KeysValues, Linear, Moe, Norm, Op,
    Recurrent, Result, Rule, SharedExpert, config::Config, rope::RopeConfig,
};

pub(super) const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    architectures: &["Qwen3_5ForCausalLM"],
    defaults: || defaults(4, 8),
    read: |config| {
        let mlps = vec![FeedForward::dense(config)?; config.num_layers];
        Qwen35::read(config, Packing::Plain, mlps)
    },
};

pub(super) const QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    architectures: &["Qwen3_5MoeForCausalLM"],
    defaults: || defaults(2, 8),
    read: |config| {
        let mlps = vec![FeedForward::sparse(config, true)?; config.num_layers];
        Qwen35::read(config, Packing::Plain, mlps)
    },
};

pub(super) const QWEN3_NEXT: Family = Family {
    model_type: "qwen3_next",
    architectures: &["Qwen3NextForCausalLM"],
    defaults: || defaults(2, 10),
    read: |config| {
        let (is_sparse, normalize) = (sparse_layers(config)?, config.flag("norm_topk_prob")?);
        let mlp = |layer| {
            if is_sparse(layer) {
                FeedForward::sparse(config, normalize)
            } else {
                FeedForward::dense(config)
            }
        };
        let mlps = (0..config.num_layers).map(mlp).collect::<Result<_>>()?;
        Qwen35::read(config, Packing::ByKeyHead, mlps)
    },
};

const RECURRENT_SIZES: [&str; 5] = [
    "linear_num_value_heads",
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
];

fn defaults(kv_heads: usize, top_k: usize) -> Value {
    json!({
        "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "partial_rotary_factor": 0.25, "head_dim": 256, "num_key_value_heads": kv_heads,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "num_experts_per_tok": top_k, "norm_topk_prob": true,
    })
}

struct Qwen35 {
    rope: RopeConfig,
    attention: AttentionSpec,
    recurrent: RecurrentSizes,
    packing: Packing,
    /// For each layer, whether it has attention.
    attends: Vec<bool>,
    mlps: Vec<FeedForward>,
}

/// How a recurrent layer's input projections are stored.
#[derive(Clone, Copy)]
enum Packing {
    Plain,
    /// In two matrices, each with all of one key head's rows before those of the next.
    ByKeyHead,
}

#[derive(Clone)]
enum FeedForward {
    Dense { inner: usize },
    Sparse { experts: Experts, shared_inner: usize },
}

impl Qwen35 {
    fn read(
        config: &Config,
        packing: Packing,
        mlps: Vec<FeedForward>,
    ) -> Result<Box<dyn Architecture>> {
        config.refuse_unless("attn_output_gate", &[json!(true)])?;
        for key in ["hidden_act", "output_gate_type"] {
            config.refuse_unless(key, &[json!("silu"), json!("swish")])?;
        }
        let attention = AttentionSpec::read(config)?.with_declared_bias(config)?;
        let rope = RopeConfig::read_multimodal(config, attention.head_dim)?;
        let attends = attention_layers(config)?;
        require_attention(config, attends.contains(&true))?;
        Ok(Box::new(Self {
            attention: attention.for_layer(None, &rope.rope),
            rope,
            recurrent: RecurrentSizes::read(config, RECURRENT_SIZES)?,
            packing,
            attends,
            mlps,
        }))
    }

    /// The blocks of a layer that has attention, and the MLP or the experts of layer `index`.
    fn attention_layer(
        &self,
        index: usize,
        cache_layer: usize,
        layer: &Module,
    ) -> Result<Vec<Block>> {
        let (spec, module) = (&self.attention, layer.child("self_attn"));
        let norm =
            |name| Ok(Some(HeadNorm::EachHead(centered(module.norm_of(name, spec.head_dim)?))));
        // Each head's query is followed by its gate.
        let both = module.linear("q_proj", [2 * spec.query_width(), spec.inputs], spec.qkv_bias)?;
        let [q, gate] = split_each(&both, [spec.head_dim; 2]);
        let (k, v) = (spec.take_kv(&module, "k_proj")?, spec.take_kv(&module, "v_proj")?);
        let kv = KeysValues { k_norm: norm("k_norm")?, ..module.keys_values(k, Some(v)) };
        let attention = Attention {
            q_norm: norm("q_norm")?,
            gate: Some(gate),
            ..spec.assemble(&module, cache_layer, q, Some(kv))?
        };
        self.blocks(index, layer, Op::Attention(attention))
    }

    fn delta_net(&self, state_layer: usize, module: &Module) -> Result<Recurrent> {
        let (sizes, hidden) = (self.recurrent, module.config.hidden_size);
        let RecurrentSizes { heads, key_heads, key_dim, value_dim, .. } = sizes;
        let (keys, values) = (sizes.key_width(), sizes.value_width());
        let qkv = [0..keys, keys..2 * keys, 2 * keys..sizes.channels()];
        let input = |name, outputs| module.linear(name, [outputs, hidden], false);
        let [q, k, v, gate, beta, dt] = match self.packing {
            Packing::Plain => {
                let joined = input("in_proj_qkv", sizes.channels())?;
                let [q, k, v] = qkv.clone().map(|rows| joined.rows(rows));
                let gate = input("in_proj_z", values)?;
                [q, k, v, gate, input("in_proj_b", heads)?, input("in_proj_a", heads)?]
            }
            Packing::ByKeyHead => {
                let widths = [key_dim, key_dim, values / key_heads, values / key_heads];
                let [q, k, v, gate] =
                    split_each(&input("in_proj_qkvz", 2 * (keys + values))?, widths);
                let [beta, dt] =
                    split_each(&input("in_proj_ba", 2 * heads)?, [heads / key_heads; 2]);
                [q, k, v, gate, beta, dt]
            }
        };
        Ok(Recurrent {
            heads,
            key_heads,
            key_dim,
            value_dim,
            q,
            k,
            v,
            gate,
            dt,
            convolution: sizes.convolution(module, qkv, false)?,
            dt_bias: module.tensor("dt_bias", &[heads])?,
            a_log: module.tensor("A_log", &[heads])?,
            rule: Rule::Delta { beta },
            norm: module.norm_of("norm", value_dim)?,
            o: module.linear("out_proj", [hidden, values], false)?,
            state_layer,
        })
    }

    /// `mixer`, and then the layer's MLP or experts.
    fn blocks(&self, index: usize, layer: &Module, mixer: Op) -> Result<Vec<Block>> {
        let block =
            |norm, op| Ok(Block::new(index, Branch::after(centered(layer.norm(norm)?), op)));
        let mlp = self.mlps[index].take(layer)?;
        Ok(vec![block("input_layernorm", mixer)?, block("post_attention_layernorm", mlp)?])
    }
}

impl Architecture for Qwen35 {
    fn rope(&self) -> Option<&RopeConfig> {
        Some(&self.rope)
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let attends = self.attends[index];
        let alike_before = self.attends[..index].iter().filter(|&&x| x == attends).count();
        if attends {
            return self.attention_layer(index, alike_before, layer);
        }
        let delta_net = self.delta_net(alike_before, &layer.child("linear_attn"))?;
        self.blocks(index, layer, Op::Recurrent(delta_net))
    }

    fn adjust(&self, decoder: &mut Decoder, _model: &Module) -> Result<()> {
        decoder.head.norm = centered(decoder.head.norm.clone());
        Ok(())
    }

    /// Qwen3-Next's config does not mention it, and fine-tunes often drop it though theirs does.
    fn prediction_layer(&self, root: &Module) -> Result<Option<PredictionLayer>> {
        if !root.checkpoint.has_prefix("mtp.") {
            return Ok(None);
        }
        root.config.refuse_unless("mtp_use_dedicated_embeddings", &[json!(false)])?;
        let (module, hidden) = (root.child("mtp"), root.config.hidden_size);
        let norm = |name| module.norm(name).map(centered);
        Ok(Some(PredictionLayer {
            style: PredictionStyle::Usual,
            token_norm: norm("pre_fc_norm_embedding")?,
            state_norm: norm("pre_fc_norm_hidden")?,
            projection: module.linear("fc", [hidden, 2 * hidden], false)?,
            blocks: self.attention_layer(0, 0, &module.child("layers.0"))?,
            final_norm: norm("norm")?,
        }))
    }
}

impl FeedForward {
    fn dense(config: &Config) -> Result<Self> {
        Ok(Self::Dense { inner: config.required_size("intermediate_size")? })
    }

    fn sparse(config: &Config, normalize: bool) -> Result<Self> {
        let count = expert_count(config)?;
        let sizes =
            ExpertSizes::routed(config, count, "moe_intermediate_size", "num_experts_per_tok")?;
        let mut experts = Experts::as_qwen(sizes);
        experts.normalize = normalize;
        let shared_inner = config.required_size("shared_expert_intermediate_size")?;
        Ok(Self::Sparse { experts, shared_inner })
    }

    fn take(&self, layer: &Module) -> Result<Op> {
        let (module, hidden) = (layer.child("mlp"), layer.config.hidden_size);
        Ok(match self {
            Self::Dense { inner } => Op::Mlp(module.mlp(*inner, Activation::Silu, false)?),
            Self::Sparse { experts, shared_inner } => {
                let shared = Some(SharedExpert {
                    mlp: module.child("shared_expert").mlp(
                        *shared_inner,
                        Activation::Silu,
                        false,
                    )?,
                    gate: Some(module.linear("shared_expert_gate", [1, hidden], false)?),
                });
                Op::Moe(Moe { shared, ..experts.take(layer, Activation::Silu)? })
            }
        })
    }
}

/// Every norm but DeltaNet's multiplies by `1 + weight`.
fn centered(norm: Norm) -> Norm {
    Norm { offset: 1.0, ..norm }
}

/// Takes apart a matrix whose outputs are runs of these `widths`, over and over.
fn split_each<const N: usize>(joined: &Linear, widths: [usize; N]) -> [Linear; N] {
    let (period, mut end) = (widths.iter().sum(), 0);
    widths.map(|width| {
        end += width;
        joined.rows_of_each(period, end - width..end)
    })
}

fn attention_layers(config: &Config) -> Result<Vec<bool>> {
    let Some(types) = layer_types(config)? else {
        let interval = config.required_size("full_attention_interval")?;
        return Ok((1..=config.num_layers).map(|layer| layer.is_multiple_of(interval)).collect());
    };
    let attends = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(true),
        "linear_attention" => Ok(false),
        other => Err(config.unsupported(
            format!("{other:?} in `layer_types`"),
            "only full_attention and linear_attention are",
        )),
    };
    types.iter().map(attends).collect()
}
