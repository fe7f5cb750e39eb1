"""The powers of floats that are written over exact primitives. They are closer than `pow`, and can be compiled."""

from math import inf

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value, select
from tensorops.schemas.dtypes import DType


def exponents(dtype: DType) -> tuple[float, ...]:
    return (-1, 0.5, 2) if dtype is DType.FLOAT64 else (-1, 0.5, *range(2, 9))


def power(x: Value, exponent: float) -> Value:
    wide = prim.widened(x)
    if exponent == -1:
        return (1 / wide).to(x.dtype)
    if exponent == 0.5:  # As C's pow, which differs from sqrt at -0.0 and -inf.
        return select(wide.eq(-inf), inf, prim.sqrt(wide + 0)).to(x.dtype)
    product = factor = wide if exponent == 2 else wide.to(DType.FLOAT64)
    for _ in range(int(exponent) - 1):
        product = product * factor
    return product.to(wide.dtype).to(x.dtype)
