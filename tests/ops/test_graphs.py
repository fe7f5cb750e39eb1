"""Graphs and expressions, through `POST /v1/run` and `ops.evaluate`."""

import numpy as np
import pytest

from support.engines import engine_with, evaluate, graph_of
from support.servers import refusal
from support.tensors import assert_same_bits
from tensorops import errors, ops
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.reference import FUNCTIONS

XY = {"x": [1.0, -2.0], "y": [10.0, 20.0]}


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "inputs": list(inputs), "attrs": attrs}


def run(http, *nodes, inputs=XY, outputs=None, query=""):
    return http.post(
        f"/v1/run{query}", json={"inputs": inputs, "nodes": nodes, "outputs": outputs or [nodes[-1]["name"]]}
    )


def data(response):
    assert response.is_success, response.text
    return {output["name"]: output["data"] for output in response.json()["outputs"]}


def test_dialects_mix_and_nodes_come_in_any_order(http):
    nodes = [node("out", "where", "c", "s", 0), node("s", "onnx.Add", "x", "y"), node("c", "greater", "x", 0)]
    assert data(run(http, *nodes, outputs=["out", {"name": "c", "dtype": "bool"}, "x"])) == {
        "out": [11, 0],
        "c": [True, False],
        "x": [1, -2],
    }


def test_one_of_several_results(http):
    top = node("top", "top_k", "y", k=1)
    assert data(run(http, top, node("n", "negative", "top.values"), outputs=["n", "top.indices"])) == {
        "n": [-20],
        "top.indices": [1],
    }
    assert list(data(run(http, top))) == ["top.values", "top.indices"]
    assert ".values or .indices" in refusal(run(http, top, node("n", "negative", "top")), "invalid_graph")


@pytest.mark.parametrize(
    ("nodes", "said"),
    [
        ([node("a", "add", "x", "b"), node("b", "add", "a", "y")], "cycle"),
        ([node("a", "add", "a", "x")], "cycle"),
        ([node("a", "popxl.add", "x", "elsewhere")], "node 'a' (popxl.add): rhs: the graph has no input or node named"),
        ([node("a", "abs", "x"), node("a", "abs", "y")], "is taken"),
        ([node("x", "abs", "y")], "is taken"),
        ([node("a", "abs", "x.values")], "no result 'values'"),
    ],
)
def test_broken_graphs(http, nodes, said):
    assert said in refusal(run(http, *nodes), "invalid_graph")


def test_the_whole_graph_is_checked_before_any_of_it_runs(http):
    would_fail_running = node("a", "take", "x", [5])
    response = run(http, would_fail_running, node("c", "argwhere", "a"), node("b", "onnx.Add", "c", "x"))
    assert refusal(response, "dtype_mismatch").startswith("node 'b' (onnx.Add): A and B")
    assert response.json()["loc"] == ["nodes", 2]
    assert refusal(run(http, would_fail_running), "invalid_value").startswith("node 'a' (numpy.take)")


def test_placement_is_checked_at_each_node(http):
    inputs = {
        "a": {"data": [1.0], "device": "ipu:0"},
        "b": {"data": [2.0], "device": "ipu:1", "tile_set": "io"},
        "f": [3.0],
    }
    assert "node 's'" in refusal(run(http, node("s", "add", "a", "b"), inputs=inputs), "placement_mismatch")
    nodes = [
        node("free", "abs", "f"),
        node("moved", "popxl.ipu_copy", "a", destination=1),
        node("tiles", "popxl.io_tile_copy", "b"),
        node("s", "popxl.add", "moved", "tiles"),
        node("t", "add", "s", "free"),
        node("home", "to_device", "t", device="cpu"),
    ]
    outputs = run(http, *nodes, inputs=inputs, outputs=["free", "t", "home"]).json()["outputs"]
    assert [(each["device"], each.get("tile_set"), each["data"]) for each in outputs] == [
        ("cpu", None, [3]),
        ("ipu:1", "compute", [6]),
        ("cpu", None, [6]),
    ]
    refusal(run(http, *nodes, node("u", "add", "home", "t"), inputs=inputs), "placement_mismatch")
    refusal(run(http, node("m", "popxl.ipu_copy", "a", destination=9), inputs=inputs), "device_unavailable")
    refusal(run(http, node("m", "popxl.io_tile_copy", {"data": 1, "device": "cpu"})), "placement_mismatch")


@pytest.mark.parametrize(
    ("expr", "shape", "values"),
    [
        ("argwhere(x > 0) + 1", [None, 1], [[1], [3]]),
        ("sum(argwhere(x > 0), axis=0)", [1], [2]),
        ("take(x, argwhere(x > 0)[:, 0])[:5]", [None], [1, 3]),
        ("argwhere(x > 0)[:1]", [None, 1], [[0]]),
        ("argwhere(x > 0)[20000:]", [None, 1], []),
        ("argwhere(argwhere(x > 0)[:, 0])", [None, 1], [[1]]),
    ],
)
def test_sizes_that_depend_on_data(http, expr, shape, values):
    described = http.post("/v1/run?dry_run=true", json={"expr": expr, "inputs": {"x": {"dtype": "f32", "shape": [3]}}})
    assert described.json()["outputs"][0]["shape"] == shape
    assert ops.evaluate(expr, x=[1, -2, 3]).tolist() == values


def test_a_shape_read_from_an_operand_is_never_taken_from_the_plan_cache(http):
    for shape in ([2, 3], [3, 2]):
        assert ops.evaluate("onnx.Reshape(x, s + 0)", x=np.arange(6), s=shape).shape == tuple(shape)
    assert ops.evaluate("onnx.ConstantOfShape(count_nonzero(x)[None])", x=np.ones(50_000)).shape == (50_000,)
    blind = {"inputs": [[1, 2], {"dtype": "int64", "shape": [1]}]}
    assert "needs its data" in refusal(http.post("/v1/ops/onnx.Reshape?dry_run=true", json=blind), "invalid_tensor")


def test_the_plan_cache_tells_scalars_apart():
    x = np.array([1], np.int8)
    assert [ops.call("add", x, scalar).dtype for scalar in (1, 1.0, True)] == ["int8", "float64", "int8"]
    assert [np.signbit(ops.call("multiply", [1.0], zero)[0]) for zero in (0.0, -0.0)] == [False, True]


def test_a_repeated_call_in_process_sees_its_new_arrays():
    for number in range(3):
        x = np.array([number, 1])
        assert ops.evaluate("x - y * [1, 10] + 2", y=x, x=2 * x).tolist() == [number + 2, -6]
        assert ops.call("subtract", 3 * x, x).tolist() == [2 * number, 2]


@pytest.mark.slow
def test_plans_are_cached_within_a_bound():
    engine = engine_with()
    calls = [graph_of(engine, expr=f"x * {number} + x", inputs={"x": [1]}) for number in range(5000)]
    assert [int(engine.run(call)[0].tensor.array[0]) for call in calls] == list(range(1, 5001))
    assert engine.cached(calls[-1]) is engine.prepare(calls[-1])
    assert engine.cached(calls[0]) is None


X = np.arange(-5, 7, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ("a * x + (1 - a) * -x", 0.25 * X + 0.75 * -X),
        ("x ** 2 // 3 % 2 ** 2", X**2 // 3 % 4),
        ("(-1 < x <= 2) | ~(x != 6)", ((X > -1) & (X <= 2)) | (X == 6)),
        ("x[1:, ::-2][..., None][-1]", X[1:, ::-2][..., None][-1]),
        ("where(x > 0, x, -inf)", np.where(X > 0, X, -np.inf)),
        ("x @ permute_dims(x, (1, 0))", X @ X.T),
        ("sum(x, 0, keepdims=True)", X.sum(0, keepdims=True)),
        ("astype(x, dtype='int8') << 1", X.astype(np.int8) << 1),
        ("clip(x, max=a)", X.clip(max=0.25)),
        ("clip(x, None, 2)", X.clip(max=2)),
        ("concat([x, -x], axis=1)", np.concat([X, -X], axis=1)),
        ("stack(x, x)", np.stack([X, X])),
        ("top_k(x, 1).indices", np.full((3, 1), 3)),
        ("x[0] + [1, 2, 3, 4]", X[0] + np.array([1, 2, 3, 4])),
        ("tosa.select(x > 0, astype(x, int64), 0, version='1.1')", X.clip(0).astype(np.int64)),
        ("  np.abs(\n x)", abs(X)),
        ("1 / 0", np.inf),
        ("x", X),
    ],
)
def test_expressions(expr, expected):
    result = ops.evaluate(expr, x=X, a=0.25)
    assert_same_bits(result, expected)
    assert result.flags.writeable
    assert not np.shares_memory(result, X)


def test_an_expression_with_several_results(http):
    assert list(data(http.post("/v1/run", json={"expr": "top_k(x, k=1)", "inputs": XY}))) == ["values", "indices"]
    assert [part.tolist() for part in ops.evaluate("min(x), max(y)", **XY)] == [-2, 20]


@pytest.mark.parametrize(
    "expr",
    [
        *("__import__('os').getcwd()", "x.__class__", "(lambda: 1)()", "[i for i in x]", "x if x else y", "x and y"),
        *(
            "x +",
            "",
            "import os",
            "f'{x}'",
            "'text'",
            "(z := 1)",
            "x[:y]",
            "x[0] = 1; x",
            "a = x",
            "x; y",
            "a, b = x; a",
            "a, b, c = top_k(x, 1); a",
            "a += x; a",
            "x[0.5]",
            "sum(*x)",
            "sum(**x)",
            "z",
            "1j",
        ),
        *(
            "x is y",
            "{1: 2}",
            "x.sum()",
            "sum(x, axis=y)",
            "1e999",
            "x\0",
            "-" * 5000 + "x",
            "(" * 500 + "x" + ")" * 500,
        ),
    ],
)
def test_what_is_not_an_expression(expr):
    with pytest.raises(errors.InvalidGraph, match="expr"):
        ops.evaluate(expr, **XY)


def test_a_product_is_not_computed_again_after_a_shape_that_depends_on_it(reference, monkeypatch):
    products = []
    monkeypatch.setitem(FUNCTIONS, Structural.MATMUL, lambda a, b, dtype: products.append(a) or a @ b)
    x = np.arange(-90, 110).reshape(2, 100)
    (kept,) = evaluate(reference, "y = matrix_transpose(x) @ x @ x[0]; y[nonzero(y > 0).output_0] + 1", x=x)
    np.testing.assert_array_equal(kept, (y := x.T @ x @ x[0])[y > 0] + 1)
    assert len(products) == 2


def test_an_error_names_its_place_in_the_expression():
    with pytest.raises(errors.ShapeMismatch, match=r"expr, column 9 \(numpy.add\)"):
        ops.evaluate("1 + abs(x + z)", x=[1, 2], z=[1, 2, 3])
    with pytest.raises(errors.UnknownOp, match=r"column 5.*did you mean where"):
        ops.evaluate("1 + wher(x)", x=1)


def test_arithmetic_on_literals_is_bounded():
    for expr in ("9 ** 9 ** 9 ** 9", "1 << 10 ** 12"):
        with pytest.raises(errors.InvalidTensor, match="too large"):
            ops.evaluate(expr)
    with pytest.raises(errors.LimitExceeded, match="TENSOROPS_MAX_NODES"):
        ops.evaluate("x" + " + x" * 1001, x=[1])
    assert ops.evaluate("x" + " + x" * 1000, x=[1]).tolist() == [1001]


@pytest.mark.parametrize(
    "expr",
    [
        "x[:, None] + x",
        "sum(x[:, None] * x)",
        "full((10**6, 0), 0) @ full((0, 10**6), 0)".replace("10**6", "1000000"),
        "sum(full((1099511627776, 0), 1.0), axis=1)",
        "arange(1000000000000)",
        "tile(x, (1000000, 1000000, 1000000))",
        "repeat(x, 4611686018427387904)",
        "unstack(x)",
    ],
)
def test_small_inputs_cannot_ask_for_huge_results(expr):
    with pytest.raises(errors.LimitExceeded):
        ops.evaluate(expr, x=np.zeros(10**6, np.int8))
