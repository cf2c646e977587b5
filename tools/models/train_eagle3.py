#!/usr/bin/env python3
"""Trains a small EAGLE-3 head for a Llama chat model, such as SmolLM2-135M-Instruct, on chats that it writes itself.

    train_eagle3.py MODEL_FOLDER OUT_FOLDER [--seconds 20]

OUT_FOLDER gets the head in the published layout, and `held_out.json`: prompts, as token ids, that it was not trained
on. The head is good enough to show that a server drafts correctly with it, not to serve real traffic.
The defaults need a GPU with 35 GB free. Needs torch, transformers and safetensors.
"""

import argparse
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from eagle3 import Head, default_taps, head_config, save
from self_chat import Chats, chat
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

PASSES = 3
LEARNING_RATE = 2e-3
WARM_UP_STEPS = 50
# Drafts are judged against greedy choices, so the head learns a sharper distribution than the model's.
TEACHER_TEMPERATURE = 0.5


class Trainer:
    def __init__(self, model: Any, config: dict[str, Any], chats: Chats, rows: Tensor, batch: int) -> None:
        """Only `rows` of the chats are trained on."""
        self.chats, self.rows, self.batch = chats, rows, batch
        self.embedding = model.model.embed_tokens
        counts = chats.tokens[rows][chats.answered[rows]].bincount(minlength=config["vocab_size"])
        self.token_ids = counts.topk(config["draft_vocab_size"]).indices.sort().values
        self.teacher = model.lm_head.weight[self.token_ids]
        # The taps' channels differ a thousandfold in size, and the first token's are larger still.
        self.tap_scale = chats.taps[rows[:batch], 1:].float().square().mean((0, 1)).rsqrt()
        self.head = Head(config)
        with torch.no_grad():
            self.head.lm_head.weight.copy_(self.teacher)
            self.head.norm.weight.copy_(model.model.norm.weight)

    def logits(self, rows: Tensor) -> Iterator[tuple[Tensor, slice]]:
        """For each pass, its logits from every position, and the tokens that it was fed."""
        length = self.chats.tokens.shape[1] - PASSES - 1
        states = self.head.fc(self.chats.taps[rows, :length] * self.tap_scale)
        passes: list[tuple[Tensor, Tensor]] = []
        for ahead in range(1, PASSES + 1):
            fed = slice(ahead, ahead + length)
            states = self.head(states, self.embedding(self.chats.tokens[rows, fed]), passes)
            yield self.head.lm_head(self.head.norm(states)), fed

    def loss(self, rows: Tensor) -> Tensor:
        total = torch.zeros(())
        for logits, fed in self.logits(rows):
            wanted = (self.chats.outputs[rows, fed] @ self.teacher.T / TEACHER_TEMPERATURE).float().softmax(-1)
            losses = cross_entropy(logits.float().flatten(0, 1), wanted.flatten(0, 1), reduction="none")
            counted = self.chats.answered[rows, 1:][:, fed].flatten()
            total = total + (losses * counted).sum() / counted.sum().clamp(min=1)
        return total / PASSES

    def train(self, seconds: float) -> int:
        """Returns the number of steps."""
        optimizer = torch.optim.AdamW(self.head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        began, steps = time.monotonic(), 0
        while (progress := (time.monotonic() - began) / seconds) < 1:
            steps += 1
            rate = LEARNING_RATE * min(1, steps / WARM_UP_STEPS) * (1 + math.cos(math.pi * progress)) / 2
            optimizer.param_groups[0]["lr"] = rate
            with self.precision():
                loss = self.loss(self.rows[torch.randint(len(self.rows), (self.batch,))])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return steps

    @torch.no_grad()
    def accuracy(self, rows: Tensor) -> list[float]:
        """For each pass, the share of answer tokens that it and the passes before it got right."""
        right, counted = torch.zeros(PASSES), torch.zeros(PASSES)
        for part in rows.split(self.batch):
            unbroken = torch.tensor(True)
            with self.precision():
                for index, (logits, fed) in enumerate(self.logits(part)):
                    answered = self.chats.answered[part, 1:][:, fed]
                    unbroken = unbroken & (self.token_ids[logits.argmax(-1)] == self.chats.tokens[part, 1:][:, fed])
                    right[index] += (unbroken & answered).sum()
                    counted[index] += answered.sum()
        return (right / counted).tolist()

    def precision(self) -> Any:
        return torch.autocast(self.rows.device.type, torch.bfloat16, enabled=self.teacher.dtype == torch.bfloat16)

    def weights(self) -> dict[str, Tensor]:
        return self.head.state_dict() | {"fc.weight": self.head.fc.weight * self.tap_scale}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=20, help="of training")
    parser.add_argument("--chats", type=int, default=4096)
    parser.add_argument("--held-out", type=int, default=512, help="of the chats")
    parser.add_argument("--length", type=int, default=260, help="tokens of a chat")
    parser.add_argument("--batch", type=int, default=32, help="chats of a training step")
    parser.add_argument("--draft-vocab-size", type=int, default=8192)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()
    began = time.monotonic()
    torch.manual_seed(0)
    # cuDNN plans attention anew for each length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    model.requires_grad_(False).to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    config = head_config(args.model, args.draft_vocab_size)
    torch.set_default_device(args.device)

    chats = chat(model, tokenizer, args.chats, args.length, default_taps(model.config.num_hidden_layers))
    prompts = chats.first_prompts()
    print(f"{int(chats.answered.sum())} tokens of answers after {time.monotonic() - began:.1f} s", flush=True)
    held_out = {tuple(prompt) for prompt in prompts[: args.held_out]}
    rows = torch.tensor([row for row, prompt in enumerate(prompts) if tuple(prompt) not in held_out])

    trainer = Trainer(model, config, chats, rows, args.batch)
    steps = trainer.train(args.seconds)
    save(args.out, config, trainer.weights(), trainer.token_ids)
    (args.out / "held_out.json").write_text(json.dumps(sorted(held_out)))
    shares = ", ".join(f"{share:.3f}" for share in trainer.accuracy(torch.arange(args.held_out)))
    print(f"{steps} steps; held-out tokens right up to each pass: {shares}; {time.monotonic() - began:.1f} s in all")


if __name__ == "__main__":
    main()
