"""The discrete Fourier transform, in float64 and in O(n log n).

A signal is `[rows, length, parts]`. Its parts are the real and the imaginary one, or the real one alone.
"""

from math import isqrt, tau

from tensorops.ops.dialects.composites import padding, positions
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, elementwise, select
from tensorops.schemas.dtypes import DType

_LONGEST_DIRECT, _LARGEST_RADIX = 128, 64


def transform(x: Value, count: int) -> Value:
    """The first `count` frequencies."""
    length = int(x.shape[1])
    if length <= _LONGEST_DIRECT:
        return _by_a_product(x, count)
    radix = max(each for each in range(1, min(isqrt(length), _LARGEST_RADIX) + 1) if length % each == 0)
    return prim.slice_axis(_cooley_tukey(x, radix) if radix > 1 else _bluestein(x), 1, slice(count))


def inverse(x: Value) -> Value:
    return _conjugate(transform(_conjugate(x), x.shape[1])) / x.shape[1]


def _by_a_product(x: Value, count: int) -> Value:
    rows, length, parts = x.shape
    roots = _roots(prim.iota(length), length)
    table = prim.gather(roots, positions((length, count), 0) * prim.iota(count) % length, 0)
    by_part = [table, _times(table, constant([0, 1], x.dtype))][:parts]
    matrix = prim.reshape(prim.concat(by_part, 1), (length * parts, count * 2))
    return prim.reshape(prim.matmul(prim.reshape(x, (rows, length * parts)), matrix), (rows, count, 2))


def _cooley_tukey(x: Value, radix: int) -> Value:
    """As a matrix of `radix` rows: transform its columns, turn each element, and transform its rows."""
    rows, length, parts = x.shape
    rest = length // radix

    def along_columns(matrix: Value) -> Value:
        """It comes out transposed."""
        _, height, width, parts = matrix.shape
        columns = prim.reshape(prim.transpose(matrix, (0, 2, 1, 3)), (rows * width, height, parts))
        return prim.reshape(transform(columns, height), (rows, width, height, 2))

    twiddles = _roots(positions((rest, radix), 0) * prim.iota(radix), length)
    spectrum = along_columns(_times(along_columns(prim.reshape(x, (rows, radix, rest, parts))), twiddles))
    return prim.reshape(prim.transpose(spectrum, (0, 2, 1, 3)), (rows, length, 2))


def _bluestein(x: Value) -> Value:
    """For a length without a small factor: a convolution with a chirp, by transforms of a power of two."""
    length = int(x.shape[1])
    size = 1 << (2 * length - 2).bit_length()
    distance = prim.reshape(prim.minimum(prim.iota(size), size - prim.iota(size)), (1, size))
    chirp = _roots(distance * distance % (2 * length), 2 * length)
    start = prim.slice_axis(chirp, 1, slice(length))
    padded = padding.with_value(_times(x, start), 1, 0, size - length)
    convolved = inverse(_times(transform(padded, size), transform(_conjugate(chirp), size)))
    return _times(prim.slice_axis(convolved, 1, slice(length)), start)


def _roots(steps: Value, length: int) -> Value:
    """exp(-2 pi i steps / length), with its parts on a new last axis. Those that should be 0 are."""
    steps = prim.reshape(steps, (*steps.shape, 1))
    angles, quarters = steps.to(DType.FLOAT64) * -tau / length, 4 * steps % (2 * length)
    real = select(quarters.eq(length), 0, elementwise(Elementwise.COS, angles))
    return prim.concat([real, select(quarters.eq(0), 0, elementwise(Elementwise.SIN, angles))], -1)


def _times(a: Value, b: Value) -> Value:
    if a.shape[-1] == 1:
        return a * b
    (p, q), (r, s) = ([prim.slice_axis(each, -1, slice(n, n + 1)) for n in (0, 1)] for each in (a, b))
    return prim.concat([p * r - q * s, p * s + q * r], -1)


def _conjugate(x: Value) -> Value:
    return x if x.shape[-1] == 1 else x * constant([1, -1], x.dtype) + 0  # The sum keeps a zero positive.
