"""top_k, scatters and long sorts, against NumPy itself."""

from itertools import product

import numpy as np
import pytest

from support.engines import AVX2, arrays, call_of, compiling_engine, run
from support.random_graphs import LAYOUTS, fenced
from support.tensors import assert_same_bits, assert_same_values, moderate, random_bits
from tensorops.ops.backends.cpu.routines import scatter
from tensorops.ops.reference import sorting, structural
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import DType

SOME_DTYPES = [DType.FLOAT32, DType.BFLOAT16, DType.INT8]
DTYPES = [dtype if dtype in SOME_DTYPES else pytest.param(dtype, marks=pytest.mark.slow) for dtype in DType]


@pytest.fixture(scope="module", params=[None, pytest.param(AVX2, marks=pytest.mark.slow)], ids=["host", "avx2"])
def compiled(request):
    return compiling_engine(request.param)


@pytest.fixture(autouse=True)
def _results_behind_a_fence(monkeypatch):
    monkeypatch.setattr(buffers, "empty", fenced)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def in_descending_order(x, axis):
    backwards = np.flip(x.astype(np.float32) if DType.of(x.dtype).is_half else x, axis)
    return x.shape[axis] - 1 - np.flip(np.argsort(backwards, axis, stable=True), axis)


@pytest.mark.parametrize("dtype", DTYPES)
def test_top_k(compiled, reference, dtype, monkeypatch):
    monkeypatch.setattr(sorting, "LONGEST_RUN", 1000)
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape, axis = pick(rng, [((1,), 0), ((65,), 0), ((3, 700), 1), ((200, 3), 0), ((2, 4100), 1), ((40, 5), 1)])
        x, k = pick(rng, [moderate, random_bits])(rng, dtype, shape), min(pick(rng, [1, 2, 7, 64, 300]), shape[axis])
        if rng.random() < 0.3:
            x = np.take_along_axis(x, np.flip(in_descending_order(x, axis), axis), axis)
        expected = np.take(in_descending_order(x, axis), range(k), axis)
        for engine in (compiled, reference):
            values, positions = arrays(engine, call_of(engine, "top_k", pick(rng, LAYOUTS)(x), k=k, axis=axis))
            assert_same_bits(positions, expected)
            assert_same_bits(values, np.take_along_axis(x, expected, axis))


@pytest.mark.parametrize("dtype", DTYPES)
def test_scatter_add(compiled, reference, dtype, monkeypatch):
    monkeypatch.setattr(scatter, "_ROUND", 2000)
    monkeypatch.setattr(structural, "_MOST_UPDATES", 2000)
    rng = np.random.default_rng(0)
    for shape, axis in (((9,), 0), ((9, 16), 0), ((5, 301), 0), ((3, 9, 37), 1), ((4, 6, 9), 2)):
        for layout in LAYOUTS[2:]:
            x, indices = random_bits(rng, dtype, shape), rng.integers(-shape[axis], shape[axis], 50)
            updates = random_bits(rng, dtype, pick(rng, [np.take(x, indices, axis).shape] * 3 + [(1,)]))
            with np.errstate(all="ignore"):
                np.add.at(expected := x.copy(), (*[slice(None)] * axis, indices), updates)
            for engine in (compiled, reference):
                assert_same_values(run(engine, "scatter_add", *map(layout, (x, indices, updates)), axis=axis), expected)


@pytest.mark.parametrize("dtype", [*SOME_DTYPES, DType.BOOL])
def test_every_kind_of_scatter_applies_its_updates_in_order(compiled, reference, dtype):
    rng = np.random.default_rng(0)
    combine = {"none": lambda old, new: new, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    for (reduction, function), shape in product(combine.items(), [(9,), (9, 37)]):
        x, rows = moderate(rng, dtype, shape), rng.integers(0, 9, (30, 1))
        updates, expected = moderate(rng, dtype, (30, *shape[1:])), x.copy()
        for (row,), update in zip(rows, updates, strict=True):
            expected[row : row + 1] = function(expected[row : row + 1], update)
        for engine in (compiled, reference):
            np.testing.assert_array_equal(
                run(engine, "onnx.ScatterND", x, rows, updates, reduction=reduction), expected
            )


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.INT16, DType.INT32, DType.UINT32, DType.FLOAT32, DType.FLOAT64])
@pytest.mark.parametrize("shape", [(5, 300), (2, 5003)])
def test_sorts_in_pieces_are_stable(tuned, dtype, shape, monkeypatch):
    monkeypatch.setattr(sorting, "LONGEST_RUN", 512)
    monkeypatch.setattr(sorting, "_BATCH", 1200)
    rng = np.random.default_rng(0)
    for x in (moderate(rng, dtype, shape), random_bits(rng, dtype, shape), np.sort(moderate(rng, dtype, shape))):
        order = np.argsort(x, stable=True)
        assert_same_bits(run(tuned, "argsort", x), order)
        assert_same_bits(run(tuned, "sort", x), np.take_along_axis(x, order, 1))
