#!/usr/bin/env python3
"""Times an update from a folder, and sleep and waking at both levels, and measures the memory that sleep frees.

    export BATON_ADMIN_KEY=$(openssl rand -hex 16)
    baton serve /dev/shm/model &
    time_weights.py /dev/shm/model

The folder must have the served weights. The script goes back and forth between it and a copy beside it in which one
value differs, and fails unless the folder's weights always give the same answer. Run it on the server's machine, with
nothing else on the GPU: the memory is what `nvidia-smi` shows for all cards.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen


def used_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def copy_with_a_change(folder: Path, to: Path) -> None:
    shutil.copytree(folder, to, dirs_exist_ok=True)
    with open(min(to.glob("*.safetensors")), "r+b") as copy:
        copy.seek(-2, os.SEEK_END)
        low = copy.read(1)[0]
        copy.seek(-2, os.SEEK_END)
        copy.write(bytes([low ^ 1]))


def measure(url: str, folder: Path, other: Path, rounds: int) -> dict[str, list[float]]:
    headers = {"authorization": f"Bearer {os.environ['BATON_ADMIN_KEY']}", "content-type": "application/json"}
    figures: dict[str, list[float]] = defaultdict(list)

    def post(path: str, body: Any = None) -> Any:
        with urlopen(Request(url + path, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)

    def answer() -> Any:
        request = {"prompt": list(range(10, 74)), "max_tokens": 4, "ignore_eos": True, "seed": 1, "logprobs": 1}
        reply = post("/v1/completions", request)
        return reply["choices"], reply["system_fingerprint"]

    def timed(name: str, path: str, body: Any = None, is_served: bool = True) -> None:
        """Up to the end of the first answer, which is that of the served folder if `is_served`."""
        began = time.perf_counter()
        post(path, body)
        if (answer() == want) != is_served:
            raise SystemExit(f"the answer is not the right one after: {name}")
        figures[f"{name}, s"].append(time.perf_counter() - began)

    want, update = answer(), "/update_weights_from_disk"
    for _ in range(rounds):
        # Baton reads a file twice if it was written in the last few seconds.
        for file in other.glob("*.safetensors"):
            file.touch()
        timed("update from files that were just written", update, {"model_path": str(other)}, is_served=False)
        timed("update", update, {"model_path": str(folder)})
        for level in [1, 2]:
            awake, began = used_mib(), time.perf_counter()
            post(f"/sleep?level={level}")
            figures[f"sleep at level {level}, s"].append(time.perf_counter() - began)
            asleep = used_mib()
            figures[f"held at level {level}, MiB"].append(asleep)
            figures[f"freed at level {level}, %"].append(100 * (1 - asleep / awake))
            timed(f"waking from level {level}", "/wake_up")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder.parent) as other:
        copy_with_a_change(args.folder, Path(other))
        figures = measure(args.url, args.folder, Path(other), args.rounds)
    for name, values in figures.items():
        print(f"{name:45} median {statistics.median(values):8.2f} of", *(f"{value:.2f}" for value in values))


if __name__ == "__main__":
    main()
