"""Fourier transforms, and the mel scale. They are computed in float64 and rounded once."""

from math import prod

import numpy as np

from tensorops.ops.dialects import composites
from tensorops.ops.dialects.composites import fourier, padding
from tensorops.ops.dialects.onnx.common import INDEX, INT64, DataType, floats, require_shape, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import Window, one_axis
from tensorops.ops.ir.value import Value, select
from tensorops.ops.op import known
from tensorops.ops.rules import as_given, one_element, rank_of
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidValue, ShapeMismatch
from tensorops.schemas.tensors import show

_TRANSFORMED = [*floats("input"), known("dft_length", INDEX, optional=True)]
_SIGNAL = [[[1.0], [2.0], [0.0], [-1.0]]]
_MEL_BREAK = 700  # hertz


def _positive(name: str, given: Array | None, default: int = 0) -> int:
    if (number := default if given is None else given.item()) < 1:
        raise InvalidValue(f"{name} must be 1 or more, got {number}")
    return number


def _with_length(rows: Value, length: int) -> Value:
    kept = prim.slice_axis(rows, 1, slice(length))
    return padding.with_value(kept, 1, 0, length - kept.shape[1])


@within_rounding.op(
    "DFT",
    [*_TRANSFORMED, known("axis", INT64, optional=True)],
    shape=[rank_of("input", at_least=2), one_element("dft_length", "axis")],
    example={"inputs": [_SIGNAL]},
)
def dft(x: Value, length: Array | None, axis: Array | None, *, inverse: bool = False, onesided: bool = False) -> Value:
    """The Fourier transform along an axis, by default the last but one. The last has the real and any imaginary part.

    With onesided, the signal is real and the spectrum has only its first half.
    """
    along, parts = one_axis(-2 if axis is None else axis.item(), x.rank), x.shape[-1]
    allowed = [1 + inverse] if onesided else [1, 2]
    if along == x.rank - 1 or parts not in allowed:
        sizes = " or ".join(map(str, allowed))
        raise ShapeMismatch(f"needs a last axis of size {sizes} after axis {along}, got shape {show(x.shape)}")
    size = _positive("dft_length", length, 2 * x.shape[along] - 2 if inverse and onesided else x.shape[along])
    order = [*(each for each in range(x.rank - 1) if each != along), along, x.rank - 1]
    others, half = [x.shape[each] for each in order[:-2]], size // 2 + 1
    rows = prim.reshape(prim.transpose(x, order), (prod(others), x.shape[along], parts)).to(DType.FLOAT64)
    if not inverse:
        result = fourier.transform(_with_length(rows, size), half if onesided else size)
    elif onesided:  # Each frequency also stands for its mirror image, if it has one.
        rows, has_image = _with_length(rows, half), (2 * composites.positions((half, 2), 0) % size).ne(0)
        result = prim.slice_axis(fourier.inverse(_with_length(select(has_image, 2 * rows, rows), size)), 2, slice(1))
    else:
        result = fourier.inverse(_with_length(rows, size))
    result = prim.reshape(result.to(x.dtype), (*others, *result.shape[1:]))
    return prim.transpose(result, [order.index(each) for each in range(x.rank)])


@within_rounding.op(
    "DFT@17",
    _TRANSFORMED,
    shape=[rank_of("input", at_least=2), one_element("dft_length")],
    example={"inputs": [_SIGNAL]},
)
def dft_17(x: Value, length: Array | None, *, axis: int = 1, inverse: bool = False, onesided: bool = False) -> Value:
    """DFT as it was before opset 20, along axis 1 by default."""
    return dft(x, length, np.array(axis), inverse=inverse, onesided=onesided)


@within_rounding.op(
    "STFT",
    [
        *floats("signal"),
        known("frame_step", INDEX),
        *floats("window", optional=True),
        known("frame_length", INDEX, optional=True),
    ],
    shape=[rank_of("signal", at_least=2), rank_of("window", exactly=1), one_element("frame_step", "frame_length")],
    example={"inputs": [_SIGNAL, 2, [1.0, 0.5]]},
)
def stft(x: Value, step: Array, window: Value | None, length: Array | None, *, onesided: bool = True) -> Value:
    """The DFT of each frame of a signal `[batch, samples, parts]`, times the window. A real one needs no parts."""
    signal = composites.with_unit_axes(x, 2) if x.rank == 2 else x
    size = _positive("frame_length", length, window.size if window else x.shape[1])
    if signal.rank != 3 or size > x.shape[1]:
        raise ShapeMismatch(f"the signal needs shape [batch, {size} or more, 1 or 2], got {show(x.shape)}")
    frames = prim.windows(signal, [Window(1, size, _positive("frame_step", step))]).to(DType.FLOAT64)
    if window:
        frames = frames * require_shape("window", window, (size,)).to(DType.FLOAT64)
    return dft(prim.transpose(frames, (0, 1, 3, 2)), None, None, onesided=onesided).to(x.dtype)


_COUNTS, _EDGES = ("num_mel_bins", "dft_length", "sample_rate"), ("lower_edge_hertz", "upper_edge_hertz")


@within_rounding.op(
    "MelWeightMatrix",
    [*(known(name, INDEX) for name in _COUNTS), *floats(*_EDGES)],
    dtype=as_given,
    shape=[one_element(*_COUNTS, *_EDGES)],
    example={"inputs": [2, 8, 8000, 0.0, 4000.0]},
)
def mel_weight_matrix(
    bands: Array, length: Array, rate: Array, lower: Value, upper: Value, *, output_datatype: DataType = DType.FLOAT32
) -> Value:
    """`[dft_length / 2 + 1, num_mel_bins]`: triangles of height 1, with corners at the bins of evenly spaced mels."""
    count, size, per_second = map(_positive, _COUNTS, (bands, length, rate))
    low, high = (prim.log1p(prim.reshape(edge, ()).to(DType.FLOAT64) / _MEL_BREAK) for edge in (lower, upper))
    hertz = _MEL_BREAK * prim.expm1(low + prim.iota(count + 2).to(DType.FLOAT64) * ((high - low) / (count + 2)))
    corners = prim.floor((size + 1) * hertz / per_second)
    left, peak, right = (prim.slice_axis(corners, 0, slice(n, n + count)) for n in range(3))
    bins = composites.positions((size // 2 + 1, count), 0).to(DType.FLOAT64)
    slope = select(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return select(bins.eq(peak), 1, select((left < bins) & (bins < right), slope, 0)).to(output_datatype)
