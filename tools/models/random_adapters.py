#!/usr/bin/env python3
"""Writes LoRA adapters with seeded random weights, as PEFT saves them, for timing a dense model of Llama's layout.

    random_adapters.py MODEL_FOLDER FOLDER [--count 16] [--rank 16]

They are FOLDER/a0, FOLDER/a1 and so on, and change all seven projections of each layer. It prints their
--lora-modules. Needs only numpy and safetensors.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

WIDTH = 0.02


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each projection of a layer."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def write(model: Path, folder: Path, rank: int, seed: int) -> None:
    config, rng = json.loads((model / "config.json").read_text(encoding="utf-8-sig")), np.random.default_rng(seed)
    weights = {}
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs) in shapes(config).items():
            for factor, size in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
                name = f"base_model.model.model.layers.{layer}.{module}.{factor}.weight"
                weights[name] = ((rng.random(size, dtype=np.float32) - 0.5) * WIDTH).astype(np.float16)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(model),
        "r": rank,
        "lora_alpha": 2 * rank,
        "bias": "none",
        "target_modules": [module.split(".")[1] for module in shapes(config)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    folders = [args.folder / f"a{index}" for index in range(args.count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: write(args.model, folders[seed], args.rank, seed), range(args.count)))
    print(*(f"{folder.name}={folder}" for folder in folders))


if __name__ == "__main__":
    main()
