"""Back ends turn a plan into something that runs. None of them knows which dialect it serves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from tensorops.ops.backends.weights import Weights
from tensorops.ops.ir.symbolic import Symbols
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits

Executable: TypeAlias = Callable[[Mapping[str | int, Array]], list[Array]]
"""Takes the inputs by name, and gives the plan's outputs."""

SymbolicExecutable: TypeAlias = Callable[[Sequence[int]], Executable | None]
"""Takes the variables of a plan's symbols. It gives `None` while its kernels are not compiled."""

StepFunction: TypeAlias = Callable[..., Sequence[Array]]
"""Takes a step's operands, and gives its results: new and contiguous, unless the step is a view."""


class Backend(Protocol):
    def compile(self, plan: Plan, weights: Weights | None = None) -> Executable:
        """Prepare a plan. This is quick: it never waits for a compiler."""

    def warm_up(self) -> None:
        """Block until the common ops run at full speed."""


class HostBackend(Backend, Protocol):
    def compile_symbolic(self, plan: Plan, symbols: Symbols, weights: Weights | None) -> SymbolicExecutable | None:
        """`None` if the plan can run only with fixed sizes. Any guards of its own are recorded when this returns."""

    def implement(self, step: Step, limits: Limits) -> StepFunction:
        """Prepare one step, for a plan whose other steps may run elsewhere."""
