"""TOSA, TFLite, ND4J and PopXL beyond select and add. The differential suite holds the first two to their runtimes."""

import math

import numpy as np
import pytest

from support.engines import run
from support.tensors import assert_close, assert_same_values
from tensorops import errors

NAN, INF = np.nan, np.inf


def of(dtype):
    return lambda *values: np.array(values, dtype)


i8, u8, i16, i32, i64, f32, flags = map(of, ("i1", "u1", "i2", "i4", "i8", "f4", bool))
MATRIX, LOWEST = i32([1, 2, 3], [4, 5, 6]), -(2**31)
HALVING = {"multiplier": 2**30, "shift": 31}
SCALES = {"x_scale": 0.25, "y_scale": 0.125, "output_scale": 0.5}
RELU6 = {"fused_activation_function": "RELU6"}

RESULTS = [
    ("onnx.Clip", [f32(-INF, INF)], {}, f32(-3.4028235e38, 3.4028235e38)),
    ("onnx.Clip", [f32(-INF, INF), np.array(0, "f4")], {}, f32(0, 3.4028235e38)),
    ("onnx.Clip", [f32(-INF, INF), None, np.array(6, "f4")], {}, f32(-3.4028235e38, 6)),
    ("tosa.sub", [i32(5, -1), i32(7, 2**31 - 1)], {}, i32(-2, LOWEST)),
    ("tosa.mul", [i8(-128, 100), i8(-128, 100)], {}, i32(16384, 10000)),
    ("tosa.mul", [i32(3, -3, 2**30), i32(1, 1, 2)], {"shift": 1}, i32(2, -1, 2**30)),
    ("tosa.intdiv", [i32(7, -7), i32(2, 2)], {}, i32(3, -3)),
    ("tosa.pow", [f32(2, 0), f32(3, 1)], {}, f32(8, 0)),
    ("tosa.arithmetic_right_shift", [i8(-5, 6, 7), i8(1, 2, 0)], {"round": True}, i8(-2, 2, 7)),
    ("tosa.logical_right_shift", [i8(-128, -1), i8(1, 7)], {}, i8(64, 1)),
    ("tosa.logical_left_shift", [i8(1, 3), i8(7, 1)], {}, i8(-128, 6)),
    ("tosa.maximum", [f32(NAN, 1, 2), f32(1, NAN, 3)], {}, f32(NAN, NAN, 3)),
    ("tosa.minimum", [f32(NAN, 1, 2), f32(1, NAN, 3)], {"nan_mode": "IGNORE"}, f32(1, 1, 2)),
    ("tosa.table", [i8(-128, 0), np.arange(127, -129, -1).astype(np.int8)], {}, i8(127, -1)),
    ("tosa.table", [i16(-32768, -32704, 32767), 2 * np.arange(513, dtype=np.int16)], {}, i32(0, 128, 131070)),
    ("tosa.negate", [i8(-128, 5)], {"input1_zp": 1, "output_zp": 2}, i8(127, -2)),
    ("tosa.abs", [i32(-3, 3)], {}, i32(3, 3)),
    ("tosa.clz", [i64(0, 1, -1, 2**40)], {}, i64(64, 63, 0, 23)),
    ("tosa.clamp", [f32(NAN, -5, 9)], {"min_val": -1, "max_val": "Infinity", "nan_mode": "IGNORE"}, f32(-1, -1, 9)),
    ("tosa.cast", [f32(0.5, 1.5, -2.5, 300, -INF)], {"out_dtype": "int8"}, i8(0, 2, -2, 127, -128)),
    ("tosa.rescale", [i32(3, -3, 1000)], {"out_dtype": "int8", **HALVING, "output_zp": 1}, i8(3, 0, 127)),
    ("tosa.rescale", [i8(-1)], {"out_dtype": "int16", **HALVING, "input_unsigned": True, "input_zp": 55}, i16(100)),
    ("tosa.tile", [i8([1, 2])], {"multiples": [2, 2]}, i8([1, 2, 1, 2], [1, 2, 1, 2])),
    ("tflite.add", [f32(-3, 2, 5), 2], RELU6, f32(0, 4, 6)),
    ("tflite.sub", [i32(-3, 2, 5), 2], {"fused_activation_function": "RELU_N1_TO_1"}, i32(-1, 0, 1)),
    ("tflite.mul", [i16(-3, 256), 256], {}, i16(-768, 0)),
    ("tflite.div", [i32(7, -7), 2], {}, i32(3, -3)),
    ("tflite.floor_div", [i32(7, -7), 2], {}, i32(3, -4)),
    ("tflite.floor_mod", [f32(7, -7, -4), 2], {}, f32(1, 1, -0.0)),
    ("tflite.pow", [i32(2, -3), 3], {}, i32(8, -27)),
    ("tflite.squared_difference", [i32(1, 9), 4], {}, i32(9, 25)),
    ("tflite.maximum", [f32(NAN, 1, 2), f32(1, NAN, 3)], {}, f32(1, NAN, 3)),
    ("tflite.minimum", [f32(NAN, 1, 2), f32(1, NAN, 3)], {}, f32(1, NAN, 2)),
    ("tflite.round", [f32(-0.5, 0.5, 1.5, -2.5)], {}, f32(0, 0, 2, -2)),
    ("tflite.relu", [f32(-1, -0.0, 7)], {}, f32(0, -0.0, 7)),
    ("tflite.relu6", [f32(-1, 3, 7)], {}, f32(0, 3, 6)),
    ("tflite.relu_n1_to_1", [f32(-3, 0.5, 7)], {}, f32(-1, 0.5, 1)),
    ("tflite.cast", [f32(NAN, -1.5, 3e9, -INF)], {"out_data_type": "int32"}, i32(2**31 - 1, -1, 2**31 - 1, LOWEST)),
    ("tflite.quantized_add", [i8(1, -1, 127), i8(0, 0, 127)], SCALES, i8(1, -1, 95)),
    ("tflite.quantized_add", [u8(0, 136, 255), u8(0, 4, 0)], {**SCALES, **RELU6, "x_zero_point": 128}, u8(0, 5, 12)),
    ("tflite.quantized_add", [i16(30000, 8), i16(30000, 8)], {**SCALES, "output_scale": 0.125}, i16(32767, 24)),
    ("nd4j.add", [i8([127], [1]), i8(1, 2)], {}, i8([-128, -127], [2, 3])),
    ("nd4j.cast", [f32(-1.5)], {"dtype": "int8"}, i8(-1)),
    ("popxl.cast", [f32(-1.5)], {"data_type": "int8"}, i8(-1)),
    *((op, [MATRIX], {"shape": [6]}, MATRIX.ravel()) for op in ("tosa.reshape", "tflite.reshape")),
    *((op, [MATRIX], {"shape": [-1]}, MATRIX.ravel()) for op in ("nd4j.reshape", "popxl.reshape")),
    *((op, [i8(7)], {"shape": [2, 1]}, i8([7], [7])) for op in ("tflite.broadcast_to", "nd4j.broadcast_to")),
    *((op, [MATRIX], {}, MATRIX.T) for op in ("nd4j.permute", "popxl.transpose")),
    ("tosa.transpose", [MATRIX], {"perms": [1, 0]}, MATRIX.T),
    ("tflite.transpose", [MATRIX], {"perm": [-1, 0]}, MATRIX.T),
]

REFUSALS = [
    *(
        (errors.UnpredictableResult, *call)
        for call in [
            ("tosa.sub", [i32(LOWEST), 1], {}),
            ("tosa.mul", [i32(2**30), 4], {"shift": 1}),
            ("tosa.intdiv", [i32(1), 0], {}),
            ("tosa.intdiv", [i32(LOWEST), -1], {}),
            ("tosa.pow", [f32(-1), 2], {}),
            ("tosa.logical_left_shift", [i8(1), 8], {}),
            ("tosa.abs", [i32(LOWEST)], {}),
            ("tosa.cast", [f32(NAN)], {"out_dtype": "int8"}),
            ("tosa.rescale", [i32(2)], {"out_dtype": "int8", "multiplier": 1, "shift": 2}),
            ("tosa.rescale", [i32(2)], {"out_dtype": "int8", "multiplier": 1, "shift": 63}),
        ]
    ),
    (errors.DTypeUnsupported, "tosa.cast", [i64(1)], {"out_dtype": "float32"}),
    (errors.DTypeUnsupported, "tflite.add", [i8(1), i8(1)], {}),
    (errors.InvalidValue, "tosa.clamp", [i8(1)], {"min_val": 2, "max_val": 1}),
    (errors.InvalidTensor, "tosa.clamp", [i8(1)], {"min_val": 0, "max_val": 300}),
    (errors.InvalidValue, "tosa.rescale", [i16(1)], {"out_dtype": "int8", **HALVING, "input_zp": 1}),
    (errors.ShapeMismatch, "tosa.rescale", [i8(1, 2)], {"out_dtype": "int8", **HALVING, "per_channel": True}),
    (errors.ShapeMismatch, "tosa.reshape", [MATRIX], {"shape": [-1]}),
    (errors.RankExceeded, "tosa.reshape", [i8(1)], {"shape": [1] * 7}),
    (errors.InvalidValue, "tflite.floor_div", [f32(1), 0], {}),
    (errors.InvalidValue, "tflite.quantized_add", [i16(1), i16(1)], {**SCALES, "x_zero_point": 1}),
    (errors.InvalidValue, "tflite.quantized_add", [i8(1), i8(1)], {**SCALES, "output_scale": 1e-9}),
    (errors.InvalidRequest, "tflite.quantized_add", [i8(1), i8(1)], {**SCALES, "x_scale": NAN}),
    (errors.ShapeMismatch, "popxl.reshape", [i8()], {"shape": [0]}),
]

LIKE_NUMPY = [
    (np.bitwise_and, i32, "tosa.bitwise_and"),
    (np.bitwise_or, i32, "tosa.bitwise_or"),
    (np.bitwise_xor, i32, "tosa.bitwise_xor"),
    (np.invert, i32, "tosa.bitwise_not"),
    (np.logical_and, flags, "tosa.logical_and tflite.logical_and"),
    (np.logical_or, flags, "tosa.logical_or tflite.logical_or"),
    (np.logical_xor, flags, "tosa.logical_xor"),
    (np.logical_not, flags, "tosa.logical_not tflite.logical_not"),
    (np.equal, f32, "tosa.equal tflite.equal"),
    (np.not_equal, f32, "tflite.not_equal"),
    (np.less, f32, "tflite.less"),
    (np.less_equal, f32, "tflite.less_equal"),
    (np.greater, f32, "tosa.greater tflite.greater"),
    (np.greater_equal, f32, "tosa.greater_equal tflite.greater_equal"),
    (np.abs, f32, "tflite.abs"),
    (np.negative, f32, "tflite.neg"),
    (np.sign, f32, "tflite.sign"),
    (np.square, f32, "tflite.square"),
    (np.sqrt, f32, "tflite.sqrt"),
    (np.reciprocal, f32, "tosa.reciprocal"),
    (np.ceil, f32, "tosa.ceil tflite.ceil"),
    (np.floor, f32, "tosa.floor tflite.floor"),
    (np.exp, f32, "tosa.exp tflite.exp"),
    (np.log, f32, "tosa.log tflite.log"),
    (np.sin, f32, "tosa.sin tflite.sin"),
    (np.cos, f32, "tosa.cos tflite.cos"),
    (np.tanh, f32, "tosa.tanh tflite.tanh"),
    (lambda x: x**-0.5, f32, "tosa.rsqrt tflite.rsqrt"),
    (lambda x: 1 / (1 + np.exp(-x)), f32, "tosa.sigmoid tflite.logistic"),
    (lambda x: f32(*map(math.erf, x)), f32, "tosa.erf"),
]


@pytest.fixture(params=["reference", "tuned"])
def engine(request):
    return request.getfixturevalue(request.param)


def test_results(engine):
    for op, inputs, attrs, expected in RESULTS:
        assert_same_values(run(engine, op, *inputs, **attrs), expected)


@pytest.mark.parametrize(("error", "op", "inputs", "attrs"), REFUSALS)
def test_refusals(reference, error, op, inputs, attrs):
    with pytest.raises(error, match=f"^{op}: "):
        run(reference, op, *inputs, **attrs)


def test_ops_that_mean_what_numpy_means(engine):
    for function, make, ops in LIKE_NUMPY:
        inputs = [make(0, 0, 1.5, -2.5, 3), make(0, 6, 0, -2.5, 1)][: getattr(function, "nin", 1)]
        with np.errstate(all="ignore"):
            expected = function(*inputs)
        for op in ops.split():
            assert_close(run(engine, op, *inputs), expected)
