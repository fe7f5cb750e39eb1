"""PATCH: changing part of a resident tensor."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.servers import in_process, refusal
from support.tensors import assert_same_bits
from tensorops import errors
from tensorops.schemas.codecs import npy
from tensorops.service.cli import main

SMALL = {"dtype": "int32", "data": [[1, 2], [3, 4], [5, 6]]}
LARGE = np.arange(2**18, dtype=np.float32).reshape(-1, 128)


@pytest.fixture
def patch(http):
    http.put("/v1/tensors/p", json=SMALL)
    return lambda body, **headers: http.patch("/v1/tensors/p", json=body, headers=headers)


def data(http, name="p"):
    return http.get(f"/v1/tensors/{name}").json()["data"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"set": [[7, 8], [9, 10]], "rows": [2, 0]}, [[9, 10], [3, 4], [7, 8]]),
        ({"set": 0, "rows": [-1]}, [[1, 2], [3, 4], [0, 0]]),
        ({"set": {"data": [7, 8, 9]}, "slice": ":,1"}, [[1, 7], [3, 8], [5, 9]]),
        ({"set": [[0], [1]], "slice": "::-2"}, [[1, 1], [3, 4], [0, 0]]),
        ({"set": 0, "rows": []}, SMALL["data"]),
        ({"add": [10, 20], "rows": [1, 1]}, [[1, 2], [23, 44], [5, 6]]),
        ({"add": 2**31 - 1, "slice": "0, 0"}, [[-(2**31), 2], [3, 4], [5, 6]]),
        ({"add": {"ref": "p"}, "slice": "..."}, [[2, 4], [6, 8], [10, 12]]),
        ({"append": [[7, 8], [9, 10]]}, [*SMALL["data"], [7, 8], [9, 10]]),
        ({"append": [7, 8]}, [*SMALL["data"], [7, 8]]),
    ],
)
def test_set_add_and_append(http, patch, body, expected):
    before, reply = http.get("/v1/tensors/p").json()["version"], patch(body)
    assert (reply.json()["shape"], reply.json()["version"]) == ([len(expected), 2], before + 1)
    assert (reply.headers["etag"], data(http)) == (f'"{before + 1}"', expected)


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ({"set": 0, "rows": [3]}, "invalid_value", "no row 3"),
        ({"add": 0, "rows": [0, -4]}, "invalid_value", "no row -4"),
        ({"add": 0, "rows": {"dtype": "uint64", "data": [2**64 - 1]}}, "invalid_value", "no row"),
        ({"set": 0, "rows": [2, -1]}, "invalid_value", "row 2 is set twice"),
        *(({"set": 0, "rows": rows}, "invalid_value", "integers") for rows in (1, [0.5], [True], [[0]])),
        ({"set": 0, "slice": "3"}, "invalid_value", "does not fit"),
        ({"set": 0, "slice": "::0"}, "invalid_value", "does not fit"),
        ({"set": 0, "slice": ""}, "invalid_request", "slice"),
        ({"set": [1, 2, 3], "rows": [0]}, "shape_mismatch", "does not broadcast"),
        ({"append": [[1, 2, 3]]}, "shape_mismatch", "rows have shape [2]"),
        ({"append": 1}, "shape_mismatch", "rows have shape [2]"),
        ({"set": {"dtype": "int64", "data": 1}, "rows": [0]}, "dtype_mismatch", "is int32"),
        ({"set": 0.5, "rows": [0]}, "invalid_tensor", "set"),
        ({"add": 2**31, "rows": [0]}, "invalid_tensor", "add"),
        ({"set": {"dtype": "int32", "data": 1, "device": "ipu:0"}, "rows": [0]}, "placement_mismatch", "ipu:0"),
        ({"set": {"ref": "absent"}, "rows": [0]}, "not_found", "absent"),
        ({"set": 0}, "invalid_request", "rows or slice"),
        ({"set": 0, "rows": [0], "slice": ":"}, "invalid_request", "rows or slice"),
        ({"append": [1, 2], "rows": [0]}, "invalid_request", "neither"),
        ({"set": 0, "add": 1, "rows": [0]}, "invalid_request", "one of"),
        ({"set": 0, "row": [0]}, "invalid_request", "rows"),
        ([], "invalid_request", "map"),
    ],
)
def test_a_wrong_patch_changes_nothing(http, patch, body, code, words):
    before = http.get("/v1/tensors/p").json()
    assert words in refusal(patch(body), code)
    assert http.get("/v1/tensors/p").json() == before


def test_a_tensor_of_rank_0_or_with_no_rows(http):
    http.put("/v1/tensors/p", json=1)
    for body in ({"append": 1}, {"set": 1, "rows": [0]}):
        refusal(http.patch("/v1/tensors/p", json=body), "rank_mismatch")
    http.patch("/v1/tensors/p", json={"add": 2, "slice": "..."})
    assert data(http) == 3
    http.put("/v1/tensors/p?ttl=500", json={"dtype": "bool", "shape": [0], "data": []})
    assert "expires_at" in http.patch("/v1/tensors/p", json={"append": True}).json()
    assert data(http) == [True]


def test_conditions_and_keys(http, patch):
    etag, body = http.get("/v1/tensors/p").headers["etag"], {"append": [0, 0]}
    first, again = (patch(body, **{"if-match": etag, "idempotency-key": "append once"}) for _ in range(2))
    assert (first.json(), len(data(http))) == (again.json(), 4)
    refusal(patch(body, **{"if-match": etag}), "version_mismatch")
    refusal(patch({"append": [1, 1]}, **{"idempotency-key": "append once"}), "conflict")
    refusal(http.patch("/v1/tensors/absent", json=body), "not_found")


def test_several_tensors_change_together_or_not_at_all(http, patch):
    http.put("/v1/tensors/q", json=[0.5])
    good = {"p": {"set": 0, "slice": "1:"}, "q": {"append": [1.5]}}
    failed = http.patch("/v1/tensors", json=good | {"q": {"set": 1, "rows": [1]}})
    assert (refusal(failed, "invalid_value").startswith("'q'"), data(http)) == (True, SMALL["data"])
    refusal(http.patch("/v1/tensors", json=good | {"absent": {"append": [1]}}), "not_found")
    for body in ({}, [], {"../p": good["p"]}, good["p"]):
        refusal(http.patch("/v1/tensors", json=body), "invalid_request")
    assert [each["shape"] for each in http.patch("/v1/tensors", json=good).json()["tensors"]] == [[3, 2], [2]]
    assert (data(http), data(http, "q")) == ([[1, 2], [0, 0], [0, 0]], [0.5, 1.5])


def test_the_limits_on_results_do_not_bound_the_tensor_but_the_quota_does(tmp_path):
    with in_process(data_dir=tmp_path, max_result_bytes=2**16, max_resident_bytes=LARGE.nbytes + 6000) as http:
        http.put("/v1/tensors/p", content=b"".join(npy.encode(LARGE)), headers={"content-type": npy.MEDIA_TYPE})
        for body in ({"add": 1, "slice": "..."}, {"add": 1, "rows": [0]}, {"append": [9] * 128}):
            assert http.patch("/v1/tensors/p", json=body).is_success
        refusal(http.patch("/v1/tensors/p", json={"append": [[9] * 128] * 9}), "storage_full")
        assert http.get("/v1/tensors/p?slice=::1024,0").json()["data"] == [2, 2**17 + 1, 9]


def test_writers_lose_nothing_and_readers_see_whole_versions(client):
    client.put_tensor("counts", np.zeros((1024, 128), np.int32))

    def work(caller):
        for step in range(25):
            client.patch_tensor("counts", add=[[1], [-1]], rows=[caller, 1023 - step])
            assert client.evaluate("sum(x)", x={"ref": "counts"}) == 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert client.get_tensor("counts")[[0, 3, 1023], 5].tolist() == [25, 25, -4]


def test_the_client_and_the_command(client, server, capsys):
    def command(*words):
        assert main(["tensors", *words, "--url", server.url, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    version, expected = client.put_tensor("index.rows", LARGE)["version"], np.concatenate([LARGE, LARGE[:2]])
    client.put_tensor("index.tags", np.int8([]))
    client.patch_tensor("index.rows", set=LARGE[9], rows=range(2), if_version=version)
    with pytest.raises(errors.VersionMismatch):
        client.patch_tensor("index.rows", add=1, slice=":", if_version=version)
    entries = client.patch_tensors({"index.rows": {"append": LARGE[:2]}, "index.tags": {"append": [4, 5]}})
    assert [each["shape"] for each in entries] == [[2050, 128], [2]]
    command("add", "index.rows", "0.5", "--rows", "3,3")
    command("set", "index.tags", "7", "--slice", "1")
    assert command("append", "index.tags", "[8]")["shape"] == [3]
    expected[:2], expected[3] = LARGE[9], LARGE[3] + 1
    assert_same_bits(client.get_tensor("index.rows"), expected)
    assert client.get_tensor("index.tags").tolist() == [4, 7, 8]
    assert [each["name"] for each in command("list", "--prefix", "index.")["tensors"]] == ["index.rows", "index.tags"]


@pytest.mark.parametrize(("collection", "body"), [("tensors", 1), ("programs", {"expr": "x"})])
def test_listing_by_prefix(http, collection, body):
    def names(**query):
        page = http.get(f"/v1/{collection}", params=query).json()
        return [each["name"] for each in page[collection]], page["next"]

    for name in ("pre", "pre_a", "pre_z", "preXa", "Pre_b", "prf"):
        http.put(f"/v1/{collection}/{name}", json=body)
    assert names(prefix="pre_") == (["pre_a", "pre_z"], None)
    assert names(prefix="pre", limit=2) == (["pre", "preXa"], "preXa")
    assert names(prefix="pre", after="preXa") == (["pre_a", "pre_z"], None)
    assert names(prefix="%") == names(prefix="pre\0") == ([], None)
