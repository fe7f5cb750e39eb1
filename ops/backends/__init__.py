"""Back ends turn a plan into something that runs. None of them knows which dialect it serves."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

import numpy as np

from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import VIEWS, Structural
from tensorops.ops.planning.plan import Plan, Step
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import UNKNOWN

Executable: TypeAlias = Callable[[Mapping[str | int, Array]], list[Array]]
"""Takes the inputs by name, and gives the plan's outputs."""

StepFunction: TypeAlias = Callable[..., Array]
"""Takes a step's operands, and gives its result."""


class Backend(Protocol):
    def compile(self, plan: Plan) -> Executable:
        """Prepare a plan. This is quick: it never waits for a compiler."""

    def warm_up(self) -> None:
        """Block until the common ops run at full speed."""


def link(plan: Plan, implement: Callable[[Step], StepFunction]) -> Executable:
    """Join one function for each step into an executable, which drops every array after its last use."""
    constants = {leaf: leaf.params["array"] for leaf in plan.leaves if leaf.primitive is Structural.CONSTANT}
    inputs = [(leaf, leaf.params["name"]) for leaf in plan.leaves if leaf.primitive is Structural.INPUT]
    program = [
        (_nothing(step) if _is_empty(step) else implement(step), step, step.result.primitive in VIEWS)
        for step in plan.steps
    ]

    @np.errstate(all="ignore")
    def run(given: Mapping[str | int, Array]) -> list[Array]:
        arrays = constants.copy()
        for leaf, name in inputs:
            arrays[leaf] = given[name]
        for function, (result, operands, _, frees), is_view in program:
            checkpoint()
            array = function(*[arrays[operand] for operand in operands])
            arrays[result] = array if is_view else np.asarray(array, order="C")
            for value in frees:
                del arrays[value]
        return [arrays[output] for output in plan.outputs]

    return run


def _is_empty(step: Step) -> bool:
    return step.result.size == 0 and UNKNOWN not in step.result.shape and step.result.primitive not in VIEWS


def _nothing(step: Step) -> StepFunction:
    return lambda *operands: np.empty(step.result.shape, step.result.dtype.numpy)
