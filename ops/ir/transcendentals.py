"""exp, log, tanh and erf in float32, written over exact primitives so that every back end gives the same bits.

Each polynomial is a minimax fit, with its coefficients from the constant term up. tests/ops/test_transcendentals.py
holds the functions to 2 ulp. A NaN comes back as it went in.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import inf, nan

from tensorops.ops.ir.primitives import Elementwise, Structural
from tensorops.ops.ir.value import Term, Value, constant, elementwise, in_dependency_order, select
from tensorops.schemas.dtypes import DType

_LOG2_E = 1.442695
_LN2_HIGH, _LN2_LOW = 0.69314575, 1.4286068e-06  # The first has so few bits that its multiples are exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.
_FRACTION_BITS = 23
_BITS_OF_ONE, _BITS_OF_ROOT_HALF = 0x3F80_0000, 0x3F35_04F3

_EXP = (1, 1, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820744)
_LOG = (-0.49999988, 0.33333325, -0.25001606, 0.2000201, -0.16608544, 0.14180756, -0.13246474, 0.12913026, -0.076238565)
_TANH = (-0.3333328, 0.13331406, -0.053736515, 0.020628167, -0.005692296)
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
_FOURTH_ROOT_OF_ERFC = (
    *(0.6297695, -0.41548607, 0.0043366244, 0.0507342, -0.0035203542),
    *(-0.005783448, 0.0015410845, -5.508868e-05, -1.426989e-05),
)


def _exp(x: Value) -> Value:
    """Where the result is 0 it is not computed, since underflow is slow on some processors."""
    is_above_zero = x > -104
    bounded = select(is_above_zero, _at_most(x, 89), 0)
    power, bits = _exp_in_parts(bounded)
    half = bits >> 1  # Scaled in two steps, the result can overflow or become subnormal.
    scale = _as_float(((bits - half) << _FRACTION_BITS) + _BITS_OF_ONE)
    return select(is_above_zero, _scaled(power, half) * scale, select(x < 0, 0, x))


def _log(x: Value) -> Value:
    """x is (1 + f) * 2^e, with 1 + f within a factor of the square root of 2 from 1."""
    is_subnormal = x < 2.0**-126
    bits = _as_bits(select(is_subnormal, x * 2.0**_FRACTION_BITS, x))
    exponent = (bits - _BITS_OF_ROOT_HALF) >> _FRACTION_BITS
    f = _as_float(bits - (exponent << _FRACTION_BITS)) - 1
    e = select(is_subnormal, exponent - _FRACTION_BITS, exponent).to(DType.FLOAT32)
    near = _fma(f * f, _polynomial(f, _LOG), e * _LN2_LOW)
    special = select(x < 0, nan, select(x.eq(0), -inf, x))
    return select((x > 0) & (x < inf), _fma(e, _LN2_HIGH, _fma(f, 1, near)), special)


def _tanh(x: Value) -> Value:
    size = _at_most(abs(x), 10)
    square = size * size
    small = _fma(size * square, _polynomial(square, _TANH), size)
    large = 1 - 2 / _fma(_scaled(*_exp_in_parts(size * 2)), 1, 1)
    return _odd(select(size < 0.625, small, large), x)


def _erf(x: Value) -> Value:
    size = _at_most(abs(x), 4)
    small = _fma(size, _polynomial(size * size, _ERF), size)
    root = _polynomial(size - 1, _FOURTH_ROOT_OF_ERFC)
    square = root * root
    return _odd(select(size < 1, small, _fma(-square, square, 1)), x)


def _exp_in_parts(x: Value) -> tuple[Value, Value]:
    """exp(x - n ln 2) for the nearest such n, and an integer whose lowest bits are n."""
    rounded = _fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    return _polynomial(_fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x)), _EXP), _as_bits(rounded)


def _scaled(x: Value, exponent: Value) -> Value:
    return _as_float(_as_bits(x) + (exponent << _FRACTION_BITS))


def _odd(magnitude: Value, x: Value) -> Value:
    return select(elementwise(Elementwise.ISNAN, x), x, elementwise(Elementwise.COPYSIGN, magnitude, x))


def _at_most(x: Value, bound: float) -> Value:
    """NaN becomes the bound."""
    return select(x < bound, x, bound)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], DType.FLOAT32)
    for coefficient in coefficients[-2::-1]:
        total = _fma(total, x, coefficient)
    return total


def _fma(a: Value, b: Term, c: Term) -> Value:
    return elementwise(Elementwise.FMA, a, b, c)


def _as_bits(x: Value) -> Value:
    return Value(Elementwise.BITCAST, (x,), DType.INT32, x.shape)


def _as_float(bits: Value) -> Value:
    return Value(Elementwise.BITCAST, (bits,), DType.FLOAT32, bits.shape)


_FUNCTIONS: dict[Elementwise | Structural, Callable[[Value], Value]] = {
    Elementwise.EXP: _exp,
    Elementwise.LOG: _log,
    Elementwise.TANH: _tanh,
    Elementwise.ERF: _erf,
}


@cache
def definition(primitive: Elementwise | Structural, dtype: DType) -> Sequence[Value]:
    """The scalar values that define a function, from its input to its result. There are none for other primitives."""
    if primitive not in _FUNCTIONS or dtype is DType.FLOAT64:
        return ()
    x = Value(Structural.INPUT, (), dtype, ())
    return x, *in_dependency_order([_FUNCTIONS[primitive](x.to(DType.FLOAT32)).to(dtype)], {x})
