"""LiteRT's interpreter with its default delegate, XNNPACK."""

import os
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.harness.prepared import Prepared
from benchmarks.models import Call


def model(call: Call, folder: Path) -> Prepared:
    interpreter = Interpreter(str(folder / call.file), num_threads=int(os.environ["OMP_NUM_THREADS"]))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    (pixels,) = call.inputs().values()

    def run() -> np.ndarray:
        interpreter.set_tensor(source["index"], pixels)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return Prepared(run)


def answers(file: Path) -> Prepared:
    """Random inputs, and the outputs of the reference kernels."""
    interpreter = Interpreter(str(file), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    rng, inputs = np.random.default_rng(0), []
    for port in interpreter.get_input_details():
        dtype, shape = np.dtype(port["dtype"]), port["shape"]
        drawn = (
            rng.random(shape) if dtype.kind == "f" else rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape)
        )
        inputs.append(np.asarray(drawn, dtype))
        interpreter.set_tensor(port["index"], inputs[-1])
    interpreter.invoke()
    outputs = [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
    return Prepared(lambda: (inputs, outputs), tuple)
