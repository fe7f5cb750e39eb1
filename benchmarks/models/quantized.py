"""onnxruntime's quantisers, with their defaults."""

from pathlib import Path
from types import SimpleNamespace

import onnx
from onnxruntime.quantization import quantize_dynamic, quantize_static

from benchmarks.models import Call


def dynamic(path: Path, original: Path) -> None:
    quantize_dynamic(_load(original), path)


def static(path: Path, original: Path) -> None:
    samples = (Call(original.name).inputs(seed) for seed in range(4))
    quantize_static(_load(original), path, SimpleNamespace(get_next=lambda: next(samples, None)))


def _load(path: Path) -> onnx.ModelProto:
    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantisers transpose weights, and then trip over their declared shapes.
    return model
