"""Running a step's kernel as compiled code."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from tensorops.ops.backends.cpu.codegen import loops
from tensorops.ops.backends.cpu.codegen.elementwise import can_compile
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.frames import STREAMED_BYTES
from tensorops.ops.backends.cpu.kernel_cache import HOT_USES, HOT_WORK
from tensorops.ops.backends.cpu.launch import Launch, Loaded, Runtime
from tensorops.ops.backends.cpu.schedule import Schedule, schedule
from tensorops.ops.backends.cpu.target import Target
from tensorops.ops.ir.shapes import row_major
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.groups import LARGEST_GROUP
from tensorops.ops.planning.kernel import Apply, Load
from tensorops.ops.planning.plan import work_of
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape

_LEAST_WORK = 2**12  # what a call's own overhead is worth, in operations
_WORTH_SCHEDULING = 2**16
_MOST_LAYOUTS = 8
_LONGEST_LINE = 2**31 - 1
_OPERATIONS_PER_BYTE = 4  # that a core does while it waits for memory

_strides = attrgetter("strides")


class Scheduled(NamedTuple):
    schedule: Schedule
    spec: Spec

    @classmethod
    def of(cls, step: Step, strides: Sequence[Shape], target: Target) -> "Scheduled | None":
        """For operands with these strides. There is none if the step is too long, or only NumPy can do it."""
        if step.group is None or step.group.weight > LARGEST_GROUP:
            return None
        kernel = step.kernel()
        instructions = kernel.body.instructions
        applied = [each for each in instructions if isinstance(each, Apply)]
        if not all(
            can_compile(each.primitive, instructions[each.registers[-1]].dtype, each.dtype, target) for each in applied
        ):
            return None
        if any(value.line_length > _LONGEST_LINE for value in step.values() if "how" in value.params):
            return None
        results = [row_major(result.shape, result.dtype.itemsize) for result in step.results]
        chosen = schedule(kernel, kernel.layout([*strides, *results]), target)
        return cls(chosen, Spec(loops.render, (chosen.nest,)))


def launch_of(loaded: Loaded, chosen: Schedule, nbytes: int) -> Launch:
    """`nbytes` is the size of the operands and results together."""
    nest, body = chosen.nest, chosen.nest.body
    moved = [
        each.dtype.itemsize for each in body.instructions if isinstance(each, Load) and nest.moves[-1][each.address]
    ]
    moved += [body.instructions[store.register].dtype.itemsize for store in body.stores]
    operations = sum(isinstance(each, Apply) for each in body.instructions) * (16 if nest.lanes == 1 else 1)
    traffic = chosen.positions * (sum(moved) + operations // _OPERATIONS_PER_BYTE)
    words, tasks = chosen.frame(streams=nbytes >= STREAMED_BYTES)
    return loaded.launch(1 + max(array or 0 for array in nest.arrays), words, tasks, traffic)


class Fused:
    """A step's shapes never change, so all but the addresses is worked out once for each layout of its operands."""

    def __init__(self, step: Step, runtime: Runtime, plan_work: int = 0) -> None:
        self._step, self._runtime = step, runtime
        self._results = [(result.shape, result.dtype.numpy) for result in step.results]
        # The small steps of a large plan are compiled with its others.
        self._work, self._spent = max(work_of(step), min(plan_work, HOT_WORK // HOT_USES), _LEAST_WORK), 0
        self._scheduled: dict[tuple[Shape, ...], Scheduled | None] = {}
        self._launches: dict[tuple[Shape, ...], Launch] = {}

    def run(self, *operands: Array) -> list[Array] | None:
        """`None` while there is no compiled kernel. Each such call counts toward getting one."""
        strides = tuple(map(_strides, operands))
        if (launch := self._launches.get(strides) or self._prepare(strides)) is None:
            return None
        results = [buffers.empty(shape, dtype) for shape, dtype in self._results]
        launch(*operands, *results)
        return results

    def _prepare(self, strides: tuple[Shape, ...]) -> Launch | None:
        self._spent += self._work
        if self._spent < _WORTH_SCHEDULING:
            return None
        step, runtime = self._step, self._runtime
        if len(self._scheduled) >= _MOST_LAYOUTS:
            self._scheduled, self._launches = {}, {}
        known = self._scheduled
        if strides not in known:
            known[strides] = Scheduled.of(step, strides, runtime.kernels.target)
        spent, self._spent = self._spent, 0
        if not (scheduled := known[strides]) or not (loaded := runtime.load(scheduled.spec, spent)):
            return None
        nbytes = sum(min(value.size, step.size) * value.dtype.itemsize for value in (*step.operands, *step.results))
        launch = self._launches[strides] = launch_of(loaded, scheduled.schedule, nbytes)
        return launch
