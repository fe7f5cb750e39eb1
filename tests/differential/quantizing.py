"""Run in onnxruntime's environment: `quantizing.py FOLDER KIND...` writes KIND.onnx from float.onnx and samples.npz.

For qdq it also writes the ratios that onnxruntime's own debugging tools give, to ratios.json.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import QuantFormat, QuantType, qdq_loss_debug, quantize_dynamic, quantize_static

folder, *kinds = sys.argv[1:]
source = Path(folder, "float.onnx")
with np.load(Path(folder, "samples.npz")) as file:
    samples = [dict(zip(file, each, strict=True)) for each in zip(*file.values(), strict=True)]


class Reader(SimpleNamespace):
    def __init__(self):
        self.rest = iter(samples)

    def __iter__(self):
        return self.rest

    def get_next(self):
        return next(self.rest, None)


def activations(path):
    qdq_loss_debug.modify_model_output_intermediate_tensors(path, opened := path.with_suffix(".open.onnx"))
    return qdq_loss_debug.collect_activations(str(opened), Reader())


for kind in kinds:
    path = source.with_stem(kind)
    if kind == "qdq":
        quantize_static(source, path, Reader())
        matching = qdq_loss_debug.create_activation_matching(activations(path), activations(source))
        errors = qdq_loss_debug.compute_activation_error(matching)
        ratios = {name: float(each["xmodel_err"]) for name, each in errors.items()}
        path.with_name("ratios.json").write_text(json.dumps(ratios))
    elif kind == "qoperator":
        quantize_static(source, path, Reader(), QuantFormat.QOperator, per_channel=True, activation_type=QuantType.QUInt8)
    elif kind == "dynamic":
        quantize_dynamic(source, path, weight_type=QuantType.QUInt8)
    elif kind == "half":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)
    else:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        model = onnx.version_converter.convert_version(onnx.load(source), 21)  # the first opset with int4
        model.ir_version = 10
        form = {"4-bit": QuantFormat.QOperator, "4-bit qdq": QuantFormat.QDQ}[kind]
        (quantizer := MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, quant_format=form)).process()
        onnx.save(quantizer.model.model, path)
