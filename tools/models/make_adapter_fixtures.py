#!/usr/bin/env python3
"""Makes the LoRA adapters in tests/fixtures/adapters with PEFT, and records what PEFT computes with them.

    make_adapter_fixtures.py [NAME ...]

Needs peft, and what make_fixtures.py and make_packed_fixtures.py need.
"""

import json
import re
import shutil
import sys
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import make_packed_fixtures
import torch
from make_fixtures import FIXTURES, REFERENCES, load, random_prompt, record
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_folders import Weights, write_json, write_tiny
from tiny_models import TINY_MODELS, VOCAB_SIZE, Json

PROMPT_LENGTHS = (1, 40)
TEXT_LAYER = re.compile(r"(model\.)?(language_model\.|backbone\.)?layers\.\d+\.")
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@dataclass
class Case:
    name: str
    base: str
    # Without `target_modules`, every linear layer of the text model is a target, and every stack of experts.
    config: Json = field(default_factory=dict)
    # Whether each expert has modules of its own, as before `transformers` 5.
    by_expert: bool = False


PATTERNS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "down_proj"],
    "use_rslora": True,
    # A pattern is a regular expression for whole parts at a name's end, so "proj" matches nothing.
    "rank_pattern": {"layers.0.self_attn.v_proj": 256, "proj": 7, r"1\.self_attn\.[qk]_proj": 3},
    "alpha_pattern": {"^model.layers.1.mlp.down_proj": 1.5, "k_proj": 9},
}
ROUTER_AND_DOWN = {
    "target_modules": [],
    "target_parameters": ["mlp.gate.weight", "1.mlp.experts.down_proj"],
    "rank_pattern": {"down_proj": 3},
    "alpha_pattern": {"gate.weight": 1},
}
# Their layers are laid out as another family's are.
LEFT_OUT = {"llama", "llama3", "llama-linear", "llama-yarn", "mistral", "ministral", "smollm3", "qwen3", "mimo"}
PACKED = ["awq", "gptq-moe", "compressed-mixed", "compressed-nvfp4", "compressed-channel-moe"]
CASES = [
    Case("llama", "llama", {"target_modules": "all-linear"}),
    Case("llama-attention", "llama", {"target_modules": ["q_proj", "v_proj"], "r": 8}),
    Case("llama-patterns", "llama", PATTERNS),
    Case("qwen3-moe-all-linear", "qwen3-moe", {"target_modules": "all-linear"}),
    Case("qwen3-moe-router", "qwen3-moe", ROUTER_AND_DOWN),
    Case("qwen3-moe-by-expert", "qwen3-moe", by_expert=True),
    *(Case(name, name) for name in [*(x.name for x in TINY_MODELS if x.name not in LEFT_OUT), *PACKED]),
]


def targets(model: Any) -> Json:
    def suffixes(names: list[str]) -> list[str]:
        return sorted({name[found.end() :] for name in names if (found := TEXT_LAYER.match(name))})

    modules = suffixes([name for name, module in model.named_modules() if type(module) is torch.nn.Linear])
    stacks = suffixes([name for name, x in model.named_parameters() if x.ndim == 3 and "experts." in name])
    if model.config.model_type == "nemotron_h":
        modules.remove("mixer.out_proj")  # PEFT refuses it, since Mamba's kernel would pass it by.
    return {"target_modules": TEXT_LAYER.pattern + f"({'|'.join(modules)})", "target_parameters": stacks or None}


def random_factor(name: str, size: torch.Size, rng: torch.Generator) -> torch.Tensor:
    """Large enough that leaving out any one module shows."""
    deviation = size[1] ** -0.5 if "lora_A" in name else 0.1
    return (deviation * torch.randn(size, generator=rng)).bfloat16()


def split_by_expert(folder: Path, model: Any, rng: torch.Generator) -> None:
    """Replaces the adapter by one of the experts alone, as PEFT saved it under `transformers` 4."""
    config, weights = json.loads((folder / CONFIG).read_text()), {}
    hidden, inner, rank = model.config.hidden_size, model.config.moe_intermediate_size, config["r"]
    shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    for layer, block in enumerate(model.model.layers):
        for expert in range(model.config.num_experts if hasattr(block.mlp, "experts") else 0):
            for projection, (outputs, inputs) in shapes.items():
                module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{projection}"
                for factor, size in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
                    weights[f"{module}.{factor}.weight"] = random_factor(factor, torch.Size(size), rng)
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
    changes: Json = {"target_modules": list(shapes), "target_parameters": None, "rank_pattern": {}, "alpha_pattern": {}}
    write_json(folder / CONFIG, config | changes | {"peft_version": "0.18.0"})


def dequantize(name: str, folder: Path) -> None:
    """Makes the packed fixture again in `folder`, and leaves only the weights that its numbers stand for."""
    tiny, recipe = next(x for x in make_packed_fixtures.MODELS if x[0].name == name)
    write_tiny(folder, tiny, torch.Generator().manual_seed(zlib.crc32(name.encode())))
    config = (folder / "config.json").read_text()
    exact, _ = recipe.apply(folder)
    made, kept = (load_file(x / "model.safetensors") for x in (folder, FIXTURES / name))
    assert all(made[key].float().equal(x.float()) for key, x in kept.items()), f"{name} came out otherwise"
    (folder / "config.json").write_text(config)
    save_file(exact, folder / "model.safetensors", metadata={"format": "pt"})


def make(case: Case, scratch: Path) -> None:
    folder, rng = FIXTURES / "adapters" / case.name, torch.Generator().manual_seed(zlib.crc32(case.name.encode()))
    base = FIXTURES / case.base
    if case.base in PACKED:
        dequantize(case.base, base := scratch / "base")
    model = load(base, torch.float32, "cpu")
    config = {"r": 2, "lora_alpha": 3, "task_type": "CAUSAL_LM"} | case.config
    config |= {} if "target_modules" in config else targets(model)
    get_peft_model(model, LoraConfig(**config)).save_pretrained(scratch, save_embedding_layers=False)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    saved: Weights = load_file(scratch / WEIGHTS)
    weights = {name: random_factor(name, x.shape, rng) for name, x in sorted(saved.items())}
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
    saved_config = json.loads((scratch / CONFIG).read_text())
    # They come from sets, in any order.
    lists = {key: sorted(value) for key, value in saved_config.items() if isinstance(value, list)}
    write_json(folder / CONFIG, saved_config | lists | {"base_model_name_or_path": case.base})
    if case.by_expert:
        split_by_expert(folder, model, rng)

    prompts = [random_prompt(length, VOCAB_SIZE, rng) for length in PROMPT_LENGTHS]
    out = REFERENCES / "adapters" / f"{case.name}.json"
    record(base, prompts, out, adapt=lambda model: PeftModel.from_pretrained(model, folder))


def main() -> None:
    cases = {case.name: case for case in CASES}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            make(cases[name], Path(scratch))


if __name__ == "__main__":
    main()
