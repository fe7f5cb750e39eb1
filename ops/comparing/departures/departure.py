"""How a departure is declared, and the tests on a call that its declaration is written in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.tensors import Tensor


class Seen(NamedTuple):
    """A call, and what the dialect's rules make of it."""

    operands: Sequence[Tensor]
    attrs: Mapping[str, Any]
    outcome: Tensor | TensorOpsError

    @property
    def dtype(self) -> DType:
        """The last operand's, which is never a select's condition."""
        return self.operands[-1].dtype

    @property
    def code(self) -> str | None:
        return self.outcome.code if isinstance(self.outcome, TensorOpsError) else None

    @property
    def has_values(self) -> bool:
        tensors = [each for each in (*self.operands, self.outcome) if isinstance(each, Tensor)]
        return all(tensor.array is not None for tensor in tensors)

    @property
    def x(self) -> Array:
        return self.operands[0].values

    @property
    def y(self) -> Array:
        return self.operands[1].values

    @property
    def result(self) -> Array:
        if isinstance(self.outcome, TensorOpsError):
            raise ValueError("a refused call has no result")
        return self.outcome.values


Test: TypeAlias = Callable[[Seen], Any]


class Departure(NamedTuple):
    """One way in which a real runtime does not do what its dialect's rules say."""

    ops: Sequence[str]
    text: str
    when: Test
    """Whether a call with these dtypes, shapes and attrs can meet it."""
    at: Test | None = None
    """Which elements of the result it can change. `None` if it changes acceptance, or the result's dtype or shape."""
    given: Test | None = None
    """For one that changes acceptance: which values bring it about."""
    kernels: str | None = None
    """Which of the runtime's sets of kernels has it, if not all."""

    @property
    def depends_on_values(self) -> bool:
        return bool(self.at or self.given)


def named(dialect: str, names: str) -> list[str]:
    return [f"{dialect}.{name}" for name in names.split()]


def accepted(names: str = "") -> Test:
    """The call is accepted, and its dtype is among these, if any are named."""
    among = dtypes(names)
    return lambda seen: seen.code is None and (not among or seen.dtype in among)


def accepted_floats(seen: Seen) -> bool:
    return seen.code is None and seen.operands[0].dtype.is_float


def refused_for(names: str) -> Test:
    """The call is refused because its values all have one of these dtypes."""
    among = dtypes(names)
    return lambda seen: (
        seen.code == "dtype_unsupported"
        and seen.dtype in among
        and all(operand.dtype is seen.dtype for operand in seen.operands[-2:])
    )


def has_empty_operand(seen: Seen) -> bool:
    return any(0 in operand.shape for operand in seen.operands)


def is_subnormal(x: Array) -> Array:
    return np.asarray((x != 0) & (abs(x) < np.finfo(x.dtype).tiny))


def lowest_over_minus_one(seen: Seen) -> Array:
    return np.asarray((seen.x == seen.dtype.bounds[0]) & (seen.y == -1))


def nan_results(seen: Seen) -> Array:
    return np.asarray(np.isnan(seen.result))


def zero_results(seen: Seen) -> Array:
    return np.asarray(seen.result == 0)
