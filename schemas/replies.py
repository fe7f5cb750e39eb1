"""Reply bodies: the models that OpenAPI shows, and the plain maps that are encoded."""

import binascii
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import Values
from tensorops.schemas.tensors import UNKNOWN, Tensor, raw_bytes


class TensorReply(BaseModel):
    """A tensor. `data` is nested lists in JSON and bin in msgpack. A dry run has none, and null for unknown sizes."""

    name: str
    dtype: DType
    shape: list[int | None]
    data: Values | None = None
    b64: str | None = None
    device: str
    tile_set: str | None = None
    ref: Annotated[str | None, Field(description="In place of data, the resident tensor that holds it")] = None
    version: int | None = None
    uri: Annotated[str | None, Field(description="In place of data, where a job wrote it")] = None
    skipped: Annotated[bool, Field(description="With `skip_existing`, that it was there already")] = False
    units: Annotated[str | None, Field(description="In a job, what times or durations are counted in")] = None


class OutputsReply(BaseModel):
    outputs: list[TensorReply]


class Health(BaseModel):
    status: str


class Problem(BaseModel):
    """An error, as RFC 9457 problem details."""

    status: int
    title: str
    code: str
    detail: str
    loc: list[str | int] | None = None


class OperandEntry(BaseModel):
    name: str
    dtypes: list[DType]
    optional: bool
    variadic: bool
    decides_shape: bool


class AttrEntry(BaseModel):
    name: str
    type: str
    required: bool
    default: Any = None


class OpEntry(BaseModel):
    """One op of the catalogue. `example` is a body for `POST /v1/ops/{name}`."""

    name: str
    summary: str
    operands: list[OperandEntry]
    dtypes: str
    shape_rule: str
    attrs: list[AttrEntry]
    outputs: list[str]
    notes: list[str]
    evidence: str
    example: dict[str, Any]


class Catalogue(BaseModel):
    ops: list[OpEntry]


class DeviceEntry(BaseModel):
    name: str
    emulated: bool
    tile_sets: list[str]


class GpuMemory(BaseModel):
    """`total_bytes` and `free_bytes` are the GPU's. The others are those of the process that answered."""

    total_bytes: int
    free_bytes: int
    budget_bytes: int
    used_bytes: int
    resident_bytes: int


class GpuEntry(DeviceEntry):
    model: str
    memory: GpuMemory


class Devices(BaseModel):
    devices: list[GpuEntry | DeviceEntry]


class ResidentEntry(BaseModel):
    """A resident tensor, without its data."""

    name: str
    dtype: DType
    shape: list[int]
    device: str
    tile_set: str | None = None
    version: int
    bytes: int
    expires_at: datetime | None = None


class ResidentEntries(BaseModel):
    """The tensors that were changed, in the request's order."""

    tensors: list[ResidentEntry]


class ResidentPage(BaseModel):
    """Resident tensors in order of name. `next`, if not null, is the `after` that gives the next page."""

    tensors: list[ResidentEntry]
    next: str | None


class Port(BaseModel):
    """An input or output of a program. What is not known until it runs is null.

    Only a quantised one has `scale` and `zero_point`.
    """

    name: str
    dtype: DType | None
    shape: list[int | None] | None
    optional: bool = False
    scale: float | list[float] | None = Field(None, exclude_if=lambda given: given is None)
    zero_point: int | list[int] | None = Field(None, exclude_if=lambda given: given is None)
    axis: int | None = Field(None, exclude_if=lambda given: given is None)


class ProgramEntry(BaseModel):
    """A stored program's inputs and outputs."""

    name: str
    inputs: list[Port]
    outputs: list[Port]


class ProgramPage(BaseModel):
    """Stored programs in order of name. `next`, if not null, is the `after` that gives the next page."""

    programs: list[ProgramEntry]
    next: str | None


class Progress(BaseModel):
    """`done` counts the items that succeeded. `fraction` also moves within a large item."""

    done: int
    failed: int
    total: int
    fraction: float


class Job(BaseModel):
    """A job's state and progress."""

    id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    progress: Progress
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    reason: Annotated[
        str | None, Field(description="Why an item waits to be tried again, or else why the first that failed did")
    ] = None
    name: Annotated[str | None, Field(description="The submitter's label")] = None
    warnings: Annotated[list[str], Field(description="Empty, but for a job that an earlier release accepted")] = []
    waiting_for: Annotated[str | None, Field(description="Why nothing is moving, if that is so")] = None


class JobPage(BaseModel):
    """Jobs, newest first. `next`, if not null, is the `after` that gives the next page."""

    jobs: list[Job]
    next: str | None


ItemState: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class ItemResult(BaseModel):
    index: int
    file: Annotated[str | None, Field(description="The file that `each` made this item for")] = None
    outputs: list[TensorReply] | None = None
    error: Problem | None = None


class ResultPage(BaseModel):
    """Items in order. One that has not run has the error `not_ready`."""

    results: list[ItemResult]
    next: int | None


def tensor_document(name: str, tensor: Tensor, encoding: str | None = None) -> dict[str, Any]:
    """A `TensorReply` as a plain map. Its data stays an array, for the codec to write without a copy."""
    shape = [None if size == UNKNOWN else size for size in tensor.shape]
    document: dict[str, Any] = {"name": name, "dtype": tensor.dtype.value, "shape": shape}
    if tensor.array is not None and encoding == "b64":
        document["b64"] = binascii.b2a_base64(raw_bytes(tensor.array), newline=False).decode()
    elif tensor.array is not None:
        document["data"] = tensor.array
    device, tile_set = tensor.placement
    document["device"] = device or "cpu"
    if device and tile_set:
        document["tile_set"] = tile_set
    return document
