"""Compares routed experts and processed log-probabilities with those of `transformers`.

Takes pairs of a model's folder and the address of a server that reports both for it.
"""

import base64
import io
import json
import sys
import urllib.request
from typing import Any

import numpy as np
import torch
import transformers

PROMPT = [(37 * index + 11) % 250 + 3 for index in range(45)]
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
PROCESSORS = [
    transformers.RepetitionPenaltyLogitsProcessor(SAMPLING["repetition_penalty"]),
    transformers.TemperatureLogitsWarper(SAMPLING["temperature"]),
    transformers.TopKLogitsWarper(SAMPLING["top_k"]),
    transformers.TopPLogitsWarper(SAMPLING["top_p"]),
]


def post(address: str, route: str, **fields: Any) -> str:
    body = {"max_tokens": 12, "seed": 3, "ignore_eos": True, "return_token_ids": True, **SAMPLING, **fields}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"http://{address}/v1/{route}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


def experts(choice: Any) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def streamed_experts(events: str) -> np.ndarray:
    data = [line.removeprefix("data: ") for line in events.splitlines() if line.startswith("data: {")]
    return np.concatenate([experts(json.loads(event)["choices"][0]) for event in data])


def forward(model: Any, tokens: list[int]) -> tuple[torch.Tensor, np.ndarray]:
    """The logits, and what each layer's experts were called with, for every token but the last."""
    config = model.config.get_text_config()
    routed = np.zeros((len(tokens) - 1, config.num_hidden_layers, config.num_experts_per_tok), np.uint8)

    def record(layer: int) -> Any:
        def hook(_: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            routed[:, layer] = inputs[1].numpy()

        return hook

    modules = [(name.split("."), module) for name, module in model.named_modules() if name.endswith(".mlp.experts")]
    hooks = [module.register_forward_pre_hook(record(int(path[-3]))) for path, module in modules]
    logits = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, routed


def assert_same_experts(got: np.ndarray, want: np.ndarray) -> None:
    """Some families of `transformers` leave a token's experts in no order."""
    assert got.dtype == np.uint8 and want.any()
    np.testing.assert_array_equal(np.sort(got), np.sort(want))


def check(folder: str, address: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for choice in json.loads(post(address, "completions", prompt=PROMPT, n=2, logprobs=0))["choices"]:
        tokens = PROMPT + choice["token_ids"]
        logits, routed = forward(model, tokens)
        assert_same_experts(experts(choice), routed)
        if model.config.model_type == "qwen3_moe":
            np.testing.assert_array_equal(experts(choice), routed)
        for at, got in enumerate(choice["logprobs"]["token_logprobs"], len(PROMPT)):
            scores = logits[None, at - 1]
            for processor in PROCESSORS:
                scores = processor(torch.tensor([tokens[:at]]), scores)
            want = scores.log_softmax(-1)[0, tokens[at]].item()
            assert abs(got - want) < 1e-3, (folder, at, got, want)

    start = {"prompt": PROMPT, "routed_experts_prompt_start": 20}
    choice = json.loads(post(address, "completions", **start))["choices"][0]
    assert_same_experts(experts(choice), forward(model, PROMPT + choice["token_ids"])[1][20:])
    np.testing.assert_array_equal(streamed_experts(post(address, "completions", stream=True, **start)), experts(choice))

    messages = [{"role": "user", "content": "Hi"}]
    reply = json.loads(post(address, "chat/completions", messages=messages))
    choice = reply["choices"][0]
    assert_same_experts(experts(choice), forward(model, reply["prompt_token_ids"] + choice["token_ids"])[1])
    events = post(address, "chat/completions", messages=messages, stream=True, return_token_ids=False)
    np.testing.assert_array_equal(streamed_experts(events), experts(choice))


if __name__ == "__main__":
    with torch.no_grad():
        for folder, address in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            check(folder, address)
    print("\nOK")
