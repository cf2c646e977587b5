#!/usr/bin/env python3
"""Measures what dynamic batching gains on a GPU, and how close the server comes to the package itself.

    time_batching.py export MODEL FOLDER    # writes a repository: MODEL with dynamic batching, and MODEL-single without
    time_batching.py loop MODEL FOLDER      # calls the package in a loop on full batches
    baton serve --model-repository FOLDER &
    time_batching.py clients MODEL FOLDER   # 64 gRPC clients, each with one request of one row in flight

It needs torch, transformers, timm and tritonclient[grpc]. The weights are random, which does not change the speed.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc.service_pb2 import ModelInferRequest

BATCH = 32
CLIENTS = 64
WARM_UP_SECONDS = 0.75
TOKENS = np.random.default_rng(0).integers(30_000, size=(1, 128))
IMAGE = np.random.default_rng(0).random((1, 3, 224, 224), dtype=np.float32)
# For each model, one row of each input and the width of its output.
MODELS = {
    "minilm": ([TOKENS, np.ones_like(TOKENS)], 384),
    "resnet": ([IMAGE], 1000),
}
DATATYPES = {"int64": "INT64", "float32": "FP32"}


def build(name: str) -> Any:
    """ResNet-18, or an encoder of all-MiniLM-L6-v2's shape that returns the mean of its tokens."""
    import torch

    if name == "resnet":
        import timm

        return timm.create_model("resnet18")

    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
            self.bert = BertModel(config, add_pooling_layer=False)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            states = self.bert(ids, attention_mask=mask).last_hidden_state
            return (states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)

    return Encoder()


def full_batch(name: str, device: str) -> list[Any]:
    import torch

    return [torch.tensor(row.repeat(BATCH, 0), device=device) for row in MODELS[name][0]]


def export(options: argparse.Namespace) -> None:
    import torch

    name, (rows, width) = options.model, MODELS[options.model]
    batched, single = options.folder / name, options.folder / f"{name}-single"
    (batched / "1").mkdir(parents=True)
    single.mkdir()
    (single / "1").symlink_to(f"../{name}/1")
    shapes = [{0: torch.export.Dim("rows", min=1, max=BATCH)}] * len(rows)
    model, sample = build(name).eval().to(options.device), tuple(full_batch(name, options.device))
    program = torch.export.export(model, sample, dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(batched / "1/model.pt2"))

    config = f'platform: "torch_aoti"\nmax_batch_size: {BATCH}\n'
    for index, row in enumerate(rows):
        datatype, dims = DATATYPES[row.dtype.name], list(row.shape[1:])
        config += f'input {{ name: "INPUT__{index}" data_type: TYPE_{datatype} dims: {dims} }}\n'
    config += f'output {{ name: "OUTPUT__0" data_type: TYPE_FP32 dims: {width} }}\n'
    (single / "config.pbtxt").write_text(config)
    (batched / "config.pbtxt").write_text(config + "dynamic_batching { max_queue_delay_microseconds: 5000 }\n")


def loop(options: argparse.Namespace) -> None:
    """The inputs and outputs stay on the device, and only the last call is waited for."""
    import torch

    package = torch._C._aoti.AOTIModelPackageLoader(
        str(options.folder / options.model / "1/model.pt2"), "model", False, 1, -1
    )
    inputs = full_batch(options.model, options.device)

    def rate(seconds: float) -> float:
        began, batches = time.monotonic(), 0
        while time.monotonic() < began + seconds:
            outputs = package.run(inputs)
            batches += 1
        outputs[0].cpu()
        return batches * BATCH / (time.monotonic() - began)

    rate(WARM_UP_SECONDS)
    print(f"{options.model} in a loop: {rate(options.seconds):,.0f} rows a second, in batches of {BATCH}")


def call(options: argparse.Namespace, model: str, start: float) -> int:
    """One client. It counts the answers that it gets in the seconds after `start`."""
    request = ModelInferRequest(model_name=model)
    for index, row in enumerate(MODELS[options.model][0]):
        request.inputs.add(name=f"INPUT__{index}", datatype=DATATYPES[row.dtype.name], shape=row.shape)
        request.raw_input_contents.append(row.tobytes())
    # Encoded once, so that the clients leave the cores to the server.
    encoded, answers = request.SerializeToString(), 0
    with grpc.insecure_channel(options.url) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        while True:
            try:
                infer(encoded)
            except grpc.RpcError as error:
                # The error itself cannot be passed to the parent process.
                raise RuntimeError(str(error)) from None
            now = time.monotonic()
            if now >= start + options.seconds:
                return answers
            answers += now >= start


def clients(options: argparse.Namespace) -> None:
    models, rates = [f"{options.model}-single", options.model], []
    # Each client is a process, forked before this one opens a channel.
    with ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        for model in models:
            start = time.monotonic() + WARM_UP_SECONDS
            counts = [pool.submit(call, options, model, start) for _ in range(CLIENTS)]
            rates.append(sum(count.result() for count in counts) / options.seconds)
    for model, rate in zip(models, rates, strict=True):
        [counts] = triton.InferenceServerClient(options.url).get_inference_statistics(model).model_stats
        size = counts.inference_count / counts.execution_count
        print(f"{model} served: {rate:,.0f} rows a second, in batches of {size:.1f}")


def main() -> None:
    commands = {"export": export, "loop": loop, "clients": clients}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--url", default="127.0.0.1:8001")
    parser.add_argument("--seconds", type=float, default=5, help="for each figure, after a warm-up")
    options = parser.parse_args()
    commands[options.command](options)


if __name__ == "__main__":
    main()
