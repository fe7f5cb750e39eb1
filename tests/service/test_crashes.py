"""Updates are neither lost nor repeated, though every request is sent twice and the server is killed under them."""

import random
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import msgpack
import numpy as np
import pytest

from support.servers import Server, post_msgpack, wait_for
from support.tensors import array_of, wire

CALLERS, ADDS, SIZE = 32, 100, 1024


@pytest.mark.slow
@pytest.mark.parametrize("with_coordinator", [False, True])
def test_every_add_counts_exactly_once(tmp_path, with_coordinator):
    with Server(tmp_path, "--workers", 2) as server, ThreadPoolExecutor(CALLERS + 1) as pool:
        post_msgpack(
            server.http, "/v1/ops/abs", {"inputs": [wire(np.zeros(SIZE, np.int32))], "outputs": [{"store": "sum"}]}
        )
        deadline, acknowledged = time.monotonic() + 240, []

        def until_answered(send):
            while time.monotonic() < deadline:
                try:
                    return send().raise_for_status().content
                except httpx.TransportError:
                    time.sleep(0.1)
            raise TimeoutError

        def twice(http, path, document, key):
            first, second = (
                until_answered(lambda: post_msgpack(http, path, document, **{"idempotency-key": key})) for _ in range(2)
            )
            assert first == second
            return msgpack.unpackb(first)

        def add(caller):
            with httpx.Client(base_url=server.url, verify=False, timeout=60) as http:
                for number in range(ADDS):
                    acknowledged.append(
                        twice(http, "/v1/ops/add_", {"inputs": [{"ref": "sum"}, 1]}, f"{caller}-{number}")
                    )

        def watch():
            collected, turn = 0, 0
            with httpx.Client(
                base_url=server.url, verify=False, timeout=60, headers={"accept": "application/msgpack"}
            ) as http:
                while not all(adder.done() for adder in adders):
                    seen = [array_of(msgpack.unpackb(until_answered(lambda: http.get("/v1/tensors/sum"))))]
                    if with_coordinator:
                        seen.append(array_of(twice(http, "/v1/tensors/sum/swap", 0, f"swap-{(turn := turn + 1)}")))
                        collected += seen[-1]
                    assert all(len(set(array.tolist())) == 1 for array in seen), "an update was half applied"
            return collected

        adders = [pool.submit(add, caller) for caller in range(CALLERS)]
        watcher = pool.submit(watch)
        for moment in sorted(random.Random(with_coordinator).sample(range(CALLERS * ADDS - 200), 4)):
            wait_for(lambda moment=moment: len(acknowledged) >= moment)
            server.kill()
            server.start(until="/healthz")
        for adder in wait(adders).done:
            adder.result()

        assert len({reply["outputs"][0]["version"] for reply in acknowledged}) == CALLERS * ADDS
        assert (watcher.result() + array_of(server.http.get("/v1/tensors/sum").json())).tolist() == [
            CALLERS * ADDS
        ] * SIZE
        server.kill()
        server.start()
        wait_for(lambda: len(list((server.data_dir / "files").iterdir())) == 1)
