"""A loop whose body is all kernels: one native call repeats its commands, and moves its slots on between iterations."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from tensorops.ops.backends import Executable
from tensorops.ops.backends.cpu.codegen.builder import Function
from tensorops.ops.backends.cpu.command_list import CommandList
from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.frames import address
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.parallel.work_stealing import CALL_WORDS, is_cancelled
from tensorops.ops.backends.cpu.tiers import Linker, patience_for
from tensorops.ops.backends.loops import Progress, one_at_a_time
from tensorops.ops.ir.loops import Loop
from tensorops.ops.planning.plan import Plan
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array

_WORK_PER_ITERATION = 2**12  # when Python drives it
_TRUE = np.ones((), bool)


def repeat_commands(f: Function) -> None:
    """The frame holds the address of `run_commands` and of its frame, and then the words that are read below.

    A move is two slots and a step. They trade addresses, and the first then adds the step.
    """
    run_commands, call, left, condition, moves, end_of_moves = f.words(6)
    slots = call + 8 * CALL_WORDS
    for leave in f.forever():
        f.call_kernel(run_commands, call, f.start, f.stop, f.scratch)
        f.store(left, remaining := f.load(left) - 1)
        goes_on = f.load(f.load(slots + 8 * condition), "i8").ne(0)
        for move in f.range(moves, end_of_moves, 24):
            first, second, step = f.words_at(move, 3)
            one, other = f.load(slots + 8 * first), f.load(slots + 8 * second)
            f.store(slots + 8 * second, one)
            f.store(slots + 8 * first, other + step)
        leave(remaining.eq(0) | ~goes_on)
        leave(is_cancelled(call, f.scratch))


SPEC = Spec(repeat_commands)


class Repeater:
    """An `Advance`. Python drives the iterations until the kernels are compiled, or if the body needs NumPy."""

    def __init__(
        self, loop: Loop, plan: Plan, body: Executable, linker_for: Callable[[], Linker], runtime: Runtime
    ) -> None:
        self._loop, self._plan, self._linker_for, self._runtime = loop, plan, linker_for, runtime
        self._in_python, self._waited = one_at_a_time(loop, body), 0
        self._native: tuple[CommandList, Compiled] | None = None

    @cached_property
    def _linker(self) -> Linker:
        return self._linker_for()

    def __call__(self, most: int, operands: Sequence[Array]) -> Progress:
        if not self._native and self._plan.memory and self._linker.is_native:
            self._waited += 1
            if self._waited.bit_count() == 1 or self._waited % 64 == 0:
                self._link(min(most, 2**20) * (self._plan.work + _WORK_PER_ITERATION))
        return self._repeat(*self._native, most, operands) if self._native else self._in_python(most, operands)

    def _link(self, work: int) -> None:
        kernels, patience = self._runtime.kernels, patience_for(self._plan._replace(work=work))
        kernels.get(SPEC, work, is_common=True)
        if (commands := self._linker.link(work, patience)) and kernels.wait_for([SPEC], patience):
            kernel = kernels.get(SPEC, work, is_common=True)
            self._native = (commands, kernel) if kernel else None

    def _repeat(self, commands: CommandList, kernel: Compiled, most: int, operands: Sequence[Array]) -> Progress:
        loop, plan, slots = self._loop, self._plan, commands.slots
        stacked = range(loop.carried, loop.carried + len(loop.rows))
        inputs = {
            n: np.array(each, order="C", copy=True if n < loop.carried else None) for n, each in enumerate(operands)
        }
        outputs = [
            buffers.empty((most, *each.shape) if n in stacked else each.shape, each.dtype.numpy)
            for n, each in enumerate(plan.outputs)
        ]
        # After the body's own slots come one for each operand, in case it is not read, and the condition of none.
        arrays = [*commands.first_slots(), *[_TRUE] * (len(slots) + len(operands) + 1)]
        reads = {n: len(arrays) - 2 - n for n in inputs} | {leaf.params["name"]: slots[leaf] for leaf in plan.inputs}
        writes = [slots[each] for each in plan.outputs]
        for slot, array in [*zip(reads.values(), inputs.values(), strict=True), *zip(writes, outputs, strict=True)]:
            arrays[slot] = array
        rows = [reads[n] for n in range(loop.carried, loop.carried + loop.scanned)] + [writes[n] for n in stacked]
        moves = [(reads[n], writes[n], 0) for n in range(loop.carried)]
        moves += [(slot, slot, arrays[slot][:1].nbytes) for slot in rows]
        left, table = np.array(most, np.int64), np.array(moves, np.int64)
        condition = writes[-1] if loop.has_condition else len(arrays) - 1
        commands.repeat(kernel, most, arrays, address(left), condition, address(table), address(table) + table.nbytes)
        done = most - int(left)
        carried = [outputs[n] if done % 2 else inputs[n] for n in range(loop.carried)]
        return Progress(done, carried, [outputs[n][:done] for n in stacked], bool(arrays[condition].any()))
