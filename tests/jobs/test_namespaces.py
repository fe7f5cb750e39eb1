"""Jobs of several namespaces in one queue."""

import logging
import time
from contextlib import closing

import numpy as np
import pytest

from support.jobs import Bench, submit
from tensorops.schemas import errors
from tensorops.service.jobs.workers import supervisor, turns
from tensorops.service.keys import Allowance, Caller

ONE = {"expr": "1"}


@pytest.fixture
def bench(tmp_path):
    made = Bench(tmp_path, max_queued_items=100, job_retention_bytes=100_000)
    yield made
    made.close()


def team(bench, namespace, **allowance):
    return bench.manager.within(Caller(namespace=namespace, allowance=Allowance(**allowance), fraction=0.5))


def test_a_job_stores_in_its_namespace_and_within_its_quota(bench):
    a = team(bench, "a", max_bytes=10_000)
    job = submit(a, *({"expr": f"zeros({size})", "outputs": [{"store": f"t{size}"}]} for size in (2, 2000)))
    bench.work()
    assert a.tensors.get("t2").tensor.shape == (2,)
    assert bench.manager.tensors.find("t2") is None
    with pytest.raises(errors.StorageFull, match="10,000 that the namespace has"):
        a.result(job, 1)


def test_a_namespaces_roots_replace_the_services(bench):
    (own := bench.root / "a").mkdir()
    np.save(own / "x.npy", [-1])
    np.save(bench.root / "x.npy", [-2])
    a, item = team(bench, "a", allow_root=[str(own)]), {"op": "abs", "inputs": [{"uri": "x.npy"}]}
    job, other = submit(a, item), bench.submit(item)
    bench.work()
    assert [manager.result(each, 0)["outputs"][0]["data"] for manager, each in ((a, job), (bench.manager, other))] == [
        1,
        2,
    ]
    for manager in (a, team(bench, "b", allow_root=[])):
        for refused in ({**item, "inputs": [{"uri": "../x.npy"}]}, {"expr": "x", "each": {"x": f"{bench.root}/*"}}):
            with pytest.raises(errors.Forbidden):
                submit(manager, refused)


def test_a_job_that_was_queued_with_the_services_roots_keeps_them(bench):
    job = submit(a := team(bench, "a"), {"op": "abs", "inputs": [bench.saved("x.npy", [-2])]})
    bench.sql("UPDATE tensorops_jobs SET first_root = NULL, allowance = $1", '{"allow_root": null}')
    bench.work()
    assert a.result(job, 0)["outputs"][0]["data"] == 2


def test_a_flood_leaves_room_in_the_queue_and_takes_turns(bench):
    a, b = team(bench, "a"), team(bench, "b")
    flood = [submit(a, *[ONE] * 25) for _ in range(3)]
    with pytest.raises(errors.Overloaded, match="75 of your items"):
        submit(a, ONE)
    modest = [submit(b, *[ONE] * 12) for _ in range(2)]
    with pytest.raises(errors.Overloaded, match="24 of your items"):
        submit(b, ONE, ONE)
    order = []
    while lease := bench.leases.take():
        order.append(lease.job)
        bench.worker._serve(lease)
    assert order == [flood[0], modest[0], flood[1], modest[1], flood[2]]


def test_one_namespaces_results_neither_shut_out_nor_push_out_anothers(bench):
    a, b, large = team(bench, "a"), team(bench, "b"), {"expr": "zeros(30000, dtype=int8)"}
    unread = [submit(a, large) for _ in range(4)]
    bench.work()
    with pytest.raises(errors.StorageFull):
        submit(a, ONE)
    modest = submit(b, large)
    bench.work()
    b.record_fetched(modest, b.results(modest, 0, 1)[0])
    assert bench.kept() == {*unread, modest}


def test_the_log_has_each_change_of_state(bench, caplog):
    a = team(bench, "a")
    with caplog.at_level(logging.INFO, "tensorops"):
        job = submit(a, {"op": "take", "inputs": [[1], 3]})
        bench.work()
        a.retry(job)
        a.cancel(job)
        a.cancel(job)
    lines = [(line.job, line.namespace, line.state) for line in caplog.records if line.message == "job"]
    assert lines == [(job, "a", state) for state in ("queued", "running", "failed", "queued", "cancelled")]


def test_a_job_counts_as_stalled_until_it_gets_further_whatever_the_others_do(bench):
    def seconds(name):
        samples = supervisor.Supervisor(bench.settings, None, bench.worker._folder, None).samples()
        return next(sample.value for sample in samples if sample.name == f"job_{name}_seconds")

    job = submit(team(bench, "a"), ONE)
    bench.sql("UPDATE tensorops_jobs SET created = $1", time.time() - 1000)
    held = bench.leases.take()
    bench.run(ONE)
    bench.leases.renew(held, 0)
    assert seconds("stalled") >= 1000
    assert [row[:2] for row in bench.sql(supervisor._STALLED, time.time())] == [(job, "a")]
    bench.leases.renew(held, 0.1)
    assert (seconds("oldest") >= 1000, bench.sql(supervisor._STALLED, time.time())) == (True, [])


def test_results_count_toward_the_quota_and_those_that_were_read_give_way(tmp_path):
    with closing(Bench(tmp_path)) as bench:
        a, large = team(bench, "a", max_bytes=1_000_000), {"expr": "zeros(900000, dtype=int8)"}
        first, second, third = (bench.work() or submit(a, large) for _ in range(3))
        bench.work()
        with pytest.raises(errors.StorageFull, match="1,000,000 that the namespace has"):
            a.result(third, 0)
        a.record_fetched(first, a.results(first, 0, 1)[0])
        a.retry(third)
        bench.work()
        assert (a.jobs.get(third).state, bench.kept()) == ("succeeded", {second, third})
        job = submit(a, {"expr": "arange(500000)", "outputs": [{"uri": "out.npy"}]})
        bench.work()
        assert "the item's chunks would take 4,000,000 bytes" in a.jobs.get(job).reason


def test_a_streaming_item_gives_way_to_another_namespace_between_chunks(bench, monkeypatch):
    monkeypatch.setattr(turns, "_LONGEST", 0)
    monkeypatch.setattr(turns, "_OF_STARTING", 0)
    x, a, b = np.arange(400_000), team(bench, "a"), team(bench, "b")
    item = {"expr": "x + 1", "inputs": {"x": bench.saved("x.npy", x)}}
    long, later = (submit(a, {**item, "outputs": [{"uri": f"{name}.npy"}]}) for name in ("long", "later"))
    held = bench.leases.take()
    other = submit(b, {"expr": "sum(x)", "inputs": item["inputs"]})
    bench.worker._serve(held)
    assert a.jobs.get(long).state == "running"
    order = []
    while lease := bench.leases.take():
        order.append(lease.job)
        bench.worker._serve(lease)
    assert (order[:2], order.index(later)) == ([other, long], len(order) - order.count(later))
    assert (np.load(bench.root / "long.npy") == x + 1).all()
    assert b.result(other, 0)["outputs"][0]["data"] == x.sum()


def test_a_small_item_that_stores_runs_beside_a_large_one(bench):
    job = submit(b := team(bench, "b"), {"expr": "1 + 2", "outputs": [{"store": "three"}]})
    bench.worker._serve(bench.leases.take(beside="another job"))
    assert (b.jobs.get(job).state, b.tensors.get("three").tensor.values) == ("succeeded", 3)
