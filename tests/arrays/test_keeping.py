"""What an array stands for after a store or another write, and what is computed once."""

import asyncio
import threading
import weakref

import httpx
import numpy as np
import pytest

import tensorops.array_api as xp
from support.servers import in_process
from support.tensors import assert_close
from tensorops import errors
from tensorops.array_api import running
from tensorops.client import AsyncClient, Client
from tensorops.service.keys import Key, digest_of, editing

SIZES = [3, 40_000]  # A value of the second is kept on the service.


@pytest.fixture
def put(client):
    def put(name, values, **options):
        client.put_tensor(name, values)
        return client.array(name, **options)

    yield put
    for entry in client.list_tensors("kept"):
        client.delete_tensor(entry["name"])


@pytest.fixture
def sent(monkeypatch):
    """How many nodes each call had."""
    counts, make = [], running._request

    def counting(*arguments):
        request, names = make(*arguments)
        counts.append(len(request["nodes"]))
        return request, names

    monkeypatch.setattr(running, "_request", counting)
    return counts


def write_from_outside(server, name, values):
    server.http.put(f"/v1/tensors/{name}", json=values.tolist()).raise_for_status()


def only(values):
    (value,) = np.unique(np.asarray(values))
    return value


@pytest.mark.parametrize("size", SIZES)
def test_an_array_stands_for_what_was_stored(client, put, sent, size):
    w = put("kept", np.ones(size))
    for _ in range(3):
        w = w * 2
        client.store_array("kept", w)
    for _ in range(2):
        w += 1
        client.store_array("kept", w)
    assert sent == [2] * 5
    assert only(w) == only(client.get_tensor("kept")) == 10


@pytest.mark.parametrize("size", SIZES)
def test_other_arrays_keep_the_old_value(server, client, put, size):
    a, b = put("kept-a", np.full(size, 1.0)), put("kept-b", np.full(size, 2.0), shape=[None])
    view, total = a[1:], a + b
    with Client(server.url) as twin:
        twin.store_array("kept-a", b)
        client.store_array("kept-b", a)
        assert [only(each) for each in (a, b, view, total)] == [1, 2, 1, 3]
    assert [only(client.get_tensor(name)) for name in ("kept-a", "kept-b")] == [2, 1]
    del a, b, view, total
    client.compute(xp.zeros(1))
    assert client.list_tensors("lazy-") == []


@pytest.mark.parametrize("size", SIZES)
def test_a_swap_in_two_tasks(server, client, put, size):
    async def swap():
        async with AsyncClient(server.url) as client:
            a, b = await client.array("kept-a"), await client.array("kept-b")
            await asyncio.gather(client.store_array("kept-a", b), client.store_array("kept-b", a))

    put("kept-a", np.full(size, 1.0)), put("kept-b", np.full(size, 2.0))
    asyncio.run(swap())
    assert [only(client.get_tensor(name)) for name in ("kept-a", "kept-b")] == [2, 1]
    assert client.list_tensors("lazy-") == []


def test_a_store_through_another_address_is_not_followed(server, put):
    w = put("kept", np.ones(3))
    doubled = w * 2
    with Client(server.url, transport=httpx.HTTPTransport()) as other:
        other.store_array("kept", xp.zeros(3))
    for each in (w, doubled):
        with pytest.raises(errors.VersionMismatch, match=r"'kept'.*overwritten"):
            np.asarray(each)


def test_a_refused_store_changes_no_array(client, put):
    w = put("kept", np.ones(3))
    with pytest.raises(errors.VersionMismatch, match="If-Match"):
        client.store_array("kept", w * 2, if_version=10**9)
    client.put_tensor("kept", np.full(3, 5.0))
    assert only(w) == 5


@pytest.mark.parametrize(
    "write",
    [
        lambda client: client.put_tensor("kept", np.full(3, 2.0)),
        lambda client: client.swap_tensor("kept", 2),
        lambda client: client.patch_tensor("kept", add=1, slice=":"),
        lambda client: client.patch_tensors({"kept": {"add": 1, "slice": ":"}}),
        lambda client: client.call("add_", {"ref": "kept"}, 1),
        lambda client: client.run({"x": {"ref": "kept"}}, expr="x + 1", outputs=[{"store": "kept"}]),
    ],
)
def test_a_handle_and_its_views_follow_a_write_and_no_other_array_does(client, put, write):
    w = put("kept", np.ones(3))
    view, copied, computed = w[1:], w.copy(), w * 3
    assert only(view) == 1
    assert only(computed) == 3
    write(client)
    assert [only(each) for each in (w, view, computed, w * 3)] == [2, 2, 3, 6]
    with pytest.raises(errors.VersionMismatch, match="overwritten"):
        np.asarray(copied)


def test_a_write_from_outside_changes_no_array_that_has_been_read(server, client, put):
    w = put("kept", np.ones(SIZES[1]))
    read, stored = w * 2, w * 3
    assert float(read.max()) == 2
    client.store_array("kept-out", stored)
    for name in ("kept", "kept-out"):
        write_from_outside(server, name, np.zeros(SIZES[1]))
    assert float(w.max()) == 0
    for each in (read, stored):
        with pytest.raises(errors.VersionMismatch, match="overwritten"):
            float(each.min())


def test_a_query_is_answered_beside_a_writer(server, client, put):
    class Raced(httpx.HTTPTransport):
        def handle_request(self, request):
            if request.url.path == "/v1/run":
                (thread := threading.Thread(target=client.call, args=("add_", {"ref": "kept"}, 1))).start()
                thread.join()
            return super().handle_request(request)

    put("kept", np.zeros(3))
    with Client(server.url, transport=Raced()) as raced:
        assert float(raced.array("kept").max()) == only(client.get_tensor("kept"))


def descend(ns, x, steps, look=float):
    """It looks only at a scalar, and one of the value before the update at that."""
    for _ in range(steps):
        residual = 3 - x
        x = x + residual / 64
        look(ns.max(residual))
    return x


@pytest.mark.parametrize("size", [3, pytest.param(40_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_resident", [False, True])
def test_work_grows_as_the_loop_does(client, put, sent, size, is_resident):
    start = np.zeros(size)
    x = descend(xp, put("kept", start) if is_resident else xp.asarray(start), 40)
    assert max(sent) <= (4 if size == 3 or not is_resident else 16)
    assert len(client.list_tensors("lazy-")) <= 3
    assert_close(np.asarray(x), descend(np, start, 40))


def test_a_value_is_computed_once_and_its_graph_is_released(sent):
    x = xp.asarray([1.0, 2.0])
    first, x = weakref.ref(x._node), x * 2
    assert x.tolist() == x.tolist() == [2, 4]
    assert (sent, first()) == ([1], None)


def test_a_loop_that_never_looks_holds_a_bounded_graph(sent):
    x = xp.asarray([0])
    first = weakref.ref(x._node)
    for _ in range(1100):
        x = x + 1
    assert first() is None
    assert (x.tolist(), sum(sent)) == ([1100], 1100)


@pytest.mark.slow
def test_more_results_than_one_call_may_have():
    x = xp.ones(())
    assert xp.compute(*(x * place for place in range(1200))) == tuple(range(1200))


@pytest.mark.slow
def test_a_graph_over_the_limit_runs_in_parts(tmp_path):
    async def run(url):
        async with AsyncClient(url) as client:
            await client.put_tensor("x", np.zeros(3))
            (x,) = await client.compute(descend(xp, await client.array("x"), 400, look=id))
            return x

    with in_process(data_dir=tmp_path, max_nodes=200) as http:
        assert_close(asyncio.run(run(str(http.base_url))), descend(np, np.zeros(3), 400))


@pytest.mark.slow
def test_a_key_that_cannot_store(tmp_path, sent):
    with editing(keys := tmp_path / "keys.json") as file:
        for role in ("read", "write"):
            file.keys[role] = Key(namespace="team", role=role, sha256=digest_of(role.encode()))
    with in_process(data_dir=tmp_path / "data", keys_file=keys) as http:
        with Client(str(http.base_url), api_key="write") as client:
            client.put_tensor("x", start := np.zeros(SIZES[1]))
        with Client(str(http.base_url), api_key="read") as client:
            assert_close(np.asarray(descend(xp, client.array("x"), 30)), descend(np, start, 30))
    assert max(sent) <= 16


@pytest.mark.slow
def test_a_store_is_refused_if_a_value_in_use_cannot_be_kept(tmp_path):
    with in_process(data_dir=tmp_path, max_resident_bytes=30e6) as http, Client(str(http.base_url)) as client:
        client.store_array("x", xp.ones(2_200_000))
        x = client.array("x")
        with pytest.raises(errors.LimitExceeded, match="'x' was not overwritten"):
            client.store_array("x", xp.zeros(3))
        assert float(x.min()) == 1
