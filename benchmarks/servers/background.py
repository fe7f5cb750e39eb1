"""A steady load from another process, beside what is being measured."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgpack

from benchmarks.harness.rows import Missing
from benchmarks.harness.run import Run


@contextmanager
def load(run: Run, port: int, messages: Sequence[bytes], rate: float, connections: int) -> Iterator[None]:
    """If it falls behind by a fifth, the figure is void."""
    (file := run.folder() / "messages").write_bytes(msgpack.packb(messages))
    command = [sys.executable, "-m", "benchmarks.servers.programs.paced", port, rate, connections, file]
    with subprocess.Popen([*map(str, command)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        process.stdout.readline()
        yield
        answered, succeeded = map(float, process.communicate()[0].split())
    if answered < 0.8 * rate or not succeeded:
        raise Missing(f"of {rate:.0f} requests a second, {answered:.0f} were answered and {succeeded:.0f} succeeded")
