#!/usr/bin/env python3
"""Measures what a step with drafts costs and what it yields, with one client.

    speculation_bench.py --baton ./baton MODEL CONFIG... [--flags='--max-model-len 4096']

Serves MODEL on loopback, plainly and then with each CONFIG (a --speculative-config), and prints the
time of a step, its ratio to the plain one, tokens a step, and the share of drafts accepted. Steps and
drafts come from the server's metrics. The prefix cache is off, and the time and steps of the same
requests cut to one token are subtracted, which leaves decoding.

Prompts are random token ids unless --prompts names a JSON list of texts, each of which is sent as one
chat turn. Only real texts say anything of acceptance. To measure the cost of verifying, set
"adaptive": false and see that DRAFTED, the share of steps with drafts, is near 100%. --repeat makes the
answer one token over and over, so that even `ngram` drafts for a model with random weights.
"""

import argparse
import json
import random
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE_S = 300
REPEATED_TOKEN = 100
WARM_UP_TOKENS = 8

Request = tuple[str, dict[str, Any]]


@contextmanager
def serve(command: list[str]) -> Iterator[str]:
    """Yields the server's address once it is ready."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + PATIENCE_S
    server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port), "--grpc-port", "0"])
    try:
        while not is_ready(url):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the server did not come up: {shlex.join(command)}")
            time.sleep(0.05)
        yield url
    finally:
        server.kill()
        server.wait()


def is_ready(url: str) -> bool:
    try:
        HTTP.open(f"{url}/ready", timeout=5).close()
    except OSError:
        return False
    return True


def metrics(url: str) -> Counter[str]:
    """Each of the worker's counts, summed over its labels, once the last request has left it."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        totals: Counter[str] = Counter()
        with HTTP.open(f"{url}/metrics", timeout=5) as reply:
            for line in reply.read().decode().splitlines():
                name, _, value = line.rpartition(" ")
                if name.startswith(("baton_steps_total", "baton_speculative_", "baton_requests_running")):
                    totals[name.split("{")[0]] += int(value)
        if totals["baton_requests_running"] == 0:
            return totals
        time.sleep(0.01)
    sys.exit("the server never became idle")


def run(url: str, requests: list[Request]) -> tuple[float, Counter[str]]:
    """Returns the seconds that the requests take one after another, and what they add to the counts."""
    before, tokens, began = metrics(url), 0, time.monotonic()
    for path, body in requests:
        request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with HTTP.open(request, timeout=PATIENCE_S) as reply:
            tokens += json.load(reply)["usage"]["completion_tokens"]
    seconds = time.monotonic() - began
    return seconds, metrics(url) - before + Counter(tokens=tokens)


def measure(url: str, requests: list[Request]) -> dict[str, float]:
    def cut_to(tokens: int) -> list[Request]:
        return [(path, body | {"max_tokens": tokens}) for path, body in requests]

    run(url, cut_to(WARM_UP_TOKENS))
    (prompt_seconds, prompt_counts), (all_seconds, all_counts) = run(url, cut_to(1)), run(url, requests)
    seconds, counts = all_seconds - prompt_seconds, all_counts - prompt_counts
    steps, tokens = counts["baton_steps_total"], counts["tokens"]
    drafted = counts["baton_speculative_draft_tokens_total"]
    return {
        "step_ms": 1e3 * seconds / steps,
        "drafted": counts["baton_speculative_drafts_total"] / steps,
        "tokens_a_step": tokens / steps,
        "acceptance": counts["baton_speculative_accepted_tokens_total"] / max(drafted, 1),
        "tok_s": tokens / seconds,
    }


def make_requests(args: argparse.Namespace) -> list[Request]:
    common = {"max_tokens": args.output_tokens, "temperature": args.temperature, "seed": 1}
    if args.repeat:
        common["logit_bias"] = {str(REPEATED_TOKEN): 100}
    if args.prompts:
        chats = [[{"role": "user", "content": text}] for text in json.loads(args.prompts.read_text())]
        return [("/v1/chat/completions", common | {"messages": chat}) for chat in chats]
    ids = random.Random(1)
    prompts = [[ids.randrange(10, 300) for _ in range(args.prompt_tokens)] for _ in range(args.requests)]
    return [("/v1/completions", common | {"prompt": prompt, "ignore_eos": True}) for prompt in prompts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("configs", nargs="+", metavar="config")
    parser.add_argument("--baton", default="baton", help="the binary")
    parser.add_argument("--flags", default="", help="more flags for every server")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--repeat", action="store_true")
    parser.add_argument("--requests", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    requests, results = make_requests(args), {}
    command = [args.baton, "serve", args.model, "--no-enable-prefix-caching", *shlex.split(args.flags)]
    print(" STEP_MS  COST  DRAFTED  TOKENS/STEP  ACCEPTED    TOK/S  CONFIG", flush=True)
    for config in ["plain", *args.configs]:
        speculation = [] if config == "plain" else ["--speculative-config", config]
        with serve(command + speculation) as url:
            got = results[config] = measure(url, requests)
        got["cost"] = got["step_ms"] / results["plain"]["step_ms"]
        row = "{step_ms:8.3f} {cost:5.3f} {drafted:8.0%} {tokens_a_step:12.2f} {acceptance:9.1%} {tok_s:8.1f}"
        print(row.format(**got), config, sep="  ", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
