"""Finds the files that a pattern matches, for `each` and `stack`."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas.errors import InvalidRequest, NotFound
from tensorops.schemas.messages import quote
from tensorops.service.jobs.files.roots import Roots, users_storage
from tensorops.service.jobs.files.sources import ZARR_METADATA
from tensorops.service.store.files.paths import StoragePath

_WILDCARD = re.compile(r"[*?[]")
_MOST_PARTS = 64
_IS_A_STORE = re.compile(r"\.zarr$", re.IGNORECASE)


class Match(NamedTuple):
    uri: str
    stem: str
    size: int | None
    """`None` for a Zarr store."""


def matches(pattern: str, roots: Roots) -> list[Match]:
    """The files and Zarr stores that a pattern names, sorted. As in a shell, `**` is any number of folders."""
    prefix, rest = _split(pattern)
    # In scenes/*.zarr/red, the stores differ and the arrays' names do not.
    varying = max((n - len(rest) for n, part in enumerate(rest) if _WILDCARD.search(part)), default=-1)
    named = varying if rest and _IS_A_STORE.search(rest[varying]) else -1
    with users_storage(pattern):
        found = dict(_walk(prefix, rest, roots)) if rest else {}
    if not found:
        start = "" if "://" in pattern or pattern.startswith("/") else "; a relative one starts from the first root"
        raise NotFound(f"the pattern {quote(pattern)} matches no file on the server{start}")
    return [Match(uri, PurePosixPath(uri.split("/")[named]).stem, found[uri]) for uri in sorted(found)]


class Patterns:
    """Many of them, looked up by the plain text at their two ends, since each file of an `each` may have its own."""

    def __init__(self, patterns: Iterable[str], roots: Roots) -> None:
        self._by_ends: dict[tuple[str, str], list[tuple[str, str, list[str]]]] = {}
        for pattern in patterns:
            prefix, rest = _split(pattern)
            folder, plain = (roots.resolve(prefix, to_search=True) / "").url, re.split(r"[][*?/]", "/".join(rest))
            self._by_ends.setdefault((folder + plain[0], plain[-1]), []).append((pattern, folder, rest))
        self._lengths = {(len(start), len(end)) for start, end in self._by_ends}

    def matching(self, path: StoragePath) -> Iterator[str]:
        """Those that would match something that is written there."""
        for start, end in self._lengths:
            for pattern, folder, rest in self._by_ends.get((path.url[:start], path.url[len(path.url) - end :]), ()):
                check_cancelled()
                if _would_match(rest, path.url[len(folder) :].split("/")):
                    yield pattern


def _would_match(rest: Sequence[str], names: Sequence[str]) -> bool:
    depths = [0]  # at which the parts so far can end
    for part in [*rest, "*"] if rest[-1:] == ["**"] else rest:
        if part == "**":
            depths = [*range(min(depths, default=len(names)), len(names))]
        else:
            depths = [depth + 1 for depth in depths if depth < len(names) and _matcher(part)(names[depth])]
    return len(names) in depths


def _split(pattern: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the parts after it."""
    text = (
        unquote(pattern.removeprefix("file://").removeprefix("localhost")) if pattern.startswith("file://") else pattern
    )
    parts = text.rstrip("/").split("/")
    first = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts) - 1)
    prefix, rest = "".join(f"{part}/" for part in parts[:first]), [part for part in parts[first:] if part]
    if len(rest) > _MOST_PARTS:
        raise InvalidRequest(f"a pattern may go at most {_MOST_PARTS} folders deep")
    return prefix, [part for part, after in zip(rest, [*rest[1:], ""], strict=False) if not part == after == "**"]


def _matcher(part: str) -> Callable[[str], object]:
    """A name that starts with a dot matches only a pattern that does."""
    return re.compile(("" if part.startswith(".") else r"(?!\.)") + fnmatch.translate(part)).match


class _Entry(NamedTuple):
    name: str
    size: int | None
    """`None` for a folder."""
    is_link: bool = False


def _walk(prefix: str, parts: Sequence[str], roots: Roots) -> Iterator[tuple[str, int | None]]:
    check_cancelled()
    part, rest = parts[0], parts[1:]
    if rest and not _WILDCARD.search(part):
        yield from _walk(f"{prefix}{part}/", rest, roots)
        return
    folder = roots.resolve(prefix, to_search=True)
    if part == "**":
        yield from _walk(prefix, rest or ["*"], roots)
    for name, size, is_link in _entries(folder, part):
        uri = prefix + name
        if roots.is_own(StoragePath.of((folder / name).url) if is_link else folder / name):
            continue
        if part == "**":
            if size is None and not is_link and not _IS_A_STORE.search(name):
                yield from _walk(f"{uri}/", parts, roots)
        elif rest:
            yield from _walk(f"{uri}/", rest, roots) if size is None else ()
        else:
            is_plain = name.isprintable() and folder.is_local and not is_link
            path = folder / name if is_plain else roots.resolve(uri, to_search=True)
            if size is not None or any((path / metadata).exists() for metadata in (*ZARR_METADATA, ".zgroup")):
                yield uri, size


def _entries(folder: StoragePath, pattern: str) -> list[_Entry]:
    is_match = _matcher(pattern)
    try:
        if folder.is_local:
            with os.scandir(folder.url) as found:
                return [
                    _Entry(each.name, each.stat().st_size if each.is_file() else None, each.is_symlink())
                    for each in found
                    if is_match(each.name) and (each.is_file() or each.is_dir())
                ]
        listed = folder.listing().items()
        return [
            _Entry(name, it["size"] if it["type"] == "file" else None) for name, it in listed if name and is_match(name)
        ]
    except (FileNotFoundError, NotADirectoryError):
        return []
