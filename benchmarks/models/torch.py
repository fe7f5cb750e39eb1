"""torch's exporter with its defaults, which put the weights in a second file."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from benchmarks.models import Call


def save(path: Path, model: nn.Module, outputs: Sequence[str] = ("logits",)) -> None:
    """The model takes its inputs in order. The batch is free, and so are the lengths of tokens and of a cache."""
    inputs = Call(path.name, 2, 5, 3).inputs()
    example, shapes = tuple(map(torch.from_numpy, inputs.values())), torch.export.ShapesCollection()
    for name, tensor in zip(inputs, example, strict=True):
        length = {2: torch.export.Dim.DYNAMIC} if name.startswith("past") else {}
        length |= {} if tensor.is_floating_point() else {1: torch.export.Dim.DYNAMIC}
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC} | length
    free = shapes.dynamic_shapes(model, example)
    torch.onnx.export(model.eval(), example, path, dynamic_shapes=free, input_names=list(inputs), output_names=outputs)


def three_layers(path: Path) -> None:
    torch.manual_seed(0)
    save(path, nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)))
