"""Calling a library in a process of its own, with the interpreter of its environment."""

import contextlib
import pickle
import signal
import subprocess
from collections.abc import Mapping
from typing import Any

from benchmarks.harness.environments import python
from benchmarks.harness.processes import Process


class Worker(Process):
    """Between orders it is suspended. So its thread pools may spin as they like, but never in another's turn."""

    def __init__(self, environment: str, variables: Mapping[str, object]) -> None:
        command = [python(environment), "-m", "benchmarks.harness.stage"]
        super().__init__(command, variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def load(self, name: str, function: str, *arguments: object) -> None:
        """Keep, under `name`, the `Prepared` that `function` (as `module:name`) gives for these arguments."""
        self._order("load", name, function, *arguments)

    def once(self, name: str) -> tuple[float, str]:
        """The time of one call, and the fingerprint of its result."""
        return self._order("once", name)

    def result(self, name: str) -> Any:
        """The result of one call, as an array."""
        return self._order("result", name)

    def turn(self, name: str, seconds: float) -> float:
        return self._order("turn", name, seconds)

    def clear(self) -> None:
        self._order("clear")

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.close()
        self.popen.stdout.close()

    def _order(self, *order: object) -> Any:
        self.signal(signal.SIGCONT)
        try:
            pickle.dump(order, self.popen.stdin)
            self.popen.stdin.flush()
            outcome = pickle.load(self.popen.stdout)
        except (EOFError, BrokenPipeError):
            raise self.failure("its process ended") from None
        self.signal(signal.SIGSTOP)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
