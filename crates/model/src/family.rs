//! What sets the model families apart, with the defaults that `transformers` gives each.

use baton_core::TokenId;

/// Whether a model has something, such as biases on a group of projections.
#[derive(Clone, Copy)]
pub(crate) enum Switch {
    Never,
    Always,
    /// Only when this key of the config is true.
    If(&'static str),
}

/// Which layers have a sliding window, when one is in use.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WindowedLayers {
    /// All of them, which `layer_types` may not contradict.
    All,
    /// Those that `layer_types` names, or else all.
    ListedOrAll,
    /// Those that `layer_types` names, or else those from `max_window_layers` on.
    ListedOrUpper,
}

pub(crate) struct Family {
    pub model_type: &'static str,
    pub architecture: &'static str,
    pub qkv_bias: Switch,
    pub output_bias: Switch,
    pub mlp_bias: Switch,
    pub qk_norm: bool,
    /// Whether `sliding_window` applies, unless it is null.
    pub window: Switch,
    pub windowed_layers: WindowedLayers,
    /// Whether the config scales embeddings, attention, residuals and logits.
    pub multipliers: bool,
    pub experts: Option<Experts>,
    /// What the names of its multi-token prediction layers start with, before the index.
    pub prediction_layers: Option<&'static str>,
    pub default_window: Option<u32>,
    pub default_max_positions: u32,
    /// `None` is as many as there are query heads.
    pub default_kv_heads: Option<u32>,
    /// `None` is the hidden size over the number of heads.
    pub default_head_dim: Option<u32>,
    pub default_rms_norm_eps: f64,
    pub default_rope_theta: f64,
    pub default_eos: Option<TokenId>,
}

#[derive(Clone, Copy)]
pub(crate) struct Experts {
    /// The key of an expert's intermediate size.
    pub size_key: &'static str,
    pub normalize: Switch,
    /// Whether `mlp_only_layers` and `decoder_sparse_step` make some layers dense.
    pub dense_layers: bool,
    pub default_top_k: u32,
    /// As checkpoints are published, and as `transformers` 5 holds them and may save them.
    pub layouts: [ExpertLayout; 2],
}

/// The names of an expert layer's tensors, after the layer's prefix.
#[derive(Clone, Copy)]
pub(crate) enum ExpertLayout {
    /// `{experts}.{index}.{projection}.weight`, for the gate, up and down projections.
    Separate { router: &'static str, experts: &'static str, projections: [&'static str; 3] },
    /// `[experts, 2 * intermediate, hidden]` with the gate first, and
    /// `[experts, hidden, intermediate]`.
    Fused { router: &'static str, gate_up: &'static str, down: &'static str },
}

pub(crate) const MLP_PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

const FUSED_IN_MLP: ExpertLayout = ExpertLayout::Fused {
    router: "mlp.gate.weight",
    gate_up: "mlp.experts.gate_up_proj",
    down: "mlp.experts.down_proj",
};

pub(crate) const FAMILIES: [Family; 9] =
    [LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, GRANITE, GRANITE_MOE, MIMO];

const LLAMA: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    qkv_bias: Switch::If("attention_bias"),
    output_bias: Switch::If("attention_bias"),
    mlp_bias: Switch::If("mlp_bias"),
    qk_norm: false,
    window: Switch::Never,
    windowed_layers: WindowedLayers::ListedOrAll,
    multipliers: false,
    experts: None,
    prediction_layers: None,
    default_window: None,
    default_max_positions: 2048,
    default_kv_heads: None,
    default_head_dim: None,
    default_rms_norm_eps: 1e-6,
    default_rope_theta: 1e4,
    default_eos: Some(2),
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    architecture: "MistralForCausalLM",
    qkv_bias: Switch::Never,
    output_bias: Switch::Never,
    mlp_bias: Switch::Never,
    window: Switch::Always,
    default_window: Some(4096),
    default_max_positions: 131_072,
    default_kv_heads: Some(8),
    ..LLAMA
};

const MIXTRAL: Family = Family {
    model_type: "mixtral",
    architecture: "MixtralForCausalLM",
    windowed_layers: WindowedLayers::All,
    experts: Some(Experts {
        size_key: "intermediate_size",
        normalize: Switch::Always,
        dense_layers: false,
        default_top_k: 2,
        layouts: [
            ExpertLayout::Separate {
                router: "block_sparse_moe.gate.weight",
                experts: "block_sparse_moe.experts",
                projections: ["w1", "w3", "w2"],
            },
            FUSED_IN_MLP,
        ],
    }),
    default_window: None,
    default_rms_norm_eps: 1e-5,
    default_rope_theta: 1e6,
    ..MISTRAL
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    architecture: "Qwen2ForCausalLM",
    qkv_bias: Switch::Always,
    output_bias: Switch::Never,
    mlp_bias: Switch::Never,
    window: Switch::If("use_sliding_window"),
    windowed_layers: WindowedLayers::ListedOrUpper,
    default_window: Some(4096),
    default_max_positions: 32_768,
    default_kv_heads: Some(32),
    default_eos: None,
    ..LLAMA
};

const MIMO: Family = Family {
    model_type: "mimo",
    architecture: "MiMoForCausalLM",
    prediction_layers: Some("model.mtp_layers."),
    ..QWEN2
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "Qwen3ForCausalLM",
    qkv_bias: Switch::If("attention_bias"),
    output_bias: Switch::If("attention_bias"),
    qk_norm: true,
    default_head_dim: Some(128),
    ..QWEN2
};

const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    architecture: "Qwen3MoeForCausalLM",
    windowed_layers: WindowedLayers::All,
    experts: Some(Experts {
        size_key: "moe_intermediate_size",
        normalize: Switch::If("norm_topk_prob"),
        dense_layers: true,
        default_top_k: 8,
        layouts: [
            ExpertLayout::Separate {
                router: "mlp.gate.weight",
                experts: "mlp.experts",
                projections: MLP_PROJECTIONS,
            },
            FUSED_IN_MLP,
        ],
    }),
    default_kv_heads: Some(4),
    default_head_dim: None,
    ..QWEN3
};

const GRANITE: Family = Family {
    model_type: "granite",
    architecture: "GraniteForCausalLM",
    multipliers: true,
    ..LLAMA
};

const GRANITE_MOE: Family = Family {
    model_type: "granitemoe",
    architecture: "GraniteMoeForCausalLM",
    mlp_bias: Switch::Never,
    experts: Some(Experts {
        size_key: "intermediate_size",
        // Its softmax is over the chosen experts alone, which comes to the same.
        normalize: Switch::Always,
        dense_layers: false,
        default_top_k: 2,
        layouts: [
            ExpertLayout::Fused {
                router: "block_sparse_moe.router.layer.weight",
                gate_up: "block_sparse_moe.input_linear.weight",
                down: "block_sparse_moe.output_linear.weight",
            },
            ExpertLayout::Fused {
                router: "block_sparse_moe.router.weight",
                gate_up: "block_sparse_moe.experts.gate_up_proj",
                down: "block_sparse_moe.experts.down_proj",
            },
        ],
    }),
    ..GRANITE
};
