"""All that decides a fused kernel's machine code: its body, and how its loops meet memory. It holds no size."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from tensorops.ops.planning.kernel import Body, Load, Position, Reduce, Scan

CACHE_BYTES = 2**19
"""The scratch memory for what one pass over a line keeps for the next."""
PRODUCT_BYTES = 2**18
"""The scratch memory for one tile of a product."""


class Mode(IntEnum):
    """How the lanes of a vector lie in an array."""

    UNIFORM = auto()
    CONTIGUOUS = auto()
    REVERSED = auto()
    STRIDED = auto()
    TRANSPOSED = auto()  # strided, but contiguous along the innermost loop, so blocks are turned about
    PACKED = auto()  # the same, where that loop is short and its runs lie end to end


class Nest(NamedTuple):
    """The frame holds, in order:

    - where each address starts;
    - 0 to write the results past the caches, or else 1;
    - each axis's size; then for each kept axis a tile's size, and then for each the number of tiles;
    - for each axis every address's stride;
    - the strides of the indices.

    A task is one tile.
    """

    body: Body
    arrays: tuple[int | None, ...]
    """For each address."""
    kept: int
    moves: tuple[tuple[bool, ...], ...]
    """For each axis, outermost first: which addresses it may move."""
    vector_axis: int | None
    lanes: int
    modes: tuple[Mode, ...]
    packed: int
    """The size of the innermost axis, if some address is packed."""
    cached: tuple[int, ...]
    """The registers that one pass over the reduced axes keeps for later ones."""
    is_epilogue: bool = False
    """If so, the first address is that of one tile of a product, at the start of scratch memory."""


def axes_of_registers(body: Body, moves: Sequence[Sequence[int]], kept: int) -> list[frozenset[int]]:
    """Along which axes each register may change."""
    found: list[frozenset[int]] = []
    for instruction in body.instructions:
        if isinstance(instruction, Reduce | Scan):
            found.append(frozenset(range(kept if isinstance(instruction, Reduce) else len(moves))))
            continue
        has_address = isinstance(instruction, Load | Position)
        own = [axis for axis, moved in enumerate(moves) if has_address and moved[instruction.address]]  # type: ignore[union-attr]
        found.append(frozenset(own).union(*(found[register] for register in instruction.registers)))
    return found
