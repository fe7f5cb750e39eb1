"""How long each step of a call takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from time import perf_counter
from typing import Protocol, TypeVar

from tensorops.schemas.replies import ProfileEntry

Result = TypeVar("Result")


class _Step(Protocol):
    @property
    def nodes(self) -> list[str]: ...


class Profile:
    """A loop's body has one entry for each set of nodes, whatever its plans. The loop's own is for the rest."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[_Step | None, tuple[str, ...]], float] = defaultdict(float)
        self._total, self._depth = 0.0, 0

    def record(self, run: Callable[..., Result], *arguments: object) -> Result:
        """In place of any earlier try."""
        self._seconds.clear()
        token = current.set(self)
        try:
            return run(*arguments)
        finally:
            current.reset(token)

    def add(self, timings: Iterable[tuple[_Step, float]]) -> None:
        for step, seconds in timings:
            if not self._depth or step.nodes:  # A back end's own plans count toward the step that they serve.
                self._seconds[None if self._depth else step, tuple(step.nodes)] += seconds
                self._total += seconds

    def timed(self, step: _Step, run: Callable[..., Result], *arguments: object) -> Result:
        if self._depth and not step.nodes:  # It may be on another thread.
            return run(*arguments)
        started, before = perf_counter(), self._total
        self._depth += 1
        try:
            return run(*arguments)
        finally:
            self._depth -= 1
            self.add([(step, perf_counter() - started - (self._total - before))])

    def entries(self) -> list[ProfileEntry]:
        """In the order of running."""
        return [{"nodes": [*nodes], "seconds": round(seconds, 9)} for (_, nodes), seconds in self._seconds.items()]


current: ContextVar[Profile | None] = ContextVar("profile", default=None)
