"""onnxruntime's quantisers and optimisers, with their defaults."""

from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
from onnxruntime.quantization import QuantFormat, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.models import Call


def dynamic(path: Path, original: Path) -> None:
    quantize_dynamic(_load(original), path)


def static(path: Path, original: Path) -> None:
    samples = (Call(original.name).inputs(seed) for seed in range(4))
    quantize_static(_load(original), path, SimpleNamespace(get_next=lambda: next(samples, None)))


def four_bits(path: Path, original: Path, form: str) -> None:
    model = onnx.version_converter.convert_version(_load(original), 21)  # the first opset with int4
    model.ir_version = 10
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, quant_format=QuantFormat[form])
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def extended(path: Path, original: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(original, options)


def fused(path: Path, original: Path) -> None:
    optimize_model(str(original), "bert", opt_level=0).save_model_to_file(str(path))


def _load(path: Path) -> onnx.ModelProto:
    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantisers transpose weights, and then trip over their declared shapes.
    return model
