"""Departures of ai-edge-litert 2.4.1, as run on x86-64."""

import numpy as np

from tensorops.ops.comparing.departures.departure import (
    Departure,
    TracedCall,
    accepted,
    accepted_floats,
    has_empty_operand,
    is_subnormal,
    lowest_over_minus_one,
    named,
    nan_results,
    refused_for,
)
from tensorops.schemas.dtypes import dtypes
from tensorops.schemas.messages import listing

FUSED = named("tflite", "add sub mul div")


def _taken_as_quantised(ops: str, names: str) -> Departure:
    text = f"LiteRT also runs {listing(names.split())}, but as quantised values, which mean nothing without a scale."
    return Departure(named("tflite", ops), text, refused_for(names))


def _repeats_an_axis(call: TracedCall) -> bool:
    order, rank = call.attrs.get("perm", ()), len(call.operands[0].shape)
    return call.code == "shape_mismatch" and rank > 0 and len({axis % rank for axis in order}) < len(order)


def _has_one_element_each(call: TracedCall) -> bool:
    return call.code == "shape_mismatch" and all(set(operand.shape) <= {1} for operand in call.operands)


def _overshoots_int16(call: TracedCall) -> np.ndarray:
    x, y = (
        (values.astype(np.float64) - call.attrs.get(f"{name}_zero_point", 0)) * call.attrs[f"{name}_scale"]
        for name, values in (("x", call.x), ("y", call.y))
    )
    return np.asarray(abs(x + y) / call.attrs["output_scale"] > 2**15 - 2**8 - 1)


DEPARTURES = [
    Departure(
        [*FUSED, *named("tflite", "conv_2d depthwise_conv_2d fully_connected max_pool_2d average_pool_2d")],
        "LiteRT's built-in kernels clamp infinities to the largest finite value.",
        accepted_floats,
        at=lambda call: np.isinf(call.result),
    ),
    Departure(
        FUSED,
        "XNNPACK, LiteRT's default, keeps infinities but flushes float32 subnormals to zero.",
        accepted("float32"),
        at=lambda call: is_subnormal(call.x) | is_subnormal(call.y) | is_subnormal(call.result),
        kernels="xnnpack",
    ),
    Departure(
        ["tflite.max_pool_2d"],
        "LiteRT's reference kernel passes over a NaN.",
        accepted_floats,
        at=nan_results,
    ),
    Departure(
        ["tflite.quantize"],
        "LiteRT converts to int32 before it saturates, which C++ leaves undefined for NaN and from 2^31 steps on.",
        accepted("float32"),
        at=lambda call: ~(abs(call.x) < 2**31 * np.min(call.attrs["output_scale"])),
    ),
    Departure(
        ["tflite.add"],
        "In LiteRT, int8 and uint8 need quantisation data, which tflite.quantized_add takes.",
        refused_for("int8 uint8"),
    ),
    _taken_as_quantised("mul", "int8 uint8"),
    _taken_as_quantised("div relu relu6", "int8 int16 uint8"),
    _taken_as_quantised("tanh relu_n1_to_1", "int8 uint8"),
    _taken_as_quantised("exp", "int8 int16"),
    _taken_as_quantised("not_equal", "int16"),
    Departure(
        ["tflite.mul"],
        "For uint32, LiteRT wraps RELU_N1_TO_1's lower bound, so that every result is 1.",
        lambda call: accepted("uint32")(call) and call.attrs.get("fused_activation_function") == "RELU_N1_TO_1",
        at=lambda call: call.result == 0,
    ),
    Departure(
        named("tflite", "div floor_div"),
        "In LiteRT, the lowest integer over -1 may saturate rather than wrap.",
        accepted("int8 int16 int32"),
        at=lowest_over_minus_one,
    ),
    Departure(
        ["tflite.floor_mod"],
        "LiteRT dies of SIGFPE on the lowest int32 or int64 modulo -1.",
        accepted("int32 int64"),
        given=lowest_over_minus_one,
    ),
    Departure(
        named("tflite", "add mul maximum minimum"),
        "LiteRT's optimised kernels for float32 add and mul, and for int8 maximum and minimum, "
        "broadcast some operands past rank 8.",
        lambda call: call.code == "rank_exceeded" and call.dtype in dtypes("float32 int8"),
        kernels="builtin",
    ),
    Departure(
        ["tflite.pow"],
        "LiteRT allows a rank past 8 when y has one element.",
        lambda call: call.code == "rank_exceeded" and set(call.operands[1].shape) <= {1},
    ),
    Departure(
        ["tflite.pow"],
        "LiteRT raises int32 by way of float64, so a power that overflows does not wrap.",
        accepted("int32"),
        at=lambda call: abs(call.x.astype(np.float64) ** call.y) >= 2**31,
    ),
    Departure(
        ["tflite.quantized_add"],
        "LiteRT's optimised 8-bit kernels narrow the sum to int16 first, so one far out of range may saturate "
        "at the wrong end.",
        accepted("int8 uint8"),
        at=_overshoots_int16,
        kernels="builtin",
    ),
    Departure(
        ["tflite.quantized_add"],
        "XNNPACK, LiteRT's default, rounds in another way, so an 8-bit result may differ by 1.",
        accepted("int8 uint8"),
        at=lambda call: np.ones(call.result.shape, bool),
        kernels="xnnpack",
    ),
    Departure(
        named("tflite", "quantized_sub quantized_mul"),
        "LiteRT takes an output_scale so small that its kernel then shifts by an amount that C++ leaves undefined.",
        lambda call: call.code == "invalid_value" and any(each in str(call.outcome) for each in ("2^-1", "2^30")),
    ),
    Departure(
        named("tflite", "select select@2.4"),
        "LiteRT itself also takes complex64, and one-element operands of different ranks.",
        _has_one_element_each,
    ),
    Departure(
        ["tflite.transpose"],
        "For a scalar, LiteRT reads past the shape: it leaves the result unwritten, or never ends.",
        lambda call: call.code is None and not call.operands[0].shape,
    ),
    Departure(
        named("tflite", "maximum minimum"),
        "LiteRT does not look at the dtype of empty operands.",
        lambda call: call.code == "dtype_unsupported" and has_empty_operand(call),
    ),
    Departure(
        ["tflite.reshape"],
        "LiteRT allows a -1 beside a 0, although any size would then fit.",
        lambda call: call.code == "shape_mismatch" and {-1, 0} <= set(call.attrs.get("shape", ())),
    ),
    Departure(["tflite.transpose"], "LiteRT does not check that no axis repeats.", _repeats_an_axis),
]
