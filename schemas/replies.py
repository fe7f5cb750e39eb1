"""Reply bodies, as OpenAPI describes them and as the client returns them.

They are plain maps. Only programs and jobs have models, with which the service reads what it has stored.
"""

import binascii
from datetime import datetime
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, NotRequired, TypeAlias

from pydantic import BaseModel, Field, GetPydanticSchema
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.inputs import Values
from tensorops.schemas.tensors import UNKNOWN, Tensor, raw_bytes


def shown_as(kind: Any) -> GetPydanticSchema:
    """For a field whose type in OpenAPI is not the one that it has in Python. A name spares the client an import."""
    return GetPydanticSchema(
        lambda _, handler: handler.generate_schema(resolve_name(kind) if type(kind) is str else kind)
    )


DTypeName: TypeAlias = Annotated[str, shown_as(DType)]
UsedSeed: TypeAlias = Annotated[int, Field(description="If there are random ops, the seed that gives these numbers")]
UsedVersion: TypeAlias = Annotated[int, Field(description="Of a stored program, the version that answered")]


class TensorDescription(TypedDict):
    """An output that was stored, written to a file, or only checked. `None` is a size that depends on data."""

    name: str
    dtype: DTypeName
    shape: list[int | None]
    device: str
    tile_set: NotRequired[str]
    ref: NotRequired[Annotated[str, Field(description="In place of data, the resident tensor that holds it")]]
    version: NotRequired[int]
    uri: NotRequired[Annotated[str, Field(description="In place of data, where a job wrote it")]]
    skipped: NotRequired[Annotated[bool, Field(description="With `skip_existing`, that it was there already")]]
    units: NotRequired[Annotated[str, Field(description="In a job, what times or durations are counted in")]]


class TensorReply(TensorDescription):
    """A tensor. `data` is nested lists in JSON and bin in msgpack. A dry run has none, and null for unknown sizes."""

    data: NotRequired[Annotated[Array, shown_as(Values)]]
    b64: NotRequired[str]


class ProfileEntry(TypedDict):
    """One step of a call, and the nodes that were fused into it."""

    nodes: list[str]
    seconds: float


class OutputsReply(TypedDict):
    """A call's outputs. The headers `X-Tensorops-Seed` and `X-Tensorops-Program-Version` repeat those fields."""

    outputs: list[TensorReply]
    seed: NotRequired[UsedSeed]
    version: NotRequired[UsedVersion]
    profile: NotRequired[list[ProfileEntry]]


class Health(TypedDict):
    status: str


class Problem(TypedDict):
    """An error, as RFC 9457 problem details."""

    status: int
    title: str
    code: str
    detail: str
    loc: NotRequired[list[str | int]]


class OperandEntry(TypedDict):
    name: str
    dtypes: list[DTypeName]
    optional: bool
    variadic: bool
    decides_shape: bool


class AttrEntry(TypedDict):
    name: str
    type: str
    required: bool
    default: Any


class OpEntry(TypedDict):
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


class Catalogue(TypedDict):
    ops: list[OpEntry]


class GpuMemory(TypedDict):
    """`total_bytes` and `free_bytes` are the GPU's. The others are those of the process that answered."""

    total_bytes: int
    free_bytes: NotRequired[Annotated[int, Field(description="Left out until that process has used the GPU")]]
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


class Devices(TypedDict):
    devices: list[DeviceEntry]


class ResidentEntry(TypedDict):
    """A resident tensor, without its data."""

    name: str
    dtype: DTypeName
    shape: list[int]
    device: str
    tile_set: NotRequired[str]
    version: int
    bytes: int
    expires_at: NotRequired[Annotated[str, shown_as(datetime)]]


class ResidentEntries(TypedDict):
    """The tensors that were changed, in the request's order."""

    tensors: list[ResidentEntry]


class ResidentPage(TypedDict):
    """Resident tensors in order of name. `next`, if not null, is the `after` that gives the next page."""

    tensors: list[ResidentEntry]
    next: str | None


class Port(BaseModel):
    """An input or output of a program. What is not known until it runs is null.

    Only a quantised one has `scale` and `zero_point`, and only a classifier's has `labels`.
    """

    name: str
    dtype: DType | None
    shape: list[int | None] | None
    optional: bool = False
    scale: float | list[float] | None = Field(None, exclude_if=lambda given: given is None)
    zero_point: int | list[int] | None = Field(None, exclude_if=lambda given: given is None)
    axis: int | None = Field(None, exclude_if=lambda given: given is None)
    labels: list[str] | list[int] | None = Field(
        None,
        description="What its integers stand for, as positions in this list; or, of scores, what their columns do",
        exclude_if=lambda given: given is None,
    )
    aliases: list[str] = Field([], description="Its further names, if it has any", exclude_if=lambda given: not given)


class ProgramPorts(BaseModel):
    name: str
    inputs: list[Port]
    outputs: list[Port]


class ProgramEntry(ProgramPorts):
    """A version of a stored program, with its inputs and outputs."""

    version: int
    digest: Annotated[str, Field(description="The SHA-256 of the file or the definition that was sent")]
    current: Annotated[bool, Field(description="Whether it answers the calls that name no version")]
    created_at: Annotated[datetime | None, Field(description="Null if a release without versions stored it")]
    replaced_at: Annotated[datetime | None, Field(description="When it stopped being current, if it has")]


class ProgramVersions(BaseModel):
    """The versions of a program that are kept, oldest first."""

    name: str
    current: int | None
    versions: list[ProgramEntry]


class ProgramPage(BaseModel):
    """Stored programs in order of name, each by its current version, or else its newest.

    `next`, if not null, is the `after` that gives the next page.
    """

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


class ItemResult(TypedDict):
    index: int
    file: NotRequired[Annotated[str, Field(description="The file that `each` made this item for")]]
    outputs: NotRequired[list[TensorReply]]
    seed: NotRequired[UsedSeed]
    version: NotRequired[UsedVersion]
    error: NotRequired[Problem]


class ResultPage(TypedDict):
    """Items in order. One that has not run has the error `not_ready`."""

    results: list[ItemResult]
    next: int | None


class Outcome(TypedDict):
    """One dialect's outputs or error. For an expression, `ops` lists the ops that it ran as."""

    outputs: NotRequired[list[TensorReply]]
    error: NotRequired[Problem]
    ops: NotRequired[list[str]]


class Difference(TypedDict):
    """How `op` differs from `against`. `count`, `first_index` and `max_ulps` come with the kind `values`."""

    op: str
    against: str | None
    kind: Literal["refusal", "dtype", "shape", "values", "meaning"]
    rule: str
    output: NotRequired[str]
    count: NotRequired[int]
    first_index: NotRequired[list[int]]
    max_ulps: NotRequired[Annotated[int, Field(description="Left out if one is NaN and the other a number")]]


class KnownDeparture(TypedDict):
    """A known deviation of the real runtime. It is not `certain` if it depends on values that are unknown."""

    op: str
    note: str
    certain: bool


class Verdict(TypedDict):
    """Whether the observed result is within the tolerance of the baseline's, and which ops' results it matches."""

    passes: bool
    matches: list[str]
    differences: list[Difference]


class CompareReply(TypedDict):
    """Each dialect's result, and how the others differ from the `baseline`."""

    agree: bool
    baseline: str | None
    results: dict[str, Outcome]
    lacking: Annotated[
        dict[str, list[str]],
        Field(description="Each dialect that was left out, with the expression's ops that it lacks"),
    ]
    differences: list[Difference]
    departures: list[KnownDeparture]
    observed: NotRequired[Verdict]


class TranslateReply(TypedDict):
    """A graph for `/v1/run`, whose inputs have the source op's operand names."""

    nodes: list[Annotated[dict[str, Any], shown_as("tensorops.schemas.requests:NodeSpec")]]
    outputs: list[str]


class Place(TypedDict):
    """One element that differs."""

    index: list[int]
    value: Any
    other: Any
    sample: NotRequired[int]


class Distributions(TypedDict):
    """Both sides' real values, in equal bins from `low` to `high`. Those outside are in the end bins."""

    low: float
    high: float
    counts: list[int]
    other: list[int]


class Layer(TypedDict):
    """One node beside the other side. Without a match, nothing is said of whether it agrees."""

    node: Annotated[int, Field(description="Its index in the program's file")]
    op: str
    tensor: str
    dtype: DTypeName
    shape: list[int]
    size: int
    matched: Annotated[str | None, Field(description="The other side's tensor")]
    count: Annotated[int | None, Field(description="How many elements differ")]
    own_count: Annotated[int | None, Field(description="How many differ when it is given the other side's inputs")]
    max_abs: int | float | None
    sqnr_db: Annotated[float | None, Field(description="The ratio of signal to noise, with all that it inherits")]
    cosine: float | None
    own_sqnr_db: Annotated[float | None, Field(description="The ratio for this node alone")]
    saturated: Annotated[float | None, Field(description="The share of its values that are outside `range`")]
    range: Annotated[list[float] | None, Field(description="The least and greatest value, if a side quantises it")]
    histogram: Distributions | None
    gain_db: Annotated[float | None, Field(description="For the worst: what the outputs gain if it loses nothing")]
    rule: Annotated[str | None, Field(description="What explains the difference, if that is known")]
    places: Annotated[list[Place], Field(description="The first few elements that differ")]
    spread: Annotated[list[int], Field(description="How many differ in each of up to 256 equal runs of elements")]


class OutputPair(TypedDict):
    """One output of each side. If only one side has it, or their shapes differ, `rule` says so."""

    name: str | None
    matched: str | None
    agree: bool
    sqnr_db: float | None
    cosine: float | None
    rule: str | None


class DiffReply(TypedDict):
    """Each node in the file's order, the first that differs, and those that lose most."""

    agree: bool
    first: Layer | None
    worst: Annotated[list[int], Field(description="The nodes that lose anything themselves, worst first")]
    outputs: list[OutputPair]
    samples: int
    layers: list[Layer]
    seed: NotRequired[UsedSeed]


def seed_field(seed: int | None) -> dict[str, Any]:
    return {} if seed is None else {"seed": seed}


def version_field(version: int | None) -> dict[str, Any]:
    return {} if version is None else {"version": version}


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
