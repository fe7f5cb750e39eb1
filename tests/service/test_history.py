"""Many callers on two workers, under SIGKILL. What they saw must be what one-at-a-time execution would have given.

There are two tensors, and each caller sends one request at a time. A request whose answer is lost is sent again with
its idempotency key, so each has one outcome, somewhere between its first sending and its answer.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import pytest

from support.servers import Server, wait_for

CALLERS, REQUESTS, KILLS = 6, 100, 2
KINDS = ["read", "add", "move", "slow move", "mix", "swap", "copy", "renew", "job"]
REFS = [{"ref": "a"}, {"ref": "b"}]
LARGE_ZERO = "min(arange(1000000))"  # too much work for a quick call


class Step(NamedTuple):
    kind: str
    target: int
    amount: int
    seen: object = None
    began: float = 0
    ended: float = 0


def model(state, step):
    """The state after a step, and what its caller should see."""
    own, other, amount = state[step.target], state[1 - step.target], step.amount
    own, other, seen = {
        "read": (own, other, [own, other]),
        "job": (own, other, [own, other]),
        "add": (own + amount, other, None),
        "move": (own + amount, other - amount, None),
        "slow move": (own + amount, other - amount, None),
        "mix": ((own + 2 * other) % 1000003, other, None),
        "swap": (amount, other, own),
        "copy": (other, other, None),
        "renew": (own, other, None),
    }[step.kind]
    return ((other, own) if step.target else (own, other)), seen


def request_for(step):
    own, other = REFS[step.target], REFS[1 - step.target]
    url, inputs = f"/v1/tensors/{own['ref']}", {"x": own, "y": other, "n": step.amount}

    def run(expr, *stored):
        return "POST", "/v1/run", {"expr": expr, "inputs": inputs, "outputs": [{"store": ref["ref"]} for ref in stored]}

    return {
        "read": run("x + 0, y + 0"),
        "job": ("POST", "/v1/jobs", {"items": [{"op": "positive", "inputs": [ref]} for ref in (own, other)]}),
        "add": ("POST", "/v1/ops/add_", {"inputs": [own, step.amount]}),
        "move": run("x + n, y - n", own, other),
        "slow move": run(f"x + n + {LARGE_ZERO}, y - n", own, other),
        "mix": run("(x + 2 * y) % 1000003", own),
        "swap": ("POST", f"{url}/swap", step.amount),
        "copy": ("PUT", url, other),
        "renew": ("PUT", f"{url}?ttl=3600", own),
    }[step.kind]


def is_linearizable(histories):
    """Whether some order of all the steps agrees with the model, and puts none before one that had already ended."""
    reached = {((0,) * len(histories), (0, 0))}  # how many of each caller's steps are done, and the state
    for _ in range(sum(map(len, histories))):
        following = set()
        for done, state in reached:
            due = {caller: steps[done[caller]] for caller, steps in enumerate(histories) if done[caller] < len(steps)}
            first_end = min(step.ended for step in due.values())
            for caller, step in due.items():
                after, seen = model(state, step)
                if step.began <= first_end and seen == step.seen:
                    following.add(((*done[:caller], done[caller] + 1, *done[caller + 1 :]), after))
        reached = following
    return bool(reached)


def test_the_check_finds_half_a_change_and_a_lost_update():
    move = Step("move", 0, 1, None, 0, 3)
    assert is_linearizable([[move], [Step("read", 0, 0, [1, -1], 1, 2)]])
    assert not is_linearizable([[move], [Step("read", 0, 0, [0, -1], 1, 2)]])
    assert not is_linearizable([[move], [Step("renew", 0, 0, None, 1, 2), Step("read", 0, 0, [0, -1], 4, 5)]])


@pytest.mark.slow
def test_the_history_is_that_of_one_request_at_a_time(tmp_path):
    deadline, histories = time.monotonic() + 240, [[] for _ in range(CALLERS)]

    def until_answered(http, method, path, body=None, **headers):
        while time.monotonic() < deadline:
            try:
                return http.request(method, path, json=body, headers=headers).raise_for_status().json()
            except httpx.TransportError:
                time.sleep(0.1)
        raise TimeoutError

    def call(caller):
        draw = random.Random(caller)
        # A connection for each request, so that every caller meets both workers.
        with httpx.Client(base_url=server.url, verify=False, timeout=60, headers={"connection": "close"}) as http:
            for number in range(REQUESTS):
                step = Step(draw.choice(KINDS), draw.randrange(2), draw.randrange(1, 1000), began=time.monotonic())
                reply = until_answered(http, *request_for(step), **{"idempotency-key": f"{caller}-{number}"})
                seen = values_in(reply["outputs"]) if step.kind == "read" else reply.get("data", reply.get("id"))
                histories[caller].append(step._replace(seen=seen, ended=time.monotonic()))

    def values_in(outputs):
        return [output["data"] for output in outputs]

    def with_results(step):
        """A job reads its refs when it is submitted."""
        if step.kind != "job":
            return step
        assert server.http.get(f"/v1/jobs/{step.seen}?wait=50").json()["state"] == "succeeded"
        results = server.http.get(f"/v1/jobs/{step.seen}/results").json()["results"]
        return step._replace(seen=values_in(result["outputs"][0] for result in results))

    with Server(tmp_path, "--workers", 2) as server, ThreadPoolExecutor(CALLERS) as pool:
        for ref in REFS:
            server.http.put(f"/v1/tensors/{ref['ref']}", json=0).raise_for_status()
        callers = [pool.submit(call, caller) for caller in range(CALLERS)]
        for kill in range(1, KILLS + 1):
            moment = kill * CALLERS * REQUESTS // (KILLS + 1)
            wait_for(lambda moment=moment: sum(map(len, histories)) >= moment or all(each.done() for each in callers))
            server.kill()
            server.start(until="/healthz")
        for caller in callers:
            caller.result()
        last = Step("read", 0, 0, began=time.monotonic(), ended=time.monotonic())
        histories[0].append(last._replace(seen=values_in(until_answered(server.http, *request_for(last))["outputs"])))
        assert is_linearizable([list(map(with_results, steps)) for steps in histories])
