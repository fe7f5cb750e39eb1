"""The body of a PATCH, held to the tensor that it changes."""

from typing import Any, NamedTuple, Self

import numpy as np

from tensorops.ops.graphs.calls import Reader
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import DTypeMismatch, InvalidValue, PlacementMismatch, RankMismatch, ShapeMismatch
from tensorops.schemas.inputs import check_shape, read_input
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, validate
from tensorops.schemas.requests import PatchRequest
from tensorops.schemas.tensors import Shape, Tensor, clean_bools, show
from tensorops.service.residents import subscripts
from tensorops.service.store.tensors.edits import Edit

_FEW = 64  # rows, which are read without the general reader's overhead


class Patching(NamedTuple):
    kind: str
    given: Tensor | dict[str, Any]
    """Bare values stay a document, since they take the dtype of the tensor."""
    rows: Array | None
    part: str | None

    @classmethod
    def of(cls, document: Any, read: Reader) -> Self:
        request = validate(PatchRequest, document)
        kind, value = request.change
        with about(kind, kind):
            form = value if type(value) is dict else {"data": value}
            is_bare = form.keys() <= {"data", "shape"} and not isinstance(form.get("data"), bytes | memoryview)
            given = form if is_bare else read(value)
        with about("rows", "rows"):
            rows = None if request.rows is None else _rows(request.rows, read)
        assert isinstance(given, Tensor | dict)
        return cls(kind, given, rows, request.slice)

    def edit_of(self, target: Tensor, limits: Limits) -> Edit:
        with about(self.kind, self.kind):
            values = _values(self.given, target, limits)
            if self.kind == "append":
                return _appending(values, target.shape, limits)
        adds = self.kind == "add"
        if self.rows is None:
            with about("slice", "slice"):
                ranges, shape = subscripts.ranges_of(self.part or "", target.shape)
            spread = self._broadcast(values, shape)
            return Edit(ranges, spread.reshape([len(each) for each in ranges]), target.shape, adds)
        with about("rows", "rows"):
            rows = _within(self.rows, target.shape, may_repeat=adds)
        return Edit(rows, self._broadcast(values, (len(rows), *target.shape[1:])), target.shape, adds)

    def _broadcast(self, values: Array, shape: Shape) -> Array:
        try:
            return values.reshape(shape) if (1, *values.shape) == shape else np.broadcast_to(values, shape)
        except ValueError:
            raise ShapeMismatch(
                f"{self.kind} has shape {show(values.shape)}, which does not broadcast to the part's, {show(shape)}",
                (self.kind,),
            ) from None


def _rows(document: Any, read: Reader) -> Array:
    if (
        type(document) is list
        and len(document) <= _FEW
        and all(type(row) is int and abs(row) < 2**63 for row in document)
    ):
        return np.array(document, np.int64)
    rows = read(document)
    if not isinstance(rows, Tensor) or len(rows.shape) != 1 or not rows.dtype.is_integer:
        raise InvalidValue("expected a list or a vector of integers, such as [3, 17]")
    return rows.values


def _within(rows: Array, shape: Shape, *, may_repeat: bool) -> Array:
    """As int64, with negative ones counted from the end."""
    if not shape:
        raise RankMismatch('a tensor of rank 0 has no rows; use "slice": "..."')
    ordered = np.sort(rows) if len(rows) > 1 else rows
    for row in (int(ordered[0]), int(ordered[-1])) if rows.size else ():
        if not -shape[0] <= row < shape[0]:
            raise InvalidValue(f"there is no row {row} among the tensor's {shape[0]:,}")
    rows = rows.astype(np.int64, copy=False)
    if rows.size and ordered[0] < 0:
        ordered = np.sort(rows := rows % shape[0])
    if not may_repeat and len(rows) > 1 and (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise InvalidValue(f"row {repeated[0]} is set twice, so which value it gets would be unclear")
    return rows


def _values(given: Tensor | dict[str, Any], target: Tensor, limits: Limits) -> Array:
    tensor = given if isinstance(given, Tensor) else read_input({**given, "dtype": target.dtype}, limits)
    assert isinstance(tensor, Tensor)
    if tensor.dtype is not target.dtype:
        raise DTypeMismatch(f"the tensor is {target.dtype}, but these values are {tensor.dtype}; cast them first")
    for stated, own in zip(
        tensor.placement, (target.placement.device or "cpu", target.placement.tile_set), strict=True
    ):
        if stated not in (None, own):
            raise PlacementMismatch(f"the tensor is not on {stated}; nothing moves implicitly, so use to_device")
    return clean_bools(tensor.values)


def _appending(values: Array, shape: Shape, limits: Limits) -> Edit:
    if not shape:
        raise RankMismatch("a tensor of rank 0 has no rows to append to")
    rows = values[None] if values.shape == shape[1:] else values
    if rows.shape[1:] != shape[1:] or rows.ndim != len(shape):
        raise ShapeMismatch(f"the tensor's rows have shape {show(shape[1:])}, but this has {show(values.shape)}")
    check_shape(after := (shape[0] + len(rows), *shape[1:]), limits)
    return Edit((range(shape[0], after[0]), *map(range, shape[1:])), rows, after)
