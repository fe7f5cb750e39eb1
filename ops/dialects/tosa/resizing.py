"""RESIZE."""

from typing import Literal, NamedTuple

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.tosa import sliding
from tensorops.ops.dialects.tosa.common import FLOATS, TENSOR, dialect
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.op import Operand, known
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import InvalidValue, ShapeMismatch, UnpredictableResult

LONGEST = 16383
MOST_SCALE = 256


class _Samples(NamedTuple):
    """Along one axis, the two neighbours of each new element, and how far it lies past the first."""

    lower: Value
    upper: Value
    past: Value
    unit: int


def _samples(size: int, unit: int, step: int, offset: int, border: int) -> _Samples:
    if not (0 < unit <= 2048 and 0 < step < 16 * unit):
        raise InvalidValue(
            "each scale needs a numerator from 1 to 2048, and a positive denominator under 16 times that"
        )
    if not (-unit <= offset < 16 * unit and -16 * unit <= border < unit):
        raise InvalidValue(
            f"with a numerator of {unit}, offset must be from {-unit} to {16 * unit - 1}, "
            f"and border from {-16 * unit} to {unit - 1}"
        )
    if unit // step > MOST_SCALE:
        raise UnpredictableResult(f"level 8K defines no scale over {MOST_SCALE}; resize in steps")
    last, rest = divmod((size - 1) * unit - offset + border, step)
    if rest or last < 0 or max(size, last + 1) > LONGEST:
        raise ShapeMismatch(
            "(size - 1) * numerator - offset + border must be a multiple of the denominator, and give a size from 1 to "
            f"{LONGEST}, which also bounds the input's"
        )
    place = prim.iota(last + 1) * step + offset
    lower, upper = (composites.clamped(place // unit + n, 0, size - 1) for n in (0, 1))
    return _Samples(lower, upper, place % unit, unit)


def _neighbours(samples: _Samples, axis: int, dtype: DType) -> list[tuple[Value, Value]]:
    """Each one's positions and weights. Those of integers add up to the unit, and those of floats to 1."""
    past = prim.reshape(samples.past, [-1, *[1] * (3 - axis)]).to(dtype)
    past, whole = (past / samples.unit, 1) if dtype.is_float else (past, samples.unit)
    return [(samples.lower, constant(whole, dtype) - past), (samples.upper, past)]


@dialect.op(
    "resize",
    [Operand("input", FLOATS | dtypes("int8 int16")), known("scale"), known("offset"), known("border")],
    shape=[*TENSOR, rank_of("input", exactly=4)],
    notes=[
        "TOSA bounds the error of interpolated floats, so their last bits may differ from the reference model's.",
        "BILINEAR int16, with its 48-bit result, is not offered.",
    ],
    example={"inputs": [sliding.IMAGE, [2, 1, 2, 1], [0, 0], [0, 0]], "attrs": {"mode": "BILINEAR"}},
)
def resize(x: Value, scale: Array, offset: Array, border: Array, *, mode: Literal["NEAREST", "BILINEAR"]) -> Value:
    """Resample `[batch, height, width, channels]`. scale has a numerator and a denominator for each of the two axes.

    BILINEAR int8 gives int32, which is left multiplied by both numerators.
    """
    ratios, offsets, borders = (
        sliding.counted(name, composites.vector(name, operand), count, 0)
        for name, operand, count in (("scale", scale, 4), ("offset", offset, 2), ("border", border, 2))
    )
    rows, columns = (_samples(x.shape[1 + n], ratios[2 * n], ratios[2 * n + 1], offsets[n], borders[n]) for n in (0, 1))
    if mode == "NEAREST":
        for axis, (lower, upper, past, unit) in enumerate((rows, columns), 1):
            x = prim.gather(x, select(past * 2 >= unit, upper, lower), axis)
        return x
    if x.dtype is DType.INT16:
        raise InvalidValue("BILINEAR int16 gives 48 bits, which are not offered; rescale it to int8, or cast it")
    dtype = DType.FLOAT32 if x.dtype.is_float else DType.INT32
    first, *others = (
        prim.gather(prim.gather(x, row, 1), column, 2).to(dtype) * down * across
        for row, down in _neighbours(rows, 1, dtype)
        for column, across in _neighbours(columns, 2, dtype)
    )
    return sum(others, first).to(x.dtype if x.dtype.is_float else dtype)
