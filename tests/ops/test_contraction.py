"""Matrix products and convolutions: their order of summing, their integer forms, and their prepared weights."""

import tracemalloc

import numpy as np
import pytest
from llvmlite import binding as llvm
from numpy.lib.stride_tricks import sliding_window_view

from support.engines import ProgramRunner, call_of, compiling_engine, engine_with, evaluate, run
from support.random_graphs import LAYOUTS, behind_a_fence, fenced
from support.tensors import assert_same_bits, moderate, random_bits
from tensorops.ops import selftest
from tensorops.ops.backends.cpu import compile_server
from tensorops.ops.backends.cpu.codegen import contraction, packing
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.target import IS_X86, Target, host
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.reference import elementwise
from tensorops.ops.selftest.cases import CASES
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import DType

fma = elementwise.function(Elementwise.FMA, DType.FLOAT32, DType.FLOAT32)
DOT_PRODUCTS = packing.dot_products


class Widest(Target):
    """The tiles and the packing of AVX-512 with VNNI, in this processor's instructions."""

    vector_bytes, has_vnni = 64, True


def portable_dot_products(a, b, total):
    terms = a.lanes // total.lanes
    products = a.resize("i32", signed=terms == 2) * b.resize("i32", signed=True)
    return sum((products.shuffle(range(first, a.lanes, terms)) for first in range(terms)), total)


@pytest.fixture(scope="module", params=["host", pytest.param("widest", marks=pytest.mark.slow)])
def compiled(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "widest":
            patch.setattr(packing, "dot_products", portable_dot_products)
        yield compiling_engine(Widest(host().cpu, f"{host().features},") if request.param == "widest" else None)


@pytest.fixture(autouse=True)
def _results_behind_a_fence(monkeypatch):
    monkeypatch.setattr(buffers, "empty", fenced)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def in_the_promised_order(a, b):
    """Runs of 256 fused multiply-adds, added in turn within blocks of 16,384, and those in an aligned binary tree."""
    padding = -len(b) % 256
    a, b = np.pad(a, [(0, 0), (0, padding)]).reshape(len(a), -1, 256), np.pad(b, [(0, padding), (0, 0)])
    b, runs = b.reshape(-1, 256, b.shape[1]), np.float32(0)
    for term in range(256):
        runs = fma(*np.broadcast_arrays(a[:, :, term].T[:, :, None], b[:, term, None], runs))
    level = [sum(runs[start : start + 64], np.float32(0)) for start in range(0, len(runs), 64)]
    while len(level) > 1:
        level = [sum(level[start + 1 : start + 2], level[start]) for start in range(0, len(level), 2)]
    return level[0]


@pytest.mark.parametrize("shape", [(13, 700, 37), (1, 257, 70), (70, 300, 1), (1, 999, 1), (2, 5 * 2**14 + 9, 3)])
def test_the_order_depends_on_a_term_s_position_alone(compiled, tuned, shape):
    rng, (rows, inner, columns) = np.random.default_rng(0), shape
    a, b = rng.normal(size=(rows, inner)).astype("f4"), rng.normal(size=(inner, columns)).astype("f4")
    expected = in_the_promised_order(a, b)
    for engine in (compiled, tuned):
        for left, right in ((a, b), (np.asfortranarray(a), np.asfortranarray(b))):
            assert_same_bits(run(engine, "matmul", left, right), expected)
        assert_same_bits(run(engine, "matmul", a[-1], b), expected[-1])
        assert_same_bits(run(engine, "matmul", np.pad(a, [(0, 0), (0, 300)]), np.pad(b, [(0, 300), (0, 0)])), expected)
        model = ProgramRunner(engine, inputs={"a": None, "b": b}, expr="(a @ b) * 1")
        assert_same_bits(*model(a=a), expected)


def test_a_convolution_goes_tap_by_tap_with_the_channels_innermost(compiled):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(1, 40, 6, 7)).astype("f4"), rng.normal(size=(20, 40, 3, 3)).astype("f4")
    rows = sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)).transpose(1, 2, 3, 4, 0)
    expected = in_the_promised_order(rows.reshape(42, -1), w.transpose(2, 3, 1, 0).reshape(-1, 20))
    assert_same_bits(run(compiled, "onnx.Conv", x, w, pads=[1] * 4), expected.T.reshape(1, 20, 6, 7))


def test_a_convolution_of_several_blocks_keeps_the_order_and_lays_out_no_windows(compiled):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(1, 4000, 4, 9)).astype("f4"), rng.normal(size=(5, 4000, 3, 3)).astype("f4")
    rows = sliding_window_view(x[0], (3, 3), (1, 2)).transpose(1, 2, 3, 4, 0).reshape(14, -1)
    expected = in_the_promised_order(rows, w.transpose(2, 3, 1, 0).reshape(-1, 5))
    for actual in each_way(compiled, "onnx.Conv", x, w):
        assert_same_bits(actual, expected.T.reshape(1, 5, 2, 7))
    assert compiled.prepare(call_of(compiled, "onnx.Conv", x, w)).plan.most_bytes < rows.nbytes / 2


@pytest.mark.parametrize(
    "settings", [pytest.param({"backend": "reference"}, marks=pytest.mark.slow), {"max_kernels": 0}, {}], ids=str
)
def test_windows_do_not_count_as_memory_and_take_none(settings, monkeypatch):
    engine, x = engine_with(max_result_bytes=2**23, **settings), np.ones((1, 1, 2**19), "f4")
    monkeypatch.setattr(buffers, "empty", np.empty)
    tracemalloc.start()
    try:
        assert (run(engine, "onnx.Conv", x, np.ones((1, 1, 200), "f4"), np.ones(1, "f4")) == 201).all()
        assert run(engine, "onnx.MaxPool", x.reshape(1, 1, 512, -1), kernel_shape=[3, 3]).all()
        assert tracemalloc.get_traced_memory()[1] < 200 * x.nbytes / 10
    finally:
        tracemalloc.stop()


def test_a_product_of_a_view_with_itself(compiled):
    x = np.arange(12, dtype="f4").reshape(4, 3)
    dot, outer = evaluate(compiled, "x[1:, 0] @ x[1:, 0], x[:, :1] @ permute_dims(x[:, :1], axes=[1, 0])", x=x)
    assert (dot, outer.tolist()) == (126, np.outer(x[:, 0], x[:, 0]).tolist())


def test_a_product_s_zero_is_positive(compiled):
    tiny = np.full((3, 5), 1e-30, "f4")
    assert not np.signbit(run(compiled, "matmul", -tiny, tiny.T)).any()


SOME_DTYPES = [DType.FLOAT32, DType.BFLOAT16, DType.INT8]


@pytest.mark.parametrize(
    "dtype", [each if each in SOME_DTYPES else pytest.param(each, marks=pytest.mark.slow) for each in DType]
)
def test_matmul(compiled, reference, dtype):
    """The floats are quarters, whose products add up exactly in any order."""
    rng, fill = np.random.default_rng(0), moderate if dtype.is_float else random_bits
    for _ in range(60):
        rows, inner, columns = (pick(rng, [1, 1, 1, 2, 4, 5, 13, 16, 31, 64, 70, 300, 530]) for _ in range(3))
        left, right = pick(rng, [((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((19,), (19,))])
        if rows * inner * columns * np.prod(left) > 2**22:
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
        a, b = (behind_a_fence(random_bits(rng, dtype, shape)) for shape in ((rows, 301), (301, columns)))
        for engine in (compiled, reference):
            assert_same_bits(run(engine, "matmul", a, b, dtype="int32"), a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize("axes", [(1, 2, 0), (2, 0, 1), (0, 2, 1), (2, 1, 0)])
def test_an_epilogue_may_store_in_any_order(compiled, axes):
    rng = np.random.default_rng(0)
    for stack, rows, columns in ((4, 40, 50), (40, 3, 50), (40, 300, 3)):
        a, b = moderate(rng, DType.FLOAT32, (stack, rows, 9)), moderate(rng, DType.FLOAT32, (stack, 9, columns))
        (actual,) = evaluate(compiled, f"permute_dims(a @ b, axes={list(axes)})", a=a, b=b)
        np.testing.assert_array_equal(actual, (a @ b).transpose(axes))


def convolved(x, w, group, stride):
    seen = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 0), (2, 1)]), w.shape[2:], (2, 3))[
        :, :, ::stride, ::stride
    ]
    pairs = zip(np.split(seen, group, 1), np.split(w, group), strict=True)
    return np.concat([np.einsum("nchwij,fcij->nfhw", *pair) for pair in pairs], 1)


CONVOLUTIONS = [
    (3, 1, 1, 1),
    (3, 20, 1, 2),
    (40, 2, 1, 1),
    (121, 70, 1, 2),
    (8, 18, 2, 1),
    (36, 36, 9, 1),
    (11, 22, 11, 2),
    (21, 21, 21, 2),
    (80, 80, 80, 1),
]
"""Channels, filters, groups and the stride."""


def each_way(engine, op, x, w, *others, **attrs):
    """With weights that are packed at each call, and with a program's, which are packed ahead."""
    yield run(engine, op, x, w, *others, **attrs)
    nodes = [{"name": "y", "op": op, "inputs": ["x", w, *others], "attrs": attrs}]
    yield from ProgramRunner(engine, inputs=["x"], nodes=nodes, outputs=["y"])(x=x)


@pytest.mark.parametrize("dtype", [DType.FLOAT32, pytest.param(DType.FLOAT16, marks=pytest.mark.slow)])
def test_convolutions(compiled, reference, dtype):
    rng = np.random.default_rng(0)
    for channels, filters, group, stride in CONVOLUTIONS:
        x, w = moderate(rng, dtype, (2, channels, 9, 23)), moderate(rng, dtype, (filters, channels // group, 3, 3))
        expected = convolved(x.astype(float), w.astype(float), group, stride).astype(dtype.numpy)
        for engine in (compiled, reference):
            attrs = {"group": group, "pads": [1, 2, 0, 1], "strides": [stride] * 2}
            for actual in each_way(engine, "onnx.Conv", pick(rng, LAYOUTS)(x), w, **attrs):
                np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (DType.INT8, DType.UINT8),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8")]
        ),
    ],
)
@pytest.mark.slow
def test_quantised_convolutions_are_exact_with_any_zero_points(compiled, reference, left, right):
    rng, left, right = np.random.default_rng(0), DType(left), DType(right)
    for number, (channels, filters, group, stride) in enumerate(CONVOLUTIONS):
        x, w = random_bits(rng, left, (2, channels, 5, 9)), random_bits(rng, right, (filters, channels // group, 3, 3))
        x_zero, w_zero = random_bits(rng, left, ()), random_bits(rng, right, (filters,) if number % 3 == 2 else ())
        expected = convolved(x.astype(int) - x_zero, w.astype(int) - np.reshape(w_zero, (-1, 1, 1, 1)), group, stride)
        for engine in (compiled, reference):
            attrs = {"group": group, "pads": [1, 2, 0, 1], "strides": [stride] * 2}
            for actual in each_way(engine, "onnx.ConvInteger", x, w, np.asarray(x_zero), np.asarray(w_zero), **attrs):
                np.testing.assert_array_equal(actual, expected.astype(np.int32), strict=True)


@pytest.mark.slow
def test_the_recorded_calls_at_any_vector_width(compiled):
    for case in CASES:
        assert selftest.digest(compiled, selftest.call_of(case)) == selftest.recorded()[case.name], case.name


def test_the_largest_products_of_bytes_do_not_saturate(compiled):
    a, b = np.full((7, 1030), 255, np.uint8), np.full((1030, 33), -128, np.int8)
    for actual in each_way(compiled, "onnx.MatMulInteger", a, b):
        assert (actual == -255 * 128 * 1030).all()


def test_a_net_s_layers_are_one_command_each_and_keep_their_channels_last(reference):
    w, b = np.ones((16, 16, 3, 3), "f4"), np.ones(16, "f4")
    nodes, name = [], "x"
    for layer in range(3):
        nodes += [
            {"name": f"c{layer}", "op": "onnx.Conv", "inputs": [name, w, b], "attrs": {"pads": [1] * 4}},
            {"name": f"s{layer}", "op": "onnx.Add", "inputs": [f"c{layer}", name]},
            {"name": (name := f"r{layer}"), "op": "onnx.Relu", "inputs": [f"s{layer}"]},
        ]
    plan = ProgramRunner(reference, inputs=["x"], nodes=nodes, outputs=[name]).plan(x=np.ones((1, 16, 9, 9), "f4"))
    passes = [step for step in plan.steps if step.group and step.size >= 16 * 81]
    assert [bool(step.group.head) for step in passes] == [False, True, True, True]
    assert {plan.memory.places[result].strides[1] for step in passes[:-1] for result in step.results} == {4}


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="LLVM is set up for this processor alone")
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("icelake-server", "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512vnni"), "vpdpbusd"),
        (Target("skylake-avx512", "+avx2,+fma,+avx512f,+avx512bw,+avx512vl"), "vpmaddwd"),
        (Target("alderlake", "+avx2,+fma,+avxvnni"), "vpdpbusd"),
    ],
    ids=lambda each: getattr(each, "cpu", each),
)
def test_other_processors_get_their_own_dot_products(target, instruction, monkeypatch):
    monkeypatch.setattr(packing, "dot_products", DOT_PRODUCTS)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(Spec(contraction.render, (DType.UINT8, DType.INT8, False)).module(target))
    module.verify()
    assert instruction in compile_server._machine(*target).emit_assembly(module)
