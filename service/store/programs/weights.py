"""Keeping a program's large tensors apart from its definition, in one file that workers map and share."""

from typing import Any

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.programs import LARGEST_CONSTANT
from tensorops.schemas.codecs import Buffer

_ALIGNMENT = 64
_PLACE = b"at"
"""The only key of a map that stands for some bytes of the file. It holds where they start and stop."""


def split(definition: Any) -> tuple[Any, list[Buffer]]:
    """A valid definition with places instead of its large data, and the pieces of the file that they refer to."""
    pieces: list[Buffer] = []
    size = 0

    def moved_out(part: Any) -> Any:
        nonlocal size
        if isinstance(part, bytes | memoryview) and len(part) > LARGEST_CONSTANT:
            pieces.extend([bytes(-size % _ALIGNMENT), part])
            size += len(pieces[-2]) + len(part)
            return {_PLACE: [size - len(part), size]}
        if isinstance(part, dict):
            check_cancelled()
            return {key: moved_out(value) for key, value in part.items()}
        return [*map(moved_out, part)] if _may_hold_tensors(part) else part

    return moved_out(definition), pieces


def joined(part: Any, file: memoryview) -> Any:
    """Undoes `split`, with views of the file."""
    if isinstance(part, dict):
        return file[slice(*part[_PLACE])] if _PLACE in part else {key: joined(part[key], file) for key in part}
    return [joined(each, file) for each in part] if _may_hold_tensors(part) else part


def _may_hold_tensors(part: Any) -> bool:
    return type(part) is list and dict in map(type, part)
