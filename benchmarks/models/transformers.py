"""Models from transformers, with plain tensors as their inputs and outputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

from benchmarks.models.torch import save


class _Plain(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def encoder(path: Path, name: str) -> None:
    model = AutoModel.from_pretrained(name)
    model = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model
    save(path, _Plain(model, lambda model, *inputs: model(*inputs).last_hidden_state), ["last_hidden_state"])


def decoder(path: Path, name: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    presents = [f"present_{number}" for number in range(2 * model.config.num_hidden_layers)]
    save(path, _Plain(model, _step), ["logits", *presents])


def _step(model: Any, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
    cache = DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
    return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))
