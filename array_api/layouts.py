"""How NumPy would lay an array out in memory. That changes no value, but decides whether a reshape is a view."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorops.ops import catalogue
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.tensors import UNKNOWN, Shape

Strides: TypeAlias = tuple[int, ...] | None
"""In elements. `None` if we cannot tell."""

ROW_MAJOR: Strides = ()
"""Contiguous, whatever the sizes turn out to be."""

_OPS = [name.removeprefix("numpy.") for name in catalogue.OPS if name.startswith("numpy.")]
UFUNCS = {ufunc: name for name in _OPS if isinstance(ufunc := getattr(np, name, None), np.ufunc)}

REORDERING = {"argwhere", "einsum", "index", "nonzero"}
"""The ops for which NumPy may give another layout though all operands are row-major."""

_KEEPING_ORDER = {name for ufunc, name in UFUNCS.items() if not ufunc.signature}
_KEEPING_ORDER |= {"asarray", "astype", "clip", "empty_like", "ones_like", "where", "zeros_like"}


def strides_of(values: Values) -> Strides:
    return ROW_MAJOR if values.flags.c_contiguous else tuple(step // values.itemsize for step in values.strides)


def view_strides(shape: Shape, strides: Strides, view: Callable[[Values], Values]) -> Strides:
    """Asks NumPy, on a stand-in with no memory behind it. So `view` must not read an element."""
    if strides is None or UNKNOWN in shape:
        return None
    return strides_of(view(as_strided(np.empty(1, np.uint8), shape, strides or None)))


def result_strides(
    op: str, attrs: Mapping[str, Any], operands: Sequence[tuple[Shape, Strides]], shape: Shape
) -> Strides:
    """The layout of a new array, from its operands' shapes and layouts."""
    if op == "nonzero":
        return None
    if is_vector(shape) or op in ("repeat", "take", "tensordot") or (op == "matmul" and len(shape) == 2):
        return ROW_MAJOR
    if op == "matmul" and all(len(own) > 1 for own, _ in operands):  # Only the axes of the stack keep their order.
        operands = [(own[:-2], strides) for own, strides in operands]
    if op in REORDERING and attrs.get("key", ())[:1] != ["tensor"]:
        return None
    orders = {(own, _axis_order(own, strides)) for own, strides in operands if not is_vector(own)}
    if all(order is not None and list(order) == sorted(order) for _, order in orders):
        return ROW_MAJOR
    own, order = orders.pop()
    if orders or order is None or own != shape or op not in _KEEPING_ORDER:
        return None
    steps = {axis: prod(shape[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}
    return tuple(steps.get(axis, 1) for axis in range(len(shape)))


def is_vector(shape: Shape) -> bool:
    """Whether at most one axis has a size other than 1."""
    return len(shape) - shape.count(1) <= 1


def _axis_order(shape: Shape, strides: Strides) -> tuple[int, ...] | None:
    """The axes of a size other than 1, outermost first."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if strides == ROW_MAJOR:
        return tuple(axes)
    if strides is None or not all(strides[axis] for axis in axes):
        return None
    return tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))
