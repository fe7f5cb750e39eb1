"""Files that take a rare way through LiteRT, each with its inputs and the answer of its reference kernels.

differential/test_tflite_models.py holds the answers to ai-edge-litert 2.4.1.
"""

import numpy as np

from support.tflite_files import Operator, byte, chain, constant, tensor

f32, i8, u8, i16, i32 = np.float32, np.int8, np.uint8, np.int16, np.int32
X, Y, Z = tensor("x"), tensor("y"), tensor("z")
ONE_STEP = {1: 1, 2: 1}
NEXT_SCALE = np.nextafter(f32(0.1), f32(1))


def _pair(kind, dtype, scales, *options):
    x, y, z = (tensor(name, dtype, (4,), scale) for name, scale in zip("xyz", scales, strict=True))
    return chain(Operator(kind, [x, y], z, *options))


def _layer(kind, table, options, x, weights, bias, result):
    operands = [tensor("x", *x), constant("w", *weights), constant("b", *bias)]
    return chain(Operator(kind, operands, tensor("y", *result), table, options))


def _slice(begin, end, size, masks):
    bounds = [constant(name, i32([each])) for name, each in (("begin", begin), ("end", end), ("strides", 1))]
    operands = [tensor("x", shape=(5,)), *bounds]
    return chain(Operator("STRIDED_SLICE", operands, tensor("y", shape=(size,)), "StridedSlice", masks | {5: byte(1)}))


def _pool(x, result, window):
    options = {0: byte(1), **ONE_STEP, 3: window, 4: window}
    return chain(Operator("MAX_POOL_2D", [tensor("x", *x)], tensor("y", *result), "Pool2D", options))


_HALVES = [i16([0, 1, -1, 32767]), i16([2, -2, 6, 2])]
_PIXEL = (1, 1, 1, 2)

CASES = {
    "only the newer operator code": (
        chain(Operator("MUL", [X, Y], Z, code={3: 18})),
        [f32([2, 3]), f32([4, 5])],
        f32([8, 15]),
    ),
    "only the older operator code": (
        chain(Operator("MUL", [X, Y], Z, code={0: byte(18)})),
        [f32([2, 3]), f32([4, 5])],
        f32([8, 15]),
    ),
    "MUL combines scales in float64": (
        _pair("MUL", "int8", (0.08192767, 0.039005805, 0.21055895)),
        [i8([-41, -82, -94, -47]), i8([-94, -47, 41, 82])],
        i8([58, 58, -58, -58]),
    ),
    "RELU divides scales in float64": (
        chain(Operator("RELU", [tensor("x", "int8", (4,), 0.2)], tensor("y", "int8", (4,), 0.26666667))),
        [i8([2, 6, 10, 14])],
        i8([1, 4, 7, 10]),
    ),
    "a uint8 layer combines scales in float64": (
        _layer(
            "FULLY_CONNECTED",
            "FullyConnected",
            {},
            ("uint8", (4, 1), 0.1),
            (u8([[1]]), 0.7),
            (i32([0]), 0.07),
            ("uint8", (4, 1), 0.14),
        ),
        [u8([[1], [3], [5], [7]])],
        u8([[0], [1], [2], [3]]),
    ),
    "ADD of int16 by shifts": (_pair("ADD", "int16", (1, 0.25, 1), "Add"), _HALVES, i16([1, 0, 1, 32767])),
    "SUB of int16 by shifts": (_pair("SUB", "int16", (1, 0.25, 1), "Sub"), _HALVES, i16([-1, 2, -3, 32766])),
    "ADD of int16 at any scale": (
        _pair("ADD", "int16", (1, 0.25, 1), "Add", {1: byte(0)}),
        _HALVES,
        i16([1, 1, 1, 32767]),
    ),
    "ADD of int16 without options": (_pair("ADD", "int16", (1, 0.25, 1)), _HALVES, i16([1, 1, 1, 32767])),
    "an offset from a negative begin": (_slice(-3, 3, 3, {}), [f32([0, 1, 2, 3, 4])], f32([2, 3, 4])),
    "an offset from a masked begin": (_slice(2, 2, 2, {0: 1}), [f32([0, 1, 2, 3, 4])], f32([0, 1])),
    "groups under floats, with equal scales": (
        _layer(
            "CONV_2D",
            "Conv2D",
            ONE_STEP,
            ("float32", _PIXEL),
            (i8([100, -50]).reshape(2, 1, 1, 1), [0.5, 0.5]),
            (f32([0, 0]),),
            ("float32", _PIXEL),
        ),
        [f32([[[[0.3, 1]]]])],
        f32([[[[15.098041, -25.000002]]]]),
    ),
    "a channel whose scale is 0": (
        _layer(
            "CONV_2D",
            "Conv2D",
            ONE_STEP,
            ("int8", _PIXEL, 0.5),
            (i8([1, 2, 3, 4]).reshape(2, 1, 1, 2), [0, 0.5]),
            (i32([5, 6]), [0, 0.25]),
            ("int8", _PIXEL, 1, 3),
        ),
        [i8([[[[10, 20]]]])],
        i8([[[[3, 32]]]]),
    ),
    "RESHAPE between scales a last bit apart": (
        chain(
            Operator(
                "RESHAPE",
                [tensor("x", "int8", (2,), 0.1), constant("shape", i32([1, 2]))],
                tensor("y", "int8", (1, 2), NEXT_SCALE),
            )
        ),
        [i8([-128, 127])],
        i8([[-128, 127]]),
    ),
    "a pool between scales a last bit apart": (
        _pool(("int8", _PIXEL, 0.1), ("int8", _PIXEL, NEXT_SCALE), 1),
        [i8([[[[-128, 127]]]])],
        i8([[[[-128, 127]]]]),
    ),
    "a pool that is larger than its input": (
        _pool(("float32", _PIXEL), ("float32", (1, 0, 0, 2)), 3),
        [f32([[[[1, 2]]]])],
        np.zeros((1, 0, 0, 2), f32),
    ),
    "QUANTIZE for each channel": (
        chain(Operator("QUANTIZE", [tensor("x", shape=(2, 2))], tensor("y", "int8", (2, 2), [0.5, 2], [1, -3], 1))),
        [f32([[1, 1], [-0.25, 999]])],
        i8([[3, -2], [0, 127]]),
    ),
    "DEQUANTIZE with a zero point for each channel": (
        chain(Operator("DEQUANTIZE", [tensor("x", "int8", (2,), [0.5, 2], [1, -3])], Y)),
        [i8([4, 4])],
        f32([1.5, 14]),
    ),
    "RESHAPE to a scalar by its option": (
        chain(Operator("RESHAPE", [tensor("x", shape=(1, 1))], tensor("y", shape=()), "Reshape", {0: i32([0])})),
        [f32([[7]])],
        np.array(7, f32),
    ),
    "RESHAPE by its option, beside an operand of int64": (
        chain(
            Operator(
                "RESHAPE",
                [X, constant("shape", np.int64([2, 1]))],
                tensor("y", shape=(1, 2)),
                "Reshape",
                {0: i32([1, 2])},
            )
        ),
        [f32([1, 2])],
        f32([[1, 2]]),
    ),
}
