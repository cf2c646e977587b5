#!/usr/bin/env python3
"""Times a hand-off between two workers that share one device, beside a single worker.

    make_shape_model.py llama-8b /tmp/llama-8b
    handoff_bench.py /tmp/llama-8b [--transports grpc,nccl] [--streams 4,8] [--chunks 2M,4M] [--json FILE]

One request at a time asks for two tokens after a random prompt, on loopback. Each figure is the median
of --rounds, after two that are not measured. The workers are started anew for each combination.

    first    ms to the first token, and that as a multiple of the single worker's
    second   ms from the first token to the second, by which every page has landed
    GB       the pages of one prompt
    GB/s     those bytes over the time in which any were on their way, while the prompt is computed
    cached   the same for a prompt that the prefill worker has cached, so that all pages are ready at once

Needs `baton` and `etcd` on PATH, and nothing beyond Python's own library.
"""

import argparse
import itertools
import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

WARM_UP_ROUNDS = 2
PATIENCE_S = 300
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return HTTP.open(f"{self.url}/ready", timeout=5).close()
            except OSError:
                time.sleep(0.1)
        raise RuntimeError(f"{self.process.args!r} did not become ready")

    def metric(self, name: str) -> float:
        with HTTP.open(f"{self.url}/metrics", timeout=PATIENCE_S) as reply:
            return next(float(line.split()[-1]) for line in reply if line.startswith(f"{name} ".encode()))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(command: list[str], log: Path, env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env)
    try:
        yield process
    except Exception:
        print(f"---- {log}", *log.read_text().splitlines()[-15:], sep="\n", file=sys.stderr)
        raise
    finally:
        process.kill()
        process.wait()


def baton(stack: ExitStack, args: argparse.Namespace, name: str, words: list[str]) -> Server:
    port = free_port()
    command = ["baton", *words, "--port", str(port), "--grpc-port", "0"]
    # NCCL refuses two ranks on one card unless it takes them for two hosts.
    env = {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return Server(stack.enter_context(running(command, args.logs / f"{name}.log", env)), f"http://127.0.0.1:{port}")


def etcd(stack: ExitStack, args: argparse.Namespace) -> str:
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    command = ["etcd", "--data-dir", stack.enter_context(tempfile.TemporaryDirectory())]
    command += ["--listen-client-urls", client, "--advertise-client-urls", client, "--listen-peer-urls", peer]
    command += ["--initial-advertise-peer-urls", peer, "--initial-cluster", f"default={peer}"]
    stack.enter_context(running(command, args.logs / "etcd.log", {}))
    return client


def new_prompt(args: argparse.Namespace) -> list[int]:
    vocab_size = json.loads(Path(args.model, "config.json").read_text())["vocab_size"]
    return random.choices(range(10, min(vocab_size, 30000)), k=args.prompt_tokens)


def two_tokens(server: Server, prompt: list[int]) -> dict[str, float]:
    # With log-probabilities, a token that has no text is an event too.
    body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True, "temperature": 0, "stream": True, "logprobs": 0}
    request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode())
    request.add_header("content-type", "application/json")
    times = [time.monotonic()]
    with HTTP.open(request, timeout=PATIENCE_S) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                times += [time.monotonic()] * len(json.loads(line[6:])["choices"][0]["logprobs"]["tokens"])
    sent, first, second = times
    return {"first_ms": 1e3 * (first - sent), "second_ms": 1e3 * (second - first)}


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(one[key] for one in rounds) for key in rounds[0]}


def time_single(args: argparse.Namespace) -> dict[str, float]:
    with ExitStack() as stack:
        server = baton(stack, args, "single", ["serve", args.model, *shlex.split(args.flags)])
        server.wait_until_ready()
        rounds = [two_tokens(server, new_prompt(args)) for _ in range(WARM_UP_ROUNDS + args.rounds)]
        return medians(rounds[WARM_UP_ROUNDS:])


def hand_off(gateway: Server, generation: Server, transport: str, prompt: list[int]) -> dict[str, float]:
    names = ['baton_handoffs_total{outcome="ok"}']
    names += [f'baton_handoff_{what}_total{{transport="{transport}"}}' for what in ("bytes", "transfer_seconds")]
    before = [generation.metric(name) for name in names]
    times = two_tokens(gateway, prompt)
    ok, moved, seconds = (generation.metric(name) - was for name, was in zip(names, before, strict=True))
    if ok != 1:
        raise RuntimeError("the prompt was not handed off")
    return times | {"gb": moved / 1e9, "gb_s": moved / 1e9 / seconds}


def time_pools(args: argparse.Namespace, transport: str, streams: str, chunk: str) -> dict[str, float]:
    with ExitStack() as stack:
        cluster = ["--etcd-endpoints", etcd(stack, args)]
        worker = ["worker", args.model, *cluster, *shlex.split(f"{args.flags} {args.pool_flags}")]
        worker += ["--kv-transport", transport, "--kv-transfer-streams", streams, "--kv-transfer-chunk-size", chunk]
        prefill = baton(stack, args, "prefill", [*worker, "--role", "prefill"])
        # It then lacks every page of a prompt that it has seen before.
        generation = baton(stack, args, "generation", [*worker, "--role", "generation", "--no-enable-prefix-caching"])
        gateway = baton(stack, args, "gateway", ["gateway", *cluster, "--remote-prefill-min-tokens", "1"])
        for server in (prefill, generation, gateway):
            server.wait_until_ready()
        deadline = time.monotonic() + PATIENCE_S
        while gateway.metric('baton_workers{role="prefill"}') == 0 and time.monotonic() < deadline:
            time.sleep(0.1)
        for _ in range(WARM_UP_ROUNDS):
            two_tokens(gateway, new_prompt(args))

        rounds = []
        for _ in range(args.rounds):
            prompt = new_prompt(args)
            cold, cached = (hand_off(gateway, generation, transport, prompt) for _ in range(2))
            rounds.append(cold | {"cached_gb_s": cached["gb_s"]})
        return medians(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--transports", default="grpc,nccl")
    parser.add_argument("--streams", default="8", help="values of --kv-transfer-streams")
    parser.add_argument("--chunks", default="4M", help="values of --kv-transfer-chunk-size")
    parser.add_argument("--prompt-tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--flags", default="--device cuda:0 --kv-cache-tokens 64K", help="for every worker")
    parser.add_argument("--pool-flags", default="", help="for the prefill and generation workers")
    parser.add_argument("--logs", type=Path, help="a folder for the processes' logs")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    args.logs = args.logs or Path(tempfile.mkdtemp(prefix="handoff-bench-"))
    args.logs.mkdir(parents=True, exist_ok=True)

    single = time_single(args)
    results = {"single": single}
    print(f"{'':16}{'first':>8}{'':8}{'second':>8}{'GB':>8}{'GB/s':>8}{'cached':>8}")
    print(f"{'single':16}{single['first_ms']:8.1f}{'':8}{single['second_ms']:8.1f}", flush=True)
    for case in itertools.product(*(values.split(",") for values in (args.transports, args.streams, args.chunks))):
        name, got = " ".join(case), time_pools(args, *case)
        results[name] = got
        times = f"{got['first_ms']:8.1f}{got['first_ms'] / single['first_ms']:7.2f}x{got['second_ms']:8.1f}"
        print(f"{name:16}{times}{got['gb']:8.3f}{got['gb_s']:8.2f}{got['cached_gb_s']:8.2f}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
