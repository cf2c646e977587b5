#!/usr/bin/env python3
"""Makes the tiny checkpoints in tests/fixtures whose weights are integers or FP4, and two more in FP8.

    make_packed_fixtures.py [NAME ...]

Each publisher's code packs the weights and unpacks them again, and the reference is what `transformers` computes
from those unpacked weights. For its baseline in bf16 they are unpacked with scales cast to bf16, as GPU kernels do.
Needs what make_fixtures.py and quantizers.py do.
"""

import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import torch
from make_fixtures import FIXTURES, PROMPT_LENGTHS, REFERENCES, random_prompt, record
from quantizers import (
    MXFP4,
    NVFP4,
    Compressed,
    Recipe,
    awq,
    compressed,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
    packed_ints,
)
from safetensors.torch import save_file
from tiny_folders import write_tiny
from tiny_models import VOCAB_SIZE, Json, Tiny, shape

TIED: Json = {"tie_word_embeddings": True}
SMALL = shape(64, 2, 1, 96)
PROJECTIONS = r"_proj$|\.w\d$"
GPTQ: Json = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": True}
MODELOPT: Json = {"producer": {"name": "modelopt"}}


def qwen3_moe(name: str, width: int) -> Tiny:
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width, "norm_topk_prob": True}
    return Tiny(name, "Qwen3Moe", shape(width, 2, 1, width) | experts | TIED | {"head_dim": 64}, model_type="qwen3_moe")


MODELS: list[tuple[Tiny, Recipe]] = [
    (
        Tiny("awq", "Qwen2", shape(128, 2, 1, 192) | TIED, torch.float16),
        Recipe(
            {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
            {PROJECTIONS: awq(64)},
        ),
    ),
    (
        Tiny("gptq", "Llama", SMALL, torch.float16),
        Recipe(
            GPTQ | {"lm_head": True},
            {
                PROJECTIONS: gptq(4, 32, True, desc_act=True, zero_bias=True),
                "lm_head": gptq(4, 32, True, desc_act=True),
            },
        ),
    ),
    # Its projections are fused, and its layers differ.
    (
        Tiny("gptq-dynamic", "Phi3", SMALL | TIED | {"pad_token_id": 0}, torch.float16),
        Recipe(
            GPTQ
            | {"checkpoint_format": "gptq_v2", "sym": False, "desc_act": False}
            | {
                "dynamic": {
                    r"-:.*\.0\..*o_proj": {},
                    r".*\.1\.mlp": {"bits": 8},
                    r".*\.1\.self_attn": {"group_size": -1},
                }
            },
            {
                r"\.1\.mlp": gptq(8, 32, False, v2=True),
                r"\.1\.self_attn": gptq(4, None, False, v2=True),
                r"(qkv|up|down)_proj": gptq(4, 32, False, v2=True),
            },
        ),
    ),
    (
        Tiny("gptq-moe", "Mixtral", SMALL | TIED | {"num_local_experts": 4, "num_experts_per_tok": 2}, torch.float16),
        Recipe(GPTQ | {"sym": False}, {PROJECTIONS: gptq(4, 32, False, desc_act=True)}),
    ),
    (qwen3_moe("compressed-int4-moe", 128), compressed({PROJECTIONS: packed_ints(4, 128, True)})),
    # In the second layer, even the parts that executors join have different formats.
    (
        Tiny("compressed-mixed", "Llama", SMALL),
        compressed(
            {
                r"\.0\..*(q|k|v)_proj": packed_ints(4, 32, False, ordered_by_group=True),
                r"\.0\..*o_proj": packed_ints(8, 16, False),
                r"\.0\.mlp": Compressed("int-quantized", {"num_bits": 8, "strategy": "channel"}),
                r"\.1\..*(q|gate)_proj": packed_ints(4, None, False),
                r"\.1\..*(k|up)_proj": MXFP4,
                r"\.1\..*o_proj": Compressed(
                    "int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}
                ),
                r"\.1\..*down_proj|lm_head": packed_ints(8, None, True),
            }
        ),
    ),
    (Tiny("compressed-mxfp4", "Qwen3", SMALL | TIED | {"head_dim": 32}), compressed({PROJECTIONS: MXFP4})),
    (Tiny("compressed-nvfp4", "Llama", shape(64, 2, 1, 80)), compressed({f"{PROJECTIONS}|lm_head": NVFP4})),
    (
        qwen3_moe("modelopt-nvfp4-moe", 64),
        Recipe(
            MODELOPT | {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*.self_attn*"]}},
            {r"experts\.": modelopt_nvfp4},
            "hf_quant_config.json",
        ),
    ),
    (
        qwen3_moe("compressed-channel-moe", 64),
        compressed(
            {PROJECTIONS: Compressed("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"})}
        ),
    ),
    (
        Tiny("modelopt-mixed", "Llama", SMALL | TIED),
        Recipe(
            MODELOPT
            | {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
            | {
                "quantized_layers": {
                    f"model.layers.{layer}.{module}.{name}_proj": algorithm
                    for layer in range(2)
                    for module, names, algorithm in [
                        ("self_attn", ["q", "k", "v", "o"], {"quant_algo": "FP8"}),
                        ("mlp", ["gate", "up", "down"], {"quant_algo": "W4A16_NVFP4", "group_size": 16}),
                    ]
                    for name in names
                }
            },
            {"self_attn": modelopt_fp8, "mlp": modelopt_nvfp4},
        ),
    ),
]


@torch.no_grad()
def make(tiny: Tiny, recipe: Recipe) -> None:
    folder, rng = FIXTURES / tiny.name, torch.Generator().manual_seed(zlib.crc32(tiny.name.encode()))
    write_tiny(folder, tiny, rng)
    with tempfile.TemporaryDirectory() as exact, tempfile.TemporaryDirectory() as rounded:
        for copy in (exact, rounded):
            shutil.copy(folder / "config.json", copy)
        for copy, weights in zip((exact, rounded), recipe.apply(folder), strict=True):
            save_file(weights, Path(copy) / "model.safetensors", metadata={"format": "pt"})
        prompts = [random_prompt(length, VOCAB_SIZE, rng) for length in PROMPT_LENGTHS]
        record(exact, prompts, REFERENCES / f"{tiny.name}.json", bf16_source=rounded)


def main() -> None:
    models = {tiny.name: (tiny, recipe) for tiny, recipe in MODELS}
    for name in sys.argv[1:] or models:
        make(*models[name])


if __name__ == "__main__":
    main()
