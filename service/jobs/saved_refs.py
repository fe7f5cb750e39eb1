"""The resident tensors that a job reads, as they were when it was submitted."""

from collections.abc import Mapping
from typing import Any

from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import NotFound
from tensorops.schemas.limits import MIB
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import Placement, Tensor, raw_bytes
from tensorops.service.jobs.blobs import Blobs
from tensorops.service.jobs.streaming.sources import InMemory, RawFile, Source
from tensorops.service.store import checksums
from tensorops.service.store.paths import StoragePath, own_storage
from tensorops.service.store.snapshots import Snapshot
from tensorops.service.store.tensors import Resident

_PIECE = 16 * MIB


def read(snapshot: Snapshot, name: str) -> tuple[Resident, Source]:
    resident = snapshot.get(name)
    return resident, InMemory(resident.tensor.values)


def save(blobs: Blobs, job: str, snapshot: Snapshot) -> dict[str, Any]:
    """Copies the tensors that a submission read to the job's blobs. Returns the descriptions that `restore` takes."""
    saved = {}
    for number, (name, version, tensor, *_) in enumerate(filter(None, snapshot.seen.values())):
        with own_storage():
            blobs.ref(job, number).write([content := raw_bytes(tensor.values)])
        described = {"dtype": tensor.dtype, "shape": tensor.shape, "placement": tensor.placement}
        saved[name] = {"number": number, "version": version, "checksum": checksums.of(content), **described}
    return saved


def require_intact(path: StoragePath, entry: Mapping[str, Any]) -> None:
    """Format 1 kept no checksum."""
    pieces = (path.read(start, start + _PIECE) for start in range(0, path.info()["size"], _PIECE))
    if "checksum" in entry and checksums.of_pieces(pieces) != entry["checksum"]:
        raise checksums.Damaged("it does not match its checksum")


def restore(blobs: Blobs, job: str, saved: Mapping[str, Any], name: str) -> tuple[Resident, Source]:
    if (entry := saved.get(name)) is None:
        raise NotFound(f"the tensor {quote(name)} was not kept when the job was submitted; submit it again")
    tensor = Tensor(DType(entry["dtype"]), tuple(entry["shape"]), Placement(*entry["placement"]))
    source = RawFile(blobs.ref(job, entry["number"]), Layout(tensor.dtype.numpy, tensor.shape, 0))
    return Resident(name, entry["version"], tensor, None), source
