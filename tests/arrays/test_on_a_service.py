import asyncio
import pickle
import subprocess
import sys

import httpx
import numpy as np
import pytest
import xarray

import tensorops.array_api as xp
from support.servers import in_process
from support.tensors import assert_close, assert_same_bits
from tensorops import errors
from tensorops.client import AsyncClient, Client

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
VECTOR = {"dtype": "float32", "shape": [None]}


class Counting(httpx.HTTPTransport):
    count = 0

    def handle_request(self, request):
        self.count += 1
        return super().handle_request(request)


@pytest.fixture
def table(client):
    client.put_tensor("lazy", TABLE)
    yield client.array("lazy")
    client.delete_tensor("lazy")


@pytest.fixture
def traced(client):
    yield lambda function, **inputs: client.put_program("traced", function, inputs=inputs)
    for entry in client.list_programs():
        if entry["name"] == "traced":
            client.delete_program("traced")


def test_a_graph_is_one_call(server, table):
    with Client(server.url, transport=(transport := Counting())) as client:
        scores = client.array("lazy") @ xp.asarray([1, 0, -2], dtype=xp.float32)
        picked = scores[scores < -5]
        assert (scores.shape, picked.ndim, transport.count) == ((4,), 1, 1)
        values, total = xp.compute(picked, xp.sum(scores))
        assert (values.tolist(), total, transport.count) == ([-7, -10, -13], -34, 2)
        assert xp.compute(xp.arange(3) * 2, xp.asarray([1.5]), client=client)[0].tolist() == [0, 2, 4]
        assert (transport.count, len(picked)) == (3, 3)
        with pytest.raises(errors.PlacementMismatch, match="different services"):
            client.array("lazy") + table
        with pytest.raises(errors.PlacementMismatch, match="different services"):
            xp.compute(table, client=client)
    with Client(server.url) as twin:
        assert_same_bits(np.asarray(twin.array("lazy") + table), 2 * TABLE)


def test_only_store_array_changes_a_resident_tensor(client, table):
    version = client.get_tensor_and_version("lazy")[1]
    table[0] = -1
    table[table > 9] = 0
    table += 1
    changed = np.asarray(table)
    assert changed.tolist() == [[0, 0, 0], [4, 5, 6], [7, 8, 9], [10, 1, 1]]
    assert_same_bits(np.asarray(client.array("lazy")), TABLE)
    stored = client.store_array("lazy", table, if_version=version)
    assert (stored["name"], stored["version"] > version) == ("lazy", True)
    assert_same_bits(client.get_tensor("lazy"), changed)
    with pytest.raises(errors.VersionMismatch):
        client.store_array("lazy", table, if_version=version)


def test_a_resident_tensor_is_read_at_each_run_and_held_to_its_form(client, table):
    growing = client.array("lazy", shape=[None, 3])
    client.put_tensor("lazy", -TABLE)
    assert float(xp.sum(table)) == -66
    client.put_tensor("lazy", TABLE[:2])
    assert (growing.shape, float(xp.sum(growing))) == ((2, 3), 15)
    with pytest.raises(errors.ShapeMismatch, match="lazy"):
        np.asarray(table)
    client.put_tensor("lazy", TABLE[:, :1])
    with pytest.raises(errors.ShapeMismatch, match=r"not \[\?, 3\]"):
        np.asarray(growing + xp.ones(3))
    with pytest.raises(errors.ShapeMismatch, match=r"not \[\?, 3\]"):
        client.array("lazy", shape=[None, 3])
    with pytest.raises(errors.NotFound):
        client.array("no-such-tensor")


@pytest.mark.slow
def test_a_resident_tensor_larger_than_any_result(tmp_path):
    with in_process(data_dir=tmp_path, max_result_bytes=10_000) as http, Client(str(http.base_url)) as client:
        client.put_tensor("large", np.arange(10_000))
        assert client.array("large")[[7, -1]].tolist() == [7, 9999]


def test_repeated_nodes_read_their_refs_and_scalars_anew(client, table):
    for scale, offset in ((1, 1), (2, 1), (2, 1.0), (2, True)):
        client.put_tensor("lazy", ids := np.arange(3, dtype=np.int8) * scale)
        for inputs, operand in (({}, {"ref": "lazy"}), ({"x": {"ref": "lazy"}}, "x")):
            nodes = [{"name": "y", "op": "add", "inputs": [operand, offset]}]
            assert_same_bits(client.run(inputs, nodes=nodes, outputs=["y"])["y"], ids + offset)


def test_placement_follows_a_resident_tensor(client, table):
    client.put_tensor("lazy", TABLE, device="ipu:1")
    placed = client.array("lazy")
    total = placed + xp.ones(3, device=placed.device)
    assert (total.device, total.to_device("cpu").tolist()) == ("ipu:1", (TABLE + 1).tolist())


def test_an_async_client(server, table):
    async def run():
        async with AsyncClient(server.url) as client:
            total = xp.sum(await client.array("lazy"))
            with pytest.raises(errors.InvalidRequest, match="await"):
                float(total)
            rows = await client.array("lazy", shape=[None, 3])
            with pytest.raises(errors.InvalidGraph, match="not known until"):
                TABLE[: rows.shape[0]]
            return await client.compute(total)

    assert asyncio.run(run()) == (66,)


def test_a_function_as_a_program_with_free_sizes(client, traced):
    entry = traced(lambda x: x / xp.max(x), x=VECTOR)
    assert [(port["name"], port["dtype"], port["shape"]) for port in entry["inputs"] + entry["outputs"]] == [
        ("x", "float32", [None]),
        ("output", "float32", [None]),
    ]
    for size in (1, 7, 5040):
        x = np.arange(1, size + 1, dtype=np.float32)
        assert_same_bits(client.run_program("traced", [x])["output"], x / size)


def test_a_program_with_masks_constants_resident_tensors_and_several_results(client, table, traced):
    def function(weights, ids, rows=table):
        picked = rows[ids] * np.float32([1, 2, np.inf])
        picked[np.isnan(picked) | (picked > 20)] = -np.inf
        picked[1:, 0] += weights[1:]
        return {"picked": picked, "mean": picked[picked > 0].mean(), "ids": ids}

    traced(function, ids={"dtype": np.int64, "shape": (None,)}, weights=VECTOR)
    for ids in (np.array([1]), np.array([3, 0, 3, 2, 1])):
        weights = np.linspace(0, 1, ids.size, dtype=np.float32)
        results, expected = client.run_program("traced", [ids, weights]), function(weights, ids, TABLE)
        assert list(results) == list(expected)
        for name, result in results.items():
            assert_close(result, np.asarray(expected[name]))


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda v: (v, v), ["output_0", "output_1"]),
        (lambda x: xp.top_k(x, 1), ["values", "indices"]),
        (xp.abs, ["output"]),
        (np.abs, ["output"]),
    ],
)
def test_the_names_of_a_programs_outputs(client, traced, function, names):
    assert [port["name"] for port in traced(function, x=VECTOR)["outputs"]] == names
    assert client.run_program("traced", [[3]])[names[0]].tolist() == [3]


@pytest.mark.parametrize(
    ("function", "inputs", "kind", "said"),
    [
        (lambda x: x if xp.sum(x) > 0 else -x, {"x": VECTOR}, errors.InvalidGraph, r"input 'x'.*xp\.where"),
        (lambda x: x if x > 0 else -x, {"x": {**VECTOR, "shape": [3]}}, errors.RankMismatch, r"xp\.where"),
        (lambda x: x / len(x), {"x": VECTOR}, errors.InvalidGraph, r"len\(\)"),
        (np.linalg.norm, {"x": VECTOR}, errors.InvalidGraph, "no value"),
        (lambda x: x[: x.shape[0] // 2], {"x": VECTOR}, TypeError, "not known until"),
        (lambda x: None, {"x": VECTOR}, errors.InvalidGraph, "must return"),
        (lambda x, y: x, {"x": VECTOR}, errors.ArityMismatch, "'y'"),
        (lambda x: x, {"x": {"dtype": "float32"}}, errors.InvalidTensor, "dtype and shape"),
        (lambda x: x, None, errors.InvalidRequest, "inputs="),
        ({"expr": "x"}, {"x": VECTOR}, errors.InvalidRequest, "only with a function"),
    ],
)
def test_what_cannot_be_traced(client, function, inputs, kind, said):
    with pytest.raises(kind, match=said):
        client.put_program("untraceable", function, inputs=inputs)


def test_a_size_that_depends_on_data_is_computed_on_the_service(table):
    assert xp.arange(9)[: table[table > 8].shape[0]].tolist() == [0, 1, 2]
    assert (xp.unique_values(table // 5).size, len(table[table[:, 0] > 0])) == (3, 3)


def test_a_program_reads_a_handle_at_each_call_and_bakes_nothing_of_it_in(client, table, traced):
    rows, doubled = client.array("lazy", shape=[None, 3]), table * 2
    for function in (lambda x: x / rows.shape[0], lambda x: x / float(table.max())):
        with pytest.raises(errors.InvalidGraph):
            traced(function, x=VECTOR)
    traced(lambda x: doubled @ x, x=VECTOR)
    assert client.run_program("traced", [[1, 0, 0]])["output"].tolist() == [0, 6, 12, 18]
    client.patch_tensor("lazy", append=[7, 7, 7])
    with pytest.raises(errors.VersionMismatch):
        client.run_program("traced", [[1, 0, 0]])
    traced(lambda x: x @ rows.T, x=VECTOR)
    client.patch_tensor("lazy", append=[8, 8, 8])
    assert client.run_program("traced", [[1, 0, 0]])["output"].tolist() == [0, 3, 6, 9, 7, 8]


@pytest.mark.slow
def test_a_large_array_is_downloaded_only_when_asked_for(client, table):
    large = xp.broadcast_to(table[0, 1], (2100, 2000)) * 2
    for function in (np.linalg.norm, np.cbrt, np.add.reduce, pickle.dumps, lambda x: xarray.DataArray(x).mean()):
        for each in (large, large[large > 0]):
            with pytest.raises(errors.LimitExceeded, match=r"16 MiB.*np\.asarray"):
                function(each)
    assert np.linalg.norm(large[:3, :3]) == 6
    assert np.asarray(large).min() == xp.compute(large)[0].max() == 2


@pytest.mark.slow
def test_a_write_through_a_reshape_of_several_free_sizes(client, traced):
    def mark(x):
        x.ravel()[1::2] = -1
        return x

    traced(mark, x={"dtype": "float32", "shape": [None, None]})
    assert_same_bits(client.run_program("traced", [TABLE])["output"], mark(TABLE.copy()))


def test_asking_for_a_shape_or_a_dtype_downloads_nothing(table):
    def describe(x):
        return np.shape(x), np.ndim(x), np.size(x, 0), np.result_type(x, 1.0), np.iscomplexobj(x), np.isrealobj(x)

    shape = (10**6, *TABLE.shape)
    assert describe(xp.broadcast_to(table, shape)) == describe(np.broadcast_to(TABLE, shape))


def test_remote_work_loads_neither_fastapi_nor_llvm(server, table):
    script = f"""
import sys, numpy as np, tensorops.array_api as xp
from tensorops.client import Client
client = Client({server.url!r})
table = client.array("lazy")
assert float(xp.sum(xp.repeat(table[table > 9], 2))) == 42
client.put_program("light", lambda x: table @ x, inputs={{"x": {VECTOR}}})
client.delete_program("light")
print([name for name in ("fastapi", "starlette", "llvmlite") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
