"""The reference back end: plain NumPy, one primitive at a time. It takes no notice of how a step was fused."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from tensorops.ops import profiling, reference
from tensorops.ops.backends import Executable, StepFunction, loops
from tensorops.ops.backends.tiles import in_tiles, needs_tiles
from tensorops.ops.backends.weights import Weights
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.primitives import VIEWS
from tensorops.ops.ir.symbolic import Symbols
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan, plan_body
from tensorops.ops.planning.products import im2col_views
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN


class ReferenceBackend:
    def compile(self, plan: Plan, weights: Weights | None = None) -> Executable:
        return interpreter(plan, partial(self.implement, limits=plan.limits))

    def compile_symbolic(self, plan: Plan, symbols: Symbols, weights: Weights | None) -> None:
        """It takes only fixed sizes."""

    def implement(self, step: Step, limits: Limits) -> StepFunction:
        if loop := step.results[0].params.get("loop"):
            body = self.compile(plan) if (plan := plan_body(loop, limits, False)) else loop.body
            return partial(loops.run, loop, loops.one_at_a_time(loop, body), limits)
        function_for = partial(reference.function, limits=limits)
        if step.group and im2col_views(step.values()) and needs_tiles(step):  # NumPy has to lay those out.
            return in_tiles(step, function_for, lambda fill, boxes: [*map(fill, boxes)])
        return unfused(step, function_for)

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
    run = reference.evaluator(step.results, step.operands, function_for)
    copies = [True if each.primitive in VIEWS else None for each in step.results]
    return lambda *operands: [
        np.array(array, order="C", copy=copy) for array, copy in zip(run(*operands), copies, strict=True)
    ]


def interpreter(plan: Plan, implement: Callable[[Step], StepFunction]) -> Executable:
    """Run one function for each step, and drop every array after its last use."""
    inputs = {leaf: leaf.params["name"] for leaf in plan.inputs}
    constants = {leaf: reference.evaluate(leaf) for leaf in plan.leaves if leaf not in inputs}
    program = [(implement(step), step) for step in plan.steps]

    @np.errstate(all="ignore")
    def run(given: Mapping[str | int, Array]) -> list[Array]:
        arrays = constants | {leaf: given[name] for leaf, name in inputs.items()}
        profile = profiling.current.get()
        for function, step in program:
            check_cancelled()
            operands = [arrays[operand] for operand in step.operands]
            made = profile.timed(step, function, *operands) if profile else function(*operands)
            arrays.update(zip(step.results, made))  # noqa: B905 (slower)
            del operands, made
            for value in step.frees:
                del arrays[value]
        return [arrays[output] for output in plan.outputs]

    return run
