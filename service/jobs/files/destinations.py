"""Where an output goes: a Zarr array, alone or in a group, or else one file; and whether it may go there."""

import json
import math
import posixpath
import re
from contextlib import suppress
from typing import NamedTuple

from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import (
    Conflict,
    DTypeUnsupported,
    Forbidden,
    InvalidRequest,
    LimitExceeded,
    OutputMismatch,
)
from tensorops.schemas.inputs import Location
from tensorops.schemas.limits import MIB, TRUSTED
from tensorops.schemas.messages import about, listing, quote
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import UNKNOWN, Shape, show
from tensorops.service.jobs.files import cf
from tensorops.service.jobs.files.opening import open_source
from tensorops.service.jobs.files.roots import Roots, users_storage
from tensorops.service.jobs.files.sources import ZARR_CHUNK_KEY, ZARR_METADATA, Source
from tensorops.service.jobs.files.writers import BY_ENDING, NPY, WRITERS, Metadata, Writer
from tensorops.service.jobs.files.zarr_groups import Member, is_group
from tensorops.service.store.files.paths import StoragePath

_OWN_CHUNK_KEY = re.compile(r"c(/[0-9]+)*|[0-9]+(\.[0-9]+)*|\.zattrs")
# Besides chunks and attributes: what an interrupted write or a file browser leaves, and S3's markers of folders.
_ARRAY_DATA = re.compile(rf"{ZARR_CHUNK_KEY.pattern}|\.zattrs|.*\.partial|(.*/)?(\.DS_Store)?")
_IN_A_GROUP = re.compile(r"(.*?\.zarr)/+([^/].*)", re.IGNORECASE)
_FILE_FORMATS = re.compile(
    r"\.(np[yz]|safetensors|csv|tsv|txt|jsonl?|xlsx?|parquet|arrow|feather|nc4?|h5|hdf5?|grib2?|tiff?|png|jpe?g|pth?|pkl"
    r"|webp|pickle|mat|msgpack|onnx|bin|raw|zip|gz|zst)"
)
_LARGEST_CHUNK = 256 * MIB
_MOST_CHUNKS = 2**20


class Destination(NamedTuple):
    uri: str
    path: StoragePath
    spec: OutputSpec
    roots: Roots
    is_zarr: bool
    member: Member | None
    """Its place in a Zarr group, if it has one."""
    writer: Writer
    """Unless it is Zarr."""
    metadata: Metadata

    @classmethod
    def of(cls, spec: OutputSpec, roots: Roots, *, may_get_dims: bool = True, is_old: bool = False) -> "Destination":
        """`may_get_dims` says that the entry may yet get the names of the inputs' dimensions.

        `is_old` says that an earlier release accepted it, for a .npy file whatever its ending.
        """
        uri, member = str(spec.uri), None
        path, is_zarr, ending = roots.resolve(uri), uri.rstrip("/").lower().endswith(".zarr"), _ending(uri)
        writer = NPY if is_old else BY_ENDING.get(ending, NPY)
        may_be_member = spec.has_zarr_options or (may_get_dims and not is_old and not _FILE_FORMATS.fullmatch(ending))
        if may_be_member and (group := _group_in(uri, roots)) is not None:
            member = Member.of(group, path, roots)
        elif spec.has_zarr_options and not (is_zarr or writer.takes_dims):
            names = [*(f"name{each.endings[0]}" for each in WRITERS if each.takes_dims), "name.zarr", "group.zarr/name"]
            raise InvalidRequest(
                f"dims, chunks and attrs need a uri such as {listing(names, 'or')}, got {quote(uri)}", ("outputs",)
            )
        return cls(uri, path, spec, roots, is_zarr or member is not None, member, writer, {})

    @property
    def takes_dims(self) -> bool:
        return self.is_zarr or self.writer.takes_dims

    def require_as_named(self) -> None:
        """Refuses an ending that promises another format, and attributes that promise other values."""
        ending = _ending(self.uri)
        if (self.member or _IN_A_GROUP.fullmatch(self.uri)) and _FILE_FORMATS.fullmatch(ending):
            problem = f"is in a Zarr group, which holds only Zarr arrays; drop {ending}, or put it outside"
        elif not self.is_zarr and ending not in ("", *BY_ENDING):
            endings = listing([*(each.endings[0] for each in WRITERS), ".zarr"], "or")
            problem = f"ends in {quote(ending)}, a format that jobs cannot write; end it in {endings}"
        else:
            return cf.require_inert(self.spec.attrs or {})
        raise InvalidRequest(f"the output {quote(self.uri)} {problem}", ("outputs",))

    def require_dims(self) -> None:
        if self.member and self.spec.dims is None:
            raise InvalidRequest(
                f"the inputs do not give each axis of {quote(self.uri)} a name of its own, without which xarray could "
                'not open its group; add "dims"',
                ("outputs",),
            )

    def require_suits(self, dtype: DType, shape: Shape) -> None:
        """Whether a result of this kind can be written as the entry asks."""
        spec, uri = self.spec, quote(self.uri)
        if dtype is DType.BFLOAT16:
            raise DTypeUnsupported(f"no format that jobs write has bfloat16; cast what goes to {uri}")
        if not self.is_zarr:
            with about(f"the output {uri}", "outputs"):
                self.writer.require_suits(dtype, shape, spec)
        if not self.takes_dims:
            return
        for field, given in (("dims", spec.dims), ("chunks", spec.chunks)):
            if given is not None and len(given) != len(shape):
                raise OutputMismatch(
                    f"{uri} has shape {show(shape)}, so {field} needs {len(shape)} entries", ("outputs",)
                )
        cf.fill_value_of(spec.attrs or {}, dtype)
        if spec.chunks and UNKNOWN not in shape:
            chunks = self.chunks(shape)
            count = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
            if count > _MOST_CHUNKS or math.prod(chunks) * dtype.itemsize > _LARGEST_CHUNK:
                limits = f"{_MOST_CHUNKS:,} chunks, of {_LARGEST_CHUNK:,} bytes each"
                raise LimitExceeded(f"the chunks of {uri} are over the fixed limits of {limits}", ("outputs",))
        if self.member and spec.dims is not None:
            self.member.require_fits(dict(zip(spec.dims, shape, strict=True)))

    def chunks(self, shape: Shape) -> Shape:
        """The entry's chunks, none longer than its axis."""
        return tuple(min(chunk, max(size, 1)) for chunk, size in zip(self.spec.chunks or (), shape, strict=True))

    def require_usable(self, *, is_begun: bool = False) -> bool:
        """Whether an array is there, which must be of the kind that suits the name, and be replaced or skipped.

        `is_begun` says that an earlier attempt of the same item began to write it.
        """
        with users_storage(self.uri):
            if self.member:
                self.member.zarr_format()
            if not self.path.exists():
                return False
            is_unfinished = self.is_unfinished_zarr()
            is_array = is_unfinished or (self._is_zarr_array() if self.is_zarr else self._is_replaceable_file())
        if not is_array:
            kind = "single Zarr array" if self.is_zarr else f"{self.writer.title} file"
            raise Conflict(f"{quote(self.uri)} exists and is not a {kind}, so it is never replaced")
        if not (self.spec.overwrite or (is_begun if is_unfinished else self.spec.skip_existing)):
            to_keep = "" if is_unfinished else ', or to keep it, "skip_existing": true'
            raise Conflict(f'{quote(self.uri)} exists; to replace it, add "overwrite": true{to_keep}')
        return not is_unfinished

    def open(self) -> Source:
        return open_source(Location(uri=self.uri, decode=False), self.roots, TRUSTED).source

    def register(self) -> None:
        """Brings its group's consolidated metadata up to date with it."""
        if self.member:
            with users_storage(self.uri):
                self.member.consolidate()

    def _is_replaceable_file(self) -> bool:
        """An empty file is, since replacing it loses nothing."""
        info = self.path.info()
        return info["type"] == "file" and (not info["size"] or self.writer.is_replaceable(self.path, self.uri))

    def _is_zarr_array(self) -> bool:
        """Not a group, which in format 3 has a zarr.json as well, and with nothing inside but its own files."""
        others = {name for name in self.path.files() if not _ARRAY_DATA.fullmatch(name)}
        if not others or not others <= set(ZARR_METADATA):
            return False
        if "zarr.json" not in others:
            return True
        file = self.path / "zarr.json"
        try:
            return bool(file.info()["type"] == "file" and json.loads(file.read())["node_type"] == "array")
        except (ValueError, TypeError, KeyError, RecursionError):
            return False

    def is_unfinished_zarr(self) -> bool:
        """In S3, chunks without metadata are an array that is being written, or whose writer was killed."""
        return self.is_zarr and not self.path.is_local and all(map(_OWN_CHUNK_KEY.fullmatch, self.path.files()))


def _ending(uri: str) -> str:
    return posixpath.splitext(uri.rstrip("/"))[1].lower()


def _group_in(uri: str, roots: Roots) -> str | None:
    """The part of a uri that names the outermost Zarr group that it lies in, by its ending or by what is there."""
    if found := _IN_A_GROUP.fullmatch(uri):
        return found[1]
    group, rest = None, uri.rstrip("/")
    with suppress(Forbidden), users_storage(uri):  # The search ends at the roots.
        while rest and is_group(roots.resolve(rest := rest.rpartition("/")[0], to_search=True), roots):
            group = rest
    return group
