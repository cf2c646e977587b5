#!/usr/bin/env python3
"""Times the next turn of conversations that have left the KV pool, from a tier and by recomputing.

    baton serve MODEL --max-model-len 32768 --kv-cache-tokens 40K --kv-offloading-size 32 &
    time_offload.py

It starts enough conversations to push the first few out of the pool, and the tier must hold what has left. It fails
unless each of those came whole from the tier, and both answers have the same tokens and log-probabilities.
"""

import argparse
import json
import math
import random
import re
import secrets
import statistics
import sys
import time
from dataclasses import dataclass
from urllib.request import Request, urlopen

TURN_TOKENS = 64
ANSWER_TOKENS = 8
# Ordinary tokens in the smallest vocabulary.
TOKEN_IDS = range(10, 250)


@dataclass
class Answer:
    first_token_s: float
    token_ids: list[int]
    logprobs: list[float]
    cached_tokens: int


def ask(url: str, prompt: list[int], salt: str) -> Answer:
    body = {
        "prompt": prompt,
        "cache_salt": salt,
        "max_tokens": ANSWER_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": 1,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = Request(f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    began = time.perf_counter()
    with urlopen(request) as response:
        lines = [(time.perf_counter() - began, line) for line in response if line.startswith(b"data: {")]
    events = [(at, json.loads(line.removeprefix(b"data: "))) for at, line in lines]
    chunks = [(at, choice) for at, event in events for choice in event["choices"] if choice.get("token_ids")]
    return Answer(
        first_token_s=chunks[0][0],
        token_ids=[token for _, choice in chunks for token in choice["token_ids"]],
        logprobs=[value for _, choice in chunks for value in choice["logprobs"]["token_logprobs"]],
        cached_tokens=events[-1][1]["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def series(url: str, name: str) -> list[str]:
    with urlopen(f"{url}/metrics") as response:
        return [line for line in response.read().decode().splitlines() if line.startswith(name)]


def loaded_bytes(url: str) -> float:
    return sum(float(line.split()[-1]) for line in series(url, "baton_kv_offload_loaded_bytes_total"))


def pool_tokens(url: str) -> int:
    labels = dict(re.findall(r'(\w+)="(\d+)"', series(url, "vllm:cache_config_info")[0]))
    return int(labels["block_size"]) * int(labels["num_gpu_blocks"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokens", type=int, default=32000, help="of each conversation's first prompt")
    parser.add_argument("--conversations", type=int, default=3, help="how many are timed")
    args = parser.parse_args()
    salt, draw = secrets.token_hex(), random.Random(0).choices

    prompts = [draw(TOKEN_IDS, k=args.tokens) for _ in range(args.conversations)]
    turns = [prompt + ask(args.url, prompt, salt).token_ids + draw(TOKEN_IDS, k=TURN_TOKENS) for prompt in prompts]
    for _ in range(math.ceil(pool_tokens(args.url) / args.tokens)):
        ask(args.url, draw(TOKEN_IDS, k=args.tokens), salt)
    before = loaded_bytes(args.url)
    loaded = [ask(args.url, turn, salt) for turn in turns]
    gigabytes = (loaded_bytes(args.url) - before) / len(turns) / 1e9
    in_pool = ask(args.url, turns[-1][:-TURN_TOKENS] + draw(TOKEN_IDS, k=TURN_TOKENS), salt)
    computed = [ask(args.url, turn, f"not {salt}") for turn in turns]

    if not gigabytes or any(answer.cached_tokens < args.tokens - TURN_TOKENS for answer in loaded):
        sys.exit(f"The histories did not come from a tier. Cached: {[answer.cached_tokens for answer in loaded]}")
    if [(it.token_ids, it.logprobs) for it in loaded] != [(it.token_ids, it.logprobs) for it in computed]:
        sys.exit("The answers differ.")
    medians = []
    for name, answers in [("Recomputed", computed), ("From the tier", loaded), ("From the pool", [in_pool])]:
        times = [answer.first_token_s for answer in answers]
        medians.append(statistics.median(times))
        print(f"{name}: first token after {', '.join(f'{1000 * seconds:.0f}' for seconds in times)} ms")
    slow, tier, pool = medians
    print(f"{slow / tier:.1f} times sooner, with the same bits")
    print(f"{gigabytes:.2f} GB loaded at {gigabytes / (tier - pool):.1f} GB/s")


if __name__ == "__main__":
    main()
