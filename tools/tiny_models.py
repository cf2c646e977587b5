"""The tiny seeded models in tests/fixtures, and how their folders are written."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = "the and of to in is that it for with as was on you this be are not have what"
VOCAB_SIZE = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Router logits step by this much from one expert to the next, over the root mean square of the residual.
ROUTER_STEP = 0.5
# What is left of a router's random weights: little enough never to undo a step.
ROUTER_NOISE = 0.02

Json = dict[str, Any]
Weights = dict[str, torch.Tensor]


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


def shape(hidden: int, heads: int, kv_heads: int, inner: int) -> Json:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
    }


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


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tokenizer(folder: Path) -> None:
    """Byte-level BPE whose merges spell common words after a space."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges: list[tuple[str, str]] = []
    prefixes = [f"Ġ{word}"[:n] for word in WORDS.split() for n in range(2, len(word) + 2)]
    digits = [f"Ġ{digit}" for digit in range(10)] + [f"Ġ{c}" for c in "cdeglmprs"]
    for token in prefixes + digits:
        if token not in tokens and len(tokens) < VOCAB_SIZE:
            tokens.append(token)
            merges.append((token[:-1], token[-1]))
    assert len(tokens) == VOCAB_SIZE, len(tokens)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )


def random_weight(name: str, size: torch.Size, rng: torch.Generator) -> torch.Tensor:
    """Large enough that attention is peaked and every tensor moves the logits."""
    noise = torch.randn(size, generator=rng)
    if name.endswith("norm.weight"):
        weight = 1 + 0.25 * noise
    elif name.endswith(".bias"):
        weight = 0.3 * noise
    elif "embed_tokens" in name or "lm_head" in name:
        weight = 2 * noise / size[1] ** 0.5
    else:
        weight = 1.25 * noise / size[-1] ** 0.5
    return weight


def separate_routing(weights: Weights, config: Any, rng: torch.Generator) -> None:
    """Keeps every routing choice far from a tie.

    Under a random router, rounding to bf16 sends a few tokens to other experts, and whichever those
    happen to be decide the largest error. So each expert gets a lane of the residual stream that no
    layer writes. A token's embedding puts evenly spaced levels in the lanes, in an order of its own,
    and each router reads the lanes in another. The experts' weights still vary with the context.
    """
    routers = [name for name in weights if name.endswith((".gate.weight", ".router.weight"))]
    if not routers:
        return
    count = config.num_local_experts
    lanes = torch.randperm(config.hidden_size, generator=rng)[:count]
    levels = torch.linspace(-1, 1, count)
    orders = torch.rand(config.vocab_size, count, generator=rng).argsort()
    weights["model.embed_tokens.weight"][:, lanes] = levels[orders] / getattr(config, "embedding_multiplier", 1)
    for name, weight in weights.items():
        if "o_proj" in name or "down_proj" in name:
            weight[..., lanes, :] = 0
    for name in routers:
        norm = weights[name.rsplit(".", 3)[0] + ".post_attention_layernorm.weight"]
        read = lanes[torch.randperm(count, generator=rng)]
        weights[name] *= ROUTER_NOISE
        weights[name][range(count), read] = ROUTER_STEP / (levels[1] - levels[0]) / norm[read]


def write_weights(folder: Path, tiny: Tiny, rng: torch.Generator) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    weights = {name: random_weight(name, x.shape, rng) for name, x in sorted(model.named_parameters())}
    separate_routing(weights, model.config, rng)
    # Named and split as in published checkpoints.
    weights = revert_weight_conversion(model, weights)
    # Exact in both 16-bit types, so that an executor loses nothing by converting.
    weights = {name: x.bfloat16().half().bfloat16().to(tiny.dtype) for name, x in sorted(weights.items())}
    if tiny.wide is not None:
        weights |= {name: weight.float() for name, weight in weights.items() if tiny.wide in name}
    files = [f"model-{i + 1:05}-of-{tiny.shards:05}.safetensors" for i in range(tiny.shards)]
    if tiny.shards == 1:
        files = ["model.safetensors"]
    weight_map = {name: files[i % tiny.shards] for i, name in enumerate(weights)}
    for file in files:
        shard = {name: weight for name, weight in weights.items() if weight_map[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    if tiny.shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def write_tiny(folder: Path, tiny: Tiny, rng: torch.Generator) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    config = {
        "architectures": [f"{tiny.family}ForCausalLM"],
        "model_type": tiny.model_type or tiny.family.lower(),
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    write_json(folder / "config.json", config | tiny.config)
    write_tokenizer(folder)
    write_weights(folder, tiny, rng)
