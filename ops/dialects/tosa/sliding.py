"""The windows of the convolutions and pools, and the rules for their attrs."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from pydantic import Field

from tensorops.ops.dialects.composites.convolution import Slide
from tensorops.ops.ir.shapes import Window
from tensorops.schemas.errors import ShapeMismatch, UnpredictableResult

Steps: TypeAlias = Annotated[list[Annotated[int, Field(ge=1, lt=2**31)]], Field(max_length=3, fail_fast=True)]
Pads: TypeAlias = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=6, fail_fast=True)]

LEVEL = 8192
IMAGE = {"dtype": "float32", "shape": [1, 3, 3, 1], "data": [1, 2, 3, 4, 5, 6, 7, 8, 9]}


def counted(name: str, given: Sequence[int] | None, count: int, default: int) -> Sequence[int]:
    if given is not None and len(given) != count:
        raise ShapeMismatch(f"{name} needs {count} numbers, got {len(given)}")
    return given or [default] * count


def require_level(*numbers: int) -> None:
    if max(numbers) > LEVEL:
        raise UnpredictableResult(
            f"level 8K defines no stride, padding or dilated kernel over {LEVEL}, got {max(numbers)}"
        )


def slides(
    space: Sequence[int],
    kernel: Sequence[int],
    pad: Pads | None,
    stride: Steps | None,
    dilation: Steps | None = None,
    *,
    first_axis: int,
) -> list[Slide]:
    """Over axes of these sizes. The last window must end exactly where the padding does."""
    count, found = len(space), []
    lengths, amounts = counted("kernel", kernel, count, 1), counted("pad", pad, 2 * count, 0)
    steps, gaps = counted("stride", stride, count, 1), counted("dilation", dilation, count, 1)
    for n, size in enumerate(space):
        window, before, after = Window(first_axis + n, lengths[n], steps[n], gaps[n]), *amounts[2 * n : 2 * n + 2]
        require_level(window.length * window.dilation, window.step, before, after)
        room = before + size + after - window.span
        if room < 0 or room % window.step:
            raise ShapeMismatch(
                f"a kernel that spans {window.span} with stride {window.step} must end exactly at the end of axis "
                f"{n + 1}, which has {size} elements and {before + after} of padding; pad or slice it"
            )
        found.append(Slide(window, before, after))
    return found
