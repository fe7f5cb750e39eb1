"""Back ends turn a plan into something that runs. None of them knows which dialect it serves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits

Executable: TypeAlias = Callable[[Mapping[str | int, Array]], list[Array]]
"""Takes the inputs by name, and gives the plan's outputs."""

StepFunction: TypeAlias = Callable[..., Sequence[Array]]
"""Takes a step's operands, and gives its results: new and contiguous, unless the step is a view."""


class Backend(Protocol):
    def compile(self, plan: Plan) -> Executable:
        """Prepare a plan. This is quick: it never waits for a compiler."""

    def warm_up(self) -> None:
        """Block until the common ops run at full speed."""


class HostBackend(Backend, Protocol):
    def implement(self, step: Step, limits: Limits) -> StepFunction:
        """Prepare one step, for a plan whose other steps may run elsewhere."""


def link(plan: Plan, functions: Sequence[StepFunction]) -> Executable:
    """Join one function for each step into an executable, which drops every array after its last use."""
    constants = {leaf: leaf.params["array"] for leaf in plan.leaves if leaf.primitive is Structural.CONSTANT}
    inputs = [(leaf, leaf.params["name"]) for leaf in plan.leaves if leaf.primitive is Structural.INPUT]
    program = [
        (function, step.operands, step.results, step.frees)
        for function, step in zip(functions, plan.steps, strict=True)
    ]

    @np.errstate(all="ignore")
    def run(given: Mapping[str | int, Array]) -> list[Array]:
        arrays = constants.copy()
        for leaf, name in inputs:
            arrays[leaf] = given[name]
        for function, operands, results, frees in program:
            checkpoint()
            arrays.update(zip(results, function(*[arrays[operand] for operand in operands])))  # noqa: B905 (slower)
            for value in frees:
                del arrays[value]
        return [arrays[output] for output in plan.outputs]

    return run
