"""Products of dequantised tensors, which the importer makes exact integer sums."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from support.diffs import definition_at, diff_of
from support.tensors import assert_same_bits
from tensorops import errors, ops

SHAPES = {"Conv": ((2, 40, 5, 5), (6, 40, 3, 3)), "MatMul": ((2, 3, 300), (300, 6)), "Gemm": ((3, 300), (300, 6))}


def integers(rng, dtype, shape=()):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def tensors_for(op, x_dtype="uint8", w_dtype="int8", channels=(), bias=None):
    rng = np.random.default_rng(0)
    x_shape, w_shape = SHAPES[op]
    tensors = {"x": integers(rng, x_dtype, x_shape), "xs": np.float32(0.0123), "xz": integers(rng, x_dtype)}
    scales = np.float32(rng.uniform(0.001, 0.01, channels))
    tensors |= {"w": integers(rng, w_dtype, w_shape), "ws": scales, "wz": integers(rng, w_dtype, channels)}
    if bias == "floats":
        tensors["bf"] = np.float32(rng.normal(size=6))
    elif bias:
        tensors |= {"b": np.int32(rng.integers(-(10**5), 10**5, 6)), "bs": tensors["xs"] * scales}
        tensors |= {"bz": np.zeros(channels, "int32")}
    return tensors


@pytest.fixture
def save(tmp_path):
    def save(op, tensors, *, x_attrs=None, w_attrs=None, inputs=None, before=(), **attrs):
        """`inputs` has the declared shapes. x is one of them, unless `before` makes it."""
        inputs = inputs or {"x": [None] * tensors["x"].ndim}
        own = {"x": x_attrs or {}, "w": {"axis": 0 if op == "Conv" else -1} | (w_attrs or {}), "b": {"axis": 0}}
        nodes = [
            helper.make_node("DequantizeLinear", [n, f"{n}s", f"{n}z" * (f"{n}z" in tensors)], [f"{n}f"], **own[n])
            for n in own
            if f"{n}s" in tensors
        ]
        operands = ["xf", "wf", "bf"][: 2 + ("b" in tensors or "bf" in tensors)]
        nodes += [helper.make_node(op, operands, ["y"], **attrs), helper.make_node("Relu", ["y"], ["z"])]
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensors[name].dtype), shape)
            for name, shape in inputs.items()
        ]
        weights = [
            numpy_helper.from_array(np.asarray(each), n) for n, each in tensors.items() if n not in ("x", "real")
        ]
        graph = helper.make_graph([*before, *nodes], "g", declared, [onnx.ValueInfoProto(name="z")], weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return save


def exact(op, tensors, *, joins_bias=True):
    """A convolution is padded by 1."""
    spread = (-1, 1, 1) if op == "Conv" else (-1,)
    x = tensors["x"].astype("int64") - tensors.get("xz", 0)
    w = tensors["w"].astype("int64") - np.reshape(tensors.get("wz", 0), (*spread, 1) if op == "Conv" else spread)
    if op == "Conv":
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    sums = np.einsum("nchwij,mcij->nmhw", windows, w) if op == "Conv" else x @ w
    bias = tensors.get("bf")
    if "b" in tensors and joins_bias:
        sums += tensors["b"].reshape(spread)
    elif "b" in tensors:
        bias = np.float32(tensors["b"] - tensors["bz"]) * tensors["bs"]
    real = np.float32(sums) * np.reshape(tensors["xs"] * tensors["ws"], spread)
    return real if bias is None else real + bias.reshape(spread)


def product_of(path, **inputs):
    return ops.load(path).run(inputs, ["y"])["y"]


def is_rewritten(path):
    return any(node["op"].endswith("Integer") for node in definition_at(path)["nodes"])


@pytest.mark.parametrize("channels", [(), (1,), (6,)])
@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")])
@pytest.mark.parametrize(
    ("op", "bias"), [("MatMul", None), *((op, bias) for op in ("Conv", "Gemm") for bias in (None, "int32", "floats"))]
)
@pytest.mark.slow
def test_the_sum_is_exact_and_scaled_once(save, op, bias, dtypes, channels):
    tensors = tensors_for(op, *dtypes, channels, bias)
    path = save(op, tensors, **{"pads": [1] * 4} if op == "Conv" else {})
    assert_same_bits(product_of(path, x=tensors["x"]), exact(op, tensors))


def test_transposed_weights_have_a_scale_for_each_row(save):
    tensors = tensors_for("Gemm", channels=(6,), bias="int32")
    path = save("Gemm", tensors | {"w": tensors["w"].T}, w_attrs={"axis": 0}, transB=1, transA=0, alpha=1.0, beta=1.0)
    assert_same_bits(product_of(path, x=tensors["x"]), exact("Gemm", tensors))


def test_without_zero_points_the_dtype_is_the_quantisers(save):
    tensors = {name: each for name, each in tensors_for("MatMul").items() if not name.endswith("z")}
    tensors["real"] = tensors["x"] * tensors["xs"]
    before = [helper.make_node("QuantizeLinear", ["real", "xs"], ["x"])]
    path = save("MatMul", tensors, before=before, inputs={"real": [None] * 3})
    assert_same_bits(product_of(path, real=tensors["real"]), exact("MatMul", tensors))


@pytest.mark.parametrize(
    "change", [{"bs": np.float32(0.001)}, {"bz": np.int32(7)}, {"b": np.full(6, 2**31 - 1000, "int32")}], ids=min
)
def test_a_bias_that_cannot_join_the_sum_is_added_as_floats(save, change):
    tensors = tensors_for("Gemm", bias="int32") | change
    assert_same_bits(product_of(save("Gemm", tensors), x=tensors["x"]), exact("Gemm", tensors, joins_bias=False))


@pytest.mark.parametrize(("length", "fits"), [(33025, True), (33026, False)])
def test_the_longest_sum_does_not_overflow(save, length, fits):
    x, w = np.full((1, length), 255, "uint8"), np.full((length, 1), -128, "int8")
    path = save("MatMul", {"x": x, "xs": np.float32(1), "w": w, "ws": np.float32(1), "wz": np.int8(127)})
    assert is_rewritten(path) == fits
    assert product_of(path, x=x).item() == pytest.approx(-255 * 255 * length, rel=2**-15)


HALVES = {"xs": np.float16(0.01), "ws": np.float16(0.01)}
LEFT_ALONE = {
    "scales along the sum": ("MatMul", {"ws": np.ones(300, "f4")}, {"w_attrs": {"axis": 0}}),
    "zero points along the sum": ("MatMul", {"wz": np.ones(300, "i1")}, {"w_attrs": {"axis": 0}}),
    "a scale for each input channel": ("Conv", {"xs": np.ones(40, "f4")}, {}),
    "filters scaled by input channel": ("Conv", {"ws": np.ones(40, "f4")}, {"w_attrs": {"axis": 1}}),
    "transposed, and scaled by column": (
        "Gemm",
        {"w": np.ones((6, 300), "i1"), "ws": np.ones(300, "f4")},
        {"transB": 1},
    ),
    "blocks": (
        "MatMul",
        {"ws": np.ones((3, 6), "f4"), "wz": np.ones((3, 6), "i1")},
        {"w_attrs": {"axis": 0, "block_size": 100}},
    ),
    "16 bits": ("MatMul", {"x": np.ones((2, 300), "i2"), "xz": np.int16(0)}, {}),
    "float16 scales": ("MatMul", HALVES, {}),
    "float16 results": ("MatMul", {}, {name: {"output_dtype": 10} for name in ("x_attrs", "w_attrs")}),
    "weights that a call may replace": ("MatMul", {}, {"inputs": {"x": [2, 3, None], "w": [300, 6]}}),
    "a scale that a call may replace": ("MatMul", {}, {"inputs": {"x": [2, 3, 300], "xs": []}}),
    "alpha": ("Gemm", {}, {"alpha": 2.0}),
    "beta": ("Gemm", {"bf": np.ones(6, "f4")}, {"beta": 2.0}),
    "transA": ("Gemm", {"x": np.ones((300, 3), "u1")}, {"transA": 1}),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_any_other_product_is_that_of_the_floats(save, case):
    op, change, options = LEFT_ALONE[case]
    tensors = tensors_for(op) | change
    assert not is_rewritten(path := save(op, tensors, **options))
    assert ops.load(path).run({"x": tensors["x"]})["z"].size


def test_the_nodes_and_tensors_are_still_the_files(save):
    tensors = tensors_for("Conv", channels=(6,), bias="int32")
    path, inputs = save("Conv", tensors, pads=[1] * 4), {"x": tensors["x"]}
    model = ops.load(path)
    every = model.run(inputs, all_tensors=True)
    assert every.keys() == {"xf", "wf", "bf", "y", "z"}
    assert_same_bits(every["xf"], (np.float32(tensors["x"]) - tensors["xz"]) * tensors["xs"])
    assert_same_bits(every["y"], exact("Conv", tensors))
    assert_same_bits(every["z"], model.run(inputs)["z"])
    reply = diff_of(path, inputs, observed=every | {"y": every["y"] + 1})
    assert [(layer["node"], layer["op"]) for layer in reply["layers"][3:]] == [(3, "onnx.Conv"), (4, "onnx.Relu")]
    assert (reply["first"]["tensor"], reply["first"]["own_count"]) == ("y", every["y"].size)


def test_errors_name_the_files_node(save):
    tensors = tensors_for("Conv", bias="int32")
    with pytest.raises(errors.ShapeMismatch, match=r"node 'y\b.*for 7 channels"):
        product_of(save("Conv", tensors), x=tensors["x"][:, :7])
    with pytest.raises(errors.ShapeMismatch, match=r"node 'y' \(onnx.Conv\).*each of 6 channels"):
        product_of(save("Conv", tensors | {"b": tensors["b"][:1]}), x=tensors["x"])
    with pytest.raises(errors.ShapeMismatch, match="node 'wf'"):
        product_of(save("Conv", tensors | {"ws": np.ones(5, "f4")}), x=tensors["x"])
