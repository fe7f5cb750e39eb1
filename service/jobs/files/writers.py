"""The formats in which a result is written as one file. Its `uri`'s ending tells which."""

from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from tensorops.ops.labels.dims import Dims
from tensorops.schemas.codecs import Buffer, npy
from tensorops.schemas.codecs.libraries import import_with_extra
from tensorops.schemas.dtypes import DType
from tensorops.schemas.limits import KIB
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.files import netcdf, pictures
from tensorops.service.jobs.files.opening import Opened
from tensorops.service.jobs.files.sources import InMemory, Source, raw_pieces_of
from tensorops.service.store.files.paths import StoragePath

Metadata: TypeAlias = Mapping[str, Any]
"""What a file says besides its values. It is what msgpack holds, since it may be kept for a later attempt."""

_CHEAP_TO_COPY = 64 * KIB


class Writer(NamedTuple):
    title: str
    endings: tuple[str, ...]
    write: Callable[[BinaryIO, Source, OutputSpec, Metadata], None]
    """Into an empty file that can seek and be read. It gives the same bytes each time, by which a retry knows it."""
    require_suits: Callable[[DType, Shape, OutputSpec], None] = lambda dtype, shape, spec: None
    """Refuses what the format cannot hold. At submission a size may be `UNKNOWN`."""
    describe: Callable[[str, Dims, Collection[Opened]], Metadata] = lambda name, dims, inputs: {}
    """Given the result's name, its axes with their coordinates (none if no input has any), and the item's files."""
    takes_dims: bool = False
    """Whether it takes `dims`, `chunks` and `attrs`, and gets the names and units that reach it, as Zarr does."""
    is_replaceable: Callable[[StoragePath, str], bool] = lambda path, uri: True
    """Whether a file that is there, and not empty, is of the kind that `overwrite` replaces."""
    stream: Callable[[Source], Iterator[Buffer]] | None = None
    """The same bytes in order, if they can be made so. They then go to S3 without a local copy."""


def import_tables() -> ModuleType:
    return import_with_extra(f"{__package__}.tables", "Parquet")


def _npy_pieces(source: Source) -> Iterator[Buffer]:
    header = npy.header(source.dtype, source.shape)
    if isinstance(source, InMemory) and source.array.nbytes <= _CHEAP_TO_COPY:
        yield header + source.array.tobytes()
    else:
        yield header
        yield from raw_pieces_of(source)


NPY = Writer(
    ".npy",
    (".npy",),
    lambda file, source, spec, metadata: file.writelines(_npy_pieces(source)),
    is_replaceable=lambda path, uri: uri.lower().endswith(".npy") or path.read(0, len(npy.MAGIC)) == npy.MAGIC,
    stream=_npy_pieces,
)
PARQUET = Writer(
    "Parquet",
    (".parquet",),
    lambda *arguments: import_tables().write(*arguments),
    lambda dtype, shape, spec: import_tables().require_suits(shape),
    lambda name, dims, inputs: {"name": name},
)
WRITERS = (
    NPY,
    Writer("NetCDF", (".nc", ".nc4"), netcdf.write, netcdf.require_suits, netcdf.describe, takes_dims=True),
    Writer("TIFF", (".tif", ".tiff"), pictures.write_tiff, pictures.require_suits_tiff, pictures.describe_tiff),
    Writer("PNG", (".png",), pictures.write_png, pictures.require_suits_png),
    PARQUET,
)
BY_ENDING = {ending: writer for writer in WRITERS for ending in writer.endings}
