"""Rearranging and picking an array's elements."""

import copy
import operator
from collections.abc import Sequence

from tensorops.array_api import numpy_functions
from tensorops.array_api.array_object import Array, Axes, Shape
from tensorops.array_api.creation import as_array
from tensorops.array_api.graph import Node, apply
from tensorops.array_api.sizes import FreeSize
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import UNKNOWN, Tensor


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Each array, stretched to the shape that they all broadcast to."""
    return numpy_functions.broadcast_arrays(Array, *arrays)


def broadcast_shapes(*shapes: Sequence[int | None]) -> tuple[int | None, ...]:
    """The shape that arrays of these shapes broadcast to."""
    unknown = [size for shape in shapes for size in shape if size is None or isinstance(size, FreeSize)]
    known = [[UNKNOWN if any(size is each for each in unknown) else size for size in shape] for shape in shapes]
    forms = [Tensor(DType.BOOL, tuple(map(operator.index, shape))) for shape in known]  # type: ignore[arg-type]
    sizes = apply("broadcast_arrays", *map(Node, forms)).form.shape if forms else ()
    return tuple(copy.copy(unknown[0]) if size == UNKNOWN else size for size in sizes)


def broadcast_to(x: Array, /, shape: Shape) -> Array:
    """Stretch size-1 and missing axes to a shape."""
    return as_array(x)._viewed("broadcast_to", shape=shape)


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """Join along an axis. With `None`, flatten each first."""
    return Array(apply("concat", *arrays, axis=axis))


def expand_dims(x: Array, /, axis: int | Sequence[int] = 0) -> Array:
    """Insert size-1 axes, at positions counted in the result."""
    return as_array(x)._viewed("expand_dims", axis=axis)


def flip(x: Array, /, *, axis: Axes = None) -> Array:
    """Reverse along these axes, or all."""
    return as_array(x)._viewed("flip", axis=axis)


def matrix_transpose(x: Array, /) -> Array:
    """Swap the last two axes."""
    return as_array(x)._viewed("matrix_transpose")


def moveaxis(x: Array, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    """Move some axes to new positions. The others keep their order."""
    return as_array(x)._viewed("moveaxis", source=source, destination=destination)


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    """Put the axes in this order."""
    return as_array(x)._viewed("permute_dims", axes=axes)


def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Repeat each position along an axis, by one count or by one for each. With no axis, flatten first."""
    return Array(apply("repeat", x, repeats, axis=axis))


def reshape(x: Array, /, shape: Shape, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    return as_array(x)._reshaped(shape, copy=copy)


def roll(x: Array, /, shift: int | Sequence[int], *, axis: Axes = None) -> Array:
    """Shift elements along axes, wrapping round. With no axis, shift the flattened tensor."""
    return Array(apply("roll", x, shift=shift, axis=axis))


def squeeze(x: Array, /, axis: int | Sequence[int]) -> Array:
    """Drop these size-1 axes."""
    return as_array(x)._viewed("squeeze", axis=axis)


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    """Join along a new axis."""
    return Array(apply("stack", *arrays, axis=axis))


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The slices at these indices along an axis, or with no axis the elements of the flattened x."""
    return Array(apply("take", x, indices, axis=axis))


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """The elements at these indices along an axis. The other axes broadcast. One out of range is `invalid_value`."""
    return Array(apply("take_along_axis", x, indices, axis=axis))


def tile(x: Array, repetitions: Sequence[int], /) -> Array:
    """Repeat the whole tensor along each axis. The shorter of the shape and the repetitions is led by ones."""
    return Array(apply("tile", x, repetitions=repetitions))


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """One result for each position along an axis."""
    return numpy_functions.unstack(as_array(x), axis=axis)
