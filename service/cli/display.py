"""Prints results to a terminal. A user's text is escaped, and never read as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorops.schemas.codecs import JSON
from tensorops.schemas.dtypes import Array
from tensorops.schemas.replies import seed_field, tensor_document, version_field
from tensorops.schemas.tensors import Tensor

_MOST_SHOWN = 400  # elements


def print_json(document: Any) -> None:
    encoded = JSON.encode(document)
    for piece in [encoded] if isinstance(encoded, bytes) else encoded:
        sys.stdout.write(bytes(piece).decode())
    print()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


class Table(NamedTuple):
    """How to print the entries of one of the service's collections."""

    collection: str
    columns: Sequence[str]
    flatten: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict

    def print(self, found: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, as_json: bool) -> None:
        """Prints one entry, or a list of them."""
        if as_json:
            print_json(found if isinstance(found, Mapping) else {self.collection: found})
        else:
            rows = map(self.flatten, [found] if isinstance(found, Mapping) else found)
            print_table([*map(str.upper, self.columns)], ([*map(row.get, self.columns)] for row in rows))


def printable(value: object) -> str:
    text = "" if value is None else str(value)
    return text if text.isprintable() else ascii(text)


def as_reply(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Outputs by name in the form of the service's reply."""
    documents = [
        tensor_document(name, Tensor.of(out)) if isinstance(out, np.ndarray) else out for name, out in outputs.items()
    ]
    seed, version = (getattr(outputs, name, None) for name in ("seed", "version"))
    return {"outputs": documents, **seed_field(seed), **version_field(version)}


def print_outputs(outputs: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        print_json(as_reply(outputs))
        return
    for name, output in outputs.items():
        if isinstance(output, np.ndarray):
            print(f"{printable(name)}: {output.dtype} {list(output.shape)}\n{grid(output)}".rstrip())
        else:
            place = output.get("uri") or f"{output.get('ref')}, version {output.get('version')}"
            print(f"{printable(name)}: {output['dtype']} {output['shape']} in {printable(place)}")


def print_seed(seed: int | None) -> None:
    if seed is not None:
        print(f"seed: {seed}", file=sys.stderr)


def grid(array: Array) -> str:
    """Formats an array in rows and columns. A large one shows only its edges."""
    if array.size == 0:
        return ""
    text = np.array2string(array, 1000, threshold=_MOST_SHOWN, separator="  ", formatter={"all": str})
    rows = [line.replace("[", " ").replace("]", "").split() for line in text.splitlines()]
    width = max(len(cell) for row in rows for cell in row)
    shown = "\n".join("  ".join(cell.lower().rjust(width) for cell in row) for row in rows)
    return shown + ("\n(cut short; use -o FILE or --json for all of it)" if array.size > _MOST_SHOWN else "")


@contextmanager
def progress_bar(label: str, *, in_bytes: bool = False) -> Iterator[Callable[[float, float | None], None]]:
    """Shows a progress bar on standard error, if that is a terminal. Yields the function that updates it."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    amount = DownloadColumn(binary_units=True) if in_bytes else TaskProgressColumn()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), amount, TimeElapsedColumn())
    console = Console(stderr=True, quiet=not sys.stderr.isatty())  # Older versions print a line even if disabled.
    with Progress(*columns, console=console, transient=True, disable=console.quiet) as progress:
        task = progress.add_task(label)
        yield lambda done, total: progress.update(task, completed=done, total=total)
