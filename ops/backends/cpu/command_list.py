"""Running a plan's commands. One native call runs all that lie between two steps that only NumPy has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops import profiling
from tensorops.ops.backends import Executable, StepFunction
from tensorops.ops.backends.cpu.commands import Commands
from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.frames import address
from tensorops.ops.backends.cpu.launch import Command
from tensorops.ops.backends.cpu.parallel.batching import Shareable
from tensorops.ops.backends.cpu.parallel.team import Team
from tensorops.ops.backends.weights import Preparation, Weights
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.symbolic import Size, Symbols, hint, is_symbolic, substituted
from tensorops.ops.ir.value import Value, instantiate
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.memory import ALIGNMENT
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array
from tensorops.schemas.tensors import Shape

_BYTES = np.dtype(np.uint8)
_PAGE, _ALIASED, _WORTH_SKEWING = 4096, 256, 2**20  # bytes


class _View(NamedTuple):
    """An array within the memory of one of a call's slots."""

    slot: int
    shape: Shape
    dtype: np.dtype[Any]
    offset: int
    strides: Shape

    def of(self, arrays: Sequence[Any]) -> Array:
        return np.ndarray(self.shape, self.dtype, arrays[self.slot], self.offset, self.strides)


class _Stretch(NamedTuple):
    """Some commands, and then a step that Python runs. Its arrays are views, slots or constants."""

    start: int
    nbytes: int
    frees: list[int]
    native: list[Step]
    shareable: Shareable | None
    step: Step | None = None
    function: StepFunction | None = None
    """There is none while the step has symbolic sizes."""
    operands: tuple[Any, ...] = ()
    results: tuple[Any, ...] = ()


class CommandList:
    """It keeps its kernels and its prepared weights alive."""

    def __init__(
        self,
        commands: Commands,
        kernels: Mapping[Spec, Compiled],
        team: Team,
        weights: Weights,
        on_host: Callable[[Step], StepFunction],
        symbols: Symbols | None = None,
    ) -> None:
        self._commands, self._kernels, self._team, self._on_host = commands, kernels, team, on_host
        self.slots = commands.slots
        native = {step: command for step, command in commands.by_step.items() if command}
        bases = [base for command in native.values() for base in command.bases]
        bases += [
            commands.locate(each).pointer.base
            for step in commands.by_step
            if step not in native
            for each in step.operands
        ]
        self._prepared = weights.prepare([base for base in bases if isinstance(base, Preparation)])
        addresses: dict[object, int] = {spec: kernel.address for spec, kernel in kernels.items()}
        addresses.update({preparation: address(array) for preparation, array in self._prepared.items()})
        self._read_natively = {commands.slots.get(operand) for step in native for operand in step.operands}

        words, frees, start, steps = list(commands.sizes), list[int](), len(commands.sizes), list[Step]()
        self._stretches: list[_Stretch] = []

        def stretch(*on_host: Any) -> _Stretch:
            shareable = _shareable([native[step] for step in steps], addresses)
            return _Stretch(8 * start, 8 * (len(words) - start), frees, steps, shareable, *on_host)

        for step in commands.by_step:
            if step in native:
                words += native[step].encode(addresses)
                steps.append(step)
            else:
                is_fixed = not any(value.is_symbolic for value in (*step.operands, *step.values()))
                arrays = (tuple(map(self._refer_to, values)) for values in (step.operands, step.results))
                self._stretches.append(stretch(step, on_host(step) if is_fixed else None, *arrays))
                frees, start, steps = [], len(words), []
            frees += [commands.slots[value] for value in step.frees if value in commands.slots]
        self._stretches.append(stretch())
        self._traffic = sum(command.traffic for command in native.values())

        self._words = np.array([*map(hint, words)], np.int64)
        self._symbolic = np.array([place for place, word in enumerate(words) if is_symbolic(word)], np.intp)
        sizes = {size: number for number, size in enumerate(dict.fromkeys(words[place] for place in self._symbolic))}
        self._which = np.array([sizes[words[place]] for place in self._symbolic], np.intp)
        self._evaluate = symbols.evaluator(sizes) if symbols else None

    def _refer_to(self, value: Value) -> Any:
        (base, offset), strides = self._commands.locate(value)
        if value.primitive is Structural.CONSTANT:
            return value.params["array"]
        if isinstance(base, Preparation):
            return np.ndarray(value.shape, value.dtype.numpy, self._prepared[base])
        assert isinstance(base, int)
        is_whole = value in self._commands.slots and value not in self._commands.memory.places
        return base if is_whole else _View(base, value.shape, value.dtype.numpy, offset, strides)

    def bind(self, variables: Sequence[int] = ()) -> Executable:
        """For these values of the symbols' variables."""
        commands, words, evaluate = self._commands, self._words, cache(lambda size: size.at(variables))
        if self._evaluate:
            words = words.copy()
            words[self._symbolic] = np.array(self._evaluate(*variables), np.int64)[self._which]
        shape_of = cache(partial(substituted, evaluate=evaluate))
        outputs = [(shape_of(output.shape), output.dtype.numpy) for output in commands.outputs]
        arena_bytes, traffic = substituted((commands.memory.arena_bytes, self._traffic), evaluate)
        stretches = [self._bind_stretch(stretch, traffic, evaluate) for stretch in self._stretches]
        names = [leaf.params["name"] for leaf in commands.plan.inputs]
        results = [commands.slots[output] for output in commands.plan.outputs]
        unused = [words] * (len(commands.slots) - len(names) - len(outputs))
        first, team, makes_dense = address(words), self._team, bool(self._evaluate)

        def run(given: Mapping[str | int, Array]) -> list[Array]:
            inputs = [np.asarray(given[name], order="C") for name in names] if makes_dense else map(given.get, names)
            arrays: list[Any] = [words, _arena(arena_bytes) if arena_bytes else words, *inputs]
            skew = _skew(arrays[2:]) if traffic >= _WORTH_SKEWING else 0
            arrays += [_skewed(*each, skew) if skew else buffers.empty(*each) for each in outputs] + unused
            addresses, profile = [*map(address, arrays)], profiling.current.get()
            for stretch in stretches:
                if profile:
                    timings = np.zeros(len(stretch.native), np.int64)
                    team.run(first + stretch.start, stretch.nbytes, traffic, addresses, timings=address(timings))
                    profile.add(zip(stretch.native, (timings / 1e9).tolist(), strict=True))
                elif stretch.shareable:
                    team.run_in_a_batch(first + stretch.start, stretch.nbytes, traffic, addresses, stretch.shareable)
                elif stretch.nbytes:
                    team.run(first + stretch.start, stretch.nbytes, traffic, addresses)
                if stretch.step and profile:
                    profile.timed(stretch.step, self._run_on_host, stretch, arrays, addresses)
                elif stretch.step:
                    self._run_on_host(stretch, arrays, addresses)
            return [arrays[slot] for slot in results]

        return run

    def first_slots(self) -> list[Array]:
        """The sizes and a new arena, for `repeat`."""
        return [self._words, _arena(self._commands.memory.arena_bytes)]

    def repeat(self, kernel: Compiled, times: int, slots: Sequence[Array], *words: int) -> None:
        """Has a kernel repeat a list with fixed sizes that is all commands."""
        ((start, nbytes, *_),) = self._stretches
        traffic, addresses = min(times, 2**20) * self._traffic, [*map(address, slots)]
        self._team.run(address(self._words) + start, nbytes, traffic, addresses, (kernel, words))

    def _bind_stretch(self, stretch: _Stretch, traffic: int, evaluate: Callable[[Size], int]) -> _Stretch:
        if stretch.shareable:
            shareable = substituted(stretch.shareable, evaluate)
            stretch = stretch._replace(shareable=shareable if shareable.suits_a_batch(traffic) else None)
        if not (self._evaluate and (step := stretch.step)):
            return stretch
        operands, results = substituted((stretch.operands, stretch.results), evaluate)
        if stretch.function:
            return stretch._replace(operands=operands, results=results)
        fixed = instantiate(step.results, evaluate, step.operands).__getitem__
        step = replace(step, results=tuple(map(fixed, step.results)), operands=tuple(map(fixed, step.operands)))
        return stretch._replace(function=self._on_host(step), operands=operands, results=results)

    @np.errstate(all="ignore")
    def _run_on_host(self, stretch: _Stretch, arrays: list[Any], addresses: list[int]) -> None:
        assert stretch.function is not None
        for slot in stretch.frees:
            arrays[slot] = None
        operands = [
            each.of(arrays) if type(each) is _View else arrays[each] if type(each) is int else each
            for each in stretch.operands
        ]
        for place, array in zip(stretch.results, stretch.function(*operands), strict=True):
            if type(place) is _View:
                place.of(arrays)[...] = array
            else:
                arrays[place] = np.asarray(array, order="C") if place in self._read_natively else array
                addresses[place] = address(np.asarray(arrays[place]))


def _shareable(commands: Sequence[Command], addresses: Mapping[object, int]) -> Shareable | None:
    if not (found := [(each.sharing, len(each.frame)) for each in commands if each.sharing]):
        return None
    base, offset = max((each for each, _ in found), key=lambda each: hint(each.elements)).operand
    slot, offset = (base, offset) if isinstance(base, int) else (None, offset + addresses.get(base, 0))
    return Shareable(slot, offset, 4 * sum(each.elements for each, _ in found), max(length for _, length in found))


def _skew(inputs: Sequence[Array]) -> int:
    """Where in a page the outputs start. Just after where an input does, each load would wait for the last store."""
    starts = [address(each) for each in inputs if each.nbytes >= _WORTH_SKEWING]
    skews = range(0, _PAGE, 2 * _ALIASED)
    return next((skew for skew in skews if not any(0 < (skew - start) % _PAGE <= _ALIASED for start in starts)), 0)


def _skewed(shape: Shape, dtype: np.dtype[Any], skew: int) -> Array:
    return np.ndarray(shape, dtype, buffers.empty((skew + prod(shape) * dtype.itemsize,), _BYTES), skew)


def _arena(nbytes: int) -> Array:
    memory = buffers.empty((nbytes + ALIGNMENT,), _BYTES)
    return memory[-address(memory) % ALIGNMENT :]
