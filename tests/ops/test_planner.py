"""What the planner fuses, merges and folds, and how often it has to run."""

import numpy as np
import pytest

from support.engines import call_of, engine_with, evaluate, graph_of, run
from support.tensors import assert_same_bits
from tensorops import ops
from tensorops.errors import InvalidValue, LimitExceeded
from tensorops.ops import engine as engine_module
from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.planning.groups import LARGEST_GROUP
from tensorops.ops.programs import Program
from tensorops.schemas.inputs import read_input
from tensorops.schemas.requests import ProgramRequest

INPUTS = {"x": np.ones((64, 96), "f4"), "w": np.ones(96, "f4"), "ids": np.zeros((5, 7), "i4")}


def plan_of(engine, expr):
    return engine.prepare(graph_of(engine, expr=expr, inputs=INPUTS)).plan


def passes(engine, expr):
    """The steps that touch as much memory as x has."""
    steps = [step for step in plan_of(engine, expr).steps if not step.is_view]
    return [step for step in steps if max(each.size for each in (*step.operands, *step.results)) >= INPUTS["x"].size]


@pytest.mark.parametrize(
    "expr",
    [
        "softmax(x)",
        "log_softmax(x * 2, axis=0) + 1",
        "(x - mean(x, axis=1, keepdims=True)) / sqrt(var(x, axis=1, keepdims=True) + 1e-5) * w",
        "x / sqrt(mean(x * x, axis=-1, keepdims=True))",
        "reshape(softmax(reshape(x, [64, 4, 24])), [64, 96]) * w",
        "nanmean(x, axis=0)",
        "argmax(exp(x) * w, axis=1) + 1",
        "cumulative_sum(softmax(x), axis=1) < 0.9",
        "sum(permute_dims(x + w, axes=[1, 0])[::2, 1:], axis=1)",
        "tanh(reshape(permute_dims(reshape(x, [64, 4, 24]), axes=[1, 0, 2]), [256, 24]))",
        "mean(take(x, ids, axis=0), axis=1)",
        "concat([full([64, 2], 0, float32), x * 2, full([64, 2], 0, float32)], axis=1) + 1",
        "roll(x, shift=5, axis=1) - x",
        "tile(x, [2, 2]) + 1",
        "exp(x), sum(exp(x), axis=1)",
    ],
)
def test_one_trip_through_memory(reference, expr):
    assert len(passes(reference, expr)) == 1


def test_costly_work_is_not_repeated(reference):
    assert len(plan_of(reference, "x * exp(w)").steps) == 2
    assert len(plan_of(reference, "exp(x)[1:] - exp(x)[:-1]").steps) == 2


def test_a_long_reduction_needs_no_copy_of_what_it_reduces(reference):
    x = np.broadcast_to(np.float32(1), (2**22 + 1,))
    assert reference.prepare(call_of(reference, "var", x)).plan.most_bytes < 2**16


def test_a_long_chain_is_cut_into_kernels_of_bounded_length(reference):
    expr = "x" + "".join(f" + x * {number}" for number in range(300))
    assert all(len(step.kernel().body.instructions) <= LARGEST_GROUP + 1 for step in plan_of(reference, expr).steps)
    assert_same_bits(*evaluate(reference, expr, **INPUTS), INPUTS["x"] * (1 + sum(range(300))))


def test_a_long_chain_needs_no_more_memory_than_its_result():
    engine, x = engine_with(max_result_bytes=2**21), np.arange(2**19, dtype="i4")
    for _ in range(3):
        assert_same_bits(*evaluate(engine, "x" + " + 1" * 200, x=x), x + 200)


def test_equal_subexpressions_are_computed_once(reference):
    plan = plan_of(reference, "sort(x + 1) * sort(x + 1)")
    assert [step.results[0].primitive for step in plan.steps].count(Structural.SORT) == 1


def test_what_only_looks_equal_is_kept_apart(reference):
    x = np.float32([-0.0])
    first, second = evaluate(reference, "x + 0.0, x + -0.0", x=x)
    assert np.signbit([first[0], second[0]]).tolist() == [False, True]


def test_constants_are_folded(reference):
    (step,) = plan_of(reference, "x * exp(astype(cumulative_sum(arange(96)), float32) / -1000)").steps
    assert [value.primitive for value in step.values()] == [Elementwise.MULTIPLY]


@pytest.mark.parametrize(
    "expr", ["take(arange(3), arange(5))", "arange(3) ** (arange(3) - 1)", "take(x[:, :0], ids + 64, axis=0)"]
)
def test_a_check_on_values_survives_simplifying(reference, expr):
    with pytest.raises(InvalidValue):
        evaluate(reference, expr, **INPUTS)


@pytest.mark.parametrize(
    "expr", ["x + 1, reshape(x + 1, [2, 2])", "x + 1, x + 1", "arange(4), arange(4)", "sort(x), sort(x)"]
)
def test_results_share_no_memory(expr):
    for _ in range(3):
        first, second = ops.evaluate(expr, x=np.arange(4))
        expected = second.copy()
        first[:] = -1
        assert_same_bits(second, expected)


def test_every_output_counts_toward_the_limit():
    engine = engine_with(backend="reference", max_result_bytes=10 * INPUTS["x"].nbytes)
    with pytest.raises(LimitExceeded):
        plan_of(engine, "sqrt(x)," * 11)


def test_work_counts_results_that_come_from_nothing(reference):
    assert reference.prepare(call_of(reference, "sum", np.empty((2**24, 0), "f4"), axis=1)).plan.work >= 2**24


def test_a_small_integer_power_is_correctly_rounded(reference):
    x = np.random.default_rng(0).normal(size=1000).astype("f4")
    assert_same_bits(run(reference, "pow", x, 3), (x.astype(float) ** 3).astype("f4"))


class TestPlansThatDependOnValues:
    @pytest.fixture
    def plans_made(self, monkeypatch):
        made, make_plan = [], engine_module.make_plan
        monkeypatch.setattr(
            engine_module, "make_plan", lambda *given, **named: made.append(1) or make_plan(*given, **named)
        )
        return made

    def test_a_program_is_planned_once_for_each_set_of_shapes(self, plans_made):
        engine = engine_with(backend="reference")
        nodes = [
            {"name": "shape", "op": "onnx.Constant", "inputs": [{"dtype": "int64", "data": [-1, 2]}]},
            {"name": "y", "op": "onnx.Reshape", "inputs": ["x", "shape"]},
        ]
        program = Program({"inputs": ["x"], "nodes": nodes, "outputs": ["y"]}, engine.limits)
        for size in (4, 6, 4, 6, 4):
            request = ProgramRequest(inputs={"x": np.arange(size)})
            (output,) = engine.run(program.call(request, lambda given: read_input(given, engine.limits), engine.limits))
            assert output.tensor.shape == (size // 2, 2)
        assert len(plans_made) == 2

    def test_other_values_get_another_plan(self, plans_made):
        engine = engine_with(backend="reference")
        for shape in ([2, 3], [3, 2], [2, 3], [3, 2], [6, 1]):
            assert list(run(engine, "onnx.Reshape", np.arange(6), np.array(shape)).shape) == shape
            assert list(ops.call("onnx.Reshape", np.arange(6), np.array(shape)).shape) == shape
        assert len(plans_made) <= 6
