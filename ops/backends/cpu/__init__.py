"""The tuned back end: compiled SIMD loops on a pool of threads, with NumPy for what is small or not compiled yet."""

from functools import partial

from tensorops.ops.backends import Executable, StepFunction, link, reference
from tensorops.ops.backends.cpu.chains import Chain
from tensorops.ops.backends.cpu.coordinates import coordinates
from tensorops.ops.backends.cpu.kernels import Kernels
from tensorops.ops.backends.cpu.reductions import Reduction
from tensorops.ops.backends.cpu.specs import COMMON
from tensorops.ops.backends.cpu.threads import Threads
from tensorops.ops.plan import Plan, Step
from tensorops.ops.primitives import Structural
from tensorops.schemas.limits import Limits

SMALL = 2048
"""Under this many elements, NumPy has finished before a kernel's arguments are packed."""


class CpuBackend:
    def __init__(self, threads: Threads, kernels: Kernels) -> None:
        self.threads = threads
        self.kernels = kernels

    def compile(self, plan: Plan) -> Executable:
        return link(plan, partial(self._implement, limits=plan.limits))

    def warm_up(self) -> None:
        self.kernels.load_all(COMMON)

    def _implement(self, step: Step, limits: Limits) -> StepFunction:
        primitive, params = step.result.primitive, step.result.params
        if primitive is Structural.NONZERO and step.operands[0].size >= SMALL:
            return partial(coordinates, **params, limits=limits, kernels=self.kernels, threads=self.threads)
        if step.formula is None or step.mapped.size < SMALL:
            return reference.implement(step, limits)
        chain = Chain(step, self.kernels, self.threads)
        return Reduction(step, chain) if primitive is Structural.REDUCE else chain
