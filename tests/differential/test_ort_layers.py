"""onnxruntime's own operators against it. DIFFERENTIAL_CALLS and DIFFERENTIAL_SEED vary the calls."""

import io
import os
import zlib

import numpy as np
import pytest

from support.engines import ProgramRunner
from support.packed_models import model_of, random_codes
from support.random_layers import Draw
from support.random_ort_layers import ORT_LAYERS
from support.runtimes import Refusal, needs_runtimes
from tensorops.ops import catalogue
from tensorops.ops.dialects import ort
from tensorops.ops.graphs.calls import op_call
from tensorops.ops.importers.onnx import definition_of
from tensorops.schemas.requests import OpRequest
from tensorops.schemas.tensors import Tensor

CALLS_PER_OP = -(-int(os.environ.get("DIFFERENTIAL_CALLS", 2000)) // 500)
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))


def test_every_op_has_these_checks():
    assert {op.name for op in ort.dialect.ops} == {f"ort.{name}" for name in ORT_LAYERS}


def agree(ours, theirs):
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    return np.allclose(ours, theirs, 1e-4, 1e-4) if ours.dtype.kind == "f" else np.array_equal(ours, theirs)


@needs_runtimes
@pytest.mark.parametrize("name", ORT_LAYERS)
def test_onnxruntime_agrees(tuned, runtimes, name):
    op, complaints = catalogue.find(f"ort.{name}"), []
    for number in range(CALLS_PER_OP):
        inputs, attrs, count = ORT_LAYERS[name](Draw(np.random.default_rng([SEED, zlib.crc32(name.encode()), number])))
        inputs = [None if x is None else np.asarray(x) for x in inputs]
        call = number, [x is not None and x.shape for x in inputs], attrs
        if isinstance(theirs := runtimes.run(op.name, inputs, {**attrs, "results": count}), Refusal):
            complaints.append((theirs.reason, *call))
            continue
        request = OpRequest(inputs=inputs, attrs=attrs, outputs=[{}] * count)
        ours = tuned.run(op_call(op, request, lambda x: Tensor.of(np.asarray(x)), tuned.limits))
        for result, output, expected in zip(op.results, ours, np.load(io.BytesIO(theirs)).values(), strict=False):
            if not agree(output.tensor.values, expected):
                complaints.append((result, *call))
    assert not complaints, "\n".join(map(str, complaints[:5]))


@needs_runtimes
@pytest.mark.parametrize(("name", "along", "axis"), [("int4", 0, 1), ("uint4", 1, 0), ("uint4", 0, 0)])
def test_gathering_from_4_bit_tensors(tuned, runtimes, name, along, axis):
    rng, picked = np.random.default_rng(0), np.int64([[3, -1], [20, 0]])
    scales = rng.random((3, 33) if axis == 0 else (35, 3), "f4")
    weights = {"q": random_codes(rng, name, 35, 33), "s": scales, "z": random_codes(rng, name, *scales.shape)}
    for operands in ("q, i, s", "q, i, s, z"):
        node = f"GatherBlockQuantized<block_size = 16, gather_axis = {along}, quantize_axis = {axis}>({operands})"
        model = model_of(f"(int64[2, 2] i) => (float[A, B, C] y) {{ y = com.microsoft.{node} }}", **weights)
        (ours,) = ProgramRunner(tuned, **definition_of(content := model.SerializeToString(), {}, tuned.limits))(
            i=picked
        )
        np.testing.assert_array_equal(ours, runtimes.run_model(content, [picked]), strict=True)
