"""Scheduling a plan: each step becomes a command, or else a call to Python if only NumPy has it."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from tensorops.ops.backends.cpu import products
from tensorops.ops.backends.cpu.codegen.elementwise import can_compile
from tensorops.ops.backends.cpu.frames import address
from tensorops.ops.backends.cpu.launch import Command, Pointer
from tensorops.ops.backends.cpu.schedule import schedule
from tensorops.ops.backends.cpu.target import Target
from tensorops.ops.backends.weights import Preparation
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.shapes import row_major
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.kernel import Apply, Kernel
from tensorops.ops.planning.memory import Memory
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.tensors import Shape

SIZES, ARENA, FIRST_INPUT = range(3)
"""A call's slots. After the inputs come the outputs that kernels write, and then the arrays that NumPy makes."""

_LONGEST_LINE = 2**31 - 1


class Location(NamedTuple):
    pointer: Pointer
    strides: Shape


class Commands:
    """For one layout of the plan's inputs. Its sizes may be symbolic."""

    def __init__(
        self, plan: Plan, memory: Memory, strides: Sequence[Shape], target: Target, threads: int, *, packs: bool
    ) -> None:
        """It `packs` ahead the constants that products multiply by, if there is a program to keep them."""
        self.plan, self.memory, self._target, self._threads = plan, memory, target, threads
        self.outputs = [output for output in plan.outputs if output in memory.places]
        steps = [step for step in plan.steps if step.group or step.results[0] not in memory.places]
        made = [result for step in steps for result in step.results if result not in memory.places]
        self.slots = dict(zip([*plan.inputs, *self.outputs, *made], count(FIRST_INPUT), strict=False))
        self._strides = dict(zip(plan.inputs, strides, strict=True))
        self.sizes: list[int] = []
        """The elements of the leaves that hold symbolic sizes, which a call finds in its first slot."""
        self._first_size: dict[Value, int] = {}
        for leaf in (leaf for leaf in plan.leaves if leaf.primitive is Structural.SIZES):
            self._first_size[leaf] = len(self.sizes)
            self.sizes += leaf.params["sizes"]
        self._leaves = set(plan.leaves)
        self._weights = self._leaves.difference(plan.inputs, self._first_size) if packs else set()
        self.by_step = {step: self._command(step) for step in steps}
        """There is no command for a step that Python runs."""

    def locate(self, value: Value) -> Location:
        dense = row_major(value.shape, value.dtype.itemsize)
        if place := self.memory.places.get(value):
            return Location(Pointer(self.slots[place.output] if place.output else ARENA, place.offset), place.strides)
        if value in self.slots:
            return Location(Pointer(self.slots[value]), self._strides.get(value, dense))
        if value in self._first_size:
            return Location(Pointer(SIZES, 8 * self._first_size[value]), row_major(value.shape, 8))
        if value.primitive is Structural.CONSTANT:
            return Location(Pointer(None, address(value.params["array"])), value.params["array"].strides)
        return Location(Pointer(Preparation(value)), dense)

    def _command(self, step: Step) -> Command | None:
        if not (
            step.group and step.results[0] in self.memory.places and self._can_compile(step, kernel := step.kernel())
        ):
            return None
        locations = [*map(self.locate, (*step.operands, *step.results))]
        if not (head := step.group.head):
            pointers, strides = zip(*locations, strict=True)
            arrays = [each.array for each in kernel.addresses]
            return schedule(kernel.body, arrays, kernel.layout(strides), self._target).command(pointers)
        product, b = head.product.value, head.factors[1].value
        locations.append(Location(Pointer(None), row_major(product.shape, product.dtype.itemsize)))
        is_weight = b in self._weights and b is product.operands[1]
        if packing := products.packing_of(product, self._target) if is_weight else None:
            *others, last = kernel.addresses
            kernel = kernel._replace(addresses=(*others, last._replace(array=len(locations))))
            locations.append(Location(Pointer(Preparation(b, packing)), packing.strides))
        pointers, strides = zip(*locations, strict=True)
        layout = kernel.layout(strides)
        command = products.command(kernel, layout, pointers, product, packing, self._target, self._threads)
        return command if b in self._leaves else command._replace(sharing=None)

    def _can_compile(self, step: Step, kernel: Kernel) -> bool:
        instructions, head = kernel.body.instructions, step.group and step.group.head
        if head and not products.can_compile(head.product.value, self._target):
            return False
        return all(value.line_length <= _LONGEST_LINE for value in step.values() if "how" in value.params) and all(
            can_compile(each.primitive, instructions[each.registers[-1]].dtype, each.dtype, self._target)
            for each in instructions
            if isinstance(each, Apply)
        )
