"""The resident tensors that a job reads, as they were when it was submitted."""

from collections.abc import Mapping
from typing import Any

from tensorops.schemas.codecs.layout import Layout
from tensorops.schemas.dtypes import DType
from tensorops.schemas.tensors import Placement, Tensor, raw_bytes
from tensorops.service.jobs.blobs import Blobs
from tensorops.service.jobs.storage import own_storage
from tensorops.service.jobs.streaming.sources import InMemory, Raw, Source
from tensorops.service.store.snapshots import Snapshot
from tensorops.service.store.tensors import Resident


class Snapshots:
    """Taken during a submission. A version never changes, so holding on to it is enough until it is saved."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def take(self, name: str) -> tuple[Resident, Source]:
        resident = self._snapshot.get(name)
        return resident, InMemory(resident.tensor.values)

    def save(self, blobs: Blobs, job: str) -> dict[str, Any]:
        """Copy them to the job's blobs, and give what `restore` needs."""
        described = {}
        for number, (name, version, tensor, _) in enumerate(filter(None, self._snapshot.seen.values())):
            with own_storage():
                blobs.ref(job, number).write([raw_bytes(tensor.values)])
            described[name] = {
                "number": number,
                "version": version,
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "placement": tensor.placement,
            }
        return described


def restore(blobs: Blobs, job: str, saved: Mapping[str, Any], name: str) -> tuple[Resident, Source]:
    entry = saved[name]
    tensor = Tensor(DType(entry["dtype"]), tuple(entry["shape"]), Placement(*entry["placement"]))
    source = Raw(blobs.ref(job, entry["number"]), Layout(tensor.dtype.numpy, tensor.shape, 0))
    return Resident(name, entry["version"], tensor, None), source
