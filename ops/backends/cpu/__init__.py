"""The tuned back end: compiled vector loops on a team of threads, with NumPy for what is small or not compiled yet."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorops.ops import reference
from tensorops.ops.backends import Executable, StepFunction, link
from tensorops.ops.backends.cpu import routines, unfused
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.fused import Fused, Scheduled
from tensorops.ops.backends.cpu.kernel_cache import KernelCache, begin_call
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.parallel import team
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.reference import unfused as in_numpy
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import EXACT, Structural
from tensorops.ops.ir.shapes import row_major
from tensorops.ops.ir.value import Value
from tensorops.ops.planning import summation
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import Limits


class CpuBackend:
    def __init__(self, threads: Threads, kernels: KernelCache) -> None:
        self.kernels, self._runtime = kernels, Runtime(kernels, threads)
        self._primitives = unfused.Primitives(self._runtime)

    def compile(self, plan: Plan) -> Executable:
        functions = [self.implement(step, plan.limits) for step in plan.steps]
        if len(functions) == 1 and isinstance(functions[0], _Tiers) and plan.steps[0].results == plan.outputs:
            return _directly(plan.steps[0], functions[0])
        linked = link(plan, functions)

        def run(given: Mapping[str | int, Array]) -> list[Array]:
            begin_call()
            return linked(given)

        return run

    def implement(self, step: Step, limits: Limits) -> StepFunction:
        result = step.results[0]
        if step.group is None:
            return in_numpy(step, partial(routines.function, limits=limits, runtime=self._runtime))
        if step.size < unfused.SMALL and result.primitive in EXACT and step.operands == result.operands:
            return in_numpy(step, partial(reference.function, limits=limits))
        return _Tiers(step, self._runtime, self._primitives)

    def warm_up(self) -> None:
        self.kernels.load_all(self.common_specs())

    def common_specs(self) -> Iterator[Spec]:
        """The kernels that a graph needs to be quick the first time that it is seen."""
        target = self.kernels.target
        scheduled = [unfused.common_kernel(signature, target) for signature in sorted(unfused.COMMON)]
        for dtype in (DType.FLOAT32, DType.FLOAT64):
            for shape, axis in (((64, 1024), 1), ((64, 1024), 0), ((1024, 3), 0)):
                x = Value(Structural.INPUT, (), dtype, shape)
                step = unfused.alone(summation.in_order(prim.reduced("add", x, (axis,))))
                scheduled.append(Scheduled.of(step, [row_major(shape, dtype.itemsize)], target))
        yield from (each.spec for each in scheduled if each)
        yield from (*routines.COMMON, *team.SPECS)


class _Tiers:
    """A step's kernel once that is compiled, and until then its primitives one by one."""

    def __init__(self, step: Step, runtime: Runtime, primitives: unfused.Primitives) -> None:
        self.compiled = Fused(step, runtime).run
        self._prepare = partial(unfused.in_tiles, step, primitives, runtime.threads)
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
