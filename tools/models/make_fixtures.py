#!/usr/bin/env python3
"""Makes the tiny models in tests/fixtures and records what `transformers` computes for them.

    make_fixtures.py [NAME ...]
    make_fixtures.py --model FOLDER --out FILE [--prompt-tokens N] [--device cuda]

The first form makes the named references, or all of them. One drafter's is named as its file is, such as mimo-mtp.
The second form records a reference for any other model, on one random prompt.
Needs torch, transformers, tokenizers and safetensors.
"""

import argparse
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny_drafters import (
    DRAFTERS,
    WITH_MTP_LAYER,
    add_mtp_layer,
    add_prediction_layer,
    record_drafter,
    write_heads,
)
from tiny_folders import SPECIAL_TOKENS, auto_class, write_tiny
from tiny_models import TINY_MODELS, VOCAB_SIZE, Json, Tiny
from transformers import AutoConfig, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
REFERENCES = FIXTURES / "reference"
CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite-3.1": "ibm-granite/granite-3.1-1b-a400m-instruct",
}

GREEDY_TOKENS = 24
# A continuation ends before a choice so close that float32 rounding could decide it.
MARGIN_MIN = 1e-3
# One token, one past a page, a few pages, and far more than any window.
PROMPT_LENGTHS = (1, 17, 70, 300, 1100)
# Among many more positions, some of an indexer's scores are so close that float32 rounding would choose between them.
SPARSE_PROMPT_LENGTHS = (1, 17, 70, 150, 300)

YARN: Json = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
ROPE_VARIANTS: list[Json] = [
    {"rope_type": "default", "rope_theta": 1e4},
    {"rope_type": "default", "rope_theta": 5e5},
    {"rope_type": "linear", "rope_theta": 1e5, "factor": 3.0},
    {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 1024,
    },
    YARN,
    YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    YARN | {"attention_factor": 0.9},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    YARN | {"mscale": 0.707},
]


def load(source: str | Path, dtype: torch.dtype, device: str) -> Any:
    config = AutoConfig.from_pretrained(source)
    if config.model_type == "nemotron_h":
        # `transformers` clamps dt at this in a prefill but not in decoding. Baton never clamps it.
        config.time_step_min = 0.0
    rope = getattr(config.get_text_config(), "rope_parameters", {})
    if "long_factor" in rope:
        # With its whole context in use, Baton takes the long factors for short prompts too.
        rope["short_factor"] = rope["long_factor"]
    quantization = getattr(config, "quantization_config", {})
    is_mxfp4 = quantization.get("quant_method") == "mxfp4"
    if is_mxfp4:
        quantization["dequantize"] = True
    model = auto_class(config).from_pretrained(source, config=config, dtype=dtype)
    if is_mxfp4 and dtype == torch.float32:
        model.float()  # The experts are widened to bf16, whatever was asked for.
    return model.to(device).eval()


def continue_greedily(model: Any, prompt: list[int]) -> list[int]:
    tokens, fed, cache = list(prompt), prompt, None
    for _ in range(GREEDY_TOKENS):
        inputs = torch.tensor([fed], device=model.device)
        output = model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        best = output.logits[0, -1].topk(2)
        if best.values[0] - best.values[1] < MARGIN_MIN:
            break
        fed, cache = [int(best.indices[0])], output.past_key_values
        tokens += fed
    return tokens


def score(model: Any, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token but the first, its log-probability and the likeliest token in its place."""
    ids = torch.tensor(tokens, device=model.device)
    logprobs = model(ids[None, :-1], use_cache=False).logits[0].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].cpu(), logprobs.argmax(-1).cpu()


@torch.inference_mode()
def record(
    source: str | Path,
    prompts: list[list[int]],
    out: Path,
    device: str = "cpu",
    bf16_source: str | None = None,
    adapt: Callable[[Any], Any] = lambda model: model,
) -> None:
    """`bf16_source` has the weights for the baseline in bf16, if they are not those of `source`."""
    model = adapt(load(source, torch.float32, device))
    texts = [continue_greedily(model, prompt) for prompt in prompts]
    exact = [score(model, tokens) for tokens in texts]
    del model  # Memory need not hold both.
    model = adapt(load(bf16_source or source, torch.bfloat16, device))
    cases, errors, agreements = [], [], []
    for prompt, tokens, (logprobs, top) in zip(prompts, texts, exact, strict=True):
        rounded_logprobs, rounded_top = score(model, tokens)
        errors.append((rounded_logprobs - logprobs).abs())
        agreements.append(rounded_top == top)
        cases.append(
            {
                "prompt_len": len(prompt),
                "tokens": tokens,
                "logprobs": [round(x, 6) for x in logprobs.tolist()],
                "top_tokens": top.tolist(),
            }
        )
    error = torch.cat(errors)
    bf16 = {
        "mean_error": error.mean().item(),
        "max_error": error.max().item(),
        "top_agreement": torch.cat(agreements).float().mean().item(),
    }
    reference = {"transformers": transformers.__version__, "bf16": bf16, "cases": cases}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(reference, separators=(",", ":")) + "\n")
    print(f"{out.stem}: {len(error)} positions, bf16 {bf16}")


def record_rope_variants(folder: Path, out: Path) -> None:
    """The frequencies that the model in `folder` would have with other RoPE parameters."""
    variants = []
    for parameters in ROPE_VARIANTS:
        config = LlamaConfig.from_pretrained(folder, rope_parameters=dict(parameters))
        rotary = LlamaRotaryEmbedding(config)
        variants.append(
            {
                "rope_parameters": parameters,
                "inv_freq": rotary.inv_freq.tolist(),
                "magnitude": rotary.attention_scaling,
            }
        )
    out.write_text(json.dumps(variants, separators=(",", ":")) + "\n")


def random_prompt(length: int, vocab_size: int, rng: torch.Generator) -> list[int]:
    return torch.randint(len(SPECIAL_TOKENS), vocab_size, (length,), generator=rng).tolist()


def checkpoint_prompts(checkpoint: str) -> list[list[int]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    texts = [
        "1, 2, 3, 4, 5,",
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        "def fibonacci(n: int) -> int:\n",
        "Once upon a time, in a village by the sea, there lived",
        " ".join((ROOT / "LICENSE").read_text().split()[:330]),
    ]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def make_tiny(tiny: Tiny) -> None:
    rng = torch.Generator().manual_seed(zlib.crc32(tiny.name.encode()))
    write_tiny(FIXTURES / tiny.name, tiny, rng)
    lengths = SPARSE_PROMPT_LENGTHS if "index_topk" in tiny.config else PROMPT_LENGTHS
    prompts = [random_prompt(length, VOCAB_SIZE, rng) for length in lengths]
    record(FIXTURES / tiny.name, prompts, REFERENCES / f"{tiny.name}.json")
    if tiny.name == "mimo":
        add_prediction_layer(FIXTURES / tiny.name, rng)
    if tiny.name in WITH_MTP_LAYER:
        add_mtp_layer(FIXTURES / tiny.name)


def make(names: list[str]) -> None:
    for tiny in TINY_MODELS:
        if tiny.name in names:
            make_tiny(tiny)
    if "drafters" in names:
        write_heads(FIXTURES)
    for name in DRAFTERS:
        if "drafters" in names or name in names:
            record_drafter(FIXTURES, name, REFERENCES / f"{name}.json")
    if "rope" in names:
        record_rope_variants(FIXTURES / "llama-yarn", REFERENCES / "rope.json")
    for name, checkpoint in CHECKPOINTS.items():
        if name in names:
            record(checkpoint, checkpoint_prompts(checkpoint), REFERENCES / f"{name}.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*(tiny.name for tiny in TINY_MODELS), "drafters", "rope", *CHECKPOINTS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--model", type=Path, help="record this folder, and make no fixtures")
    parser.add_argument("--out", type=Path, default=Path("reference.json"))
    parser.add_argument("--prompt-tokens", type=int, default=8000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.names) - {*known, *DRAFTERS}:
        parser.error(f"no reference is named {min(unknown)}; choose from {', '.join(known)}")
    if args.model is None:
        make(args.names or known)
        return
    vocab_size = AutoConfig.from_pretrained(args.model).get_text_config().vocab_size
    prompt = random_prompt(args.prompt_tokens, vocab_size, torch.Generator().manual_seed(0))
    record(args.model, [prompt], args.out, args.device)


if __name__ == "__main__":
    main()
