"""What is asked of a format's library. All of it can be pickled, to be done in another process."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.codecs.libraries import library_errors
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.codecs.tensor_files import LibraryFormat
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.inputs import check_shape
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, clip, quote
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.files.seekable import File, open_seekable

Answer = TypeVar("Answer")
StoredCoordinate: TypeAlias = tuple[Array, dict[str, Any]]
"""Its values and its attributes."""

_SHORT = 2**14


class Decoder(NamedTuple):
    form: LibraryFormat
    selection: Selection
    limits: Limits

    def run(self, task: Callable[[Stored, Limits], Answer], file: File) -> Answer:
        """The file is open for this task alone, so any number of them take no more descriptors than one."""
        with self.open(file) as stored:
            return task(stored, self.limits)

    @contextmanager
    def open(self, file: File) -> Iterator[Stored]:
        open_array = self.form.opener()
        with (
            open_seekable(file) as opened,
            library_errors(self.form.title),
            open_array(opened, self.selection, self.limits) as stored,
        ):
            yield stored


class Header(NamedTuple):
    """A `Stored`, once its file is closed."""

    dtype: DType
    shape: Shape
    block_shape: Shape
    attributes: Mapping[str, Any]
    dimensions: Sequence[str | None]
    georeferencing: tuple[Any, ...]
    directory: Any
    has_pieces: bool
    layout: Layout | None


def read_header(stored: Stored, limits: Limits) -> Header:
    shape, blocks = tuple(map(int, stored.shape)), tuple(max(int(size), 1) for size in stored.block_shape)
    check_shape(shape, limits)
    limits.enforce("max_result_bytes", math.prod(blocks) * stored.dtype.itemsize, "one chunk of it takes {} bytes")
    dimensions = tuple(stored.dimensions) or (None,) * len(shape)
    dtype, attributes = real_dtype(stored.dtype), dict(stored.attributes)
    rest = stored.georeferencing, stored.directory, stored.pieces is not None, stored.layout
    return Header(dtype, shape, blocks, attributes, dimensions, *rest)


def read_header_and_coordinates(
    has_dims: bool, stored: Stored, limits: Limits
) -> tuple[Header, dict[str, StoredCoordinate | None]]:
    """Short coordinates take less time to read now than the file takes to open again."""
    header = read_header(stored, limits)
    sizes = zip(header.dimensions, header.shape, strict=True) if has_dims else ()
    return header, {name: read_coordinate(name, stored, limits) for name, size in sizes if name and size <= _SHORT}


def read_part(index: tuple[slice, ...], stored: Stored, limits: Limits) -> Array:
    return np.asarray(stored.read(index))


def read_coordinate(dimension: str, stored: Stored, limits: Limits) -> StoredCoordinate | None:
    with about(f"the coordinate {quote(dimension.rpartition('/')[2])}"):
        found = stored.coordinate(dimension)
        if found is None or found.shape != (stored.shape[stored.dimensions.index(dimension)],):
            return None
        nbytes = math.prod(found.shape) * found.dtype.itemsize
        limits.enforce("max_result_bytes", nbytes, "it takes {} bytes", 'give the input "dims": null')
        return np.asarray(found.read((slice(0, found.shape[0]),))), dict(found.attributes)


def real_dtype(dtype: np.dtype[Any]) -> DType:
    if dtype.kind not in "biuf":
        raise InvalidTensor(f"its elements are {clip(dtype)}, and not real numbers or bools")
    return DType.of(dtype)
