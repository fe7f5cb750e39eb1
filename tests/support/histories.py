"""Many callers on two tensors, and whether what they saw is what one-at-a-time execution would have given.

Each caller sends one request at a time. A request whose answer is lost is sent again with its idempotency key, so each
has one outcome, somewhere between its first sending and its answer.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from typing import NamedTuple

import httpx
import numpy as np

from support.servers import wait_for
from tensorops.client import Client

CALLERS = 6
REFS = [{"ref": "a"}, {"ref": "b"}]


class Step(NamedTuple):
    kind: str
    target: int
    amount: int
    seen: object = None
    began: float = 0
    ended: float = 0


def run(expr, step, *stored):
    inputs = {"x": REFS[step.target], "y": REFS[1 - step.target], "n": step.amount}
    return "POST", "/v1/run", {"expr": expr, "inputs": inputs, "outputs": [{"store": ref["ref"]} for ref in stored]}


class Scalars:
    """Each tensor is one number, and every change replaces it."""

    kinds = ("read", "add", "move", "slow move", "mix", "swap", "copy", "renew", "job")
    first, state, view = np.int64(0), 0, "{0} + 0"

    @staticmethod
    def model(own, other, step):
        """The two states after a step, and what its caller should see, if that is not both states."""
        return {
            "add": (own + step.amount, other, None),
            "move": (own + step.amount, other - step.amount, None),
            "slow move": (own + step.amount, other - step.amount, None),
            "mix": ((own + 2 * other) % 1000003, other, None),
            "swap": (step.amount, other, own),
            "copy": (other, other, None),
            "renew": (own, other, None),
        }[step.kind]

    @staticmethod
    def request(step, own, other):
        url = f"/v1/tensors/{own['ref']}"
        return {
            "add": ("POST", "/v1/ops/add_", {"inputs": [own, step.amount]}),
            "move": run("x + n, y - n", step, own, other),
            "slow move": run("x + n + min(arange(1000000)), y - n", step, own, other),  # too much for a quick call
            "mix": run("(x + 2 * y) % 1000003", step, own),
            "swap": ("POST", f"{url}/swap", step.amount),
            "copy": ("PUT", url, other),
            "renew": ("PUT", f"{url}?ttl=3600", own),
        }[step.kind]


class Tables:
    """Each tensor is large enough for patches and checkpoints. Its state is its sum, its first element and its rows."""

    kinds = ("read", "read", "add rows", "add slice", "set", "append", "patch both") * 3 + ("add all", "copy", "job")
    first, state = np.zeros((16384, 64), np.int64), (0, 0, 16384)
    view = "stack([sum({0}), {0}[0, 0], sum({0}[:, 0] * 0 + 1)])"

    @staticmethod
    def model(own, other, step):
        (total, corner, rows), n = own, step.amount
        return {
            "add rows": ((total + 200 * 64 * n, corner, rows), other, None),
            "add slice": ((total + 300 * n, corner, rows), other, None),
            "set": ((total + n - corner, n, rows), other, None),
            "append": ((total + 64 * n, corner, rows + 1), other, rows + 1),
            "patch both": ((total + 64 * n, corner + n, rows), (other[0] + 64, other[1], other[2] + 1), None),
            "add all": ((total + 64 * rows, corner + 1, rows), other, None),
            "copy": (other, other, None),
        }[step.kind]

    @staticmethod
    def request(step, own, other):
        url, n = f"/v1/tensors/{own['ref']}", step.amount
        both = {own["ref"]: {"add": n, "rows": [0]}, other["ref"]: {"append": [1] * 64}}
        return {
            "add rows": ("PATCH", url, {"add": n, "rows": random.Random(n).choices(range(1, 16384), k=200)}),
            "add slice": ("PATCH", url, {"add": n, "slice": f"{n}:{n + 600}:2, 5"}),
            "set": ("PATCH", url, {"set": n, "slice": "0, 0"}),
            "append": ("PATCH", url, {"append": [n] * 64}),
            "patch both": ("PATCH", "/v1/tensors", both),
            "add all": ("PATCH", url, {"add": 1, "slice": "..."}),
            "copy": ("PUT", url, other),
        }[step.kind]


def is_linearizable(scenario, histories):
    """Whether some order of all the steps agrees with the model, and puts none before one that had already ended."""
    reached = {((0,) * len(histories), (scenario.state,) * 2)}  # how many of each caller's steps are done; the state
    for _ in range(sum(map(len, histories))):
        following = set()
        for done, state in reached:
            due = {caller: steps[done[caller]] for caller, steps in enumerate(histories) if done[caller] < len(steps)}
            first_end = min(step.ended for step in due.values())
            for caller, step in due.items():
                own, other = state[step.target], state[1 - step.target]
                is_read = step.kind in ("read", "job")
                own, other, seen = (own, other, [own, other]) if is_read else scenario.model(own, other, step)
                if step.began <= first_end and seen == step.seen:
                    after = (other, own) if step.target else (own, other)
                    following.add(((*done[:caller], done[caller] + 1, *done[caller + 1 :]), after))
        reached = following
    return bool(reached)


def record(scenario, urls, requests, upsets, key=None, patience=60):
    """Each caller's steps, and last the reads that the upsets gave. Those are called in turn, evenly spread.

    Each caller makes at least so many requests, and goes on until the upsets have ended.
    """
    histories, is_upset = [[] for _ in range(CALLERS + 1)], [True]

    def until_answered(http, method, path, body=None, **headers):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            try:
                reply = http.request(method, random.choice(urls) + path, json=body, headers=headers)
                if reply.status_code not in (503, 504):
                    return reply.raise_for_status().json()
                assert "damaged" not in reply.text
            except httpx.TransportError:
                pass
            time.sleep(0.1)
        raise TimeoutError

    def states_in(outputs):
        return [tuple(each["data"]) if each["shape"] else each["data"] for each in outputs]

    def take(http, step, key):
        own, other, views = REFS[step.target], REFS[1 - step.target], scenario.view.format
        if step.kind == "read":
            seen = states_in(until_answered(http, *run(f"{views('x')}, {views('y')}", step))["outputs"])
        elif step.kind == "job":
            items = [{"expr": views("x"), "inputs": {"x": ref}} for ref in (own, other)]
            seen = until_answered(http, "POST", "/v1/jobs", {"items": items}, **{"idempotency-key": key})["id"]
        else:
            reply = until_answered(http, *scenario.request(step, own, other), **{"idempotency-key": key})
            seen = reply["shape"][0] if step.kind == "append" else reply.get("data")
        return step._replace(seen=seen, ended=time.monotonic())

    def with_results(http, step):
        """A job reads its refs when it is submitted."""
        if step.kind != "job":
            return step
        ended = wait_for(
            lambda: (job := until_answered(http, "GET", f"/v1/jobs/{step.seen}?wait=2"))["finished_at"] and job
        )
        assert ended["state"] == "succeeded", ended
        results = until_answered(http, "GET", f"/v1/jobs/{step.seen}/results")["results"]
        return step._replace(seen=states_in(result["outputs"][0] for result in results))

    def call(caller):
        draw = random.Random(caller)
        for number in takewhile(lambda number: number < requests or is_upset, count()):
            step = Step(draw.choice(scenario.kinds), draw.randrange(2), draw.randrange(1, 1000), began=time.monotonic())
            histories[caller].append(take(http, step, f"{caller}-{number}"))

    with Client(urls[0], api_key=key) as client:
        for ref in REFS:
            client.put_tensor(ref["ref"], scenario.first)
    # A connection for each request, so that every caller meets every worker.
    headers = {"connection": "close"} | ({"authorization": f"Bearer {key}"} if key else {})
    with (
        httpx.Client(verify=False, timeout=patience, headers=headers) as http,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        callers = [pool.submit(call, caller) for caller in range(CALLERS)]
        try:
            for number, upset in enumerate(upsets, 1):
                moment = number * CALLERS * requests // (len(upsets) + 1)
                wait_for(lambda at=moment: sum(map(len, histories)) >= at or any(each.done() for each in callers), 120)
                histories[-1] += filter(None, [upset()])
        finally:
            is_upset.clear()
        for caller in callers:
            caller.result()
        histories[0].append(take(http, Step("read", 0, 0, began=time.monotonic()), ""))
        return [[with_results(http, step) for step in steps] for steps in histories]
