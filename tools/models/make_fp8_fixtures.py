#!/usr/bin/env python3
"""Makes the tiny FP8 checkpoints in tests/fixtures, one for each published layout.

    make_fp8_fixtures.py [NAME ...]

`compressed-tensors` or `transformers` rounds each model and widens it to bf16 again, and the reference
is what `transformers` computes from those widened weights.
Needs what make_fixtures.py does, and compressed-tensors and accelerate.
"""

import json
import re
import sys
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from make_fixtures import FIXTURES, REFERENCES, load, random_prompt, record
from safetensors.torch import load_file, save_file
from tiny_folders import Weights, write_json, write_tiny
from tiny_models import VOCAB_SIZE, Json, Tiny, delta_net, shape
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

PROMPT_LENGTHS = (1, 17, 70, 300)
TIED: Json = {"tie_word_embeddings": True}
E4M3: Json = {"num_bits": 8, "type": "float", "strategy": "tensor"}
# Any will do: Baton has no use for the scales of activations, keys and values.
ACTIVATION_SCALE = 0.02


def save(folder: Path, weights: Weights) -> None:
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def declare(folder: Path, quantization: Json) -> None:
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": quantization})


def calibrate(module: Any) -> None:
    """Sets the weight's scales from the largest magnitude that each covers."""
    weight, args = module.weight, module.quantization_scheme.weights
    rows, columns = weight.shape
    block = args.block_structure or (1 if args.strategy == "channel" else rows, columns)
    top = torch.nn.functional.max_pool2d(weight.abs()[None], tuple(block), ceil_mode=True)
    top = top.reshape(module.weight_scale.shape)
    module.weight_scale.copy_(calculate_qparams(-top, top, args)[0])


def compress(folder: Path, weights: Json, inputs: Json, ignore: list[str], kv: Json | None = None) -> None:
    model = load(folder, torch.bfloat16, "cpu")
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    scheme = {"config_groups": {"group_0": group}, "ignore": ["lm_head", *ignore], "kv_cache_scheme": kv}
    apply_quantization_config(model, QuantizationConfig.model_validate(scheme))
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.fill_(ACTIVATION_SCALE)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(folder, {name: x.data for name, x in model.named_parameters()})
    compressor.update_config(folder)


def in_blocks(folder: Path, block: tuple[int, int], kept: tuple[str, ...] = ()) -> None:
    """As Qwen3's FP8 checkpoints are, whose blocks are 128 x 128."""
    config = FineGrainedFP8Config(weight_block_size=block)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    weights = load_file(folder / "model.safetensors")
    rounded = {name: x for name, x in weights.items() if re.search(r"_proj(_qkvz)?\.", name)}
    save(folder, weights | quantize.convert(rounded))
    declare(folder, config.to_dict() | {"fmt": "e4m3", "modules_to_not_convert": ["lm_head", *kept]})


def round_latent_projection(folder: Path, widened: bool) -> None:
    """It is published with a last block that is partly empty, which `transformers` can neither write nor read.

    Its scales are powers of two, so rounding the widened weights again changes nothing.
    """
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    name = next(name for name in weights if name.endswith("kv_a_proj_with_mqa.weight"))
    tops = torch.stack([block.abs().max() for block in weights[name].float().split(128)])
    scales = (tops / 448).log2().ceil().exp2()[:, None]
    of_rows = scales.repeat_interleave(128, 0)[: len(weights[name])]
    codes = (weights[name] / of_rows).to(torch.float8_e4m3fn)
    stored = {name: (codes.float() * of_rows).bfloat16()} if widened else {name: codes, f"{name}_scale_inv": scales}
    save(folder, weights | stored)


def respell_as_auto_fp8(folder: Path) -> None:
    """vLLM's first layout, which `transformers` cannot read: each scale is a float32 with no dimensions."""
    weights = load_file(folder / "model.safetensors")
    save(folder, {name: x.float().squeeze() if name.endswith("_scale") else x for name, x in weights.items()})
    declare(folder, {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]})


PER_TOKEN = E4M3 | {"strategy": "token", "dynamic": True}
PER_GROUP = E4M3 | {"strategy": "group", "group_size": 128, "dynamic": True}
EXPERTS: Json = {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WIDE_EXPERTS = EXPERTS | {"head_dim": 64, "moe_intermediate_size": 256, "num_hidden_layers": 1}
HYBRID: Json = {
    "full_attention_interval": 2,
    "head_dim": 128,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "mlp_only_layers": [0],
}
# As in GLM-5, the second head's rows of kv_b_proj start within a block.
LATENT: Json = {
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
}
MODELS: list[tuple[Tiny, Callable[[Path], None]]] = [
    (
        Tiny("fp8-tensor", "Qwen2", shape(64, 2, 1, 96) | TIED),
        partial(compress, weights=E4M3, inputs=E4M3, ignore=[]),
    ),
    (
        Tiny("fp8-block-moe", "Qwen3Moe", shape(64, 2, 1, 64) | EXPERTS | TIED, model_type="qwen3_moe"),
        partial(in_blocks, block=(16, 32)),
    ),
    (
        Tiny("fp8-block-128", "Qwen3", shape(256, 2, 2, 256) | {"head_dim": 64} | TIED),
        partial(in_blocks, block=(128, 128)),
    ),
    (
        Tiny("fp8-block-128-moe", "Qwen3Moe", shape(256, 2, 2, 256) | WIDE_EXPERTS | TIED, model_type="qwen3_moe"),
        partial(in_blocks, block=(128, 128)),
    ),
    (
        Tiny(
            "fp8-block-128-hybrid",
            "Qwen3Next",
            shape(256, 2, 1, 128) | delta_net(2, 128, 2, 128) | HYBRID | TIED,
            model_type="qwen3_next",
        ),
        partial(in_blocks, block=(128, 128), kept=("in_proj_ba", "shared_expert_gate")),
    ),
    (
        Tiny("fp8-block-128-latent", "DeepseekV3", shape(128, 2, 2, 128) | LATENT | TIED, model_type="deepseek_v3"),
        partial(in_blocks, block=(128, 128)),
    ),
    (
        Tiny("compressed-tensor", "Llama", shape(64, 2, 1, 96) | TIED),
        partial(compress, weights=E4M3, inputs=E4M3, ignore=[r"re:.*\.0\..*(k|down)_proj"], kv=E4M3),
    ),
    (
        Tiny("compressed-channel", "Llama", shape(64, 2, 1, 96)),
        partial(compress, weights=E4M3 | {"strategy": "channel"}, inputs=PER_TOKEN, ignore=[]),
    ),
    # Its sizes leave the last blocks partly empty.
    (
        Tiny("compressed-block", "Qwen3", shape(144, 2, 1, 160) | {"head_dim": 32} | TIED),
        partial(
            compress, weights=E4M3 | {"strategy": "block", "block_structure": [128, 128]}, inputs=PER_GROUP, ignore=[]
        ),
    ),
]


def widen(folder: Path, plain: Any, out: Path) -> None:
    """Saves `plain` with the weights that `transformers` gets from the checkpoint in `folder`."""
    with torch.no_grad():
        model = load(folder, torch.bfloat16, "cpu")
        # Without a GPU, the other layout is widened as it loads.
        if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
            compressor.decompress_model(model)
        widened = model.state_dict()
        for name, parameter in plain.named_parameters():
            assert widened[name].dtype == torch.bfloat16, name
            parameter.copy_(widened[name])
    plain.save_pretrained(out)


def main() -> None:
    for tiny, quantize in MODELS:
        if sys.argv[1:] and tiny.name not in sys.argv[1:]:
            continue
        folder, rng = FIXTURES / tiny.name, torch.Generator().manual_seed(zlib.crc32(tiny.name.encode()))
        write_tiny(folder, tiny, rng)
        plain = load(folder, torch.bfloat16, "cpu")
        for parameter in plain.parameters():
            # The file that it maps is about to be replaced.
            parameter.data = parameter.data.clone()
        with torch.no_grad():
            quantize(folder)
        if "kv_lora_rank" in tiny.config:
            round_latent_projection(folder, widened=True)
        with tempfile.TemporaryDirectory() as widened:
            widen(folder, plain, Path(widened))
            prompts = [random_prompt(length, VOCAB_SIZE, rng) for length in PROMPT_LENGTHS]
            record(widened, prompts, REFERENCES / f"{tiny.name}.json")
        if tiny.name == "fp8-tensor":
            respell_as_auto_fp8(folder)
        if "kv_lora_rank" in tiny.config:
            round_latent_projection(folder, widened=False)


if __name__ == "__main__":
    main()
