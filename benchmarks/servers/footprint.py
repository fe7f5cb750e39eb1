"""The memory that a server takes for a call."""

from benchmarks import workloads
from benchmarks.harness.equality import fingerprint, require_equal
from benchmarks.harness.memory import growth
from benchmarks.harness.run import Run
from benchmarks.servers.connection import Connection
from benchmarks.servers.fleet import Route
from benchmarks.workloads import KI, Workload


def footprint(run: Run, route: Route, workload: Workload) -> int:
    """The peak of a fresh server during three calls in a row, over what it held after a small one."""
    (message, read), expected = route.format(workload), workload.fingerprint()
    with route.start(run) as server, Connection(server.port) as connection:
        connection.send(route.format(workloads.where(4 * KI)).message)

        def call() -> None:
            replies = [connection.send(message) for _ in range(3)]
            require_equal(fingerprint(read(replies[-1])), expected)

        return growth(server.pid, call)
