"""Reads CSV as spreadsheets and people write it. An ambiguous file is refused, with its line and the remedy."""

import csv
import math
import re
import sys
from decimal import Decimal
from typing import Any, NamedTuple

from tensorops.schemas.codecs import text as text_codec
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.messages import about, quote
from tensorops.schemas.tensors import Number

_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A|##)")  # but not a spreadsheet's error, such as #DIV/0!
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)")
_PLAIN = re.compile(r"-?[0-9]{1,40}(\.[0-9]*)?(e[-+]?[0-9]{1,2})?")  # the usual cell, which cannot overflow
_WITH_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+(e[-+]?[0-9]+)?")
_IN_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_HAS_A_VALUE = re.compile(r"[^a-z]*\d[^a-z]*|.*[0-9]e[-+]?[0-9]+|[-+]?(inf|infinity|nan)|true|false|#.*|n/a")
_MISSING = re.compile(r"<?n\.?a\.?>?|n\.?d\.?|null|none|nil|nat|missing|undefined|\\n|[-?.\u2013\u2014]|--")
_YEAR = re.compile(r"(19|20)[0-9]{2}")
_SPACES = " \u00a0\u2009\u202f"
# For each decimal mark, a number whose digits are in groups: of three, or as in India.
_GROUPED = {
    mark: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}(?P<by>[{other}'\u2019{_SPACES}])([0-9]{{2,3}}(?P=by))*[0-9]{{3}}([{mark}][0-9]*)?"
    )
    for mark, other in (".,", ",.")
}
_NO_DELIMITER = "\x1f"


class Format(NamedTuple):
    """The CSV flags. What is `None` is detected from the file."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int = 0


_DETECT = Format()


class _Row(NamedTuple):
    line: int
    cells: list[str]
    text: str

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def read(content: bytes, stated: Format = _DETECT, *, may_round: bool = False) -> Any:
    """Rows of numbers or bools. As in NumPy's `loadtxt`, a single row or column is a vector.

    `may_round` is for a caller who has named the dtype. Otherwise an integer among floats must be exact in float64.
    """
    text = text_codec.decode(content, "cp1252")  # Digits are the same in every other code page.
    rows = _data_rows(_rows(text, stated), stated.header)
    has_decimal_commas = any(
        "," in cell and _WITH_COMMA.fullmatch(cell) and not _IN_THOUSANDS.fullmatch(cell)
        for row in rows
        for cell in row.cells
    )
    if not stated.decimal and not has_decimal_commas and ";" in rows[0].text:
        _note_points_in_thousands(rows)
    points_are_decimal = stated.decimal == "." or not (stated.decimal or has_decimal_commas)
    table: list[list[Number]] = []
    for line, cells, _ in rows:
        if len(cells) != len(rows[0].cells):
            raise InvalidTensor(
                f"line {line} has {len(cells)} values, but line {rows[0].line} has {len(rows[0].cells)}"
            )
        table.append(values := [])
        for column, cell in enumerate(cells, 1):
            if points_are_decimal and (plain := _PLAIN.fullmatch(cell)):
                values.append(float(cell) if plain.lastindex else int(cell))
                continue
            with about(f"line {line}, column {column}"):
                values.append(_value(cell, stated.decimal, has_decimal_commas))
    if not may_round and any(type(value) is float for values in table for value in values):
        _require_exact(rows, table)
    return table[0] if len(table) == 1 else [row[0] for row in table] if len(table[0]) == 1 else table


def scalar(text: str) -> Number:
    text = text.strip().lower()
    if text in ("true", "false"):
        return text == "true"
    if _INTEGER.fullmatch(text):
        return int(text)
    if not _FLOAT.fullmatch(text):
        raise InvalidTensor(
            f"{quote(text)} is not a plain number; write one such as -1234.5, with no units or grouping"
        )
    if math.isinf(float(text)) and "inf" not in text:
        raise InvalidTensor(f"{quote(text)} is outside the range of float64")
    return float(text)


def _value(cell: str, decimal: str | None, has_decimal_commas: bool) -> Number:
    if not cell or _MISSING.fullmatch(cell):
        raise InvalidTensor(f"the cell is {quote(cell) if cell else 'empty'}; write nan for a missing value")
    if decimal:
        if grouped := _GROUPED[decimal].fullmatch(cell):
            cell = cell.replace(grouped["by"], "")
        elif ("." if decimal == "," else ",") in cell:
            raise InvalidTensor(f"{quote(cell)} is not a number with --decimal {decimal}")
    elif _IN_THOUSANDS.fullmatch(cell) and not has_decimal_commas:
        raise InvalidTensor(
            f"the comma in {quote(cell)} could mark decimals (--decimal ,) or thousands (--decimal .); say which"
        )
    elif "." in cell and has_decimal_commas:
        raise InvalidTensor(
            f"{quote(cell)} has a point, but other cells have decimal commas; if it marks thousands, add --decimal ,"
        )
    elif not _WITH_COMMA.fullmatch(cell) and not _FLOAT.fullmatch(cell):
        for mark, pattern in _GROUPED.items():
            if pattern.fullmatch(cell):
                raise InvalidTensor(f"{quote(cell)} has its digits in groups; to read it, add --decimal {mark}")
    return scalar(cell.replace(",", ".") if _WITH_COMMA.fullmatch(cell) or decimal == "," else cell)


def _note_points_in_thousands(rows: list[_Row]) -> None:
    """Semicolons suggest a locale in which 3.000 is three thousand. Any other use of a point rules that out."""
    pointed = [cell for row in rows for cell in row.cells if "." in cell]
    if pointed and all(map(_GROUPED[","].fullmatch, pointed)):
        _note(f"took the point in {quote(pointed[0])} for a decimal point; if it marks thousands, add --decimal ,")


def _require_exact(rows: list[_Row], table: list[list[Number]]) -> None:
    for row, values in zip(rows, table, strict=True):
        for column, (cell, value) in enumerate(zip(row.cells, values, strict=True), 1):
            is_large_integer = abs(value) >= 2**53 and (type(value) is int or cell.lstrip("+-").isdecimal())
            is_rounded = is_large_integer and float(value) != (value if type(value) is int else Decimal(cell))
            if is_rounded or (value == 0 and re.match(r"[-+0.,]*[1-9]", cell)):
                raise InvalidTensor(
                    f"line {row.line}, column {column}: float64, which the file needs, cannot hold {quote(cell)}; "
                    "to have it rounded, add :float64 after the file's name"
                )


def _rows(text: str, stated: Format) -> list[_Row]:
    """Splits the text into rows and cells, and drops comments."""
    text = text.replace("\u2212", "-").rstrip("\x1a")  # a minus sign; DOS's end of file
    lines = [None if _COMMENT.match(line) else line.strip(" ") for line in re.split(r"\r\n?|\n", text)]
    if named := re.fullmatch(r'"?sep=(.)"?', lines[0] or "", re.IGNORECASE):  # Excel's way to name the delimiter
        lines[0] = None
    lines[: stated.skip_rows] = [None] * min(stated.skip_rows, len(lines))
    if delimiter := stated.delimiter or (named and named[1]):
        return _split(lines, delimiter)
    # Only lines of values count, since a title may hold any punctuation.
    first = [line for line in lines[:1000] if line]
    sample = "".join(
        line for line in first if not re.search(r"[a-z]{2}", re.sub("nan|inf(inity)?|true|false", "", line.lower()))
    )
    unquoted = re.sub(r'"[^"]*"', "", sample or "".join(first))
    delimiter = next((mark for mark in "\t;|," if mark in unquoted and mark != stated.decimal), " ")
    rows = _split(lines, delimiter)
    return _split(lines, _NO_DELIMITER) if delimiter in ", " and _is_one_column(rows, delimiter, stated) else rows


def _split(lines: list[str | None], delimiter: str) -> list[_Row]:
    reader = csv.reader((f"{line or ''}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        parsed = [(reader.line_num, [cell.strip().lower() for cell in cells]) for cells in reader]
    except csv.Error as reason:
        raise InvalidTensor(f"line {reader.line_num} is not CSV: {reason}") from None
    rows = [_Row(line, cells, text) for line, cells in parsed if (text := lines[line - 1]) is not None]
    last = max((number for number, row in enumerate(rows) if any(row.cells)), default=-1)
    return rows[: last + 1]


def _is_one_column(rows: list[_Row], delimiter: str, stated: Format) -> bool:
    """Whether the commas or spaces are inside numbers. Raises if every line could be read either way."""
    start = _first_values(rows) or int(bool(stated.header))
    is_headed = 0 < start <= len(rows) and len(rows[start - 1].cells) == 1
    cut = [row for row in rows[start:] if len(row.cells) > 1]
    if not cut or not (is_headed or (stated.decimal == "," and not start)):
        return False

    def is_one_number(text: str, mark: str) -> bool:
        return bool(_GROUPED[mark].fullmatch(text) or (mark == "," and _WITH_COMMA.fullmatch(text.lower())))

    marks = [mark for mark in stated.decimal or ".," if all(is_one_number(row.text, mark) for row in cut)]
    if not marks or (stated.decimal and is_headed):
        return bool(marks)
    readings = {".": "its digits in groups (--decimal .)", ",": "a decimal comma (--decimal ,)"}
    one = " or ".join(readings[mark] for mark in (marks if delimiter == "," else marks[:1]))
    raise InvalidTensor(
        f"line {cut[0].line}: {quote(cut[0].text)} could be {len(cut[0].cells)} values (--delimiter '{delimiter}'), or "
        + (f"one number with {one}; say which" if is_headed else "one number (--delimiter ';'); say which")
    )


def _first_values(rows: list[_Row]) -> int:
    """The index of the first row that is not just words. A row of only `NA`, `NULL` and the like counts as data."""
    for number, row in enumerate(rows):
        # Hyphens under a header of several columns underline it, or say that the columns have no units.
        is_underline = number and len(rows[number - 1].filled) > 1 and not "".join(row.cells).strip("-")
        is_missing = row.filled and all(map(_MISSING.fullmatch, row.filled)) and not is_underline
        if is_missing or any(map(_HAS_A_VALUE.fullmatch, row.cells)):
            return number
    raise InvalidTensor("found no numbers; the formats read are .npy, .npz, safetensors, JSON and CSV")


def _data_start(rows: list[_Row], has_header: bool | None) -> int:
    start = _first_values(rows)
    first, below = rows[start], [row for row in rows[start + 1 :] if row.filled]
    above = next((number for number in reversed(range(start)) if rows[number].filled), None)
    if above is None and not has_header and rows[0].text == '""':  # how pandas writes a column's missing value
        return 0
    if above is not None and len(rows[above].filled) >= len(first.filled):  # A title is narrower.
        if has_header is False:
            return above
        # A row of empty cells under the header is how pandas writes one of missing values.
        return next((number for number in range(above + 1, start) if rows[number].text), start)
    if has_header is None and (evidence := _header_evidence(first, below)):
        raise InvalidTensor(
            f"line {first.line} {evidence}, so it could be a header (--header) or data (--no-header); say which"
        )
    if has_header and (above is None or _header_evidence(first, below)):
        if not below:
            raise InvalidTensor("there is nothing below the header")
        return rows.index(below[0])
    if has_header is None and below and len(first.cells) > 1 and _are_column_numbers(first.filled):
        _note(f"took line {first.line} for data; if it numbers the columns, add --header")
    return start


def _header_evidence(first: _Row, below: list[_Row]) -> str | None:
    """Why the first row of numbers might be a header, or `None` if it looks like the other rows."""
    if not below:
        return None
    labels = first.filled
    is_all_quoted = first.text.count('"') >= 2 * len(labels) and not any("," in cell for cell in labels)
    if is_all_quoted and not any('"' in row.text for row in below):
        return "is in quotes, unlike the others"
    if not any(map(_HAS_A_VALUE.fullmatch, labels)):
        return None
    if not all(map(_HAS_A_VALUE.fullmatch, labels)) and all(map(_HAS_A_VALUE.fullmatch, below[0].filled)):
        return "has words among its numbers"
    are_years = len(labels) > 1 and all(map(_YEAR.fullmatch, labels)) and len(set(labels)) == len(labels)
    if are_years or _are_column_numbers(labels):
        columns = zip(*(row.cells for row in below), strict=False)
        unlike = [not any(map(_INTEGER.fullmatch, column)) for column in columns if any(column)]
        if all(unlike) or (any(unlike) and len(below) > 1):
            return f"has {'years' if are_years else 'the numbers of the columns'}, above values that are not integers"
    return None


def _are_column_numbers(cells: list[str]) -> bool:
    """The header that pandas writes for columns without names."""
    return cells == [str(number) for number in range(len(cells))]


def _data_rows(rows: list[_Row], has_header: bool | None) -> list[_Row]:
    """Drops the titles and header above the values, and the empty columns beside them."""
    start = _data_start(rows, has_header)
    if all(map(_MISSING.fullmatch, rows[start].filled)) and start + 1 < len(rows):
        raise InvalidTensor(
            f"line {rows[start].line} has no values, so it could be missing values (write nan in each cell) "
            f"or part of the header (--skip-rows {rows[start].line}); say which"
        )
    if start and not has_header:
        _note(f"took what is above line {rows[start].line} for a {'header' if has_header is None else 'title'}")
    header, rows = rows[start - 1].cells if start else [], rows[start:]
    used = [column for row in rows for column, cell in enumerate(row.cells) if cell]
    first, last = min(used), max(used)
    if len(header) > last > first and not header[first] and all(header[first + 1 : last + 1]):
        raise InvalidTensor(f"column {first + 1} has no header, so it may be an index; remove it, or give it a header")
    # A blank line means nothing, but in a single column, where it is how an empty cell is written.
    return [
        row._replace(cells=row.cells[first : last + 1] or [""])
        for row in rows
        if len(row.cells) > 1 or any(row.cells) or first == last
    ]


def _note(text: str) -> None:
    print(f"tensorops: {text}", file=sys.stderr)
