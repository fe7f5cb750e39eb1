"""Zarr groups, in formats 2 and 3: what is in one, and adding an array to it.

`zarr.consolidate_metadata` reads every member, and loses one that another writer adds meanwhile. So the entries of the
one array are edited here instead, with `StoragePath.update`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from tensorops.schemas.errors import Conflict, InvalidRequest, InvalidTensor, OutputMismatch
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import UNKNOWN
from tensorops.service.jobs.files.cf import DIMENSIONS
from tensorops.service.jobs.files.roots import Roots, users_storage
from tensorops.service.store.files.paths import StoragePath

_FORMAT_2 = (".zarray", ".zattrs", ".zgroup")
_GROUP_3: dict[str, Any] = {"zarr_format": 3, "node_type": "group", "attributes": {}}
_CONSOLIDATED_3: dict[str, Any] = {"kind": "inline", "must_understand": False, "metadata": {}}


def is_group(folder: StoragePath, roots: Roots) -> bool:
    return _group_format(folder, roots) is not None


def arrays_in(group: StoragePath, roots: Roots) -> list[str]:
    return [name for name, _, _ in _arrays(group, roots, group.listing())]


class Member(NamedTuple):
    """The place of an array in a group, which may lie in further groups. None of them need exist yet."""

    uri: str
    root: StoragePath
    names: tuple[str, ...]
    roots: Roots

    @classmethod
    def of(cls, root_uri: str, array: StoragePath, roots: Roots) -> "Member":
        root = roots.resolve(root_uri)
        names = tuple(array.url.removeprefix(f"{root.url}/").split("/"))
        if any(not name or name.startswith((".", "__")) or name in ("zarr.json", "s3:") for name in names):
            raise InvalidRequest(f"an array of the Zarr group {quote(root_uri)} cannot have that name", ("outputs",))
        return cls(root_uri, root, names, roots)

    @property
    def groups(self) -> list[StoragePath]:
        """From the outermost in."""
        return [StoragePath("/".join((self.root.url, *self.names[:depth]))) for depth in range(len(self.names))]

    def zarr_format(self) -> int:
        """That of the group, or 3 for a new one. Raises `Conflict` if something else is in a group's place."""
        formats = set()
        for group in self.groups:
            if (found := _group_format(group, self.roots)) is None and group.exists():
                is_empty = group.info()["type"] == "directory" and all(name[:1] in "." for name in group.listing())
                # A writer that is making the group puts its metadata first.
                if not is_empty and (found := _group_format(group, self.roots)) is None:
                    raise Conflict(f"{quote(self.uri)}, or a folder on the way in it, exists and is not a Zarr group")
            formats |= {found} if found else set()
        if len(formats) > 1:
            raise Conflict(f"the groups in {quote(self.uri)} are of both Zarr formats")
        return formats.pop() if formats else 3

    def require_fits(self, sizes: Mapping[str, int]) -> None:
        """xarray opens nothing of a group in which a dimension has two sizes, or the name of a scalar."""
        unseen = {dimension: size for dimension, size in sizes.items() if size != UNKNOWN}
        group, own = self.groups[-1], self.names[-1]
        with users_storage(self.uri):
            others = group.listing().keys() - {own}
            scalars = [name for name, _, shape in _arrays(group, self.roots, sizes.keys() & others) if not shape]
            if scalars or (not sizes and self.size_of(own) is not None):
                problem = f"{quote([*scalars, own][0])} would be both a scalar and a dimension in {quote(self.uri)}"
                raise OutputMismatch(f"{problem}; give one of them another name", ("outputs",))
            for name, dimensions, shape in _arrays(group, self.roots, others) if unseen else ():
                for dimension, size in zip(dimensions, shape, strict=False):
                    if type(dimension) is str and (wanted := unseen.pop(dimension, size)) != size:
                        raise OutputMismatch(
                            f"the dimension {quote(dimension)} has size {wanted}, but in {quote(name)} of "
                            f"{quote(self.uri)} it has size {size}; give it another name in dims",
                            ("outputs",),
                        )
                if not unseen:
                    return

    def size_of(self, dimension: str) -> int | None:
        """Its size in the group's other arrays, if any has it."""
        with users_storage(self.uri):
            others = self.groups[-1].listing().keys() - {self.names[-1]}
            for _, dimensions, shape in _arrays(self.groups[-1], self.roots, others):
                if dimension in dimensions[: len(shape)]:
                    return int(shape[dimensions.index(dimension)])
        return None

    def make_groups(self) -> int:
        """Returns their format. A new store gets consolidated metadata, without which xarray warns."""
        zarr_format = self.zarr_format()
        name, content = (".zgroup", {"zarr_format": 2}) if zarr_format == 2 else ("zarr.json", _GROUP_3)
        for group in self.groups:
            own = {**content, "consolidated_metadata": _CONSOLIDATED_3} if group == self.root else content
            if not (group / name).exists():
                (group / name).update(partial(_unless_there, own))
        return zarr_format

    def consolidate(self) -> None:
        """Enters the array, and the groups on the way, in whichever of those groups has consolidated metadata."""
        name = ".zmetadata" if self.zarr_format() == 2 else "zarr.json"
        for depth, group in enumerate(self.groups):
            if (group / name).exists():
                self.roots.resolve((group / name).url)
                (group / name).update(partial(self._with_entries, group / name, group, self.names[depth:]))

    def _with_entries(
        self, file: StoragePath, group: StoragePath, names: tuple[str, ...], content: bytes | None
    ) -> bytes | None:
        document, is_format_2 = _parsed(file, content or b"{}"), file.url.endswith(".zmetadata")
        holder = document if is_format_2 else document.get("consolidated_metadata")
        if type(holder) is not dict or type(entries := holder.get("metadata")) is not dict:
            return None
        for key in ("/".join(names[: depth + 1]) for depth in range(len(names))):
            for name in _FORMAT_2 if is_format_2 else ["zarr.json"]:
                entry, found = f"{key}/{name}" if is_format_2 else key, _metadata(group / key / name, self.roots)
                if found is None:
                    entries.pop(entry, None)
                else:
                    nested = {"consolidated_metadata": _CONSOLIDATED_3} if found.get("node_type") == "group" else {}
                    entries[entry] = found | nested
        holder["metadata"] = dict(sorted(entries.items(), key=lambda entry: (entry[0].count("/"), entry[0].split("/"))))
        return json.dumps(document).encode()


def _unless_there(document: Any, content: bytes | None) -> bytes | None:
    return json.dumps(document).encode() if content is None else None


def _group_format(folder: StoragePath, roots: Roots) -> int | None:
    if (_metadata(folder / "zarr.json", roots) or {}).get("node_type") == "group":
        return 3
    return None if _metadata(folder / ".zgroup", roots) is None else 2


def _arrays(group: StoragePath, roots: Roots, names: Iterable[str]) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Each array's name, dimension names and shape."""
    for name in sorted(names):
        if name == "zarr.json" or name[:1] in ".":
            continue
        if (found := _metadata(group / name / "zarr.json", roots)) is not None:
            dimensions = found.get("dimension_names")
        elif (found := _metadata(group / name / ".zarray", roots)) is not None:
            dimensions = (_metadata(group / name / ".zattrs", roots) or {}).get(DIMENSIONS)
        if found and type(found.get("shape")) is list:
            yield name, dimensions if type(dimensions) is list else [], found["shape"]


def _metadata(file: StoragePath, roots: Roots) -> dict[str, Any] | None:
    try:
        if file.is_local and (file := roots.resolve(file.url)).info()["type"] != "file":
            return None
        return _parsed(file, file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None


def _parsed(file: StoragePath, content: bytes) -> dict[str, Any]:
    try:
        if type(document := json.loads(content)) is dict:
            return document
    except (ValueError, RecursionError):
        pass
    raise InvalidTensor(f"the Zarr metadata in {quote('/'.join(file.url.split('/')[-2:]))} cannot be read")
