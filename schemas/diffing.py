"""The request of `/v1/programs/{name}/diff`."""

from typing import Annotated, Self

from pydantic import Field, SkipValidation, model_validator

from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.inputs import ProgramName
from tensorops.schemas.requests import NamedInputs, Operands
from tensorops.schemas.seeds import Seeded

MOST_SAMPLES = 2**14
MOST_DB = 200.0
"""The ratio that stands for no noise at all. Its negative stands for nothing but noise."""


class DiffTolerance(Tolerance):
    """An element passes by `ulps`, or by `atol + rtol * |expected|`."""

    min_sqnr_db: Annotated[
        float | None,
        Field(gt=-MOST_DB, le=MOST_DB, description="If given, the sides agree when each output has this ratio or more"),
    ] = None


class DiffRequest(Seeded):
    """A program's inputs, and what to hold its tensors to: another program, or a device's values."""

    inputs: Operands = Field(default_factory=list)
    samples: Annotated[
        Annotated[list[Operands], Field(min_length=1, fail_fast=True)] | None,
        Field(description="In place of `inputs`, several. The figures add up over them"),
    ] = None
    against: Annotated[ProgramName | None, Field(description="Another stored program, in any format")] = None
    observed: Annotated[NamedInputs | None, Field(description="Values for any of this program's tensors")] = None
    tolerance: SkipValidation[DiffTolerance | None] = None

    @model_validator(mode="after")
    def _one_other_side(self) -> Self:
        if (self.against is None) == (self.observed is None):
            raise ValueError("give either against or observed")
        if self.samples and (self.inputs or self.observed is not None):
            raise ValueError("samples go in place of inputs, and only with against")
        return self
