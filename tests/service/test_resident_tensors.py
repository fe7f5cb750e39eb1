"""Resident tensors: the routes, and what they promise."""

import errno
import io
import os
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

from support.folders import opened
from support.servers import in_process, refusal, wait_for
from support.tensors import array_of, assert_same_bits, npy_bytes
from tensorops import errors

NPY, SAFETENSORS = "application/x-npy", "application/x-safetensors"
GRID = np.arange(12, dtype=np.int32).reshape(3, 4)


@pytest.fixture
def name():
    return os.urandom(6).hex()


def put(http, name, tensor, **headers):
    return http.put(f"/v1/tensors/{name}", json=tensor, headers=headers)


def values(http, name, query=""):
    return http.get(f"/v1/tensors/{name}{query}").json()["data"]


def add_into(http, name, addend, op="add_", **headers):
    return http.post(f"/v1/ops/{op}", json={"inputs": [{"ref": name}, addend]}, headers=headers)


@pytest.mark.parametrize(
    "x",
    [
        GRID,
        GRID.astype(">i4"),
        np.asfortranarray(GRID),
        np.array(1.5),
        np.empty((0, 2)),
        np.resize(GRID, (1100, 1000)).T,
    ],
)
def test_files_go_in_and_come_out(http, name, x):
    clean = np.array(x, x.dtype.newbyteorder("="), order="C")
    for media_type, content in ((NPY, npy_bytes(x)), (SAFETENSORS, safetensors.numpy.save({"any": clean}))):
        assert http.put(f"/v1/tensors/{name}", content=iter([content]), headers={"content-type": media_type}).is_success
        assert_same_bits(np.load(io.BytesIO(http.get(f"/v1/tensors/{name}", headers={"accept": NPY}).content)), clean)
        assert_same_bits(
            safetensors.numpy.load(http.get(f"/v1/tensors/{name}", headers={"accept": SAFETENSORS}).content)[name],
            clean,
        )


def test_odd_bools_are_stored_as_ones(http, name):
    http.put(
        f"/v1/tensors/{name}",
        content=npy_bytes(np.array([0, 2, 255], np.uint8).view(bool)),
        headers={"content-type": NPY},
    )
    assert http.get(f"/v1/tensors/{name}?encoding=b64").json()["b64"] == "AAEB"


def test_slices(http, name):
    put(http, name, {"dtype": "int32", "data": GRID.tolist()})
    for text, expected in [
        ("1:3,:", GRID[1:3]),
        ("-1", GRID[-1]),
        ("::-1, 2", GRID[::-1, 2]),
        ("...,1:1", GRID[:, 1:1]),
        ("0,0", GRID[0, 0]),
    ]:
        assert_same_bits(array_of(http.get(f"/v1/tensors/{name}?slice={text}").json()), expected)
        assert_same_bits(
            np.load(io.BytesIO(http.get(f"/v1/tensors/{name}?slice={text}", headers={"accept": NPY}).content)), expected
        )
    for text in ("3", "0,0,0", "::0", "a", "1:2:3:4", ""):
        assert http.get(f"/v1/tensors/{name}?slice={text}").status_code == 422


def test_refs_and_stores_keep_their_placement(http, name):
    put(http, name, {"data": [1.0, 2.0], "device": "ipu:1", "tile_set": "io"})
    body = {"expr": "x * 2, sum(x)", "inputs": {"x": {"ref": name}}, "outputs": [{"store": f"{name}.2"}]}
    stored, returned = http.post("/v1/run", json=body).json()["outputs"]
    assert (stored["ref"], stored["device"], "data" in stored, returned["data"]) == (f"{name}.2", "ipu:1", False, 3)
    assert http.post("/v1/ops/abs", json={"inputs": [stored]}).json()["outputs"][0]["tile_set"] == "io"
    refusal(add_into(http, name, {"data": 1.0, "device": "ipu:0"}), "placement_mismatch")
    refusal(http.post("/v1/ops/abs", json={"inputs": [{"ref": name, "device": "cpu"}]}), "placement_mismatch")
    refusal(put(http, name, {"data": 1, "device": "ipu:9"}), "device_unavailable")


def test_a_stored_result_is_on_the_cpu_that_computed_it(http, name):
    for _ in range(2):  # Each upload has another boundary, and is still the same request.
        spec = f'{{"outputs": [{{"store": "{name}"}}]}}'
        assert http.post(
            "/v1/ops/abs", files={"x": (None, "[1]"), "spec": (None, spec)}, headers={"idempotency-key": name}
        ).is_success
    refusal(add_into(http, name, {"data": 1, "device": "ipu:1"}), "placement_mismatch")
    refusal(
        http.post("/v1/jobs", json={"items": [{"op": "abs", "inputs": [1]}]}, headers={"idempotency-key": name}),
        "conflict",
    )


def test_add_in_place(http, name):
    first = put(http, name, {"dtype": "int32", "data": [[0, 0], [0, 0]]}).json()["version"]
    response = add_into(http, name, {"dtype": "int32", "data": [1, 2]}, "popxl.add_")
    described = {
        "name": "output",
        "dtype": "int32",
        "shape": [2, 2],
        "device": "cpu",
        "ref": name,
        "version": first + 1,
    }
    assert response.json() == {"outputs": [described]}
    assert response.headers["etag"] == f'"{first + 1}"'
    for refused, code in [
        (add_into(http, name, [[[1]]]), "shape_mismatch"),
        (add_into(http, name, [0.5]), "dtype_mismatch"),
        (add_into(http, name, 1, **{"if-match": f'"{first}"'}), "version_mismatch"),
        (http.post("/v1/run", json={"expr": "add_(x, 1)", "inputs": {"x": {"ref": name}}}), "invalid_graph"),
        (http.post("/v1/jobs", json={"items": [{"op": "add_", "inputs": [{"ref": name}, 1]}]}), "invalid_graph"),
        (
            http.post(
                "/v1/run",
                json={"expr": "x + 1, take(x, 9)", "inputs": {"x": {"ref": name}}, "outputs": [{"store": name}]},
            ),
            "invalid_value",
        ),
    ]:
        refusal(refused, code)
    assert http.post("/v1/ops/add_?dry_run=true", json={"inputs": [{"ref": name}, 1]}).is_success
    assert http.post("/v1/run", json={"expr": "add_(x * 1, 1)", "inputs": {"x": {"ref": name}}}).is_success
    assert (values(http, name), http.get(f"/v1/tensors/{name}").json()["version"]) == ([[1, 2], [1, 2]], first + 1)


def test_a_store_that_reads_its_own_name_loses_no_update(http, name):
    put(http, name, [0])
    body = {"expr": "x + 1", "inputs": {"x": {"ref": name}}, "outputs": [{"store": name}]}
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: http.post("/v1/run", json=body).is_success, range(80)))
    assert values(http, name) == [80]


def test_versions_and_conditions(http, name):
    url = f"/v1/tensors/{name}"
    refusal(put(http, name, [1], **{"if-match": "*"}), "version_mismatch")
    etags = [put(http, name, [1], **{"if-none-match": "*"}).headers["etag"]]
    refusal(put(http, name, [2], **{"if-none-match": "*"}), "version_mismatch")
    assert http.get(url, headers={"if-none-match": f'"0", {etags[0]}'}).status_code == 304
    etags.append(put(http, name, [3], **{"if-match": etags[0]}).headers["etag"])
    for response in (http.get(url, headers={"if-match": etags[0]}), http.delete(url, headers={"if-match": etags[0]})):
        refusal(response, "version_mismatch")
    assert http.delete(url).status_code == 204
    for response in (http.get(url), http.delete(url), http.post(f"{url}/swap", json=0)):
        refusal(response, "not_found")
    assert put(http, name, [4]).headers["etag"] not in etags


@pytest.mark.parametrize("size", [2, 50_000])
def test_swap_and_idempotency_keys(http, name, size):
    put(http, name, {"dtype": "float32", "data": [1] * size, "device": "ipu:0"})

    def swap(value, key):
        return http.post(f"/v1/tensors/{name}/swap", json=value, headers={"idempotency-key": f"{name}-{key}"})

    added = add_into(http, name, 1, **{"idempotency-key": name})
    assert add_into(http, name, 1, **{"idempotency-key": name}).content == added.content
    refusal(add_into(http, name, 5, **{"idempotency-key": name}), "conflict")
    refusal(swap(1e99, "a"), "invalid_tensor")
    old = swap(0, "a")
    assert old.json()["data"] == [2] * size
    assert swap([7, 8], "b").json()["data"] == [0] * size
    assert (http.get(f"/v1/tensors/{name}").json()["dtype"], http.get(f"/v1/tensors/{name}").json()["device"]) == (
        "float32",
        "ipu:0",
    )
    http.delete(f"/v1/tensors/{name}")
    assert (swap(0, "a").content, swap(0, "a").headers["etag"]) == (old.content, old.headers["etag"])
    assert add_into(http, name, 1, **{"idempotency-key": name}).content == added.content


@pytest.mark.parametrize("bad", ["..%2Fx", "%2E%2E", "-a", "a%20b", "a%00", "a%0A", "é", "a" * 129])
def test_bad_names(http, bad):
    assert put(http, bad, [1]).status_code in (404, 422)
    refusal(http.post("/v1/ops/abs", json={"inputs": [1], "outputs": [{"store": bad}]}), "invalid_request")


def test_listing_quota_expiry_and_tidiness(tmp_path):
    with in_process(data_dir=tmp_path, max_resident_bytes=15_000) as http:
        for name in "cab":
            put(http, name, [1, 2, 3, 4])
        first = http.get("/v1/tensors?limit=2").json()
        last = http.get(f"/v1/tensors?after={first['next']}").json()
        assert ([each["name"] for each in first["tensors"] + last["tensors"]], last["next"]) == (["a", "b", "c"], None)
        counted = re.search("\ntensorops_resident_bytes (.*)", http.get("/metrics").text)[1]
        assert 3 * 4096 < float(counted) <= 15_000

        for refused in (
            put(http, "a", [0] * 513),
            put(http, "d", []),
            http.put("/v1/tensors/a", content=npy_bytes(np.zeros(513)), headers={"content-type": NPY}),
        ):
            assert "TENSOROPS_MAX_RESIDENT_BYTES" in refusal(refused, "storage_full")
        assert add_into(http, "a", 1, **{"idempotency-key": "k"}).is_success
        assert values(http, "a") == [2, 3, 4, 5]

        version = http.put("/v1/tensors/b?ttl=0.2", json=[1]).json()["version"]
        wait_for(
            lambda: http.get("/v1/tensors/b").status_code == 404 and len(list((tmp_path / "files").iterdir())) == 2
        )
        assert put(http, "b", [1]).json()["version"] > version


def test_a_full_disk_leaves_the_old_value(http, name, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    put(http, name, [1])
    monkeypatch.setattr(os, "fsync", full)
    refusal(add_into(http, name, 1), "storage_full")
    refusal(http.put(f"/v1/tensors/{name}", content=npy_bytes(GRID), headers={"content-type": NPY}), "storage_full")
    assert values(http, name) == [1]


def test_the_sweep_removes_orphans_but_not_what_is_being_written(tmp_path):
    with opened(tmp_path) as tensors:
        (tmp_path / "files/left-by-a-crash").touch()
        with tensors.storage.blobs.create() as unfinished:
            tensors.storage.blobs.sweep()
            assert list((tmp_path / "files").iterdir()) == [unfinished.path]


def test_a_folder_from_a_later_version_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        connection.execute("PRAGMA user_version = 999")
    with pytest.raises(errors.Unavailable, match="newer tensorops"), opened(tmp_path):
        pass


@pytest.mark.parametrize(
    ("header", "lines", "status"),
    [
        ("if-match", [""], 412),
        ("if-match", [", ,"], 412),
        ("if-match", ['"{}"', '"0"'], 200),
        ("if-match", ['"0"', '"{}"'], 200),
        ("if-match", ['"0",, "{}"'], 200),
        ("if-match", ['W/"{}"'], 412),
        ("if-match", ['"*"'], 412),
        ("if-match", ['"a,{},b"'], 412),
        ("if-match", ["{}"], 200),
        ("if-none-match", [""], 200),
        ("if-none-match", ['"{}"', '"0"'], 412),
        ("if-none-match", ['W/"{}"'], 412),
        ("if-none-match", ['"*"'], 200),
    ],
)
def test_conditions_are_lists_of_tags(http, name, header, lines, status):
    for method, path, body in [
        ("PUT", f"/v1/tensors/{name}", [1]),
        ("POST", f"/v1/tensors/{name}/swap", 1),
        ("POST", "/v1/ops/add_", {"inputs": [{"ref": name}, 1]}),
    ]:
        version = put(http, name, [0]).json()["version"]
        headers = [(header, line.format(version)) for line in lines]
        assert http.request(method, path, json=body, headers=headers).status_code == status
        assert values(http, name) == [int(status == 200)]


def test_a_repeat_gets_its_reply_though_its_ref_is_gone(http, name):
    put(http, f"{name}.source", [1])
    first = put(http, name, {"ref": f"{name}.source"}, **{"idempotency-key": name})
    http.delete(f"/v1/tensors/{name}.source")
    again = put(http, name, {"ref": f"{name}.source"}, **{"idempotency-key": name})
    assert (again.status_code, again.content) == (200, first.content)


def test_a_job_s_key_cannot_change_a_tensor(tmp_path):
    key, job = {"idempotency-key": "k"}, {"items": [{"op": "abs", "inputs": [1]}]}
    with in_process(data_dir=tmp_path, run_jobs=False) as http:
        put(http, "t", [0])
        refusal(http.post("/v1/jobs", json={"items": []}, headers=key), "invalid_request")  # which uses up no key
        first = http.post("/v1/jobs", json=job, headers=key)
        for refused in (
            put(http, "t", [1], **key),
            http.put("/v1/tensors/t", content=npy_bytes(GRID), headers={"content-type": NPY, **key}),
            add_into(http, "t", 1, **key),
            http.post("/v1/tensors/t/swap", json=1, headers=key),
            http.delete("/v1/tensors/t", headers=key),
        ):
            refusal(refused, "conflict")
        again = http.post("/v1/jobs", json=job, headers=key)
        assert (again.status_code, again.json(), values(http, "t")) == (202, first.json(), [0])


def test_the_etag_is_the_version_and_replies_vary_by_format(http, name):
    url, formats = f"/v1/tensors/{name}", ["application/json", "application/x-msgpack", NPY, SAFETENSORS]
    version = put(http, name, [1]).json()["version"]
    for accept in formats:
        for etag, status in ((f'"{version}"', 304), (f'"{version + 1}"', 200)):
            reply = http.get(url, headers={"accept": accept, "if-none-match": etag})
            assert (reply.status_code, reply.headers["etag"], reply.headers["vary"]) == (
                status,
                f'"{version}"',
                "accept",
            )
    for accept in formats:
        etag = http.get(url, headers={"accept": accept}).headers["etag"]
        assert [put(http, name, [2], **{"if-match": etag}).status_code for _ in range(2)] == [200, 412]
