"""How one model's tensor is read as another's, which may have its channels elsewhere or another shape."""

from math import prod
from typing import NamedTuple

from tensorops.ops.diffing.quantization import Values
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape

CHANNEL_MOVES: dict[int, list[Shape]] = {3: [(0, 2, 1)], 4: [(0, 2, 3, 1), (0, 3, 1, 2)]}


class Counterpart(NamedTuple):
    """A tensor of the other model."""

    name: str
    axes: Shape
    """The order in which its axes hold this side's elements."""

    def pulled(self, theirs: Values, own: Values) -> Values:
        """In this side's shape, if it has as many elements."""
        fits = (theirs.array.size, theirs.array.ndim) == (own.array.size, len(self.axes))
        return theirs.arranged(self.axes, own.array.shape) if fits else theirs

    def pushed(self, own: Values, theirs: Values) -> Array:
        """This side's values as the other model holds them."""
        moved, order = permuted(theirs.array.shape, self.axes), range(len(self.axes))
        back = tuple(map(self.axes.index, order))
        return own.arranged(tuple(range(own.array.ndim)), moved).arranged(back, theirs.array.shape).stored_as(theirs)


def permuted(shape: Shape, axes: Shape) -> Shape:
    return tuple(shape[axis] for axis in axes)


def layouts(source: Shape, target: Shape) -> list[Shape]:
    """The orders in which the axes of one shape can be read as another: as they lie, or with the channels moved."""
    if prod(source) != prod(target):
        return []
    plain = tuple(range(len(source)))
    moved = [axes for axes in CHANNEL_MOVES.get(len(source), ()) if permuted(source, axes) == target]
    return [plain, *moved] if source == target else [*moved, plain]
