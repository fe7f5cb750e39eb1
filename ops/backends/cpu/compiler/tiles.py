"""`ops.tiling.Tiling`, as far as a kernel needs it."""

from typing import Any

from tensorops.ops.backends.cpu.compiler.intrinsics import inlined


@inlined
def measure(frame: Any, shape_at: int, rank: int, split: int, chunk: int) -> tuple[int, int, int]:
    """The size of the split axis, how many tiles it is cut into, and the elements under each position on it."""
    extent, inner = frame[shape_at + split], 1
    for axis in range(split + 1, rank):
        inner *= frame[shape_at + axis]
    return extent, (extent + chunk - 1) // chunk, inner
