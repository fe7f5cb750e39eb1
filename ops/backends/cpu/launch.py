"""A command: one kernel with its arguments, and how the native loop reads it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.frames import address
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel.team import Team, team_of
from tensorops.ops.backends.cpu.parallel.threads import Threads


class Pointer(NamedTuple):
    base: object
    """A slot of the call, as an int; or what is given an address once, such as a kernel's spec; or `None` for 0."""
    offset: int = 0

    def moved(self, amount: int) -> "Pointer":
        return Pointer(self.base, self.offset + amount)


Word: TypeAlias = int | Pointer


class Sharing(NamedTuple):
    """Of a command whose kernel can serve several calls at once. Its frame starts with a link to the next call's."""

    key_length: int
    """How many words after the link must be equal."""
    operand: Pointer
    elements: int


class Command(NamedTuple):
    spec: Spec
    frame: Sequence[Word]
    tasks: int
    traffic: int
    """Its cost, in bytes of memory traffic."""
    sharing: Sharing | None = None

    @property
    def bases(self) -> list[object]:
        return [self.spec, *(word.base for word in self.frame if isinstance(word, Pointer))]

    def encode(self, addresses: Mapping[object, int]) -> list[int]:
        """As `work_stealing.Header` reads it."""
        words, relocations = list[int](), list[int]()
        for position, word in enumerate(self.frame):
            if not isinstance(word, Pointer):
                words.append(word)
            elif isinstance(word.base, int):
                words.append(word.offset)
                relocations += position, word.base
            else:
                words.append(word.offset + (0 if word.base is None else addresses[word.base]))
        header = [addresses[self.spec], self.tasks, self.traffic, self.sharing.key_length if self.sharing else 0]
        return [*header, len(words), len(relocations), *words, *relocations]


class Loaded(NamedTuple):
    spec: Spec
    kernel: Compiled
    team: Team

    def launch(self, arrays: int, words: Sequence[int], tasks: int, traffic: int) -> Callable[..., None]:
        """A function of the arrays whose addresses the frame starts with."""
        command = Command(self.spec, [*map(Pointer, range(arrays)), *words], tasks, traffic)
        encoded = np.array(command.encode({self.spec: self.kernel.address}), np.int64)
        return lambda *given: self.team.run(address(encoded), encoded.nbytes, traffic, [*map(address, given)])


class Runtime(NamedTuple):
    """What a back end's steps share."""

    kernels: KernelCache
    threads: Threads

    @property
    def team(self) -> Team | None:
        return team_of(self.threads.count, self.kernels)

    def load(self, spec: Spec, work: int, *, is_common: bool = False) -> Loaded | None:
        """`None` until the kernel is compiled."""
        _ = self.team  # asked for first, to be ready by the time that the kernel is
        kernel = self.kernels.get(spec, work, is_common=is_common)
        return Loaded(spec, kernel, team) if kernel and (team := self.team) else None
