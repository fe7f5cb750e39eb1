"""diff. The dumps in tests/cases/models are LiteRT's, and the .tosa files are the real converter's."""

import copy

import numpy as np
import onnx.parser
import pytest

from support.diffs import MODELS, arrays_in, definition_at, diff_of
from tensorops.ops import importers
from tensorops.ops.local import LoadedProgram
from tensorops.schemas import errors
from tensorops.schemas.limits import Limits

NETS = ["dense_int8", "vision_int8"]
NODES = [(net, node) for net in NETS for node in range(len(arrays_in(f"{net}.npz")))]
# The pad has no tensor in its lowering, and a fault after the sub could as well be that of the reshape that follows.
LOWERED = [
    pytest.param(net, node, marks=[pytest.mark.slow] * (net != "dense_int8"))
    for net, node in NODES
    if (net, node) not in (("vision_int8", 0), ("dense_int8", 6))
]
DENSE, DENSE_INPUTS, DENSE_DUMP = (
    MODELS / "dense_int8.tflite",
    *map(arrays_in, ("dense_int8.inputs.npz", "dense_int8.npz")),
)
X = np.random.default_rng(0).standard_normal((1, 2, 4, 4)).astype(np.float32)


def inputs_of(net):
    return [*arrays_in(f"{net}.inputs.npz").values()]


def column(reply, field):
    return [layer[field] for layer in reply["layers"]]


def graph(*nodes, inputs=("x",), outputs=None):
    """Each node is a name, an op and its inputs, and last perhaps its attrs."""
    listed = [
        {"name": name, "op": op, "inputs": [each for each in rest if type(each) is not dict]}
        | next(({"attrs": each} for each in rest if type(each) is dict), {})
        for name, op, *rest in nodes
    ]
    return {"inputs": list(inputs), "nodes": listed, "outputs": outputs or [nodes[-1][0]]}


def with_a_fault(definition, name, change):
    """The definition, in which `change`, a node over "faulty", now stands between a tensor and its readers."""
    changed = copy.copy(definition)
    place = next(place for place, node in enumerate(definition["nodes"]) if node["name"] == name)
    nodes = [definition["nodes"][place] | {"name": "faulty"}, change | {"name": name}]
    return changed | {"nodes": [*definition["nodes"][:place], *nodes, *definition["nodes"][place + 1 :]]}


def flipping(like, *places):
    mask = np.zeros_like(like)
    mask.flat[list(places)] = 32
    return {"op": "bitwise_xor", "inputs": ["faulty", mask]}


@pytest.mark.parametrize("net", NETS)
def test_litert_and_the_lowering_agree_at_every_node(net):
    inputs, dump = inputs_of(net), arrays_in(f"{net}.npz")
    observed = diff_of(MODELS / f"{net}.tflite", inputs, observed=dump)
    assert (observed["agree"], observed["first"], column(observed, "node")) == (True, None, [*range(len(dump))])
    assert column(observed, "matched") == list(dump)
    assert column(observed, "count") == column(observed, "own_count") == [0] * len(dump)
    lowered = diff_of(MODELS / f"{net}.tflite", inputs, MODELS / f"{net}.tosa")
    assert [(each["op"], each["count"]) for each in lowered["layers"] if each["count"] != 0] == [
        ("tflite.pad", None)
    ] * (net == "vision_int8")
    assert diff_of(MODELS / f"{net}.tosa", inputs, MODELS / f"{net}.tflite")["agree"]


@pytest.mark.parametrize(("net", "node"), NODES)
@pytest.mark.slow
def test_a_devices_fault_is_found_at_its_node_and_is_inherited_after_it(net, node):
    path, inputs, (name, right) = (
        MODELS / f"{net}.tflite",
        inputs_of(net),
        [*arrays_in(f"{net}.npz").items()][node],
    )
    device = LoadedProgram(with_a_fault(definition_at(path), name, flipping(right, 1, 5)))
    dump = device.run(inputs, all_tensors=True)
    reply = diff_of(path, inputs, observed={name: each for name, each in dump.items() if name != "faulty"})
    assert [reply["first"][field] for field in ("node", "tensor", "count", "max_abs", "rule")] == [
        node,
        name,
        2,
        32,
        None,
    ]
    assert [np.ravel_multi_index(each["index"], right.shape) for each in reply["first"]["places"]] == [1, 5]
    assert sum(reply["first"]["spread"]) == 2
    assert column(reply, "own_count") == [2 * (each == node) for each in column(reply, "node")]
    assert all("earlier node" in each["rule"] for each in reply["layers"][node + 1 :] if each["count"])


@pytest.mark.slow
@pytest.mark.parametrize("is_gross", [False, True])
@pytest.mark.parametrize(("net", "node"), LOWERED)
def test_a_lowerings_fault_is_found_at_its_node(net, node, is_gross):
    """The right values are in the lowering too, just before the faulty step, and must not be taken for the result."""
    path, inputs, lowering = (
        MODELS / f"{net}.tflite",
        inputs_of(net),
        definition_at(MODELS / f"{net}.tosa"),
    )
    tensors = LoadedProgram(lowering).run(inputs, all_tensors=True)
    right = diff_of(path, inputs, lowering)["layers"][node]
    copies = [
        each["name"]
        for each in lowering["nodes"]
        if tensors[each["name"]].tobytes() == tensors[right["matched"]].tobytes()
    ]
    name = copies[-1] if right["op"] == "tflite.reshape" else copies[0]
    change = (
        {"op": "tosa.bitwise_not", "inputs": ["faulty"]}
        if is_gross
        else flipping(tensors[name], *range(0, right["size"], 7))
    )
    first = diff_of(path, inputs, with_a_fault(lowering, name, change))["first"]
    assert (first["node"], first["count"]) == (node, right["size"] if is_gross else -(-right["size"] // 7))


def test_rounding_twice_for_once_is_named():
    inputs = {"x": np.arange(-128, 128, dtype=np.int8).reshape(256, 1)}
    scales = {"input_scale": 1, "filter_scale": 0.3, "output_scale": 4}
    once, twice = (
        graph(("y", "tflite.fully_connected", "x", np.int8([[3], [5]]), scales | more))
        for more in ({}, {"rounding": "twice"})
    )
    first = diff_of(once, inputs, twice)["first"]
    assert first["count"] == first["own_count"] > 0
    assert first["rule"].startswith(
        "This node rounds once, after a multiply in float64, whereas the other side rounds twice"
    )


def test_a_wrong_zero_point_is_named():
    shifted = np.clip(DENSE_DUMP["fully_connected_1"].astype(int) + 3, -128, 127).astype(np.int8)
    assert "all off by 3" in diff_of(DENSE, DENSE_INPUTS, observed={"fully_connected_1": shifted})["first"]["rule"]


def test_part_of_a_dump_says_nothing_of_the_other_nodes():
    wrong = DENSE_DUMP["logistic_3"] ^ 1
    reply = diff_of(
        DENSE, DENSE_INPUTS, observed={"fully_connected_0": DENSE_DUMP["fully_connected_0"], "logistic_3": wrong}
    )
    assert column(reply, "count") == [0, None, None, 128, *[None] * 5]
    assert column(reply, "own_count") == [0, *[None] * 8]
    assert column(reply, "matched").count(None) == 7


def test_a_dump_may_hold_the_inputs_the_weights_and_flat_or_bare_values():
    dump = {**DENSE_INPUTS, "fully_connected_0/filter": np.zeros((16, 16), np.int8), "": np.zeros(3)}
    dump |= {"fully_connected_0": DENSE_DUMP["fully_connected_0"].ravel(), "tanh_4": DENSE_DUMP["tanh_4"].tolist()}
    assert column(diff_of(DENSE, [], observed=dump), "count").count(0) == 2


@pytest.mark.parametrize(
    ("observed", "error", "words"),
    [
        ({"tanh_5": [1]}, errors.InvalidRequest, "did you mean .*tanh_4"),
        ({}, errors.InvalidRequest, "nothing to compare"),
        (DENSE_INPUTS, errors.InvalidRequest, "nothing to compare"),
        ({"tanh_4": DENSE_DUMP["tanh_4"].view(np.uint8)}, errors.DTypeMismatch, "is uint8, but the program gives int8"),
        ({"tanh_4": DENSE_DUMP["tanh_4"].T}, errors.ShapeMismatch, "'tanh_4': has shape"),
        ({"tanh_4": [300] * 128}, errors.InvalidTensor, "tanh_4"),
    ],
)
def test_a_dump_that_does_not_fit_is_refused(observed, error, words):
    with pytest.raises(error, match=words):
        diff_of(DENSE, DENSE_INPUTS, observed=observed)


def test_floats_differ_by_their_bits_unless_there_is_a_tolerance():
    model, near = {"expr": "t = x * 2\nt + 1"}, {"t": np.nextafter(X * 2, np.inf)}
    first = diff_of(model, [X], observed=near)["first"]
    assert (first["op"], first["count"], "set a tolerance" in first["rule"]) == ("numpy.multiply", 32, True)
    assert diff_of(model, [X], observed=near, tolerance={"ulps": 1})["agree"]
    broken = diff_of(model, [X], observed={"output": np.where(X.max() == X, np.nan, X * 2 + 1)})["first"]
    assert (broken["node"], broken["count"], broken["max_abs"], broken["rule"]) == (1, 1, None, None)


def test_a_node_that_was_fused_into_the_next_has_no_counterpart():
    apart = graph(("a", "add", "x", 2), ("b", "maximum", "a", 0), ("c", "multiply", "b", "b"))
    fused = graph(("p", "tflite.add", "x", 2, {"fused_activation_function": "RELU"}), ("q", "square", "p"))
    reply = diff_of(apart, [X], fused)
    assert (reply["agree"], column(reply, "matched"), column(reply, "count")) == (True, [None, "p", "q"], [None, 0, 0])


def test_channels_may_move_and_names_may_mislead():
    first = graph(("a", "exp", "x"), ("b", "tanh", "a"), ("c", "sum", "b"))
    last = graph(("b", "exp", "image"), ("a", "tanh", "b"), ("c", "sum", "a"))
    reply = diff_of(first, [X], last | {"inputs": {"image": {"shape": [None, 4, 4, 2]}}}, tolerance={"ulps": 4})
    assert (column(reply, "matched"), column(reply, "count")) == (["b", "a", "c"], [0, 0, 0])


@pytest.mark.parametrize("op", ["multiply", "maximum", "subtract"])
def test_a_swapped_op_is_found_among_layers_that_are_all_alike(op):
    def chain(odd):
        return graph(*((f"t{n + 1}", odd if n == 20 else "add", f"t{n}", 3) for n in range(30)), inputs=["t0"])

    reply = diff_of(chain("add"), [X], chain(op))
    assert reply["first"]["node"] == 20
    assert [layer["node"] for layer in reply["layers"] if layer["own_count"]] == [20]


def test_outputs_always_correspond():
    unrelated = diff_of(graph(("y", "abs", "x")), [X], graph(("z", "sum", "x")))["first"]
    assert (unrelated["matched"], unrelated["count"], unrelated["own_count"]) == ("z", 32, None)
    assert unrelated["rule"] == "The other side gives float32 [], whereas this one gives float32 [1, 2, 4, 4]."
    assert diff_of(graph(("y", "abs", "x")), [X], graph(("z", "cos", "x")))["first"]["own_count"] == 32
    with pytest.raises(errors.ArityMismatch, match="the other model: takes 2 inputs"):
        diff_of(graph(("y", "abs", "x")), [X], {"expr": "a + b"})


def test_a_model_beside_itself_has_every_node_matched():
    reply = diff_of(MODELS / "dense_int8.tosa", [DENSE_INPUTS["x"]], MODELS / "dense_int8.tosa")
    assert column(reply, "matched") == column(reply, "tensor")
    assert column(reply, "node") == [*range(len(definition_at(MODELS / "dense_int8.tosa")["nodes"]))]


def test_an_onnx_node_keeps_its_index_whatever_it_expands_to():
    text = """
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[1, 2, 4, 4] x) => (float y) <int64[1] k = {2}> {
            half = Constant<value_float = 0.5>()
            low, high = own.Both(x)
            top, where = TopK(high, k)
            y = Mul(top, half)
        }
        <domain: "own", opset_import: ["": 21]>
        Both (x) => (a, b) { t = Abs(x)  a = Neg(t)  b = Add(t, t) }
    """
    model = importers.definition_of(onnx.parser.parse_model(text).SerializeToString(), {}, Limits())
    dump = LoadedProgram(model).run([X], all_tensors=True)
    reply = diff_of(model, [X], observed=dump | {"high": dump["high"] + 1})
    assert column(reply, "op") == ["onnx.Constant", "own.Both", "onnx.TopK", "onnx.Mul"]
    assert (column(reply, "node"), column(reply, "tensor")) == ([0, 1, 2, 3], ["half", "high", "top", "y"])
    assert column(reply, "own_count") == [0, 32, 16, 0]


def test_values_that_a_node_cannot_take_leave_its_own_count_open():
    model = graph(("i", "argmax", "x", {"axis": 0}), ("y", "take", "x", "i"))
    reply = diff_of(model, [np.arange(3.0)], observed={"i": 99, "y": 2.0})
    assert (column(reply, "count"), column(reply, "own_count")) == ([1, 0], [1, None])
