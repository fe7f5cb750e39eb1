"""Setting servers against each other on a workload."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import NamedTuple

from benchmarks.harness.equality import fingerprint, require_equal
from benchmarks.harness.rows import Figures
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.servers import formats, launch
from benchmarks.servers.connection import Connection
from benchmarks.servers.formats import Exchange
from benchmarks.servers.launch import Server
from benchmarks.workloads import Workload

_WARM_UPS = 2


class Route(NamedTuple):
    start: Callable[[Run], Server]
    format: Callable[[Workload], Exchange]
    set_up: Callable[[Workload], bytes] | None = None
    """A request to send before any other."""


TENSOROPS = Route(launch.tensorops, formats.v1_msgpack)
PROGRAM = Route(launch.tensorops, formats.v1_program, formats.program_definition)
BARE_SOCKET = Route(launch.bare_socket, formats.same_bytes)
FASTAPI = Route(launch.fastapi, formats.v1_msgpack)
MLSERVER = Route(launch.mlserver, formats.v2_json)
TRITON = Route(launch.triton, formats.v2_binary)


class Fleet(ExitStack):
    """Servers that start when they are first needed, and stop together."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._servers: dict[Callable[[Run], Server], Server] = {}

    def server(self, route: Route) -> Server:
        if route.start not in self._servers:
            self._servers[route.start] = self.enter_context(route.start(self._run))
        return self._servers[route.start]

    def checked(self, route: Route, workloads: Sequence[Workload]) -> tuple[int, list[bytes]]:
        """A port, and requests that the server there has answered with the expected results.

        Each is sent a few times, so that what is timed afterwards finds a server's caches warm.
        """
        port, exchanges = self.server(route).port, list(map(route.format, workloads))
        with Connection(port) as connection:
            if route.set_up:
                connection.send(route.set_up(workloads[0]))
            for workload, (message, read) in zip(workloads, exchanges, strict=True):
                reply = connection.send(message)
                if read:
                    require_equal(fingerprint(read(reply)), workload.fingerprint())
            for message, _ in exchanges * _WARM_UPS:
                connection.send(message)
        return port, [exchange.message for exchange in exchanges]

    def timer(self, route: Route, *workloads: Workload) -> Callable[[], float]:
        """A turn for `interleave`, which goes round the workloads."""
        port, messages = self.checked(route, workloads)
        return partial(self._turn, port, cycle(messages))

    def race(self, case: str, workloads: Sequence[Workload], routes: Mapping[str, Route]) -> Figures:
        figures, turns = Figures(case), {}
        for name, route in routes.items():
            with figures.attempt(name):
                turns[name] = self.timer(route, *workloads)
        return interleave(figures, turns, self._run.rounds)

    def _turn(self, port: int, messages: Iterator[bytes]) -> float:
        with Connection(port) as connection:  # An idle one might be closed during the other turns.
            return turn(lambda: connection.send(next(messages)), 3 * self._run.seconds)
