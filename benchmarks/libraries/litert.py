"""LiteRT's interpreter with its default delegate, XNNPACK."""

import os
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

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
