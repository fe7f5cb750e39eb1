"""The `Departure` record, and the predicates on a call that departures are declared with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorops.schemas.dtypes import Array, DType, dtypes
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.tensors import Tensor


class TracedCall(NamedTuple):
    """One op's operands and attrs, with the result or the error that its dialect gives."""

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


Predicate: TypeAlias = Callable[[TracedCall], Any]


class Departure(NamedTuple):
    """One way in which a real runtime does not do what its dialect's rules say."""

    ops: Sequence[str]
    text: str
    when: Predicate
    """Whether a call with these dtypes, shapes and attrs can trigger it."""
    at: Predicate | None = None
    """Which elements of the result it can change. `None` if it changes acceptance, or the result's dtype or shape."""
    given: Predicate | None = None
    """For a departure that changes whether the call is accepted: which values trigger it."""
    kernels: str | None = None
    """The runtime's kernel set that has it, or `None` for all."""

    @property
    def depends_on_values(self) -> bool:
        return bool(self.at or self.given)


def named(dialect: str, names: str) -> list[str]:
    return [f"{dialect}.{name}" for name in names.split()]


def accepted(names: str = "") -> Predicate:
    """The call is accepted, and its dtype is among these, if any are named."""
    among = dtypes(names)
    return lambda call: call.code is None and (not among or call.dtype in among)


def accepted_floats(call: TracedCall) -> bool:
    return call.code is None and call.operands[0].dtype.is_float


def refused_for(names: str) -> Predicate:
    """The call is refused because its values all have one of these dtypes."""
    among = dtypes(names)
    return lambda call: (
        call.code == "dtype_unsupported"
        and call.dtype in among
        and all(operand.dtype is call.dtype for operand in call.operands[-2:])
    )


def has_empty_operand(call: TracedCall) -> bool:
    return any(0 in operand.shape for operand in call.operands)


def is_subnormal(x: Array) -> Array:
    return np.asarray((x != 0) & (abs(x) < np.finfo(x.dtype).tiny))


def lowest_over_minus_one(call: TracedCall) -> Array:
    return np.asarray((call.x == call.dtype.bounds[0]) & (call.y == -1))


def nan_results(call: TracedCall) -> Array:
    return np.asarray(np.isnan(call.result))


def zero_results(call: TracedCall) -> Array:
    return np.asarray(call.result == 0)
