"""Requests of a few kilobytes that ask for minutes of work or gigabytes of reply, against real servers."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from support.servers import Server, raw_request, refusal, wait_for
from support.watching import probing, status
from tensorops.client import Client

pytestmark = pytest.mark.slow

DEADLINE, GRACE = 1, 1
PRODUCT = {"expr": "(full([16000, 16000], 1, int8) @ full([16000, 16000], 2, int8))[0, 0]"}
LARGE_CALL = {"expr": "sum(arange(4194304))"}


@pytest.fixture(scope="module")
def hurried(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("hurried"), deadline=DEADLINE, threads=2) as server:
        yield server


def timed_run(server, body):
    """The reply, which must come in time and without holding up the probes."""
    with probing(server.port) as waits:
        started = time.monotonic()
        response = server.http.post("/v1/run", json=body)
        assert time.monotonic() - started < DEADLINE + GRACE
    assert max(waits, default=0) < GRACE
    return response


def wait_until_idle(server):
    wait_for(lambda: not server.metric("queued_calls"), seconds=GRACE)


@pytest.mark.parametrize(("rows", "reduction", "each"), [(2**27, "sum", 0), (2**26, "sum", 0), (2**26, "prod", -1)])
def test_large_results_of_an_empty_input_count_as_work(hurried, rows, reduction, each):
    parts = ", ".join(f"-{reduction}(e + {number}, axis=1)[:1]" for number in range(240))
    empty = {"dtype": "float32", "shape": [rows, 0], "data": []}
    response = timed_run(hurried, {"expr": f"concat([{parts}])", "inputs": {"e": empty}})
    if response.is_success:
        assert response.json()["outputs"][0]["data"] == [each] * 240
    else:
        refusal(response, "limit_exceeded" if response.status_code == 413 else "deadline_exceeded")
    wait_until_idle(hurried)


def test_one_long_step_stops_at_its_deadline_and_frees_its_thread(hurried):
    with ThreadPoolExecutor(2) as pool:
        for response in pool.map(timed_run, [hurried] * 2, [PRODUCT] * 2):
            refusal(response, "deadline_exceeded")
    wait_until_idle(hurried)
    following = timed_run(hurried, LARGE_CALL).json()
    assert following.get("outputs", [{}])[0].get("data") == 2**21 * (2**22 - 1), following


def test_one_long_step_stops_when_its_job_is_cancelled(tmp_path):
    with Server(tmp_path) as server, Client(server.url) as client:
        job = client.submit_job([PRODUCT])["id"]
        wait_for(lambda: client.get_job(job)["state"] == "running")
        following = client.submit_job([{"op": "add", "inputs": [1, 2]}])["id"]
        time.sleep(1)  # into the product
        assert client.cancel_job(job)["state"] == "cancelled"
        assert client.get_job(following, wait=GRACE)["state"] == "succeeded"


def test_one_long_step_stops_when_draining_is_over(tmp_path):
    with Server(tmp_path, drain_timeout=1) as server, server.connect() as caller:
        caller.sendall(raw_request(msgpack.packb(PRODUCT), "/v1/run"))
        wait_for(lambda: server.metric("queued_calls"))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(1 + 2 * GRACE) in (0, -signal.SIGTERM)  # a second to stop, and one to exit


def test_a_call_that_stores_obeys_the_deadline(hurried):
    refusal(timed_run(hurried, {**PRODUCT, "outputs": [{"store": "late"}]}), "deadline_exceeded")
    wait_until_idle(hurried)
    refusal(hurried.http.get("/v1/tensors/late"), "not_found")


def test_calls_that_store_stop_when_their_callers_leave_and_hold_up_no_other_write(tmp_path):
    with Server(tmp_path, threads=2, memory_budget_bytes=2**40) as server:
        callers = [server.connect() for _ in range(8)]
        for number, caller in enumerate(callers):
            caller.sendall(raw_request(msgpack.packb({**PRODUCT, "outputs": [{"store": f"t{number}"}]}), "/v1/run"))
        wait_for(lambda: server.metric("queued_calls") == 8)
        assert server.http.put("/v1/tensors/other", json=[1], timeout=GRACE).json()["version"] == 1
        for caller in callers:
            caller.close()
        wait_until_idle(server)
        assert [entry["name"] for entry in server.http.get("/v1/tensors").json()["tensors"]] == ["other"]


@pytest.mark.parametrize("output", ["sqrt(tile(x,32768))", "tile(x,32768)[::-1]", "full([163840],1.0)"])
def test_every_output_counts_toward_the_limit(tmp_path, output):
    with Server(tmp_path, deadline=DEADLINE, max_nodes=10_000) as server:
        before = status(server.process.pid, "VmHWM")
        response = timed_run(server, {"expr": f"{output}," * 3200, "inputs": {"x": [1.0, 2.0, 3.0, 4.0, 5.0]}})
        assert "TENSOROPS_MAX_RESULT_BYTES" in refusal(response, "limit_exceeded")
        assert status(server.process.pid, "VmHWM") - before < 256
