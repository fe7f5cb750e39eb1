"""A plan that is made for symbolic sizes gives, at every size that its guards admit, what an exact plan gives."""

import operator
import re

import numpy as np
import pytest

from support import op_cases
from support.engines import ProgramRunner, arrays, call_of, compiling_engine, engine_with, graph_of
from support.tensors import assert_same_bits, assert_same_values
from tensorops.errors import InvalidValue, LimitExceeded, ShapeMismatch, TensorOpsError
from tensorops.ops import engine as engine_module
from tensorops.ops.checking.checker import check
from tensorops.ops.checking.oracles import StagingOracle, Unanswered
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import sliced
from tensorops.ops.ir.symbolic import Symbols, hint, largest, substituted
from tensorops.ops.ir.value import instantiate
from tensorops.ops.planning.plan import make_plan
from tensorops.ops.reference import FUNCTIONS
from tensorops.ops.templates import input_sizes, with_sizes
from tensorops.schemas.tensors import Tensor

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, max, min, operator.eq]
OPERATORS += [operator.lt, operator.ge, lambda a, b: abs(a), lambda a, b: largest([a, b]), lambda a, b: int(a)]


@pytest.mark.slow
def test_arithmetic_on_sizes_is_that_on_ints_wherever_the_guards_hold():
    def computed(seed, sizes):
        rng, terms = np.random.default_rng(seed), [*sizes, 1, -3, 4]
        for _ in range(4):
            terms.append(OPERATORS[rng.integers(len(OPERATORS))](*(terms[n] for n in rng.integers(len(terms), size=2))))
        return tuple(terms)

    admitted = 0
    for seed in range(1500):
        first, *others = np.random.default_rng(seed).integers(0, 9, (8, 2)).tolist()
        try:
            terms = computed(seed, (symbols := Symbols(first, {0, 1})).sizes)
        except ZeroDivisionError:
            continue
        assert substituted(terms, hint) == computed(seed, first)
        for sizes, variables in ((sizes, symbols.binder()(*sizes)) for sizes in others):
            if variables:
                admitted += 1
                assert substituted(terms, lambda size, at=variables: size.at(at)) == computed(seed, sizes)
    assert admitted > 1500


def test_slices_are_python_s():
    ends = [None, *range(-6, 7)]
    for index in (slice(start, stop, step) for start in ends for stop in ends for step in (None, 2, -1, -3)):
        for size in (0, 1, 4):
            start, step, count = sliced(index, size)
            assert range(start, start + step * count, step) == range(size)[index]


@pytest.mark.slow
def test_every_op_holds_at_other_sizes(reference):
    """Each op is checked for its case's sizes. Its lowering then has to be right for the case with longer axes."""
    generic = 0
    for case in op_cases.all_cases():
        call = call_of(reference, case.op, *case.inputs, **case.attrs)
        symbols = Symbols(sizes := input_sizes(call), range(len(sizes)))
        traced = with_sizes(call, symbols.sizes)
        try:
            oracle = StagingOracle(traced, reference.devices, reference.limits, may_run=False)
            values = [result.value for result in check(traced, reference.devices, reference.limits, oracle)]
        except Unanswered:
            continue
        make_plan(values := oracle.remaining(values), reference.limits)
        for grown in set(sizes):
            longer = with_sizes(call, [size + 3 * (size == grown) for size in sizes])
            if not (variables := symbols.binder()(*input_sizes(longer))):
                continue
            generic += 1
            inputs = {
                name: Tensor.of(np.resize(each.array, each.shape)) if isinstance(each, Tensor) else each
                for name, each in longer.inputs.items()
            }
            fixed = instantiate(values, lambda size, at=variables: size.at(at))
            executable = reference.backend.compile(make_plan([fixed[each] for each in values], reference.limits))
            try:
                expected = arrays(reference, longer := longer._replace(inputs=inputs))
            except TensorOpsError as error:
                with pytest.raises(type(error)):
                    executable(longer.arrays)
                continue
            for pair in zip(executable(longer.arrays), expected, strict=True):
                assert_same_values(*pair)
    assert generic > 300


@pytest.fixture
def plans_made(monkeypatch):
    made, make_plan = [], engine_module.make_plan
    monkeypatch.setattr(
        engine_module, "make_plan", lambda *given, **named: made.append(1) or make_plan(*given, **named)
    )
    return made


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": f"onnx.{op}", "inputs": list(inputs), "attrs": attrs}


def ints(*numbers):
    return np.array(numbers, np.int64)


ATTENTION = {
    "inputs": {"x": {"dtype": "float32", "shape": [1, None, 32]}, "past": {"dtype": "float32", "shape": [4, None, 8]}},
    "nodes": [
        node("length", "Shape", "x", start=1, end=2),
        node("earlier", "Shape", "past", start=1, end=2),
        node("total", "Add", "length", "earlier"),
        node("positions", "Slice", floats(64, 32), "earlier", "total"),
        node("placed", "Add", "x", "positions"),
        node("projected", "MatMul", "placed", floats(32, 32)),
        node("by_head", "Concat", "length", ints(-1, 8), axis=0),
        node("split", "Reshape", "projected", "by_head"),
        node("queries", "Transpose", "split", perm=[1, 0, 2]),
        node("present", "Concat", "past", "queries", axis=1),
        node("keys", "Transpose", "present", perm=[0, 2, 1]),
        node("scores", "MatMul", "queries", "keys"),
        node("turned", "Sin", "scores"),
        node("weights", "Softmax", "turned"),
        node("mixed", "MatMul", "weights", "present"),
        node("count", "Cast", "total", to=1),
        node("scaled", "Div", "mixed", "count"),
        node("y", "ReduceMean", "scaled", ints(1)),
    ],
    "outputs": ["y", "present", "total"],
}


def test_one_plan_serves_every_length_with_the_bits_of_an_exact_one(tuned, plans_made):
    generic, exact = (ProgramRunner(engine, **ATTENTION) for engine in (compiling_engine(), tuned))
    calls = [
        {"x": floats(1, length, 32), "past": floats(4, past, 8)} for length in (5, 2, 4, 8, 32) for past in (3, 8, 17)
    ]
    results = [generic(**call) for call in calls]
    assert len(plans_made) == 1
    for call, actual in zip(calls, results, strict=True):
        for pair in zip(actual, exact(**call), strict=True):
            assert_same_bits(*pair)


def test_an_exporter_s_expand_and_upsampling_leave_sizes_free(plans_made):
    nodes = [
        node("shape", "Shape", "x"),
        node("ones", "ConstantOfShape", ints(2), ints(1)),
        node("minus", "Mul", "ones", ints(-1)),
        node("is_kept", "Equal", "shape", "minus"),
        node("target", "Where", "is_kept", "ones", "shape"),
        node("wide", "Expand", floats(1, 1), "target"),
        node("moved", "Add", "wide", "x"),
        node("y", "Resize", "moved", None, np.float32([1, 2])),
    ]
    model = ProgramRunner(
        compiling_engine(), inputs={"x": {"shape": [None, None]}, "_": floats(2000)}, nodes=nodes, outputs=["y"]
    )
    for x in (floats(rows, 20 - rows) for rows in range(3, 9)):
        assert_same_bits(*model(x=x), np.repeat(x + floats(1, 1), 2, 1))
    assert len(plans_made) == 1


def test_one_plan_shrinks_images_of_any_size(reference, plans_made):
    attrs = {"mode": "linear", "antialias": True, "axes": [0, 1], "keep_aspect_ratio_policy": "not_smaller"}
    nodes = [{**node("y", "Resize", "x", None, None, ints(8, 8)), "attrs": attrs}]
    program = {"inputs": {"x": {"shape": [None, None, 3]}, "_": floats(2000)}, "nodes": nodes, "outputs": ["y"]}
    generic, exact = (ProgramRunner(engine, **program) for engine in (compiling_engine(), reference))
    images = [floats(*size, 3) for size in ((30, 41), (9, 50), (16, 24), (75, 76))]
    results = [generic(x=image) for image in images]
    assert len(plans_made) == 1
    for image, actual in zip(images, results, strict=True):
        assert_same_bits(*actual, *exact(x=image))


def test_a_size_that_does_not_fit_gets_the_error_of_an_exact_plan(reference):
    generic, exact = (ProgramRunner(engine, **ATTENTION) for engine in (compiling_engine(), reference))
    generic(x=floats(1, 5, 32), past=floats(4, 3, 8))
    inputs = {"x": floats(1, 9, 32), "past": floats(4, 60, 8)}
    with pytest.raises(ShapeMismatch) as expected:
        exact(**inputs)
    with pytest.raises(ShapeMismatch, match=re.escape(str(expected.value))):
        generic(**inputs)


def test_limits_and_checks_on_values_hold_at_every_size():
    engine = compiling_engine(max_result_bytes=2**16)
    inputs = {"x": {"dtype": "float32", "shape": [None]}, "at": {"dtype": "int64", "shape": [None]}}
    outer = ProgramRunner(engine, inputs=inputs, expr="x[:, None] * take(x, at)")
    assert outer(x=floats(5), at=ints(0, 4))[0].shape == (5, 2)
    with pytest.raises(LimitExceeded):
        outer(x=floats(200), at=np.arange(100))
    with pytest.raises(InvalidValue, match="axis of size 4; use -4 to 3"):
        outer(x=floats(4), at=ints(0, 4))


EXPRESSIONS = [
    "x + x[0]",
    "softmax(x * 3, axis=1)",
    "sum(astype(x, float64) / 3, axis=1), mean(x, axis=0), max(x)",
    "concat([x, x[1:] * 2], axis=0)[::-2]",
    "maximum(x @ permute_dims(x, axes=[1, 0]), 0)",
    "sort(x, axis=0) - cumulative_sum(x, axis=1)",
    "reshape(permute_dims(x, axes=[1, 0]), [-1]) + 1",
    "x[x > 0] * 2",
]


@pytest.mark.parametrize("expr", EXPRESSIONS)
@pytest.mark.slow
def test_shapes_never_seen_are_not_planned_again(tuned, expr, plans_made):
    engine, shapes = compiling_engine(), [(30, 5), (41, 20), *((n, 3 + n * 7 % 31) for n in range(35, 60))]
    calls = [graph_of(engine, expr=expr, inputs={"x": floats(*shape)}) for shape in shapes]
    results = [arrays(engine, call) for call in calls[:10]]
    plans_made.clear()
    results += [arrays(engine, call) for call in calls[10:]]
    assert not plans_made
    for call, actual in zip(calls, results, strict=True):
        for pair in zip(actual, arrays(tuned, call), strict=True):
            assert_same_bits(*pair)


def test_sizes_that_are_equal_by_chance_do_not_each_take_a_plan(plans_made):
    engine, shapes = compiling_engine(), np.random.default_rng(0).permutation([*np.ndindex((5,) * 5)])[:400] + 1
    for number, shape in enumerate(shapes):
        x, y = floats(*shape), floats(*shape[2:])
        assert_same_bits(*arrays(engine, graph_of(engine, expr="x + y", inputs={"x": x, "y": y})), x + y)
        if number == 200:
            plans_made.clear()
    assert len(plans_made) < 2**5  # Only which of the sizes are 1 tells plans apart.


def test_a_branch_on_data_is_planned_once_for_each_side(plans_made):
    nodes = [
        {"name": "total", "op": "sum", "inputs": ["x"]},
        {"name": "is_up", "op": "greater", "inputs": ["total", 0]},
        {"name": "is_down", "op": "logical_not", "inputs": ["is_up"]},
        {"name": "up", "op": "exp", "inputs": ["x"], "when": "is_up"},
        {"name": "down", "op": "min", "inputs": ["x"], "when": "is_down"},
        node("y", "If", "is_up", "up", "down"),
    ]
    branching = ProgramRunner(engine_with(backend="reference"), inputs=["x"], nodes=nodes, outputs=["y"])
    for turn, x in enumerate(floats(40, 9)):
        np.testing.assert_allclose(*branching(x=x), np.exp(x) if x.sum() > 0 else x.min(), rtol=1e-6)
        if turn == 10:
            plans_made.clear()
    assert not plans_made


VOICE = """
    h = tanh(x @ w) @ w + x; first = h[:, 0]; mask = first > 0; gain = (h @ w)[:, 1]
    picked = onnx.GatherND(first, onnx.Transpose(onnx.NonZero(mask)))
    picked = picked + onnx.GatherND(gain, onnx.Transpose(onnx.NonZero(mask)))
    frames = onnx.Range(0, astype(sum(ceil(abs(picked))), int64) + 2, 1)
    none = onnx.Shape(frames)[1:]
    length = onnx.Cast(onnx.Reshape(frames, onnx.Concat(onnx.Shape(frames), none, axis=0)), to=float64)
    onnx.Range(0.0, onnx.Cast(onnx.Size(length), to=float64), 1.0)[:, None] * sum(h, axis=0)
"""


@pytest.mark.slow
def test_lengths_that_the_data_decides_are_planned_once_and_no_product_runs_twice(reference, plans_made):
    """As in a voice, whose predicted durations give the length of its sound."""
    rng = np.random.default_rng(0)
    w = rng.normal(size=(8, 8))
    definition = {"inputs": {"x": {"dtype": "float64", "shape": [None, 8]}, "w": w}, "expr": VOICE}
    generic, exact = (ProgramRunner(engine, **definition) for engine in (compiling_engine(), reference))
    inputs = [rng.normal(size=(size, 8)) for size in range(30, 36)]
    results = [generic(x=inputs[0])]
    plans_made.clear()
    results += [generic(x=x) for x in inputs[1:]]
    assert not plans_made
    assert len({len(y) for (y,) in results}) > 3
    for x, (y,) in zip(inputs, results, strict=True):
        assert_same_bits(y, *exact(x=x))
        h = np.tanh(x @ w) @ w + x
        frames = np.ceil(abs(h[:, 0] + (h @ w)[:, 1]))[h[:, 0] > 0].sum() + 2
        np.testing.assert_allclose(y, np.arange(frames)[:, None] * h.sum(0))
    products = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FUNCTIONS, Structural.MATMUL, lambda a, b, dtype: products.append(a) or a @ b)
        exact(x=inputs[0][1:])
    assert len(products) == 3
