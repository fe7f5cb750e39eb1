"""When a plan stops being interpreted and becomes a command list."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from math import inf

from tensorops.ops.backends import Executable, StepFunction
from tensorops.ops.backends.cpu.command_list import CommandList
from tensorops.ops.backends.cpu.commands import Commands
from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.parallel import team
from tensorops.ops.backends.weights import Weights
from tensorops.ops.ir.shapes import row_major
from tensorops.ops.ir.symbolic import Symbols, hint
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape

PATIENCE = 0.04
"""The seconds that a call with much work may spend waiting for the compiler."""

# In operations.
_CALL_WORK = 2**12  # what a call's own overhead is worth
_PLANNING_WORK = 2**19
_WORTH_SCHEDULING = 2**16
_WORTH_WAITING = 2**19
_MUST_WAIT = 2**24  # for a plan with products, whose interpreted convolutions would be slow

_MOST_LAYOUTS = 8

_always_waits = ContextVar("always_waits", default=False)


@contextmanager
def waiting_for_kernels() -> Iterator[None]:
    """For a warm-up: the plans that are made meanwhile are compiled at their first call, however small they are."""
    token = _always_waits.set(True)
    try:
        yield
    finally:
        _always_waits.reset(token)


class Linker:
    """Makes a plan's command list for one layout of its inputs, as soon as all its kernels are compiled."""

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        on_host: Callable[[Step], StepFunction],
        weights: Weights | None = None,
        *,
        strides: Sequence[Shape] | None = None,
        symbols: Symbols | None = None,
        is_common: bool = False,
    ) -> None:
        assert plan.memory is not None
        self._runtime, self._on_host, self._symbols, self._is_common = runtime, on_host, symbols, is_common
        self._weights = weights or Weights()
        strides = [row_major(each.shape, each.dtype.itemsize) for each in plan.inputs] if strides is None else strides
        target, threads = runtime.kernels.target, runtime.threads.count
        self._commands = commands = Commands(plan, plan.memory, strides, target, threads, packs=bool(weights))
        bases = (base for command in commands.by_step.values() if command for base in command.bases)
        self.specs = [*dict.fromkeys(base for base in bases if isinstance(base, Spec))]
        self.is_native = all(commands.by_step.values())
        """Whether no step needs Python."""
        self._kernels: dict[Spec, Compiled] = {}
        self._list: CommandList | None = None

    def link(self, work: int, patience: float) -> CommandList | None:
        """`work` counts toward compiling what is missing."""
        is_complete = self._list or self._gather(work, is_urgent=patience == inf)
        if not is_complete and patience and self._runtime.kernels.wait_for([*self.specs, *team.SPECS], patience):
            is_complete = self._gather(0, is_urgent=False)
        if is_complete and not self._list and (crew := self._runtime.team):
            self._list = CommandList(self._commands, self._kernels, crew, self._weights, self._on_host, self._symbols)
        return self._list

    def _gather(self, work: int, *, is_urgent: bool) -> bool:
        """Hold the kernels that are ready, and ask for the others. Says whether none is missing."""
        has_team = bool(self._runtime.team)
        for spec in (spec for spec in self.specs if spec not in self._kernels):
            if kernel := self._runtime.kernels.get(spec, work, is_common=self._is_common, is_urgent=is_urgent):
                self._kernels[spec] = kernel
        return has_team and len(self._kernels) == len(self.specs)

    def bind(self, variables: Sequence[int]) -> Executable | None:
        """For a plan with symbolic sizes. Each call that has to be planned anew counts toward compiling it."""
        plan = self._commands.plan
        linked = self._list or self.link(max(hint(plan.work), _PLANNING_WORK), patience_for(plan))
        return linked.bind(variables) if linked else None


def patience_for(plan: Plan) -> float:
    work, has_product = hint(plan.work), any(step.group and step.group.head for step in plan.steps)
    must_wait = _always_waits.get() or (has_product and work >= _MUST_WAIT)
    return inf if must_wait else PATIENCE * (work >= _WORTH_WAITING)


class Tiers:
    """A plan's command list once it has one, and until then an interpreter. Both give the same bits."""

    def __init__(
        self, plan: Plan, linker_for: Callable[..., Linker], interpreter: Callable[[], Executable], patience: float
    ) -> None:
        self._linker_for, self._interpreter, self._patience = linker_for, interpreter, patience
        self._names = [leaf.params["name"] for leaf in plan.inputs]
        self._work, self._spent = max(plan.work, _WORTH_SCHEDULING if patience == inf else _CALL_WORK), 0
        self._linkers: dict[tuple[Shape, ...], Linker] = {}
        self._linked: dict[tuple[Shape, ...], Executable] = {}

    def __call__(self, given: Mapping[str | int, Array]) -> list[Array]:
        strides = tuple([given[name].strides for name in self._names])
        return (self._linked.get(strides) or self._link(strides) or self._interpreted)(given)

    @cached_property
    def _interpreted(self) -> Executable:
        return self._interpreter()

    def _link(self, strides: tuple[Shape, ...]) -> Executable | None:
        self._spent += self._work
        if self._spent < _WORTH_SCHEDULING:
            return None
        if len(self._linkers) >= _MOST_LAYOUTS:
            self._linkers, self._linked = {}, {}
        linker = self._linkers.get(strides) or self._linkers.setdefault(strides, self._linker_for(strides=strides))
        spent, self._spent = self._spent, 0
        if not (linked := linker.link(spent, self._patience)):
            return None
        vars(self).pop("_interpreted", None)  # It holds its own copies of what follows from the weights.
        self._linked[strides] = executable = linked.bind()
        return executable
