#!/usr/bin/env python3
"""Makes the tiny multimodal models in tests/fixtures/images, and records what `transformers` computes for them.

    make_image_fixtures.py [NAME ...]
    make_image_fixtures.py --model FOLDER

It makes the named references, or all of them. `smolvlm-256m` is the published checkpoint, and `sizes` has the
counts of tokens under published processors' settings. --model records a folder from fill_config.py instead.
Needs torch, torchvision, pillow, transformers, tokenizers and safetensors.
"""

import argparse
import copy
import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_folders import write_json, write_tiny
from tiny_models import GEMMA4, QWEN3_5, VOCAB_SIZE, Json, Tiny, delta_net, layer_types, multimodal, shape
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.gemma4_unified import modeling_gemma4_unified

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "images"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 8
TOP_TOKENS = 3
DTYPES = [torch.float32, torch.bfloat16]
HIDDEN = 32
# A width, a height and a seed for each image of each prompt.
TINY_CASES = [[(64, 48, 1)], [(37, 150, 2)], [(5, 3, 3)], [(333, 41, 4), (96, 96, 5)]]
SMOLVLM_CASES = [[(900, 200, 1)], [(300, 700, 2)], [(640, 480, 3)]]
SHAPE_CASES = [[(1000, 1000, 1)], [(300, 700, 2)], [(900, 200, 3)], [(64, 48, 4)]]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}MARKER{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Multimodal:
    tiny: Tiny
    # Added to the vocabulary: the placeholder first, and then what goes before and after it.
    tokens: list[str]
    # What the chat template writes for an image.
    marker: str
    # The class of the image processor, and its settings.
    processor: str
    settings: Json


TEXT: Json = {"vocab_size": VOCAB_SIZE + 16, "max_position_embeddings": 4096, "pad_token_id": 0}
VIT: Json = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_VIT: Json = {
    "hidden_size": 16,
    "intermediate_size": 40,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 36,
    "out_hidden_size": HIDDEN,
}
QWEN_SETTINGS: Json = {
    "patch_size": 4,
    "size": {"shortest_edge": 256, "longest_edge": 4096},
    "image_mean": [0.48, 0.46, 0.41],
    "image_std": [0.27, 0.26, 0.28],
}
GEMMA4_VIT: Json = VIT | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 210}
IDS: Json = {"image_token_id": VOCAB_SIZE, "boi_token_id": VOCAB_SIZE + 1, "eoi_token_id": VOCAB_SIZE + 2}


def qwen(name: str, family: str, model_type: str, text: Json, vision: Json) -> Multimodal:
    ids = {"image_token_id": VOCAB_SIZE, "vision_start_token_id": VOCAB_SIZE + 1, "vision_end_token_id": VOCAB_SIZE + 2}
    wrapper = multimodal(family, model_type, QWEN_VIT | vision) | ids | {"tie_word_embeddings": False}
    tiny = Tiny(name, family, shape(HIDDEN, 2, 1, 40) | text | TEXT, model_type=f"{model_type}_text", wrapper=wrapper)
    tokens = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return Multimodal(tiny, tokens, marker, "Qwen2VLImageProcessor", QWEN_SETTINGS)


def gemma4(name: str, text: Json, vision: Json, family: str = "Gemma4", model_type: str = "gemma4") -> Multimodal:
    text = (
        shape(HIDDEN, 2, 1, 40) | GEMMA4 | layer_types("SFSF") | {"head_dim": 16, "global_head_dim": 32} | text | TEXT
    )
    wrapper = multimodal(family, model_type, vision) | IDS
    tiny = Tiny(name, family, text | {"sliding_window": 21}, model_type=f"{model_type}_text", wrapper=wrapper)
    settings = {"patch_size": 2, "max_soft_tokens": 70}
    return Multimodal(tiny, ["<|image|>", "<|image>", "<image|>"], "<|image|>", f"{family}ImageProcessor", settings)


QWEN3_VL: Json = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "rope_theta": 100,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [8, 4, 4]},
}
MODELS = [
    Multimodal(
        Tiny(
            "smolvlm",
            "Idefics3",
            shape(HIDDEN, 2, 1, 40) | TEXT,
            model_type="llama",
            wrapper=multimodal("Idefics3", "idefics3", VIT | {"image_size": 32, "patch_size": 4})
            | {"image_token_id": VOCAB_SIZE, "scale_factor": 2, "tie_word_embeddings": False, "pad_token_id": 0},
        ),
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "<image>",
        "Idefics3ImageProcessor",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    qwen("qwen3-vl", "Qwen3VL", "qwen3_vl", QWEN3_VL, {"deepstack_visual_indexes": [0, 1]}),
    qwen(
        "qwen3-vl-moe",
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        QWEN3_VL | {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        {"depth": 2, "deepstack_visual_indexes": [0]},
    ),
    qwen(
        "qwen3.5",
        "Qwen3_5",
        "qwen3_5",
        QWEN3_5 | delta_net(1, 32, 2, 32) | {"full_attention_interval": 2},
        {"depth": 2},
    ),
    Multimodal(
        Tiny(
            "gemma3",
            "Gemma3",
            shape(HIDDEN, 2, 1, 40)
            | TEXT
            | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 23, "sliding_window_pattern": 2}
            | {"num_hidden_layers": 4},
            model_type="gemma3_text",
            wrapper=multimodal("Gemma3", "gemma3", VIT | {"image_size": 48, "patch_size": 4, "vision_use_head": False})
            | {name.replace("_id", "_index"): token for name, token in IDS.items()}
            | {"mm_tokens_per_image": 36},
        ),
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        "Gemma3ImageProcessor",
        {"size": {"height": 48, "width": 48}},
    ),
    gemma4("gemma4", {"use_bidirectional_attention": "vision"}, GEMMA4_VIT | {"standardize": True}),
    gemma4(
        "gemma4-small",
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": TEXT["vocab_size"], "num_kv_shared_layers": 2},
        GEMMA4_VIT | {"use_clipped_linears": True},
    ),
    gemma4(
        "gemma4-unified",
        {},
        {"patch_size": 2, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 80},
        "Gemma4Unified",
        "gemma4_unified",
    ),
]


def picture(width: int, height: int, seed: int) -> Image.Image:
    """Ramps under a checkerboard. The tests draw the same."""
    y, x, channel = np.ogrid[:height, :width, :3]
    ramp = (x * 200 // width * (channel + seed) + y * 200 // height * (3 - channel) + 40 * seed) % 384
    squares = (x * 5 // width + y * 3 // height + channel) % 2
    return Image.fromarray((abs(ramp - 192) + 63 * squares).astype(np.uint8))


def adjust_weights(folder: Path, vision: Json, rng: torch.Generator) -> None:
    """Adds Gemma 4's bounds, tight enough to matter, and its standardization."""
    weights = load_file(folder / "model.safetensors")
    for name in sorted(weights):
        if vision.get("use_clipped_linears") and name.endswith(".linear.weight"):
            for bound in ["input_min", "input_max", "output_min", "output_max"]:
                size = 1 + torch.rand((), generator=rng)
                weights[name.replace("linear.weight", bound)] = (-size if "min" in bound else size).bfloat16()
    if vision.get("standardize"):
        noise = torch.randn(2, vision["hidden_size"], generator=rng)
        weights["model.vision_tower.std_bias"] = (2 * noise[0]).bfloat16()
        weights["model.vision_tower.std_scale"] = (1 + 0.25 * noise[1]).bfloat16()
    for name, weight in weights.items():
        # A convolution sums over a whole patch.
        if weight.dim() > 3:
            weights[name] = weight * (weight.shape[-1] / weight[0].numel()) ** 0.5
        # Qwen3-VL's experts are published with a column for each output.
        if "mlp.experts." in name and weight.shape[1 if "down" in name else 2] == HIDDEN:
            weights[name] = weight.transpose(1, 2).contiguous()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def write_model(model: Multimodal) -> None:
    folder, wrapper = FIXTURES / model.tiny.name, model.tiny.wrapper or {}
    rng = torch.Generator().manual_seed(zlib.crc32(model.tiny.name.encode()))
    write_tiny(folder, model.tiny, rng)
    adjust_weights(folder, wrapper["vision_config"], rng)
    plain = Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain.add_special_tokens(model.tokens)
    plain.save(str(folder / "tokenizer.json"), pretty=False)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    template = TEMPLATE.replace("MARKER", model.marker)
    write_json(folder / "tokenizer_config.json", config | {"chat_template": template})

    settings = model.settings | {"image_processor_type": model.processor}
    if model.tiny.family.startswith("Gemma4"):
        write_json(folder / "processor_config.json", {"image_processor": settings})
    else:
        write_json(folder / "preprocessor_config.json", settings)


def processor_of(model: Multimodal) -> Any:
    folder, wrapper = FIXTURES / model.tiny.name, model.tiny.wrapper or {}
    images = getattr(transformers, model.processor)(**model.settings)
    template = TEMPLATE.replace("MARKER", model.marker)
    names = dict(zip(["image_token", "boi_token", "eoi_token"], model.tokens, strict=False))
    if model.tiny.family.startswith("Gemma4"):
        # Its processor insists on these, even with no audio.
        names |= {name: f"<{name}>" for name in ["audio_token", "boa_token", "eoa_token"]}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=names, pad_token="<|endoftext|>")
    parts = {"image_processor": images, "tokenizer": tokenizer, "chat_template": template}
    match model.tiny.family:
        case "Idefics3":
            return transformers.Idefics3Processor(**parts, image_seq_len=16)
        case "Gemma3":
            return transformers.Gemma3Processor(**parts, image_seq_length=wrapper["mm_tokens_per_image"])
        case "Gemma4" | "Gemma4Unified" as family:
            kinds = ["Processor", "AudioFeatureExtractor", "VideoProcessor"]
            processor, audio, video = (getattr(transformers, family + kind) for kind in kinds)
            return processor(**parts, feature_extractor=audio(), video_processor=video())
    return transformers.Qwen3VLProcessor(**parts, video_processor=transformers.Qwen3VLVideoProcessor())


def answer(model: Any, inputs: Any, forced: list[int] | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities at each step of a greedy or `forced` answer, and the placeholders' embeddings."""
    inputs, embedded = copy.deepcopy(inputs).to(model.device, dtype=model.dtype), []
    prompt = inputs["input_ids"][0]
    decoder = getattr(model.model, "language_model", None) or model.model.text_model
    with decoder.register_forward_pre_hook(lambda _, __, x: embedded.append(x["inputs_embeds"]), with_kwargs=True):
        output = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
            prefix_allowed_tokens_fn=(lambda _, tokens: [forced[len(tokens) - len(prompt)]]) if forced else None,
        )
    embeddings = embedded[0][0, prompt == model.config.image_token_id]
    return torch.cat(output.logits).float().log_softmax(-1).cpu(), embeddings.float().cpu()


def record_case(models: list[Any], processor: Any, images: list[tuple[int, int, int]]) -> tuple[Json, torch.Tensor]:
    """`models` are one in float32 and, for a reference that a GPU is held to, the same in bf16."""
    content: list[Json] = [{"type": "text", "text": "Look at this with care.\n"}]
    for _ in images:
        content += [{"type": "image"}, {"type": "text", "text": "\nWhat is in it?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [[picture(*image) for image in images]]
    inputs = processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")
    exact, embeddings = answer(models[0], inputs)
    best = exact.topk(TOP_TOKENS)
    steps = [
        [[token, round(logprob, 5)] for token, logprob in zip(tokens, logprobs, strict=True)]
        for tokens, logprobs in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
    case = {"images": images, "text": text, "prompt": inputs["input_ids"][0].tolist(), "steps": steps}
    for model in models[1:]:
        rounded, rounded_embeddings = answer(model, inputs, best.indices[:, 0].tolist())
        errors = (rounded.gather(1, best.indices) - best.values).abs()
        case["bf16"] = {
            "logprobs": {"mean": round(errors.mean().item(), 6), "max": round(errors.max().item(), 6)},
            "embeddings": round(((rounded_embeddings - embeddings).norm() / embeddings.norm()).item(), 6),
        }
    return case, embeddings


def write_rows(path: Path, rows: list[Json]) -> None:
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    path.write_text(f"[\n{lines}\n]\n")


def load(source: str | Path, dtype: torch.dtype) -> Any:
    model, loading = AutoModelForImageTextToText.from_pretrained(source, dtype=dtype, output_loading_info=True)
    assert not loading["missing_keys"], loading
    return model


def record(name: str, models: list[Any], processor: Any, cases: list[list[tuple[int, int, int]]]) -> None:
    write_rows(FIXTURES / f"{name}.json", [record_case(models, processor, images)[0] for images in cases])


def record_shape(folder: Path) -> None:
    """For a folder from fill_config.py. The reference and the embeddings of each case are written into it."""
    # Otherwise the patches' convolution would round float32 to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    models = [load(folder, dtype).to("cuda" if torch.cuda.is_available() else "cpu") for dtype in DTYPES]
    processor, rows = AutoProcessor.from_pretrained(folder), []
    for index, images in enumerate(SHAPE_CASES):
        case, embeddings = record_case(models, processor, images)
        embeddings.numpy().tofile(folder / f"embeddings-{index}.f32")
        rows.append(case)
    write_rows(folder / f"{folder.name}.json", rows)


def record_sizes() -> None:
    rng = random.Random(0)
    sizes = [(1, 1), (48, 80), (112, 16), (1000, 1000), (1920, 1080), (3024, 4032), (6000, 5000), (5000, 26), (9, 1700)]
    sizes += [(int(2 ** rng.uniform(4, 11)), int(2 ** rng.uniform(4, 11))) for _ in range(40)]
    smolvlm = transformers.Idefics3ImageProcessor(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    qwen3 = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 2**16, "longest_edge": 2**24})
    gemma = transformers.Gemma4ImageProcessor()
    rows = []
    for size in sizes:
        image = Image.new("RGB", size)
        rows.append(
            {
                "size": size,
                "smolvlm": 64 * len(smolvlm([[image]], resample=0)["pixel_values"][0]),
                "qwen": int(qwen3([image], resample=0)["image_grid_thw"].prod()) // 4,
                "gemma4": int(gemma([image])["num_soft_tokens_per_image"][0]),
            }
        )
    write_rows(FIXTURES / "sizes.json", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    if args.model:
        return record_shape(args.model)
    names = args.names or [*(model.tiny.name for model in MODELS), "smolvlm-256m", "sizes"]
    # The unified Gemma 4 documents the masks of any Gemma 4, but in transformers 5.17 its forward pass makes others.
    modeling_gemma4_unified.create_masks_for_generate = modeling_gemma4_unified.create_masks_for_vision_model
    for model in MODELS:
        if model.tiny.name in names:
            write_model(model)
            models = [load(FIXTURES / model.tiny.name, dtype) for dtype in DTYPES]
            record(model.tiny.name, models, processor_of(model), TINY_CASES)
    if "smolvlm-256m" in names:
        record("smolvlm-256m", [load(SMOLVLM, torch.float32)], AutoProcessor.from_pretrained(SMOLVLM), SMOLVLM_CASES)
    if "sizes" in names:
        record_sizes()


if __name__ == "__main__":
    main()
