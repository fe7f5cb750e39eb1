"""Stored programs within a call: `program.NAME` among its ops, or a loop's body."""

from collections.abc import Callable
from typing import TypeVar

from tensorops.ops.cancellation import require_no_deadline
from tensorops.ops.graphs.program_ops import ProgramReader, Reader
from tensorops.ops.programs import Program
from tensorops.service.store.programs.stored import Programs, Version

Made = TypeVar("Made")


class CalledPrograms:
    """Those that one request reaches. Finding a name again gives the same version."""

    def __init__(self, programs: Programs) -> None:
        self._programs, self._found = programs, dict[str, Version]()

    def reading_with(self, make: Callable[[Reader], Made]) -> Callable[[Reader], Made]:
        """Gives `make` a reader that also finds programs."""
        return lambda read: make(ProgramReader(read, self.find))

    def find(self, name: str) -> Program:
        if name not in self._found:
            if not (found := self._programs.find(name)):
                require_no_deadline()
            self._found[name] = found or self._programs.get(name)
        return self._found[name].program

    def also_current(self, is_current: Callable[[], bool] | None) -> Callable[[], bool] | None:
        """Adds to a check that each name found so far still stands for the same version."""
        if not self._found:
            return is_current
        revision_of, revisions = self._programs.revision, {name: found.revision for name, found in self._found.items()}
        return lambda: (
            (not is_current or is_current()) and all(revision_of(name) == revisions[name] for name in revisions)
        )
