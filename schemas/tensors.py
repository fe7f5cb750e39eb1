"""Decoded tensors and scalars, with their shapes and placement."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import LimitExceeded

Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float

UNKNOWN = -1
"""A dynamic size in a shape: one that depends on data."""

_ADDRESSABLE_ELEMENTS = 2**59  # NumPy refuses a shape past 2^63 bytes even when another axis makes it empty.


class Placement(NamedTuple):
    """Where a tensor lives. A part that is `None` was not stated, and follows the other operands."""

    device: str | None = None
    tile_set: str | None = None

    @property
    def gpu(self) -> str | None:
        return self.device if self.device and self.device.startswith("cuda:") else None


ANYWHERE = Placement()


class Tensor(NamedTuple):
    """A tensor. In a dry run it has no `array`."""

    dtype: DType
    shape: Shape
    placement: Placement = ANYWHERE
    array: Array | None = None
    origin: object = None
    """For a tensor given by `ref` or `uri`, the source that the request named."""
    is_bare: bool = False
    """Whether it came as lists, which state no dtype."""

    @classmethod
    def of(cls, array: Array, placement: Placement = ANYWHERE) -> "Tensor":
        dtype = DType.of(array.dtype)
        return cls(dtype, array.shape, placement, array.astype(dtype.numpy, copy=False))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def values(self) -> Array:
        """The array of a tensor that is known to have one."""
        if self.array is None:
            raise ValueError("this tensor is only a description")
        return self.array


class Scalar(NamedTuple):
    """A bare number, which takes its dtype from the op and the operands beside it."""

    value: Number


Input: TypeAlias = Tensor | Scalar


def show(shape: Shape) -> str:
    """Formats a shape for a message, such as `[2, ?]`."""
    return f"[{', '.join('?' if size == UNKNOWN else str(size) for size in shape)}]"


def has_shape(tensor: Tensor, stated: Shape) -> bool:
    """An `UNKNOWN` size matches any."""
    pairs = zip(stated, tensor.shape, strict=False)
    return len(stated) == len(tensor.shape) and all(size in (UNKNOWN, own) for size, own in pairs)


def require_addressable(shape: Shape) -> None:
    if abs(math.prod(shape) or math.prod(filter(None, shape))) > _ADDRESSABLE_ELEMENTS:
        raise LimitExceeded("the sizes of a shape, leaving out zeros, multiply to more than the fixed limit of 2^59")


def _has_odd_bytes(bools: Array) -> bool:
    if bools.size <= 1024:  # NumPy takes longer to start a reduction than this takes to finish.
        return bool(bools.tobytes().translate(None, b"\0\1"))
    return bool(bools.view(np.uint8).max() > 1)


def clean_bools(array: Array) -> Array:
    """The array with every true bool as the byte 1. It is copied only if it holds other bytes."""
    if array.dtype.kind == "b" and _has_odd_bytes(array):
        return np.asarray(array.view(np.uint8) != 0)
    return array


def raw_pieces(array: Array) -> Iterator[memoryview]:
    """As `raw_bytes`, in pieces of a few megabytes, so that an array of any size and strides takes little memory."""
    bits = array.view(f"u{array.itemsize}")
    for piece in np.nditer(bits, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=2**19):
        yield raw_bytes(np.array(piece))


def raw_bytes(array: Array) -> memoryview:
    """The array's elements in C order, with no copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
