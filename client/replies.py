"""The types of the clients' replies. At run time they are plain dicts, and a later service may add keys."""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from tensorops.schemas.dtypes import Array

Result: TypeAlias = Array | Any
"""An array, unless the call asked for something else: a tuple for several, or a `TensorDescription` for no data."""

Results: TypeAlias = dict[str, Result]


class TensorDescription(TypedDict):
    """An output that was stored, written to a file, or only checked. `None` is a size that depends on data."""

    name: str
    dtype: str
    shape: list[int | None]
    device: str
    tile_set: NotRequired[str]
    ref: NotRequired[str]
    version: NotRequired[int]
    uri: NotRequired[str]
    units: NotRequired[str]


class ResidentEntry(TypedDict):
    name: str
    dtype: str
    shape: list[int]
    device: str
    tile_set: NotRequired[str | None]
    version: int
    bytes: int
    expires_at: NotRequired[str | None]


class Problem(TypedDict):
    status: int
    title: str
    code: str
    detail: str
    loc: NotRequired[list[str | int]]


# The catalogue and the service


class OperandEntry(TypedDict):
    name: str
    dtypes: list[str]
    optional: bool
    variadic: bool
    decides_shape: bool


class AttrEntry(TypedDict):
    name: str
    type: str
    required: bool
    default: Any


class OpEntry(TypedDict):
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


class GpuMemory(TypedDict):
    total_bytes: int
    free_bytes: int
    budget_bytes: int
    used_bytes: int
    resident_bytes: int


class DeviceEntry(TypedDict):
    """Only a GPU has `model` and `memory`."""

    name: str
    emulated: bool
    tile_sets: list[str]
    model: NotRequired[str]
    memory: NotRequired[GpuMemory]


# Programs


class Port(TypedDict):
    """Only a quantised one has `scale` and `zero_point`."""

    name: str
    dtype: str | None
    shape: list[int | None] | None
    optional: bool
    scale: NotRequired[float | list[float]]
    zero_point: NotRequired[int | list[int]]
    axis: NotRequired[int]
    aliases: NotRequired[list[str]]


class ProgramEntry(TypedDict):
    name: str
    inputs: list[Port]
    outputs: list[Port]


class Place(TypedDict):
    index: list[int]
    value: Any
    other: Any


class Layer(TypedDict):
    node: int
    op: str
    tensor: str
    dtype: str
    shape: list[int]
    size: int
    matched: str | None
    count: int | None
    own_count: int | None
    max_abs: int | float | None
    rule: str | None
    places: list[Place]
    spread: list[int]


class DiffReply(TypedDict):
    agree: bool
    first: Layer | None
    layers: list[Layer]


# Dialects


class ComparedTensor(TensorDescription):
    data: NotRequired[Array]


class Outcome(TypedDict, total=False):
    outputs: list[ComparedTensor]
    error: Problem
    ops: list[str]


class Difference(TypedDict):
    op: str
    against: str | None
    kind: Literal["refusal", "dtype", "shape", "values", "meaning"]
    rule: str
    output: NotRequired[str]
    count: NotRequired[int]
    first_index: NotRequired[list[int]]
    max_ulps: NotRequired[int]


class KnownDeparture(TypedDict):
    op: str
    note: str
    certain: bool


class Verdict(TypedDict):
    passes: bool
    matches: list[str]
    differences: list[Difference]


class CompareReply(TypedDict):
    agree: bool
    baseline: str | None
    results: dict[str, Outcome]
    differences: list[Difference]
    departures: list[KnownDeparture]
    observed: NotRequired[Verdict]


class TranslateReply(TypedDict):
    nodes: list[dict[str, Any]]
    outputs: list[str]


# Jobs


class Progress(TypedDict):
    done: int
    failed: int
    total: int
    fraction: float


class Job(TypedDict):
    """Times are in ISO 8601."""

    id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    progress: Progress
    created_at: str
    started_at: str | None
    finished_at: str | None
    reason: str | None
    name: str | None
    warnings: list[str]
    waiting_for: str | None
