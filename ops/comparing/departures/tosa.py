"""Departures of the reference model of tosa-tools 2026.11.0."""

import numpy as np

from tensorops.ops.comparing.departures.departure import Departure, accepted, named, nan_results
from tensorops.schemas.dtypes import DType

DEPARTURES = [
    Departure(
        named("tosa", "select select@1.1 add reshape tile transpose"),
        "The TOSA reference model drops the payloads of 16-bit NaNs.",
        lambda call: call.code is None and any(operand.dtype.is_half for operand in call.operands),
        at=nan_results,
    ),
    Departure(["tosa.select"], "The TOSA reference model no longer has float64.", accepted("float64")),
    Departure(
        ["tosa.cast"],
        "The TOSA reference model casts a NaN to 0, or to the lowest int32, and reports nothing.",
        lambda call: call.code == "unpredictable_result",
        given=lambda call: np.isnan(call.x),
    ),
    Departure(
        ["tosa.mul"],
        "The TOSA reference model ignores shift unless the operands are int32.",
        lambda call: call.code == "unpredictable_result" and call.dtype is not DType.INT32,
    ),
]
