#!/usr/bin/env python3
"""Writes a Hugging Face model folder with a real model's shape and seeded random weights.

    make_shape_model.py llama-8b /tmp/llama-8b [--layers N] [--no-weights] [--word-pieces]

Speed depends on shape alone, so two servers can be timed on the same folder with no download, and
transformers can load it to give reference logits. The tokenizer spells token N as the word "tN";
with --word-pieces its tokens are varied text instead, as structured output needs.
Needs torch, transformers, tokenizers and safetensors; uses the GPU if there is one.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM
from word_pieces import word_piece_tokenizer

SHARD_BYTES = 4 << 30
LLAMA3 = dict(
    model_type="llama",
    architectures=["LlamaForCausalLM"],
    vocab_size=128256,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_theta=500000.0,
    rope_scaling=dict(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
    ),
)
QWEN3 = dict(vocab_size=151936, head_dim=128, max_position_embeddings=40960, rms_norm_eps=1e-6, rope_theta=1e6)
SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": LLAMA3
    | dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, head_dim=128, tie_word_embeddings=False),
    "llama-1b": LLAMA3
    | dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, head_dim=64, tie_word_embeddings=True),
    "qwen3-0.6b": QWEN3
    | dict(
        model_type="qwen3",
        architectures=["Qwen3ForCausalLM"],
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "qwen3-30b-a3b": QWEN3
    | dict(
        model_type="qwen3_moe",
        architectures=["Qwen3MoeForCausalLM"],
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        tie_word_embeddings=False,
    ),
}


def tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Checkpoint names and shapes; experts are stored one tensor each, as published checkpoints have them."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, weight in model.named_parameters():
        stem, _, leaf = name.rpartition(".")
        if leaf == "gate_up_proj":
            for expert in range(weight.shape[0]):
                for part in ("gate_proj", "up_proj"):
                    shapes[f"{stem}.{expert}.{part}.weight"] = (weight.shape[1] // 2, weight.shape[2])
        elif leaf == "down_proj":
            for expert in range(weight.shape[0]):
                shapes[f"{stem}.{expert}.down_proj.weight"] = tuple(weight.shape[1:])
        else:
            shapes[name] = tuple(weight.shape)
    return shapes


def write_weights(folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    for name, shape in tensor_shapes(folder).items():
        if sum(2 * torch.Size(s).numel() for s in shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    weight_map = {}
    for index, shard in enumerate(shards, 1):
        file = f"model-{index:05}-of-{len(shards):05}.safetensors"
        tensors = {}
        for name, shape in shard.items():
            noise = torch.randn(shape, device=device)
            tensors[name] = (1 + 0.1 * noise if "norm" in name else 0.02 * noise).bfloat16().cpu()
            weight_map[name] = file
        save_file(tensors, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def numbered_tokenizer(size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(size)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--no-weights", action="store_true")
    parser.add_argument("--word-pieces", action="store_true")
    args = parser.parse_args()
    config: dict[str, Any] = SHAPES[args.shape] | dict(
        hidden_act="silu", torch_dtype="bfloat16", bos_token_id=0, eos_token_id=1
    )
    if args.layers:
        config["num_hidden_layers"] = args.layers
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config, indent=2))
    tokenizer = (word_piece_tokenizer if args.word_pieces else numbered_tokenizer)(config["vocab_size"])
    tokenizer.save(str(args.folder / "tokenizer.json"))
    (args.folder / "tokenizer_config.json").write_text(
        json.dumps(
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "chat_template": "{% for message in messages %}{{ message['content'] }} {% endfor %}",
            }
        )
    )
    if not args.no_weights:
        write_weights(args.folder)


if __name__ == "__main__":
    main()
