"""Writes the folder of a tiny model: its config, a tokenizer and seeded weights."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tiny_models import VOCAB_SIZE, Json, Tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = "the and of to in is that it for with as was on you this be are not have what"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Router logits step by this much from one expert to the next, over the root mean square of the residual.
ROUTER_STEP = 0.5
# What is left of a router's random weights: little enough never to undo a step.
ROUTER_NOISE = 0.02
# Between the scores of the last group of experts that is kept and the first that is not.
GROUP_MARGIN_MIN = 0.1
# The deviation of gpt-oss's gates and their inputs, so that about one in ten is beyond its limit of 7.
CLAMPED_DEVIATION = 4.5
# The magnitudes of an e2m1 code, whose fourth bit is the sign.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MXFP4_GROUP = 32

Weights = dict[str, torch.Tensor]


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
    if re.search(r"norm(_\w)?\.weight$|scale$|scalar$|\.D$", name):
        weight = 1 + 0.25 * noise
    elif name.endswith(".A_log"):
        # From heads that remember hundreds of tokens to heads that remember a few.
        weight = torch.linspace(-4.5, -0.5, size[0]) + 0.25 * noise
    elif name.endswith(".dt_bias"):
        weight = -1 + 0.5 * noise
    elif name.endswith(".e_score_correction_bias"):
        # It brings no choice near a tie, but would show in the weights, and rules one expert out.
        weight = 1 + 0.002 * noise - 2 * (torch.arange(size[0]) == 1)
    elif name.endswith(".sinks"):
        weight = 3 + 1.5 * noise
    elif name.endswith((".bias", "_proj_bias")):
        weight = 0.3 * noise
    elif re.search(r"embed_tokens|model\.embeddings|lm_head", name):
        weight = 2 * noise / size[1] ** 0.5
    else:
        weight = 1.25 * noise / size[-1] ** 0.5
    return weight


def temper_gemma(weights: Weights, config: Any) -> None:
    """Offsets what Gemma does to its weights, so that it behaves as the other models do."""
    for name, weight in weights.items():
        if "embed_tokens." in name:
            # Scaled up as it is, a tied embedding would always predict its own token.
            weight /= 4
        elif name.endswith("model.norm.weight"):
            weight *= 4
        elif name.endswith("q_norm.weight") and config.model_type.startswith("gemma4"):
            weight *= 1.5 / len(weight) ** 0.5
        if name.endswith("norm.weight") and config.model_type.startswith("gemma3"):
            weight -= 1


def temper_gpt_oss(weights: Weights) -> None:
    """Makes the limit clamp, and lets the router's bias matter without bringing any choice near a tie."""
    for name, weight in weights.items():
        if name.endswith("experts.gate_up_proj"):
            weight *= CLAMPED_DEVIATION / weight.std() / weight.shape[1] ** 0.5
        elif name.endswith("experts.down_proj"):
            weight *= 1.25 / CLAMPED_DEVIATION**2 / weight.std() / weight.shape[1] ** 0.5
        elif name.endswith("router.bias"):
            weight *= 0.1
            weight[1] = -20  # Only a choice that ignores the bias takes this expert.


def temper_qwen_hybrid(weights: Weights) -> None:
    """Lets the one attention layer count despite its gate, and offsets the 1 that most norms add to their weights."""
    for name, weight in weights.items():
        if name.endswith("self_attn.o_proj.weight"):
            weight *= 2.5
        elif name.endswith("q_norm.weight"):
            weight *= 1.5
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight -= 1


def temper_sparse_attention(weights: Weights) -> None:
    """Spreads attention and weakens it.

    Rounding to bf16 often swaps the last position that an indexer chooses for the next. If that could change the
    residual much, a few tokens would decide the largest error.
    """
    for name, weight in weights.items():
        if name.endswith("q_b_proj.weight"):
            weight *= 0.25
        elif name.endswith("o_proj.weight"):
            weight *= 0.4


def pack_mxfp4(weights: Weights) -> Weights:
    """Rounds gpt-oss's experts to MXFP4. Each row of blocks is an output, and two codes share a byte."""
    packed = {}
    for name, weight in weights.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            packed[name] = weight
            continue
        groups = weight.float().transpose(1, 2).contiguous().unflatten(-1, (-1, MXFP4_GROUP))
        exponents = (groups.abs().amax(-1, keepdim=True) / E2M1[-1]).log2().ceil().clamp(min=-126)
        codes = ((groups.abs() / 2**exponents)[..., None] - E2M1).abs().argmin(-1) + 8 * (groups < 0)
        packed[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        packed[f"{name}_scales"] = (exponents[..., 0] + 127).byte()
    return packed


def separate_routing(weights: Weights, config: Any, rng: torch.Generator) -> None:
    """Keeps every routing choice far from a tie.

    Under a random router, rounding to bf16 sends a few tokens to other experts, and whichever those
    happen to be decide the largest error. So each expert gets a lane of the residual stream that no
    layer writes. A token's embedding puts evenly spaced levels in the lanes, in an order of its own,
    and each router reads the lanes in another. The experts' weights still vary with the context.
    """
    routers = [name for name in weights if name.endswith((".gate.weight", ".router.weight", ".router.proj.weight"))]
    if not routers:
        return
    count = len(weights[routers[0]])
    # Gemma multiplies its embeddings by this, and divides what its routers read.
    gemma_scale = config.hidden_size**0.5 if config.model_type.startswith("gemma") else 1
    lanes = torch.randperm(config.hidden_size, generator=rng)[:count]
    levels = torch.linspace(-1, 1, count)
    orders = torch.rand(config.vocab_size, count, generator=rng).argsort()
    embedding = next(x for name, x in weights.items() if name.endswith(("embed_tokens.weight", "embeddings.weight")))
    embedding[:, lanes] = levels[orders] / getattr(config, "embedding_multiplier", gemma_scale)
    for name, weight in weights.items():
        if re.search(r"o_proj|out_proj|down_proj", name):
            is_transposed = config.model_type == "gpt_oss" and "down_proj" in name
            weight.index_fill_(-1 if is_transposed or name.endswith("bias") else -2, lanes, 0)
    for name in routers:
        layer = name.rsplit(".", 3)[0]
        norms = [f"{layer}.{name}" for name in ("router.scale", "post_attention_layernorm.weight", "norm.weight")]
        norm = next(weights[name] for name in norms if name in weights)
        read = lanes[torch.randperm(count, generator=rng)]
        weights[name] *= ROUTER_NOISE
        weights[name][range(count), read] = ROUTER_STEP / (levels[1] - levels[0]) / norm[read]
        weights[name] *= gemma_scale
    if getattr(config, "n_group", 1) > 1:
        separate_groups(weights, routers, embedding, lanes, config, rng)


def separate_groups(
    weights: Weights,
    routers: list[str],
    embedding: torch.Tensor,
    lanes: torch.Tensor,
    config: Any,
    rng: torch.Generator,
) -> None:
    """Reorders each token's levels until no choice of groups is near a tie, at any likely size of the residual."""
    gains = torch.linspace(0.6, 1.6, 6)[:, None]

    def is_clear(levels: torch.Tensor, router: str) -> bool:
        norm = weights[router.replace("mlp.gate", "post_attention_layernorm")]
        logits = gains * (weights[router][:, lanes] @ (levels * norm[lanes]))
        scores = logits.sigmoid() + weights[router.replace("weight", "e_score_correction_bias")]
        ranked = scores.unflatten(-1, (config.n_group, -1)).topk(2).values.sum(-1).sort(descending=True)
        return bool(-ranked.values.diff()[:, config.topk_group - 1].max() > GROUP_MARGIN_MIN)

    for row in embedding:
        while not all(is_clear(row[lanes], router) for router in routers):
            row[lanes] = row[lanes][torch.randperm(len(lanes), generator=rng)]


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def write_weights(folder: Path, tiny: Tiny, rng: torch.Generator) -> None:
    config = AutoConfig.from_pretrained(folder)
    model, text_config = auto_class(config).from_config(config), config.get_text_config()
    scalars = [(name, x) for name, x in model.named_buffers() if name.endswith(("layer_scalar", "correction_bias"))]
    weights = {name: random_weight(name, x.shape, rng) for name, x in sorted([*model.named_parameters(), *scalars])}
    if text_config.model_type.startswith("gemma"):
        temper_gemma(weights, text_config)
    if text_config.model_type == "gpt_oss":
        temper_gpt_oss(weights)
    if hasattr(text_config, "index_topk"):
        temper_sparse_attention(weights)
    separate_routing(weights, text_config, rng)
    if hasattr(text_config, "linear_num_value_heads"):
        temper_qwen_hybrid(weights)
    # Named and split as in published checkpoints.
    weights = revert_weight_conversion(model, weights)
    # Exact in both 16-bit types, so that an executor loses nothing by converting.
    weights = {name: x.bfloat16().half().bfloat16().to(tiny.dtype) for name, x in sorted(weights.items())}
    if tiny.wide is not None:
        weights |= {name: weight.float() for name, weight in weights.items() if tiny.wide in name}
    if tiny.config.get("quantization_config", {}).get("quant_method") == "mxfp4":
        weights = pack_mxfp4(weights)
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
        "model_type": tiny.model_type or tiny.family.lower(),
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config |= tiny.config
    if tiny.wrapper is not None:
        del config["architectures"]
        config = tiny.wrapper | {"text_config": config}
    write_json(folder / "config.json", config)
    if tiny.resaved:
        AutoConfig.from_pretrained(folder).save_pretrained(folder)
    write_tokenizer(folder)
    write_weights(folder, tiny, rng)
