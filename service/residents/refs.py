"""Resident tensors within a call: `ref` among its inputs, and `store` or an add in place among its effects."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorops.ops.engine import NamedTensor
from tensorops.ops.graphs.graph import Call, updating_nodes
from tensorops.schemas.errors import (
    DTypeMismatch,
    InvalidGraph,
    InvalidRequest,
    PlacementMismatch,
    ShapeMismatch,
    VersionMismatch,
)
from tensorops.schemas.inputs import Location, ResidentRef, read_input
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote, validate
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import UNKNOWN, Input, Placement, Tensor, has_shape, show
from tensorops.service.store.tensors.residents import Resident, Tensors
from tensorops.service.store.tensors.snapshots import Snapshot, SnapshotResult, with_snapshot
from tensorops.service.store.tensors.transactions import Transaction

Value = TypeVar("Value")


class InputReader:
    """Reads one request's inputs."""

    def __init__(self, snapshot: Snapshot, limits: Limits, *, need_data: bool = True) -> None:
        self.snapshot, self._limits, self._need_data = snapshot, limits, need_data

    def __call__(self, document: Any) -> Input:
        if type(document) is dict and "uri" in document:
            raise InvalidRequest("a uri can be read only in a job; POST the call to /v1/jobs", ("uri",))
        if type(document) is not dict or "ref" not in document:
            return read_input(document, self._limits, need_data=self._need_data)
        ref = validate(ResidentRef, document)
        return as_stated(self.snapshot.get(ref.ref), ref)


def with_inputs(
    tensors: Tensors, limits: Limits, make: Callable[[InputReader], Value], *, need_data: bool = True
) -> SnapshotResult[Value]:
    """Calls `make` with a reader that sees all refs as of one moment. It may be called more than once."""
    return with_snapshot(tensors, lambda snapshot: make(InputReader(snapshot, limits, need_data=need_data)))


def as_stated(resident: Resident, ref: ResidentRef) -> Tensor:
    """The resident tensor, checked against any version, dtype, shape and placement that the ref states."""
    tensor, name = resident.tensor, quote(ref.ref)
    if ref.version not in (None, resident.version):
        raise VersionMismatch(f"{name} is at version {resident.version}, not {ref.version}")
    require_as_described(name, tensor, ref)
    device, tile_set = tensor.placement
    if ref.device not in (None, device or "cpu") or ref.tile_set not in (None, tile_set):
        place = " ".join(filter(None, (device or "cpu", tile_set)))
        raise PlacementMismatch(f"{name} is on {place}; nothing moves implicitly, so use to_device")
    return tensor._replace(placement=Placement(device or ref.device, tile_set), origin=ref)


def require_as_described(name: str, tensor: Tensor, described: ResidentRef | Location) -> None:
    if described.dtype not in (None, tensor.dtype):
        raise DTypeMismatch(f"{name} is {tensor.dtype}, not {described.dtype}")
    if described.shape is not None:
        stated = tuple(UNKNOWN if size is None else size for size in described.shape)
        if not has_shape(tensor, stated):
            raise ShapeMismatch(f"{name} has shape {show(tensor.shape)}, not {show(stated)}")


def updated_by(call: Call, *, may_update: bool) -> str | None:
    """The resident tensor that a call adds into, which only a single op called directly may do."""
    for node in updating_nodes(call.graph):
        target = call.inputs.get(node.edges[0].source)
        if isinstance(target, Tensor) and isinstance(target.origin, ResidentRef):
            if not may_update:
                remedy = "in a graph or a job, an add in place cannot take a ref; use add, with store on the output"
                raise node.context.applied_to(InvalidGraph(remedy))
            if any(spec.store for spec in call.graph.specs):
                raise node.context.applied_to(InvalidRequest("already updates its ref, so the output takes no store"))
            return target.origin.ref
    return None


def apply_outputs(
    outputs: Sequence[NamedTensor], updated: str | None, transaction: Transaction
) -> list[tuple[NamedTensor, Resident | None]]:
    """Writes the outputs that have a `store`, or the one of an add in place. Returns each with its new version."""
    if updated is not None:
        (output,), before = outputs, transaction.get(updated)
        output = output._replace(tensor=output.tensor._replace(placement=before.tensor.placement))
        return [(output, transaction.put(updated, output.tensor, before.expires))]
    require_distinct_stores([output.spec for output in outputs if output.spec])
    stored = [
        transaction.put(spec.store, _placed(tensor), expiry(spec.ttl)) if spec and spec.store else None
        for _, tensor, spec in outputs
    ]
    return list(zip(outputs, stored, strict=True))


def _placed(result: Tensor) -> Tensor:
    """A result with no stated device is stored as being on the CPU, where it was computed."""
    return result if result.placement.device else result._replace(placement=Placement("cpu"))


def require_distinct_stores(specs: Sequence[OutputSpec]) -> None:
    names = [spec.store for spec in specs if spec.store]
    if len(set(names)) < len(names):
        raise InvalidRequest("two outputs would be stored under one name; give each its own", ("outputs",))


def expiry(ttl: float | None) -> float | None:
    return None if ttl is None else time.time() + ttl
