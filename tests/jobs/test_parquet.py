"""Parquet's columns as inputs, and a result as one column."""

import decimal
import io
import struct

import numpy as np
import pytest

from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.schemas.codecs.stored import Selection
from tensorops.schemas.codecs.tensor_files import FORMATS, require_format
from tensorops.schemas.limits import Limits
from tensorops.service.jobs.files.library_arrays import LibraryArray, read_content

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
NAN = np.nan


def encoded(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **{"row_group_size": 2, **options})
    return file.getvalue()


def decoded(content, array=None):
    limits = Limits(max_result_bytes=2**16)
    return read_content(require_format(content, FORMATS), content, Selection(array), limits)


def read(columns, array=None):
    return decoded(encoded(columns), array)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([1, 2**63 + 1, 3], pa.uint64()), np.uint64([1, 2**63 + 1, 3])),
        (pa.array([True, False, True]), np.array([True, False, True])),
        (pa.array(np.float16([1, 2, 3]), mask=np.array([False, True, False])), np.float16([1, NAN, 3])),
        (pa.array([7, 5, 7], pa.int8()).dictionary_encode(), np.int8([7, 5, 7])),
        (pa.array([], pa.float32()), np.float32([])),
        (pa.array([[1, 2], [3, 4], [5, 6]], pa.large_list(pa.int16())), np.int16([[1, 2], [3, 4], [5, 6]])),
        (pa.array([[1, None], [3, 4]], pa.list_(pa.float32(), 2)), np.float32([[1, NAN], [3, 4]])),
        (pa.array([None, None, None, [3.0, None]]), np.float64([[NAN, NAN]] * 3 + [[3, NAN]])),
        (pa.array([[[1], [2]], [[3], [4]]]), np.int64([[[1], [2]], [[3], [4]]])),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(cube := np.arange(18.0).reshape(3, 2, 3)), cube),
    ],
)
def test_a_column(column, expected):
    assert_same_bits(read({"a": column}), expected)


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        ([1, 2, 3, None], "row 3 of the column 'a' has a null, which int64 cannot hold"),
        ([[1, 2], [3, 4], [5, 6], [None, 8]], "row 3 of the column 'a' has a null"),
        ([[1.0, 2], [3, 4], None, [5]], "row 3 of the column 'a' has a list of 1, and the first has 2"),
        (pa.array(["x"]).dictionary_encode(), "'a' holds dictionary<values=string"),
        ([decimal.Decimal("1.5")], "'a' holds decimal128"),
        (pa.array([1], pa.timestamp("ms")), "'a' holds timestamp"),
    ],
)
def test_a_column_that_is_no_tensor(column, reason):
    with pytest.raises(errors.InvalidTensor, match=reason):
        read({"a": column})


def test_choosing_and_stacking_columns():
    columns = {
        "a": pa.array([1, None, 3], pa.int8()),
        "b": np.float32([4, 5, 6]),
        "id": [0, 1, 2**53 + 1],
        "s": [*"xyz"],
    }
    assert_same_bits(read(columns, ["b", "a", "b"]), np.float32([[4, 1, 4], [5, NAN, 5], [6, 3, 6]]))
    assert read(columns, ["b"]).shape == (3, 1)
    with pytest.raises(errors.InvalidTensor, match="row 2 of the column 'id' has an integer that the stack's float64"):
        read(columns, ["b", "id"])
    with pytest.raises(errors.InvalidTensor, match="it holds 'a', 'b', 'id' and 's'"):
        read(columns)
    with pytest.raises(errors.InvalidTensor, match=r"'a' has \[\], and 'b' \[2\]"):
        read({"a": [1], "b": [[1, 2]]}, ["a", "b"])
    indexed = pa.table({"a": [1.5], "day": [9]}, metadata={"pandas": '{"index_columns": ["day"]}'})
    assert (read(indexed).tolist(), read(indexed, "day").tolist()) == ([1.5], [9])


@pytest.mark.parametrize("rows", [1000, 40_000])
def test_streaming_decodes_a_large_row_group_once(bench, rows, monkeypatch):
    x, reads, read_box = np.random.default_rng(0).integers(0, 99, (40_000, 8)), [], LibraryArray.read
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 8)})
    pq.write_table(table, bench.root / "t.parquet", row_group_size=rows)
    monkeypatch.setattr(LibraryArray, "read", lambda self, box: reads.append(box[0]) or read_box(self, box))
    bench.run(
        {"expr": "x[1:, 2:]", "inputs": {"x": {"uri": "t.parquet"}}, "outputs": [{"uri": "out.parquet", "as": "y"}]}
    )
    assert len(reads) > 4 if rows == 1000 else not reads
    written = pq.read_table(bench.root / "out.parquet")
    assert written.schema.types == [pa.list_(pa.int64(), 6)]
    assert written["y"].to_pylist() == x[1:, 2:].tolist()


def test_what_is_never_decoded():
    with pytest.raises(errors.LimitExceeded, match="one row group of it takes 80,000 bytes"):
        read({"a": [[0.0] * 10_000]})
    encoded({"a": [1]}, metadata_collector=(collected := []))
    collected[0].set_file_path("part-0.parquet")
    collected[0].write_metadata_file(summary := io.BytesIO())
    with pytest.raises(errors.InvalidTensor, match="its column 'a' lies in another file"):
        decoded(summary.getvalue())


def test_damage_and_encryption():
    whole = encoded({"a": [0x0123456789]}, write_page_checksum=True, compression="none")
    (footer_bytes,) = struct.unpack("<I", whole[-8:-4])
    for content, reason in (
        (whole.replace(b"\x89\x67\x45", b"\x88\x67\x45", 1), "checksum"),
        (whole[:-9], "cut short"),
        (b"PARE" + whole[4:], "encrypted"),
        (whole[:-8] + bytes(28) + struct.pack("<I4s", footer_bytes + 28, b"PAR1"), "encrypted"),
    ):
        with pytest.raises(errors.InvalidTensor, match=reason):
            decoded(content)
