"""A request reads and writes as one step. Each test makes another change at the worst moment."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.servers import in_process, refusal, wait_for
from tensorops.ops import cancellation
from tensorops.ops.cancellation import uninterrupted
from tensorops.ops.engine import Engine
from tensorops.schemas.tensors import Tensor
from tensorops.service.store.pins import Pins
from tensorops.service.store.replies import Answer
from tensorops.service.store.tensors.changes import Change, commit
from tensorops.service.store.tensors.residents import Tensors

A_AND_B = {"a": {"ref": "a"}, "b": {"ref": "b"}}
LARGE_ZERO = "min(arange(1000000))"  # too much work for a quick call


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with in_process(data_dir=tmp_path_factory.mktemp("isolation"), sync=False) as http:
        yield http


@pytest.fixture
def http(service):
    for name in "ab":
        service.put(f"/v1/tensors/{name}", json=[0]).raise_for_status()
    return service


@pytest.fixture
def after_reading_a(monkeypatch):
    """Arranges for tensors to be given new values right after `a` is next read."""

    def arrange(reader=Tensors, **arrays):
        find, is_due = reader.find, [True]

        def apply(transaction):
            for name, array in arrays.items():
                transaction.put(name, Tensor.of(np.array(array)), None)
            return Answer(200, {}, b"")

        def find_and_change(tensors, name):
            found = find(tensors, name)
            if name == "a" and is_due and is_due.pop():
                store = tensors if reader is Tensors else tensors.tensors.within("default")
                with uninterrupted():  # The event loop's allowance is for the call.
                    assert commit(store, [Change(frozenset(arrays), apply)]) == [Answer(200, {}, b"")]
            return found

        monkeypatch.setattr(reader, "find", find_and_change)

    return arrange


def value(http, name):
    return http.get(f"/v1/tensors/{name}").json()["data"]


def store(http, expr, name, **inputs):
    return http.post("/v1/run", json={"expr": expr, "inputs": inputs or A_AND_B, "outputs": [{"store": name}]})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/run", {"expr": "a + b", "inputs": A_AND_B}),
        ("/v1/ops/add", {"inputs": list(A_AND_B.values())}),
        ("/v1/programs/total/run", {}),
        ("/v2/models/total/infer", {"inputs": []}),
    ],
)
def test_a_call_sees_its_refs_as_of_one_moment(http, after_reading_a, path, body):
    http.put("/v1/programs/total", json={"expr": "a + b", "inputs": A_AND_B})
    after_reading_a(a=[-1], b=[1])
    assert http.post(path, json=body).json()["outputs"][0]["data"] == [0]
    assert value(http, "b") == [1]


def test_so_does_a_comparison(http, after_reading_a):
    after_reading_a(a=[-1], b=[1])
    body = {"op": "add", "inputs": list(A_AND_B.values()), "observed": [0]}
    assert http.post("/v1/compare", json=body).json()["observed"]["passes"]


@pytest.mark.slow
def test_so_does_a_job_over_all_its_items(http, after_reading_a):
    after_reading_a(Pins, a=[-1], b=[1])
    job = http.post(
        "/v1/jobs", json={"items": [{"op": "positive", "inputs": [ref]} for ref in A_AND_B.values()]}
    ).json()
    assert http.get(f"/v1/jobs/{job['id']}?wait=50").json()["state"] == "succeeded"
    results = http.get(f"/v1/jobs/{job['id']}/results").json()["results"]
    assert [result["outputs"][0]["data"] for result in results] == [[-1], [1]]


def test_a_mix_of_moments_causes_no_refusal(http, after_reading_a):
    for name in "ab":
        http.put(f"/v1/tensors/{name}", json=[0, 0, 0])
    after_reading_a(a=[1, 2], b=[3, 4])
    assert http.post("/v1/run", json={"expr": "a + b", "inputs": A_AND_B}).json()["outputs"][0]["data"] == [4, 6]


def test_renewing_a_time_to_live_loses_no_update(http, after_reading_a):
    after_reading_a(a=[5])
    assert "expires_at" in http.put("/v1/tensors/a?ttl=3600", json={"ref": "a"}).json()
    assert value(http, "a") == [5]


def test_a_swap_from_a_ref_takes_its_latest_value(http, after_reading_a):
    after_reading_a(a=[5], b=[6])
    assert http.post("/v1/tensors/b/swap", json={"ref": "a"}).json()["data"] == [6]
    assert value(http, "b") == [5]


def test_a_swap_s_bare_values_take_the_dtype_of_what_they_replace(http, after_reading_a):
    after_reading_a(a=[0.5])
    assert http.post("/v1/tensors/a/swap", json=[1]).json()["dtype"] == "float64"
    assert http.get("/v1/tensors/a").json()["dtype"] == "float64"


@pytest.mark.parametrize("zero", ["0", LARGE_ZERO])
@pytest.mark.parametrize("target", ["a", "b"])
def test_a_store_is_of_what_is_current_when_it_commits(http, after_reading_a, zero, target):
    after_reading_a(a=[5, 6])
    assert store(http, f"a + 1 + {zero}", target, a={"ref": "a"}).is_success
    assert value(http, target) == [6, 7]


def test_a_program_s_declarations_hold_for_the_version_that_it_runs_on(http, after_reading_a):
    http.put("/v1/programs/narrow", json={"expr": "x + 1", "inputs": {"x": {"shape": [1]}}})
    after_reading_a(a=[5, 6])
    reply = http.post("/v1/programs/narrow/run", json={"inputs": [{"ref": "a"}], "outputs": [{"store": "a"}]})
    refusal(reply, "shape_mismatch")


def test_two_stores_that_read_each_other_take_turns(http):
    """Each call makes its tensor one more than the larger. Two that ran on the same versions would count once."""
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda name: store(http, "maximum(a, b) + 1", name).is_success, "ab" * 30))
    assert max(value(http, "a") + value(http, "b")) == 60


@pytest.mark.slow
@pytest.mark.parametrize("stuck_run", [0, 1], ids=["ahead of the locks", "under the locks"])
def test_a_store_that_passes_its_deadline_changes_nothing(tmp_path, monkeypatch, after_reading_a, stuck_run):
    execute, runs, is_stuck = Engine.execute, itertools.count(), threading.Event()

    def execute_or_stick(*arguments):
        if next(runs) == stuck_run:
            is_stuck.set()
            wait_for(cancellation.check_cancelled)
        return execute(*arguments)

    with in_process(data_dir=tmp_path, deadline=2) as http, ThreadPoolExecutor(1) as pool:
        http.put("/v1/tensors/a", json=[0])
        after_reading_a(a=[5])
        monkeypatch.setattr(Engine, "execute", execute_or_stick)
        stuck = pool.submit(store, http, f"a + 1 + {LARGE_ZERO}", "a", a={"ref": "a"})
        assert is_stuck.wait(30)
        assert http.put("/v1/tensors/b", json=[1]).is_success
        assert not stuck.done()
        refusal(stuck.result(), "deadline_exceeded")
        assert http.post("/v1/tensors/a/swap", json=0).json()["data"] == [5]
