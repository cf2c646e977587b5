#!/usr/bin/env python3
"""Writes a sentence-transformers folder with BERT-large's shape and seeded random weights.

    make_encoder_model.py /tmp/bert-large [--layers N]

Speed depends on shape alone, so two servers can be timed on the same folder with no download. It pools by the mean
and normalizes, as e5-large does. Each word of `baton bench --prompt-format text` is one token.
Needs torch, tokenizers and safetensors; uses the GPU if there is one.
"""

import argparse
import json
import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

HIDDEN, INNER, VOCABULARY, POSITIONS = 1024, 4096, 30522, 512
SPECIAL_TOKENS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
BENCH_WORDS = """time year people way day man thing woman life child world school state family student group country
    problem hand part place case week company system program question work number night point home water room mother
    area money story fact month lot right study book eye job word business issue side kind head house service friend
    father power hour game line end member law""".split()


def tensor_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    tables = {"word": VOCABULARY, "position": POSITIONS, "token_type": 2}
    shapes: dict[str, tuple[int, ...]] = {
        f"embeddings.{name}_embeddings.weight": (rows, HIDDEN) for name, rows in tables.items()
    }
    layer: dict[str, tuple[int, ...]] = {
        **{f"attention.self.{name}": (HIDDEN, HIDDEN) for name in ["query", "key", "value"]},
        "attention.output.dense": (HIDDEN, HIDDEN),
        "attention.output.LayerNorm": (HIDDEN,),
        "intermediate.dense": (INNER, HIDDEN),
        "output.dense": (HIDDEN, INNER),
        "output.LayerNorm": (HIDDEN,),
    }
    modules = {f"encoder.layer.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    for name, shape in (modules | {"embeddings.LayerNorm": (HIDDEN,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def write_weights(folder: Path, layers: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    tensors = {}
    for name, shape in tensor_shapes(layers).items():
        noise = torch.randn(shape, device=device)
        tensors[name] = (1 + 0.1 * noise if name.endswith("LayerNorm.weight") else 0.02 * noise).bfloat16().cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def word_tokenizer() -> Tokenizer:
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = [*SPECIAL_TOKENS.values(), *characters, *(f"##{it}" for it in characters), *BENCH_WORDS]
    tokens += [f"t{index}" for index in range(len(tokens), VOCABULARY)]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(*((it, tokens.index(it)) for it in ["[SEP]", "[CLS]"]))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    return tokenizer


def settings(layers: int) -> dict[str, Any]:
    """By the name of each file."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    return {
        "config.json": {
            "architectures": ["BertModel"],
            "model_type": "bert",
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_attention_heads": 16,
            "num_hidden_layers": layers,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": POSITIONS,
            "type_vocab_size": 2,
            "position_embedding_type": "absolute",
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-12,
            "pad_token_id": 0,
            "torch_dtype": "bfloat16",
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": POSITIONS,
            **SPECIAL_TOKENS,
        },
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": POSITIONS, "do_lower_case": False},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=24)
    args = parser.parse_args()
    for name, value in settings(args.layers).items():
        (args.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (args.folder / name).write_text(json.dumps(value, indent=2))
    word_tokenizer().save(str(args.folder / "tokenizer.json"))
    write_weights(args.folder, args.layers)


if __name__ == "__main__":
    main()
