import asyncio
import subprocess
import sys

import httpx
import numpy as np
import pytest

from support.servers import free_port
from support.tensors import assert_same_bits, edges, strided
from tensorops import errors, ops
from tensorops.client import AsyncClient, Client, clients
from tensorops.schemas.dtypes import DType

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class OnlyDLPack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return X


@pytest.mark.parametrize("repeats", [1, 20_000])
def test_every_dtype_comes_back_exact_aligned_and_writable(client, repeats):
    for dtype in DType:
        x = np.tile(edges(dtype), repeats)
        for result in (client.call("where", True, x, x), *client.evaluate("x, x[::-1][::-1]", x=x)):
            assert_same_bits(result, x)
            assert result.flags.writeable
            assert result.flags.aligned


@pytest.mark.parametrize("transport", [None, httpx.HTTPTransport], ids=["direct", "httpx"])
def test_a_large_result_is_a_view_of_the_reply_and_progress_is_reported(server, transport):
    x, reports = np.arange(2**20), []
    with Client(
        server.url, transport=transport and transport(), on_progress=lambda *done: reports.append(done)
    ) as client:
        client.put_tensor("viewed", x)
        for result in (client.call("add", x, 0), client.get_tensor("viewed")):
            assert_same_bits(result, x)
            assert result.flags.writeable
            assert not result.flags.owndata
        client.delete_tensor("viewed")
    assert sum(done == total for done, total in reports) == 4


@pytest.mark.parametrize(
    "given", [X.astype(">f4"), strided(X), OnlyDLPack(), OnlyArray(), {"data": X, "device": "ipu:0"}]
)
def test_the_client_and_the_in_process_interface_take_the_same_things(client, given):
    for caller in (client, ops):
        assert_same_bits(caller.call("add", given, np.float32(1)), X + 1)
        assert_same_bits(caller.call("sum", given, axis=np.int64(0), dtype=np.float64), X.sum(0, float))
        assert_same_bits(caller.call("clip", given, max=np.array([2, 2, 2], "f4")), X.clip(max=2))
        assert [part.shape for part in caller.call("top_k", given, k=2)] == [(2, 2), (2, 2)]
        assert_same_bits(caller.call("concat", [given, X]), np.concat([X, X]))
        assert_same_bits(caller.call("full", shape=np.array([2]), fill_value=np.float64(1), dtype=float), np.ones(2))
        for unreadable in (object(), [X, X], np.ma.masked_array([1], [True]), np.array(["a"])):
            with pytest.raises(errors.InvalidTensor):
                caller.call("abs", unreadable)


def test_refusals_are_typed(client):
    with pytest.raises(errors.DTypeMismatch) as refused:
        client.call("onnx.Add", X, [1])
    assert (refused.value.code, refused.value.status) == ("dtype_mismatch", 422)
    for name in ("a/b?c", "..", "nothing"):
        with pytest.raises(errors.NotFound):
            client.call(name, X)
    with Client(f"127.0.0.1:{free_port()}", retries=0) as nobody, pytest.raises(errors.Unavailable, match="no answer"):
        nobody.list_devices()


def test_the_other_routes(client):
    assert client.get_op("where") in client.list_ops()
    assert client.list_devices()[0]["name"] == "cpu"
    assert client.run_op("argwhere", [{"dtype": "bool", "shape": [5]}], dry_run=True)["output"]["shape"] == [None, 1]
    assert (
        client.run({"x": X}, nodes=[{"name": "n", "op": "add", "inputs": ["x", X]}], outputs=["n"])["n"].tolist()
        == (2 * X).tolist()
    )

    client.put_program("shift", {"inputs": {"x": None, "by": X}, "expr": "x + by"})
    assert client.get_program("shift") in client.list_programs()
    assert_same_bits(client.run_program("shift", [1])["output"], X + 1)
    client.delete_program("shift")

    half = X.astype(DType.BFLOAT16.numpy)
    version = client.put_tensor("acc", half, device="ipu:0", ttl=60, if_absent=True)["version"]
    assert client.call("add_", {"ref": "acc"}, 1)["version"] == client.get_tensor_and_version("acc")[1] == version + 1
    with pytest.raises(errors.VersionMismatch):
        client.swap_tensor("acc", 0, if_version=version)
    assert client.get_tensor("acc", "1,1:").tolist() == [5, 6]
    assert_same_bits(client.swap_tensor("acc", 0), half + half.dtype.type(1))
    assert "acc" in [entry["name"] for entry in client.list_tensors()]
    client.delete_tensor("acc")


def test_the_async_client_has_the_same_methods(server):
    async def use():
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(client.is_ready(), *(client.call("add", large, number) for number in range(3)))

    large = np.arange(2**18)
    is_ready, *sums = asyncio.run(use())
    assert is_ready
    assert_same_bits(np.stack(sums), large + np.arange(3)[:, None])


def test_retries_honour_retry_after_and_repeat_no_update(server, monkeypatch):
    pauses, faults = [], []

    class Flaky(httpx.HTTPTransport):
        def handle_request(self, request):
            fault = faults.pop(0) if faults else None
            if fault == "busy":
                return httpx.Response(503, headers={"retry-after": "7"})
            response = super().handle_request(request)
            if fault == "reply lost":
                response.close()
                raise httpx.ReadError("reset", request=request)
            return response

    monkeypatch.setattr(clients.time, "sleep", pauses.append)
    with Client(server.url, transport=Flaky()) as client:
        client.put_tensor("retried", [0])
        faults += ["busy", "reply lost"]
        client.call("add_", {"ref": "retried"}, 1)
        assert client.get_tensor("retried").tolist() == [1]
        assert 7 <= pauses[0] < 8
        client.put_program("retried", {"expr": "1"})
        faults += ["reply lost"]
        client.delete_program("retried")
        faults += ["busy"]
        with pytest.raises(errors.NotFound):
            client.delete_program("retried")
        faults += ["busy"] * 4
        with pytest.raises(errors.Unavailable):
            client.call("abs", 1)


def test_importing_the_client_loads_no_server_or_compiler():
    code = "import sys, tensorops.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"fastapi", "llvmlite", "tensorops.ops"} & set(loaded)
