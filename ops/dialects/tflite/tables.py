"""Functions of quantised tensors that LiteRT looks up."""

from collections.abc import Callable
from functools import cache

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import padding
from tensorops.ops.dialects.tflite import fixed_point as fixed
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, constant, select
from tensorops.ops.reference import evaluate
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidValue


def every_step(dtype: DType, zero_point: int) -> Array:
    """Each value of the dtype less the zero point, in the order of a table."""
    fixed.require_zero_points(dtype, zero_point)
    lowest, highest = map(int, dtype.bounds)
    return np.arange(lowest, highest + 1) - zero_point


def looked_up(table: Value, x: Value) -> Value:
    return prim.gather(table, x.to(DType.INT64) - x.dtype.bounds[0], 0)


def interpolated(
    function: Callable[[Value], Value], x: Value, dtype: DType, scale: float, zero_point: int, output_scale: float
) -> Value:
    """Through a table of 513 entries that is computed in `dtype`. x and the result are int32 that hold int16."""
    low, high = (constant(scale, dtype) * (end - zero_point) for end in DType.INT16.bounds)
    least, most = (constant(output_scale, dtype) * end for end in DType.INT16.bounds)
    step, inverse = (high - low) / 512, 2**16 / (most - least)
    places = low + constant(np.arange(513), dtype) * step
    exact, middles = (function(each) * inverse for each in (places, places + step / 2))
    samples, (ahead, behind) = fixed.rounded(exact), (slice(1, None), slice(-1))
    chords = fixed.rounded((prim.slice_axis(exact, 0, ahead) + prim.slice_axis(samples, 0, behind)) / 2)
    errors = fixed.rounded((chords - fixed.rounded(prim.slice_axis(middles, 0, behind))) / 2)
    table = np.clip(evaluate(samples - padding.with_value(errors, 0, 0, 1)), -(2**15), 2**15 - 1)
    if np.isnan(table).any():
        raise InvalidValue("the scales are so far apart that LiteRT's table overflows")
    return (_between(table, x + 2**15, 7) + 2**6) >> 7


def _between(table: Array, x: Value, places: int) -> Value:
    """The line through its entries at x / 2^places, times 2^places."""
    index = (x >> places).to(DType.INT64)
    base, slope = (prim.gather(constant(each, DType.INT32), index, 0) for each in (table[:-1], np.diff(table)))
    return (base << places) + slope * (x & (1 << places) - 1)


@cache
def _sigmoids() -> Array:
    """At steps of 1/24, with 16 bits of fraction. Each is raised by half of what the chord after it falls short."""
    exact = evaluate(composites.sigmoid(constant(np.arange(513) / 48, DType.FLOAT64))) * 2**16
    table = np.rint(exact[:-1:2] + (exact[1::2] - (exact[:-1:2] + exact[2::2]) / 2) / 2)
    return np.append(table[:-1], 2**16 - 1)


def _sigmoid_argument(x: Value, scale: float, exponents: tuple[int, ...]) -> Value:
    """In steps of 1 / (3 * 2^12). LiteRT takes a scale near one of these powers of two for that power."""
    if (found := fixed.exponents_of(scale)) and found[0] in exponents:
        return x.to(DType.INT32) * (3 << found[0] + 12)
    factor, places = scale * 3 * 2**12, 0
    while factor <= 32767 / 2 and places <= 30:
        factor, places = factor * 2, places + 1
    if not 1 <= factor < 2**16:
        raise InvalidValue("x_scale must be between 2^-44 and 5, or LiteRT's kernel overflows")
    return (x.to(DType.INT32) * int(factor) + (1 << places >> 1)) >> places


def _sigmoid(size: Value, places: int, saturated: int) -> Value:
    last = (255 << places) - 1
    return select(size > last, saturated, _between(_sigmoids(), prim.minimum(size, last), places))


def logistic_of_int16(x: Value, scale: float) -> Value:
    argument = _sigmoid_argument(x, scale, (-12,))
    above = _sigmoid(abs(argument), 9, 0x7FFF << 10)
    return ((select(argument < 0, 2**25 - 1 - above, above) + 2**9) >> 10).to(x.dtype)


def tanh_of_int16(x: Value, scale: float) -> Value:
    argument = _sigmoid_argument(x, scale, (-12, -11))
    above = _sigmoid(abs(argument), 8, 0xFFFF << 8) - 2**23
    return ((select(argument < 0, -1 - above, above) + 2**7) >> 8).to(x.dtype)
