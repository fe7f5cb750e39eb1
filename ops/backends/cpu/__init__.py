"""The tuned back end: compiled vector loops on a team of threads, with NumPy for what is small or not compiled yet."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorops.ops import reference
from tensorops.ops.backends import Executable, StepFunction, link
from tensorops.ops.backends.cpu import primitives, routines
from tensorops.ops.backends.cpu.fused import Fused
from tensorops.ops.backends.cpu.kernel_cache import KernelCache, begin_call
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.parallel import team
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.cpu.unfused import Unfused
from tensorops.ops.backends.reference import unfused as in_numpy
from tensorops.ops.ir.primitives import EXACT, Structural
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits

_WORTH_SHARING = 8  # steps


class CpuBackend:
    def __init__(self, threads: Threads, kernels: KernelCache, *, is_repeatable: bool = False) -> None:
        self.kernels, self._runtime = kernels, Runtime(kernels, threads, is_repeatable=is_repeatable)
        self._unfused = Unfused(self._runtime)

    def compile(self, plan: Plan) -> Executable:
        functions = self._functions(plan)
        if len(functions) == 1 and isinstance(functions[0], _Tiers) and plan.steps[0].results == plan.outputs:
            return _directly(plan.steps[0], functions[0])
        linked = link(plan, functions)

        def run(given: Mapping[str | int, Array]) -> list[Array]:
            begin_call()
            return linked(given)

        return run

    def _functions(self, plan: Plan) -> list[StepFunction]:
        """Steps that are alike share one function, and so are scheduled only once."""
        if len(plan.steps) < _WORTH_SHARING:
            return [self.implement(step, plan.limits, plan.work) for step in plan.steps]
        shared: dict[Hashable, StepFunction] = {}
        keys = [step if step.results[0].primitive is Structural.GUARD else step.signature() for step in plan.steps]
        for key, step in zip(keys, plan.steps, strict=True):
            if key not in shared:
                shared[key] = self.implement(step, plan.limits, plan.work)
        return [shared[key] for key in keys]

    def implement(self, step: Step, limits: Limits, plan_work: int = 0) -> StepFunction:
        result = step.results[0]
        if step.group is None:
            return in_numpy(step, partial(routines.function, limits=limits, runtime=self._runtime))
        if step.size < primitives.SMALL and result.primitive in EXACT and step.operands == result.operands:
            return in_numpy(step, partial(reference.function, limits=limits))
        return _Tiers(Fused(step, self._runtime, plan_work), partial(self._unfused.implement, step))

    def warm_up(self) -> None:
        """Load the kernels that a graph needs to be quick the first time that it is seen."""
        self.kernels.load_all([*primitives.common_specs(self.kernels.target), *routines.COMMON, *team.SPECS])


class _Tiers:
    """A step's kernel once that is compiled, and until then its primitives one by one."""

    def __init__(self, fused: Fused, prepare_unfused: Callable[[], StepFunction]) -> None:
        self.compiled, self._prepare = fused.run, prepare_unfused
        self._unfused: StepFunction | None = None

    def __call__(self, *operands: Array) -> Sequence[Array]:
        return self.compiled(*operands) or self.unfused(*operands)

    @np.errstate(all="ignore")
    def unfused(self, *operands: Array) -> list[Array]:
        self._unfused = self._unfused or self._prepare()
        return list(self._unfused(*operands))


def _directly(step: Step, tiers: _Tiers) -> Executable:
    """A plan that is one kernel has no intermediates to track, and no NumPy warnings to silence."""
    constants: list[Any] = [operand.params.get("array") for operand in step.operands]
    names = [operand.params.get("name") for operand in step.operands]

    def run(given: Mapping[Any, Any]) -> list[Array]:
        begin_call()
        operands = [*map(given.get, names, constants)]
        return tiers.compiled(*operands) or tiers.unfused(*operands)

    return run
