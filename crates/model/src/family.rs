//! What sets the model families apart, with the defaults that `transformers` gives each.

use baton_core::TokenId;

/// Whether a group of projections has biases.
#[derive(Clone, Copy)]
pub(crate) enum Bias {
    Never,
    Always,
    /// Only when this key of the config is true.
    If(&'static str),
}

/// Which layers have a sliding window when the config lists no `layer_types`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Windows {
    Never,
    /// All of them, unless `sliding_window` is null.
    EveryLayer,
    /// Those from `max_window_layers` on, if `use_sliding_window` is true.
    UpperLayers,
}

pub(crate) struct Family {
    pub model_type: &'static str,
    pub architecture: &'static str,
    pub qkv_bias: Bias,
    pub output_bias: Bias,
    pub mlp_bias: Bias,
    pub qk_norm: bool,
    pub windows: Windows,
    pub default_max_positions: u32,
    /// `None` is as many as there are query heads.
    pub default_kv_heads: Option<u32>,
    /// `None` is the hidden size over the number of heads.
    pub default_head_dim: Option<u32>,
    pub default_eos: Option<TokenId>,
}

pub(crate) const FAMILIES: [Family; 4] = [
    Family {
        model_type: "llama",
        architecture: "LlamaForCausalLM",
        qkv_bias: Bias::If("attention_bias"),
        output_bias: Bias::If("attention_bias"),
        mlp_bias: Bias::If("mlp_bias"),
        qk_norm: false,
        windows: Windows::Never,
        default_max_positions: 2048,
        default_kv_heads: None,
        default_head_dim: None,
        default_eos: Some(2),
    },
    Family {
        model_type: "mistral",
        architecture: "MistralForCausalLM",
        qkv_bias: Bias::Never,
        output_bias: Bias::Never,
        mlp_bias: Bias::Never,
        qk_norm: false,
        windows: Windows::EveryLayer,
        default_max_positions: 131_072,
        default_kv_heads: Some(8),
        default_head_dim: None,
        default_eos: Some(2),
    },
    Family {
        model_type: "qwen2",
        architecture: "Qwen2ForCausalLM",
        qkv_bias: Bias::Always,
        output_bias: Bias::Never,
        mlp_bias: Bias::Never,
        qk_norm: false,
        windows: Windows::UpperLayers,
        default_max_positions: 32_768,
        default_kv_heads: Some(32),
        default_head_dim: None,
        default_eos: None,
    },
    Family {
        model_type: "qwen3",
        architecture: "Qwen3ForCausalLM",
        qkv_bias: Bias::If("attention_bias"),
        output_bias: Bias::If("attention_bias"),
        mlp_bias: Bias::Never,
        qk_norm: true,
        windows: Windows::UpperLayers,
        default_max_positions: 32_768,
        default_kv_heads: Some(32),
        default_head_dim: Some(128),
        default_eos: None,
    },
];
