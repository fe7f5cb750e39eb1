"""PopXL and ND4J, which cannot be run here. These come from reading their source."""

import numpy as np

from tensorops.ops.comparing.departures.departure import Departure, Seen, accepted, has_empty_operand, named
from tensorops.schemas.dtypes import DType


def _lacks_a_kernel(seen: Seen, names: str) -> bool:
    return seen.code is None and not accepted(names)(seen)


def _selects(seen: Seen) -> bool:
    return len(seen.operands) == 3


def _changed_on_the_way(seen: Seen) -> np.ndarray:
    carrier = np.float64 if seen.dtype.is_float else np.int64
    return np.asarray(seen.result.astype(carrier).astype(seen.result.dtype) != seen.result)


DEPARTURES = [
    Departure(
        named("popxl", "where add add_"),
        "PopXL itself refuses size-0 axes, although it documents NumPy's rules.",
        lambda seen: seen.code is None and has_empty_operand(seen),
    ),
    Departure(
        ["popxl.add_"], "PopXL itself never checks that the sum fits lhs.", lambda seen: seen.code == "shape_mismatch"
    ),
    Departure(
        ["popxl.where"],
        "PopXL's device kernels cover only bool, int32, uint32, float16 and float32.",
        lambda seen: _lacks_a_kernel(seen, "bool int32 uint32 float16 float32"),
    ),
    Departure(
        named("popxl", "add add_"),
        "PopXL's device kernels cover only int32, uint32, float16 and float32.",
        lambda seen: _lacks_a_kernel(seen, "int32 uint32 float16 float32"),
    ),
    Departure(
        ["nd4j.where"],
        "In ND4J itself, values pass through a double; or, if y is not a float, an int64, so that x is truncated.",
        lambda seen: seen.code is None and _selects(seen) and seen.operands[0].shape == seen.operands[1].shape,
        at=_changed_on_the_way,
    ),
    Departure(
        ["nd4j.where"],
        "ND4J itself skips its shape checks when x is empty.",
        lambda seen: seen.code == "shape_mismatch" and 0 in seen.operands[1].shape,
    ),
    Departure(
        ["nd4j.where"],
        "A later ND4J takes bools, and prefers a broadcast to the row mask.",
        lambda seen: (
            _selects(seen)
            and (seen.operands[1].dtype is DType.BOOL or seen.operands[0].shape != seen.operands[1].shape)
        ),
    ),
    Departure(
        ["nd4j.add"],
        "ND4J itself also takes bools and operands of different dtypes, and casts them to the result's.",
        lambda seen: seen.code in ("dtype_mismatch", "dtype_unsupported"),
    ),
    Departure(
        ["nd4j.cast"],
        "ND4J itself gives an empty result rank 0.",
        lambda seen: seen.code is None and has_empty_operand(seen),
    ),
    Departure(
        ["nd4j.broadcast_to"],
        "A later ND4J keeps the input's size wherever shape has 1 or less.",
        lambda seen: any(size <= 1 for size in seen.attrs.get("shape", ())) and (seen.code or 0 in seen.attrs["shape"]),
    ),
]
