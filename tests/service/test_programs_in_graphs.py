"""The op `program.NAME`, and loops over stored programs. tests/models has the examples on real models."""

import gc
import runpy
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.engines import arrays, compiling_engine
from support.jobs import Bench
from support.servers import in_process, refusal, teams
from tensorops import ops
from tensorops.client import Client
from tensorops.errors import InvalidRequest, LimitExceeded
from tensorops.ops import engine as engine_module
from tensorops.ops.backends.weights import Preparation, Weights
from tensorops.ops.cancellation import abandoned
from tensorops.ops.graphs import pipelines
from tensorops.ops.graphs.calls import run_call
from tensorops.ops.graphs.program_ops import ProgramReader
from tensorops.ops.programs import Program
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.python import tensor_form
from tensorops.schemas.requests import ProgramRequest, RunRequest

VECTOR = {"dtype": "float32", "shape": [None]}
PROGRAMS = {
    "blend": {"inputs": {"alpha": 0.5, "x": VECTOR, "y": VECTOR}, "expr": "alpha * x + (1 - alpha) * y"},
    "my-ends.v2": {
        "inputs": {"x": None},
        "nodes": [
            {"name": "output_1", "op": "min", "inputs": ["x"]},
            {"name": "the.most", "op": "max", "inputs": ["x"]},
            {"name": "inner", "op": "sum", "inputs": ["x"]},
        ],
        "outputs": ["output_1", "the.most"],
        "aliases": {"inputs": {"values": "x"}, "outputs": {"least": "output_1"}},
    },
    "passing": {"expr": "program.blend(x, [8, 8])"},
    "halves": {"expr": "onnx.Split(x, num_outputs=2)"},
    "positive": {"inputs": ["x"], "expr": "x[x > 0]", "outputs": [{"shape": [1]}]},
    "byte": {"inputs": {"x": {"dtype": "uint8"}}, "expr": "x"},
    "noise": {"expr": "uniform(size=2), uniform(size=2)"},
    "lookup": {"inputs": {"row": None, "table": {"ref": "looked-up"}}, "expr": "table[row]"},
    "keeping": {"expr": "x + 1", "outputs": [{"store": "kept"}]},
    "adding": {"inputs": {"x": None, "table": {"ref": "looked-up"}}, "expr": "popxl.add_(table, x)"},
    "counter": {
        "inputs": {"by": {"dtype": "int8"}, "total": {"dtype": "int8", "data": 100}},
        "expr": "new = total + by; new",
    },
    "branching": {
        "inputs": {"x": None, "goes": True},
        "nodes": [{"name": "y", "op": "negative", "inputs": ["x"], "when": "goes"}],
        "outputs": ["y"],
    },
}


@pytest.fixture(scope="module", autouse=True)
def programs(http):
    for name, definition in PROGRAMS.items():
        put(http, name, **definition)
    http.put("/v1/tensors/looked-up", json=[10, 20, 30]).raise_for_status()
    yield
    for entry in http.get("/v1/programs").json()["programs"]:
        http.delete(f"/v1/programs/{entry['name']}")
    http.delete("/v1/tensors/looked-up")


def put(http, name, **definition):
    reply = http.put(f"/v1/programs/{name}", json=definition)
    assert reply.is_success, reply.text
    return reply.json()


def data(reply):
    assert reply.is_success, reply.text
    return [output["data"] for output in reply.json()["outputs"]]


def run(http, expr, seed=None, **inputs):
    return http.post("/v1/run", json={"expr": expr, "inputs": inputs, "seed": seed})


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(1) or function(*given, **named))
    return calls


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ("program.blend(x, [8, 8])", [[4, 6]]),
        ("program.blend(x, y=[8, 8], alpha=1 - 0.75)", [[6, 7]]),
        ("program.blend(0.25, x, [8, 8])[1]", [7]),
        ("program.passing(x) + program.passing([8, 0])", [[12, 10]]),
        ("program.my-ends.v2(values=x)", [0, 4]),
        ("low, high = program.my-ends.v2(x); high, low", [4, 0]),
        ("e = program.my-ends.v2(x + 1); e[0], e[-1], e.output_1, e['the.most'], e.least, e.inner", [1, 5, 1, 5, 1, 6]),
        ("program.halves(x)[1]", [[4]]),
        ("program.positive(x)", [[4]]),
        ("program.byte(200) + program.byte(50 + 50)", [44]),
        ("program.lookup(2) - program.lookup(0)", [20]),
        ("loop(3, 10, body='counter', carry={'total': 'new'}, stack=['new'])", [-126, [110, 120, -126]]),
        ("loop(None, [1, 2], body='counter', carry={'total': 'new'}, scan=['by'])", [103]),
        ("loop(None, [2, 0], body='lookup', scan=['row'], stack=['output'])", [[30, 10]]),
        ("program = top_k(x, 1); program.values-abs(x)", [[4, 0]]),
    ],
)
def test_in_an_expression(http, expr, expected):
    assert data(run(http, expr, x=[0, 4])) == expected


@pytest.mark.parametrize(
    ("expr", "code", "said"),
    [
        ("program.absent(x)", "not_found", "expr, column 1 (program.absent): there is no program 'absent'"),
        ("2 * program.blend@77(x, x)[0]", "not_found", "expr, column 5 (program.blend@77)"),
        ("program.blend(x, x, version=77)", "not_found", "(program.blend@77)"),
        ("program.blend(x)", "arity_mismatch", "also needs 'y'"),
        ("program.blend(x, x, z=x)", "arity_mismatch", "no input 'z'"),
        ("program.blend(x, x=x)", "invalid_request", "'x' is given twice"),
        (
            "program.blend(x + 1, x)",
            "dtype_mismatch",
            "(program.blend): input 'x': the program takes float32, got int64",
        ),
        ("program.blend([[1]], x)", "rank_mismatch", "takes shape [?], got [1, 1]"),
        ("program.byte([300])", "invalid_tensor", "input 'x'"),
        (
            "program.passing([1, 2, 3])",
            "shape_mismatch",
            "(program.passing): expr, column 1 (program.blend): expr, col",
        ),
        ("program.positive(x + 1)", "output_mismatch", "declared with shape [1], but has [2]"),
        ("program.lookup(3)", "invalid_value", "(program.lookup): expr, column 1 (numpy.index)"),
        ("program.my-ends.v2(x) + 1", "invalid_graph", "several results"),
        ("program.my-ends.v2(x).most", "invalid_graph", "no tensor 'most'; it gives 'output_1' and 'the.most'"),
        ("a, b = program.byte(1); b", "invalid_graph", "no output at position 1"),
        ("program.adding(1)", "invalid_graph", "(program.adding): expr, column 1 (popxl.add_): in a graph"),
        ("program.keeping(x)", "invalid_graph", "stores its outputs"),
        ("loop(2, 1, body='counter', carry={'totl': 'new'})", "invalid_graph", "did you mean total"),
        ("loop(2, 1, body='counter', carry={'total': 'old'})", "invalid_graph", "no tensor 'old'"),
        ("loop(2, 1, body='a/b', stack=['x'])", "unknown_op", "not a program's name"),
        ("loop(2, 1, body={'inputs': []}, stack=['x'])", "invalid_graph", "use nodes"),
    ],
)
def test_refusals(http, expr, code, said):
    assert said in refusal(run(http, expr, x=[0, 4]), code)


def test_in_nodes_as_a_lone_op_and_in_a_dry_run(http):
    nodes = [
        {"name": "b", "op": "program.blend", "inputs": {"x": "x", "y": [8, 8]}},
        {"name": "b/x", "op": "program.my-ends.v2", "inputs": ["b"], "outputs": [None, "high"]},
        {"name": "skipped", "op": "program.branching", "inputs": ["x"], "when": "no"},
    ]
    body = {"inputs": {"x": [0, 4], "no": False}, "nodes": nodes, "outputs": ["b", "high", "b/x"]}
    outputs = http.post("/v1/run", json=body).json()["outputs"]
    expected = {"b": [4, 6], "high": 6, "b/x.output_1": 4, "b/x.the.most": 6}
    assert {output["name"]: output["data"] for output in outputs} == expected
    body |= {"inputs": {"x": {"dtype": "float32", "shape": [2]}, "no": False}, "outputs": ["b", "b/x.the.most"]}
    assert [each["shape"] for each in http.post("/v1/run?dry_run=true", json=body).json()["outputs"]] == [[2], []]
    assert data(http.post("/v1/ops/program.blend", json={"inputs": [[0, 4], [8, 8]]})) == [[4, 6]]
    assert "cannot be compared" in refusal(http.post("/v1/compare", json={"expr": "program.byte(1)"}))


def test_a_loop_s_body_calls_programs_that_read_refs(http):
    inner = {"body": {"inputs": ["t", "i"], "expr": "t = t + program.lookup(i)"}, "carry": {"t": "t"}}
    nodes = [{"name": "l", "op": "loop", "inputs": [2, "t", "i"], "attrs": inner, "outputs": ["sum"]}]
    outer = {"body": {"inputs": ["t", "i"], "nodes": nodes}, "carry": {"t": "sum"}, "scan": ["i"]}
    assert data(http.post("/v1/ops/loop", json={"inputs": [None, 0, [0, 2]], "attrs": outer})) == [80]
    assert "but there are 1 inputs" in refusal(http.post("/v1/ops/loop", json={"inputs": [1, 0], "attrs": inner}))


def test_each_use_draws_as_if_it_were_written_out(http):
    written_out = data(run(http, ", ".join(["uniform(size=2)"] * 5), seed=7))
    used = "a, b = program.noise(); c = uniform(size=2); d, e = program.noise(); a, b, c, d, e"
    assert data(run(http, used, seed=7)) == written_out
    assert data(http.post("/v1/programs/noise/run", json={"seed": 7})) == written_out[:2]
    looped = partial(run, http, "loop(3, body='noise', stack=['output_0'])")
    reply = looped()
    assert len(np.unique(data(reply))) == 6
    assert data(looped(reply.json()["seed"])) == data(reply)
    assert "seed" not in run(http, "program.byte(1), loop(1, 1, body='byte', stack=['x'])").json()


def test_a_stored_pipeline_is_described_and_runs_under_v2_and_in_a_diff(http):
    entry = put(http, "ends", inputs={"x": VECTOR}, expr="y = program.passing(x); program.my-ends.v2(y)")
    assert [(port["name"], port["shape"]) for port in entry["outputs"]] == [("output_1", []), ("the.most", [])]
    given = [{"name": "x", "datatype": "FP32", "shape": [2], "data": [0, 4]}]
    asked = [{"name": "OUTPUT1"}, {"name": "y"}]
    assert data(http.post("/v2/models/ends/infer", json={"inputs": given, "outputs": asked})) == [[6], [4, 6]]
    report = http.post("/v1/programs/ends/diff", json={"inputs": [[0, 4]], "observed": {"y": [4, 7], "the.most": 7}})
    assert report.is_success, report.text


def test_a_repeated_request_follows_the_inner_program_at_once(server):
    def stored_and_called(inner, count):
        client.put_program("inner", {"expr": inner})
        return {client.evaluate("program.outer(x)", x=x).item() for _ in range(count)} | {
            client.run_program("outer", [x])["output"].item() for _ in range(count)
        }

    x = np.float32([3])
    with Client(server.url) as client:
        client.put_program("inner", {"expr": "x"})
        client.put_program("outer", {"expr": "program.inner(x) + 1"})
        assert [stored_and_called(inner, 6) for inner in ("x", "x * x", "-x")] == [{4}, {10}, {-2}]
        for name in ("inner", "outer"):
            client.delete_program(name)


def test_a_named_version_stays_and_any_other_follows_a_rollback(http):
    for expr in ("x + 1", "x + 2"):
        put(http, "rolled", expr=expr)
    put(http, "rolled", expr="10 * program.rolled@1(x)")
    expr = "program.rolled(0), program.rolled(0, version=2), loop(3, 0, body='rolled@2', carry={'x': 'output'})"
    assert data(run(http, expr)) == [10, 2, 6]
    http.post("/v1/programs/rolled/activate", json={"version": 1}).raise_for_status()
    assert data(run(http, expr)) == [1, 2, 6]
    assert data(http.post("/v1/ops/program.rolled@3", json={"inputs": [1]})) == [20]


def test_a_circle_is_refused_when_it_is_stored_and_when_it_is_called(tmp_path):
    with in_process(data_dir=tmp_path) as http, pytest.MonkeyPatch.context() as patch:
        put(http, "a", expr="x")
        put(http, "b", expr="loop(1, x, body='a', carry={'x': 'output'})")
        closing = {"expr": "program.b(x)"}
        assert "circle: b -> a -> b" in refusal(http.put("/v1/programs/a", json=closing), "invalid_graph")
        assert "circle: c -> c" in refusal(http.put("/v1/programs/c", json={"expr": "program.c(x)"}), "invalid_graph")
        refusal(http.put("/v1/programs/c", json={"expr": "program.d(x)"}), "not_found")
        assert data(run(http, "program.b(5)")) == [5]
        with patch.context() as racing:  # as two PUTs at once may
            racing.setattr(Program, "outputs", lambda *given: [])
            put(http, "a", **closing)
        assert "circle" in refusal(http.post("/v1/programs/a/run", json={"inputs": [1]}), "invalid_graph")


@pytest.mark.slow
def test_programs_are_the_namespace_s_own_and_are_loaded_off_the_event_loop(tmp_path, monkeypatch):
    first, second, third = teams(tmp_path / "keys.json", a={}, b={}, c={})
    with in_process(data_dir=tmp_path / "data", keys_file=tmp_path / "keys.json") as http:
        for headers, expr in ((first, "x + 1"), (second, "x + 2")):
            http.put("/v1/programs/f", json={"expr": expr}, headers=headers).raise_for_status()
    deadlines, init = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *given: deadlines.append(abandoned.get().deadline) or init(*given))
    with in_process(data_dir=tmp_path / "data", keys_file=tmp_path / "keys.json") as http:
        call = partial(http.post, "/v1/run", json={"expr": "program.f(0)"})
        assert [data(call(headers=headers)) for headers in (first, second, first)] == [[1], [2], [1]]
        refusal(call(headers=third), "not_found")
    assert set(deadlines) == {0}


def test_a_job_pins_every_program_that_it_reaches(tmp_path):
    bench = Bench(tmp_path)
    bench.put_program("inner", {"inputs": {"x": None, "w": tensor_form(np.full(2048, 2.0))}, "expr": "x * w"})
    bench.put_program("outer", {"expr": "sum(program.inner(x))"})
    x = bench.saved("x.npy", np.ones((300, 2048)))
    items = [{"expr": "program.outer(x)", "inputs": {"x": x}}, {"program": "outer", "inputs": [x]}]
    looping = {"expr": "sum(x * loop(1, x[0], body='inner', carry={'x': 'output'}))", "inputs": {"x": x}}
    job = bench.submit(*items, {"op": "program.outer", "inputs": [x]}, looping)
    bench.put_program("inner", {"expr": "x"})
    bench.put_program("outer", {"expr": "x"})
    bench.work()
    results = [bench.manager.result(job, number)["outputs"][0]["data"] for number in range(4)]
    assert [np.frombuffer(each).item() for each in results] == [2 * 300 * 2048] * 4
    bench.close()


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: ops.call("program.f", 1),
        lambda: ops.evaluate("program.f(1)"),
        lambda: ops.call("loop", 1, 1, body="f", stack=["y"]),
    ],
)
def test_in_process_nothing_is_stored(attempt):
    with pytest.raises(InvalidRequest, match="only a service has stored programs"):
        attempt()


class Shelf(dict):
    """Programs by name, with no service."""

    def __init__(self):
        self.engine = compiling_engine()

    def put(self, name, weights=None, **definition):
        self[name] = Program(definition, TRUSTED, weights)

    def call(self, what, **inputs):
        read, limits = ProgramReader(partial(read_input, limits=TRUSTED), self.__getitem__), self.engine.limits
        if what in self:
            return self[what].call(ProgramRequest(inputs=inputs), read, limits)
        return run_call(RunRequest(expr=what, inputs=inputs), read, limits)

    def run(self, what, **inputs):
        return arrays(self.engine, self.call(what, **inputs))[0]


W = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
X = np.random.default_rng(1).standard_normal((80, 512), np.float32)


def layer(w):
    return {"inputs": {"x": {"dtype": "float32", "shape": [None, 512]}, "w": tensor_form(w)}, "expr": "y = x @ w; y"}


def test_weights_stay_their_program_s_and_a_pipeline_is_planned_once(tmp_path, monkeypatch):
    shelf, computed = Shelf(), counting(monkeypatch, Preparation, "compute")
    for name, w in zip("fg", W, strict=True):
        shelf.put(name, Weights(tmp_path / name), **layer(w))
    expr = "program.g(program.f(x))"
    expected = shelf.run("g", x=shelf.run("f", x=X))
    np.testing.assert_array_equal(shelf.run(expr, x=X), expected)
    assert (len(computed), len([*tmp_path.glob("*/*")])) == (2, 2)
    assert [node.title for node in shelf.call(expr, x=X).graph.nodes][:2] == ["f/x", "f/y"]

    again = counting(monkeypatch, engine_module, "make_plan"), counting(monkeypatch, pipelines, "inline")
    np.testing.assert_array_equal(shelf.run(expr, x=X[:70]), expected[:70])
    assert again == ([], [])

    mixed = "f = program.f(x); g = program.g(x); x @ (f.w - g.w) + x @ (g.w - f.w)"
    assert not shelf.run(mixed, x=X).any()

    weights = weakref.ref(shelf["g"].graph.program.weights)
    del shelf["g"]
    gc.collect()
    assert not weights()


def test_a_loop_of_fixed_shapes_reads_its_program_s_prepared_weights(monkeypatch):
    shelf = Shelf()
    shelf.put("f", **layer(W[0]))
    expected = shelf.run("f", x=shelf.run("f", x=X))
    computed = counting(monkeypatch, Preparation, "compute")
    np.testing.assert_array_equal(shelf.run("loop(2, x, body='f', carry={'x': 'y'})", x=X), expected)
    assert not computed


def test_a_growing_loop_keeps_its_body_s_plans(monkeypatch):
    shelf = Shelf()
    shelf.put("f", **layer(W[0]))
    shelf.put("step", expr="x = concat([x, tanh(program.f(x)[-1:])]); x", inputs=["x"])
    grow = partial(shelf.run, "loop(n, x, body='step', carry={'x': 'x'})", n=np.array(3))
    expected = X[:76]
    for _ in range(3):
        expected = shelf.run("step", x=expected)
    for rows in (70, 71):  # The outer graph learns that the length varies.
        grow(x=X[:rows])
    planned = counting(monkeypatch, engine_module, "make_plan")
    np.testing.assert_array_equal(grow(x=X[:76]), expected)
    assert not planned


@pytest.mark.parametrize(
    ("uses", "said"), [("program.p{0}(x)", "nest deeper"), ("program.p{0}(program.p{0}(x))", "inlined")]
)
def test_the_limits_hold_for_the_inlined_graph(uses, said):
    shelf = Shelf()
    shelf.engine.limits = shelf.engine.limits.model_copy(update={"max_program_nodes": 2000})
    shelf.put("p0", expr="x + 1")
    for depth in range(40):
        shelf.put(f"p{depth + 1}", expr=uses.format(depth))
    assert shelf.call("program.p3(1)").graph.nodes
    with pytest.raises(LimitExceeded, match=said):
        shelf.call("program.p40(1)" if said == "nest deeper" else "program.p30(1)")


def test_the_generation_example(client):
    """The logits say that the next token is the sum of all so far, and of the position. Only the cache has those."""
    model = """<ir_version: 10, opset_import: ["": 21]>
    sums (int64[1, N] input_ids, int64[1, T] attention_mask, int64[1, N] position_ids, float[1, 1, P, 1] past)
        => (float[1, 1, 11] logits, float[1, 1, T, 1] present)
        <int64[2] axes = {1, 3}, int64[1] second = {1}, int64 size = {11}, float[2] levels = {-1000, 0}> {
        real = Cast<to = 1>(input_ids) new = Unsqueeze(real, axes) present = Concat<axis = 2>(past, new)
        total = ReduceSum<keepdims = 0>(present) whole = Cast<to = 7>(total) last = ReduceMax(position_ids, second)
        length = ReduceSum(attention_mask, second) both = Add(last, length) moved = Add(whole, both)
        token = Mod(moved, size) logits = OneHot(token, size, levels) }"""
    client.put_program("sums", onnx.parser.parse_model(model).SerializeToString())
    runpy.run_path(Path(__file__).parents[2] / "examples/generate.py")["put_generator"](client, "sums")
    expected = [3, 1, 4]
    for _ in range(8):
        expected.append((sum(expected) + 2 * len(expected) - 1) % 11)
    assert client.run_program("sums.generate", [expected[:3], 8])["output"].tolist() == expected[3:]
    for name in ("sums", "sums.step", "sums.generate"):
        client.delete_program(name)


def test_a_pipeline_is_warm_after_its_own_put_and_after_that_of_a_program_that_it_calls(http, monkeypatch):
    pipeline = {"inputs": {"x": {"dtype": "float32", "shape": [None, 512]}, "table": {"ref": "warm-table"}}}
    with Client(str(http.base_url)) as client:
        client.put_tensor("warm-table", X[:5])
        client.put_program("warm-inner", layer(W[0]))
        for name, definition in (
            ("warm-outer", pipeline | {"expr": "program.warm-inner(x)[:, :1] + sum(table)"}),
            ("warm-inner", layer(W[1])),
        ):
            client.put_program(name, definition)
            with monkeypatch.context() as patch:
                planned = counting(patch, engine_module, "make_plan")
                client.run_program("warm-outer", [X[:1]])
            assert not planned
