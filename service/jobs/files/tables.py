"""Writing Parquet: one result as a column, or the results of many files as a table's rows."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.planning.regions import whole
from tensorops.schemas.codecs.libraries import library_errors
from tensorops.schemas.codecs.parquet import first_inexact
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import DTypeUnsupported, InvalidTensor, OutputMismatch
from tensorops.schemas.limits import MIB
from tensorops.schemas.messages import quote, quote_path
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import UNKNOWN, Shape, show
from tensorops.service.jobs.files.seekable import Ranges, open_seekable
from tensorops.service.jobs.files.sources import Source
from tensorops.service.store.files.paths import StoragePath

FILE = "file"

_ROW_GROUP_BYTES = 8 * MIB
_LONGEST_ROW = 2**24  # elements, all of which a writer and a reader hold at once
_JOB, _MISSING = b"tensorops.job", b"tensorops.missing_rows"


class Column(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    """Of one row, with `UNKNOWN` for a size that differs from row to row."""
    units: str | None = None

    @property
    def type(self) -> Any:
        kind = pa.from_numpy_dtype(self.dtype)
        for size in reversed(self.shape):
            kind = pa.list_(kind, size) if size > 0 else pa.list_(kind)  # pyarrow cannot read a fixed size of 0.
        return kind

    def array(self, blocks: Sequence[Array]) -> Any:
        """Each block is some rows."""
        array = pa.array(np.concatenate([block.reshape(-1) for block in blocks], dtype=self.dtype))
        for axis, size in reversed([*enumerate(self.shape, 1)]):
            if size > 0:
                array = pa.FixedSizeListArray.from_arrays(array, size)
            else:
                counts = [math.prod(block.shape[:axis]) for block in blocks]
                lengths = np.repeat([block.shape[axis] for block in blocks], counts)
                array = pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), array)
        return array


class Row(NamedTuple):
    file: str
    arrays: Mapping[str, Array]
    units: Mapping[str, str]


class Origin(NamedTuple):
    """What a gathered table says of itself."""

    job: str
    missing_rows: int
    """Those of the files that failed."""


def require_suits(shape: Shape) -> None:
    if UNKNOWN not in shape[1:] and math.prod(shape[1:]) > _LONGEST_ROW:
        raise OutputMismatch(f"a table's row may have {_LONGEST_ROW:,} elements, and it has shape {show(shape[1:])}")


def require_column(name: str, dtype: DType) -> None:
    """Refuses an output that cannot be gathered."""
    if name == FILE:
        raise OutputMismatch(f"the table's column {quote(FILE)} has the files' names; rename that output with `as`")
    if dtype is DType.BFLOAT16:
        raise DTypeUnsupported(f"Parquet has no bfloat16; cast the output {quote(name)}")


def write(file: BinaryIO, source: Source, spec: OutputSpec, metadata: Mapping[str, Any]) -> None:
    """One column, with a row for each position on the first axis. A scalar is one row."""
    column, rows = Column(source.dtype.numpy, source.shape[1:]), source.shape[0] if source.shape else 1
    step = max(_ROW_GROUP_BYTES // max(math.prod(column.shape) * column.dtype.itemsize, 1), 1)
    with _writer(file, schema := pa.schema({metadata["name"]: column.type})) as writer:
        for start in range(0, rows, step):
            check_cancelled()
            box = (range(start, min(start + step, rows)), *whole(column.shape)) if source.shape else ()
            writer.write_table(pa.table([column.array([source.read(box)])], schema=schema))


def columns_of(rows: Iterable[Row]) -> dict[str, Column]:
    """Those that hold all of these rows."""
    columns, first = dict[str, Column](), None
    for row in rows:
        if first is None:
            first = row
            for name, array in row.arrays.items():
                require_column(name, DType.of(array.dtype))
                columns[name] = Column(array.dtype, array.shape, row.units.get(name))
        if _layout(row) != _layout(first):
            files = f"{quote_path(first.file)} and {quote_path(row.file)}"
            raise OutputMismatch(f"{files} give outputs that differ in their names, ranks or units")
        for name, array in row.arrays.items():
            if (column := columns[name])[:2] != (array.dtype, array.shape):
                require_column(name, DType.of(array.dtype))
                shape = tuple(a if a == b else UNKNOWN for a, b in zip(column.shape, array.shape, strict=True))
                columns[name] = column._replace(dtype=np.result_type(column.dtype, array.dtype), shape=shape)
    return columns


def write_rows(file: BinaryIO, columns: Mapping[str, Column], pages: Iterable[Sequence[Row]], origin: Origin) -> None:
    fields = [pa.field(name, it.type, metadata=it.units and {"units": it.units}) for name, it in columns.items()]
    schema = pa.schema([(FILE, pa.string()), *fields], {_JOB: origin.job, _MISSING: str(origin.missing_rows)})
    batches, nbytes = [], 0
    with _writer(file, schema) as writer:
        for page in pages:
            arrays = [column.array([*_cells(page, name, column)]) for name, column in columns.items()]
            batches.append(pa.record_batch([pa.array([row.file for row in page]), *arrays], schema=schema))
            if (nbytes := nbytes + batches[-1].nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches, nbytes = [], 0
        if batches:
            writer.write_table(pa.Table.from_batches(batches))


def origin_of(path: StoragePath) -> Origin | None:
    """`None` if no job gathered what is there."""
    try:
        with open_seekable(Ranges(path.info()["size"], path.read)) as file, library_errors("Parquet"):
            found = pq.read_metadata(file).metadata or {}
            return Origin(found[_JOB].decode(), int(found[_MISSING])) if _JOB in found else None
    except (FileNotFoundError, IsADirectoryError, InvalidTensor):
        return None


def _writer(file: BinaryIO, schema: Any) -> Any:
    return pq.ParquetWriter(file, schema, write_page_checksum=True)


def _layout(row: Row) -> object:
    return [(name, array.ndim) for name, array in row.arrays.items()], row.units


def _cells(page: Sequence[Row], name: str, column: Column) -> Iterator[Array]:
    for row in page:
        cell = row.arrays[name].astype(column.dtype, copy=False)
        if first_inexact(row.arrays[name], cell) is not None:
            problem = f"gives {quote(name)} as integers, which the {column.dtype} of others would round"
            raise OutputMismatch(f"{quote_path(row.file)} {problem}")
        yield cell[None]
