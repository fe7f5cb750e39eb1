"""How long each step of a call takes."""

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
        self.entries: list[ProfileEntry] = []
        """In the order of running."""
        self._inner: dict[tuple[str, ...], ProfileEntry] = {}
        self._inner_seconds, self._depth = 0.0, 0

    def record(self, run: Callable[..., Result], *arguments: object) -> Result:
        """In place of any earlier try."""
        self.entries, self._inner = [], {}
        token = current.set(self)
        try:
            return run(*arguments)
        finally:
            current.reset(token)

    def add(self, timings: Iterable[tuple[_Step, float]]) -> None:
        if not self._depth:
            self.entries += [{"nodes": step.nodes, "seconds": seconds} for step, seconds in timings]
            return
        # A back end's own plans name no nodes, and count toward the step that they serve.
        for nodes, seconds in ((tuple(step.nodes), seconds) for step, seconds in timings if step.nodes):
            if nodes not in self._inner:
                self.entries.append(self._inner.setdefault(nodes, {"nodes": [*nodes], "seconds": 0.0}))
            self._inner[nodes]["seconds"] += seconds
            self._inner_seconds += seconds

    def timed(self, step: _Step, run: Callable[..., Result], *arguments: object) -> Result:
        if self._depth and not step.nodes:  # It may be on another thread.
            return run(*arguments)
        started, before = perf_counter(), self._inner_seconds
        self._depth += 1
        try:
            return run(*arguments)
        finally:
            self._depth -= 1
            self.add([(step, perf_counter() - started - (self._inner_seconds - before))])


current: ContextVar[Profile | None] = ContextVar("profile", default=None)
