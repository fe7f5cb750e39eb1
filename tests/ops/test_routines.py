"""Products of matrices, top_k, scatters and long sorts, against NumPy itself."""

from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.engines import AVX2, arrays, call_of, compiling_engine, run
from support.random_graphs import LAYOUTS, behind_a_fence, fenced
from support.tensors import assert_same_bits, assert_same_values, moderate, random_bits
from tensorops.ops.backends.cpu.routines import matmul, scatter
from tensorops.ops.dialects.composites import convolution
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


@pytest.mark.parametrize("dtype", DTYPES)
def test_matmul(compiled, reference, dtype, monkeypatch):
    """The floats are quarters, whose products add up exactly in any order."""
    monkeypatch.setattr(matmul, "_LONGEST_STRETCH", 280)
    monkeypatch.setattr(structural, "_MOST_INTEGER_PRODUCTS", 2**16)
    monkeypatch.setattr(structural, "_MOST_RESULTS", 2**12)
    rng, fill = np.random.default_rng(0), moderate if dtype.is_float else random_bits
    for _ in range(80):
        rows, inner, columns = (pick(rng, [1, 1, 2, 4, 5, 13, 16, 31, 64, 70, 300, 530]) for _ in range(3))
        left, right = pick(rng, [((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,))])
        if rows * inner * columns > 2**22:
            continue
        a, b = fill(rng, dtype, (*left, rows, inner)), fill(rng, dtype, (*right, inner, columns))
        if dtype is DType.BOOL:
            a &= rng.random(a.shape) < 2 / inner
        wide = np.float64 if dtype.is_float else dtype.numpy
        expected = (a.astype(wide) @ b.astype(wide)).astype(dtype.numpy)
        a, b = (pick(rng, [*LAYOUTS, lambda x: behind_a_fence(x.mT).mT])(x) for x in (a, b))
        for engine in (compiled, reference):
            np.testing.assert_array_equal(run(engine, "matmul", a, b), expected, strict=True)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
def test_narrow_integers_are_summed_in_int32_if_asked(compiled, reference, dtype):
    rng = np.random.default_rng(0)
    for rows, columns in ((70, 90), (70, 1), (1, 70)):
        a, b = (behind_a_fence(random_bits(rng, dtype, shape)) for shape in ((rows, 300), (300, columns)))
        for engine in (compiled, reference):
            assert_same_bits(run(engine, "matmul", a, b, dtype="int32"), a.astype(np.int32) @ b.astype(np.int32))


def test_a_float_matmul_is_as_close_as_blas_s(compiled):
    rng = np.random.default_rng(0)
    for rows, columns in ((70, 70), (70, 1), (1, 70)):
        a, b = rng.random((rows, 20_000), "f4"), rng.random((20_000, columns), "f4")
        np.testing.assert_allclose(run(compiled, "matmul", a, b), a.astype(float) @ b.astype(float), rtol=2e-6)


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT16])
def test_convolutions_of_every_lowering(compiled, reference, dtype, monkeypatch):
    """The floats are quarters, whose products add up exactly in any order."""
    monkeypatch.setattr(matmul, "_LONGEST_STRETCH", 280)
    monkeypatch.setattr(convolution, "_PIECE_BYTES", 2**13)
    rng = np.random.default_rng(0)
    for channels, filters, group, stride in product((2, 40), (2, 14), (1, 2), (1, 2)):
        x, w = moderate(rng, dtype, (2, channels, 9, 23)), moderate(rng, dtype, (filters, channels // group, 3, 3))
        seen = sliding_window_view(np.pad(x.astype(float), [(0, 0), (0, 0), (1, 0), (2, 1)]), (3, 3), (2, 3))
        seen = seen[:, :, ::stride, ::stride]
        pairs = zip(np.split(seen, group, 1), np.split(w.astype(float), group), strict=True)
        expected = np.concat([np.einsum("nchwij,fcij->nfhw", *pair) for pair in pairs], 1).astype(dtype.numpy)
        for engine in (compiled, reference):
            operands = (pick(rng, LAYOUTS)(each) for each in (x, w))
            actual = run(engine, "onnx.Conv", *operands, group=group, pads=[1, 2, 0, 1], strides=[stride] * 2)
            np.testing.assert_array_equal(actual, expected, strict=True)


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
