"""The inside of a worker: it reads pickled orders from the harness and answers each."""

import os
import pickle
import pkgutil
import sys
from time import perf_counter

from benchmarks.harness import timing
from benchmarks.harness.equality import fingerprint
from benchmarks.harness.prepared import Prepared
from benchmarks.harness.rows import Missing, Unsupported


class Stage:
    def __init__(self) -> None:
        self._loaded: dict[str, Prepared] = {}

    def load(self, name: str, function: str, *arguments: object) -> None:
        self._loaded[name] = pkgutil.resolve_name(function)(*arguments)

    def once(self, name: str) -> tuple[float, str]:
        call, as_array = self._loaded[name]
        start = perf_counter()
        result = call()
        return perf_counter() - start, fingerprint(as_array(result))

    def result(self, name: str) -> object:
        call, as_array = self._loaded[name]
        return as_array(call())

    def turn(self, name: str, seconds: float) -> float:
        return timing.turn(self._loaded[name].call, seconds)

    def clear(self) -> None:
        self._loaded.clear()


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    stage = Stage()
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        try:
            outcome = getattr(stage, method)(*arguments)
        except Unsupported as reason:
            outcome = reason
        except Exception as error:  # A library's own error class could not be unpickled by the harness.
            outcome = Missing(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
        answers.write(pickle.dumps(outcome))


if __name__ == "__main__":
    main()
