#!/usr/bin/env python3
"""An EAGLE-3 head in PyTorch, with the tensor names of published checkpoints.

    eagle3.py MODEL_FOLDER OUT_FOLDER [--draft-vocab-size 32000]

As a command it writes a head of the published size with seeded random weights. It guesses nothing,
but takes as long to run as a trained one. Needs torch, transformers and safetensors.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import (
    LlamaDecoderLayer,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
    apply_rotary_pos_emb,
)

# A head has the shape of one of its target's layers.
TARGET_KEYS = """vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim
    max_position_embeddings rms_norm_eps rope_theta rope_scaling rope_parameters bos_token_id eos_token_id""".split()


def default_taps(layers: int) -> list[int]:
    """The layers whose inputs a head reads, unless its config names others."""
    return [2, layers // 2, layers - 3]


def head_config(target: Path, draft_vocab_size: int) -> dict[str, Any]:
    config = json.loads((target / "config.json").read_text())
    return {key: config[key] for key in TARGET_KEYS if key in config} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "draft_vocab_size": draft_vocab_size,
    }


def project(attention: Any, x: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [batch, heads, tokens, head_dim], with RoPE applied."""
    q, k, v = (
        linear(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    q, k = apply_rotary_pos_emb(q, k, *angles)
    return q, k, v


class Head(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        llama = LlamaConfig.from_dict(json.loads(json.dumps(config)))
        hidden = llama.hidden_size
        self.norm_before_residual = config.get("norm_before_residual", False)
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = LlamaDecoderLayer(llama, 0)
        self.midlayer.hidden_norm = LlamaRMSNorm(hidden, llama.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=llama.attention_bias))
        self.norm = LlamaRMSNorm(hidden, llama.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, config["draft_vocab_size"], bias=False)
        self.rotary = LlamaRotaryEmbedding(llama)

    def forward(self, states: Tensor, embeddings: Tensor, passes: list[tuple[Tensor, Tensor]]) -> Tensor:
        """One pass from every position at once; returns the states before the final norm.

        `passes` has the keys and values of the passes before, and gains this one's. Row i of pass j is at position
        i + j. It sees the first pass up to row i, and row i of each later one, as it would when drafting from there.
        """
        layer, length = self.midlayer, states.shape[1]
        normed = layer.hidden_norm(states)
        x = torch.cat([layer.input_layernorm(embeddings), normed], -1)
        rows = torch.arange(length, device=x.device)
        q, k, v = project(layer.self_attn, x, self.rotary(x, rows[None] + len(passes)))
        mask = torch.cat([rows[:, None] >= rows] + [rows[:, None] == rows] * len(passes), 1)
        group = q.shape[1] // k.shape[1]
        passes.append((k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)))
        keys, values = (torch.cat(parts, 2) for parts in zip(*passes, strict=True))
        attended = scaled_dot_product_attention(q, keys, values, mask).transpose(1, 2).flatten(2)
        x = (normed if self.norm_before_residual else states) + layer.self_attn.o_proj(attended)
        return x + layer.mlp(layer.post_attention_layernorm(x))


def save(folder: Path, config: dict[str, Any], weights: dict[str, Tensor], token_ids: Tensor) -> None:
    """`token_ids` has the token that each row of the output layer stands for."""
    tensors = {name: weight.detach().bfloat16() for name, weight in weights.items()}
    tensors["d2t"] = token_ids - torch.arange(len(token_ids), device=token_ids.device)
    tensors["t2d"] = token_ids.bincount(minlength=config["vocab_size"]).bool()
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--draft-vocab-size", type=int, default=32000)
    args = parser.parse_args()
    config = head_config(args.model, args.draft_vocab_size)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        head = Head(config)
    token_ids = torch.randperm(config["vocab_size"])[: args.draft_vocab_size].sort().values
    save(args.out, config, head.state_dict(), token_ids)


if __name__ == "__main__":
    main()
