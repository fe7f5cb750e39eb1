"""Records the real runtimes' answers for ops that have no other case, so that `make test` needs no runtime.

It rewrites tests/cases/recorded from fixed seeds. Once `.ci/check-runtimes` has installed the runtimes:

    PYTHONPATH=tests .venv/bin/python tests/differential/record_cases.py
"""

import base64
import json
import zlib
from itertools import islice

import numpy as np

from support.differential import judge
from support.engines import arrays, call_of, engine_with
from support.op_cases import RECORDED, all_cases
from support.random_calls import random_call
from support.runtimes import Refusal, Runtimes
from support.tensors import moderate
from tensorops.ops import catalogue
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import Unprocessable

SOURCES = {"tflite": "ai-edge-litert 2.4.1", "tosa": "tosa-tools 2026.11.0", "onnx": "onnxruntime 1.32.0"}
CASES_PER_OP, TRIES = 4, 3000
FROM_FEW = {f"tflite.{name}" for name in ("broadcast_args", "fill", "range", "split")}  # by their first operand
UNIFORM = {"tflite.fill", "tflite.zeros_like"}


def encoded(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "b64": base64.b64encode(array.tobytes()).decode()}


def draw(rng, op):
    """Inputs, attrs, and the options that the driver takes among the attrs."""
    if op.dialect == "onnx":  # Only an older opset's ops have no node test.
        x, opset = moderate(rng, DType.FLOAT32, (2, 3, 4)), int(op.name.partition("@")[2])
        return [x], {"axis": int(rng.integers(-3, 3))}, {"opset": opset}
    return *random_call(rng, op), {"resolver": "reference"} if op.dialect == "tflite" else {}


def answers(engine, runtimes, op):
    """Small random calls that the runtime accepts, whatever we answer, less those that hit a listed departure."""
    for number in range(TRIES):
        inputs, attrs, options = draw(np.random.default_rng([zlib.crc32(op.name.encode()), number]), op)
        if not (0 if op.name in FROM_FEW else 4) <= inputs[0].size <= 24:
            continue
        theirs = runtimes.run(op.name, inputs, attrs | options)
        if isinstance(theirs, Refusal) or theirs.size > 48 or len(np.unique(theirs)) < 2 - (op.name in UNIFORM):
            continue
        try:
            ours, *further = arrays(engine, call_of(engine, op.name, *inputs, **attrs))
        except Unprocessable as error:
            ours, further = error, []
        if judge(op, inputs, attrs, ours, theirs, options.get("resolver"))[0] != "departure":
            call = {"id": f"{op.name}/{number:04}", "op": op.name, "inputs": [*map(encoded, inputs)], "attrs": attrs}
            rest = [runtimes.run(op.name, inputs, attrs | options | {"wanted": n + 1}) for n in range(len(further))]
            yield {**call, "expect": {"outputs": [*map(encoded, [theirs, *rest])]}, "source": SOURCES[op.dialect]}


@np.errstate(all="ignore")
def main():
    for file in RECORDED.glob("*.jsonl"):
        file.unlink()
    engine, runtimes, covered = engine_with(backend="reference"), Runtimes(), {case.op for case in all_cases()}
    for op in catalogue.OPS.values():
        if op.dialect in SOURCES and op.name not in covered:
            with (RECORDED / f"{op.dialect}.jsonl").open("a") as file:
                for case in islice(answers(engine, runtimes, op), CASES_PER_OP):
                    print(json.dumps(case, separators=(",", ":")), file=file)
    runtimes.close()


if __name__ == "__main__":
    main()
