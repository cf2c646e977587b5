"""Gives each server an adapter that PEFT makes for its multimodal model, and compares their answers about an image.

Takes the admin's key, and then pairs of a fixture's name and its server's address. Needs tools/models on its path.
"""

import base64
import io
import json
import sys
import tempfile
import urllib.request
from typing import Any

import make_image_fixtures as fixtures
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

IMAGE = (64, 48, 1)


def post(address: str, route: str, **fields: Any) -> Any:
    headers = {"content-type": "application/json", "authorization": f"Bearer {sys.argv[1]}"}
    request = urllib.request.Request(f"http://{address}/v1/{route}", json.dumps(fields).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def adapted(name: str) -> Any:
    """As after training on text alone: the tower is among the targets, and its factors still have their zeros."""
    model = AutoModelForImageTextToText.from_pretrained(fixtures.FIXTURES / name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=3, target_modules="all-linear"))
    for key, values in model.named_parameters():
        if "lora_B" in key and ("language_model.layers." in key or "text_model.layers." in key):
            torch.nn.init.normal_(values, std=0.2)
    return model.eval()


def error(address: str, model: str, steps: list[list[list[float]]]) -> float:
    file = io.BytesIO()
    fixtures.picture(*IMAGE).save(file, "PNG")
    content = [
        {"type": "text", "text": "Look at this with care.\n"},
        {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
        },
        {"type": "text", "text": "\nWhat is in it?"},
    ]
    options = {"max_tokens": len(steps), "temperature": 0, "ignore_eos": True, "logprobs": True}
    reply = post(address, "chat/completions", model=model, messages=[{"role": "user", "content": content}], **options)
    got = reply["choices"][0]["logprobs"]["content"]
    return max(abs(token["logprob"] - best[0][1]) for token, best in zip(got, steps, strict=True))


def main() -> None:
    torch.manual_seed(0)
    for name, address in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        model, fixture = adapted(name), next(it for it in fixtures.MODELS if it.tiny.name == name)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            post(address, "load_lora_adapter", lora_name="a", lora_path=folder)
        case, _ = fixtures.record_case([model.get_base_model()], fixtures.processor_of(fixture), [IMAGE])
        steps = case["steps"]
        # The base goes first, and leaves the image's features and its own pages in the caches.
        without, within = error(address, "base", steps), error(address, "a", steps)
        print(name, without, within)
        assert within < 1e-3 and without > 0.05
    print("OK")


main()
