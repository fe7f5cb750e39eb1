"""Cutting a shape into tiles that each lie in one piece in row-major order."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from tensorops.schemas.tensors import Shape

Tile: TypeAlias = tuple[slice, ...]


class Tiling(NamedTuple):
    """A tile is one position on each axis before `split`, up to `chunk` on that axis, and all of the later axes."""

    shape: Shape
    split: int
    chunk: int

    @classmethod
    def of(cls, shape: Shape, most: int) -> "Tiling":
        """Tiles of at most `most` elements, for a shape that has an axis and is not empty."""
        split = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
        return cls(shape, split, min(most // prod(shape[split + 1 :]), shape[split]))

    @property
    def pieces(self) -> int:
        """How many tiles the split axis is cut into."""
        return -(-self.shape[self.split] // self.chunk)

    @property
    def total(self) -> int:
        return prod(self.shape[: self.split]) * self.pieces

    @property
    def tile_shape(self) -> Shape:
        """A whole tile's shape, from the split axis on."""
        return (self.chunk, *self.shape[self.split + 1 :])

    def tile(self, number: int) -> Tile:
        rest, piece = divmod(number, self.pieces)
        index = [slice(piece * self.chunk, min((piece + 1) * self.chunk, self.shape[self.split]))]
        for size in reversed(self.shape[: self.split]):
            rest, position = divmod(rest, size)
            index.append(slice(position, position + 1))
        return tuple(reversed(index))

    def shape_of(self, tile: Tile) -> Shape:
        return (*(part.stop - part.start for part in tile), *self.shape[self.split + 1 :])


def narrowed(tile: Tile, shape: Sequence[int], rank: int) -> Tile:
    """The part of an operand of this shape that broadcasts to a tile of a tensor of this rank."""
    parts = tile[rank - len(shape) :]
    return tuple(slice(None) if size == 1 else part for part, size in zip(parts, shape, strict=False))
