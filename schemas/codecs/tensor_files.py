"""The formats of files that hold tensors. A file's content tells which it is, and never its name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorops.schemas.codecs import Buffer, npy, npz, safetensors
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import MalformedBody
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import listing

UNNAMED = ""
"""The name of the one array of a format that has no names."""


class Format(NamedTuple):
    title: str
    is_file: Callable[[Buffer], bool]
    names: Callable[[Buffer], list[str]]
    decode: Callable[[Buffer, Limits, Sequence[str]], dict[str, Array]]
    """Some of a whole file's arrays, by name."""
    layout_of: Callable[[Buffer, str, int | None, Limits], Layout] | None = None
    """Where an array's plain bytes lie, if they do. It is held to the file's size, where that is known."""
    longest_header: int = 0
    """If there is a `layout_of`, it and `names` need only so much of the file."""


NPY = Format(
    ".npy",
    lambda head: head[:6] == npy.MAGIC,
    lambda head: [UNNAMED],
    lambda content, limits, names: {UNNAMED: npy.decode(content, limits)},
    lambda head, name, size, limits: npy.read_layout(head, limits, size),
    npy.LONGEST_HEADER,
)
NPZ = Format(".npz", lambda head: head[:4] == npz.MAGIC, npz.names, npz.decode)
SAFETENSORS = Format(
    "safetensors",
    safetensors.is_file,
    safetensors.names,
    safetensors.decode,
    safetensors.layout_of,
    safetensors.LONGEST_HEADER,
)
FORMATS = (NPY, NPZ, SAFETENSORS)
BY_MEDIA_TYPE = {npy.MEDIA_TYPE: NPY, safetensors.MEDIA_TYPE: SAFETENSORS}
"""Those that can be streamed to disk."""


def find_format(head: Buffer) -> Format | None:
    return next((each for each in FORMATS if each.is_file(head)), None)


def require_format(head: Buffer) -> Format:
    if found := find_format(head):
        return found
    raise MalformedBody(f"this is not a {listing([each.title for each in FORMATS], 'or')} file")
