"""Figures that add up over any number of samples, in constant memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.diffing.quantization import Values
from tensorops.schemas.diffing import MOST_DB
from tensorops.schemas.dtypes import Array

_BLOCK = 2**15  # elements, which stay in the cache
_BINS = 32


class Ratio:
    """A signal against the noise by which another differs from it. It keeps norms, whose squares could overflow."""

    def __init__(self) -> None:
        self.signal = self.other = self.noise = 0.0

    @np.errstate(all="ignore")
    def add(self, signal: Array, other: Array) -> None:
        """A NaN or an infinity is no noise against its like, and is infinite noise against anything else."""
        for a, b in zip(_blocks(signal), _blocks(other), strict=True):
            if not math.isfinite(noise := _norm(a - b)):
                is_finite = np.isfinite(a) & np.isfinite(b)
                is_equal = np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True)
                a, b = a[is_finite], b[is_finite]
                noise = _norm(a - b) if is_equal else math.inf
            self.signal, self.other = math.hypot(self.signal, _norm(a)), math.hypot(self.other, _norm(b))
            self.noise = math.hypot(self.noise, noise)

    @property
    def db(self) -> float:
        if not (self.noise and self.signal and math.isfinite(self.noise)):
            return -MOST_DB if self.noise else MOST_DB
        return min(max(20 * (math.log10(self.signal) - math.log10(self.noise)), -MOST_DB), MOST_DB)

    @property
    def cosine(self) -> float:
        if not (self.noise and self.signal and self.other):
            return float(not self.noise)
        twice = (
            self.signal / self.other + self.other / self.signal - (self.noise / self.signal) * (self.noise / self.other)
        )
        return min(max(twice / 2, -1.0), 1.0) if math.isfinite(twice) else 0.0


class Histogram:
    """Of both sides' values. The first sample sets the bins, and later values outside them go into the end ones."""

    def __init__(self, own: Array, other: Array) -> None:
        ends = [end for array in (own, other) for end in _extent(array)]
        self._low, self._high = min(ends, default=0.0), max(ends, default=0.0)
        self._counts = np.zeros((2, _BINS), np.int64)

    @np.errstate(all="ignore")
    def add(self, own: Array, other: Array) -> None:
        width = self._high / _BINS - self._low / _BINS or 1
        for counts, array in zip(self._counts, (own, other), strict=True):
            for block in _blocks(array):
                bins = np.fmin(np.fmax((block - self._low) / width, 0), _BINS - 1)
                counts += np.bincount(bins.astype(np.intp), minlength=_BINS)

    def document(self) -> dict[str, Any]:
        return {
            "low": self._low,
            "high": self._high,
            "counts": self._counts[0].tolist(),
            "other": self._counts[1].tolist(),
        }


class RangeUse:
    """How real values sit in the range of a quantised tensor."""

    def __init__(self, quantized: Values) -> None:
        least, greatest, step = quantized.grid()
        self.range, self.step = (float(least.min()), float(greatest.max())), float(step.max())
        self.low, self.high = math.inf, -math.inf
        self.size = self.clipped = 0
        self.clipping = 0.0
        """The norm of what was cut off."""
        self.peaks: Array | None = None
        """The largest magnitude in each channel."""

    @np.errstate(all="ignore")
    def add(self, real: Array, quantized: Values, channel_axis: int) -> None:
        least, greatest, step = quantized.grid()
        ends = self.low, self.high, *_extent(real)
        self.low, self.high, self.size = min(ends[::2]), max(ends[1::2]), self.size + real.size
        if (is_clipped := (real < least - step / 2) | (real > greatest + step / 2)).any():
            self.clipped += int(is_clipped.sum())
            self.clipping = math.hypot(
                self.clipping, _norm((real - real.clip(least, greatest))[is_clipped].astype(np.float64))
            )
        if real.ndim > 1 and real.size:
            peaks = abs(real).max(tuple(axis for axis in range(real.ndim) if axis != channel_axis % real.ndim))
            self.peaks = (
                peaks if self.peaks is None or self.peaks.shape != peaks.shape else np.maximum(self.peaks, peaks)
            )

    @property
    def rounding(self) -> float:
        """The norm that rounding to its steps is expected to have."""
        return self.step * math.sqrt(self.size / 12)


def _blocks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _BLOCK):
        check_cancelled()
        yield flat[start : start + _BLOCK].astype(np.float64)


def _norm(block: Array) -> float:
    if 1e-200 < (squares := float(np.square(block).sum())) < math.inf:
        return math.sqrt(squares)
    peak = float(abs(block).max(initial=0))
    return peak * math.sqrt(np.square(block / peak).sum()) if 0 < peak < math.inf else peak


@np.errstate(all="ignore")
def _extent(array: Array) -> list[float]:
    """The least and the greatest finite value, if there is any."""
    ends = [float(array.min()), float(array.max())] if array.size else []
    return ends if all(map(math.isfinite, ends)) else _extent(array[np.isfinite(array)])
