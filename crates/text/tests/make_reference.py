#!/usr/bin/env python3
"""Records in reference.json what transformers makes of some tokenizers, texts and chat templates.

Needs transformers. Run it again after changing the cases below.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
CORPUS = ["the quick brown fox, the lazy dog", "naïve café 1, 2, 3", "one  two\nthree"]
TEXTS = [*CORPUS, "", " leading", "trailing ", "🦀 and 日本語", "real \ufffd mark", "a</s>b <s> c"]

TOOL: dict[str, Any] = {"z": "a<b & 'é'", "a": [1, 2], "e": [{}, []], "n": None, "t": True, "s": '"\\\n\x01\x7f🦀'}
FLOATS = [1.0, 0.1, -2.5e-5, 1e-4, 1e15, 1e16, 1.5e300]
MESSAGES = [
    {"role": "system", "content": "  Be brief. "},
    {"role": "user", "content": "<b>{{ 1 + 1 }}</b> & 'é'", "name": "ann"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes."},
    {"role": "user", "content": "More\r\n"},
]
TEMPLATES = {
    "block whitespace": (
        "{% for m in messages %}\n  {% if m.role == 'user' %}\nU: {{ m.content }}\n  {% else %}\n"
        "  {{ m['role'] }}\n  {% endif %}\n{% endfor %}\n{% if add_generation_prompt %}A:{% endif %}\n"
    ),
    "line ends": "{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\nend\r\n",
    "special tokens": "{{ bos_token }}{{ messages[1].content + eos_token }}{{ pad_token }}|{{ unk_token }}",
    "headers": (
        "{%- set system = messages[0]['content'] | trim %}{%- set messages = messages[1:] %}{{- system }}"
        "{%- for m in messages %}{{- '<|' + m.role + '|>\\n\\n' + m.content | trim }}"
        "{%- if 'name' in m %}({{ m.name }}){% endif %}{%- endfor %}"
    ),
    "reasoning": (
        "{%- set ns = namespace(last=-1) %}{%- for m in messages[::-1] %}"
        "{%- if m.role == 'user' and not m.content.startswith('<tool') %}"
        "{%- set ns.last = messages | length - 1 - loop.index0 %}{% break %}{%- endif %}{%- endfor %}"
        "{{ ns.last }}{{ messages[2].content.split('</think>')[-1].lstrip('\\n') }}"
        "{%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
    ),
    "filters": (
        "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('|') }}"
        "{% for key, value in tools[0].items() %}{{ key.upper() }}{% endfor %}"
        "{{ messages[0].get('name', 'nobody') }}{{ messages[0].role.title() }}"
    ),
    "python values": "{{ documents }} {{ true }} {{ 1.0 }} {{ tools[0].a }} {{ ['a', none] }} {{ missing }}",
    "python floats": "{{ floats }} {{ floats[2] }} {{ {'a': floats} | string }}",
    "python tests": (
        "{{ documents is iterable }} {{ documents is defined }} {{ 'a' is sequence }} "
        "{{ tools[0] is sequence }} {{ 1 is sequence }} {{ tools is iterable }} {{ 'a' is iterable }}"
    ),
    "generation": (
        "generation %}{% for m in messages %}\n  {% generation %}\n{{ m.role }} \n"
        "  {%- endgeneration -%} \n;{% endfor %}"
    ),
    "tojson": "{{ tools[0] | tojson }} {{ floats | tojson }} {{ messages[1] | tojson }} {{ 'é' | tojson }}",
    "tojson options": (
        "{{ tools | tojson(indent=2) }} {{ tools | tojson(ensure_ascii=true, sort_keys=true) }} "
        "{{ tools | tojson(separators=(',', ':')) }} {{ tools[0].a | tojson(indent=0) }}"
    ),
}
VARIABLES: dict[str, Any] = {"tools": [TOOL], "floats": FLOATS, "enable_thinking": False}

LLAMA = {"tokenizer_class": "LlamaTokenizer"}
THINK = {"content": "<think>", "normalized": False, "special": False}
# A tokenizer, the model's type, and what tokenizer_config.json says beside the special tokens.
FOLDERS: list[tuple[str, str, dict[str, Any]]] = [
    ("byte_level", "llama", {"added_tokens_decoder": {"1000": {"content": "<x>", "special": True}, "300": THINK}}),
    ("byte_level", "llama", {"additional_special_tokens": ["<x>"], "pad_token": "<think>"}),
    ("sentencepiece", "mistral", {"added_tokens_decoder": {"400": {**THINK, "normalized": True}}}),
    ("sentencepiece", "mistral", {"added_tokens_decoder": {"2": {"content": "</s>", "rstrip": True, "special": True}}}),
    ("sentencepiece", "mistral", {**LLAMA, "legacy": False}),
    ("sentencepiece", "llama", {**LLAMA, "legacy": False}),
    ("sentencepiece", "llama", {**LLAMA, "legacy": True}),
    ("sentencepiece", "llama", {**LLAMA, "add_prefix_space": False}),
    ("sentencepiece", "llama", LLAMA),
]
FOLDER_TEXTS = ["the<think>the <think> <x>", "<s>the end</s>the </s> the", " the"]


def byte_level() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*CORPUS, "🦀🦁 日本"], trainer)
    return tokenizer


def sentencepiece() -> Tokenizer:
    """Llama 2's pipeline: a marker for spaces, one before the text, and bytes for the unknown."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("▁", "l"), ("o", "n")]
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehlnoté"]
    vocabulary = {piece: index for index, piece in enumerate(pieces + [a + b for a, b in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def metaspace() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=SPECIAL_TOKENS, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def word_level() -> Tokenizer:
    words = dict.fromkeys([*SPECIAL_TOKENS, *" ".join(CORPUS).split()])
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def wrap(tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def record_texts(tokenizer: PreTrainedTokenizerFast, texts: list[str], add_special_tokens: bool) -> list[Any]:
    records = []
    for text in texts:
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        plain = tokenizer.decode(ids, skip_special_tokens=True)
        records.append({"text": text, "ids": ids, "decoded": tokenizer.decode(ids), "plain": plain})
    return records


def record_tokenizer(tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    texts = record_texts(tokenizer, TEXTS, add_special_tokens=True)
    return {"file": json.loads(tokenizer.backend_tokenizer.to_str()), "texts": texts}


def record_template(source: str) -> dict[str, Any]:
    prompt = wrap(word_level()).apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True, **VARIABLES
    )
    return {"source": source, "prompt": prompt}


def record_folder(file: dict[str, Any], kind: str, model_type: str, settings: dict[str, Any]) -> dict[str, Any]:
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", **settings}
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": config}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {**files, "tokenizer.json": file}.items():
            Path(folder, name).write_text(json.dumps(content))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    return {"kind": kind, "files": files, "texts": record_texts(tokenizer, FOLDER_TEXTS, add_special_tokens=False)}


def main() -> None:
    kinds = [byte_level, sentencepiece, metaspace, word_level]
    tokenizers = {make.__name__: record_tokenizer(wrap(make())) for make in kinds}
    reference = {
        "tokenizers": tokenizers,
        "folders": [record_folder(tokenizers[folder[0]]["file"], *folder) for folder in FOLDERS],
        "messages": MESSAGES,
        "variables": VARIABLES,
        "templates": {name: record_template(source) for name, source in TEMPLATES.items()},
    }
    Path(__file__).with_name("reference.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
