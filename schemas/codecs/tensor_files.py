"""The formats of files that hold tensors. A file's content tells which it is, and never its name."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar, cast

from tensorops.schemas.codecs import Buffer, npy, npz, safetensors
from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.codecs.libraries import import_with_extra
from tensorops.schemas.codecs.stored import Opener
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import MalformedBody
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import listing

UNNAMED = ""
"""The name of the one array of a format that has no names."""

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Format(NamedTuple):
    """One that needs no extra."""

    title: str
    is_file: Callable[[Buffer], bool]
    names: Callable[[Buffer], list[str]]
    decode: Callable[[Buffer, Limits, Sequence[str]], dict[str, Array]]
    """Some of a whole file's arrays, by name."""
    layout_of: Callable[[Buffer, str, int | None, Limits], Layout] | None = None
    """Where an array's plain bytes lie, if they do. It is held to the file's size, where that is known."""
    longest_header: int = 0
    """If there is a `layout_of`, it and `names` need only so much of the file."""
    options: Collection[str] = ("array",)


class LibraryFormat(NamedTuple):
    """One that a library of the extra `formats` decodes."""

    title: str
    signature: bytes
    """A regular expression for how its files start."""
    module: str
    """Of this package. Its `open_array` is the `Opener`, and it is imported only when such a file is met."""
    media_types: Sequence[str]
    options: Collection[str] = ()
    """Which it takes of `array`, `mode`, and `columns`, which is a list for `array`."""
    is_fragile: bool = False
    """Whether damaged files are known to crash or hang its library. Then even a job's worker keeps away from it."""

    def is_file(self, head: Buffer) -> bool:
        return re.match(self.signature, head, re.DOTALL) is not None

    def opener(self) -> Opener:
        return cast(Opener, import_with_extra(f"{__package__}.{self.module}", self.title).open_array)


NPY = Format(
    ".npy",
    lambda head: head[:6] == npy.MAGIC,
    lambda head: [UNNAMED],
    lambda content, limits, names: {UNNAMED: npy.decode(content, limits)},
    lambda head, name, size, limits: npy.read_layout(head, limits, size),
    npy.LONGEST_HEADER,
    options=(),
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
HDF5 = LibraryFormat(
    "HDF5", _HDF5_SIGNATURE, "hdf5", ["application/x-hdf5", "application/x-hdf"], ["array"], is_fragile=True
)
NETCDF_3 = LibraryFormat(
    "NetCDF", rb"CDF[\1\2\5]", "netcdf3", ["application/x-netcdf", "application/netcdf"], ["array"]
)
PLAIN_FORMATS = (NPY, NPZ, SAFETENSORS)
FORMATS: Sequence[Format | LibraryFormat] = (
    *PLAIN_FORMATS,
    NETCDF_3,
    HDF5,
    LibraryFormat("PNG", rb"\x89PNG\r\n\x1a\n", "png", ["image/png"], ["mode"]),
    LibraryFormat("JPEG", rb"\xff\xd8\xff", "jpeg", ["image/jpeg"], ["mode"]),
    LibraryFormat("WebP", rb"RIFF....WEBP", "webp", ["image/webp"], ["mode"]),
    LibraryFormat("TIFF", rb"II[*+]\x00|MM\x00[*+]", "tiff", ["image/tiff"], ["array", "mode"]),
    LibraryFormat("Parquet", rb"PAR[1E]", "parquet", ["application/vnd.apache.parquet"], ["array", "columns"]),
)
BY_MEDIA_TYPE = {npy.MEDIA_TYPE: NPY, safetensors.MEDIA_TYPE: SAFETENSORS}
"""Those that can be streamed to disk."""


Kind = TypeVar("Kind", bound=Format | LibraryFormat)


def find_format(head: Buffer, among: Sequence[Kind]) -> Kind | None:
    return next((each for each in among if each.is_file(head)), None)


def format_of(content: Buffer) -> Format | LibraryFormat | None:
    """Of a whole file."""
    found = find_format(content, FORMATS)
    return found or (HDF5 if has_user_block(len(content), lambda start, stop: content[start:stop]) else None)


def has_user_block(size: int, read: Callable[[int, int], Buffer]) -> bool:
    """Whether it is HDF5 after 512 bytes of anything, or after twice that, and so on. MATLAB's files are."""
    starts = (1 << power for power in range(9, (size - 1).bit_length()))
    return any(read(start, start + len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE for start in starts)


def require_format(head: Buffer, among: Sequence[Kind]) -> Kind:
    if found := find_format(head, among):
        return found
    raise MalformedBody(f"this is not a {listing([each.title for each in among], 'or')} file")
