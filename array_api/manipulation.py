"""Rearranging and picking an array's elements."""

from collections.abc import Sequence

from tensorops.array_api.array_object import Array, Axes, Shape
from tensorops.array_api.graph import Node, apply, apply_for_all
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import UNKNOWN, Tensor


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Each array, stretched to the shape that they all broadcast to."""
    return tuple(map(Array, apply_for_all("broadcast_arrays", *arrays))) if arrays else ()


def broadcast_shapes(*shapes: Sequence[int | None]) -> tuple[int | None, ...]:
    """The shape that arrays of these shapes broadcast to."""
    forms = [Tensor(DType.BOOL, tuple(UNKNOWN if size is None else size for size in shape)) for shape in shapes]
    sizes = apply("broadcast_arrays", *map(Node, forms)).form.shape if forms else ()
    return tuple(None if size == UNKNOWN else size for size in sizes)


def broadcast_to(x: Array, /, shape: Shape) -> Array:
    """Stretch size-1 and missing axes to a shape."""
    return Array(apply("broadcast_to", x, shape=shape))


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """Join along an axis. With `None`, flatten each first."""
    return Array(apply("concat", *arrays, axis=axis))


def expand_dims(x: Array, /, axis: int | Sequence[int] = 0) -> Array:
    """Insert size-1 axes, at positions counted in the result."""
    return Array(apply("expand_dims", x, axis=axis))


def flip(x: Array, /, *, axis: Axes = None) -> Array:
    """Reverse along these axes, or all."""
    return Array(apply("flip", x, axis=axis))


def matrix_transpose(x: Array, /) -> Array:
    """Swap the last two axes."""
    return Array(apply("matrix_transpose", x))


def moveaxis(x: Array, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    """Move some axes to new positions. The others keep their order."""
    return Array(apply("moveaxis", x, source=source, destination=destination))


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    """Put the axes in this order."""
    return Array(apply("permute_dims", x, axes=axes))


def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Repeat each position along an axis, by one count or by one for each. With no axis, flatten first."""
    return Array(apply("repeat", x, repeats, axis=axis))


def reshape(x: Array, /, shape: Shape, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    return Array(apply("reshape", x, shape=shape))


def roll(x: Array, /, shift: int | Sequence[int], *, axis: Axes = None) -> Array:
    """Shift elements along axes, wrapping round. With no axis, shift the flattened tensor."""
    return Array(apply("roll", x, shift=shift, axis=axis))


def squeeze(x: Array, /, axis: int | Sequence[int]) -> Array:
    """Drop these size-1 axes."""
    return Array(apply("squeeze", x, axis=axis))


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
    return tuple(map(Array, apply_for_all("unstack", x, axis=axis)))
