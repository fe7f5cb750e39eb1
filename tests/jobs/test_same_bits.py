"""However a job is cut into chunks, its floats have the bits of a direct call."""

import numpy as np
import pytest
import zarr

from support.tensors import assert_same_bits
from tensorops import ops
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import DType
from tensorops.service.jobs.streaming.division import divide, with_sums_by_axis

slow = pytest.mark.slow


def check(bench, expr, x, chunks, kind):
    if chunks:
        zarr.create_array(bench.root / "x.zarr", data=x, chunks=chunks, compressors=None)
    request = {"expr": expr, "inputs": {"x": {"uri": "x.zarr"} if chunks else bench.saved("x.npy", x)}}
    stages = bench.plan_of(request).stages
    assert any(
        type(stage).__name__ == kind and any(len(stage.spans[axis]) > 1 for axis in stage.reduced) for stage in stages
    )
    expected = ops.evaluate(expr, x=x)
    for output, wanted in zip(bench.run(request), expected if isinstance(expected, tuple) else [expected], strict=True):
        assert_same_bits(output["data"], wanted)


@pytest.mark.parametrize(
    ("expr", "shape", "chunks", "kind"),
    [
        ("sum(x), mean(x), max(x)", (300_001,), None, "Sum"),
        ("sum(x, axis=0), count_nonzero(x > 0, axis=0)", (37, 30, 100), (1, 30, 100), "Sum"),
        ("sum(x, axis=0)", (2100, 70), (100, 70), "Sum"),
        ("permute_dims(x) @ x", (90_001, 2), None, "Product"),
        ("prod(1 + x / 100)", (30, 5001), None, "FloatProd"),
        ("histogram(x, [-4, 0, 1, 7], x * 3).hist", (100_001,), None, "FloatScatter"),
        pytest.param("sum(x, axis=0)", (2100, 300), (10, 300), "Sum", marks=slow),
        pytest.param("sum(x, axis=0), min(x, axis=0)", (1027, 900), (4, 900), "Sum", marks=slow),
        pytest.param("sum(x, axis=1)", (3, 100_001), (1, 7000), "Sum", marks=slow),
        pytest.param("var(x, axis=(0, 2)), nanmean(x)", (1500, 3, 70), None, "Sum", marks=slow),
        pytest.param("sum(x)", (2, 300_001), None, "Sum", marks=slow),
        pytest.param("softmax(x, axis=0)[:9]", (40_000, 5), None, "Sum", marks=slow),
        pytest.param("permute_dims(x) @ x", (35_000, 40), None, "Product", marks=slow),
        pytest.param("scatter_add(x[:3], arange(30000) % 3, x)", (30_000, 9), None, "FloatScatter", marks=slow),
    ],
)
@pytest.mark.parametrize("dtype", ["f8", pytest.param("f4", marks=slow)])
def test_a_cut_axis(bench, expr, shape, chunks, kind, dtype):
    check(bench, expr, np.random.default_rng(0).standard_normal(shape).astype(dtype), chunks, kind)


@pytest.mark.parametrize("chunks", [(365, 100, 100), (1, 2000, 2000), (24, 1000, 1000)])
@pytest.mark.parametrize("axes", [(0,), (1, 2), (0, 1, 2)])
def test_the_usual_chunks_are_summed_without_a_copy(chunks, axes):
    x = Value(Structural.INPUT, (), DType.FLOAT32, (365, 4000, 4000), {"name": "x"})
    stages = divide(with_sums_by_axis([prim.reduce("add", x, axes)]), {x: chunks}, 2**30)
    assert all(x not in stage.results for stage in stages)


def test_the_sign_of_a_largest_zero(bench):
    x = np.full(300_001, -0.0)
    x[0] = 0.0
    check(bench, "max(x), min(-x)", x, None, "Reduction")
