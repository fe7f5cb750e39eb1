"""Request bodies. The tensors and nodes inside them are validated one by one, where their names are known."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, Field, SkipValidation

from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import Model, Size, TensorForm


def _named(entries: Any) -> Any:
    if type(entries) is not dict or not all(type(name) is str for name in entries):
        raise ValueError("expected a map with names for keys")
    return entries


def _listed(entries: Any) -> Any:
    if type(entries) is not list:
        raise ValueError("expected a list")
    return entries


def _listed_or_named(entries: Any) -> Any:
    if type(entries) not in (list, dict):
        raise ValueError("expected a list, or a map by name")
    return entries if type(entries) is list else _named(entries)


class OutputSpec(Model):
    """What the caller says about one output. A declared dtype or shape is checked; a null size matches any."""

    name: str | None = None
    dtype: DType | None = None
    shape: Annotated[list[Size | None], Field(max_length=32, fail_fast=True)] | None = None


Operands: TypeAlias = Annotated[
    SkipValidation[list[TensorForm | None] | dict[str, TensorForm | None]], AfterValidator(_listed_or_named)
]
NamedInputs: TypeAlias = Annotated[SkipValidation[dict[str, TensorForm]], AfterValidator(_named)]
Attrs: TypeAlias = Annotated[SkipValidation[dict[str, Any]], AfterValidator(_named)]
Outputs: TypeAlias = Annotated[SkipValidation[list[OutputSpec | str]], AfterValidator(_listed)]
Encoding: TypeAlias = Annotated[Literal["b64"] | None, Field(description="`b64` puts the reply's data in base64")]


class OpRequest(Model):
    """One op's operands, as a list or by name."""

    inputs: Operands = Field(default_factory=list)
    attrs: Attrs | None = None
    outputs: Outputs | None = None
    encoding: Encoding = None


class NodeSpec(Model):
    """One op in a graph. Among its inputs a string is a name, and anything else a tensor."""

    name: Annotated[str, Field(min_length=1, max_length=256)]
    op: str
    inputs: Operands = Field(default_factory=list)
    attrs: Attrs | None = None


class RunRequest(Model):
    """A computation over named inputs: either `expr`, or `nodes` with `outputs`."""

    inputs: NamedInputs = Field(default_factory=dict)
    expr: str | None = None
    nodes: Annotated[SkipValidation[list[NodeSpec]], AfterValidator(_listed)] | None = None
    outputs: Outputs | None = None
    encoding: Encoding = None
