"""Rounds matrices to the nearest in each published format, with the publisher's own packing code.

Needs compressed-tensors, loguru, autoawq, auto-gptq and nvidia-modelopt. Install them with `pip install --no-deps`:
only the modules that pack and unpack are imported, and those need nothing but torch and transformers.
"""

import importlib
import importlib.util
import json
import re
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from tiny_folders import Weights, write_json
from tiny_models import Json

# Any will do: Baton has no use for the scales of activations.
ACTIVATION_SCALE = 0.02


class Quantized(NamedTuple):
    # What replaces a layer's `weight`.
    tensors: Weights
    # The float32 weight that the publisher's code reads from them.
    weight: torch.Tensor
    # The same from scales cast to bf16, if they are stored in f16. vLLM and GPTQModel's Marlin layers cast them so
    # when they run in bf16.
    with_bf16_scales: torch.Tensor | None = None


# Takes a layer's name and its weight in float32.
Quantizer = Callable[[str, torch.Tensor], Quantized]


@dataclass(frozen=True)
class Recipe:
    config: Json
    # A layer gets the quantizer of the first pattern that its name matches. Without one, it stays as it is.
    rules: dict[str, Quantizer]
    # Where the config goes, if not into config.json.
    file: str | None = None

    def apply(self, folder: Path) -> tuple[Weights, Weights]:
        """Quantizes the model in `folder` in place. Returns its dequantized weights: exact, and from bf16 scales."""
        stored, dequantized, rounded = {}, {}, {}
        for name, weight in load_file(folder / "model.safetensors").items():
            layer = name.removesuffix(".weight")
            quantizer = next((x for pattern, x in self.rules.items() if re.search(pattern, layer)), None)
            if quantizer is None or weight.ndim != 2:
                stored[name] = dequantized[name] = weight.clone()
                continue
            tensors, dequantized[name], with_bf16_scales = quantizer(layer, weight.float())
            if with_bf16_scales is not None:
                rounded[name] = with_bf16_scales.contiguous()
            if "weight" in tensors and tensors["weight"].dtype == torch.float8_e4m3fn:
                # Baton widens FP8 to bf16, as `transformers` does.
                dequantized[name] = dequantized[name].bfloat16()
            stored |= {f"{layer}.{key}": tensor.contiguous() for key, tensor in tensors.items()}
        save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
        if self.file is None:
            config = json.loads((folder / "config.json").read_text())
            write_json(folder / "config.json", config | {"quantization_config": self.config})
        else:
            write_json(folder / self.file, self.config)
        exact = {name: weight.contiguous() for name, weight in dequantized.items()}
        return exact, exact | rounded


def import_alone(name: str) -> Any:
    """Imports a module without running its packages' `__init__`, which import whole frameworks."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            assert spec is not None and spec.submodule_search_locations, f"{package} is not installed"
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = list(spec.submodule_search_locations)
    return importlib.import_module(name)


def activation_order(layer: str, inputs: int) -> torch.Tensor:
    """Stands in for the order that calibration finds. Layers that read the same activations get the same."""
    readers = re.sub(r"\.(q|k|v|gate|up)_proj$|\.w[13]$", "", layer)
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(zlib.crc32(readers.encode())))


def round_groups(
    weight: torch.Tensor, bits: int, group: int, symmetric: bool
) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """A layer with the rounded weight, and its scales and zero points as `[outputs, groups]`."""
    module = import_alone("auto_gptq.quantization.quantizer")
    groups, finder = weight.reshape(-1, group), module.Quantizer()
    finder.configure(bits, perchannel=True, sym=symmetric)
    finder.find_params(groups, weight=True)
    # AutoGPTQ cannot pack a zero point of 0.
    scales, zeros = finder.scale.half().float(), finder.zero.clamp(min=1)
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = module.quantize(groups, scales, zeros, finder.maxq).view_as(weight)
    return linear, scales.view(len(weight), -1), zeros.view(len(weight), -1)


def awq(group: int) -> Quantizer:
    def quantize(_: str, weight: torch.Tensor) -> Quantized:
        gemm = import_alone("awq.modules.linear.gemm")
        linear, scales, zeros = round_groups(weight, 4, group, symmetric=False)
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        exact, rounded = (
            gemm.dequantize_gemm(packed.qweight, packed.qzeros, x.float(), 4, group).T
            for x in (packed.scales, packed.scales.bfloat16())
        )
        return Quantized(packed.state_dict(), exact, rounded)

    return quantize


def gptq(
    bits: int, group: int | None, symmetric: bool, desc_act: bool = False, v2: bool = False, zero_bias: bool = False
) -> Quantizer:
    def quantize(layer: str, weight: torch.Tensor) -> Quantized:
        outputs, inputs = weight.shape
        order = activation_order(layer, inputs) if desc_act else torch.arange(inputs)
        linear, scales, zeros = round_groups(weight[:, order], bits, group or inputs, symmetric)
        linear.weight.data = linear.weight.data[:, order.argsort()]
        module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        packed = module.QuantLinear(bits, group or -1, inputs, outputs, bias=zero_bias)
        packed.pack(linear, scales, zeros, (order.argsort() // (group or inputs)).int())
        tensors = packed.state_dict() | {"scales": packed.scales.half()}
        if v2:
            # As GPTQModel converts them: one more in each field.
            tensors["qzeros"] = packed.qzeros + sum(1 << shift for shift in range(0, 32, bits))
        exact = packed(torch.eye(inputs)).T
        packed.scales = packed.scales.bfloat16().float()
        return Quantized(tensors, exact, packed(torch.eye(inputs)).T)

    return quantize


@dataclass(frozen=True)
class Compressed:
    """A config group of `compressed-tensors`, and its quantizer."""

    format: str
    weights: Json
    # The library has stopped writing this `actorder`, so the columns are put back in order here.
    ordered_by_group: bool = False

    def group(self, targets: list[str]) -> Json:
        weights = QuantizationArgs(**self.weights).model_dump(mode="json")
        weights |= {"actorder": "group"} if self.ordered_by_group else {}
        return {"format": self.format, "targets": targets, "weights": weights}

    def __call__(self, layer: str, weight: torch.Tensor) -> Quantized:
        if not self.ordered_by_group:
            return self.compress(weight)
        order, bits = activation_order(layer, weight.shape[1]), self.weights["num_bits"]
        tensors, dequantized, _ = self.compress(weight[:, order])
        codes = unpack_from_int32(tensors["weight_packed"], bits, weight.shape)
        tensors["weight_packed"] = pack_to_int32(codes[:, order.argsort()], bits)
        tensors["weight_g_idx"] = (order.argsort() // self.weights["group_size"]).int()
        return Quantized(tensors, dequantized[:, order.argsort()])

    def compress(self, weight: torch.Tensor) -> Quantized:
        args = QuantizationArgs(**self.weights)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        low, high = (weight.min(), weight.max()) if args.strategy == "tensor" else groups.aminmax(dim=2)
        global_scale = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
        scales, zeros = calculate_qparams(low.bfloat16(), high.bfloat16(), args, global_scale)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        state |= {} if global_scale is None else {"weight_global_scale": global_scale}
        compressor = BaseCompressor.get_value_from_registry(self.format)
        tensors = compressor.compress(state, scheme)
        scales = tensors["weight_scale"]
        if "fp4" not in self.format:
            unpacked = compressor.decompress(tensors | {"weight_scale": scales.float()}, scheme)
            return Quantized(tensors, unpacked["weight"])
        # Its own `decompress` would round FP4 weights to bf16.
        scales = decompress_mx_scale(scales) if global_scale is None else scales
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
        return Quantized(tensors, dequantize(codes, scales.float(), args=args, global_scale=global_scale))


def compressed(groups: dict[str, Compressed]) -> Recipe:
    formats = {group.format for group in groups.values()}
    config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": x.group([f"re:.*{pattern}"]) for i, (pattern, x) in enumerate(groups.items())},
    }
    return Recipe(config, dict(groups))


def packed_ints(bits: int, group: int | None, symmetric: bool, ordered_by_group: bool = False) -> Compressed:
    strategy: Json = {"strategy": "channel"} if group is None else {"strategy": "group", "group_size": group}
    return Compressed("pack-quantized", {"num_bits": bits, "symmetric": symmetric} | strategy, ordered_by_group)


FP4: Json = {"num_bits": 4, "type": "float"}
MXFP4 = Compressed("mxfp4-pack-quantized", FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8})
NVFP4 = Compressed(
    "nvfp4-pack-quantized", FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
)


def modelopt_nvfp4(_: str, weight: torch.Tensor) -> Quantized:
    packed, scales, scale_2 = modelopt_tensors().NVFP4QTensor.quantize(weight.clone(), 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": scale_2}
    dequantized = packed.dequantize(torch.float32, scale=scales, double_scale=scale_2, block_sizes={-1: 16})
    return Quantized(tensors | {"input_scale": torch.tensor(ACTIVATION_SCALE)}, dequantized)


def modelopt_fp8(_: str, weight: torch.Tensor) -> Quantized:
    packed, scale = modelopt_tensors().FP8QTensor.quantize(weight)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "input_scale": torch.tensor(ACTIVATION_SCALE)}
    return Quantized(tensors, packed.dequantize(torch.float32, scale=scale))


def modelopt_tensors() -> Any:
    importlib.import_module("modelopt.torch.utils")
    return import_alone("modelopt.torch.quantization.qtensor")
