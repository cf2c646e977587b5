//! Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without RoPE, an MLP or
//! experts. MLPs and experts have no gate.

use serde_json::json;

use super::{
    Architecture, Family, PredictionLayer, PredictionStyle,
    kit::{AttentionSpec, ExpertSizes, Module, RecurrentSizes, require_attention},
};
use crate::{
    Activation, Block, Branch, Linear, Mlp, Moe, Op, Recurrent, Result, Router, Rule, Scoring,
    SharedExpert, Tensor, config::Config, rope::RopeConfig,
};

pub(super) const NEMOTRON_H: Family = Family {
    model_type: "nemotron_h",
    architectures: &["NemotronHForCausalLM"],
    defaults: || {
        json!({
            "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "head_dim": 128,
            "num_key_value_heads": 8, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4,
            "use_conv_bias": true, "num_experts_per_tok": 2, "norm_topk_prob": true,
            "routed_scaling_factor": 1.0,
        })
    },
    read,
};

struct NemotronH {
    layers: Vec<Kind>,
    attention: AttentionSpec,
    recurrent: RecurrentSizes,
    mamba_bias: bool,
    convolution_bias: bool,
    mlp_bias: bool,
    inner: usize,
    /// `None` if no layer has experts.
    experts: Option<Experts>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

struct Experts {
    sizes: ExpertSizes,
    shared_inner: usize,
    normalize: bool,
    scale: f32,
}

fn read(config: &Config) -> Result<Box<dyn Architecture>> {
    config.refuse_unless("mamba_hidden_act", &[json!("silu"), json!("swish")])?;
    config.refuse_unless("mlp_hidden_act", &[json!("relu2")])?;
    config.refuse_unless("attention_bias", &[json!(false)])?;
    config.refuse_unless("sliding_window", &[])?;
    let layers = layer_kinds(config)?;
    require_attention(config, layers.contains(&Kind::Attention))?;
    // `transformers` prefers the older name of each.
    let either = |old, new| if config.has(old) { old } else { new };
    let (groups, taps) =
        (either("mamba_n_groups", "n_groups"), either("mamba_d_conv", "conv_kernel"));
    let sizes = ["mamba_num_heads", groups, "ssm_state_size", "mamba_head_dim", taps];
    Ok(Box::new(NemotronH {
        attention: AttentionSpec::read(config)?,
        recurrent: RecurrentSizes::read(config, sizes)?,
        mamba_bias: config.flag("use_bias")?,
        convolution_bias: config.flag(either("mamba_conv_bias", "use_conv_bias"))?,
        mlp_bias: config.flag("mlp_bias")?,
        inner: config.required_size("intermediate_size")?,
        experts: layers.contains(&Kind::Experts).then(|| Experts::read(config)).transpose()?,
        layers,
    }))
}

fn layer_kinds(config: &Config) -> Result<Vec<Kind>> {
    let names = config.listed_layers()?;
    let names = names.ok_or_else(|| config.invalid("`hybrid_override_pattern` is missing"))?;
    let kind = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Kind::Mamba),
        "*" | "attention" | "full_attention" => Ok(Kind::Attention),
        "-" | "mlp" => Ok(Kind::Mlp),
        "E" | "moe" => Ok(Kind::Experts),
        other => Err(config.unsupported(
            format!("a layer of the kind {other:?}"),
            "only Mamba-2, attention, MLPs and experts are",
        )),
    };
    names.iter().map(kind).collect()
}

impl Architecture for NemotronH {
    fn rope(&self) -> Option<&RopeConfig> {
        None
    }

    fn outer_modules(&self) -> [&'static str; 2] {
        ["embeddings", "norm_f"]
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<Vec<Block>> {
        let (kind, mixer) = (self.layers[index], layer.child("mixer"));
        let alike_before = self.layers[..index].iter().filter(|&&other| other == kind).count();
        let op = match kind {
            Kind::Mamba => Op::Recurrent(self.mamba(alike_before, &mixer)?),
            Kind::Attention => Op::Attention(self.attention.take(&mixer, alike_before, None)?),
            Kind::Mlp => Op::Mlp(mlp(&mixer, self.inner, self.mlp_bias)?),
            Kind::Experts => {
                let experts = self.experts.as_ref().expect("they were read for this layer");
                Op::Moe(experts.take(&mixer, self.mlp_bias)?)
            }
        };
        Ok(vec![Block::new(index, Branch::after(layer.norm("norm")?, op))])
    }

    /// It is stored as a layer of attention and one of experts.
    fn prediction_layer(&self, root: &Module) -> Result<Option<PredictionLayer>> {
        let (config, hidden) = (root.config, root.config.hidden_size);
        if !root.checkpoint.has_prefix("mtp.") {
            return Ok(None);
        }
        config.refuse_unless("mtp_hybrid_override_pattern", &[json!("*E")])?;
        let kinds = [json!(["attention", "moe"]), json!(["full_attention", "moe"])];
        config.refuse_unless("mtp_layers_block_type", &kinds)?;
        let [first, last] = ["mtp.layers.0", "mtp.layers.1"].map(|name| root.child(name));
        let block = |layer: &Module, op| Ok(Block::new(0, Branch::after(layer.norm("norm")?, op)));
        let attention = self.attention.take(&first.child("mixer"), 0, None)?;
        let experts = Experts::read(config)?.take(&last.child("mixer"), self.mlp_bias)?;
        Ok(Some(PredictionLayer {
            style: PredictionStyle::Usual,
            token_norm: first.norm("enorm")?,
            state_norm: first.norm("hnorm")?,
            projection: first.linear("eh_proj", [hidden, 2 * hidden], false)?,
            blocks: vec![block(&first, Op::Attention(attention))?, block(&last, Op::Moe(experts))?],
            final_norm: last.norm("final_layernorm")?,
        }))
    }
}

impl NemotronH {
    fn mamba(&self, state_layer: usize, mixer: &Module) -> Result<Recurrent> {
        let (sizes, hidden) = (self.recurrent, mixer.config.hidden_size);
        let RecurrentSizes { heads, key_heads, key_dim, value_dim, .. } = sizes;
        let (keys, values, channels) = (sizes.key_width(), sizes.value_width(), sizes.channels());
        // The outputs are z, the convolution's channels, and dt. The channels are x, B and C.
        let dt = values + channels..values + channels + heads;
        let input = mixer.linear("in_proj", [dt.end, hidden], self.mamba_bias)?;
        let qkv = [values + keys..channels, values..values + keys, 0..values];
        let [q, k, v] = qkv.clone().map(|rows| input.rows(values..dt.start).rows(rows));
        Ok(Recurrent {
            heads,
            key_heads,
            key_dim,
            value_dim,
            q,
            k,
            v,
            gate: input.rows(0..values),
            dt: input.rows(dt),
            convolution: sizes.convolution(mixer, qkv, self.convolution_bias)?,
            dt_bias: mixer.tensor("dt_bias", &[heads])?,
            a_log: mixer.tensor("A_log", &[heads])?,
            rule: Rule::Mamba2 { skip: mixer.tensor("D", &[heads])? },
            norm: mixer.norm_of("norm", values)?,
            o: mixer.linear("out_proj", [hidden, values], self.mamba_bias)?,
            state_layer,
        })
    }
}

impl Experts {
    fn read(config: &Config) -> Result<Self> {
        config.refuse_unless("moe_latent_size", &[])?;
        for key in ["n_group", "topk_group", "n_shared_experts"] {
            config.refuse_unless(key, &[json!(1)])?;
        }
        let count = config.required_size("n_routed_experts")?;
        Ok(Self {
            sizes: ExpertSizes::routed(
                config,
                count,
                "moe_intermediate_size",
                "num_experts_per_tok",
            )?,
            shared_inner: config.required_size("moe_shared_expert_intermediate_size")?,
            normalize: config.flag("norm_topk_prob")?,
            scale: config.required_positive("routed_scaling_factor")? as f32,
        })
    }

    fn take(&self, mixer: &Module, shared_bias: bool) -> Result<Moe> {
        let (ExpertSizes { count, inner, .. }, hidden) = (self.sizes, mixer.config.hidden_size);
        let module = mixer.child("experts");
        let ups = of_each_expert(&module, "up_proj", [count, inner, hidden])?;
        let downs = of_each_expert(&module, "down_proj", [count, hidden, inner])?;
        let router = Router {
            scoring: Scoring::Sigmoid {
                bias: mixer.tensor("gate.e_score_correction_bias", &[count])?,
            },
            normalize: self.normalize,
            expert_scales: Some(Tensor::from_f32(&vec![self.scale; count], &[count])),
            ..self.sizes.router(mixer, "gate", false)?
        };
        let shared = mlp(&mixer.child("shared_experts"), self.shared_inner, shared_bias)?;
        Ok(Moe {
            router,
            experts: ups.into_iter().zip(downs).map(|(up, down)| ungated(up, down)).collect(),
            shared: Some(SharedExpert { mlp: shared, gate: None }),
        })
    }
}

/// One projection of every expert. They are published one by one, and `transformers` may save them
/// as one tensor.
fn of_each_expert(experts: &Module, name: &str, shape: [usize; 3]) -> Result<Vec<Linear>> {
    let [count, outputs, inputs] = shape;
    if !experts.has(name) {
        let take = |index| experts.linear(&format!("{index}.{name}"), [outputs, inputs], false);
        return (0..count).map(take).collect();
    }
    let stack = experts.checkpoint.unrecorded_weight(&experts.full_name(name), &shape)?;
    let take = |index| {
        let linear = Linear::from(experts.checkpoint.record(stack.entry(index)));
        linear.named(&experts.full_name(&format!("{index}.{name}")))
    };
    Ok((0..count).map(take).collect())
}

fn mlp(module: &Module, inner: usize, bias: bool) -> Result<Mlp> {
    let hidden = module.config.hidden_size;
    let up = module.linear("up_proj", [inner, hidden], bias)?;
    Ok(ungated(up, module.linear("down_proj", [hidden, inner], bias)?))
}

fn ungated(up: Linear, down: Linear) -> Mlp {
    Mlp { gate: None, up, down, activation: Activation::SquaredRelu }
}
