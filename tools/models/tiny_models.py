"""The configs of the tiny models in tests/fixtures."""

from dataclasses import dataclass
from typing import Any

import torch

VOCAB_SIZE = 320

Json = dict[str, Any]


@dataclass(frozen=True)
class Tiny:
    name: str
    family: str
    config: Json
    dtype: torch.dtype = torch.bfloat16
    shards: int = 1
    # Tensors whose names contain this are stored as float32.
    wide: str | None = None
    # Unset, the family in lower case.
    model_type: str | None = None
    # The config of a multimodal model, under whose `text_config` the other goes.
    wrapper: Json | None = None
    # Whether config.json is spelled as `transformers` saves it.
    resaved: bool = False


def shape(hidden: int, heads: int, kv_heads: int, inner: int) -> Json:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
    }


def multimodal(family: str, model_type: str, vision: Json | None) -> Json:
    return {"architectures": [f"{family}ForConditionalGeneration"], "model_type": model_type, "vision_config": vision}


def layer_types(pattern: str) -> Json:
    """S is a layer with a sliding window, and F one without."""
    types = ["sliding_attention" if letter == "S" else "full_attention" for letter in pattern]
    return {"num_hidden_layers": len(pattern), "layer_types": types}


def delta_net(key_heads: int, key_dim: int, value_heads: int, value_dim: int) -> Json:
    return {
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_dim,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_dim,
    }


def latent(query_rank: int | None, nope_dim: int, value_dim: int) -> Json:
    dims = {"kv_lora_rank": 32, "qk_nope_head_dim": nope_dim, "qk_rope_head_dim": 16, "v_head_dim": value_dim}
    return shape(64, 4, 4, 64) | dims | {"q_lora_rank": query_rank}


def routed(experts: int, top_k: int, inner: int) -> Json:
    """The first layer is dense."""
    sizes = {"n_routed_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": inner}
    return sizes | {"first_k_dense_replace": 1, "max_position_embeddings": 4096}


def qwen3_5_wrapper(family: str, model_type: str, hidden: int) -> Json:
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": hidden}
    return multimodal(family, model_type, tower | {"patch_size": 2, "num_position_embeddings": 4})


TOWER: Json = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA4: Json = {"max_position_embeddings": 4096, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 6.0}
QWEN3_5: Json = {
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "attn_output_gate": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
DEEPSEEK_YARN: Json = {
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
INDEXER: Json = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 40}

# Configs are spelled by hand, in old and new styles, and leave keys out to exercise defaults.
TINY_MODELS = [
    Tiny(
        "llama",
        "Llama",
        shape(64, 4, 2, 128)
        | {
            "head_dim": 32,
            "max_position_embeddings": 8192,
            "rope_theta": 100000,
            "rope_scaling": None,
            "tie_word_embeddings": True,
        },
    ),
    Tiny(
        "llama3",
        "Llama",
        shape(96, 6, 2, 136)
        | {
            "head_dim": 64,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 256,
            },
        },
        torch.float16,
        shards=3,
    ),
    Tiny(
        "llama-linear",
        "Llama",
        shape(64, 2, 2, 104)
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 3.0},
        },
        torch.float32,
    ),
    Tiny(
        "llama-yarn",
        "Llama",
        shape(64, 2, 1, 128)
        | {
            "head_dim": 128,
            "max_position_embeddings": 2048,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 50000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 512,
            },
        },
    ),
    Tiny(
        "mistral",
        "Mistral",
        shape(72, 4, 1, 120) | {"head_dim": 32, "max_position_embeddings": 4096, "sliding_window": 24},
        shards=2,
    ),
    Tiny(
        "qwen2",
        "Qwen2",
        shape(96, 3, 1, 128)
        | {
            "num_hidden_layers": 3,
            "max_position_embeddings": 4096,
            "rope_theta": 1000000.0,
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
            "tie_word_embeddings": True,
            # Larger than the tokenizer, as in the real ones.
            "vocab_size": VOCAB_SIZE + 8,
        },
    ),
    Tiny(
        "qwen3",
        "Qwen3",
        shape(64, 4, 2, 128)
        | {
            "head_dim": 64,
            "max_position_embeddings": 4096,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
            "use_sliding_window": True,
            "sliding_window": 19,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    Tiny(
        "qwen3-moe",
        "Qwen3Moe",
        shape(96, 4, 2, 112)
        | {
            "head_dim": 32,
            "num_hidden_layers": 3,
            "max_position_embeddings": 4096,
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 32,
            "mlp_only_layers": [1],
        },
        model_type="qwen3_moe",
    ),
    Tiny(
        "mixtral",
        "Mixtral",
        shape(64, 2, 1, 80) | {"max_position_embeddings": 4096, "num_local_experts": 5, "sliding_window": 21},
    ),
    Tiny(
        "granite-moe",
        "GraniteMoe",
        shape(128, 2, 1, 48)
        | {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "attention_multiplier": 0.1,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
    Tiny(
        "granite",
        "Granite",
        shape(64, 2, 2, 96)
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "attention_multiplier": 0.14,
            "embedding_multiplier": 1.6,
            "residual_multiplier": 0.7,
            "logits_scaling": 1.25,
            "tie_word_embeddings": True,
        },
    ),
    Tiny(
        "gemma4",
        "Gemma4",
        shape(32, 2, 1, 64) | GEMMA4 | layer_types("SSF") | {"sliding_window": 24, "attention_k_eq_v": True},
        model_type="gemma4_text",
        wrapper=multimodal(
            "Gemma4",
            "gemma4",
            TOWER | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
        ),
    ),
    Tiny(
        "gemma4-moe",
        "Gemma4",
        shape(64, 4, 2, 48)
        | GEMMA4
        | layer_types("SSF")
        | {
            "head_dim": 32,
            "global_head_dim": 64,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "sliding_window": 27,
            "use_bidirectional_attention": "vision",
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
        model_type="gemma4_text",
        wrapper=multimodal("Gemma4", "gemma4", None),
    ),
    Tiny(
        "gemma4-small",
        "Gemma4",
        shape(48, 2, 1, 40)
        | GEMMA4
        | layer_types("SFSSF")
        | {
            "head_dim": 32,
            "global_head_dim": 64,
            "sliding_window": 21,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
        model_type="gemma4_text",
        resaved=True,
    ),
    Tiny(
        "gemma4-unified",
        "Gemma4Unified",
        shape(40, 2, 1, 56)
        | layer_types("SF")
        | {"head_dim": 48, "global_head_dim": 160, "sliding_window": 18, "attention_bias": True},
        model_type="gemma4_unified_text",
        wrapper=multimodal("Gemma4Unified", "gemma4_unified", None),
    ),
    Tiny(
        "gemma3",
        "Gemma3",
        shape(64, 2, 1, 72)
        | {
            "num_hidden_layers": 3,
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "sliding_window": 23,
            "sliding_window_pattern": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        model_type="gemma3_text",
        wrapper=multimodal("Gemma3", "gemma3", TOWER | {"image_size": 4, "patch_size": 2}) | {"mm_tokens_per_image": 4},
    ),
    Tiny("phi3", "Phi3", shape(56, 2, 1, 72) | {"head_dim": 96, "sliding_window": 22, "pad_token_id": 0}),
    Tiny(
        "phi4-mini",
        "Phi3",
        shape(128, 2, 1, 32)
        | {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 256,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1 + pair / 64 for pair in range(24)],
                "long_factor": [1 + pair * pair / 32 for pair in range(24)],
            },
            "sliding_window": 262144,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
        },
    ),
    Tiny("ministral", "Ministral", shape(48, 2, 1, 64) | layer_types("FS") | {"head_dim": 32, "sliding_window": 20}),
    Tiny(
        "mistral3",
        "Ministral3",
        shape(48, 2, 1, 64)
        | {
            "head_dim": 32,
            "max_position_embeddings": 2048,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 16.0,
                "original_max_position_embeddings": 128,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.2,
            },
        },
        wrapper=multimodal("Mistral3", "mistral3", TOWER | {"head_dim": 8, "image_size": 4, "patch_size": 2})
        | {"tie_word_embeddings": False},
    ),
    Tiny(
        "olmo3",
        "Olmo3",
        shape(64, 4, 2, 64)
        | layer_types("SF")
        | {
            "head_dim": 32,
            "sliding_window": 25,
            "rope_theta": 500000,
            "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
        },
    ),
    Tiny(
        "smollm3",
        "SmolLM3",
        shape(64, 2, 1, 56)
        | {
            "num_hidden_layers": 3,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 26,
            "pad_token_id": 0,
        },
    ),
    # As `transformers` saves it, with the experts in bf16.
    Tiny(
        "gpt-oss",
        "GptOss",
        shape(64, 4, 2, 40) | {"head_dim": 32, "sliding_window": 19, "num_local_experts": 5, "num_experts_per_tok": 2},
        model_type="gpt_oss",
        resaved=True,
    ),
    # As OpenAI publishes it, with the experts in MXFP4.
    Tiny(
        "gpt-oss-mxfp4",
        "GptOss",
        shape(96, 8, 1, 64)
        | layer_types("SF")
        | {
            "sliding_window": 28,
            "num_local_experts": 8,
            "swiglu_limit": 7.0,
            "max_position_embeddings": 4096,
            "rope_theta": 150000,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 16.0,
                "original_max_position_embeddings": 256,
                "truncate": False,
            },
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
            },
        },
        model_type="gpt_oss",
    ),
    Tiny(
        "qwen3.5",
        "Qwen3_5",
        shape(64, 2, 1, 48)
        | QWEN3_5
        | delta_net(2, 32, 4, 32)
        | {"num_hidden_layers": 3, "full_attention_interval": 3},
        model_type="qwen3_5_text",
        wrapper=qwen3_5_wrapper("Qwen3_5", "qwen3_5", 64),
    ),
    Tiny(
        "qwen3.5-moe",
        "Qwen3_5Moe",
        shape(64, 4, 2, 48)
        | QWEN3_5
        | delta_net(1, 32, 3, 32)
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "shared_expert_intermediate_size": 24,
        },
        model_type="qwen3_5_moe_text",
        wrapper=qwen3_5_wrapper("Qwen3_5Moe", "qwen3_5_moe", 64),
    ),
    Tiny(
        "qwen3-next",
        "Qwen3Next",
        shape(56, 2, 1, 48)
        | delta_net(2, 64, 4, 32)
        | {
            "num_hidden_layers": 3,
            "full_attention_interval": 2,
            "head_dim": 64,
            "max_position_embeddings": 4096,
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 40,
            "mlp_only_layers": [1],
        },
        model_type="qwen3_next",
        resaved=True,
    ),
    Tiny(
        "nemotron-h",
        "NemotronH",
        shape(64, 2, 1, 56)
        | {
            "num_hidden_layers": 5,
            "hybrid_override_pattern": "ME*-M",
            "head_dim": 32,
            "mamba_num_heads": 4,
            "mamba_head_dim": 32,
            "n_groups": 2,
            "ssm_state_size": 64,
            # High enough that clamping at it would show.
            "time_step_min": 0.1,
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "moe_shared_expert_intermediate_size": 48,
            "routed_scaling_factor": 2.5,
        },
        model_type="nemotron_h",
    ),
    Tiny(
        "deepseek-v3",
        "DeepseekV3",
        latent(32, 16, 16) | routed(12, 3, 32) | DEEPSEEK_YARN | {"n_group": 4, "topk_group": 2},
        model_type="deepseek_v3",
    ),
    Tiny(
        "deepseek-v32",
        "DeepseekV32",
        latent(32, 16, 16) | routed(6, 2, 16) | DEEPSEEK_YARN | INDEXER | {"n_group": 1, "topk_group": 1},
        model_type="deepseek_v32",
    ),
    Tiny(
        "glm-4-moe",
        "Glm4Moe",
        shape(64, 4, 2, 64) | routed(6, 2, 16) | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
        model_type="glm4_moe",
    ),
    # It has the options of latent attention that the large models do not.
    Tiny(
        "glm-4-moe-lite",
        "Glm4MoeLite",
        latent(None, 16, 16)
        | routed(6, 2, 16)
        | {"rope_interleave": False, "attention_bias": True, "n_shared_experts": 2},
        model_type="glm4_moe_lite",
    ),
    Tiny(
        "glm-5",
        "GlmMoeDsa",
        latent(32, 16, 32)
        | routed(6, 2, 16)
        | INDEXER
        | {"num_hidden_layers": 3, "first_k_dense_replace": 2, "indexer_types": ["full", "shared", "full"]},
        model_type="glm_moe_dsa",
    ),
    Tiny(
        "minimax-m2",
        "MiniMaxM2",
        shape(64, 4, 2, 16)
        | {
            "head_dim": 32,
            "rotary_dim": 16,
            "partial_rotary_factor": 0.5,
            "rope_theta": 10000,
            "max_position_embeddings": 4096,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
        },
        model_type="minimax_m2",
    ),
    # Deep enough for the default taps of an EAGLE-3 head. It becomes a MiMo model once its reference is recorded.
    Tiny(
        "mimo",
        "Qwen2",
        shape(64, 2, 1, 48) | {"num_hidden_layers": 7, "max_position_embeddings": 4096, "rope_theta": 640000},
    ),
    # For the CPU alone: no size is a multiple of a vector, and one product mixes stored types.
    Tiny(
        "ragged",
        "Llama",
        shape(50, 5, 1, 77) | {"head_dim": 38, "mlp_bias": True, "vocab_size": VOCAB_SIZE + 3},
        wide="k_proj",
    ),
]
