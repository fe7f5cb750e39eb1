"""What one change reads and writes, before it is committed."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorops.ops.files import WORTH_MAPPING
from tensorops.schemas.errors import Unavailable
from tensorops.schemas.limits import MIB
from tensorops.schemas.tensors import Tensor, raw_bytes
from tensorops.service.store.blobs.local import NewBlob
from tensorops.service.store.tensors.contents import Stored
from tensorops.service.store.tensors.edits import Edit
from tensorops.service.store.tensors.patches import Patch
from tensorops.service.store.tensors.residents import Resident, Tensors, required

_SHARE_OF_PATCHES = 6
"""Patches may weigh a sixth of their tensor. Then writing it anew costs no more than a few times what they did."""
_SHORT_LOG = 16 * MIB  # a weight that any tensor's may have, since a checkpoint takes a moment to come
_MOST_PAIRS = 1000


class Version(NamedTuple):
    """An uncommitted version. Its bytes are the resident's array, or else are stored, but for the patches here."""

    resident: Resident
    blob: NewBlob | None = None
    patches: tuple[Patch, ...] = ()
    is_deleted: bool = False


class Committed:
    """What a group's names were before it. They are locked, so each is looked up once."""

    def __init__(self, tensors: Tensors, *, may_patch: bool) -> None:
        self.tensors, self.may_patch = tensors, may_patch
        self.describe = cache(tensors.describe)
        self.find = cache(lambda name: tensors.find_all([name], is_held=True)[name])

    def nbytes(self, name: str) -> int:
        """-1 for a free name, and for a damaged row, which a PUT must be able to replace."""
        try:
            found = self.describe(name)
        except Unavailable:
            return -1
        return found.tensor.nbytes if found else -1


class Transaction:
    """One change's uncommitted writes. Its reads see those, then those of its group, then what is committed."""

    def __init__(self, committed: Committed, versions: dict[str, Version], create: Callable[[int], NewBlob]) -> None:
        self._committed, self._tensors, self._create = committed, committed.tensors, create
        self.versions = versions.copy()

    def describe(self, name: str) -> Resident | None:
        if name not in self.versions:
            return self._committed.describe(name)
        return None if self.versions[name].is_deleted else self.versions[name].resident

    def find(self, name: str) -> Resident | None:
        if name not in self.versions:
            return self._committed.find(name)
        found = self.describe(name)
        is_open = found is None or found.tensor.array is not None
        return self._tensors.opened(found, self.versions[name].patches) if found and not is_open else found

    def get(self, name: str) -> Resident:
        return required(name, self.find(name))

    def put(self, name: str, tensor: Tensor, expires: float | None, blob: NewBlob | None = None) -> Resident:
        """`blob`, if given, already holds the tensor's bytes."""
        version = self._last_version(name) + 1
        stored = Stored.whole(blob.name, version, tensor.nbytes) if blob else None
        resident = Resident(name, version, tensor._replace(origin=None), expires, stored)
        self.versions[name] = Version(resident, blob)
        return resident

    def edit(self, current: Resident, edit: Edit) -> Resident:
        """Change part of a tensor that `describe` gave: with a patch or, if that is too heavy, by writing it anew."""
        name, after = current.name, current.tensor._replace(shape=edit.shape, array=None)
        if current.stored is None and current.tensor.nbytes >= WORTH_MAPPING:  # An earlier change of the group put it.
            (blob := self._create(current.tensor.nbytes)).write([raw_bytes(current.tensor.values)])
            current = current._replace(stored=Stored.whole(blob.name, current.version, blob.size))
            self.versions[name] = Version(current, blob)
        if not (current.stored and self._committed.may_patch and takes_as_patch(current, edit)):
            return self._rewrite(self.get(name), after, edit)
        earlier = self.versions.get(name) or Version(current)
        patch = self._added(name, earlier, edit) if edit.adds else edit.as_patch(None)
        stored = current.stored._replace(log=current.stored.log + patch.weight)
        resident = Resident(name, current.version + 1, after, current.expires, stored)
        self.versions[name] = Version(resident, earlier.blob, (*earlier.patches, patch))
        return resident

    def delete(self, name: str) -> None:
        self.versions[name] = Version(required(name, self.describe(name)), is_deleted=True)

    def _added(self, name: str, earlier: Version, edit: Edit) -> Patch:
        """What is committed will do for the old values, unless the group has changed those pages."""
        before = None if earlier.blob else self._committed.find(name)
        if before and before.tensor.shape == edit.shape:
            patch = edit.as_patch(before.tensor.values)
            pairs = len(patch.pages) * sum(len(other.pages) for other in earlier.patches)
            if pairs <= _MOST_PAIRS and not any(
                start < other_stop and other_start < stop
                for other in earlier.patches
                for other_start, other_stop in other.pages
                for start, stop in patch.pages
            ):
                return patch
        return edit.as_patch(self.get(name).tensor.values)

    def _rewrite(self, current: Resident, after: Tensor, edit: Edit) -> Resident:
        def apply(content: memoryview) -> None:
            edit.apply(np.frombuffer(content, after.dtype.numpy).reshape(after.shape))

        before = raw_bytes(current.tensor.values)
        if after.nbytes < WORTH_MAPPING:
            apply(content := memoryview(bytearray(before).ljust(after.nbytes, b"\0")))
            array = np.frombuffer(content, after.dtype.numpy).reshape(after.shape)
            return self.put(current.name, after._replace(array=array), current.expires)
        (blob := self._create(after.nbytes)).write([before])
        blob.edit(after.nbytes, apply)
        return self.put(current.name, after, current.expires, blob)

    def _last_version(self, name: str) -> int:
        if name in self.versions:
            return self.versions[name].resident.version
        last = """SELECT coalesce(
            (SELECT version FROM tensorops_tensors WHERE owner = $1 AND name = $2),
            (SELECT retired_version FROM tensorops_totals WHERE namespace = $1), 0)"""
        return int(self._tensors.storage.database.query(last, self._tensors.owner, name)[0][0])


def takes_as_patch(current: Resident, edit: Edit) -> bool:
    if not (current.stored and current.stored.takes_patches):
        return False
    weight, share = edit.least_weight, current.tensor.nbytes // _SHARE_OF_PATCHES
    return weight <= share and current.stored.log + weight <= max(share, _SHORT_LOG)
