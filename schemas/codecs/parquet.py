"""Columns of a Parquet file, which pyarrow decodes a batch of rows at a time."""

import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import KIB, MIB, Limits
from tensorops.schemas.messages import clip, quote
from tensorops.schemas.tensors import Shape, show

_BATCH_BYTES = MIB
_BUFFER_BYTES = 64 * KIB  # Without a buffer, all of a row group's column is read at once.
_SIGNATURE_BYTES = 28  # a nonce and a tag, after a footer in plain text
_ENCRYPTED = "the Parquet file is encrypted; write it without encryption"
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    if file.read(4) == b"PARE":
        raise InvalidTensor(_ENCRYPTED)
    with pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True) as opened:
        file.seek(-8, os.SEEK_END)
        # Only a signature tells that some columns are encrypted, and pyarrow aborts when asked about one.
        if int.from_bytes(file.read(4), "little") == opened.metadata.serialized_size + _SIGNATURE_BYTES:
            raise InvalidTensor(_ENCRYPTED)
        table = _Table(opened, selection, limits)
        yield Stored(table.dtype, table.shape, table.block_shape, table.read, pieces=table.pieces)


def first_inexact(values: Array, converted: Array) -> int | None:
    """The position of the first integer that has changed in becoming a float."""
    if values.dtype.kind not in "iu" or converted.dtype.kind != "f" or values.itemsize < converted.itemsize:
        return None
    with np.errstate(invalid="ignore"):
        changed = (converted.astype(values.dtype) != values) | (converted >= np.iinfo(values.dtype).max)
    return int(changed.argmax()) if changed.any() else None


class _Column(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    sizes: tuple[int | None, ...]
    """Of each level of lists, if the schema gives it."""

    @classmethod
    def of(cls, schema: Any, name: str) -> "_Column":
        if len(found := schema.get_all_field_indices(name)) > 1:
            raise InvalidTensor(f"{len(found)} of its columns are named {quote(name)}")
        kind, sizes = (own := schema.field(found[0]).type), []
        if isinstance(own, pa.FixedShapeTensorType) and (order := own.permutation or []) == sorted(order):
            return cls(name, cls.of(pa.schema({name: own.value_type}), name).dtype, tuple(own.shape))
        while isinstance(kind, (*_LISTS, pa.DictionaryType)):
            sizes += [getattr(kind, "list_size", None)] if isinstance(kind, _LISTS) else []
            kind = kind.value_type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            raise InvalidTensor(f"the column {quote(name)} holds {clip(own)}, and not integers, floats or bools")
        return cls(name, np.dtype(kind.to_pandas_dtype()), tuple(sizes))


class _Table:
    def __init__(self, file: Any, selection: Selection, limits: Limits) -> None:
        schema, metadata = file.schema_arrow, file.metadata
        self._file, self._is_stacked = file, isinstance(selection.array, list)
        self._columns = [_Column.of(schema, name) for name in selection.choose(_names(schema, selection))]
        self._names = dict.fromkeys(column.name for column in self._columns)
        self.dtype = np.result_type(*{column.dtype for column in self._columns})
        groups = [*map(metadata.row_group, range(metadata.num_row_groups))]
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        if self._starts != sorted(self._starts):
            raise InvalidTensor("the Parquet file is damaged: a row group has fewer than no rows")
        leaves = [number for number, path in enumerate(file.reader.column_paths) if path[0] in self._names]
        for group in groups:
            self._require_readable([*map(group.column, leaves)], limits)
        self._cell = self._shape_of(first := self._columns[0])
        for column in self._columns[1:]:
            if (shape := self._shape_of(column)) != self._cell:
                shapes = f"{quote(first.name)} has {show(self._cell)}, and {quote(column.name)} {show(shape)}"
                raise InvalidTensor(f"stacked columns need one shape, but in a row {shapes}")
        row = (len(self._columns), *self._cell) if self._is_stacked else self._cell
        self.shape = (self._starts[-1], *row)
        self.block_shape = (max((group.num_rows for group in groups), default=1), *row)
        self._batch_rows = max(_BATCH_BYTES // max(math.prod(row) * self.dtype.itemsize, 1), 1)

    def read(self, index: tuple[slice, ...]) -> Array:
        start, stop, _ = index[0].indices(self.shape[0])
        out = np.empty(np.broadcast_to(0, self.shape)[index].shape, self.dtype)
        for first, batch in self._batches(self._names, self._batch_rows, start, stop):
            out[first - start : first - start + len(batch)] = self._rows(batch, first)[:, *index[1:]]
        return out

    def pieces(self) -> Iterator[Array]:
        for first, batch in self._batches(self._names, self._batch_rows, 0, self.shape[0]):
            yield self._rows(batch, first)

    def _require_readable(self, chunks: Sequence[Any], limits: Limits) -> None:
        """Takes one row group's chunks of the wanted columns."""
        for chunk in chunks:
            if chunk.file_path:
                raise InvalidTensor(f"its column {quote(chunk.path_in_schema)} lies in another file; name that one")
        nbytes = sum(max(each.total_uncompressed_size, each.num_values * self.dtype.itemsize, 0) for each in chunks)
        limits.enforce("max_result_bytes", nbytes, "one row group of it takes {} bytes", "write smaller row groups")

    def _shape_of(self, column: _Column) -> Shape:
        """Of one row. A size that the schema lacks is that of the first list."""
        sizes = list(column.sizes)
        for rows in (1, self._starts[-1]) if None in sizes else ():  # Further rows are read only after a null.
            for _, batch in self._batches([column.name], min(rows, KIB), 0, min(rows, self._starts[-1])):
                level = batch.column(column.name)
                for depth, size in enumerate(sizes):
                    lists = level.drop_null()
                    sizes[depth] = len(lists[0]) if size is None and len(lists) else size
                    level = lists.flatten()
                if None not in sizes or 0 in sizes:
                    return tuple(size or 0 for size in sizes)
        return tuple(size or 0 for size in sizes)

    def _batches(self, names: Iterable[str], rows: int, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """The rows from `start` to `stop`, with each batch's first. A row group is decoded from its beginning."""
        position, group = start, bisect_right(self._starts, start) - 1
        while position < stop:
            first, end = self._starts[group], min(self._starts[group + 1], stop)
            for batch in self._file.iter_batches(rows, [group], list(names), use_threads=False):
                if len(wanted := batch[position - first : end - first]):
                    yield position, wanted
                first, position = first + len(batch), position + len(wanted)
                if position == end:
                    break
            if position < end:
                raise InvalidTensor(f"the Parquet file is damaged: it lacks the data of row {position:,}")
            group += 1

    def _rows(self, batch: Any, first: int) -> Array:
        parts = [
            _values(batch.column(name), self._cell, self.dtype, _refusal(name, first)) for name, *_ in self._columns
        ]
        return np.stack(parts, 1) if self._is_stacked else parts[0]


def _names(schema: Any, selection: Selection) -> list[str]:
    """The columns of pandas' index count only if they are asked for."""
    index = (schema.pandas_metadata or {}).get("index_columns", ()) if selection.array is None else ()
    return [name for name in schema.names if name not in index] or schema.names


def _refusal(column: str, first: int) -> Callable[[int, str], InvalidTensor]:
    return lambda row, problem: InvalidTensor(f"row {first + row:,} of the column {quote(column)} {problem}")


def _values(array: Any, shape: Shape, dtype: np.dtype[Any], refusal: Callable[[int, str], Exception]) -> Array:
    """An Arrow array whose elements have this shape. `refusal` takes an element's position, and what is wrong."""
    if isinstance(array, pa.FixedShapeTensorArray):
        return _values(array.storage, (math.prod(shape),), dtype, refusal).reshape(len(array), *shape)
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if array.null_count:
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        if dtype.kind != "f":
            raise refusal(int(is_valid.argmin()), f"has a null, which {dtype} cannot hold; only floats get NaN")
        out, places = np.full((len(array), *shape), np.nan, dtype), np.flatnonzero(is_valid)
        out[places] = _values(array.drop_null(), shape, dtype, lambda at, problem: refusal(int(places[at]), problem))
        return out
    if shape:
        size, lengths = shape[0], array.value_lengths().to_numpy()
        for at in np.flatnonzero(lengths != size)[:1]:
            raise refusal(int(at), f"has a list of {lengths[at]:,}, and the first has {size:,}; lists must be equal")
        inner = _values(array.flatten(), shape[1:], dtype, lambda at, problem: refusal(at // size, problem))
        return inner.reshape(len(array), *shape)
    stored = array.to_numpy(zero_copy_only=False)
    converted: Array = stored.astype(dtype, copy=False)
    if (changed := first_inexact(stored, converted)) is not None:
        raise refusal(changed, f"has an integer that the stack's {dtype} would round; read that column by itself")
    return converted
