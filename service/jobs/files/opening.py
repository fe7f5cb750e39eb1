"""Opens what a caller's `uri` names, by its content and not its ending, and tells whether it changes afterwards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.labels.axes import Grid
from tensorops.ops.labels.times import Clock
from tensorops.schemas.codecs import tensor_files
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, MalformedBody, TensorOpsError
from tensorops.schemas.inputs import Location
from tensorops.schemas.limits import KIB, Limits
from tensorops.schemas.messages import about, listing, quote, quote_path
from tensorops.service.jobs.failures import InputChanged, is_transient
from tensorops.service.jobs.files import cf, zarr_arrays
from tensorops.service.jobs.files.archives import open_npz
from tensorops.service.jobs.files.decoders import read_header_and_coordinates, real_dtype
from tensorops.service.jobs.files.library_arrays import LibraryArray, LibraryFile, decoder_of
from tensorops.service.jobs.files.roots import Roots, users_storage
from tensorops.service.jobs.files.sources import ZARR_METADATA, InMemory, RawFile, Source, digest_of, fingerprint_of
from tensorops.service.jobs.files.zarr_groups import arrays_in, is_group
from tensorops.service.store.files.paths import StoragePath

_HEAD_BYTES = 80 * KIB  # One read gives a header, or all of a small file.


class Opened(NamedTuple):
    source: Source
    location: Location
    uri: str
    """With the array's name, if it is one of a Zarr group."""
    path: StoragePath
    is_zarr: bool = False
    dimensions: Sequence[tuple[str, Grid] | None] = ()
    clock: Clock | None = None
    """If it holds times or durations."""
    nominal_clock: Clock | None = None
    """If it holds plain numbers whose units are those of a duration."""
    georeferencing: tuple[Any, ...] = ()
    """GeoTIFF's tags."""
    stacked: Sequence["Opened"] = ()
    """If it is a stack, its files."""

    def require_unchanged(self) -> None:
        with users_storage(self.uri):
            now = digest_of(self.path.files()) if self.is_zarr else fingerprint_of(self.path.info())
        if now != self.source.fingerprint:
            raise InputChanged(f"{quote_path(self.uri)} changed while it was being read")


@contextmanager
def unchanged(files: Sequence[Opened], threads: Threads) -> Iterator[None]:
    """Raise `InputChanged` at the end if a caller's file is not as it was opened. That explains any other error too."""
    try:
        yield
    except TensorOpsError as error:
        threads.map(Opened.require_unchanged, () if is_transient(error) else files)
        raise
    threads.map(Opened.require_unchanged, files)


def open_source(
    location: Location, roots: Roots, limits: Limits, *, reads_times: bool = True, is_isolated: bool = False
) -> Opened:
    """Without `reads_times`, a Zarr array's times and durations are decoded as any other numbers are.

    With `is_isolated`, no format's library runs in this process.
    """
    uri = location.uri
    path = roots.resolve(uri)
    with users_storage(uri), about(quote_path(uri)):
        info = path.info()
        if info["type"] == "directory":
            return _open_zarr(path, location, roots, limits, reads_times)
        if info["type"] != "file":
            raise InvalidTensor("this is not an ordinary file")
        try:
            return _open_file(path, info, location, limits, is_isolated)
        except MalformedBody as error:
            raise InvalidTensor(error.detail) from None


def _open_file(
    path: StoragePath, info: dict[str, Any], location: Location, limits: Limits, is_isolated: bool
) -> Opened:
    uri, size, selection = location.uri, info["size"], Selection(location.array, location.mode)
    head = path.read(0, min(_HEAD_BYTES, size)) if size else b""
    form = _format_of(path, size, head)
    selection.require_among(form.options, form.title)
    if isinstance(form, tensor_files.Format):
        if location.units is not None:
            raise InvalidRequest(cf.HAS_NO_CLOCK, ("units",))
        return Opened(_open_plain(form, path, info, head, location, limits), location, uri, path)
    file = LibraryFile(decoder_of(form, selection, limits), path, size, is_isolated, uri)
    header, coordinates = file.run(partial(read_header_and_coordinates, location.keeps_dims))
    file = file._replace(decoder=file.decoder._replace(selection=selection._replace(directory=header.directory)))
    raw = LibraryArray(file, header, fingerprint_of(info))
    attributes = header.attributes if location.decode else {}
    # A small one is read at submission, by a server that must not map what a user may cut short.
    layout = header.layout
    stored = RawFile(path, layout, raw.fingerprint, uri) if layout and layout.nbytes > _HEAD_BYTES else raw
    source, clock = cf.decoded(stored, attributes, location.units)
    dimensions = [each if location.keeps_dims else None for each in raw.dimensions(coordinates)]
    nominal_clock = cf.nominal_clock_of(attributes)
    return Opened(source, location, uri, path, False, dimensions, clock, nominal_clock, header.georeferencing)


def _format_of(path: StoragePath, size: int, head: bytes) -> tensor_files.Format | tensor_files.LibraryFormat:
    def read(start: int, stop: int) -> bytes:
        return head[start:stop] if stop <= len(head) else path.read(start, stop)

    if not tensor_files.find_format(head, tensor_files.FORMATS) and tensor_files.has_user_block(size, read):
        return tensor_files.HDF5
    return tensor_files.require_format(head, tensor_files.FORMATS)


def _open_plain(
    form: tensor_files.Format, path: StoragePath, info: dict[str, Any], head: bytes, location: Location, limits: Limits
) -> Source:
    size, fingerprint, choose = info["size"], fingerprint_of(info), Selection(location.array).choose_one
    if form.layout_of is None:
        return open_npz(path, location.uri, fingerprint, choose, limits)
    if len(head) < (longest := min(form.longest_header, size)):
        head = path.read(0, longest)
    layout = form.layout_of(head, choose(form.names(head)), size, limits)
    if (end := layout.offset + layout.nbytes) <= len(head) and not location.stack:  # Thousands would add up.
        return InMemory(layout.array(memoryview(head)[layout.offset : end]), fingerprint)
    return RawFile(path, layout, fingerprint, location.uri)


def _open_zarr(path: StoragePath, location: Location, roots: Roots, limits: Limits, reads_times: bool) -> Opened:
    uri, name, selection = location.uri, location.array, Selection(location.array, location.mode)
    selection.require_among(("array",), "Zarr")
    if isinstance(name, str):
        if not is_group(path, roots):
            raise InvalidTensor("this folder is not a Zarr group; for its files, use each or stack", ("array",))
        group, path = path, roots.resolve((path / name).url)
        if not path.exists():
            selection.choose(arrays_in(group, roots))
        uri = f"{uri.rstrip('/')}/{name}"
    if is_group(path, roots):
        held = listing(map(quote, arrays_in(path, roots)))
        raise InvalidTensor(f'this folder is a Zarr group of {held}; name one array inside it with "array"')
    if not any((path / each).exists() for each in ZARR_METADATA):
        raise InvalidTensor("this folder is not a Zarr array; for a group, name one array inside it")
    raw = zarr_arrays.open_array(path, uri, roots, limits)
    real_dtype(np.dtype(raw.array.dtype))
    attributes = cf.attributes_of(raw.array) if location.decode else {}
    if not reads_times:
        attributes.pop("units", None)
    elif location.decode and "units" not in attributes:
        attributes = zarr_arrays.attributes_as_bounds(raw, path, roots, limits) | attributes
    source, clock = cf.decoded(raw, attributes, location.units)
    dimensions = [
        (name, zarr_arrays.grid_beside(path, name, size, roots, limits)) if name and location.keeps_dims else None
        for name, size in zip(zarr_arrays.dimension_names(raw.array), raw.shape, strict=True)
    ]
    return Opened(source, location, uri, path, True, dimensions, clock, cf.nominal_clock_of(attributes))
