"""What a folder from fill_config.py needs to take images: special tokens, a chat template and a processor."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

TEMPLATE = (
    "{% for message in messages %}{% if message['content'] is string %}{{ message['content'] }} {% else %}"
    "{% for part in message['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }} {% else %}MARKER"
    "{% endif %}{% endfor %}{% endif %}{% endfor %}"
)


@dataclass(frozen=True)
class ImageFiles:
    # The text of each token whose id config.json has under NAME_id.
    tokens: dict[str, str]
    # What the chat template writes for an image.
    marker: str
    # The processor's files, by name.
    files: dict[str, Json]

    def write(self, folder: Path) -> None:
        """The folder has its tokenizer already."""
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", self.marker))
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        del settings["chat_template"]
        settings |= {"extra_special_tokens": self.tokens, "pad_token": "<|end|>"}
        for name, contents in (self.files | {"tokenizer_config.json": settings}).items():
            (folder / name).write_text(json.dumps(contents))


QWEN_PATCHES: Json = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN = ImageFiles(
    {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "preprocessor_config.json": QWEN_PATCHES
        | {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
        },
        # transformers builds no processor without this.
        "video_preprocessor_config.json": QWEN_PATCHES
        | {"video_processor_type": "Qwen3VLVideoProcessor", "size": {"shortest_edge": 4096, "longest_edge": 3 * 2**23}},
    },
)
GEMMA4 = ImageFiles(
    {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "video_token": "<|video|>",
    },
    "<|image|>",
    {
        "processor_config.json": {
            "processor_class": "Gemma4Processor",
            "image_processor": {"image_processor_type": "Gemma4ImageProcessor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        }
    },
)
BY_MODEL_TYPE = {"qwen3_5": QWEN, "qwen3_5_moe": QWEN, "gemma4": GEMMA4}
