"""Writes a result to its destination, where it appears whole or not at all.

On a local disk it is staged beside its destination, under a name of this attempt's own, and moved there at the end,
together with the other files of its batch. S3 cannot move a folder; there a Zarr array's metadata goes last.
"""

import errno
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.files import sync
from tensorops.ops.planning.regions import index_of, shape_of
from tensorops.schemas.codecs import Buffer
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidTensor, NotFound, TensorOpsError
from tensorops.schemas.limits import MIB
from tensorops.schemas.tensors import Shape, raw_bytes
from tensorops.service.jobs.files import cf
from tensorops.service.jobs.files.destinations import Destination
from tensorops.service.jobs.files.roots import users_storage
from tensorops.service.jobs.files.sources import (
    ZARR_METADATA,
    InMemory,
    Source,
    pieces_of,
    runs_of_chunks,
    zarr_store,
)
from tensorops.service.store.files import s3
from tensorops.service.store.files.disk import make_folder, open_leaving_room, require_headroom
from tensorops.service.store.files.errors import storage_errors
from tensorops.service.store.files.locks import sole_writer
from tensorops.service.store.files.paths import StoragePath

_NODE_METADATA = (*ZARR_METADATA, ".zgroup")
_HAS_NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS)  # as SMB, FAT and FUSE say it
_PIECE_BYTES = 16 * MIB
_SYNCS = Threads(16)  # A disk commits syncs that wait together in one go.

Write: TypeAlias = Callable[[BinaryIO], None]
"""Fills an empty file."""


class Staged(NamedTuple):
    destination: Destination
    partial: str
    """The file; or for Zarr, a folder that has the array as `new`."""
    zarr_array: tuple[DType, Shape] | None = None


def remove_leftovers(destination: Destination, owner: str, attempt: int) -> None:
    for earlier in range(1, attempt):
        _remove(_partial(destination, owner, earlier))


def stage(destination: Destination, source: Source, owner: str, attempt: int) -> Staged:
    """`owner` names the output among all jobs' outputs."""
    if destination.is_zarr or not isinstance(source, InMemory):  # Moving it checks too, but only after much writing.
        destination.require_usable()
    if not destination.is_zarr:
        return stage_file(destination, _write_of(destination, source), owner, attempt)
    with users_storage(destination.uri):
        zarr_format = destination.member.make_groups() if destination.member else 3
    with _staging(destination, owner, attempt) as partial:
        Path(partial).mkdir()
        store = zarr_store(StoragePath(partial) / "new")
        _write_zarr(destination, source, store, zarr_format, lambda nbytes: require_headroom(partial, nbytes))
    return Staged(destination, partial, (source.dtype, source.shape))


def stage_file(destination: Destination, write: Write, owner: str, attempt: int) -> Staged:
    with _staging(destination, owner, attempt) as partial, open_leaving_room(partial) as file:
        write(file)
    return Staged(destination, partial)


@contextmanager
def _staging(destination: Destination, owner: str, attempt: int) -> Iterator[str]:
    partial = _partial(destination, owner, attempt)
    try:
        with users_storage(destination.uri):
            if not os.path.isdir(folder := os.path.dirname(partial)):  # noqa: PTH112, PTH120
                make_folder(Path(folder), 0o777)
            yield partial
    except BaseException:
        _remove(partial)
        raise


def commit(by_item: Mapping[int, Sequence[Staged]], claim: Callable[[], None]) -> dict[int, TensorOpsError]:
    """Puts staged files in place, durably, and returns the error of each item that has one.

    `claim` is called before anything is changed, and raises if it must not be.
    """
    errors: dict[int, TensorOpsError] = {}

    def attempt(item: int, step: Callable[[Staged], None]) -> None:
        try:
            for staged in () if item in errors else by_item[item]:
                with _publishing(staged.destination):
                    step(staged)
        except TensorOpsError as error:
            errors[item] = error

    synced: set[str] = set()

    def sync_folder(staged: Staged) -> None:
        if (folder := staged.partial.rpartition("/")[0] or "/") not in synced:
            sync(Path(folder))
            synced.add(folder)

    try:
        if items := [item for item, files in by_item.items() if files]:
            _SYNCS.map(lambda item: attempt(item, _sync), items)
            claim()
            for step in (_move, sync_folder):
                for item in items:
                    attempt(item, step)
    finally:
        discard(chain(*by_item.values()))
    return errors


def discard(files: Iterable[Staged]) -> None:
    for staged in files:
        _remove(staged.partial)


def holds(destination: Destination, source: Source, scratch: Path) -> bool:
    """Whether exactly this result is there already."""
    try:
        if destination.is_zarr:
            found = destination.open()
            return (found.dtype, found.shape) == (source.dtype, source.shape) and all(
                bytes(raw_bytes(found.read(box))) == bytes(raw_bytes(source.read(box))) for box in pieces_of(source)
            )
        with users_storage(destination.uri):
            if (info := destination.path.info())["type"] != "file":
                return False
            with _encoded(destination, source, scratch) as (pieces, _):
                end = 0
                for piece in pieces:
                    start, end = end, end + len(piece)
                    if end > info["size"] or destination.path.read(start, end) != bytes(piece):
                        return False
            return bool(end == info["size"])
    except (NotFound, InvalidTensor):
        return False


@contextmanager
def spooled(write: Write, scratch: Path) -> Iterator[tuple[Iterator[Buffer], int]]:
    """What `write` makes, and its size, by way of a file in the folder `scratch` that has no name."""
    with storage_errors(), TemporaryFile(dir=scratch) as unnamed, open_leaving_room(unnamed.fileno()) as file:
        write(file)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        yield iter(lambda: file.read(_PIECE_BYTES), b""), size


def upload_file(destination: Destination, pieces: Iterable[Buffer], size: int, claim: Callable[[], None]) -> None:
    def claimed() -> Iterator[Buffer]:
        yield from pieces
        claim()

    with _publishing(destination):
        s3.upload(destination.path.url, claimed(), size, replace=destination.spec.overwrite)


def upload(
    destination: Destination, source: Source, marker: StoragePath, scratch: Path, claim: Callable[[], None]
) -> None:
    """Writes to S3. The marker tells a later attempt that a Zarr array's chunks, without metadata, are its own."""
    path, overwrite = destination.path, destination.spec.overwrite
    with storage_errors():
        is_begun = destination.is_zarr and marker.exists()
    destination.require_usable(is_begun=is_begun)
    if not destination.is_zarr:
        with _encoded(destination, source, scratch) as (pieces, size):
            upload_file(destination, pieces, size, claim)
        return
    claim()
    with storage_errors():
        marker.write([b"1"])
    with _publishing(destination):
        zarr_format = destination.member.make_groups() if destination.member else 3
        if overwrite:
            for name in ZARR_METADATA:
                (path / name).remove()
        if overwrite or (is_begun and destination.is_unfinished_zarr()):
            path.remove()
        _upload_zarr(destination, source, zarr_format, claim)
    destination.register()


def _upload_zarr(destination: Destination, source: Source, zarr_format: int, claim: Callable[[], None]) -> None:
    from zarr.storage import MemoryStore

    path, overwrite, held = destination.path, destination.spec.overwrite, dict[str, Any]()

    def send(keys: Sequence[str]) -> None:
        if keys and not overwrite and any((path / name).exists() for name in _NODE_METADATA):
            raise FileExistsError
        destination.roots.threads.map(
            lambda key: s3.upload((path / key).url, [held.pop(key).to_bytes()], replace=overwrite), keys
        )

    def send_chunks(_: int = 0) -> None:
        send([key for key in held if key not in ZARR_METADATA])

    _write_zarr(destination, source, MemoryStore(held), zarr_format, send_chunks)
    send_chunks()
    claim()
    send(list(held))


@contextmanager
def _publishing(destination: Destination) -> Iterator[None]:
    """Without `overwrite` the last step fails if someone else has just got there, which `skip_existing` accepts."""
    with users_storage(destination.uri):
        try:
            yield
        except OSError as error:
            is_taken = isinstance(error, FileExistsError) or error.errno in (errno.ENOTEMPTY, errno.EINVAL)
            if not (is_taken and destination.require_usable() and destination.spec.skip_existing):
                raise


def _partial(destination: Destination, owner: str, attempt: int) -> str:
    return f"{destination.path.url.rpartition('/')[0]}/.{owner}.{attempt}.partial"


def _sync(staged: Staged) -> None:
    path = Path(staged.partial)
    for each in path.rglob("*") if staged.destination.is_zarr else [path]:
        sync(each)


def _move(staged: Staged) -> None:
    destination, partial, zarr_array = staged
    target, overwrite = destination.path.url, destination.spec.overwrite
    if not (destination.is_zarr or overwrite):
        _move_unless_taken(Path(partial), Path(target))
        return
    is_there = destination.require_usable()
    if not zarr_array:
        Path(partial).replace(target)
        return
    destination.require_suits(*zarr_array)  # Its group may have gained an array since.
    if is_there and overwrite:
        Path(target).rename(Path(partial, "old"))
    Path(partial, "new").replace(target)  # A folder never replaces one that has anything in it.
    destination.register()


def _move_unless_taken(file: Path, target: Path) -> None:
    try:
        os.link(file, target)
    except OSError as error:
        if error.errno not in _HAS_NO_LINKS:
            raise
        with sole_writer(target) as via:
            if os.path.lexists(target):
                raise FileExistsError from None
            file.rename(via / "new").replace(target)


def _remove(partial: str) -> None:
    try:
        os.unlink(partial)  # noqa: PTH108
    except FileNotFoundError:
        pass
    except OSError:
        with suppress(OSError):
            shutil.rmtree(partial)


def _write_of(destination: Destination, source: Source) -> Write:
    return lambda file: destination.writer.write(file, source, destination.spec, destination.metadata)


@contextmanager
def _encoded(destination: Destination, source: Source, scratch: Path) -> Iterator[tuple[Iterator[Buffer], int]]:
    """A file's bytes, and about how many they are."""
    if stream := destination.writer.stream:
        yield stream(source), math.prod(source.shape) * source.dtype.itemsize
    else:
        with spooled(_write_of(destination, source), scratch) as content:
            yield content


def _write_zarr(
    destination: Destination, source: Source, store: Any, zarr_format: Any, before_each: Callable[[int], None]
) -> None:
    """`before_each` gets the size of the chunks that come next."""
    import zarr

    spec, shape = destination.spec, source.shape
    by_default = next(map(shape_of, pieces_of(source)), tuple(max(size, 1) for size in shape))
    chunks = destination.chunks(shape) if spec.chunks else by_default
    attributes, fill_value = cf.to_store(spec.attrs or {}, source.dtype, zarr_format)
    if zarr_format == 2 and spec.dims is not None:
        attributes[cf.DIMENSIONS] = spec.dims
    array = zarr.create_array(
        store,
        shape=shape,
        dtype=source.dtype.numpy,
        chunks=chunks,
        fill_value=fill_value,
        attributes=attributes,
        dimension_names=spec.dims if zarr_format > 2 else None,
        zarr_format=zarr_format,
        config={"write_empty_chunks": True},  # A chunk that equals the fill value would be left out, and -0.0 equals 0.
    )
    for box in runs_of_chunks(shape, chunks, source.dtype.itemsize):
        check_cancelled()
        part = source.read(box)
        before_each(part.nbytes)
        array[index_of(box)] = part
