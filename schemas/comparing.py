"""The requests of `/v1/compare` and `/v1/translate`, and the list of what they take."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, SkipValidation

from tensorops.schemas.inputs import Model, TensorForm
from tensorops.schemas.requests import Attrs, Encoding, Operands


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
