"""The request of `/v1/programs/{name}/diff`."""

from typing import Annotated, Self

from pydantic import Field, SkipValidation, model_validator

from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.inputs import ProgramName
from tensorops.schemas.requests import NamedInputs, Operands
from tensorops.schemas.seeds import Seeded


class DiffRequest(Seeded):
    """A program's inputs, and what to hold its tensors to: another program, or a device's values."""

    inputs: Operands = Field(default_factory=list)
    against: Annotated[ProgramName | None, Field(description="Another stored program, in any format")] = None
    observed: Annotated[NamedInputs | None, Field(description="Values for any of this program's tensors")] = None
    tolerance: SkipValidation[Tolerance | None] = None

    @model_validator(mode="after")
    def _one_other_side(self) -> Self:
        if (self.against is None) == (self.observed is None):
            raise ValueError("give either against or observed")
        return self
