"""The tuned back end against the reference, byte for byte."""

import itertools
import multiprocessing
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import AVX2, arrays, call_of, compiling_engine, engine_with, evaluate, graph_of, run
from support.tensors import assert_close, assert_same_bits, edges, moderate, random_bits, strided, unaligned
from tensorops import errors
from tensorops.ops import local
from tensorops.ops import reference as definitions
from tensorops.ops.backends.cpu import schedule
from tensorops.ops.backends.cpu.frames import STREAMED_BYTES, address
from tensorops.ops.backends.cpu.parallel import work_stealing
from tensorops.ops.backends.cpu.primitives import SMALL
from tensorops.ops.ir.functions import FUNCTIONS
from tensorops.ops.ir.primitives import LEAVES, Elementwise, Structural
from tensorops.ops.planning.kernel import Apply
from tensorops.schemas.dtypes import DType

dtypes = st.sampled_from(list(DType))
seeds = st.integers(0, 2**32).map(np.random.default_rng)
layouts = st.sampled_from([np.asarray, np.asarray, unaligned, strided])


@pytest.fixture(scope="module")
def compiled():
    return compiling_engine()


@st.composite
def shapes(draw):
    """Short and long axes in any order, with sizes about each point where the back end changes its ways."""
    size = draw(st.sampled_from([1, SMALL, 4 * SMALL, 2**16, 2**17, 3 * 2**17, 3 * 2**19]))
    others = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 33, 70]), max_size=3))
    return tuple(draw(st.permutations([max(size // int(np.prod(others)) + draw(st.integers(-2, 5)), 0), *others])))


@st.composite
def operands(draw, shape, dtype):
    stretched = [size if draw(st.integers(0, 3)) else 1 for size in shape]
    own = draw(st.sampled_from([shape, stretched, stretched[draw(st.integers(0, len(shape))) :]]))
    return draw(layouts)(random_bits(draw(seeds), dtype, own))


@settings(max_examples=150)
@given(st.data(), shapes(), dtypes, st.one_of(st.just(DType.BOOL), dtypes))
def test_select(tuned, reference, data, shape, dtype, mask_dtype):
    inputs = [data.draw(operands(shape, each)) for each in (mask_dtype, dtype, dtype)]
    assert_same_bits(run(tuned, "where", *inputs), run(reference, "where", *inputs))


@settings(max_examples=150)
@given(st.data(), shapes(), dtypes, st.one_of(st.none(), dtypes))
def test_add(tuned, reference, data, shape, dtype, other):
    inputs = [data.draw(operands(shape, each)) for each in (dtype, other or dtype)]
    assert_same_bits(run(tuned, "add", *inputs), run(reference, "add", *inputs))


@settings(max_examples=100)
@given(
    shapes(), dtypes, st.sampled_from([0, 0.001, 0.5, 1]), layouts, seeds, st.sampled_from(["argwhere", "onnx.NonZero"])
)
def test_coordinates(tuned, reference, shape, dtype, density, layout, rng, op):
    mask = layout((rng.random(shape) < density).astype(dtype.numpy))
    assert_same_bits(run(tuned, op, mask), run(reference, op, mask))


@settings(max_examples=80)
@given(st.data(), shapes(), dtypes, seeds, layouts, st.sampled_from(["sum", "max", "min", "any", "count_nonzero"]))
def test_reductions(tuned, reference, data, shape, dtype, rng, layout, op):
    x = layout(moderate(rng, dtype, [max(size, 1) for size in shape]))
    axis = data.draw(st.lists(st.sampled_from(range(x.ndim)), unique=True))
    assert_same_bits(run(tuned, op, x, axis=axis), run(reference, op, x, axis=axis))  # Quarters add up exactly.


def test_a_float_sum_is_accurate_and_the_same_on_any_number_of_threads(tuned):
    x = np.random.default_rng(0).random((2**19, 5), np.float32)
    for axis in (None, 1):
        assert_same_bits(run(tuned, "sum", x, axis=axis), run(engine_with(threads=1), "sum", x, axis=axis))
        assert_close(run(tuned, "sum", x, axis=axis), x.sum(axis, np.float64).astype(np.float32))


def test_a_repeated_call_follows_each_operand_s_layout(compiled, monkeypatch):
    monkeypatch.setattr(local, "_engine", lambda: compiled)
    rng = np.random.default_rng(0)
    for first, second in itertools.product([np.asarray, strided, np.asfortranarray, unaligned], repeat=2):
        x, y = rng.random((2, 301, 299))
        assert_same_bits(local.call("add", first(x), second(y)), x + y)
        assert_same_bits(local.evaluate("x + 2", x=second(x)), x + 2)


def test_a_repeated_call_follows_its_attrs():
    x = np.arange(6.0).reshape(2, 3)
    for axis, keepdims in 2 * list(itertools.product([0, 1, None], [False, True])):
        assert_same_bits(local.call("sum", x, axis=axis, keepdims=keepdims), np.asarray(x.sum(axis, keepdims=keepdims)))
    with pytest.raises(errors.TensorOpsError):
        local.call("sum", x, axis=1.5)


def test_any_non_zero_byte_is_true(tuned):
    bytes_ = np.random.default_rng(0).choice(np.array([0, 1, 2, 128, 255], np.uint8), 10_001)
    x = np.arange(bytes_.size)
    assert_same_bits(run(tuned, "where", bytes_.view(bool), x, -1), np.where(bytes_ != 0, x, -1))
    assert_same_bits(run(tuned, "argwhere", bytes_.view(bool)), np.argwhere(bytes_))


@pytest.mark.parametrize(
    ("size", "times"), [(work_stealing.SMALLEST_SHARE // 2, 300), (work_stealing.WORTH_WAKING // 2, 10)]
)
def test_concurrent_callers_share_the_team_without_mixing_results(tuned, size, times):
    wrong = []

    def work(number):
        for value in range(number * times, (number + 1) * times):
            x = np.full(size + number, value, np.int32)
            if not (run(tuned, "add", x, x) == 2 * value).all():
                wrong.append(value)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_team_of_its_own(tuned):
    x = np.arange(work_stealing.WORTH_WAKING)

    def in_the_child():
        assert_same_bits(run(tuned, "add", x, x), 2 * x)
        assert sys.platform != "linux" or len(list(Path("/proc/self/task").iterdir())) == 3

    run(tuned, "add", x, x)
    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


_SCRIPT = """
import threading
import numpy as np
from tensorops import ops

def work(times):
    x = np.ones((1024, 1024), np.float32)
    for _ in range(times):
        ops.call("add", x, x)

work(50)
print(threading.active_count())
threading.Thread(target=work, args=[10**9], daemon=True).start()
work(50)
"""


@pytest.mark.slow
def test_a_script_ends_cleanly_while_kernels_run_and_followers_are_no_python_threads(tuned):
    for _ in range(3):
        ended = subprocess.run([sys.executable, "-P", "-c", _SCRIPT], capture_output=True, timeout=60)
        assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"1\n", b"")


@pytest.mark.parametrize("dtype", [DType.UINT8, DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32, DType.INT64])
def test_non_temporal_stores_at_any_alignment(reference, dtype, monkeypatch):
    monkeypatch.setattr(schedule, "STREAMED_BYTES", 0)
    engine, rng = compiling_engine(), np.random.default_rng(0)
    for shape in ((70, 129), (1000, 3), (64, 64)):
        x = random_bits(rng, dtype, shape)
        for y in (x[::-1].copy(), x[0], np.asfortranarray(x)):
            assert_same_bits(run(engine, "add", x, y), run(reference, "add", x, y))


@pytest.mark.parametrize("op", ["argwhere", "onnx.NonZero"])
@pytest.mark.parametrize("rows", [(), (3,)])
def test_coordinates_that_are_written_past_the_caches(tuned, reference, op, rows):
    length = STREAMED_BYTES // (4 * int(np.prod(rows))) + 5
    mask = np.random.default_rng(0).random((*rows, length), np.float32) < np.linspace(0, 1, length, dtype=np.float32)
    assert_same_bits(run(tuned, op, mask), run(reference, op, mask))


def test_an_array_s_address_is_where_numpy_says():
    x = np.arange(60.0).reshape(3, 4, 5)
    for array in (x, x[1:, ::-1].T, unaligned(x), np.asarray(1), np.ma.masked_array(x[1])):
        assert address(array) == array.ctypes.data


def test_the_reference_has_every_primitive():
    assert set(definitions.FUNCTIONS) == set(Structural) - LEAVES - {Structural.LOOP}  # A back end runs its body.
    assert all(callable(definitions.elementwise.function(each, DType.FLOAT32, DType.FLOAT32)) for each in Elementwise)


def _selected_by_case(terms):
    """One fused formula that holds every term, so that one compile covers many primitives."""
    expr = terms[0]
    for number, term in enumerate(terms[1:], 1):
        expr = f"where(case == {number}, {term}, {expr})"
    return expr


def _on_every_pair_of_edges(engine, dtype, terms):
    values = np.concatenate([edges(dtype), random_bits(np.random.default_rng(0), dtype, 47)])
    case, x, y = (grid.ravel() for grid in np.meshgrid(np.arange(len(terms), dtype=np.uint8), values, values))
    return graph_of(engine, expr=_selected_by_case(terms), inputs={"case": case, "x": x, "y": y})


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, AVX2], ids=["host", "avx2"])
def test_compiled_primitives_give_the_reference_s_bits_on_every_dtype(reference, target):
    engine, calls = compiling_engine(target), []
    for dtype in DType:
        terms = ["x + y", "maximum(x, y)", "minimum(x, y)", "abs(x)"]
        terms += [
            f"astype({test}, {dtype})" for test in ("x == y", "x != y", "x < y", "x <= y", "isnan(x)", "isinf(x)")
        ]
        terms += [] if dtype is DType.BOOL else ["x - y", "-x", "sign(x)"]
        if dtype.is_float:  # Of two NaNs, a product may keep either, so one is taken out.
            terms += ["x * where(isnan(x), 1, y)", "x / y", "sqrt(x)", "floor(x)", "ceil(x)", "trunc(x)", "round(x)"]
            terms += ["copysign(x, y)", f"astype(signbit(x), {dtype})", "exp(x)"]
        else:
            terms += ["x * y", "x & y", "x | y", "x ^ y", "~x"] + [
                "x << y",
                "x >> y",
                "x // y",
                "x % y",
            ] * dtype.is_integer
            terms += ["onnx.Mod(x, where(y == 0, 1, y), fmod=1)"] * dtype.is_integer
        calls.append(_on_every_pair_of_edges(engine, dtype, terms))
    bodies = [step.kernel().body for call in calls for step in engine.prepare(call).plan.steps if step.group]
    used = {each.primitive for body in bodies for each in body.instructions if isinstance(each, Apply)}
    assert used >= set(Elementwise) - {*FUNCTIONS, Elementwise.FMA, Elementwise.BITCAST}  # Definitions use those two.
    for call in calls:
        assert_same_bits(*arrays(engine, call), *arrays(reference, call))


@pytest.mark.slow
def test_compiled_casts_give_the_reference_s_bits_between_all_dtypes(reference):
    engine, rng = compiling_engine(), np.random.default_rng(0)
    for source, target in itertools.product(DType, repeat=2):
        x = random_bits(rng, source, 60_000)
        assert_same_bits(run(engine, "astype", x, dtype=target), run(reference, "astype", x, dtype=target))


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_every_16_bit_float_adds_with_one_rounding(tuned, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    for y in itertools.islice(edges(dtype), 0, None, 3):
        with np.errstate(all="ignore"):
            expected, is_number = x + y, ~np.isnan(x + y)
        assert_same_bits(arrays(tuned, call_of(tuned, "add", x, np.asarray(y)))[0][is_number], expected[is_number])


def test_an_output_does_not_start_just_after_its_input_within_a_page():
    memory = np.arange(2**19, dtype=np.float32)
    x = memory[(-memory.ctypes.data - 64) % 4096 // 4 :][: 2**18]
    first, second = (evaluate(compiling_engine(), expr, x=x)[0] for expr in ("x + 1", "x + 2"))
    assert (first.ctypes.data - x.ctypes.data) % 4096 > 256
    assert_same_bits(first, x + 1)  # Its memory was not lent again.
    assert_same_bits(second, x + 2)
