"""The tiny seeded drafters in tests/fixtures, and what PyTorch computes for them.

A reference uses no cache: each pass runs the drafter over the whole sequence so far.
"""

import functools
import json
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from eagle3 import Head, default_taps, head_config, save
from mtp_layer import MtpLayer
from safetensors.torch import load_file, save_file
from tiny_folders import SPECIAL_TOKENS, Weights, auto_class, random_weight, write_json
from tiny_models import VOCAB_SIZE, Json, shape
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Config
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer, Qwen2RMSNorm, Qwen2RotaryEmbedding

PASSES = 4
# With the target's first token after them: position 0 alone, drafts that cross into a page, and several pages.
PROMPT_LENGTHS = (1, 14, 70)
# Just beyond the top-k of sparse attention, so that its indexer leaves out few positions, and rounding seldom others.
SPARSE_PROMPT_LENGTHS = (1, 14, 42)
# A case is kept only if no rounding can change its drafts.
MARGIN_MIN = 0.4
# The same for the logits of a drafter's router.
ROUTER_MARGIN_MIN = 0.15
# A DeltaNet head's output is normed. Below this RMS its terms have nearly cancelled, and the norm magnifies their
# rounding. At position 0, a query that is almost at right angles to its key is enough.
HEAD_RMS_MIN = 1e-3
# One prompt's error in bf16 is largely luck, so two kinds of rounding can only be compared over many.
CASES = 30
# To keep the file small, case i has every tenth logit, from column i % 10 on.
LOGIT_STRIDE = 10

MTP_PREFIX = "model.mtp_layers.0."
WITH_MTP_LAYER = ("qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron-h", "deepseek-v3", "glm-4-moe", "glm-5")

# From the tokens so far and the drafts so far to the next draft's logits.
Drafter = Callable[[list[int], list[int]], Tensor]


class IllConditionedError(Exception):
    """Rounding could choose another draft or another expert, or decide a head's output."""


def random_weights(module: nn.Module, rng: torch.Generator) -> Weights:
    return {name: random_weight(name, x.shape, rng).bfloat16() for name, x in sorted(module.named_parameters())}


def load_target(folder: Path, dtype: torch.dtype) -> Any:
    """Without its prediction layer, a MiMo model is a Qwen2 one, which `transformers` knows."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "mimo":
        loaded = AutoConfig.from_pretrained(folder)
        loaded.time_step_min = 0.0  # Baton never clamps Mamba-2's dt.
        return auto_class(loaded).from_pretrained(folder, config=loaded, dtype=dtype)
    weights = load_file(folder / "model.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, "config.json"), config | {"model_type": "qwen2"})
        own = {name: weight for name, weight in weights.items() if not name.startswith(MTP_PREFIX)}
        save_file(own, Path(scratch, "model.safetensors"), metadata={"format": "pt"})
        return AutoModelForCausalLM.from_pretrained(scratch, dtype=dtype)


def residual_streams(model: Any, tokens: list[int]) -> list[Tensor]:
    """As each enters a layer, and last the final norm."""
    streams: list[Tensor] = []
    readers = [layer.input_layernorm for layer in model.model.layers] + [model.model.norm]
    hooks = [reader.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])) for reader in readers]
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return streams


class PredictionLayer(Qwen2DecoderLayer):
    def __init__(self, folder: Path) -> None:
        keys = json.loads((folder / "config.json").read_text()) | {"model_type": "qwen2"}
        config = Qwen2Config.from_dict(keys, attn_implementation="sdpa")
        super().__init__(config, 0)
        for name in ("token", "hidden", "final"):
            setattr(self, f"{name}_layernorm", Qwen2RMSNorm(config.hidden_size, config.rms_norm_eps))
        self.input_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.rotary = [Qwen2RotaryEmbedding(config)]  # In a list, it stays in float32.

    def predict(self, states: Tensor, embeddings: Tensor) -> Tensor:
        positions = torch.arange(states.shape[1])[None]
        embeddings = embeddings * (positions > 0)[..., None]
        x = self.input_proj(torch.cat([self.hidden_layernorm(states), self.token_layernorm(embeddings)], -1))
        return self.final_layernorm(self(x, position_embeddings=self.rotary[0](x, positions)))


def add_prediction_layer(folder: Path, rng: torch.Generator) -> None:
    """Makes a MiMo model of a Qwen2 one."""
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "model_type": "mimo", "num_nextn_predict_layers": 1}
    write_json(folder / "config.json", config)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights |= {MTP_PREFIX + name: weight for name, weight in random_weights(PredictionLayer(folder), rng).items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def add_mtp_layer(folder: Path) -> None:
    config, rng = (
        AutoConfig.from_pretrained(folder),
        torch.Generator().manual_seed(zlib.crc32(folder.name.encode()) + 1),
    )
    layer = MtpLayer(config)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    for name, weight in sorted(layer.state_dict().items()):
        is_centered = name.endswith("norm.weight") and config.model_type.startswith("qwen")
        weights[layer.stored_name(name)] = (random_weight(name, weight.shape, rng) - int(is_centered)).bfloat16()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def write_heads(fixtures: Path) -> None:
    """One head as the method's authors save theirs, and one as `speculators` does, with every option changed."""
    rng = torch.Generator().manual_seed(3)
    config = head_config(fixtures / "mimo", 200) | shape(64, 4, 2, 96) | {"head_dim": 64, "rope_theta": 1e4}
    token_ids = torch.randperm(VOCAB_SIZE, generator=rng)[:200].sort().values
    save(fixtures / "mimo-eagle3", config, random_weights(Head(config), rng), token_ids)

    layer = head_config(fixtures / "llama", VOCAB_SIZE) | {"attention_bias": True, "intermediate_size": 64}
    weights = {name.replace("midlayer", "layers.0"): x for name, x in random_weights(Head(layer), rng).items()}
    weights["embed_tokens.weight"] = random_weight("embed_tokens", torch.Size([VOCAB_SIZE, 64]), rng).bfloat16()
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": layer.pop("draft_vocab_size"),
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "norm_before_residual": True,
        "norm_output": True,
        "transformer_layer_config": {key: value for key, value in layer.items() if key != "architectures"},
    }
    folder = fixtures / "llama-eagle3"
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def standalone(folder: Path, target: Any) -> Drafter:
    model = load_target(folder, target.dtype)
    return lambda tokens, drafts: model(torch.tensor([tokens + drafts])).logits[0, -1]


def mtp(folder: Path, target: Any) -> Drafter:
    layer = PredictionLayer(folder)
    weights = load_file(folder / "model.safetensors")
    layer.load_state_dict({name: weights[MTP_PREFIX + name] for name in layer.state_dict()})
    layer.to(target.dtype)

    def logits(tokens: list[int], drafts: list[int]) -> Tensor:
        states = residual_streams(target, tokens[:-1])[-1]
        for done in range(len(drafts) + 1):
            last = layer.predict(states, target.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:done]])))[:, -1:]
            states = torch.cat([states, last], 1)
        return target.lm_head(last)[0, 0]

    return logits


def refuse_near_tie(router: Any, inputs: tuple[Tensor, ...]) -> None:
    """Only the last token's experts bear on its draft."""
    logits = inputs[0].flatten(0, -2)[-1] @ router.weight.T
    if hasattr(router, "e_score_correction_bias"):
        logits = 4 * (logits.sigmoid() + router.e_score_correction_bias)  # A sigmoid's slope is at most 1/4.
    if getattr(router, "num_group", 1) > 1:
        groups = logits.view(router.num_group, -1)
        ranked = groups.topk(2).values.sum(-1).sort(descending=True)
        if -ranked.values.diff()[router.topk_group - 1] < ROUTER_MARGIN_MIN:
            raise IllConditionedError
        logits = groups[ranked.indices[: router.topk_group]].flatten()
    if -logits.topk(router.top_k + 1).values.diff()[-1] < ROUTER_MARGIN_MIN:
        raise IllConditionedError


def refuse_cancellation(heads: int, _norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Only the last token's state goes straight into a draft."""
    if inputs[0].flatten(0, -2)[-heads:].square().mean(-1).min() < HEAD_RMS_MIN**2:
        raise IllConditionedError


def family_mtp(folder: Path, target: Any) -> Drafter:
    layer, weights = MtpLayer(target.config), load_file(folder / "model.safetensors")
    layer.load_state_dict({name: weights[layer.stored_name(name)] for name in layer.state_dict()})
    for parameter in layer.parameters():  # The buffers stay in float32.
        parameter.data = parameter.data.to(target.dtype)
    for name, module in layer.named_modules():
        if name.endswith(".gate") and target.dtype == torch.float32:
            module.register_forward_pre_hook(refuse_near_tie)
    for name, module in target.named_modules():
        if name.endswith(".linear_attn") and target.dtype == torch.float32:
            module.norm.register_forward_pre_hook(functools.partial(refuse_cancellation, module.num_v_heads))

    @functools.lru_cache(maxsize=1)
    def final_states(*tokens: int) -> Tensor:
        return target.model(torch.tensor([tokens]), use_cache=False).last_hidden_state

    def logits(tokens: list[int], drafts: list[int]) -> Tensor:
        states = final_states(*tokens[:-1])
        for done in range(len(drafts) + 1):
            last = layer(states, target.get_input_embeddings()(torch.tensor([tokens[1:] + drafts[:done]])))[:, -1:]
            states = torch.cat([states, last], 1)
        return target.lm_head(last)[0, 0]

    return logits


def eagle3(folder: Path, target: Any) -> Drafter:
    config = json.loads((folder / "config.json").read_text())
    config |= config.pop("transformer_layer_config", {})
    weights = {name.replace("layers.0", "midlayer"): x for name, x in load_file(folder / "model.safetensors").items()}
    head = Head(config)
    head.load_state_dict({name: weights[name].to(target.dtype) for name in head.state_dict()}, assign=True)
    embedding = weights.get("embed_tokens.weight", target.model.embed_tokens.weight).to(target.dtype)
    taps = config.get("eagle_aux_hidden_state_layer_ids") or default_taps(target.config.num_hidden_layers)

    def logits(tokens: list[int], drafts: list[int]) -> Tensor:
        streams = residual_streams(target, tokens[:-1])
        states = head.fc(torch.cat([streams[tap] for tap in taps], -1))
        for done in range(len(drafts) + 1):
            last = head(states, embedding[tokens[1:] + drafts[:done]][None], [])[:, -1:]
            states = torch.cat([states, head.norm(last) if config.get("norm_output") else last], 1)
        return head.lm_head(head.norm(last))[0, 0]

    return logits


# For each reference, the kind of drafter, its folder, and its target's.
DRAFTERS = {
    "mimo-mtp": (mtp, "mimo", "mimo"),
    "mimo-eagle3": (eagle3, "mimo-eagle3", "mimo"),
    "llama-eagle3": (eagle3, "llama-eagle3", "llama"),
    "llama-draft-model": (standalone, "qwen3", "llama"),
} | {f"{name}-mtp": (family_mtp, name, name) for name in WITH_MTP_LAYER}


def draft(drafter: Drafter, tokens: list[int], offsets: Tensor) -> tuple[list[int], Tensor]:
    """Greedy drafts, and the logits of each."""
    drafts: list[int] = []
    logits = []
    for _ in range(PASSES):
        logits.append(drafter(tokens, drafts))
        best = logits[-1].topk(2)
        if best.values[0] - best.values[1] < MARGIN_MIN:
            raise IllConditionedError
        row = best.indices[0]
        drafts.append(int(row + offsets[row]))
    return drafts, torch.stack(logits)


@torch.inference_mode()
def record_drafter(fixtures: Path, name: str, out: Path) -> None:
    kind, folder, target = DRAFTERS[name]
    exact, rounded = (
        kind(fixtures / folder, load_target(fixtures / target, dtype)) for dtype in (torch.float32, torch.bfloat16)
    )
    offsets = load_file(fixtures / folder / "model.safetensors").get("d2t", torch.zeros(VOCAB_SIZE, dtype=torch.long))
    rng = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    cases: list[Json] = []
    errors: list[Tensor] = []
    is_sparse = "index_topk" in json.loads((fixtures / target / "config.json").read_text())
    lengths = SPARSE_PROMPT_LENGTHS if is_sparse else PROMPT_LENGTHS
    while len(cases) < CASES:
        length = lengths[len(cases) % len(lengths)]
        tokens = torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, (length + 1,), generator=rng).tolist()
        try:
            drafts, logits = draft(exact, tokens, offsets)
        except IllConditionedError:
            continue
        kept = slice(len(cases) % LOGIT_STRIDE, None, LOGIT_STRIDE)
        errors += [(rounded(tokens, drafts[:done]) - logits[done])[kept].abs() for done in range(PASSES)]
        rows = [[round(x, 4) for x in row] for row in logits[:, kept].tolist()]
        cases.append({"tokens": tokens, "drafts": drafts, "logits": rows})
    bf16 = {"mean_error": torch.cat(errors).mean().item(), "max_error": torch.cat(errors).max().item()}
    out.write_text(json.dumps({"bf16": bf16, "cases": cases}, separators=(",", ":")) + "\n")
    print(f"{name}: bf16 {bf16}")
