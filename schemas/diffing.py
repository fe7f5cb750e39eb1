"""The bodies of `/v1/programs/{name}/diff`."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, SkipValidation, model_validator

from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.dtypes import DType
from tensorops.schemas.inputs import Model, StoredName
from tensorops.schemas.requests import NamedInputs, Operands


class DiffRequest(Model):
    """A program's inputs, and what to hold its tensors to: another program, or a device's values."""

    inputs: Operands = Field(default_factory=list)
    against: Annotated[StoredName | None, Field(description="Another stored program, in any format")] = None
    observed: Annotated[NamedInputs | None, Field(description="Values for any of this program's tensors")] = None
    tolerance: SkipValidation[Tolerance | None] = None

    @model_validator(mode="after")
    def _one_other_side(self) -> Self:
        if (self.against is None) == (self.observed is None):
            raise ValueError("give either against or observed")
        return self


class Place(BaseModel):
    """One element that differs."""

    index: list[int]
    value: Any
    other: Any


class Layer(BaseModel):
    """One node beside the other side. Without a match, nothing is said of whether it agrees."""

    node: Annotated[int, Field(description="Its index in the program's file")]
    op: str
    tensor: str
    dtype: DType
    shape: list[int]
    size: int
    matched: Annotated[str | None, Field(description="The other side's tensor")] = None
    count: Annotated[int | None, Field(description="How many elements differ")] = None
    own_count: Annotated[int | None, Field(description="How many differ when it is given the other side's inputs")] = (
        None
    )
    max_abs: int | float | None = None
    rule: Annotated[str | None, Field(description="What explains the difference, if that is known")] = None
    places: Annotated[list[Place], Field(description="The first few elements that differ")] = []
    spread: Annotated[list[int], Field(description="How many differ in each of up to 256 equal runs of elements")] = []


class DiffReply(BaseModel):
    """Each node in the file's order, and the first that differs."""

    agree: bool
    first: Layer | None
    layers: list[Layer]
