"""Random bits. An element's depend on the call's seed, on the number of its node's draw, and on its position."""

import struct
from typing import NamedTuple

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.along import positions
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value, constant, select
from tensorops.schemas.dtypes import DType
from tensorops.schemas.seeds import DRAWN
from tensorops.schemas.tensors import Shape, require_addressable

PER_ITERATION = 2**32
"""How many numbers each iteration of a loop has for its body's draws."""

_threefry = prim.function(Elementwise.THREEFRY)


class Draw(NamedTuple):
    """One run of a node that draws random numbers. Both parts are uint64 scalars."""

    seed: Value
    number: Value

    def or_seeded(self, own: float | None) -> "Draw":
        """With the node's own seed, if it has one and the call gives none."""
        if own is None:
            return self
        whole = int(own) % 2**64 if own % 1 == 0 else int.from_bytes(struct.pack(">d", own))
        return self._replace(seed=select(self.seed - DRAWN.start < len(DRAWN), whole, self.seed))

    def bits(self, shape: Shape, *, second: bool = False) -> Value:
        """A uint64 for each element. The `second` is independent of the first."""
        require_addressable(shape)
        position = constant(0, DType.INT64)
        for axis, size in enumerate(shape):  # A job could not cut one reshaped iota along every axis.
            position = position * size + positions(shape, axis) if axis else positions(shape, axis)
        counter = position.to(DType.UINT64)
        return _threefry(_threefry(self.seed, self.number), counter | 2**63 if second else counter)

    def first_inside(self) -> Value:
        """For a loop: the number of its body's first draw. A hash keeps it far from those of any other loop."""
        return _threefry(self.number, 0)
