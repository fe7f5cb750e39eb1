"""The layout of a tensor within a .npy or safetensors file: its dtype, shape, offset and order."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.tensors import Shape, Tensor, clean_bools, raw_bytes, raw_pieces, show


class Layout(NamedTuple):
    stored: np.dtype[Any]
    """The dtype in the file's byte order."""
    shape: Shape
    offset: int
    fortran_order: bool = False

    @property
    def dtype(self) -> DType:
        return DType.of(self.stored)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    def require_length(self, found: int) -> None:
        if found != self.nbytes:
            raise InvalidTensor(
                f"the header says {self.dtype} of shape {show(self.shape)}, which takes {self.nbytes:,} bytes, "
                f"but {found:,} follow it"
            )

    def view(self, payload: Any) -> Array:
        """A view of the payload, in the file's byte order."""
        return np.frombuffer(payload, self.stored).reshape(self.shape, order="F" if self.fortran_order else "C")

    def array(self, payload: Any) -> Array:
        """The payload in this machine's byte order, with clean bools. It is copied only if need be."""
        self.require_length(len(payload))
        return clean_bools(Tensor.of(self.view(payload)).values)


def with_header(header: bytes, *arrays: Array) -> list[bytes | memoryview] | Iterator[bytes | memoryview]:
    """A header and then the arrays' bytes: their own memory, or else pieces that are copied as they are read."""
    if all(array.flags.c_contiguous for array in arrays):
        return [header, *map(raw_bytes, arrays)]
    return chain([header], *map(raw_pieces, arrays))
