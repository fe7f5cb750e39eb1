"""One namespace cannot take the queue, the threads or the memory budget from another."""

import asyncio
import contextlib
import threading
from functools import partial

import pytest

from support.servers import wait_for
from tensorops.ops.backends.cpu.parallel.threads import usable
from tensorops.ops.cancellation import Event
from tensorops.schemas.errors import Overloaded
from tensorops.service.admission import Admission
from tensorops.service.keys import Caller
from tensorops.service.settings import Settings
from tensorops.service.telemetry.metrics import Metrics

NOISY, QUIET = Caller("n", "noisy", fraction=0.5), Caller("q", "quiet", fraction=0.5)


@pytest.fixture
def admission():
    with contextlib.closing(Admission(Settings(threads=2, max_queue=14, memory_budget_bytes=1000), Metrics())) as made:
        yield made


def fill(admission, caller, work):
    futures = []
    with contextlib.suppress(Overloaded):
        while True:
            futures.append(admission.submit(caller, work, Event()))
    return futures


@pytest.mark.parametrize(("caller", "places"), [(Caller(), 16), (NOISY, 12)])
def test_a_part_of_the_queue_is_kept_only_if_there_are_other_namespaces(admission, caller, places):
    async def main():
        assert len(await asyncio.gather(*fill(admission, caller, int))) == places

    asyncio.run(main())


def test_a_call_starts_while_another_namespace_has_every_thread(admission):
    async def main():
        flood = fill(admission, NOISY, (gate := threading.Event()).wait)
        try:
            assert await asyncio.wait_for(admission.submit(QUIET, lambda: "done", Event()), 30) == "done"
        finally:
            gate.set()
        await asyncio.gather(*flood)

    asyncio.run(main())


@pytest.mark.parametrize(("caller", "threads"), [(Caller(), {2}), (NOISY, {1})])
def test_a_backlog_leaves_the_kernel_threads_to_other_namespaces(admission, caller, threads):
    async def main():
        gate = threading.Event()
        flood = fill(admission, caller, lambda: gate.wait(30) and usable(2))
        quiet = admission.submit(QUIET, partial(usable, 2), Event()) if caller is NOISY else flood[0]
        gate.set()
        first, second, *backlog, last = await asyncio.gather(*flood)
        assert ({first, second, last, await quiet}, {*backlog}) == ({2}, threads)

    asyncio.run(main())


def test_threads_go_to_the_namespaces_in_turn(admission):
    async def main():
        started, running, order = asyncio.Queue(), [], []

        def work(name, loop=asyncio.get_running_loop()):  # noqa: B008
            loop.call_soon_threadsafe(started.put_nowait, (name, gate := threading.Event()))
            gate.wait(30)

        left = {*fill(admission, NOISY, partial(work, "noisy")), *fill(admission, QUIET, partial(work, "quiet"))}
        while left:  # One ends at a time, once all that have a thread have begun, however late the system runs them.
            while len(running) < admission._calls._running.total():
                running.append(await started.get())
            name, gate = running.pop(0)
            order.append(name)
            gate.set()
            ended, left = await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*ended)
        assert order[-3:] == ["noisy"] * 3

    asyncio.run(main())


def test_a_part_of_the_memory_is_kept(admission):
    admission.reserve(NOISY, 700, 0)
    with pytest.raises(Overloaded):
        admission.reserve(NOISY, 100, 0)
    admission.reserve(QUIET, 100, 0)
    admission.reserve(QUIET, 200, 100)
    with pytest.raises(Overloaded):
        admission.reserve(QUIET, 1, 0)


@pytest.mark.parametrize(("held", "started"), [(0, 12), (400, 3)])
def test_calls_that_wait_for_a_batch_make_way_if_memory_allows(admission, held, started):
    async def main():
        gate, waiting = threading.Event(), []

        def work():
            with admission.stepping_aside(NOISY, held):
                waiting.append(True)
                gate.wait(30)

        flood = fill(admission, NOISY, work)
        await asyncio.to_thread(wait_for, lambda: len(waiting) >= started)
        await admission.submit(QUIET, int, Event())
        assert len(waiting) == started
        gate.set()
        await asyncio.gather(*flood)

    asyncio.run(main())
