#!/usr/bin/env python3
"""Quantizes a model to each 4-bit format, and measures its perplexity in Baton beside that of its dequantized copy.

    quantized_perplexity.py TEXT [--baton target/release/baton] [--formats awq gptq] [-- FLAGS OF BATON SERVE]

The copy holds in bf16 what the publisher's own code unpacks. The script fails if the two are more than 0.5% apart.
Needs what quantizers.py does.
"""

import argparse
import json
import math
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from quantizers import MXFP4, NVFP4, Recipe, awq, compressed, gptq, modelopt_nvfp4, packed_ints
from safetensors.torch import save_file
from tokenizers import Tokenizer

DIFFERENCE_MAX = 0.005
WINDOW_TOKENS = 1024
# The largest usual size that divides SmolLM2's 576 inputs.
GROUP = 64
PROJECTIONS = "_proj$"
RECIPES = {
    "awq": Recipe({"quant_method": "awq", "bits": 4, "group_size": GROUP}, {PROJECTIONS: awq(GROUP)}),
    "gptq": Recipe(
        {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": True},
        {PROJECTIONS: gptq(4, GROUP, symmetric=True, desc_act=True)},
    ),
    "compressed-int4": compressed({PROJECTIONS: packed_ints(4, GROUP, symmetric=True)}),
    "compressed-int4-asymmetric": compressed({PROJECTIONS: packed_ints(4, GROUP, symmetric=False)}),
    "compressed-mxfp4": compressed({PROJECTIONS: MXFP4}),
    "compressed-nvfp4": compressed({PROJECTIONS: NVFP4}),
    "modelopt-nvfp4": Recipe({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {PROJECTIONS: modelopt_nvfp4}),
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(command: list[str], folder: Path) -> Iterator[str]:
    """Yields the server's address once it is ready."""
    port = free_port()
    flags = ["--model", str(folder), "--host", "127.0.0.1", "--port", str(port), "--grpc-port", "0"]
    with subprocess.Popen([*command, *flags, "--log-level", "warn"]) as server:
        try:
            while not is_ready(f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    sys.exit(f"Baton could not serve {folder}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def is_ready(address: str) -> bool:
    try:
        urllib.request.urlopen(f"{address}/ready").close()
    except OSError:
        return False
    return True


def perplexity(command: list[str], folder: Path, tokens: list[int]) -> float:
    """Scores each window of the text on its own."""
    logprobs: list[float] = []
    with serving(command, folder) as address:
        for start in range(0, len(tokens), WINDOW_TOKENS):
            body = {"prompt": tokens[start : start + WINDOW_TOKENS], "max_tokens": 0, "echo": True, "logprobs": 0}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request) as response:
                logprobs += json.load(response)["choices"][0]["logprobs"]["token_logprobs"][1:]
    return math.exp(-sum(logprobs) / len(logprobs))


@torch.no_grad()
def write_pair(source: Path, recipe: Recipe, quantized: Path, dequantized: Path) -> None:
    for folder in (quantized, dequantized):
        shutil.copytree(source, folder)
    exact, _ = recipe.apply(quantized)
    weights = {name: weight.bfloat16() for name, weight in exact.items()}
    save_file(weights, dequantized / "model.safetensors", metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("flags", nargs="*", help="passed on to `baton serve`")
    parser.add_argument("--baton", default="target/release/baton")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--formats", nargs="+", choices=RECIPES, default=list(RECIPES))
    args = parser.parse_intermixed_args()
    source = Path(args.model)
    if not source.is_dir():
        source = Path(snapshot_download(args.model, allow_patterns=["*config.json", "tokenizer.json", "model.*"]))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokens = tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids[: args.tokens]
    command = [args.baton, "serve", *args.flags]

    print(f"{len(tokens)} tokens; unquantized: {perplexity(command, source, tokens):.3f}", flush=True)
    worst = 0.0
    for name in args.formats:
        with tempfile.TemporaryDirectory() as scratch:
            folders = Path(scratch) / "quantized", Path(scratch) / "dequantized"
            write_pair(source, RECIPES[name], *folders)
            quantized, dequantized = (perplexity(command, folder, tokens) for folder in folders)
        difference = quantized / dequantized - 1
        print(f"{name}: {quantized:.3f}; dequantized: {dequantized:.3f} ({difference:+.3%})", flush=True)
        worst = max(worst, abs(difference))
    if worst > DIFFERENCE_MAX:
        sys.exit(f"a format is {worst:.2%} from its dequantized copy")


if __name__ == "__main__":
    main()
