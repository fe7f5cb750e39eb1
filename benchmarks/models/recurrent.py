"""Recurrent nets and scripted loops, by torch's older exporter, which keeps them as layers and loops."""

from pathlib import Path

import torch
from torch import nn

from benchmarks.models import Call


class _Tagger(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(layer.hidden_size * (1 + layer.bidirectional), 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(x)[0])


class _Unrolled(nn.Module):
    """A loop that appends to a list, and then one that ends on a condition."""

    def __init__(self) -> None:
        super().__init__()
        self.inward, self.onward = nn.Linear(128, 64), nn.Linear(64, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state, states = torch.zeros(x.size(0), 64), []
        for step in range(x.size(1)):
            state = torch.tanh(self.inward(x[:, step]) + self.onward(state))
            states.append(state)
        y = torch.stack(states, 1)
        while bool(y.abs().max() > 0.01):
            y = y / 2
        return y


def export(path: Path, kind: str) -> None:
    torch.manual_seed(0)
    if kind == "script":
        model = torch.jit.script(_Unrolled())
    else:
        model = _Tagger(getattr(nn, kind)(128, 256, 2, batch_first=True, bidirectional=kind == "LSTM"))
    example, free = torch.from_numpy(Call(path.name).inputs()["x"]), {"x": {0: "batch", 1: "steps"}}
    torch.onnx.export(model.eval(), (example,), path, input_names=["x"], dynamic_axes=free, dynamo=False)
