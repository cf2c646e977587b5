#!/usr/bin/env python3
"""Makes the tiny models in tests/fixtures and records what `transformers` computes for them.

    make_fixtures.py
    make_fixtures.py --model FOLDER --out FILE [--prompt-tokens N] [--device cuda]

The second form records a reference for any other model, on one random prompt.
Needs torch, transformers, tokenizers and safetensors.
"""

import argparse
import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"

GREEDY_TOKENS = 24
# A continuation ends before a choice so close that float32 rounding could decide it.
MARGIN_MIN = 1e-3
# One token, one past a page, a few pages, and far more than any window.
PROMPT_LENGTHS = (1, 17, 70, 300, 1100)

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = "the and of to in is that it for with as was on you this be are not have what"
VOCAB_SIZE = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Json = dict[str, Any]


@dataclass(frozen=True)
class Tiny:
    name: str
    family: str
    config: Json
    dtype: torch.dtype = torch.bfloat16
    shards: int = 1
    # Tensors whose names contain this are stored as float32.
    wide: str | None = None


def shape(hidden: int, heads: int, kv_heads: int, inner: int) -> Json:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
    }


# Configs are spelled by hand, in old and new styles, and leave keys out to exercise defaults.
TINY_MODELS = [
    Tiny(
        "llama",
        "Llama",
        shape(64, 4, 2, 128)
        | {
            "head_dim": 32,
            "max_position_embeddings": 8192,
            "rope_theta": 100000,
            "rope_scaling": None,
            "tie_word_embeddings": True,
        },
    ),
    Tiny(
        "llama3",
        "Llama",
        shape(96, 6, 2, 136)
        | {
            "head_dim": 64,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 256,
            },
        },
        torch.float16,
        shards=3,
    ),
    Tiny(
        "llama-linear",
        "Llama",
        shape(64, 2, 2, 104)
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 3.0},
        },
        torch.float32,
    ),
    Tiny(
        "llama-yarn",
        "Llama",
        shape(64, 2, 1, 128)
        | {
            "head_dim": 128,
            "max_position_embeddings": 2048,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 50000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 512,
            },
        },
    ),
    Tiny(
        "mistral",
        "Mistral",
        shape(72, 4, 1, 120) | {"head_dim": 32, "max_position_embeddings": 4096, "sliding_window": 24},
        shards=2,
    ),
    Tiny(
        "qwen2",
        "Qwen2",
        shape(96, 3, 1, 128)
        | {
            "num_hidden_layers": 3,
            "max_position_embeddings": 4096,
            "rope_theta": 1000000.0,
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
            "tie_word_embeddings": True,
            # Larger than the tokenizer, as in the real ones.
            "vocab_size": VOCAB_SIZE + 8,
        },
    ),
    Tiny(
        "qwen3",
        "Qwen3",
        shape(64, 4, 2, 128)
        | {
            "head_dim": 64,
            "max_position_embeddings": 4096,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
            "use_sliding_window": True,
            "sliding_window": 19,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    # For the CPU alone: no size is a multiple of a vector, and one product mixes stored types.
    Tiny(
        "ragged",
        "Llama",
        shape(50, 5, 1, 77) | {"head_dim": 38, "mlp_bias": True, "vocab_size": VOCAB_SIZE + 3},
        wide="k_proj",
    ),
]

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


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tokenizer(folder: Path) -> None:
    """Byte-level BPE whose merges spell common words after a space."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges: list[tuple[str, str]] = []
    prefixes = [f"Ġ{word}"[:n] for word in WORDS.split() for n in range(2, len(word) + 2)]
    digits = [f"Ġ{digit}" for digit in range(10)] + [f"Ġ{c}" for c in "cdeglmprs"]
    for token in prefixes + digits:
        if token not in tokens and len(tokens) < VOCAB_SIZE:
            tokens.append(token)
            merges.append((token[:-1], token[-1]))
    assert len(tokens) == VOCAB_SIZE, len(tokens)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )


def random_weight(name: str, size: torch.Size, rng: torch.Generator) -> torch.Tensor:
    """Large enough that attention is peaked and every tensor moves the logits."""
    noise = torch.randn(size, generator=rng)
    if name.endswith("norm.weight"):
        weight = 1 + 0.25 * noise
    elif name.endswith(".bias"):
        weight = 0.3 * noise
    elif "embed_tokens" in name or "lm_head" in name:
        weight = 2 * noise / size[1] ** 0.5
    else:
        weight = 1.25 * noise / size[1] ** 0.5
    # Exact in both 16-bit types, so that an executor loses nothing by converting.
    return weight.bfloat16().half().bfloat16()


def write_weights(folder: Path, tiny: Tiny, rng: torch.Generator) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    weights = {
        name: random_weight(name, parameter.shape, rng).to(tiny.dtype)
        for name, parameter in sorted(model.named_parameters())
    }
    if tiny.wide is not None:
        weights |= {name: weight.float() for name, weight in weights.items() if tiny.wide in name}
    files = [f"model-{i + 1:05}-of-{tiny.shards:05}.safetensors" for i in range(tiny.shards)]
    if tiny.shards == 1:
        files = ["model.safetensors"]
    weight_map = {name: files[i % tiny.shards] for i, name in enumerate(weights)}
    for file in files:
        shard = {name: weight for name, weight in weights.items() if weight_map[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    if tiny.shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def write_tiny(folder: Path, tiny: Tiny, rng: torch.Generator) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    config = {
        "architectures": [f"{tiny.family}ForCausalLM"],
        "model_type": tiny.family.lower(),
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    write_json(folder / "config.json", config | tiny.config)
    write_tokenizer(folder)
    write_weights(folder, tiny, rng)


def load(source: str | Path, dtype: torch.dtype, device: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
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
def record(source: str | Path, prompts: list[list[int]], out: Path, device: str = "cpu") -> None:
    exact, rounded = load(source, torch.float32, device), load(source, torch.bfloat16, device)
    cases, errors, agreements = [], [], []
    for prompt in prompts:
        tokens = continue_greedily(exact, prompt)
        logprobs, top = score(exact, tokens)
        rounded_logprobs, rounded_top = score(rounded, tokens)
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


def checkpoint_prompts() -> list[list[int]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(CHECKPOINT)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    texts = [
        "1, 2, 3, 4, 5,",
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        "def fibonacci(n: int) -> int:\n",
        "Once upon a time, in a village by the sea, there lived",
        " ".join((ROOT / "LICENSE").read_text().split()[:330]),
    ]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def make_all() -> None:
    for tiny in TINY_MODELS:
        rng = torch.Generator().manual_seed(zlib.crc32(tiny.name.encode()))
        write_tiny(FIXTURES / tiny.name, tiny, rng)
        prompts = [random_prompt(length, VOCAB_SIZE, rng) for length in PROMPT_LENGTHS]
        record(FIXTURES / tiny.name, prompts, FIXTURES / "reference" / f"{tiny.name}.json")
    record_rope_variants(FIXTURES / "llama-yarn", FIXTURES / "reference" / "rope.json")
    record(CHECKPOINT, checkpoint_prompts(), FIXTURES / "reference" / "smollm2.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="record this folder, and make no fixtures")
    parser.add_argument("--out", type=Path, default=Path("reference.json"))
    parser.add_argument("--prompt-tokens", type=int, default=8000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.model is None:
        make_all()
        return
    vocab_size = AutoConfig.from_pretrained(args.model).vocab_size
    prompt = random_prompt(args.prompt_tokens, vocab_size, torch.Generator().manual_seed(0))
    record(args.model, [prompt], args.out, args.device)


if __name__ == "__main__":
    main()
