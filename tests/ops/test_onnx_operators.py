"""Edges of ONNX's operators. Expected values are onnxruntime 1.32.0's, or follow from the standard's formulas."""

import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

from support.engines import arrays, graph_of, run
from support.tensors import assert_close, assert_same_values
from tensorops import errors, ops

INF, HALF = np.inf, Fraction(1, 2)


def of(dtype):
    return lambda *values: np.array(values, dtype)


i8, i32, i64, f16, f32, f64 = map(of, ("i1", "i4", "i8", "f2", "f4", "f8"))
ROW = f32([[1, 2, 3]])

RESULTS = [
    ("Squeeze", [f32([[1], [2]]), i64()], {}, f32(1, 2)),
    ("Squeeze", [f32([[1], [2]]), i64(0, -3)], {}, f32([1], [2])),
    ("MaxPool", [ROW], {"kernel_shape": [4], "strides": [2]}, f32([[3]])),
    ("MaxPool", [ROW], {"kernel_shape": [4]}, f32([[]])),
    ("MaxPool", [ROW], {"kernel_shape": [3], "auto_pad": ""}, f32([[3]])),
    ("AveragePool", [ROW], {"kernel_shape": [5], "strides": [3], "count_include_pad": 1}, f32([[2]])),
    ("AveragePool", [ROW], {"kernel_shape": [5], "strides": [2], "ceil_mode": 1}, f32([[]])),
    ("LpPool", [ROW], {"kernel_shape": [4], "strides": [2], "p": 1}, f32([[6]])),
    ("QuantizeLinear", [f32([-1, 0], [1, 2]), f32(0, 1), i8(3, 3)], {}, i8([-128, 3], [127, 5])),
    ("DequantizeLinear", [i8([1, 2]), f32(0, 1)], {}, f32([0, 2])),
    ("Pad", [i32(1, 2, 3), i64(-4, 2), 7], {}, i32(7)),
    ("ReduceMean", [i64(2**62 + 1, 2**62 + 3, 2**62 + 6)], {}, i64(2**62 + 3)),
    ("ReduceMean", [i32([-7, 0], [7, 0], [-8, 0]), i64(1)], {}, i32([-3], [3], [-4])),
    ("ReduceLogSum", [i32(2**31 - 1, 2**31 - 1)], {}, i32(22)),
    ("ReduceL2", [i32(2**31 - 1, 2**31 - 1)], {}, i32(2**31 - 1)),
    ("Gemm", [i64([2**53 + 1]), i64([1]), i64(1)], {"alpha": -2.0, "beta": 0.0}, i64([-(2**54) - 2])),
    (
        "ScatterND",
        [i64(2**62, -1), i64([0], [1], [0]), i64(2**62, -2, 2**62 + 3)],
        {"reduction": "mean"},
        i64(2**62 + 1, -2),
    ),
    ("GatherND", [f32(1, 2), np.zeros((2, 3, 0), "i8")], {"batch_dims": 1}, f32([1] * 3, [2] * 3)),
    ("MeanVarianceNormalization", [f64(1, 3)], {"axes": [], "epsilon": 1.0}, f64(-0.5, 0.5)),
    ("RMSNormalization", [f16(300, -300), f32(2, 3)], {}, f32(2, -3)),
    ("Resize", [f32(0, 1, 2, 3), None, f32(0.6)], {"coordinate_transformation_mode": "align_corners"}, f32(0, 3)),
    ("BlackmanWindow", [2], {"output_datatype": "int32"}, i32(0, 1)),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), RESULTS)
def test_results(tuned, op, inputs, attrs, expected):
    assert_same_values(run(tuned, f"onnx.{op}", *inputs, **attrs), expected)


HEADS = np.ones((1, 2, 2, 2), np.float32)


@pytest.mark.parametrize(
    ("error", "op", "inputs", "attrs"),
    [
        (errors.ShapeMismatch, "MaxPool", [ROW], {"kernel_shape": [5]}),
        (errors.ShapeMismatch, "Conv", [ROW, f32([[1, 1, 1, 1]])], {"strides": [2]}),
        (errors.InvalidValue, "ConvTranspose", [ROW, ROW], {"auto_pad": "VALID", "pads": [1, 1]}),
        (errors.ShapeMismatch, "Attention", [HEADS] * 3, {"q_num_heads": 1}),
        (errors.ShapeMismatch, "Attention", [HEADS[0]] * 3, {}),
        (errors.ShapeMismatch, "Attention", [*[HEADS] * 3, f32(0, 0, 0)], {}),
        (errors.ArityMismatch, "Attention", [*[HEADS] * 3, None, HEADS], {}),
        (errors.InvalidValue, "Attention", [*[HEADS] * 3, None, None, None, i64(3)], {}),
        (errors.ShapeMismatch, "RotaryEmbedding", [HEADS, HEADS[0], HEADS[0]], {"rotary_embedding_dim": 4}),
        (errors.ShapeMismatch, "NegativeLogLikelihoodLoss", [HEADS[0, 0], i64(0)], {}),
        (errors.InvalidValue, "NegativeLogLikelihoodLoss", [HEADS[0, 0], i64(0, 2)], {}),
    ],
)
def test_refusals(reference, error, op, inputs, attrs):
    with pytest.raises(error, match=f"^onnx.{op}: "):
        run(reference, f"onnx.{op}", *inputs, **attrs)


def results_of(engine, op, names, *inputs, **attrs):
    node = {"name": "node", "op": f"onnx.{op}", "inputs": list(inputs), "attrs": attrs}
    return arrays(engine, graph_of(engine, nodes=[node], outputs=[f"node.{name}" for name in names]))


def test_zeros_are_quantised_with_a_scale_of_1(tuned):
    y, scale, zero_point = results_of(tuned, "DynamicQuantizeLinear", ["y", "y_scale", "y_zero_point"], f32(0, -0.0))
    assert (y.tolist(), scale, zero_point) == ([0, 0], 1, 0)


def test_attention_caps_before_it_masks(tuned):
    q, k, mask = f32([[[1], [2]]]), f32([[[1], [3]]]), f32([1, -INF], [-INF, -INF])
    products = f32([1, 3], [2, 6])
    capped = 2 * np.tanh(products / 2)
    for mode, expected in enumerate([products, capped, capped + mask, f32([1, 0], [0, 0])]):
        names = ["output", "qk_matmul_output"]
        y, scores = results_of(tuned, "Attention", names, q, k, k, mask, softcap=2.0, qk_matmul_output_mode=mode)
        assert_close(scores[0, 0], expected)
        assert y.ravel().tolist() == [1, 0]


def test_an_ignored_class_adds_nothing_even_if_it_is_impossible(tuned):
    scores = f32([-INF, 0], [-1, -2])
    assert run(tuned, "onnx.NegativeLogLikelihoodLoss", scores, i64(-100, 1), ignore_index=-100) == 2


@pytest.mark.parametrize(("dtype", "margin"), [("float32", 18), ("float64", 40)])
def test_log_softmax_keeps_the_digits_of_a_probability_next_to_1(tuned, dtype, margin):
    result = run(tuned, "onnx.LogSoftmax", np.array([0, -margin], dtype))
    np.testing.assert_allclose(result[0], -math.log1p(math.exp(-margin)), rtol=1e-6)


@pytest.mark.slow
def test_no_op_asks_the_onnx_package():
    script = """if True:
        import sys
        sys.modules["onnx"] = None
        from tensorops import ops
        from tensorops.ops import catalogue
        for op in (each for each in catalogue.OPS.values() if each.dialect == "onnx"):
            example = catalogue.example(op)
            ops.call(op.name, *example["inputs"], **example.get("attrs", {}))
    """
    subprocess.run([sys.executable, "-c", script], check=True)


SOURCES = {
    "half_pixel": lambda at, scale, old, new: (at + HALF) / scale - HALF,
    "half_pixel_symmetric": lambda at, scale, old, new: (
        HALF * old * (1 - new / (scale * old)) + (at + HALF) / scale - HALF
    ),
    "pytorch_half_pixel": lambda at, scale, old, new: (at + HALF) / scale - HALF if new > 1 else 0,
    "align_corners": lambda at, scale, old, new: Fraction(at * (old - 1), max(new - 1, 1)),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + HALF) / scale,
    "tf_crop_and_resize": lambda at, scale, old, new: (
        (old - 1) * (Fraction(1, 10) + (Fraction(at, new - 1) if new > 1 else HALF) * Fraction(9, 10))
    ),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}


def assert_resizes_exactly(engine, transformation, old, scale, **target):
    x, attrs = np.arange(old, dtype=np.float64), {"coordinate_transformation_mode": transformation, **target}
    linear = run(engine, "onnx.Resize", x, f32(0.1, 1), mode="linear", **attrs)
    sources = [min(max(SOURCES[transformation](at, scale, old, linear.size), 0), old - 1) for at in range(linear.size)]
    np.testing.assert_allclose(linear, np.float64(sources), rtol=1e-14)
    for name, rounding in ROUNDINGS.items():
        nearest = run(engine, "onnx.Resize", x, f32(0.1, 1), nearest_mode=name, **attrs)
        assert nearest.tolist() == [*map(rounding, sources)], (old, name, target)


@pytest.mark.parametrize("transformation", SOURCES)
def test_resize_has_exact_coordinates(tuned, transformation):
    for old, new in [(14, 19), (26, 22), (6, 1)]:
        assert_resizes_exactly(tuned, transformation, old, Fraction(new, old), sizes=[new])
    assert_resizes_exactly(tuned, transformation, 21, Fraction(3, 5), scales=[0.6])


@pytest.mark.slow
@pytest.mark.parametrize("transformation", SOURCES)
def test_resize_has_exact_coordinates_at_many_sizes(tuned, transformation):
    for old, new in np.random.default_rng(0).integers(1, 60, (60, 2)).tolist():
        if old != new:
            assert_resizes_exactly(tuned, transformation, old, Fraction(new, old), sizes=[new])
            assert_resizes_exactly(tuned, transformation, 97, Fraction(new, old), scales=[new / old])


def test_resize_tells_positions_apart_that_float32_cannot(tuned):
    x = np.zeros(2**25 + 3, np.int8)
    x[2**24 + 1] = 1
    assert run(tuned, "onnx.Resize", x, sizes=[3], coordinate_transformation_mode="align_corners").tolist() == [0, 1, 0]


def test_resize_takes_a_roi_whose_fractions_pass_int64(tuned):
    attrs = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9}
    assert run(tuned, "onnx.Resize", f32(1, 2, 3), f32(1e-30, 2), sizes=[5], **attrs).tolist() == [1, 2, 3, 9, 9]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_smallest_put_nan_after_infinity(dtype):
    x = np.array([np.nan, np.inf, 0.0, -0.0, -np.inf, -1], dtype)
    assert ops.call("onnx.TopK", x, [6], largest=False)[1].tolist() == [4, 5, 2, 3, 1, 0]


def test_shrink_keeps_a_large_integer_s_digits():
    assert ops.call("onnx.Shrink", [2**60 + 3, -(2**60) - 3, 0], bias=1.0).tolist() == [2**60 + 2, -(2**60) - 2, 0]
