#!/usr/bin/env python3
"""Makes the tiny models in tests/fixtures/pooling, and records what sentence-transformers computes for them and
for three real checkpoints. The files in `vectors` are record_pooling.py's, for the GPU.

Needs torch, transformers, tokenizers and sentence-transformers.
"""

import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers
from record_pooling import record
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

FOLDER = Path(__file__).resolve().parents[2] / "tests/fixtures/pooling"

QUERY = "How many people live in Berlin?"
# The last is too long for every model.
TEXTS = [
    "Berlin has 3,520,031 registered inhabitants.",
    "a",
    "",
    "The Café serves naïve crêpes: 東京 🙂",
    "Spelled out, <pad> and [SEP] are tokens.",
    "New York City is famous for the Metropolitan Museum of Art.",
    " ".join(f"Sentence {number} is about people." for number in range(150)),
]
PAIR_TEMPLATE = (
    "{%- set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first -%}"
    "<|im_start|>Task: {{ system | default('search') }}\n"
    "Query: {{ messages | selectattr('role', 'eq', 'query') | map(attribute='content') | first }}\n"
    "Document: {{ messages | selectattr('role', 'eq', 'document') | map(attribute='content') | first }}<|im_end|>"
)
INSTRUCTION = "count"
# These sizes, and heads of 12, fill no whole panel of the CPU's kernels. The GPU needs multiples of 8.
SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

Json = dict[str, Any]


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def byte_tokenizer(special: list[str]) -> Tokenizer:
    merges = [("n", "o"), ("y", "e"), ("ye", "s"), ("Ġ", "p"), ("e", "r"), ("i", "n"), ("e", "n"), ("Ġ", "i")]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def roberta_tokenizer() -> Tokenizer:
    tokenizer = byte_tokenizer(ROBERTA_TOKENS)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return tokenizer


def xlm_tokenizer() -> Tokenizer:
    pieces = sorted({*"".join([QUERY, *TEXTS]).replace(" ", "▁")} - {"🙂"}) + ["▁people", "▁is", "in", "er"]
    tokenizer = Tokenizer(models.Unigram([(it, 0.0) for it in ROBERTA_TOKENS] + [(it, -3.0) for it in pieces], 3))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.add_special_tokens(ROBERTA_TOKENS)
    return tokenizer


def write_model(name: str, architecture: str, tokenizer: Tokenizer, settings: Json, **config: Any) -> Path:
    """Every weight is random, so that a norm or a bias that is left out shows."""
    folder = FOLDER / name
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(vocab_size=tokenizer.get_vocab_size(), **SIZES, **config))
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 1 + 0.3 * noise if key.lower().endswith("norm.weight") else 0.2 * noise
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    return folder


def write_modules(folder: Path, mode: str, normalizes: bool, **transformer: Any) -> None:
    """As most published models have them."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if normalizes else {})
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    write_json(folder / "modules.json", modules)
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": SIZES["hidden_size"], **flags})
    write_json(folder / "sentence_bert_config.json", transformer)


def save_again(model: Any, folder: Path) -> None:
    """As this release of sentence-transformers saves a model."""
    model.save_pretrained(str(folder), create_model_card=False)
    for path in folder.rglob("*.json"):
        write_json(path, json.loads(path.read_text()))


def write_models() -> None:
    roberta = {"max_position_embeddings": 130, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    padded = {"pad_token": "<pad>", "model_max_length": 128}
    folder = write_model("roberta", "RobertaModel", roberta_tokenizer(), padded, **roberta)
    write_modules(folder, "max_tokens", False, max_seq_length=100, do_lower_case=True)

    folder = write_model("xlm-roberta", "XLMRobertaModel", xlm_tokenizer(), padded, **roberta)
    write_modules(folder, "cls_token", True, max_seq_length=96)
    save_again(SentenceTransformer(str(folder), prompts={"query": "is "}, default_prompt_name="query"), folder)

    classifier = "XLMRobertaForSequenceClassification"
    write_model("xlm-roberta-reranker", classifier, xlm_tokenizer(), padded, num_labels=1, **roberta)

    qwen = {"max_position_embeddings": 256, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
    padded = {"pad_token": "<|endoftext|>", "model_max_length": 131072}
    tokenizer = byte_tokenizer(QWEN_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", 0)])
    folder = write_model("qwen3-embedding", "Qwen3Model", tokenizer, padded, **qwen)
    # Qwen's own name an architecture with a head, and have the tensors of one without.
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"architectures": ["Qwen3ForCausalLM"]})
    write_modules(folder, "lasttoken", True)

    templated = padded | {"chat_template": PAIR_TEMPLATE}
    folder = write_model("qwen3-reranker", "Qwen3ForCausalLM", byte_tokenizer(QWEN_TOKENS), templated, **qwen)
    save_again(CrossEncoder(str(folder)), folder)
    classifier = "Qwen3ForSequenceClassification"
    write_model("qwen3-classifier", classifier, byte_tokenizer(QWEN_TOKENS), templated, num_labels=1, **qwen)


def load(kind: Any, name: str) -> Any:
    return kind(name if "/" in name else str(FOLDER / name), device="cpu", model_kwargs={"dtype": torch.float32})


def rounded(values: Any) -> Any:
    return [rounded(value) for value in values] if values.ndim else round(float(values), 5)


def embeddings(name: str, mode: str | None = None) -> Json:
    model = load(SentenceTransformer, name)
    model[1].pooling_mode = mode or model[1].pooling_mode
    vectors = model.encode(TEXTS)
    cosines = sentence_transformers.util.cos_sim(model.encode(QUERY), vectors)[0]
    return {"embeddings": rounded(vectors), "scores": rounded(cosines)}


def scores(name: str, is_templated: bool = False) -> Json:
    """sentence-transformers cuts a template too, so a model with one gets no text that is too long."""
    model, pairs = load(CrossEncoder, name), [(QUERY, text) for text in (TEXTS[:-1] if is_templated else TEXTS)]
    instructed = {"instructed": rounded(model.predict(pairs, prompt=INSTRUCTION))} if is_templated else {}
    return {"scores": rounded(model.predict(pairs))} | instructed


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_models()
    embedders = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "roberta", "xlm-roberta"]
    cases = {name: embeddings(name) for name in [*embedders, "qwen3-embedding"]}
    cases["qwen3-embedding by mean"] = embeddings("qwen3-embedding", "mean")
    cases |= {name: scores(name) for name in ["cross-encoder/ms-marco-MiniLM-L6-v2", "xlm-roberta-reranker"]}
    cases |= {name: scores(name, is_templated=True) for name in ["qwen3-reranker", "qwen3-classifier"]}
    inputs = {"query": QUERY, "texts": TEXTS, "instruction": INSTRUCTION}
    write_json(FOLDER / "reference.json", {"version": sentence_transformers.__version__, **inputs, "cases": cases})
    for name, kind in [
        ("roberta", "max"),
        ("xlm-roberta", "first"),
        ("xlm-roberta-reranker", "classify"),
        ("qwen3-embedding", "last"),
        ("qwen3-embedding", "mean"),
        ("qwen3-classifier", "classify"),
        ("qwen3-reranker", "yes-no"),
    ]:
        write_json(FOLDER / "vectors" / f"{name}-{kind}.json", record(FOLDER / name, kind, longest=96))


if __name__ == "__main__":
    main()
