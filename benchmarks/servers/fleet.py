"""Setting servers against each other on a workload."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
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


class Route(NamedTuple):
    start: Callable[[Run], Server]
    format: Callable[[Workload], Exchange]


TENSOROPS = Route(launch.tensorops, formats.v1_msgpack)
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

    def checked(self, route: Route, workload: Workload) -> tuple[int, bytes]:
        """A port, and a request that the server there has answered with the expected result."""
        port, (message, read) = self.server(route).port, route.format(workload)
        with Connection(port) as connection:
            reply = connection.send(message)
        if read:
            require_equal(fingerprint(read(reply)), workload.fingerprint())
        return port, message

    def timer(self, route: Route, workload: Workload) -> Callable[[], float]:
        """A turn for `interleave`."""
        return partial(self._turn, *self.checked(route, workload))

    def race(self, case: str, workload: Workload, routes: Mapping[str, Route]) -> Figures:
        figures, turns = Figures(case), {}
        for name, route in routes.items():
            with figures.attempt(name):
                turns[name] = self.timer(route, workload)
        return interleave(figures, turns, self._run.rounds)

    def _turn(self, port: int, message: bytes) -> float:
        with Connection(port) as connection:  # An idle one might be closed during the other turns.
            return turn(partial(connection.send, message), 3 * self._run.seconds)
