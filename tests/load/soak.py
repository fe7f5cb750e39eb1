"""`soak.py [SECONDS]`: mixed calls, resident updates and jobs on loopback, while workers are killed.

Every answer is checked, every acknowledged update must be there at the end, and every job must succeed.
In the first and last thirds no server process is killed, so that growth in their memory would show.
"""

import collections
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from support.servers import Server
from support.watching import family, status
from tensorops.client import Client


def direct_call(client, rng, tally):
    x = rng.integers(-1000, 1000, rng.choice([7, 5000, 300_000]), np.int32)
    assert np.array_equal(client.call("tosa.select", x > 0, x, 0), np.maximum(x, 0))
    factor = int(rng.integers(1, 2000))
    assert np.array_equal(client.evaluate(f"where(x > 0, x * {factor}, -x)", x=x), np.where(x > 0, x * factor, -x))
    tally["direct calls"] += 2


def update(client, rng, tally):
    client.call("add_", {"ref": "total"}, 1)
    tally["updates"] += 1
    if rng.random() < 0.05:
        collected = client.swap_tensor("total", 0)
        assert (collected == collected[0]).all()
        tally["collected"] += int(collected[0])


def job(client, rng, tally):
    factor = int(rng.integers(1, 100))
    streamed = {"expr": f"sum(x * {factor}, axis=0)", "inputs": {"x": {"uri": "ones.npy"}}}
    submitted = client.submit_job([streamed, *({"op": "add", "inputs": [[n], factor]} for n in range(300))])["id"]
    assert client.wait_for_job(submitted, 120)["state"] == "succeeded"
    first, *rest = (result["output"] for result in client.list_job_results(submitted))
    assert (first == 64 * factor).all()
    assert np.array_equal(np.concat(rest), np.arange(300) + factor)
    tally["jobs"] += 1


def keep_doing(activity, url, seed, end):
    rng, tally = np.random.default_rng(seed), collections.Counter()
    with Client(url, retries=12) as client:
        while time.monotonic() < end:
            activity(client, rng, tally)
            time.sleep(0.005)
    return tally


def processes(server, marker):
    def command(pid):
        try:
            return Path(f"/proc/{pid}/cmdline").read_text()
        except OSError:
            return ""

    return [pid for pid in family(server.process.pid) if marker in command(pid)]


def main(seconds):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(7) as pool:
        np.save(Path(folder, "ones.npy"), np.ones((64, 256, 1024), np.int16))
        with Server(Path(folder), "--workers", 2, "--allow-root", folder) as server, Client(server.url) as client:
            client.put_tensor("total", np.zeros(1024, np.int64))
            start, tally, memory, chance = time.monotonic(), collections.Counter(), [], random.Random(0)
            activities = [direct_call] * 3 + [update] * 3 + [job]
            callers = [
                pool.submit(keep_doing, each, server.url, seed, start + seconds) for seed, each in enumerate(activities)
            ]
            for tick in range(1, 60):
                time.sleep(max(start + tick * seconds / 60 - time.monotonic(), 0))
                memory.append(sum(status(pid, "RssAnon") for pid in processes(server, "spawn_main")))
                kind = "spawn_main" if 20 < tick < 40 and tick % 2 else "workers.worker" if tick % 4 == 0 else None
                if kind and (victims := processes(server, kind)):
                    os.kill(chance.choice(victims), signal.SIGKILL)
                    tally["server workers killed" if kind == "spawn_main" else "job workers killed"] += 1
            for caller in callers:
                tally += caller.result()
            assert (client.get_tensor("total") + tally.pop("collected", 0) == tally["updates"]).all()
            assert server.metric('errors_total{code="internal"}') == 0
    print(
        f"{seconds:g} s, no wrong byte and nothing lost: "
        + ", ".join(f"{count:,} {what}" for what, count in tally.items())
    )
    print("Private memory of the server's workers, the median of each tenth, in MiB:")
    print(" ".join(f"{np.median(part):.0f}" for part in np.array_split(memory, 10)))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 600)
