"""Writes a result as a NetCDF 4 file: one variable, with its dimensions and their coordinates."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import partialmethod
from itertools import count
from typing import Any, BinaryIO

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.labels.axes import Axis
from tensorops.ops.labels.dims import Dims, axes_of
from tensorops.ops.planning.regions import index_of
from tensorops.schemas.codecs.libraries import import_with_extra
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import DTypeUnsupported, InvalidRequest
from tensorops.schemas.messages import quote
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import Shape
from tensorops.service.jobs.files import cf
from tensorops.service.jobs.files.opening import Opened
from tensorops.service.jobs.files.sources import Source, pieces_of, runs_of_chunks

_NAME = re.compile(r"\w[^/]*(?<! )")
_LONGEST_NAME = 256  # bytes
_RESERVED = re.compile(r"_(?!FillValue$).*|CLASS|NAME|DIMENSION_LIST|DIMENSION_LABELS|REFERENCE_LIST")
_DEFAULT_NAME = re.compile(r"output(_\d+)?")


def require_suits(dtype: DType, shape: Shape, spec: OutputSpec) -> None:
    import_with_extra("h5netcdf", "NetCDF")
    if dtype is DType.FLOAT16:
        raise DTypeUnsupported("NetCDF has no float16; cast it to float32")
    for name in (*filter(None, [spec.rename]), *(spec.dims or ()), *(spec.attrs or ())):
        if not _is_name(name):
            raise InvalidRequest(f"{quote(name)} is not a name in NetCDF; start with a letter or digit, and have no /")
    for name, given in (spec.attrs or {}).items():
        if _RESERVED.fullmatch(name):
            raise InvalidRequest(f"NetCDF keeps the attribute {quote(name)} for itself")
        if not _is_attribute(given if type(given) is list else [given]):
            raise InvalidRequest(f"in NetCDF, the attribute {quote(name)} must be text, a number, or a list of either")


def _is_name(name: str) -> bool:
    return name.isprintable() and len(name.encode()) <= _LONGEST_NAME and _NAME.fullmatch(name) is not None


def _is_attribute(values: Sequence[Any]) -> bool:
    if all(type(each) is str for each in values):
        return all("\0" not in each for each in values)
    return all(type(each) is float or (type(each) is int and -(2**63) <= each < 2**63) for each in values)


def describe(name: str, dims: Dims, inputs: Collection[Opened]) -> dict[str, Any]:
    """A result that has no name of its own gets that of the variable that it is computed from, as in xarray."""
    read = {array.rpartition("/")[2] for file in inputs if isinstance(array := file.location.array, str)}
    if _DEFAULT_NAME.fullmatch(name) and len(read) == 1:
        (name,) = read
    axes = [{axis.name: _coordinate_of(axis) for axis in axes_of(dim) if _is_name(axis.name)} for dim in dims]
    return {"name": name if _is_name(name) else "output", "axes": axes}


def _coordinate_of(axis: Axis) -> dict[str, Any] | None:
    if (coordinates := axis.coordinates()) is None:
        return None
    values, attributes = cf.encoded(coordinates)
    return {"dtype": values.dtype.str, "bytes": values.tobytes(), "attributes": attributes}


def write(file: BinaryIO, source: Source, spec: OutputSpec, metadata: Mapping[str, Any]) -> None:
    import h5netcdf

    shape, dtype = source.shape, source.dtype
    axes = metadata["axes"] or [{}] * len(shape)
    dims = spec.dims or _distinct([next(iter(names), f"dim_{number}") for number, names in enumerate(axes)])
    attributes = dict(spec.attrs or {})
    fill = cf.fill_value_of(attributes, dtype)
    attributes.pop("_FillValue", None)
    chunks = tuple(min(chunk, max(size, 1)) for chunk, size in zip(spec.chunks or (), shape, strict=False))
    with closing(_Guarded(file)) as guarded, h5netcdf.File(guarded, "w") as root:
        root.dimensions = dict(zip(dims, shape, strict=True))
        for dim, names in zip(dims, axes, strict=True):
            if found := names.get(dim, next(iter(names.values()), None)):
                values = np.frombuffer(found["bytes"], found["dtype"])
                _create(root, dim, [dim], values.dtype, found["attributes"])[:] = _storable(values)
        options = {"chunks": chunks or None, "fillvalue": np.nan if fill is None and dtype.is_float else fill}
        variable = _create(root, _distinct([*dims, metadata["name"]])[-1], dims, dtype.numpy, attributes, **options)
        for box in runs_of_chunks(shape, chunks, dtype.itemsize) if chunks else pieces_of(source):
            check_cancelled()
            guarded.require_sound()
            variable[index_of(box)] = _storable(source.read(box))


class _Guarded:
    """Keeps a file's first error from HDF5, which crashes once a write has failed, as on a full disk."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: Exception | None = None

    def require_sound(self) -> None:
        if self._error:
            raise self._error

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return 0 if self._error else getattr(self._file, method)(*arguments)
        except Exception as error:
            self._error = error
            return 0

    close = require_sound
    read, readinto, write = (
        partialmethod(_call, "read"),
        partialmethod(_call, "readinto"),
        partialmethod(_call, "write"),
    )
    seek, tell = partialmethod(_call, "seek"), partialmethod(_call, "tell")
    truncate, flush = partialmethod(_call, "truncate"), partialmethod(_call, "flush")


def _create(
    root: Any, name: str, dims: Sequence[str], dtype: np.dtype[Any], attributes: Mapping[str, Any], **options: Any
) -> Any:
    """NetCDF has no bools, so they are written as xarray writes them."""
    import h5py

    if dtype.kind == "U":
        variable = root.create_variable(name, tuple(dims), h5py.string_dtype())
    else:  # All of it is written, so filling it first would write it twice.
        stored = _storable(np.empty(0, dtype)).dtype
        variable = root.create_variable(name, tuple(dims), stored, fill_time="never", **options)
    variable.attrs.update({**attributes, "dtype": "bool"} if dtype.kind == "b" else attributes)
    return variable


def _storable(values: Array) -> Array:
    return values.astype({"?": "i1", "e": "f4", "U": "O"}.get(values.dtype.char, values.dtype), copy=False)


def _distinct(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        taken.append(next(each for n in count() if (each := f"{name}_{n}" if n else name) not in taken))
    return taken
