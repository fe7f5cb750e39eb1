"""onnxruntime 1.32.0's CPU kernels, as run on x86-64."""

import numpy as np

from tensorops.ops.comparing.departures.departure import (
    Departure,
    Seen,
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
        lambda seen: seen.code is None and seen.dtype in missing,
    )


def _beyond_the_result_dtype(seen: Seen) -> Array:
    low, high = DType.of(seen.result.dtype).bounds
    whole = np.trunc(seen.x.astype(np.float64))
    return np.asarray(~((whole >= low) & (whole < float(high + 1))))


DEPARTURES = [
    Departure(
        ["onnx.Where"],
        "onnxruntime turns a -0.0 picked from X into +0.0.",
        lambda seen: seen.code is None and seen.dtype.is_float,
        at=lambda seen: seen.x & zero_results(seen) & np.signbit(seen.result),
    ),
    Departure(["onnx.Where"], "onnxruntime drops the payloads of float16 NaNs.", accepted("float16"), at=nan_results),
    _no_kernel("Where", "bool int16 uint16 uint64 bfloat16"),
    _no_kernel("NonZero", "int8 int16 uint16 uint32 uint64 bfloat16 float64"),
    Departure(
        ["onnx.NonZero"],
        "For a scalar, onnxruntime gives shape [1, count].",
        lambda seen: seen.code is None and not seen.operands[0].shape,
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
        at=lambda seen: (seen.x == 0) & np.signbit(seen.x),
    ),
    Departure(
        ["onnx.PRelu"],
        "onnxruntime lets slope make the result larger than X.",
        lambda seen: seen.code == "shape_mismatch",
    ),
    Departure(
        ["onnx.Pow"],
        "onnxruntime takes only int32, int64, float16, float32 or float64 for Y, and has no kernel for bfloat16.",
        lambda seen: seen.code is None and not {each.dtype for each in seen.operands} <= POWERS,
    ),
    Departure(
        ["onnx.Pow"],
        "onnxruntime raises integers by way of float64, so a large power is rounded and does not wrap.",
        lambda seen: seen.code is None and seen.operands[0].dtype.is_integer,
        at=lambda seen: ~(abs(seen.x.astype(np.float64) ** seen.y) < min(2**53, seen.operands[0].dtype.bounds[1])),
    ),
    Departure(
        ["onnx.Pow"],
        "onnxruntime raises integers to negative powers, and truncates the result.",
        lambda seen: seen.code == "invalid_value",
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
        lambda seen: accepted_floats(seen) and isinstance(seen.outcome, Tensor) and seen.outcome.dtype.is_integer,
        at=_beyond_the_result_dtype,
    ),
    Departure(
        ["onnx.Clip"],
        "onnxruntime ignores a bound that is NaN.",
        accepted_floats,
        at=lambda seen: nan_results(seen) & ~np.isnan(seen.x),
    ),
    Departure(
        ["onnx.Sum"],
        "onnxruntime adds float16 in float32, and rounds once.",
        lambda seen: accepted("float16")(seen) and len(seen.operands) > 2,
        at=lambda seen: np.float16(sum(each.values.astype(np.float32) for each in seen.operands)) != seen.result,
    ),
    Departure(
        ["onnx.Gelu"],
        "onnxruntime's float64 approximation by tanh has float32 constants.",
        lambda seen: accepted("float64")(seen) and seen.attrs.get("approximate") == "tanh",
        at=lambda seen: np.isfinite(seen.x),
    ),
    Departure(
        ["onnx.Shrink"],
        "onnxruntime computes in float32, whatever the dtype.",
        accepted("int32 int64 uint32 uint64 float64"),
        at=lambda seen: (seen.x.astype(np.float32) != seen.x) | (seen.result.astype(np.float32) != seen.result),
    ),
]
