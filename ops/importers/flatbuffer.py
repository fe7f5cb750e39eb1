"""A flatbuffer's tables, read in place by field number, and never at more cost than the file's size explains."""

import struct
from collections.abc import Iterator
from typing import Any

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas import mapped
from tensorops.schemas.codecs import Buffer

_LONGEST_TEXT = 1024
_MOST_INTEGERS = 64
_READINGS = 16


class Names(dict[int, str]):
    """An enum of a schema. A number from a later schema is named as a number."""

    def __missing__(self, number: int) -> str:
        return f"number {number}"


class File:
    """Any number of offsets may lead to the same bytes, so what is read is counted."""

    def __init__(self, content: Buffer) -> None:
        self.content = memoryview(content).cast("B")
        self._allowance = _READINGS * len(self.content) + 2**20

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError("the file refers to far more than it holds")

    def stretch(self, start: int, size: int) -> memoryview:
        if start + size > len(self.content):
            raise IndexError("past the end")
        self.spend(size)
        if size > mapped.SMALL:  # Only the length of a weight is read, but that maps the pages around it.
            mapped.release(self.content[start : start + 1])
        return self.content[start : start + size]

    def number(self, position: int, code: str) -> Any:
        """`code` is the `struct` module's."""
        if position < 0:  # `struct` would count from the end.
            raise IndexError("before the start")
        return struct.unpack_from(f"<{code}", self.content, position)[0]

    def follow(self, position: int) -> int:
        return position + int(self.number(position, "I"))

    def vector(self, position: int, width: int) -> range:
        """The positions of the items of the vector that the offset at `position` leads to."""
        start = self.follow(position) + 4
        return range(start, start + len(self.stretch(start, self.number(start - 4, "I") * width)), width)

    def text(self, position: int) -> str:
        span = self.vector(position, 1)
        if self.content[span.stop]:
            raise ValueError("a string does not end")
        # One more than a name may have, so that a longer one is refused as such.
        return str(self.content[span.start : span.stop], "utf-8")[: _LONGEST_TEXT + 1]

    def root(self) -> "Table":
        return Table(self, self.follow(0))


class Table:
    """A field that is left out reads as its default, or as empty."""

    def __init__(self, file: File, position: int) -> None:
        file.spend(32)
        self._file, self._start, self._vtable = file, position, position - file.number(position, "i")
        self._vtable_size = file.number(self._vtable, "H")

    def _position(self, field: int) -> int:
        entry = 4 + 2 * field  # after the vtable's own size and the table's
        offset = self._file.number(self._vtable + entry, "H") if entry < self._vtable_size else 0
        return int(offset and self._start + offset)

    def _vector(self, field: int, width: int) -> range:
        return self._file.vector(position, width) if (position := self._position(field)) else range(0)

    def has(self, field: int) -> bool:
        return bool(self._position(field))

    def fields_from(self, first: int, table_name: str) -> list[str]:
        """Words for those from this number on that are there. Writers leave out a field that is at its default."""
        self._file.spend(self._vtable_size)
        fields = range(first, self._vtable_size // 2 - 2)
        return [f"the unknown field {field} of {table_name}" for field in fields if self.has(field)]

    def number(self, field: int, code: str, default: int = 0) -> Any:
        return self._file.number(position, code) if (position := self._position(field)) else default

    def flag(self, field: int) -> bool:
        return bool(self.number(field, "B"))

    def data(self, field: int, width: int = 1) -> memoryview:
        span = self._vector(field, width)
        return self._file.content[span.start : span.stop]

    def numbers(self, field: int, code: str) -> list[Any]:
        data = self.data(field, width := struct.calcsize(code))
        return list(struct.unpack(f"<{len(data) // width}{code}", data))

    def integers(self, field: int) -> list[int]:
        """One or two for each axis."""
        if self.count(field) > _MOST_INTEGERS:
            raise ValueError("far more numbers than any tensor has axes")
        return self.numbers(field, "i")

    def text(self, field: int) -> str:
        return self._file.text(position) if (position := self._position(field)) else ""

    def texts(self, field: int) -> Iterator[str]:
        for position in self._vector(field, 4):
            check_cancelled()
            yield self._file.text(position)

    def count(self, field: int) -> int:
        position = self._position(field)
        return position and int(self._file.number(self._file.follow(position), "I"))

    def table(self, field: int) -> "Table":
        if not (position := self._position(field)):
            raise LookupError("a required table is left out")
        return Table(self._file, self._file.follow(position))

    def item(self, field: int, index: int) -> "Table":
        check_cancelled()
        if not 0 <= index < self.count(field):
            raise IndexError("no such item")
        return Table(self._file, self._file.follow(self._file.follow(self._position(field)) + 4 + 4 * index))

    def tables(self, field: int) -> Iterator["Table"]:
        for position in self._vector(field, 4):
            check_cancelled()
            yield Table(self._file, self._file.follow(position))
