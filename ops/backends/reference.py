"""The reference back end: plain NumPy, one primitive at a time. It takes no notice of how a step was fused."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorops.ops import reference
from tensorops.ops.backends import Executable, StepFunction, link
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import VIEWS, Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN


class ReferenceBackend:
    def compile(self, plan: Plan) -> Executable:
        return link(plan, [self.implement(step, plan.limits) for step in plan.steps])

    def implement(self, step: Step, limits: Limits) -> StepFunction:
        return unfused(step, partial(reference.function, limits=limits))

    def warm_up(self) -> None:
        """There is nothing to compile."""


def unfused(step: Step, function_for: Callable[[Value], Callable[..., Array]]) -> StepFunction:
    """A step as one whole-array function after another."""
    result = step.results[0]
    if step.is_view:
        view = function_for(result)
        return lambda x: (view(x),)
    if not result.size and UNKNOWN not in result.shape:
        return lambda *operands: (np.empty(result.shape, result.dtype.numpy),)
    if step.group is None or (step.operands == result.operands and result.primitive not in VIEWS):
        function = function_for(result)
        return lambda *operands: (np.asarray(function(*operands), order="C"),)
    run = evaluator(step.results, step.operands, function_for)
    copies = [True if each.primitive in VIEWS else None for each in step.results]
    return lambda *operands: [
        np.array(array, order="C", copy=copy) for array, copy in zip(run(*operands), copies, strict=True)
    ]


def evaluator(
    results: Sequence[Value], given: Sequence[Value], function_for: Callable[[Value], Callable[..., Array]]
) -> Callable[..., list[Array]]:
    """A function from the arrays of some values to those of others, which drops each array after its last use."""
    program, needed_later = [], set(results)
    for value in reversed(in_dependency_order(results, set(given))):
        program.append((value, _leaf(value) or function_for(value), set(value.operands) - needed_later))
        needed_later.update(value.operands)
    program.reverse()

    def evaluate(*operands: Array) -> list[Array]:
        arrays = dict(zip(given, operands, strict=True))
        for value, function, finished in program:
            checkpoint()
            arrays[value] = np.asarray(function(*[arrays[operand] for operand in value.operands]))
            for operand in finished:
                del arrays[operand]
        return [arrays[result] for result in results]

    return evaluate


def _leaf(value: Value) -> Callable[[], Array] | None:
    return (lambda: value.params["array"]) if value.primitive is Structural.CONSTANT else None
