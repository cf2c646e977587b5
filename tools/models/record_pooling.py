#!/usr/bin/env python3
"""Records what transformers makes of seeded prompts in float32, and how far it is from that in bf16.

    record_pooling.py MODEL_FOLDER OUT.json {first,last,mean,max,classify,yes-no} [--longest N] [--device cuda]

The vectors are as an executor gives them: not normalized, and with no sigmoid. Needs torch and transformers.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers

CLASSES = {"classify": "AutoModelForSequenceClassification", "yes-no": "AutoModelForCausalLM"}
KINDS = ["first", "last", "mean", "max", *CLASSES]
# A score is one number, so it takes more prompts to measure an error.
PROMPTS, SCORED_PROMPTS = 16, 128

Json = dict[str, Any]


def prompts(config: Any, count: int, longest: int) -> list[Json]:
    """Most are short. No token is a decoder's padding, which transformers would skip when it classifies."""
    rng = random.Random(0)
    lengths = [1, longest, *(round(longest ** rng.random()) for _ in range(count - 2))]
    has_types = config.model_type == "bert"
    return [
        {
            "tokens": rng.choices(range(1, config.vocab_size), k=length),
            "second_segment": length // 2 if has_types and index % 2 else None,
        }
        for index, length in enumerate(lengths)
    ]


@torch.no_grad()
def vector(model: Any, kind: str, prompt: Json) -> Any:
    inputs = {"input_ids": torch.tensor([prompt["tokens"]], device=model.device)}
    if prompt["second_segment"] is not None:
        positions = torch.arange(len(prompt["tokens"]), device=model.device)
        inputs["token_type_ids"] = (positions >= prompt["second_segment"]).long()[None]
    output = model(**inputs)[0][0].float().cpu()
    if kind == "yes-no":
        yes, no = transformers.AutoTokenizer.from_pretrained(model.name_or_path).convert_tokens_to_ids(["yes", "no"])
        return (output[-1, yes] - output[-1, no])[None]
    if kind == "classify":
        return output
    return {"first": output[0], "last": output[-1], "mean": output.mean(0), "max": output.amax(0)}[kind]


def record(folder: Path, kind: str, longest: int, device: str = "cpu") -> Json:
    config = transformers.AutoConfig.from_pretrained(folder)
    cases = prompts(config, SCORED_PROMPTS if kind in CLASSES else PROMPTS, longest)

    def vectors(dtype: torch.dtype) -> Any:
        model = getattr(transformers, CLASSES.get(kind, "AutoModel")).from_pretrained(folder, dtype=dtype).to(device)
        return torch.stack([vector(model, kind, case) for case in cases])

    exact = vectors(torch.float32)
    errors = (vectors(torch.bfloat16) - exact).abs()
    return {
        "bf16": {"mean_error": errors.mean().item(), "max_error": errors.max().item()},
        "cases": [
            case | {"vector": [round(x, 5) for x in row]} for case, row in zip(cases, exact.tolist(), strict=True)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    args.out.write_text(json.dumps(record(args.model, args.kind, args.longest, args.device)))


if __name__ == "__main__":
    main()
