"""Departures of PopXL and ND4J. The tests cannot run either, so these come from reading their source."""

import numpy as np

from tensorops.ops.comparing.departures.departure import Departure, TracedCall, accepted, has_empty_operand, named
from tensorops.schemas.dtypes import DType


def _lacks_a_kernel(call: TracedCall, names: str) -> bool:
    return call.code is None and not accepted(names)(call)


def _selects(call: TracedCall) -> bool:
    return len(call.operands) == 3


def _changed_by_round_trip(call: TracedCall) -> np.ndarray:
    working = np.float64 if call.dtype.is_float else np.int64
    return np.asarray(call.result.astype(working).astype(call.result.dtype) != call.result)


DEPARTURES = [
    Departure(
        named("popxl", "where add add_"),
        "PopXL itself refuses size-0 axes, although it documents NumPy's rules.",
        lambda call: call.code is None and has_empty_operand(call),
    ),
    Departure(
        ["popxl.add_"],
        "PopXL itself never checks that the sum fits lhs.",
        lambda call: call.code == "shape_mismatch",
    ),
    Departure(
        ["popxl.where"],
        "PopXL's device kernels cover only bool, int32, uint32, float16 and float32.",
        lambda call: _lacks_a_kernel(call, "bool int32 uint32 float16 float32"),
    ),
    Departure(
        named("popxl", "add add_"),
        "PopXL's device kernels cover only int32, uint32, float16 and float32.",
        lambda call: _lacks_a_kernel(call, "int32 uint32 float16 float32"),
    ),
    Departure(
        ["nd4j.where"],
        "In ND4J itself, values pass through a double; or, if y is not a float, an int64, so that x is truncated.",
        lambda call: call.code is None and _selects(call) and call.operands[0].shape == call.operands[1].shape,
        at=_changed_by_round_trip,
    ),
    Departure(
        ["nd4j.where"],
        "ND4J itself skips its shape checks when x is empty.",
        lambda call: call.code == "shape_mismatch" and 0 in call.operands[1].shape,
    ),
    Departure(
        ["nd4j.where"],
        "A later ND4J takes bools, and prefers a broadcast to the row mask.",
        lambda call: (
            _selects(call)
            and (call.operands[1].dtype is DType.BOOL or call.operands[0].shape != call.operands[1].shape)
        ),
    ),
    Departure(
        ["nd4j.add"],
        "ND4J itself also takes bools and operands of different dtypes, and casts them to the result's.",
        lambda call: call.code in ("dtype_mismatch", "dtype_unsupported"),
    ),
    Departure(
        ["nd4j.cast"],
        "ND4J itself gives an empty result rank 0.",
        lambda call: call.code is None and has_empty_operand(call),
    ),
    Departure(
        ["nd4j.broadcast_to"],
        "A later ND4J keeps the input's size wherever shape has 1 or less.",
        lambda call: any(size <= 1 for size in call.attrs.get("shape", ())) and (call.code or 0 in call.attrs["shape"]),
    ),
]
