"""The p99 of 32 callers on MiniLM while a version is rolled out, and rolled back, against its steady value.

A failed call, or a reply that is not that of the version that it names, voids the figures.
"""

import asyncio
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count, cycle

import msgpack
import numpy as np
import onnx

from benchmarks.harness.rows import Figures, Missing, Row
from benchmarks.harness.run import Run
from benchmarks.models import Call
from benchmarks.servers import launch
from benchmarks.servers.connection import LOOPBACK, request
from benchmarks.suites.models import fetched
from benchmarks.suites.teams import postgres
from tensorops.client import Client
from tensorops.schemas.codecs.msgpack import encode_to_keep
from tensorops.schemas.python import tensor_form

_CALLERS, _FILE, _LENGTHS = 32, "minilm.onnx", range(4, 17)
_AFTERWARDS = 1.5  # seconds, in which a cold version or the dropping of an old one would show
_STEADY = "steady"


def measure(run: Run) -> Iterator[Row]:
    for case, replicas in (("one node", 1), ("two replicas", 2)):
        if run.wants(case := f"the p99 of {_CALLERS} callers on MiniLM, {case}"):
            figures = Figures(case)
            with figures.attempt(_STEADY), ExitStack() as stack:
                settings = {}
                if replicas > 1:
                    url = stack.enter_context(postgres())
                    settings = {"shared_store": True, "database_url": url, "object_store": run.folder(), "threads": 1}
                ports = [stack.enter_context(launch.tensorops(run, **settings)).port for _ in range(replicas)]
                client = stack.enter_context(Client(f"{LOOPBACK}:{ports[0]}", retries=0))
                asyncio.run(_measure(run, figures, ports, client))
            for change in ("rollout", "rollback"):
                yield figures.within(_STEADY, times=2, ours=change, label=f"during a {change}")


async def _measure(run: Run, figures: Figures, ports: Sequence[int], client: Client) -> None:
    files = cycle([original := (fetched(_FILE) / _FILE).read_bytes(), _retrained(original)])
    client.put_program("m", next(files))
    calls: list[tuple[float, float]] = []
    by_parity: dict[tuple[int, int], bytes] = {}

    async def call(number: int) -> None:
        reader, writer = await asyncio.open_connection(LOOPBACK, ports[number % len(ports)])
        for turn in count(number):
            start = time.perf_counter()
            writer.write(messages[kind := turn % len(messages)])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
            calls.append((start, time.perf_counter()))
            if head[9:12] != b"200":
                raise Missing(f"a call failed: {body[:200]!r}")
            data = (reply := msgpack.unpackb(body))["outputs"][0]["data"]
            if by_parity.setdefault((reply["version"] % 2, kind), data) != data:
                raise Missing(f"a reply is not that of version {reply['version']}")

    async def p99(name: str, change: Callable[[], object]) -> None:
        start = time.perf_counter()
        await asyncio.to_thread(change)
        took = time.perf_counter() - start
        await asyncio.sleep(_AFTERWARDS)
        for caller in (caller for caller in callers if caller.done()):
            caller.result()
        times = [end - begun for begun, end in calls if end > start]
        figures.add(name, float(np.quantile(times, 0.99)))
        print(f"        {name}: {took:.1f} s, {len(times):,} calls, none failed", file=sys.stderr)

    messages = [*map(_message, _LENGTHS)]
    callers = [asyncio.create_task(call(number)) for number in range(_CALLERS)]
    await asyncio.sleep(2)
    for _ in range(run.rounds):
        await p99(_STEADY, lambda: time.sleep(2))
        await p99("rollout", lambda: client.put_program("m", next(files)))
        await p99("rollback", lambda: client.roll_back_program("m"))
    for caller in callers:
        caller.cancel()


def _message(tokens: int) -> bytes:
    inputs = {name: tensor_form(each) for name, each in Call(_FILE, tokens=tokens).inputs().items()}
    return request(
        "POST", "/v1/programs/m/run", encode_to_keep({"inputs": inputs}), {"Content-Type": "application/msgpack"}
    )


def _retrained(original: bytes) -> bytes:
    """The same graph with other weights."""
    model = onnx.load_from_string(original)
    for each in model.graph.initializer:
        if len(each.dims) == 2 and each.data_type == each.FLOAT:
            each.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(each) * np.float32(1.01), each.name))
    return model.SerializeToString()
