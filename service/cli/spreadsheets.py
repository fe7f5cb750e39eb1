"""CSV as spreadsheets and people write it. What could mean two things is refused, with its line and column."""

import csv
import io
import json
import math
import re
import sys
from typing import Any, NamedTuple

from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.messages import about, quote
from tensorops.schemas.tensors import Number

_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A|##)")  # but not a spreadsheet's error, such as #DIV/0!
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)")
_WITH_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+(e[-+]?[0-9]+)?")
_IN_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_HAS_A_VALUE = re.compile(r"[^a-z]*[0-9][^a-z]*|.*[0-9]e[-+]?[0-9]+|[-+]?(inf|infinity|nan)|true|false|#.*|n/a")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read(content: bytes) -> Any:
    """Rows of numbers or bools. As in NumPy's `loadtxt`, a single row or column is a vector."""
    rows = _data_rows(_rows(_text(content)))
    has_decimal_commas = any(
        _WITH_COMMA.fullmatch(cell) and not _IN_THOUSANDS.fullmatch(cell) for row in rows for cell in row.cells
    )
    table = []
    for line, cells in rows:
        if len(cells) != len(rows[0].cells):
            raise InvalidTensor(
                f"line {line} has {len(cells)} values, but line {rows[0].line} has {len(rows[0].cells)}"
            )
        table.append([_value(cell, line, column, has_decimal_commas) for column, cell in enumerate(cells, 1)])
    return table[0] if len(table) == 1 else [row[0] for row in table] if len(table[0]) == 1 else table


def number(text: str) -> Number:
    text = text.strip().lower()
    if _INTEGER.fullmatch(text):
        return int(text)
    if not _FLOAT.fullmatch(text):
        raise InvalidTensor(
            f"{quote(text)} is not a plain number; write one such as -1234.5, with no units or grouping"
        )
    if math.isinf(float(text)) and "inf" not in text:
        raise InvalidTensor(f"{quote(text)} is outside the range of float64")
    return float(text)


def _value(cell: str, line: int, column: int, has_decimal_commas: bool) -> Number:
    if cell in ("true", "false"):
        return cell == "true"
    with about(f"line {line}, column {column}"):
        if not cell:
            raise InvalidTensor("the cell is empty; write nan for a missing value")
        if has_decimal_commas and "." in cell:
            raise InvalidTensor(f"{quote(cell)} has a point, but other cells have decimal commas; use one or the other")
        if not has_decimal_commas and _IN_THOUSANDS.fullmatch(cell):
            raise InvalidTensor(
                f"the comma in {quote(cell)} could mark decimals or thousands; write it with a point, or none"
            )
        return number(cell.replace(",", ".") if _WITH_COMMA.fullmatch(cell) else cell)


def _text(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # Digits read the same in any such code page.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u2212", "-").rstrip("\x1a")


def _rows(text: str) -> list[_Row]:
    comments = {number for number, line in enumerate(text.split("\n"), 1) if _COMMENT.match(line)}
    lines = ["" if number in comments else line for number, line in enumerate(text.split("\n"), 1)]
    if stated := re.fullmatch(r'"?sep=(.)"?', lines[0].strip(" "), re.IGNORECASE):  # Excel's way to name the delimiter
        lines[0] = ""
    # Only lines of values count, since a title may hold any punctuation.
    sample = "".join(
        line
        for line in lines[:1000]
        if not re.search(r"[a-z]{2}", re.sub("nan|inf(inity)?|true|false", "", line.lower()))
    )
    unquoted = re.sub(r'"[^"]*"', "", sample or "".join(lines[:1000]))
    delimiter = stated[1] if stated else next((mark for mark in "\t;|," if mark in unquoted), " ")
    source = "\n".join(line.strip(" ") for line in lines)
    reader = csv.reader(io.StringIO(source), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, [cell.strip().lower() for cell in cells]) for cells in reader]
    except csv.Error as reason:
        raise InvalidTensor(f"line {reader.line_num} is not CSV: {reason}") from None
    last = max((number for number, row in enumerate(rows) if any(row.cells)), default=-1)
    return [row for row in rows[: last + 1] if row.line not in comments]


def _data_rows(rows: list[_Row]) -> list[_Row]:
    """Without the titles and header above the values, or the empty columns beside them."""
    start = next((n for n, row in enumerate(rows) if any(map(_HAS_A_VALUE.fullmatch, row.cells))), None)
    if start is None:
        raise InvalidTensor("found no numbers; the formats read are .npy, .npz, safetensors, JSON and CSV")
    if start:
        print(f"tensorops: took what is above line {rows[start].line} for a header", file=sys.stderr)
    header, rows = rows[start - 1].cells if start else [], rows[start:]
    used = [column for row in rows for column, cell in enumerate(row.cells) if cell]
    first, last = min(used), max(used)
    if len(header) > last > first and not header[first] and all(header[first + 1 : last + 1]):
        raise InvalidTensor(f"column {first + 1} has no header, so it may be an index; remove it, or give it a header")
    # A blank line means nothing, but in a single column, where it is how an empty cell is written.
    return [
        _Row(line, cells[first : last + 1] or [""])
        for line, cells in rows
        if len(cells) > 1 or any(cells) or first == last
    ]
