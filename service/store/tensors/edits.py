"""A change to part of a tensor: as a patch, or made on the whole of it."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.tiling import Tiling
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape
from tensorops.service.store.tensors.patches import PAGE, Patch

Places: TypeAlias = Array | tuple[range, ...]
"""Rows, or a range on every axis. All are within the shape, and only rows that are added to may repeat."""

_AT_ONCE = 2**20  # elements


class Edit(NamedTuple):
    places: Places
    values: Array
    """In the tensor's dtype, and broadcast to the places."""
    shape: Shape
    """The tensor's afterwards. An append is a set of rows that it did not have."""
    adds: bool = False

    @property
    def least_weight(self) -> int:
        """About that of its patch, found without making it."""
        if not self.values.size:
            return 0
        runs = self.values.nbytes // self._width()
        reach = math.prod(self.shape) * self.values.itemsize if isinstance(self.places, np.ndarray) else self._reach()
        return self.values.nbytes + 8 * runs + min(self.values.nbytes + PAGE * runs, reach)

    @np.errstate(all="ignore")
    def apply(self, array: Array) -> None:
        """In tiles, since repeated rows and a broadcast value can make a small request any amount of work."""
        values, rows = np.atleast_1d(self.values), self.places if isinstance(self.places, np.ndarray) else None
        target = np.atleast_1d(array[self._key()]) if rows is None else array
        tiling = Tiling.of(values.shape, _AT_ONCE) if values.size else None
        for tile in map(tiling.tile, range(tiling.total)) if tiling else ():
            check_cancelled()
            key: Any = tile if rows is None else (rows[tile[0]], *tile[1:])
            if not self.adds:
                target[key] = values[tile]
            elif rows is None:
                target[key] += values[tile]
            else:
                np.add.at(target, key, values[tile])

    def as_patch(self, before: Array | None) -> Patch:
        """Only an add needs the tensor as it was."""
        if not self.values.size:
            return Patch(np.empty(0, np.int64), np.empty((0, 0), np.uint8))
        edit = self
        if self.adds:
            assert before is not None
            edit = self._as_set(before)
        # A copy, since the values may be a view of a request's body or of another tensor.
        data, offsets = np.array(edit.values, order="C", copy=None if self.adds else True), edit._offsets()
        return Patch(offsets, data.reshape(-1).view(np.uint8).reshape(len(offsets), -1))

    def _as_set(self, before: Array) -> "Edit":
        rows = self.places if isinstance(self.places, np.ndarray) else ()
        if len(rows) < 2:
            with np.errstate(all="ignore"):
                return Edit(self.places, before[self._key()] + self.values, self.shape)
        distinct, within = np.unique(rows, return_inverse=True)
        self._replace(places=within).apply(sums := before[distinct])
        return Edit(distinct, sums, self.shape)

    def _offsets(self) -> Array:
        if isinstance(self.places, np.ndarray):
            return self.places * (self.values.nbytes // len(self.places))
        strides, count = self._strides(), self._axes_between_runs()
        offsets = np.array([sum(each[0] * stride for each, stride in zip(self.places, strides, strict=True))], np.int64)
        for each, stride in zip(self.places[:count], strides, strict=False):
            offsets = (offsets[:, None] + np.arange(len(each)) * (each.step * stride if each[1:] else 0)).ravel()
        return offsets

    def _key(self) -> Any:
        if isinstance(self.places, np.ndarray):
            return (self.places,)
        return (*(slice(each.start, None if each.stop < 0 else each.stop, each.step) for each in self.places), ...)

    def _strides(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) * self.values.itemsize for axis in range(len(self.shape))]

    def _axes_between_runs(self) -> int:
        """The axes after these make one run: some neighbours on the first of them, and all of the others."""
        if isinstance(self.places, np.ndarray):
            return 1
        count = len(self.shape)
        while count and self.places[count - 1] == range(self.shape[count - 1]):
            count -= 1
        return count - bool(count and (self.places[count - 1].step == 1 or len(self.places[count - 1]) == 1))

    def _width(self) -> int:
        return math.prod(self.values.shape[self._axes_between_runs() :]) * self.values.itemsize

    def _reach(self) -> int:
        spans = (abs(each[-1] - each[0]) * stride for each, stride in zip(self.places, self._strides(), strict=True))
        return int(sum(spans)) + self.values.itemsize
