"""The op `loop`, and the ONNX operators that become one."""

import numpy as np
import pytest

from support.engines import ProgramRunner, arrays, call_of, compiling_engine, engine_with
from support.looping_models import MODELS, model_of
from support.tensors import assert_same_bits
from support.tosa_files import FP32, collatz
from tensorops import errors
from tensorops.ops.backends.cpu.repeater import Repeater
from tensorops.ops.cancellation import Abandoned, within
from tensorops.ops.engine import Engine
from tensorops.ops.importers import onnx as importer
from tensorops.ops.importers import tosa

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def compiled():
    return compiling_engine()


@pytest.fixture(params=["reference", "compiled"])
def engine(request):
    return request.getfixturevalue(request.param)


def loop(engine, expr, count=None, *, carry=None, scan=(), stack=(), condition=None, **inputs):
    attrs = {"carry": carry or {}, "scan": list(scan), "stack": list(stack), "condition": condition}
    body = {"inputs": list(inputs), "expr": expr}
    return arrays(engine, call_of(engine, "loop", count, *inputs.values(), body=body, **attrs))


def runner(engine, model):
    return ProgramRunner(engine, **importer.definition_of(model, {}, engine.limits))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_model_gives_what_python_s_loops_do(engine, name):
    text, calls, expected = MODELS[name]
    run = runner(engine, model_of(text))
    run.program.outputs(engine)  # as when it is stored
    for inputs in calls:
        outputs = run(**dict(zip(run.program.declared, inputs, strict=True)))
        for ours, theirs in zip(outputs, expected(*inputs), strict=True):
            assert_same_bits(ours, np.asarray(theirs, ours.dtype))


def test_tosa_s_loop_and_branch(engine):
    run = ProgramRunner(engine, **tosa.definition_of(collatz(), engine.limits))
    assert [run(x=np.int32([start]))[0].item() for start in (1, 6, 27)] == [0, 8, 111]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"body": "gone"}, "does not have it"),
        ({"body": "test"}, "other tensors"),
        ({"odd_type": FP32}, "other tensors"),
    ],
)
def test_a_tosa_graph_must_suit_the_operator_that_runs_it(reference, fault, words):
    with pytest.raises(errors.InvalidGraph, match=words):
        tosa.definition_of(collatz(**fault), reference.limits)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 100])
def test_carried_tensors_trade_places_and_leave_the_inputs_alone(engine, count):
    a, b, rows = np.int64([0, 2]), np.int64([1, 1]), RNG.integers(0, 9, (60, 4))[::-1, ::2]
    expected, sums = (a, b), []
    for row in rows[:count]:
        sums.append(total := expected[0] + expected[1] + row)
        expected = expected[1], total
    *last, stacked, again = loop(
        engine, "c = a + b + row", count, carry={"a": "b", "b": "c"}, scan=["row"], stack=["c", "c"], a=a, b=b, row=rows
    )
    assert [each.tolist() for each in (*last, stacked, a)] == [
        *np.int64(expected).tolist(),
        np.int64(sums).tolist(),
        [0, 2],
    ]
    assert stacked.shape == (len(sums), 2)
    assert not any(np.shares_memory(*pair) for pair in ((stacked, again), (last[0], a), (last[1], stacked)))


def test_a_body_of_kernels_needs_no_python_between_iterations(compiled, monkeypatch):
    batches, repeat = [], Repeater._repeat
    monkeypatch.setattr(Repeater, "_repeat", lambda *given: batches.append(given[3]) or repeat(*given))
    last, seen = loop(compiled, "j = i + 1; on = j < 200", carry={"i": "j"}, stack=["i"], condition="on", i=0)
    assert (last, seen.tolist(), batches) == (200, [*range(200)], [64, 64, 128])


def test_a_body_whose_tensors_grow_is_not_planned_for_each_length(compiled, monkeypatch):
    planned, plan = [], Engine._plan_stage
    monkeypatch.setattr(Engine, "_plan_stage", lambda *given, **more: planned.append(1) or plan(*given, **more))
    (x,) = loop(compiled, "y = concat(x, x[-1:] + 1)", 50, carry={"x": "y"}, x=np.int64([0, 1]))
    assert x.tolist() == [*range(52)]
    assert len(planned) <= 4


@pytest.mark.parametrize("expr", ["y = x + 1; on = y != 0.5", "y = concat(x[x > -1], x[:0]); on = y[0] < 1"])
def test_one_that_never_ends_stops_at_the_deadline(engine, expr):
    with pytest.raises(Abandoned):
        within(0.05, lambda: loop(engine, expr, carry={"x": "y"}, condition="on", x=np.zeros(1)))


@pytest.mark.parametrize("make", [compiling_engine, lambda **more: engine_with(backend="reference", **more)])
@pytest.mark.parametrize(("expr", "stack"), [("y = concat(x, x)", []), ("y = x + 1", ["y"])])
def test_one_that_grows_stops_at_the_memory_limit(make, expr, stack):
    engine = make(max_result_bytes=2**16)
    with pytest.raises(errors.LimitExceeded, match=r"loop.*MAX_RESULT_BYTES"):
        loop(engine, f"{expr}; on = y[0] > -1", carry={"x": "y"}, stack=stack, condition="on", x=np.zeros(8))


@pytest.mark.parametrize(
    ("expr", "attrs", "error", "words"),
    [
        ("y = x + 0.5", {}, errors.DTypeMismatch, "carried into 'x'"),
        ("y = x[None]", {}, errors.RankMismatch, "carried into 'x'"),
        ("y = concat(x, x)", {"stack": ["y"]}, errors.ShapeMismatch, "one shape in every iteration"),
        ("y = x; on = x > 0", {"condition": "on"}, errors.ShapeMismatch, "single bool"),
        ("y = x", {"carry": {"z": "y"}}, errors.InvalidGraph, "no input 'z'"),
        ("y = x", {"scan": ["x"]}, errors.InvalidGraph, "named twice"),
        ("z = x", {}, errors.OutputMismatch, "no tensor 'y'"),
        ("x + 1", {}, errors.InvalidGraph, "only assignments"),
        ("y = x[x + 1]", {}, errors.InvalidValue, "out of range"),
    ],
)
def test_refusals(reference, expr, attrs, error, words):
    with pytest.raises(error, match=words):
        loop(reference, expr, 3, **{"carry": {"x": "y"}, **attrs}, x=np.int64([1, 0]))


def test_a_body_holds_no_array_that_its_cached_plan_could_miss(reference):
    body = {"inputs": ["x"], "nodes": [{"name": "y", "op": "add", "inputs": ["x", np.zeros(2000)]}]}
    with pytest.raises(errors.InvalidRequest, match="body"):
        call_of(reference, "loop", 2, np.zeros(2000), body=body, carry={"x": "y"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[3] x) => (seq(float[3]) s) { s = SequenceConstruct(x) }", "output 's' is not a tensor"),
        ("(float[3] x) => (float[3] y) { s = SequenceConstruct(x)  y = Add(s, x) }", "where it needs a tensor"),
        ("(float[3] x, int64[1, 1] i) => (int64 y) { y = SequenceLength(x, i) }", "or the reverse"),
    ],
)
def test_a_sequence_is_never_taken_for_a_tensor(reference, text, words):
    with pytest.raises(errors.InvalidGraph, match=words):
        runner(reference, model_of(text))


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_has_one_answer(reference, compiled, op, gates):
    """For any length, and for a padded row of a batch as for that row alone."""
    x, lengths = RNG.standard_normal((9, 3, 5), np.float32), np.int32([9, 4, 6])
    weights = [RNG.standard_normal((2, gates * 20, size), np.float32) / 3 for size in (5, 20)]
    node = {
        "name": "y",
        "op": f"onnx.{op}",
        "inputs": ["x", *weights, None, "n"],
        "attrs": {"direction": "bidirectional"},
    }
    inputs = {"x": {"dtype": "float32", "shape": [None, None, 5]}, "n": {"dtype": "int32", "shape": [None]}}
    slow, fast = (ProgramRunner(each, inputs=inputs, nodes=[node], outputs=["y"]) for each in (reference, compiled))
    assert_same_bits(*fast(x=x, n=lengths), together := slow(x=x, n=lengths)[0])
    for row, length in enumerate(lengths):
        assert_same_bits(*fast(x=x[:length, [row]], n=lengths[[row]]), together[:length, :, [row]])
