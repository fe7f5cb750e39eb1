"""OpenVINO on the CPU, tuned for latency. It is held to float32, where it would take bfloat16 if it could."""

import os
from pathlib import Path

import openvino

from benchmarks.harness.prepared import Prepared, first
from benchmarks.models import Call


def model(call: Call, folder: Path) -> Prepared:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"])}
    compiled = openvino.Core().compile_model(folder / call.file, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})
    return Prepared(call.on(lambda inputs: compiled(inputs).to_tuple()), first)
