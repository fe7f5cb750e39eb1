"""Jobs as a caller meets them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.servers import in_process, refusal, wait_for
from tensorops import errors
from tensorops.service.jobs.queue.jobs import Jobs

ADD = {"op": "add", "inputs": [[1], 2]}


def test_a_result_is_what_the_direct_call_would_have_answered(server):
    http = server.http
    items = [
        ADD,
        {"op": "take", "inputs": [[1], [5]]},
        {"expr": "top_k(x, 1)", "inputs": {"x": ["NaN", 2]}, "encoding": "b64"},
        {"expr": "arange(50000)"},
    ]
    accepted = http.post("/v1/jobs", json={"items": items})
    assert (accepted.status_code, accepted.json()["state"]) == (202, "queued")
    job = http.get(f"{accepted.headers['location']}?wait=60").json()
    assert (job["state"], job["progress"]) == ("failed", {"done": 3, "failed": 1, "total": 4, "fraction": 1})
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    for index, item in enumerate(items):
        direct = (
            http.post(f"/v1/ops/{item['op']}", json={"inputs": item["inputs"]})
            if "op" in item
            else http.post("/v1/run", json=item)
        )
        result = http.get(f"/v1/jobs/{job['id']}/results/{index}")
        assert (result.status_code, result.json()) == (direct.status_code, direct.json())
    page = http.get(f"/v1/jobs/{job['id']}/results?after=0&limit=2").json()
    assert ([entry["index"] for entry in page["results"]], page["next"]) == ([1, 2], 2)
    for missing in ("4", "-1", "9" * 30):
        refusal(http.get(f"/v1/jobs/{job['id']}/results/{missing}"), "not_found")
    assert server.metric('jobs{state="failed"}') >= 1


def test_many_items_and_a_ref_as_of_the_submission(client):
    client.put_tensor("base", np.arange(100_000))
    items = [{"op": "add", "inputs": [np.array([number]), 1]} for number in range(1500)]
    job = client.submit_job(
        [*items, {"expr": "sum(x)", "inputs": {"x": {"ref": "base"}}, "outputs": [{"store": "base-total"}]}]
    )
    client.delete_tensor("base")
    assert client.wait_for_job(job["id"], 60)["state"] == "succeeded"
    assert [result["output"].item() for result in client.list_job_results(job["id"])[:-1]] == list(range(1, 1501))
    assert client.get_tensor(client.get_job_result(job["id"], 1500)["output"]["ref"]) == sum(range(100_000))
    client.delete_job(job["id"])
    assert job["id"] not in [each["id"] for each in client.list_jobs()]


def test_cancelling_stops_a_running_item(client):
    endless = {"expr": "sum(" + "sin(1e30 * " * 50 + "astype(arange(9000)[:, None] + arange(9000), float64)" + ")" * 51}
    job = client.submit_job([ADD, endless])["id"]
    while client.get_job(job, wait=0.05)["progress"]["done"] == 0:
        pass
    with pytest.raises(errors.NotReady):
        client.wait_for_job(job, 0.2)
    assert client.cancel_job(job)["state"] == "cancelled"
    assert client.wait_for_job(client.submit_job([ADD])["id"], 30)["state"] == "succeeded"
    first, second = client.list_job_results(job)
    assert (first["output"].tolist(), type(second)) == ([3], errors.NotReady)


def test_submissions(tmp_path):
    with in_process(data_dir=tmp_path, run_jobs=False, max_job_items=3, max_queued_items=4) as http:

        def submit(*items, **headers):
            return http.post("/v1/jobs", json={"items": items}, headers=headers)

        refused = submit(ADD, {"op": "onnx.Add", "inputs": [[1], [0.5]]})
        assert refusal(refused, "dtype_mismatch").startswith("items[1]: onnx.Add")
        assert refused.json()["loc"] == ["items", 1]
        refusal(submit(), "invalid_request")
        refusal(submit({**ADD, "atrs": {}}), "invalid_request")
        refusal(submit({"op": "abs", "inputs": [{"uri": str(tmp_path / "x.npy")}]}), "forbidden")
        refusal(submit(*[ADD] * 4), "limit_exceeded")
        assert http.get("/v1/jobs").json() == {"jobs": [], "next": None}

        first = submit(ADD, ADD, ADD, **{"idempotency-key": "k"})
        assert submit(ADD, ADD, ADD, **{"idempotency-key": "k"}).json() == first.json()
        refusal(submit(ADD, **{"idempotency-key": "k"}), "conflict")
        refusal(submit(ADD, ADD), "overloaded")
        refusal(http.get(f"/v1/jobs/{first.json()['id']}/results/0"), "not_ready")
        assert "tensorops_job_items_waiting 3.0" in http.get("/metrics").text

        second = submit(ADD).json()
        page = http.get("/v1/jobs?limit=1").json()
        assert page == {"jobs": [second], "next": second["id"]}
        assert http.get(f"/v1/jobs?after={page['next']}").json()["jobs"] == [first.json()]
        for response in (http.get("/v1/jobs/x"), http.delete("/v1/jobs/%2E%2E"), http.post("/v1/jobs/%00/cancel")):
            refusal(response, "not_found")


def test_a_database_that_does_not_answer_holds_up_only_jobs(tmp_path, monkeypatch):
    answer, asked = threading.Event(), threading.Semaphore(0)
    monkeypatch.setattr(Jobs, "page", lambda *_: asked.release() or (answer.wait(60) and []))
    with in_process(data_dir=tmp_path) as http, ThreadPoolExecutor(40) as callers:
        try:
            waiting = [callers.submit(http.get, "/v1/jobs") for _ in range(40)]
            assert all(asked.acquire(timeout=60) for _ in range(4))
            wait_for(lambda: http.get("/readyz?exclude=jobs").is_success)
            assert http.put("/v1/tensors/t", json=[1]).is_success
            assert not any(call.done() for call in waiting)
        finally:
            answer.set()
