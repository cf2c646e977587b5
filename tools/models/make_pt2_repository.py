#!/usr/bin/env python3
"""Write the Triton model repositories that the tests serve. Needs torch and a C++ compiler.

    make_pt2_repository.py FOLDER [--device cuda]

FOLDER/models has models that Baton serves, and FOLDER/refused has one that it refuses. The tests import the modules
below, to compare the server with eager PyTorch.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

MAX_BATCH = 8
MAX_LENGTH = 16


class Affine(torch.nn.Module):
    """Has a keyword argument and a dict as its result."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(12.0).reshape(4, 3))

    def forward(self, x: Tensor, *, bias: Tensor) -> dict[str, Tensor]:
        y = x @ self.weight + bias
        return {"y": y, "sums": y.cumsum(1)}


AFFINE = """
input [
  { name: "ARGS[0]" data_type: TYPE_FP32 dims: [ 4 ] },
  { name: "KWARGS[bias]" data_type: TYPE_FP32 dims: [ 3 ] }
]
output [
  { name: "RESULT[y]" data_type: TYPE_FP32 dims: [ 3 ] },
  { name: "RESULT[sums]" data_type: TYPE_FP32 dims: [ 3 ] }
]
dynamic_batching { max_queue_delay_microseconds: 5000 }
"""


class Lookup(torch.nn.Module):
    """Takes rows of any length, and its result is not contiguous. An id of 10 or more makes it fail."""

    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(20.0).reshape(10, 2))

    def forward(self, ids: Tensor, scales: Tensor) -> Tensor:
        return (self.table[ids] * scales.unsqueeze(2)).transpose(1, 2)


LOOKUP = """
input [
  { name: "INPUT__0" data_type: TYPE_INT64 dims: [ -1 ] },
  { name: "INPUT__1" data_type: TYPE_FP32 dims: [ -1 ] }
]
output [ { name: "RESULT" data_type: TYPE_FP32 dims: [ 2, -1 ] } ]
dynamic_batching { preferred_batch_size: [ 4 ] max_queue_delay_microseconds: 5000 }
"""


class Accumulator(torch.nn.Module):
    """Returns the sum of a sequence's inputs so far, the control inputs that it was given, and the sum as its state."""

    def forward(
        self, x: Tensor, state: Tensor, start: Tensor, end: Tensor, ready: Tensor, sequence: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        total = state + x
        return total, torch.cat([control.long() for control in (start, end, ready, sequence)], 1), total.clone()


# The server supplies the state and the controls, so they are not listed under `input`.
ACCUMULATOR = """
input [ { name: "INPUT__0" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [
  { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [ 4 ] },
  { name: "OUTPUT__1" data_type: TYPE_INT64 dims: [ 4 ] }
]
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  STRATEGY
  control_input [
    { name: "start__2" control [ { kind: CONTROL_SEQUENCE_START fp32_false_true: [ 0, 1 ] } ] },
    { name: "end__3" control [ { kind: CONTROL_SEQUENCE_END int32_false_true: [ 0, 1 ] } ] },
    { name: "ready__4" control [ { kind: CONTROL_SEQUENCE_READY bool_false_true: [ false, true ] } ] },
    { name: "id__5" control [ { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 } ] }
  ]
  state [
    {
      input_name: "sum__1"
      output_name: "sum__2"
      data_type: TYPE_FP32
      dims: [ 4 ]
      initial_state [ { name: "zeros" data_type: TYPE_FP32 dims: [ 4 ] zero_data: true } ]
    }
  ]
}
"""
DIRECT = "direct { max_queue_delay_microseconds: 2000 minimum_slot_utilization: 0.5 }"
OLDEST = "oldest { max_candidate_sequences: 16 max_queue_delay_microseconds: 2000 }"


class Inverse(torch.nn.Module):
    """Uses an operator that has no C interface, so its package needs the proxy executor."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.linalg.inv(x)


INVERSE = """
input [ { name: "INPUT__0" data_type: TYPE_FP32 dims: [ 2, 2 ] } ]
output [ { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [ 2, 2 ] } ]
"""


def export(
    folder: Path, model: torch.nn.Module, args: list[Tensor], kwargs: dict[str, Tensor], dims: dict, **options: Any
) -> None:
    """Compile `model` as version 1. Each input has the variable dimensions `dims`."""
    model = model.to(args[0].device).eval()
    program = torch.export.export(model, tuple(args), kwargs, dynamic_shapes=[dims] * (len(args) + len(kwargs)))
    (folder / "1").mkdir(parents=True)
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(folder / "1/model.pt2"),
        inductor_configs={f"aot_inductor.{name}": value for name, value in options.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the Triton model repositories that the tests serve.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    models, refused = options.folder / "models", options.folder / "refused"

    def sample(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        # Two rows, because a sample of one row would fix the batch size at one.
        return torch.ones(2, *shape, dtype=dtype, device=options.device)

    rows = {0: Dim("batch", min=1, max=MAX_BATCH)}
    export(models / "affine", Affine(), [sample(4)], {"bias": sample(3)}, rows)
    # Its weights are a file of their own in the package.
    apart = {"package_constants_in_so": False, "package_constants_on_disk_format": "binary_blob"}
    ragged = rows | {1: Dim("length", min=1, max=MAX_LENGTH)}
    export(models / "lookup", Lookup(), [sample(3, dtype=torch.int64), sample(3)], {}, ragged, **apart)
    controls = [sample(1, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.bool, torch.int64)]
    export(models / "accumulator", Accumulator(), [sample(4), sample(4), *controls], {}, rows)
    shutil.copytree(models / "accumulator", models / "accumulator_oldest")
    export(refused / "inverse", Inverse(), [sample(2, 2)], {}, rows)

    kind = "KIND_GPU gpus: [ 0 ]" if options.device == "cuda" else "KIND_CPU"
    header = f'platform: "torch_aoti"\nmax_batch_size: {MAX_BATCH}\ninstance_group [ {{ kind: {kind} }} ]'
    for folder, config in [
        (models / "affine", AFFINE),
        (models / "lookup", LOOKUP),
        (models / "accumulator", ACCUMULATOR.replace("STRATEGY", DIRECT)),
        (models / "accumulator_oldest", ACCUMULATOR.replace("STRATEGY", OLDEST)),
        (refused / "inverse", INVERSE),
    ]:
        (folder / "config.pbtxt").write_text(header + config)


if __name__ == "__main__":
    main()
