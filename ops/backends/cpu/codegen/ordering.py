"""Numbers as signed integer keys, among which the largest is the one wanted. A NaN's is larger than any other."""

from tensorops.ops.backends.cpu.codegen.builder import Register
from tensorops.schemas.dtypes import DType

_FRACTION_BITS = {DType.FLOAT16: 10, DType.BFLOAT16: 7, DType.FLOAT32: 23, DType.FLOAT64: 52}


def lowest(dtype: DType) -> int:
    return -(1 << dtype.bits - 1)


def rank_key(x: Register, dtype: DType, *, largest: bool) -> Register:
    """For finding positions, from a number as memory holds it. The two zeros are equal, and so are all NaNs."""
    if not dtype.is_float:
        return _integer_key(x, dtype, largest)
    bits, infinity = x.view(f"i{dtype.bits}"), -lowest(dtype) - (1 << _FRACTION_BITS[dtype])
    magnitude, sign = bits & ~lowest(dtype), bits >> dtype.bits - 1
    signed = (magnitude ^ sign) - sign if largest else sign - (magnitude ^ sign)
    # The far infinity moves to the lowest integer, so that the NaNs beyond it wrap round to the top.
    return (signed + (lowest(dtype) + infinity)).min(lowest(dtype) + 2 * infinity + 1)


def value_key(x: Register, dtype: DType, *, largest: bool) -> Register:
    """For finding values. It can be undone, and -0.0 is less than 0.0."""
    if not dtype.is_float:
        return _integer_key(x, dtype, largest)
    ordered = _in_order(x.view(f"i{dtype.bits}"), dtype)
    return (ordered if largest else ~ordered) - ((1 << _FRACTION_BITS[dtype]) - 1)


def from_value_key(key: Register, dtype: DType, *, largest: bool) -> Register:
    """The number's bits."""
    if not dtype.is_float:
        return _integer_key(key, dtype, largest)
    ordered = key + ((1 << _FRACTION_BITS[dtype]) - 1)
    return _in_order(ordered if largest else ~ordered, dtype)


def _in_order(bits: Register, dtype: DType) -> Register:
    return bits ^ ((bits >> dtype.bits - 1) & ~lowest(dtype))


def _integer_key(x: Register, dtype: DType, largest: bool) -> Register:
    return x ^ (0 if dtype.is_signed else lowest(dtype)) ^ (0 if largest else -1)
