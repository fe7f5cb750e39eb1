"""Two replicas, PostgreSQL, PgBouncer and S3 on loopback, paused, killed and restarted under the load of two teams.

The noisy team's history must be that of one request at a time. The quiet team must get every answer in time, and a
result unless what it needs is away. In the end nothing may be orphaned.
"""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import httpx

from support import backing
from support.folders import assert_accounted
from support.histories import is_linearizable, record
from support.servers import Server, refusal, teams, wait_for

DEADLINE = 4
_LATE = DEADLINE + 4  # A commit that has begun gets a second more, and these processes share a few cores.
_RECOVERY = 12  # seconds after the database is back, in which a lock of before may still hold
_PAUSES = {"one": 9, "two": 9, "postgres": 5, "pooler": 5, "s3": 5}


def schedule(seed):
    """Each kind of upset once. The replica `two` reaches the database through the pooler."""
    upsets = [(how, what) for how in ("pause", "kill") for what in _PAUSES]
    random.Random(seed).shuffle(upsets)
    return upsets


def new_store(postgres, name):
    postgres.query(f"CREATE DATABASE {name}")
    url = backing.with_database(postgres.url, name)
    return {"shared_store": True, "database_url": url, "object_store": f"s3://bucket/{name}"}


class QuietTeam:
    """On each replica, it makes a call that needs nothing, adds to a tensor of that replica's, and reads it."""

    def __init__(self, headers):
        self._headers, self._away, self.stop = headers, [], threading.Event()

    @contextmanager
    def during(self, what):
        self._away.append(outage := [what, time.monotonic(), float("inf")])
        yield
        outage[2] = time.monotonic()

    def work(self, name, url):
        """Gives the count of each status."""
        statuses, database = Counter(), ("postgres", "pooler") if name == "two" else ("postgres",)

        def send(needs, path, body=None, **headers):
            began = time.monotonic()
            try:
                reply = http.request("POST" if body else "GET", path, json=body, headers=headers)
            except httpx.TransportError:
                assert self._was_away([name], began), f"{path} on {name} got no answer"
                return None
            statuses[reply.status_code] += 1
            if not self._was_away([name], began):
                assert time.monotonic() - began < _LATE, f"{path} on {name} was late"
                assert reply.is_success or reply.status_code == 503, reply.text
            is_excused = self._was_away([name, *needs], began - _RECOVERY * bool(needs))
            assert reply.is_success or (refusal(reply) and is_excused), f"{path} on {name}: {reply.text}"
            return reply.is_success and reply.json()

        with httpx.Client(base_url=url, verify=False, headers=self._headers, timeout=30) as http:
            http.put(f"/v1/tensors/{name}", json=0).raise_for_status()
            for total in count(1):
                add = {"inputs": [{"ref": name}, 1]}
                while not send(database, "/v1/ops/add_", add, **{"idempotency-key": f"{name}-{total}"}):
                    send((), "/v1/ops/abs", {"inputs": [-1]})
                    time.sleep(0.1)
                if read := send(database, f"/v1/tensors/{name}"):
                    assert read["data"] == total
                if self.stop.wait(0.1):
                    return statuses
        return None

    def _was_away(self, parts, since):
        return any(what in parts and end > since for what, _, end in self._away)


def run(postgres, fs, shared, folder, scenario, upsets, requests=30):
    """Gives the count of the noisy team's steps, and of the quiet team's statuses."""
    database = shared["database_url"].rpartition("/")[2]
    _, headers = teams(folder / "keys.json", noisy={}, quiet={})
    settings = shared | {"keys_file": folder / "keys.json", "deadline": DEADLINE, "job_lease": 2, "job_attempts": 9}
    quiet, query = QuietTeam(headers), partial(postgres.query, database=database)

    def upset(how, what):
        with quiet.during(what):
            if how == "pause":
                with parts[what].paused():
                    require_truth(what)
                    time.sleep(max(_PAUSES[what] - 3 * (what not in replicas), 0))
            else:
                parts[what].kill()
                parts[what].start(*["/healthz"] * (what in replicas))
            for replica in replicas.values():
                wait_for(lambda replica=replica: replica.http.get("/readyz").is_success)

    def require_truth(what):
        if what not in replicas:
            refusal(replicas["two"].http.get("/readyz"), "unavailable")

    with ExitStack() as stack:
        pooler = stack.enter_context(backing.pgbouncer(postgres, folder / "pooler.log", 8))
        urls = {"one": shared["database_url"], "two": backing.with_database(pooler.url, database)}
        replicas = {
            name: stack.enter_context(Server(folder / name, **settings | {"database_url": url}))
            for name, url in urls.items()
        }
        parts = {**replicas, "postgres": postgres, "pooler": pooler, "s3": fs.server}
        pool = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(quiet.stop.set)
        served = [pool.submit(quiet.work, name, replica.url) for name, replica in replicas.items()]
        addresses, steps = [replica.url for replica in replicas.values()], [partial(upset, *each) for each in upsets]
        histories = record(scenario, addresses, requests, steps, key="noisy", patience=2 * DEADLINE)
        quiet.stop.set()
        statuses = sum((each.result() for each in served), Counter())
        assert is_linearizable(scenario, histories)
        assert not any(replica.metric('errors_total{code="internal"}') for replica in replicas.values())

        # What a killed replica began is taken for abandoned only after a minute, which a soak has and a test has not.
        def is_tidy():
            query("UPDATE tensorops_garbage SET due = 0")
            pins = query(
                "SELECT owner FROM tensorops_tensors WHERE split_part(owner, '/', 2) IN (SELECT id FROM tensorops_jobs)"
            )
            return not (pins or query("SELECT 1 FROM tensorops_garbage"))

        wait_for(is_tidy)
        in_s3 = query("SELECT name FROM tensorops_blobs WHERE name NOT IN (SELECT blob FROM tensorops_parts)")
        assert {key.partition("/files/")[2] for key in fs.find(shared["object_store"])} == {name for (name,) in in_s3}
        assert_accounted(query)
    return sum(map(len, histories)), statuses
