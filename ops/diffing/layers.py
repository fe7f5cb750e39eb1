"""One node's entry in a diff, added up over the samples."""

import json
from typing import Any, TypeAlias

import numpy as np

from tensorops.ops.comparing import distance
from tensorops.ops.diffing.figures import Histogram, RangeUse, Ratio
from tensorops.ops.diffing.likeness import in_one_dtype
from tensorops.ops.diffing.quantization import Values, reals
from tensorops.ops.diffing.run import Operation
from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.tensors import show

Document: TypeAlias = dict[str, Any]

_PLACES = 16
_RUNS = 256


class Comparison:
    """A tensor against its counterpart."""

    def __init__(self, tolerance: Tolerance | None) -> None:
        self.tolerance, self.count, self.loss = tolerance, 0, Ratio()
        self.misfit: str | None = None
        """Why they could not be compared element by element, in some sample."""

    def add(self, own: Values, other: Values) -> Array | None:
        """Gives a flat mask of the elements that differ, if they fit."""
        if own.array.shape != other.array.shape or not _fit_one_dtype(own, other):
            self.misfit = self.misfit or f"The other side gives {_show(other)}, whereas this one gives {_show(own)}."
            self.count, self.loss.noise = self.count + max(own.array.size, 1), np.inf
            return None
        differs = distance.differing(*in_one_dtype(other, own), self.tolerance)
        self.count += int(np.count_nonzero(differs))
        self.loss.add(*reals(own, other))
        return differs


class LayerTally:
    def __init__(self, name: str, step: Operation, matched: str | None, tolerance: Tolerance | None) -> None:
        self.name, self.step, self.matched = name, step, matched
        self.accumulated, self.size = Comparison(tolerance), 0
        self.own_count: int | None = 0
        self.own_loss: Ratio | None = Ratio()
        """Both are `None` once they could not be told for some sample."""
        self.is_replayed = True
        self.rules: set[str | None] = set()
        """What explained its own difference, in each sample that had one."""
        self.use: RangeUse | None = None
        self._histogram: Histogram | None = None
        self._largest_gap: float | None = 0
        self._example: Document = {}

    def add(self, own: Values, other: Values | None, sample: int | None) -> bool:
        """Returns whether the two could be compared."""
        self.size += own.array.size
        described = {"dtype": DType.of(own.array.dtype).value, "shape": list(own.array.shape)}
        self._example = self._example or described | {"places": [], "spread": []}
        if other is None or (differs := self.accumulated.add(own, other)) is None:
            self.own_count = self.own_loss = self._largest_gap = None
            return False
        a, b = in_one_dtype(own, other)
        gap = distance.largest_gap(b, a)
        self._largest_gap = None if gap is None or self._largest_gap is None else max(gap, self._largest_gap)
        if not self._example["places"] and differs.any():
            self._example = described | _places(a, b, differs, sample)
        both = reals(own, other)
        self._histogram = self._histogram or Histogram(*both)
        self._histogram.add(*both)
        if quantized := other if other.quantization else own if own.quantization else None:
            self.use = self.use or RangeUse(quantized)
            self.use.add(both[quantized is own], quantized, channel_axis(self.step.op, own.array))
        return True

    def entry(self, rule: str | None, gain: float | None) -> Document:
        entry = {"node": self.step.index_in_file, "op": self.step.op, "tensor": self.name, "size": self.size}
        use, loss = self.use, self.accumulated.loss
        figures = {
            "count": self.accumulated.count,
            "own_count": self.own_count,
            "max_abs": self._largest_gap,
            "sqnr_db": loss.db,
            "cosine": loss.cosine,
            "own_sqnr_db": self.own_loss and self.own_loss.db,
            "saturated": use.clipped / max(use.size, 1) if use else 0.0,
            "range": use and list(use.range),
            "histogram": self._histogram.document() if self._histogram and loss.noise else None,
        }
        figures = dict.fromkeys(figures) if self.matched is None else figures
        return entry | {"matched": self.matched, "rule": rule, "gain_db": gain} | figures | self._example


def channel_axis(op: str, array: Array) -> int:
    return 1 if op.startswith(("onnx.", "ort.")) and array.ndim > 3 else -1


@np.errstate(all="ignore")
def _fit_one_dtype(a: Values, b: Values) -> bool:
    """A 64-bit integer may not."""
    if a.is_stored_as(b) or (a.is_real and b.is_real):
        return True
    pairs = zip((a.real(), b.real()), in_one_dtype(a, b), strict=True)
    return all(np.array_equal(before, after.astype(before.dtype), equal_nan=True) for before, after in pairs)


def _places(own: Array, other: Array, differs: Array, sample: int | None) -> Document:
    runs, which = min(own.size, _RUNS), {} if sample is None else {"sample": sample}
    places = [np.unravel_index(place, own.shape) for place in np.flatnonzero(differs)[:_PLACES]]
    return {
        "places": [
            {"index": [*map(int, at)], "value": _plain(own[at]), "other": _plain(other[at]), **which} for at in places
        ],
        "spread": np.add.reduceat(differs, np.arange(runs) * own.size // runs, dtype=int).tolist(),
    }


def _plain(element: Any) -> Any:
    """JSON has no number for NaN or an infinity, so they go by name, as in a tensor."""
    return element.item() if np.isfinite(element) else json.dumps(float(element))


def _show(values: Values) -> str:
    return f"{DType.of(values.array.dtype)} {show(values.array.shape)}"
