"""NetCDF 3, classic and with 64-bit offsets. SciPy reads the header, which says where each variable's bytes lie."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from scipy.io import netcdf_file

from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.codecs.variables import as_coordinate, data_variables, used_attributes, with_units_if_bounds
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.messages import quote

_CDF_5 = b"CDF\5"
_STREAMING = -1  # for the number of records, if the file's length is to tell it
_SHORTEST_READ, _LONGEST_READ = 64 * KIB, 4 * MIB


class _Variable(NamedTuple):
    dimensions: tuple[str, ...]
    sizes: tuple[int, ...]
    """Without the record dimension."""
    has_records: bool
    attributes: Mapping[str, Any]
    dtype: np.dtype[Any]
    start: int

    @property
    def nbytes(self) -> int:
        """In each record, if it has them."""
        return math.prod(self.sizes) * self.dtype.itemsize


class _Header(netcdf_file):  # type: ignore[misc]
    """SciPy would go on to read or map all the data. This stops before it."""

    def _read_gatt_array(self) -> None:
        self._read_att_array()  # SciPy would set them on the object, over its own fields.

    def _read_var_array(self) -> None:
        self._unpack_int()  # the list's tag
        for _ in range(self._unpack_int()):
            name, dimensions, shape, attributes, _, _, dtype, start, _ = self._read_var()
            has_records = shape[:1] == (None,)
            if start < 0 or min(sizes := shape[has_records:], default=0) < 0:
                raise ValueError("a size is negative")
            names, stored = tuple(map(_as_utf8, dimensions)), np.dtype(dtype)
            found = _Variable(names, sizes, has_records, used_attributes(attributes), stored, int(start))
            self.variables[_as_utf8(name)] = found


def _as_utf8(name: str) -> str:
    return name.encode("latin-1").decode(errors="replace")


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    if file.read(len(_CDF_5)) == _CDF_5:
        raise InvalidTensor("it is NetCDF's CDF-5 variant, which is not read; convert it with `nccopy -k nc4`")
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    with _Header(file) as header:
        variables: dict[str, _Variable] = header.variables
        in_records = [each for each in variables.values() if each.has_records]
        # Each is padded to four bytes, unless it is the only one.
        record_bytes = sum(each.nbytes + -each.nbytes % (4 if in_records[1:] else 1) for each in in_records)
        records = header._recs
        if records == _STREAMING and in_records:
            records = (file_size - min(each.start for each in in_records)) // record_bytes

        def coordinate(dimension: str) -> Stored | None:
            is_there = dimension in variables and variables[dimension].dimensions[:1] == (dimension,)
            return as_coordinate(stored(dimension)) if is_there else None

        def stored(name: str) -> Stored:
            dimensions, shape, has_records, attributes, dtype, start = variables[name]
            steps = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
            if has_records:
                shape, steps = (records, *shape), [record_bytes, *steps]
            if min(shape, default=0) < 0 or (0 not in shape and start + _extent(shape, steps, dtype) > file_size):
                raise InvalidTensor(f"the NetCDF file is damaged or cut short: it ends before {quote(name)} does")
            read = partial(_read, file, dtype, start, steps)
            return Stored(dtype, shape, (1,) * len(shape), read, attributes, dimensions, coordinate)

        name = selection.choose_one(_data_variables(variables) if selection.array is None else list(variables))
        yield with_units_if_bounds(stored(name), name)


def _data_variables(variables: Mapping[str, _Variable]) -> list[str]:
    numeric = {name: each.attributes for name, each in variables.items() if each.dtype.kind != "S"}
    return data_variables(numeric, [name for name, each in variables.items() if each.dimensions == (name,)])


def _extent(shape: Sequence[int], steps: Sequence[int], dtype: np.dtype[Any]) -> int:
    """The bytes from the first element of a box to the end of its last."""
    return sum((size - 1) * step for size, step in zip(shape, steps, strict=True)) + dtype.itemsize


def _read(file: BinaryIO, dtype: np.dtype[Any], start: int, steps: Sequence[int], index: tuple[slice, ...]) -> Array:
    def fill(part: Array, first: int) -> None:
        """Halves it until one read has little besides it."""
        if (extent := _extent(part.shape, steps, dtype)) <= min(4 * part.nbytes + _SHORTEST_READ, _LONGEST_READ):
            file.seek(first)
            part[...] = np.ndarray(part.shape, dtype, file.read(extent), strides=steps)
            return
        axis = next(axis for axis, size in enumerate(part.shape) if size > 1)
        before, after = np.array_split(part, 2, axis)
        fill(before, first)
        fill(after, first + before.shape[axis] * steps[axis])

    out = np.empty([span.stop - span.start for span in index], dtype.newbyteorder("="))
    if out.size:
        fill(out, start + sum(span.start * step for span, step in zip(index, steps, strict=True)))
    return out
