#!/usr/bin/env python3
"""Times an update from a folder, and sleep and waking at both levels, and measures the memory that sleep frees.

    export BATON_ADMIN_KEY=$(openssl rand -hex 16)
    baton serve /dev/shm/model &
    time_weights.py /dev/shm/model

The folder must have the served weights, since it fails unless every answer is as it was. Run it on the server's
machine, with nothing else on the GPU: the memory is what `nvidia-smi` shows for all cards.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

# Baton reads a file twice if it was written less than 4 s ago.
RECENT_SECONDS = 4


def used_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    headers = {"authorization": f"Bearer {os.environ['BATON_ADMIN_KEY']}", "content-type": "application/json"}
    figures: dict[str, list[float]] = defaultdict(list)

    def post(path: str, body: Any) -> Any:
        with urlopen(Request(args.url + path, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)

    def answer() -> Any:
        request = {"prompt": list(range(10, 74)), "max_tokens": 4, "ignore_eos": True, "seed": 1, "logprobs": 1}
        return post("/v1/completions", request)["choices"]

    def timed(name: str, path: str, body: Any = None, serves: bool = True) -> None:
        """If the model `serves` afterwards, the time includes its first answer."""
        began = time.perf_counter()
        post(path, body)
        if serves and answer() != want:
            raise SystemExit(f"the answer differs after: {name}")
        figures[f"{name}, s"].append(time.perf_counter() - began)

    want, update = answer(), {"model_path": str(args.folder.resolve())}
    files = list(args.folder.glob("*.safetensors"))
    for _ in range(args.rounds):
        time.sleep(max(0, max(file.stat().st_ctime for file in files) + RECENT_SECONDS - time.time()))
        timed("update", "/update_weights_from_disk", update)
        for file in files:
            file.touch()
        timed("update from files that were just written", "/update_weights_from_disk", update)
        for level in [1, 2]:
            awake = used_mib()
            timed(f"sleep at level {level}", f"/sleep?level={level}", serves=False)
            asleep = used_mib()
            figures[f"held at level {level}, MiB"].append(asleep)
            figures[f"freed at level {level}, %"].append(100 * (1 - asleep / awake))
            timed(f"waking from level {level}", "/wake_up")
    for name, values in figures.items():
        print(f"{name:45} median {statistics.median(values):8.2f} of", *(f"{value:.2f}" for value in values))


if __name__ == "__main__":
    main()
