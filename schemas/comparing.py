"""The bodies of `/v1/compare` and `/v1/translate`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SkipValidation

from tensorops.schemas.inputs import Model, TensorForm
from tensorops.schemas.replies import Problem, TensorReply
from tensorops.schemas.requests import Attrs, Encoding, NodeSpec, Operands


class Tolerance(Model):
    """The tolerance for `observed`. An element passes by `ulps`, or by `atol + rtol * |expected|`."""

    ulps: Annotated[int, Field(ge=0, lt=2**64, strict=True)] = 0
    atol: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    rtol: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0


class CompareRequest(Model):
    """An `op` or an `expr`, to be run in each dialect. If some tensor has no data, only the rules are compared."""

    op: str | None = None
    expr: str | None = None
    inputs: Operands = Field(default_factory=list)
    attrs: Attrs | None = None
    ops: Annotated[
        list[str] | None, Field(min_length=1, max_length=32, description="Only these ops, or these dialects")
    ] = None
    observed: Annotated[SkipValidation[TensorForm | None], Field(description="A device's result, to be checked")] = None
    tolerance: SkipValidation[Tolerance | None] = None
    encoding: Encoding = None


class Outcome(BaseModel):
    """One dialect's outputs or error. For an expression, `ops` lists the ops that it ran as."""

    outputs: list[TensorReply] | None = None
    error: Problem | None = None
    ops: list[str] | None = None


class Difference(BaseModel):
    """How `op` differs from `against`. `count`, `first_index` and `max_ulps` come with the kind `values`."""

    op: str
    against: str | None
    kind: Literal["refusal", "dtype", "shape", "values", "meaning"]
    rule: str
    output: str | None = None
    count: int | None = None
    first_index: list[int] | None = None
    max_ulps: Annotated[int | None, Field(description="Left out if one is NaN and the other a number")] = None


class KnownDeparture(BaseModel):
    """A known deviation of the real runtime. It is not `certain` if it depends on values that are unknown."""

    op: str
    note: str
    certain: bool


class Verdict(BaseModel):
    """Whether the observed result is within the tolerance of the baseline's, and which ops' results it matches."""

    passes: bool
    matches: list[str]
    differences: list[Difference]


class CompareReply(BaseModel):
    """Each dialect's result, and how the others differ from the `baseline`."""

    agree: bool
    baseline: str | None
    results: dict[str, Outcome]
    differences: list[Difference]
    departures: list[KnownDeparture]
    observed: Verdict | None = None


class ComparableOp(BaseModel):
    name: str
    ops: list[str]
    operands: list[str]
    example: dict[str, Any]


class ComparableOps(BaseModel):
    """Every op that more than one dialect has."""

    ops: list[ComparableOp]


class TranslateRequest(Model):
    """An op and its operands' dtypes and shapes, to be rewritten in the dialect `to`."""

    op: str
    to: str
    inputs: Operands = Field(default_factory=list)
    attrs: Attrs | None = None


class TranslateReply(BaseModel):
    """A graph for `/v1/run`, whose inputs have the source op's operand names."""

    nodes: list[NodeSpec]
    outputs: list[str]
