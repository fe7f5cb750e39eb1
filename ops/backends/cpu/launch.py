"""Calling a compiled kernel."""

from collections.abc import Callable, Sequence
from struct import Struct
from typing import NamedTuple, TypeAlias

from tensorops.ops.backends.cpu.compiler import Compiled, Spec
from tensorops.ops.backends.cpu.frames import address, pack
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel.team import SPECS, Team, team_of
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.schemas.dtypes import Array

Launch: TypeAlias = Callable[..., None]
"""Takes the arrays whose addresses the frame starts with."""


class Loaded(NamedTuple):
    kernel: Compiled
    team: Team

    def launch(self, arrays: int, words: Sequence[int], tasks: int, traffic: int) -> Launch:
        """Work out all of a call but the addresses. `traffic` is its cost, in bytes of memory traffic."""
        (run, orders, rounds), rest = self.team.plan(self.kernel, tasks, traffic), pack(*words)
        frame = Struct(f"{len(orders)}s{arrays}q{len(rest)}s").pack

        def launch(*given: Array) -> None:
            run(frame(orders, *map(address, given), rest), rounds)

        return launch


class Runtime(NamedTuple):
    """What a back end's steps share."""

    kernels: KernelCache
    threads: Threads
    waits: bool = True
    """Whether a large step may wait a moment for the compiler."""
    is_repeatable: bool = False
    """Whether a product of floats waits for its kernel, however long that takes, since BLAS rounds otherwise."""

    def load_now(self, spec: Spec) -> Loaded | None:
        """`None` only if compiling fails."""
        self.kernels.load_all([spec, *SPECS])
        return self.load(spec, 0)

    def load(self, spec: Spec, work: int, *, is_common: bool = False) -> Loaded | None:
        """`None` until the kernel is compiled."""
        team_of(self.threads.count, self.kernels)  # asked for first, to be ready by the time that the kernel is
        kernel = self.kernels.get(spec, work, is_common=is_common, waits=self.waits)
        team = kernel and team_of(self.threads.count, self.kernels)
        return Loaded(kernel, team) if kernel and team else None
