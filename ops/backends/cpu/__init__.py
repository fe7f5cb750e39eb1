"""The tuned back end: compiled SIMD loops on a pool of threads, with NumPy for what is small or not compiled yet."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from tensorops.ops.backends import Executable, StepFunction, link, reference
from tensorops.ops.backends.cpu.chains import Chain
from tensorops.ops.backends.cpu.coordinates import coordinates
from tensorops.ops.backends.cpu.kernel_cache import Kernels
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.cpu.reductions import Reduction
from tensorops.ops.backends.cpu.specs import COMMON
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.planning.plan import Plan, Step
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits

SMALL = 2048
"""Under this many elements, NumPy has finished before a kernel's arguments are packed."""


class CpuBackend:
    def __init__(self, threads: Threads, kernels: Kernels) -> None:
        self.threads = threads
        self.kernels = kernels

    def compile(self, plan: Plan) -> Executable:
        implement = cache(partial(self._implement, limits=plan.limits))
        linked = link(plan, implement)
        is_one_step = len(plan.steps) == len(plan.outputs) == 1 and plan.outputs[0].size >= SMALL
        if is_one_step and isinstance(chain := implement(plan.steps[0]), Chain):
            return _directly(chain, linked)
        return linked

    def warm_up(self) -> None:
        self.kernels.load_all(COMMON)

    def _implement(self, step: Step, limits: Limits) -> StepFunction:
        primitive, params = step.result.primitive, step.result.params
        if primitive is Structural.NONZERO and step.operands[0].size >= SMALL:
            return partial(coordinates, **params, limits=limits, kernels=self.kernels, threads=self.threads.count)
        if step.formula is None or step.mapped.size < SMALL:
            return reference.implement(step, limits)
        chain = Chain(step, self.kernels, self.threads)
        return Reduction(step, chain) if primitive is Structural.REDUCE else chain


def _directly(chain: Chain, linked: Executable) -> Executable:
    """A plan that is one compiled loop has no intermediates to track, and no NumPy warnings to silence."""
    constants: list[Any] = [operand.params.get("array") for operand in chain.operands]
    names = [operand.params.get("name") for operand in chain.operands]

    def run(given: Mapping[Any, Any]) -> list[Array]:
        return [chain.whole(*map(given.get, names, constants))] if chain.whole else linked(given)

    return run
