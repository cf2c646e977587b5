"""Teaches a small model, by GRPO, to name a country's capital in few words.

Baton samples groups of answers, PyTorch takes a step towards the better ones of each group, and Baton gets the new
weights. Each step prints one line of JSON. It needs torch and transformers, and a server on the same machine:

    export BATON_ADMIN_KEY=$(openssl rand -hex 16)
    baton serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python3 examples/grpo.py
"""

import argparse
import json
import os
import random
import statistics
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

CAPITALS = {
    "Austria": "Vienna",
    "Belgium": "Brussels",
    "China": "Beijing",
    "Cuba": "Havana",
    "Egypt": "Cairo",
    "England": "London",
    "France": "Paris",
    "Germany": "Berlin",
    "Greece": "Athens",
    "Ireland": "Dublin",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Russia": "Moscow",
    "Spain": "Madrid",
}
ANSWER_TOKENS = 8
# The loss assumes draws from the model's own distribution, so the model's defaults for sampling are turned off.
PLAIN_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
# How far the ratio of a token's new and old probability may move the loss, as in PPO.
CLIP = 0.2


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Group:
    """The answers to one prompt."""

    prompt: list[int]
    samples: list[Sample]
    rewards: list[float]


@dataclass(frozen=True)
class Baton:
    url: str
    admin_key: str

    def post(self, route: str, **body: Any) -> Any:
        headers = {"content-type": "application/json", "authorization": f"Bearer {self.admin_key}"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise SystemExit(f"{route} answered {error.code}: {error.read().decode()}") from None
        except urllib.error.URLError as error:
            raise SystemExit(f"cannot reach {self.url} ({error.reason}); start the server, or change --url") from None

    def tokenize(self, question: str) -> list[int]:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        return self.post("/tokenize", messages=messages)["tokens"]

    def sample(self, prompt: list[int], count: int, seed: int) -> list[Sample]:
        options = {**PLAIN_SAMPLING, "max_tokens": ANSWER_TOKENS, "logprobs": 0, "return_token_ids": True}
        choices = self.post("/v1/completions", prompt=prompt, n=count, seed=seed, **options)["choices"]
        return [Sample(it["text"], it["token_ids"], it["logprobs"]["token_logprobs"]) for it in choices]

    def rescore(self, prompt: list[int], samples: list[Sample]) -> list[list[float]]:
        """The log-probabilities of the samples' tokens, computed again as parts of a prompt."""
        whole = [prompt + sample.tokens for sample in samples]
        choices = self.post("/v1/completions", prompt=whole, max_tokens=0, echo=True, logprobs=0)["choices"]
        return [it["logprobs"]["token_logprobs"][len(prompt) :] for it in choices]

    def update(self, model: PreTrainedModel, folder: str) -> None:
        """The weights go as float32. Rounding them to bfloat16 would undo most of a small step."""
        model.save_pretrained(folder)
        self.post("/update_weights_from_disk", model_path=folder)


def reward(answer: str, capital: str) -> float:
    """Nothing unless the answer names the capital, and then the share of the answer that this name is."""
    return len(capital) / len(answer.strip()) if capital in answer else 0.0


def roll_out(baton: Baton, rng: random.Random, size: int) -> Group:
    country, capital = rng.choice(list(CAPITALS.items()))
    prompt = baton.tokenize(f"Capital of {country}?")
    samples = baton.sample(prompt, size, seed=rng.getrandbits(32))
    if baton.rescore(prompt, samples) != [sample.logprobs for sample in samples]:
        raise SystemExit("rescoring gave other log-probabilities than sampling; is --logprobs-mode set?")
    return Group(prompt, samples, [reward(sample.text, capital) for sample in samples])


def padded(rows: list[list[Any]]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def token_logprobs(model: PreTrainedModel, prompt: list[int], answers: torch.Tensor) -> torch.Tensor:
    """The prompt is computed once for the whole group."""
    cache = model.base_model(torch.tensor([prompt[:-1]]), use_cache=True).cache
    cache.batch_repeat_interleave(len(answers))
    inputs = torch.nn.functional.pad(answers[:, :-1], (1, 0), value=prompt[-1])
    logits = model(inputs, cache=cache).logits
    return logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]


def add_gradients(model: PreTrainedModel, group: Group) -> float:
    """Adds those of GRPO's loss. Returns the largest gap between a log-probability of PyTorch's and Baton's."""
    rewards = torch.tensor(group.rewards)
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    is_token = padded([[True] * len(sample.tokens) for sample in group.samples])
    new = token_logprobs(model, group.prompt, padded([sample.tokens for sample in group.samples]))
    gaps = (new - padded([sample.logprobs for sample in group.samples]))[is_token]
    ratios, advantages = gaps.exp(), advantages.expand_as(is_token)[is_token]
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    (-gains.mean()).backward()
    return gaps.abs().max().item()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="what the server serves")
    parser.add_argument("--output", type=os.path.abspath, default="grpo-output", help="a folder for the weights")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--groups", type=int, default=2, help="prompts in a step")
    parser.add_argument("--group-size", type=int, default=8, help="answers to a prompt")
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.groups < 1 or args.group_size < 2:
        parser.error("a step needs at least one group of two answers")
    if not os.environ.get("BATON_ADMIN_KEY"):
        parser.error("set BATON_ADMIN_KEY to the server's --admin-key")
    return args


def main() -> None:
    args = arguments()
    disable_progress_bar()
    baton, rng = Baton(args.url, os.environ["BATON_ADMIN_KEY"]), random.Random(args.seed)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    # Leaving the embeddings as they are saves a fifth of the gradients.
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate, fused=True)
    # The server may still have the weights of an earlier run.
    baton.update(model, args.output)
    for step in range(args.steps):
        began = time.monotonic()
        groups = [roll_out(baton, rng, args.group_size) for _ in range(args.groups)]
        gap = max(add_gradients(model, group) for group in groups)
        optimizer.step()
        optimizer.zero_grad()
        baton.update(model, args.output)
        report = {
            "step": step,
            "reward": round(statistics.mean(it for group in groups for it in group.rewards), 3),
            "rescored": sum(len(group.samples) for group in groups),
            "gap_to_pytorch": float(f"{gap:.1e}"),
            "seconds": round(time.monotonic() - began, 1),
            "answers": [sample.text for sample in groups[0].samples[:3]],
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
