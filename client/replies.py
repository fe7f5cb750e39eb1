"""The types of the clients' replies. At run time they are plain dicts, and a later service may add keys."""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from tensorops.schemas import python
from tensorops.schemas.dtypes import Array
from tensorops.schemas.replies import (
    AttrEntry,
    CompareReply,
    DeviceEntry,
    Difference,
    DiffReply,
    GpuMemory,
    KnownDeparture,
    Layer,
    OpEntry,
    OperandEntry,
    Outcome,
    Place,
    Problem,
    ProfileEntry,
    ResidentEntry,
    TensorDescription,
    TensorReply,
    TranslateReply,
    Verdict,
)

__all__ = [
    "AttrEntry", "CompareReply", "DeviceEntry", "DiffReply", "Difference", "GpuMemory", "Job", "KnownDeparture",
    "Layer", "OpEntry", "OperandEntry", "Outcome", "Place", "Port", "Problem", "ProfileEntry", "ProgramEntry",
    "Progress", "ResidentEntry", "Result", "Results", "TensorDescription", "TensorReply", "TranslateReply", "Verdict",
]  # fmt: skip

Result: TypeAlias = Array | Any
"""An array, unless the call asked for something else: a tuple for several, or a `TensorDescription` for no data."""

Results: TypeAlias = python.Results[Result]
"""A dict by name. Its attribute `seed` is that of a call with random ops, and `version` that of a stored program."""


# The service has models of these, with times and dtypes parsed.


class Port(TypedDict):
    """Only a quantised one has `scale` and `zero_point`, and only a classifier's has `labels`."""

    name: str
    dtype: str | None
    shape: list[int | None] | None
    optional: bool
    scale: NotRequired[float | list[float]]
    zero_point: NotRequired[int | list[int]]
    axis: NotRequired[int]
    labels: NotRequired[list[str] | list[int]]
    aliases: NotRequired[list[str]]


class ProgramEntry(TypedDict):
    """One version of a program. Times are in ISO 8601."""

    name: str
    inputs: list[Port]
    outputs: list[Port]
    version: int
    digest: str
    current: bool
    created_at: str | None
    replaced_at: str | None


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
