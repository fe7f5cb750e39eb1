"""An item's `each`: finds the files that its pattern matches, and makes an item for each."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote as percent_encode
from urllib.parse import unquote

from tensorops.ops.cancellation import check_cancelled
from tensorops.schemas import seeds
from tensorops.schemas.errors import InvalidRequest, NotFound
from tensorops.schemas.inputs import Location
from tensorops.schemas.messages import about, quote, validate
from tensorops.schemas.requests import JobItem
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


class Template:
    def __init__(self, document: dict[str, Any]) -> None:
        each = document["each"]
        if type(each) is not dict or len(each) != 1:
            raise InvalidRequest(
                "each maps one input's name to a pattern; give the files that go with it a uri with {stem}", ("each",)
            )
        ((self._name, given),) = each.items()
        self._location = given if type(given) is dict else {"uri": given}
        with about("each", "each"):
            self.pattern = validate(Location, self._location).uri
        self._seed = validate(JobItem, {"each": each, "seed": document.get("seed")}).seed
        self._rest = {field: value for field, value in document.items() if field != "each"}
        self._rest["inputs"] = inputs = document.get("inputs") or {}
        if type(inputs) is not dict:
            raise InvalidRequest("with each, inputs is a map by name", ("inputs",))
        if self._name in inputs:
            remedy = 'for its options, give each a map such as {"uri": PATTERN, "array": "red"}'
            raise InvalidRequest(f"{quote(self._name)} is in both each and inputs; {remedy}", ("each",))

    def item(self, uri: str, stem: str) -> dict[str, Any]:
        item: dict[str, Any] = _with_stem(self._rest, stem)
        item["inputs"][self._name] = {**self._location, "uri": uri}
        return item if self._seed is None else {**item, "seed": seeds.derived(self._seed, uri)}


def _with_stem(part: Any, stem: str) -> Any:
    if type(part) is list:
        return [_with_stem(each, stem) for each in part] if dict in map(type, part) else part
    if type(part) is not dict or b"nd" in part:
        return part
    if type(uri := part.get("uri")) is str:
        return {**part, "uri": uri.replace("{stem}", percent_encode(stem) if uri.startswith("file://") else stem)}
    return {key: _with_stem(value, stem) for key, value in part.items()}


def matches(pattern: str, roots: Roots) -> list[Match]:
    """The files and Zarr stores that a pattern names, sorted. As in a shell, `**` is any number of folders."""
    text = (
        unquote(pattern.removeprefix("file://").removeprefix("localhost")) if pattern.startswith("file://") else pattern
    )
    parts = text.rstrip("/").split("/")
    first = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts) - 1)
    prefix, rest = "".join(f"{part}/" for part in parts[:first]), [part for part in parts[first:] if part]
    if len(rest) > _MOST_PARTS:
        raise InvalidRequest(f"a pattern may go at most {_MOST_PARTS} folders deep", ("each",))
    rest = [part for part, after in zip(rest, [*rest[1:], ""], strict=False) if not part == after == "**"]
    # In scenes/*.zarr/red, the stores differ and the arrays' names do not.
    varying = max((n - len(rest) for n, part in enumerate(rest) if _WILDCARD.search(part)), default=-1)
    named = varying if rest and _IS_A_STORE.search(rest[varying]) else -1
    with users_storage(pattern):
        found = dict(_walk(prefix, rest, roots)) if rest else {}
    if not found:
        start = "" if "://" in pattern or pattern.startswith("/") else "; a relative one starts from the first root"
        raise NotFound(f"the pattern {quote(pattern)} matches no file on the server{start}", ("each",))
    return [Match(uri, PurePosixPath(uri.split("/")[named]).stem, found[uri]) for uri in sorted(found)]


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
    """What in a folder matches. A name that starts with a dot matches only a pattern that does."""
    is_match = re.compile(("" if pattern.startswith(".") else r"(?!\.)") + fnmatch.translate(pattern)).match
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
