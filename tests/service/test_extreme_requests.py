"""No small request takes the service down: each is answered or refused in time, and the probes go on being answered.

A seed takes every sixth op, so EXTREME_SEEDS="0 1 2 3 4 5" takes them all.
"""

import os
import resource
import time
import zlib
from collections import Counter

import msgpack
import numpy as np
import pytest

from support.extreme_calls import extreme_request
from support.random_calls import pick
from support.servers import MSGPACK, Server, refusal, wait_for
from support.watching import probing
from tensorops.ops.catalogue import OPS
from tensorops.schemas.limits import GIB, MIB

pytestmark = pytest.mark.slow

SEEDS_FOR_ALL_OPS = 6
DEADLINE, GRACE = 1, 1
MEMORY_CAP = 2 * GIB
MAX_RESULT_BYTES = 256 * MIB
MOST_READ = 8 * MIB
REPLY_TYPES = ["application/msgpack"] * 3 + ["application/json"] * 2 + ["application/x-safetensors"]


def complaint_about(server, body, accept, statuses):
    """What is wrong with the service's handling of this request, if anything."""
    started = time.monotonic()
    with server.http.stream("POST", "/v1/run", content=body, headers={**MSGPACK, "accept": accept}) as response:
        seconds = time.monotonic() - started
        statuses.append(response.status_code)
        if response.is_success:
            next(response.iter_raw(MOST_READ))
        elif response.read() and response.status_code in (500, 503):  # Nothing else is running, so it is out of memory.
            return response.text
        else:
            refusal(response)
    if seconds > DEADLINE + GRACE:
        return f"answered after {seconds:.1f} s"
    if response.status_code == 504:
        wait_for(lambda: not server.metric("queued_calls"))
        if (seconds := time.monotonic() - started) > DEADLINE + GRACE:
            return f"worked for {seconds:.1f} s"
    return None


@pytest.mark.parametrize("seed", [int(seed) for seed in os.environ.get("EXTREME_SEEDS", "0").split()])
def test_ops_with_extreme_shapes(tmp_path, seed):
    complaints, answered = [], Counter()
    with Server(tmp_path, deadline=DEADLINE, max_result_bytes=MAX_RESULT_BYTES, threads=2) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        with probing(server.port) as waits:
            for op in list(OPS.values())[seed % SEEDS_FOR_ALL_OPS :: SEEDS_FOR_ALL_OPS]:
                rng, statuses = np.random.default_rng([seed, zlib.crc32(op.name.encode())]), []
                # Most draws break one of the op's rules, and cost nothing. Ops with more to vary get more calls.
                wanted = 6 if op.attr_names or len({operand.role for operand in op.operands}) > 1 else 2
                while len(statuses) < 150 and statuses.count(200) + statuses.count(504) < wanted:
                    request, accept, probed = extreme_request(rng, op), pick(rng, REPLY_TYPES), len(waits)
                    complaint = complaint_about(server, msgpack.packb(request), accept, statuses)
                    if (longest := max(waits[probed:], default=0)) > GRACE:
                        complaint = f"/healthz took {longest:.1f} s"
                    if complaint:
                        complaints.append(f"{op.name} as {accept}: {complaint}: {request!s:.2000}")
                answered[op.name] = statuses.count(200)
        assert not complaints, "\n".join(complaints)
        assert max(waits) < GRACE
    only_refused = [name for name, count in answered.items() if not count]
    assert len(only_refused) < 0.05 * len(answered), only_refused
