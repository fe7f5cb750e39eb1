"""Opening a Zarr array, and finding the names and coordinates of its dimensions as xarray does."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorops.ops.labels.axes import Coordinates, Grid
from tensorops.schemas.errors import Forbidden, InvalidTensor
from tensorops.schemas.inputs import check_shape
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, quote
from tensorops.service.jobs.files import cf
from tensorops.service.jobs.files.roots import Roots, users_storage
from tensorops.service.jobs.files.sources import (
    ZARR_CHUNK_KEY,
    ZARR_METADATA,
    Zarr,
    decoding,
    digest_of,
    zarr_store,
)
from tensorops.service.jobs.files.zarr_groups import is_group
from tensorops.service.store.files.paths import StoragePath


def is_array(path: StoragePath, roots: Roots) -> bool:
    return any((path / each).exists() for each in ZARR_METADATA) and not is_group(path, roots)


def open_array(path: StoragePath, uri: str, roots: Roots, limits: Limits) -> Zarr:
    """Its elements may be of any type."""
    import zarr

    roots.require_no_escaping_links(path, uri)
    files = path.files()  # before anything is read, so that any later change shows
    for name, info in files.items():
        # Reading a pipe or a device may never end.
        if info["type"] != "file" and path.is_local and not Path(path.url, name).is_file():
            raise InvalidTensor(f"{quote(name)} in it is not an ordinary file")
        if not info["size"] and ZARR_CHUNK_KEY.fullmatch(name):  # Zarr would read an empty shard as the fill value.
            raise InvalidTensor(f"its chunk {quote(name)} is damaged: the file is empty")
    with decoding("its Zarr metadata cannot be read"):
        array = zarr.open_array(zarr_store(path, read_only=True), mode="r")
        dtype, chunks = np.dtype(array.dtype), tuple(array.chunks)
    if array.size and min(chunks, default=1) < 1:
        raise InvalidTensor("its Zarr metadata gives its chunks a size of 0")
    check_shape(tuple(array.shape), limits)
    # Format 2 may name any codec of numcodecs, and one of those unpickles.
    codecs = [*(getattr(array.metadata, "filters", None) or ()), getattr(array.metadata, "compressor", None)]
    if any(getattr(codec, "codec_id", "") == "pickle" for codec in codecs):
        raise InvalidTensor("the Zarr array holds pickled data, which is never read")
    limits.enforce("max_result_bytes", math.prod(chunks) * dtype.itemsize, "one chunk of it takes {} bytes")
    return Zarr(array, uri, digest_of(files))


def dimension_names(array: Any) -> list[str | None]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(cf.DIMENSIONS)
    if not isinstance(names, list | tuple) or len(names) != array.ndim:
        return [None] * array.ndim
    return [name if name and isinstance(name, str) else None for name in names]


def grid_beside(array: StoragePath, name: str, size: int, roots: Roots, limits: Limits) -> Grid:
    """A dimension of the group that an array is in, or is to be in."""
    key = (array.url.rpartition("/")[0], name, size)
    return Grid(key, size, partial(_coordinates, array, name, size, roots, limits))


def attributes_as_bounds(source: Zarr, path: StoragePath, roots: Roots, limits: Limits) -> dict[str, Any]:
    """If it holds the bounds of a coordinate's cells, that coordinate's units and calendar (CF, section 7.1)."""
    name = dimension_names(source.array)[0] if source.shape[1:] == (2,) else None
    coordinate = _coordinate_array(path, name, source.shape[0], roots, limits) if name else None
    if not coordinate or (attributes := coordinate.array.attrs).get("bounds") != path.url.rpartition("/")[2]:
        return {}
    return {key: attributes[key] for key in ("units", "calendar") if key in attributes}


def _coordinates(array: StoragePath, name: str, size: int, roots: Roots, limits: Limits) -> Coordinates | None:
    with about(f"the coordinate {quote(name)}"), users_storage(name):
        if not (found := _coordinate_array(array, name, size, roots, limits)):
            return None
        nbytes = size * np.dtype(found.array.dtype).itemsize
        limits.enforce("max_result_bytes", nbytes, "it takes {} bytes", 'give the input "dims": null')
        with decoding("it is damaged"):
            return cf.coordinates_of(np.asarray(found.array[...]), dict(found.array.attrs))


def _coordinate_array(array: StoragePath, name: str, size: int, roots: Roots, limits: Limits) -> Zarr | None:
    """The vector that is named for a dimension, in the nearest group that has one."""
    with suppress(Forbidden):  # A group may reach beyond the roots, and a name may be no file's.
        for group in _groups_around(array, roots):
            if is_array(path := roots.resolve((group / name).url), roots):
                found = open_array(path, name, roots, limits)
                return found if found.shape == (size,) and dimension_names(found.array) == [name] else None
    return None


def _groups_around(path: StoragePath, roots: Roots) -> Iterator[StoragePath]:
    """From the innermost out. Those that an output has yet to make are passed over."""
    while (path := roots.resolve(path.url.rpartition("/")[0] or "/", to_search=True)).url != "/":
        if is_group(path, roots):
            yield path
        elif path.exists():
            return
