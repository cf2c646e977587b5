#!/usr/bin/env python3
"""Measures how many of a drafter's tokens Baton accepts, and vLLM, on the same prompts.

    measure_acceptance.py MODEL_FOLDER DRAFTER_FOLDER [--baton BINARY] [--peer PEER_FOLDER] [--out FOLDER]

Each server that is named is started in turn, answers the prompts greedily with drafts of a fixed length, and is asked
for its own counts. PEER_FOLDER is the unpacked archive of pack_vllm.py. Logs and acceptance.json go to --out.
By default the drafter is a head from train_eagle3.py, and the prompts are those that it held out. Needs aiohttp.
"""

import argparse
import json
import os
import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serve_bench import await_model

CLIENTS = 256
PATIENCE_S = 300
# Verified rows, their drafts, and the drafts that were accepted.
COUNTERS = {
    "baton": [f"baton_speculative_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")],
    "vllm": [f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")],
}


def counts(url: str, names: list[str]) -> list[float]:
    with urllib.request.urlopen(f"{url}/metrics", timeout=PATIENCE_S) as reply:
        samples = [line.split() for line in reply.read().decode().splitlines() if line]
    return [sum(float(words[-1]) for words in samples if words[0].partition("{")[0] == name) for name in names]


def answer(url: str, model: str, prompt: str | list[int], max_tokens: int) -> int:
    """Returns the number of tokens in the answer."""
    body: dict[str, object] = {"model": model, "max_tokens": max_tokens, "temperature": 0}
    if isinstance(prompt, str):
        path, body["messages"] = "chat/completions", [{"role": "user", "content": prompt}]
    else:
        path, body["prompt"] = "completions", prompt
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/{path}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
        return json.load(reply)["usage"]["completion_tokens"]


def measure(name: str, command: list[str], args: argparse.Namespace) -> dict[str, float]:
    prompts = json.loads((args.prompts or args.drafter / "held_out.json").read_text())
    url, began = f"http://127.0.0.1:{args.port}", time.monotonic()
    with open(args.out / f"acceptance-{name}.log", "w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        model = await_model(url, server, PATIENCE_S)
        with ThreadPoolExecutor(CLIENTS) as pool:
            tokens = sum(pool.map(lambda prompt: answer(url, model, prompt, args.max_tokens), prompts))
        rows, drafted, accepted = counts(url, COUNTERS[name])
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
    return {
        "prompts": len(prompts),
        "tokens": tokens,
        "drafted": drafted,
        "accepted": accepted,
        "acceptance": accepted / drafted,
        "tokens_per_step": 1 + accepted / rows,
        "seconds": time.monotonic() - began,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("drafter", type=Path)
    parser.add_argument("--method", choices=["eagle3", "draft_model"], default="eagle3")
    parser.add_argument("--prompts", type=Path, help="a JSON list of chat messages or of lists of token ids")
    parser.add_argument("--baton")
    parser.add_argument("--peer")
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    if not (args.baton or args.peer):
        parser.error("name a server with --baton or --peer")
    drafter = {"method": args.method, "model": str(args.drafter.resolve()), "num_speculative_tokens": args.drafts}
    shared = f"--port {args.port} --max-model-len 1024 --max-num-seqs 256 --gpu-memory-utilization 0.3"
    flags = [args.model, *shared.split(), "--no-enable-prefix-caching", "--speculative-config"]
    commands = {}
    if args.baton:
        commands["baton"] = [args.baton, "serve", *flags, json.dumps(drafter | {"adaptive": False}), "--grpc-port", "0"]
    if args.peer:
        launcher = Path(__file__).with_name("serve_vllm.sh")
        # Compiling and capturing would take it longer than the measurement.
        commands["vllm"] = ["bash", str(launcher), args.peer, *flags, json.dumps(drafter), "--enforce-eager"]
    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, command in commands.items():
        results[name] = measure(name, command, args)
        print(f"{name:6}", "  ".join(f"{key} {value:.6g}" for key, value in results[name].items()), flush=True)
        (args.out / "acceptance.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
