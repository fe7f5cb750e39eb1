"""Departures of onnxruntime 1.32.0's CPU kernels, as run on x86-64."""

import numpy as np

from tensorops.ops.comparing.departures.departure import (
    Departure,
    TracedCall,
    accepted,
    accepted_floats,
    lowest_over_minus_one,
    named,
    nan_results,
    zero_results,
)
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.messages import listing
from tensorops.schemas.tensors import Tensor

POWERS = dtypes("int32 int64 float16 float32 float64")


def _no_kernel(ops: str, names: str) -> Departure:
    missing = dtypes(names)
    return Departure(
        named("onnx", ops),
        f"onnxruntime has no kernel for {listing(names.split(), 'or')}.",
        lambda call: call.code is None and call.dtype in missing,
    )


def _beyond_the_result_dtype(call: TracedCall) -> Array:
    low, high = DType.of(call.result.dtype).bounds
    whole = np.trunc(call.x.astype(np.float64))
    return np.asarray(~((whole >= low) & (whole < float(high + 1))))


DEPARTURES = [
    Departure(
        ["onnx.Where"],
        "onnxruntime turns a -0.0 picked from X into +0.0.",
        lambda call: call.code is None and call.dtype.is_float,
        at=lambda call: call.x & zero_results(call) & np.signbit(call.result),
    ),
    Departure(["onnx.Where"], "onnxruntime drops the payloads of float16 NaNs.", accepted("float16"), at=nan_results),
    _no_kernel("Where", "bool int16 uint16 uint64 bfloat16"),
    _no_kernel("NonZero", "int8 int16 uint16 uint32 uint64 bfloat16 float64"),
    Departure(
        ["onnx.NonZero"],
        "For a scalar, onnxruntime gives shape [1, count].",
        lambda call: call.code is None and not call.operands[0].shape,
    ),
    _no_kernel(
        "Add Sub Mul Div Mod Sum Equal Less LessOrEqual Greater GreaterOrEqual Abs Neg Reciprocal Sqrt "
        "Floor Ceil Round Exp Log Sin Cos Tanh Sigmoid Swish",
        "bfloat16",
    ),
    _no_kernel(
        "LeakyRelu ThresholdedRelu Elu Selu Gelu HardSigmoid HardSwish Softplus Softsign Mish Erf Mean "
        "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh",
        "bfloat16 float64",
    ),
    _no_kernel("Max Min Clip", "int16 uint16 bfloat16"),
    _no_kernel("Relu", "int16 int64 bfloat16"),
    _no_kernel("PRelu", "int32 int64 uint32 uint64 bfloat16 float64"),
    Departure(
        named("onnx", "Relu"),
        "onnxruntime keeps a -0.0.",
        accepted_floats,
        at=lambda call: (call.x == 0) & np.signbit(call.x),
    ),
    Departure(
        ["onnx.PRelu"],
        "onnxruntime lets slope make the result larger than X.",
        lambda call: call.code == "shape_mismatch",
    ),
    Departure(
        ["onnx.Pow"],
        "onnxruntime takes only int32, int64, float16, float32 or float64 for Y, and has no kernel for bfloat16.",
        lambda call: call.code is None and not {each.dtype for each in call.operands} <= POWERS,
    ),
    Departure(
        ["onnx.Pow"],
        "onnxruntime raises integers by way of float64, so a large power is rounded and does not wrap.",
        lambda call: call.code is None and call.operands[0].dtype.is_integer,
        at=lambda call: ~(abs(call.x.astype(np.float64) ** call.y) < min(2**53, call.operands[0].dtype.bounds[1])),
    ),
    Departure(
        ["onnx.Pow"],
        "onnxruntime raises integers to negative powers, and truncates the result.",
        lambda call: call.code == "invalid_value",
    ),
    Departure(
        ["onnx.Div"],
        "onnxruntime dies of SIGFPE on the lowest int32 or int64 over -1.",
        accepted("int32 int64"),
        given=lowest_over_minus_one,
    ),
    Departure(
        named("onnx", "Cast CastLike"),
        "For a NaN, or a float beyond an integer dtype's range, onnxruntime's result may be another.",
        lambda call: accepted_floats(call) and isinstance(call.outcome, Tensor) and call.outcome.dtype.is_integer,
        at=_beyond_the_result_dtype,
    ),
    Departure(
        ["onnx.Clip"],
        "onnxruntime ignores a bound that is NaN.",
        accepted_floats,
        at=lambda call: nan_results(call) & ~np.isnan(call.x),
    ),
    Departure(
        ["onnx.Sum"],
        "onnxruntime adds float16 in float32, and rounds once.",
        lambda call: accepted("float16")(call) and len(call.operands) > 2,
        at=lambda call: np.float16(sum(each.values.astype(np.float32) for each in call.operands)) != call.result,
    ),
    Departure(
        ["onnx.Gelu"],
        "onnxruntime's float64 approximation by tanh has float32 constants.",
        lambda call: accepted("float64")(call) and call.attrs.get("approximate") == "tanh",
        at=lambda call: np.isfinite(call.x),
    ),
    Departure(
        ["onnx.Shrink"],
        "onnxruntime computes in float32, whatever the dtype.",
        accepted("int32 int64 uint32 uint64 float64"),
        at=lambda call: (call.x.astype(np.float32) != call.x) | (call.result.astype(np.float32) != call.result),
    ),
]
