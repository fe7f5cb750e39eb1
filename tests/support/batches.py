"""Making sure that some calls run as one batch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import wait_for
from tensorops.ops.backends.cpu.parallel import batching, team


@contextlib.contextmanager
def whatever_the_size():
    with pytest.MonkeyPatch.context() as patch:
        for limit, value in {"_SMALLEST_OPERANDS": 1, "_LONGEST_CALL": 10**6, "_LONGEST_BATCH": 10**9}.items():
            patch.setattr(batching, limit, value)
        yield


def behind_the_first(threads, calls, meanwhile=lambda: None):
    """The first is held up until all the others wait. Gives their futures, and the size of each batch.

    `threads` is the number of kernel threads of the engine that runs them.
    """
    batcher, sizes = team._teams[threads]._batcher, []

    def run(batch, real=batcher._run):
        sizes.append(len(batch))
        if len(sizes) == 1:
            wait_for(lambda: sum(map(len, batcher._queues.values())) == len(calls) - 1)
            meanwhile()
        real(batch)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(calls)) as pool:
        patch.setattr(batcher, "_run", run)
        first = pool.submit(calls[0])
        wait_for(lambda: sizes or first.done())
        return [first, *map(pool.submit, calls[1:])], sizes
