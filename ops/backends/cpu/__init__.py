"""The tuned back end: compiled vector loops on a team of threads, with NumPy for what is small or not compiled yet."""

from functools import partial

from tensorops.ops import reference
from tensorops.ops.backends import Executable, StepFunction, SymbolicExecutable, loops
from tensorops.ops.backends.cpu import primitives, products, routines
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.parallel import team
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.cpu.repeater import Repeater
from tensorops.ops.backends.cpu.tiers import Linker, Tiers, patience_for
from tensorops.ops.backends.reference import interpreter
from tensorops.ops.backends.reference import unfused as in_numpy
from tensorops.ops.backends.tiles import in_tiles, needs_tiles
from tensorops.ops.backends.weights import Weights
from tensorops.ops.ir.functions import definition
from tensorops.ops.ir.loops import Loop
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.symbolic import Symbols
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan, plan_body
from tensorops.schemas.limits import Limits


class CpuBackend:
    def __init__(self, threads: Threads, kernels: KernelCache) -> None:
        self.kernels, self._runtime = kernels, Runtime(kernels, threads)
        self.patience = patience_for
        """How many seconds a plan's call may wait for the compiler."""
        self._on_the_team = primitives.Primitives(self._runtime)
        self._on_one_thread = primitives.Primitives(Runtime(kernels, Threads(1)))

    def compile(self, plan: Plan, weights: Weights | None = None) -> Executable:
        implement = partial(self.implement, limits=plan.limits, weights=weights)
        interpret = partial(interpreter, plan, implement)
        if plan.memory is None:
            return interpret()
        return Tiers(plan, partial(Linker, plan, self._runtime, implement, weights), interpret, self.patience(plan))

    def compile_symbolic(self, plan: Plan, symbols: Symbols, weights: Weights | None) -> SymbolicExecutable | None:
        implement = partial(self.implement, limits=plan.limits, weights=weights)
        return Linker(plan, self._runtime, implement, weights, symbols=symbols).bind if plan.memory else None

    def implement(self, step: Step, limits: Limits, weights: Weights | None = None) -> StepFunction:
        result = step.results[0]
        if loop := result.params.get("loop"):
            if self not in loop.kept:  # Its step is implemented anew for each length.
                loop.kept[self] = self._advance(loop, limits, weights)
            return partial(loops.run, loop, loop.kept[self], limits)
        if step.group is None:
            return in_numpy(step, partial(routines.function, limits=limits, runtime=self._runtime))
        is_simple = isinstance(result.primitive, Elementwise) and not definition(result.primitive, result.dtype)
        if result.size < primitives.SMALL and is_simple and step.operands == result.operands:
            return in_numpy(step, partial(reference.function, limits=limits))
        if needs_tiles(step):
            return in_tiles(step, self._on_one_thread.function, self._runtime.threads.map)
        return in_numpy(step, self._on_the_team.function)

    def _advance(self, loop: Loop, limits: Limits, weights: Weights | None) -> loops.Advance:
        if not (plan := plan_body(loop, limits, bool(weights))):
            assert callable(loop.body)
            return loops.one_at_a_time(loop, loop.body)
        linker_for = partial(Linker, plan, self._runtime, partial(self.implement, limits=limits), weights)
        return Repeater(loop, plan, self.compile(plan, weights), linker_for, self._runtime)

    def warm_up(self) -> None:
        """Load the kernels that a graph needs to be quick the first time that it is seen."""
        self.kernels.load_all(
            [*primitives.common_specs(self._runtime), *products.COMMON, *routines.COMMON, *team.SPECS]
        )
