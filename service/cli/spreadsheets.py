"""Reads CSV as spreadsheets and people write it. An ambiguous file is refused, with its line and the remedy."""

import csv
import json
import math
import re
from decimal import Decimal
from itertools import dropwhile
from typing import Any, NamedTuple

from tensorops.schemas.codecs.tensor_files import FORMATS
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.messages import about, quote
from tensorops.schemas.tensors import Number

_COMMENT = re.compile(r"\s*#+\s|\s*#$")
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)", re.IGNORECASE)
_PLAIN = re.compile(r"-?[0-9]{1,15}(\.[0-9]{0,40})?(e[-+]?[0-9]{1,2})?")  # the usual cell, which float64 can hold
_WITH_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?")
_CUT_AT_A_COMMA = re.compile(r"-0,[0-9]|-?(0|[1-9][0-9]*),0[0-9]")  # Nobody writes the integers -0 and 05.
_ERROR = r"#(?!.*[a-z]{2}).+|#.+!|#Error"  # a spreadsheet's, in any language
_VALUE = re.compile(rf"\W*\d.*|{_ERROR}|(?i:[-+]?(inf|infinity|\u221e|nan(\(\w*\))?)|true|false)")
# U+FFFD is how a dash reads in a file that has a Windows code page.
_MISSING = re.compile(
    r"(?i:<?n[./]?[ad]\.?>?|null|none|nil|nat|missing|undefined|err:\d+|\\n)|[-?.\u2013\u2014]*|\ufffd"
)
_YEAR = re.compile(r"(19|20)[0-9]{2}")
# For each decimal mark, a number whose digits are in groups: of three, or as in India.
_GROUPED = {
    mark: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}(?P<by>[{other}'\u2019\s])([0-9]{{2,3}}(?P=by))*[0-9]{{3}}([{mark}][0-9]*)?"
    )
    for mark, other in (".,", ",.")
}
_MAY_BE_AN_INDEX = "lacks a heading, so a column may be an index or row names, which you should remove"
_FORMATS = f"the formats read are {', '.join(each.title for each in FORMATS)}, JSON and CSV"
_ONE_COLUMN = "\x1f"  # as a delimiter


class Format(NamedTuple):
    """The CSV flags. What is `None` is told from the file."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int = 0


class _Row(NamedTuple):
    line: int
    cells: list[str]
    text: str

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_words(self) -> bool:
        return not any(map(_VALUE.fullmatch, self.cells)) and not all(map(_MISSING.fullmatch, self.cells))


def read(content: bytes, stated: Format, *, may_round: bool = False) -> Any:
    """Rows of numbers or bools. As in NumPy's `loadtxt`, a column is a vector, and so is a row without a header.

    `may_round` is for a caller who has named the dtype. Otherwise an integer among floats must be exact in float64.
    """
    # A table ends in ASCII, though it may begin in any script. Digits are alike in UTF-8 and in all code pages.
    text = content.decode(json.detect_encoding(content[-4:]), errors="replace").removeprefix("\ufeff")
    if "\0" in text:
        raise InvalidTensor(f"this is not text, or its encoding cannot be told (save it as UTF-8); {_FORMATS}")
    rows, delimiter = _read_rows(text, stated)
    header, rows = _split_header(rows, stated)
    decimal = stated.decimal or _find_decimal_mark([cell for row in rows for cell in row.cells], delimiter)
    is_strict = not may_round and not all(_INTEGER.fullmatch(cell) for row in rows for cell in row.cells)
    table: list[list[Number]] = []
    for line, cells, _ in rows:
        table.append(values := [])
        for column, cell in enumerate(cells, 1):
            if decimal == "." and (plain := _PLAIN.fullmatch(cell)):
                values.append(float(cell) if plain.lastindex else int(cell))
            else:
                with about(f"line {line}, column {column}"):
                    values.append(_parse_cell(cell, decimal, bool(stated.decimal), is_strict))
        if len(cells) != len((first := header or rows[0]).cells):
            problem = f"line {line} has {len(cells)} values, but line {first.line} has {len(first.cells)}"
            raise InvalidTensor(f"{problem}; if that is a title, add --skip-rows {first.line}")
    return [row[0] for row in table] if len(table[0]) == 1 else table if header or table[1:] else table[0]


def scalar(text: str) -> Number:
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _INTEGER.fullmatch(text):
        return int(text)
    if not _FLOAT.fullmatch(text):
        raise InvalidTensor(f"{quote(text)} is not a plain number; write one such as -1234.5 or 1e-3, with no units")
    if math.isinf(float(text)) and "inf" not in text.lower():
        raise InvalidTensor(f"{quote(text)} is outside the range of float64")
    return float(text)


def _parse_cell(cell: str, decimal: str, may_group: bool, is_strict: bool) -> Number:
    if _MISSING.fullmatch(cell):
        raise InvalidTensor(f"the cell is {quote(cell) if cell else 'empty'}; write nan for a missing value")
    if "\ufffd" in cell:
        raise InvalidTensor(f"{quote(cell)} has a character that is not UTF-8; save the file as UTF-8")
    if grouped := _GROUPED[decimal].fullmatch(cell):
        if not may_group:
            raise InvalidTensor(f"{quote(cell)} has its digits in groups; to read it, add --decimal {decimal}")
        cell = cell.replace(grouped["by"], "")
    elif ("." if decimal == "," else ",") in cell:
        raise InvalidTensor(f"{quote(cell)} is not a number, where the decimal mark is '{decimal}'")
    value = scalar(cell := cell.replace(",", "."))
    is_rounded = cell.lstrip("+-").isdecimal() and float(value) != Decimal(cell)
    if is_strict and (is_rounded or (value == 0 and re.match(r"[-+0.]*[1-9]", cell))):
        remedy = "to have it rounded, add :float64 after the file's name"
        raise InvalidTensor(f"float64, which the file needs, cannot hold {quote(cell)}; {remedy}")
    return value


def _find_decimal_mark(cells: list[str], delimiter: str) -> str:
    """A mark that could part thousands wherever it stands, as in 1,234, settles nothing."""
    for mark, other in (",.", ".,"):
        marked = [cell for cell in cells if mark in cell]
        if not all(map(_GROUPED[other].fullmatch, marked)) or (marked and mark == "." and delimiter in ", "):
            return mark
    if doubtful := next((cell for cell in cells if re.search("[.,]", cell)), None):
        raise InvalidTensor(f"say whether the decimal mark in {quote(doubtful)} is --decimal . or --decimal ,")
    return "."


def _read_rows(text: str, stated: Format) -> tuple[list[_Row], str]:
    """The rows, without comments and the blank lines at either end; and their delimiter."""
    text = text.replace("\u2212", "-").rstrip("\x1a\r\n ")  # a minus sign; DOS's end of file
    lines = {number: line.strip(" ") for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)}
    if named := re.fullmatch(r'"?sep=(.)"?', lines[1], re.IGNORECASE):  # Excel's way to name the delimiter
        del lines[1]
    kept = ((number, line) for number, line in lines.items() if number > stated.skip_rows and not _COMMENT.match(line))
    lines = dict(dropwhile(lambda entry: not entry[1], kept))
    if delimiter := stated.delimiter or (named and named[1]):
        return _split(lines, delimiter), delimiter
    # The last lines tell, since a title may hold any punctuation.
    last = [line for line in list(lines.values())[-1000:] if line]
    values = [line for line in last if _VALUE.match(line)] or last[-1:]
    unquoted = re.sub(r'"[^"]*"', "", "".join(values))
    delimiter = next((mark for mark in "\t;|, " if mark in unquoted and mark != stated.decimal), _ONE_COLUMN)
    rows = _split(lines, delimiter)
    words = [row for row in rows if row.is_words]
    above = words[-1].line if words else 0
    is_under_one_word = words and len(words[-1].cells) == 1 and lines.get(above + 1)
    if delimiter in ", " and (is_under_one_word or (not words and any(map(_CUT_AT_A_COMMA.match, values)))):
        # The commas or spaces may be within numbers.
        cut = [row.text for row in rows if row.line > above and row.cells[1:]]
        marks = [mark for mark in stated.decimal or ".," if all(_is_one_number(line, mark) for line in cut)]
        if marks and stated.decimal:
            return _split(lines, _ONE_COLUMN), _ONE_COLUMN
        if marks and cut:
            one = " or ".join(f"--decimal {mark}" for mark in marks)
            raise InvalidTensor(f"say whether {quote(cut[0])} is values (--delimiter '{delimiter}') or one ({one})")
    return rows, delimiter


def _is_one_number(text: str, mark: str) -> bool:
    return bool(_GROUPED[mark].fullmatch(text) or (mark == "," and _WITH_COMMA.fullmatch(text)))


def _split(lines: dict[int, str], delimiter: str) -> list[_Row]:
    reader, numbers = csv.reader(lines.values(), delimiter=delimiter, skipinitialspace=True), [0, *lines]
    try:
        return [_Row(at := numbers[reader.line_num], [*map(str.strip, cells)] or [""], lines[at]) for cells in reader]
    except csv.Error as reason:
        raise InvalidTensor(f"line {numbers[reader.line_num]} is not CSV: {reason}") from None


def _split_header(rows: list[_Row], stated: Format) -> tuple[_Row | None, list[_Row]]:
    """The header, if there is one, and the rows of values. Titles are dropped, and margins that have no heading."""
    first = next((row for row in rows if row.width and not row.is_words), None)
    if first is None:
        raise InvalidTensor(f"found no numbers; {_FORMATS}")
    titles = [row for row in rows if row.width and row.line < first.line]
    header = titles.pop() if titles and titles[-1].width >= first.width and stated.header is not False else None
    below = [row for row in rows if row.text and row.line > first.line]
    if titles and titles[-1].line + 1 == (header or first).line:
        _require_title(titles[-1], header or first, below, stated)
    if not header and stated.header is None and below and (doubt := _find_header_doubt(first, below)):
        raise InvalidTensor(f"line {first.line} {doubt}; say whether it is a header (--header) or not (--no-header)")
    header = header or (first if stated.header else None)
    start = max((row.line for row in (header, *titles) if row), default=0)
    is_column = len(first.cells) == 1  # There, a blank line is how an empty cell is written.
    if not (rows := [row for row in rows if row.line > start and (row.text or is_column)]):
        raise InvalidTensor("there is nothing below the header")
    if all(map(_MISSING.fullmatch, rows[0].cells)):
        raise InvalidTensor(
            f"line {rows[0].line} has no values, so it could be missing values (write nan in each cell) "
            f"or part of the header (--skip-rows {rows[0].line}); say which"
        )
    if not header:
        return None, rows
    used = [column for row in (header, *rows) for column, cell in enumerate(row.cells) if cell]
    header, *rows = (row._replace(cells=row.cells[min(used) : max(used) + 1] or [""]) for row in (header, *rows))
    if not header.cells[0]:
        raise _doubtful_heading(header, _MAY_BE_AN_INDEX)
    return header, rows


def _require_title(title: _Row, then: _Row, below: list[_Row], stated: Format) -> None:
    """Words that stand right above the table are a title only if they cannot be a part of it."""
    are_numbered = not stated.delimiter and all(_INTEGER.fullmatch(row.cells[0]) for row in (then, *below))
    may_name_rows = title.width > 1 or then.text.startswith('"') or are_numbered  # as R's write.table does
    are_headings = title.width > 1 and title.text != " ".join(title.cells)  # A title's words are parted by spaces.
    is_short = are_headings or (title.width == then.width - 1 and may_name_rows)
    if title.width >= then.width:
        raise _doubtful_heading(title, "may be the header, with a row of words below it")
    if not then.is_words and (is_short or not title.cells[0]):
        raise _doubtful_heading(title, _MAY_BE_AN_INDEX)


def _doubtful_heading(row: _Row, doubt: str) -> InvalidTensor:
    return InvalidTensor(f"line {row.line} {doubt}; to read all that is below it, add --skip-rows {row.line}")


def _find_header_doubt(first: _Row, below: list[_Row]) -> str | None:
    """Why the first row of numbers might be a header."""
    labels, others = [*filter(None, first.cells)], [cell for row in below for cell in row.cells]
    is_quoted = first.text.count('"') >= 2 * len(labels) and not any("," in cell for cell in labels)
    if is_quoted and not any('"' in row.text for row in below):
        return "is in quotes, unlike the others"
    if not all(_VALUE.fullmatch(cell) or _MISSING.fullmatch(cell) for cell in labels):
        return "has words among its numbers" if all(map(_VALUE.fullmatch, below[0].cells)) else None
    if labels == [*map(str, range(len(labels)))] and (labels[1:] or not any(map(_INTEGER.fullmatch, others))):
        return "has the numbers of the columns, as pandas writes them"
    if all(map(_YEAR.fullmatch, labels)) and not all(map(_YEAR.fullmatch, others)):
        return "has years"
    return None
