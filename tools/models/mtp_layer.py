"""The multi-token prediction (MTP) layer of Qwen3.5, Qwen3-Next, Nemotron-H, DeepSeek and GLM.

`transformers` leaves it out of their models. It is the family's own text model with one layer of attention, behind a
projection of the token and the state.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

# How a checkpoint's names begin for what `MtpLayer` calls by the key.
QWEN_NAMES = {
    "token_norm.": "mtp.pre_fc_norm_embedding.",
    "state_norm.": "mtp.pre_fc_norm_hidden.",
    "projection.": "mtp.fc.",
    "model.": "mtp.",
}
NEMOTRON_NAMES = {
    "token_norm.": "mtp.layers.0.enorm.",
    "state_norm.": "mtp.layers.0.hnorm.",
    "projection.": "mtp.layers.0.eh_proj.",
    "model.norm_f.": "mtp.layers.1.final_layernorm.",
    "model.": "mtp.",
}
DEEPSEEK_NAMES = {
    "token_norm.": "enorm.",
    "state_norm.": "hnorm.",
    "projection.": "eh_proj.",
    "model.norm.": "shared_head.norm.",
    "model.layers.0.": "",
}


class MtpLayer(nn.Module):
    def __init__(self, target_config: Any) -> None:
        super().__init__()
        config = copy.deepcopy(target_config.get_text_config())
        is_nemotron = config.model_type == "nemotron_h"
        self.is_deepseek_like = config.model_type.startswith(("deepseek", "glm"))
        if is_nemotron:
            self.names = NEMOTRON_NAMES
            config.layers_block_type = ["full_attention", "moe"]
        elif self.is_deepseek_like:
            self.names = {own: f"model.layers.{config.num_hidden_layers}.{x}" for own, x in DEEPSEEK_NAMES.items()}
            config.num_hidden_layers, config.first_k_dense_replace = 1, 0
            config.mlp_layer_types, config.indexer_types = ["sparse"], ["full"]
        else:
            self.names = QWEN_NAMES
            config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.model = AutoModel.from_config(config, dtype=torch.float32)
        self.model.set_input_embeddings(nn.Identity())
        final_norm = self.model.norm_f if is_nemotron else self.model.norm
        self.token_norm, self.state_norm = copy.deepcopy(final_norm), copy.deepcopy(final_norm)
        self.projection = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def stored_name(self, name: str) -> str:
        return next(name.replace(own, stored, 1) for own, stored in self.names.items() if name.startswith(own))

    def forward(self, states: Tensor, embeddings: Tensor) -> Tensor:
        """`states` come after a final norm, the target's or its own, and so does the result."""
        if self.is_deepseek_like:
            embeddings = embeddings * (torch.arange(states.shape[1]) > 0)[:, None]
        joined = self.projection(torch.cat([self.token_norm(embeddings), self.state_norm(states)], -1))
        return self.model(inputs_embeds=joined, use_cache=False).last_hidden_state
