"""Has a Llama model write both sides of many chats at once, and keeps its hidden states.

Questions are sampled and answers are greedy. Every chat starts with the same tokens and runs to the same length,
so a step needs neither padding nor a mask.
"""

from dataclasses import dataclass
from typing import Any

import torch
from eagle3 import project
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

QUESTION_TOKENS_MAX = 48
# Leaves out the tail of nonsense that a small model has.
QUESTION_TOP_K = 200


@dataclass
class Chats:
    # [chats, length]
    tokens: Tensor
    # [chats, length]: whether the model chose the token as part of an answer.
    answered: Tensor
    # [chats, length, taps * hidden]
    taps: Tensor
    # [chats, length, hidden], after the final norm.
    outputs: Tensor

    def first_prompts(self) -> list[list[int]]:
        """Each chat up to its first answer."""
        lengths = self.answered.int().argmax(1).tolist()
        return [tokens[:length] for tokens, length in zip(self.tokens.tolist(), lengths, strict=True)]


class Turns:
    """Steers each chat through a script of template tokens, which has a slot for a question and one for an answer."""

    def __init__(self, tokenizer: Any, count: int) -> None:
        marked = [{"role": role, "content": "\0"} for role in ("user", "assistant", "user")]
        parts = tokenizer.apply_chat_template(marked, tokenize=False).split("\0")[:3]
        opening, to_answer, to_question = (tokenizer.encode(part, add_special_tokens=False) for part in parts)
        self.script = torch.tensor([*opening, 0, *to_answer, 0, *to_question])
        self.question, self.answer = len(opening), len(opening) + 1 + len(to_answer)
        self.end_of_turn = to_answer[0]
        self.place = torch.ones(count, dtype=torch.long)
        self.question_tokens = torch.zeros(count, dtype=torch.long)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each chat's next token, and whether it belongs to an answer."""
        asks, answers = self.place == self.question, self.place == self.answer
        top = logits.topk(QUESTION_TOP_K)
        drawn = (top.values.float() - torch.empty(top.values.shape).exponential_().log()).argmax(1, keepdim=True)
        self.question_tokens = (self.question_tokens + 1) * asks
        question = top.indices.gather(1, drawn)[:, 0]
        question = question.masked_fill(self.question_tokens > QUESTION_TOKENS_MAX, self.end_of_turn)
        tokens = torch.where(asks, question, torch.where(answers, top.indices[:, 0], self.script[self.place]))
        # The token that ends a turn is also the first of the script after it.
        self.place += torch.where(asks | answers, 2 * (tokens == self.end_of_turn), 1)
        self.place.masked_fill_(self.place == len(self.script), self.question)
        return tokens, answers


@torch.no_grad()
def chat(model: Any, tokenizer: Any, count: int, length: int, taps: list[int]) -> Chats:
    """Tensors are made on the default device, which must be the model's."""
    config, decoder, dtype = model.config, model.model, model.dtype
    kv_heads, hidden = config.num_key_value_heads, config.hidden_size
    # The cache of `transformers` is copied whole at each step, which would take most of the time.
    cache = torch.empty(len(decoder.layers), 2, count, kv_heads, length, config.head_dim, dtype=dtype)
    turns = Turns(tokenizer, count)
    chats = Chats(
        tokens=turns.script[0].repeat(count, length),
        answered=torch.zeros(count, length, dtype=torch.bool),
        taps=torch.empty(count, length, len(taps) * hidden, dtype=dtype),
        outputs=torch.empty(count, length, hidden, dtype=dtype),
    )
    for at in range(length):
        x = decoder.embed_tokens(chats.tokens[:, at, None])
        angles = decoder.rotary_emb(x, torch.full((1, 1), at))
        inputs = []
        for layer, (keys, values) in zip(decoder.layers, cache, strict=True):
            inputs.append(x[:, 0])
            q, keys[:, :, at, None], values[:, :, at, None] = project(layer.self_attn, layer.input_layernorm(x), angles)
            # The heads that share keys stand where the tokens of a query would.
            q = q.reshape(count, kv_heads, -1, config.head_dim)
            attended = scaled_dot_product_attention(q, keys[:, :, : at + 1], values[:, :, : at + 1])
            x = x + layer.self_attn.o_proj(attended.reshape(count, 1, -1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        chats.taps[:, at] = torch.cat([inputs[tap] for tap in taps], 1)
        chats.outputs[:, at] = output = decoder.norm(x[:, 0])
        if at + 1 < length:
            chats.tokens[:, at + 1], chats.answered[:, at + 1] = turns.choose(model.lm_head(output))
    return chats
