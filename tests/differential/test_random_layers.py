"""ONNX's larger operators against onnxruntime. DIFFERENTIAL_CALLS and DIFFERENTIAL_SEED vary the calls."""

import os
import zlib
from itertools import product

import numpy as np
import pytest

from support.engines import run
from support.random_layers import LAYERS, Draw
from support.runtimes import Refusal, needs_runtimes
from tensorops.ops import catalogue
from tensorops.ops.dialects.onnx.common import within_rounding
from tensorops.ops.graphs.calls import op_call
from tensorops.schemas.requests import OpRequest
from tensorops.schemas.tensors import Tensor

CALLS_PER_OP = -(-int(os.environ.get("DIFFERENTIAL_CALLS", 2000)) // len(LAYERS))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))


def test_every_op_that_claims_these_checks_has_them():
    claiming = {name for name, op in catalogue.OPS.items() if op.evidence == within_rounding.defaults["evidence"]}
    assert claiming == {f"onnx.{name}" for name in LAYERS}


def read(given):
    return Tensor.of(np.asarray(given))


def complaint(ours, theirs):
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"ours is {ours.dtype}{ours.shape}, theirs {theirs.dtype}{theirs.shape}"
    agrees = np.isclose(ours, theirs, 1e-4, 1e-4, equal_nan=True) if ours.dtype.kind == "f" else ours == theirs
    return None if agrees.all() else f"ours {ours[~agrees][:3]}, theirs {theirs[~agrees][:3]}"


@needs_runtimes
@pytest.mark.parametrize("name", LAYERS)
def test_onnxruntime_agrees(tuned, runtimes, name):
    op, complaints, refusals = catalogue.find(f"onnx.{name}"), [], []
    for number in range(CALLS_PER_OP):
        inputs, attrs, count = LAYERS[name](Draw(np.random.default_rng([SEED, zlib.crc32(name.encode()), number])))
        inputs = [None if x is None else np.asarray(x) for x in inputs]
        theirs = [runtimes.run(op.name, inputs, {**attrs, "results": count, "wanted": n}) for n in range(count)]
        if isinstance(theirs[0], Refusal):
            refusals.append(theirs[0].reason)
            continue
        attrs.pop("opset", None)
        request = OpRequest(inputs=inputs, attrs=attrs, outputs=[{}] * count)
        ours = [output.tensor.values for output in tuned.run(op_call(op, request, read, tuned.limits))]
        found = filter(None, (complaint(*pair) for pair in zip(ours, theirs, strict=True)))
        complaints += [(number, each, [x is not None and x.shape for x in inputs], attrs) for each in found]
    assert not complaints
    assert len(refusals) <= CALLS_PER_OP // 3, refusals[0]


@needs_runtimes
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transformation", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_ties_of_resize_fall_as_in_onnxruntime(tuned, runtimes, transformation, rounding):
    """In these modes, and at small sizes, onnxruntime allows for the error of its float32 coordinates."""
    attrs = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    for old, new in product((2, 6, 10, 14), range(1, 24)):
        inputs = [np.arange(old, dtype=np.float32), None, None, np.int64([new])]
        assert (
            run(tuned, "onnx.Resize", *inputs, **attrs).tolist() == runtimes.run("onnx.Resize", inputs, attrs).tolist()
        )
