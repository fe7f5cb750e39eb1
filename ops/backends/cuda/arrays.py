"""An array in a GPU's memory, and the views of it. None of this touches the GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

from tensorops.ops.ir.shapes import row_major
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import Shape


@dataclass(frozen=True, slots=True, eq=False)
class DeviceArray:
    """Its bools are 0 or 1, and its elements are aligned."""

    memory: object
    """The allocation, which lasts as long as any view of it."""
    address: int
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    """In bytes."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape, self.dtype.itemsize), strict=True)
        return not self.size or all(size == 1 or stride == wanted for size, stride, wanted in axes)

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> "DeviceArray":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def transposed(self, axes: Sequence[int]) -> "DeviceArray":
        return self.viewed([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def moved(self, source: int, destination: int) -> "DeviceArray":
        """With one axis in another place."""
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.transposed(axes)

    def lines(self) -> "DeviceArray":
        """Where each line along the last axis starts."""
        return self.viewed(self.shape[:-1], self.strides[:-1])

    def padded(self, before: int, after: int) -> "DeviceArray":
        """With axes of size 1 on either side."""
        return self.viewed([*[1] * before, *self.shape, *[1] * after], [*[0] * before, *self.strides, *[0] * after])

    def broadcast(self, shape: Shape) -> "DeviceArray":
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.viewed(shape, [0] * (len(shape) - self.rank) + own)

    def sliced(self, key: Sequence[slice | int | EllipsisType]) -> "DeviceArray":
        """NumPy's basic indexing, with an ellipsis only at the end."""
        indices = [index for index in key if not isinstance(index, EllipsisType)]
        indices += [slice(None)] * (self.rank - len(indices))
        address, shape, strides = self.address, [], []
        for index, size, stride in zip(indices, self.shape, self.strides, strict=True):
            if isinstance(index, slice):
                taken = range(size)[index]
                address += taken.start * stride if taken else 0
                shape.append(len(taken))
                strides.append(taken.step * stride if len(taken) > 1 else 0)
            else:
                address += range(size)[index] * stride
        return DeviceArray(self.memory, address, self.dtype, tuple(shape), tuple(strides))
