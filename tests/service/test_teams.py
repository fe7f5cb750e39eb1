"""Named keys, namespaces and roles."""

import json
import logging
import os
import re
import stat
import time

import httpx
import msgpack
import numpy as np
import pytest

from support.servers import MSGPACK, Server, in_process, refusal, wait_for
from support.tensors import wire
from tensorops.service.cli import main
from tensorops.service.keys import KeysFile

SECRET, MARK = "secret-of-a", 987654321
"""The name of all that the namespace `a` has, and its value. Neither may reach another namespace, unless it sent it."""


class Keys:
    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys

    def __call__(self, *words):
        status = main(["keys", *map(str, words), "--keys-file", str(self.path)])
        out, err = self._capsys.readouterr()
        return err if status else out

    def add(self, name, namespace, role="write"):
        return {"authorization": f"Bearer {self('add', name, '--namespace', namespace, '--role', role).strip()}"}


@pytest.fixture
def keys(tmp_path, capsys):
    return Keys(tmp_path / "keys.json", capsys)


def test_the_command_keeps_only_hashes(keys):
    key = keys("add", "ada", "--namespace", "a")
    assert re.fullmatch(r"\S{40,}\n", key)
    assert (key.strip() in keys.path.read_text(), stat.S_IMODE(keys.path.stat().st_mode)) == (False, 0o600)
    keys.path.chmod(0o640)
    keys("add", "bob", "--namespace", "b", "--role", "read")
    keys("limit", "b", "--max-bytes", 10, "--allow-root", "data")
    keys("limit", "b", "--share", 3)
    assert json.loads(keys("list", "--json"))["keys"][1] == {
        **{"name": "bob", "namespace": "b", "role": "read"},
        **{"max_bytes": 10, "share": 3, "allow_root": [os.path.realpath("data")]},
    }
    before = keys.path.read_bytes()
    assert "there is a key 'ada'" in keys("add", "ada", "--namespace", "b")
    assert "did you mean ada" in keys("remove", "adda")
    assert "no key has the namespace" in keys("limit", "c", "--share", 1)
    for words in (
        ("add", "a b", "--namespace", "a"),
        ("add", "c", "--namespace", "../a"),
        ("limit", "a", "--share", 0),
    ):
        assert "invalid_request" in keys(*words)
    assert keys.path.read_bytes() == before
    keys("remove", "ada")
    assert (list(KeysFile.read(keys.path).keys), stat.S_IMODE(keys.path.stat().st_mode)) == (["bob"], 0o640)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(keys, encoding):
    keys.add("ada", "a")
    keys.path.write_text(keys.path.read_text(), encoding, newline="\r\n")
    assert "ada" in keys("list")


@pytest.mark.slow
def test_changes_are_followed_also_by_replay_and_a_broken_file_has_a_grace_period(keys, tmp_path):
    def status(key):
        return server.http.post("/v1/ops/abs", content=body, headers=MSGPACK | key).status_code

    ada, body = keys.add("ada", "a"), msgpack.packb({"inputs": [wire(np.arange(100))]})
    with Server(tmp_path, "--keys-file", keys.path, api_keys="old") as server:
        assert [status(key) for key in (ada, ada, ada, ada, {"authorization": "Bearer old"}, {})] == [200] * 5 + [401]
        bob = keys.add("bob", "b")
        keys("remove", "ada")
        wait_for(lambda: status(ada) == 401)
        wait_for(lambda: status(bob) == 200)
        keys.path.write_text("{")
        wait_for(lambda: "cannot be used" in server.log.read_text())
        assert status(bob) == 200
        keys.path.write_text("{}")
        wait_for(lambda: status(bob) == 401)
        assert status({}) == 401
        assert bob["authorization"][7:] not in server.log.read_text()


@pytest.mark.parametrize("content", ["{", "", None], ids=["broken", "emptied", "deleted"])
def test_an_unusable_file_fails_readiness_at_once_and_its_keys_within_30_seconds(keys, tmp_path, monkeypatch, content):
    def statuses():
        return [http.get(path, headers=key).status_code for path, key in probes]

    ada, good = keys.add("ada", "a"), keys.path.read_bytes()
    probes = [("/readyz?exclude=jobs", {}), ("/v1/tensors", ada), ("/v1/tensors", {"authorization": "Bearer old"})]
    with in_process(data_dir=tmp_path / "data", keys_file=keys.path, api_keys=["old"]) as http:
        wait_for(lambda: statuses() == [200, 200, 200])
        keys.path.unlink() if content is None else keys.path.write_text(content)
        assert statuses() == [503, 200, 200]
        assert "keys.json" not in refusal(http.get("/readyz"), "unavailable")
        monkeypatch.setattr("tensorops.service.keys.monotonic", lambda: time.monotonic() + 29)
        assert statuses() == [503, 401, 200]
        keys.path.write_bytes(good)
        assert statuses() == [200, 200, 200]


def test_a_worker_that_starts_while_the_file_is_unusable_waits_for_it(keys, tmp_path):
    with in_process(data_dir=tmp_path / "data", keys_file=keys.path) as http:
        assert [http.get(path).status_code for path in ("/readyz", "/v1/tensors")] == [503, 401]
        ada = keys.add("ada", "a")
        wait_for(lambda: http.get("/readyz").is_success)
        assert http.get("/v1/tensors", headers=ada).is_success


@pytest.mark.slow
def test_a_lapsed_key_is_not_replayed_by_any_worker(keys, tmp_path):
    def statuses():
        """Each is a new connection, which either worker may take."""
        return {
            httpx.post(f"{server.url}/v1/ops/abs", content=body, headers=MSGPACK | ada, verify=False).status_code
            for _ in range(40)
        }

    ada, body, good = keys.add("ada", "a"), msgpack.packb({"inputs": [wire(np.arange(100))]}), keys.path.read_bytes()
    (tmp_path / "sitecustomize.py").write_text("import tensorops.service.keys as keys; keys._GRACE = 0")
    server = Server(tmp_path, "--keys-file", keys.path, workers=2, run_jobs=False)
    server.env["PYTHONPATH"] = str(tmp_path)
    with server:
        wait_for(lambda: server.log.read_text().count("startup complete") == 2)
        assert statuses() == {200}
        keys.path.unlink()
        wait_for(lambda: server.log.read_text().count("no longer work") == 2)
        assert statuses() == {401}
        keys.path.write_bytes(good)
        wait_for(lambda: statuses() == {200})


ADA = f'{{"namespace": "a", "role": "read", "sha256": "{"0" * 64}"}}'


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (f'{{"keys": {{"ada": {ADA}, "ada": {ADA}}}}}', "'ada' twice"),
        (f'{{"keys": {{"ada": {ADA[:-1]}, "role": "write"}}}}}}', "'role' twice"),
        ('{"keys": {}, "k\\u0065ys": {}}', "'keys' twice"),
        ('{"namespaces": {"a": {"max_bytes": 1}, "a": {}}}', "'a' twice"),
        (f'{{"keys": {{"ada": {ADA}, "bob": {ADA}}}}}', "'ada' and 'bob' are the same key"),
    ],
)
def test_nothing_is_in_the_file_twice(keys, content, said):
    keys.path.write_text(content)
    assert said in keys("list")
    assert said in keys("add", "eve", "--namespace", "e")


def test_only_default_has_the_services_roots(keys, tmp_path):
    callers = [keys.add(name, name) for name in ("default", "given", "limited", "plain")]
    keys("limit", "given", "--allow-root", root := tmp_path / "root")
    keys("limit", "limited", "--share", 2)
    job = {"items": [{"expr": "1", "outputs": [{"uri": f"{root}/out.npy"}]}]}
    with in_process(data_dir=tmp_path / "data", keys_file=keys.path, allow_root=[str(root)], run_jobs=False) as http:
        replies = [http.post("/v1/jobs", json=job, headers=key) for key in callers]
    assert [reply.status_code for reply in replies] == [202, 202, 403, 403]
    assert "keys limit NAMESPACE --allow-root" in refusal(replies[-1])


def test_what_was_stored_without_namespaces_is_in_default(keys, tmp_path):
    with in_process(data_dir=tmp_path / "data") as http:
        http.put("/v1/tensors/t", json=1)
    default, other = keys.add("d", "default"), keys.add("o", "other")
    with in_process(data_dir=tmp_path / "data", keys_file=keys.path, api_keys=["old"]) as http:
        given = [default, {"authorization": "Bearer old"}, other]
        assert [http.get("/v1/tensors/t", headers=key).status_code for key in given] == [200, 200, 404]


REF = {"ref": SECRET}
STORING = [
    ("POST", "/v1/ops/add_", {"inputs": [REF, 1]}),
    ("POST", "/v1/ops/abs", {"inputs": [1], "outputs": [{"store": SECRET}]}),
    ("POST", "/v1/run", {"expr": "1", "outputs": [{"store": SECRET}]}),
    ("POST", f"/v1/programs/{SECRET}/run", {"outputs": [{"store": SECRET}]}),
]
READING = {
    "/v1/ops/{op}": {"inputs": [REF]},
    "/v1/run": {"expr": "x", "inputs": {"x": REF}},
    "/v1/compare": {"op": "abs", "inputs": [REF]},
    "/v1/translate": {"op": "add", "to": "onnx", "inputs": [REF, REF]},
    "/v1/programs/{name}/run": {},
    "/v1/programs/{name}/diff": {"against": SECRET},
    "/v2/models/{model}/infer": {"inputs": []},
    "/v2/models/{model}/versions/{version}/infer": {"inputs": []},
}
CHANGING = {
    ("PUT", "/v1/tensors/{name}"): REF,
    ("PATCH", "/v1/tensors/{name}"): {"add": 1, "slice": "..."},
    ("PATCH", "/v1/tensors"): {SECRET: {"add": 1, "slice": "..."}},
    ("POST", "/v1/tensors/{name}/swap"): 0,
    ("DELETE", "/v1/tensors/{name}"): None,
    ("PUT", "/v1/programs/{name}"): {"expr": "0"},
    ("POST", "/v1/programs/{name}/activate"): {"version": 1},
    ("DELETE", "/v1/programs/{name}"): None,
    ("POST", "/v1/jobs"): {"items": [{"op": "abs", "inputs": [REF]}]},
    ("POST", "/v1/jobs/{job_id}/cancel"): None,
    ("POST", "/v1/jobs/{job_id}/retry"): None,
    ("DELETE", "/v1/jobs/{job_id}"): None,
}


def test_every_route_with_another_namespaces_key_and_with_a_read_only_key(keys, tmp_path):
    """A new route that is not GET fails this until it has a body in `READING` or in `CHANGING`."""
    owner, reader, stranger = keys.add("o", "a"), keys.add("r", "a", "read"), keys.add("s", "b")
    once = {"idempotency-key": "the same for all"}
    with in_process(data_dir=tmp_path / "data", keys_file=keys.path, run_jobs=False) as http:

        def state():
            paths = ("/v1/tensors", f"/v1/tensors/{SECRET}", "/v1/programs", "/v1/jobs")
            return [http.get(path, headers=owner).json() for path in paths] + [
                http.post(f"/v1/programs/{SECRET}/run", json={}, headers=owner).json()
            ]

        http.put(f"/v1/tensors/{SECRET}", json=[MARK], headers=owner | once)
        http.put(f"/v1/programs/{SECRET}", json={"inputs": {"x": [MARK]}, "expr": "x"}, headers=owner)
        job = http.post("/v1/jobs", json=CHANGING["POST", "/v1/jobs"], headers=owner | {"idempotency-key": "j"}).json()
        before, names = (
            state(),
            {"name": SECRET, "model": SECRET, "job_id": job["id"], "op": "abs", "version": 1, "index": 0},
        )
        described = http.get("/openapi.json").json()["paths"]
        routes = [(method.upper(), path) for path, methods in described.items() for method in methods]
        assert set(CHANGING) <= set(routes)
        for method, path in sorted(routes, key=lambda route: (route[0] == "PUT", "programs" in route[1])):
            changes = (method, path) in CHANGING
            is_plain = method == "GET" or path == "/v2/repository/index"
            url, body = (
                path.format_map(names),
                CHANGING[method, path] if changes else None if is_plain else READING[path],
            )
            read = http.request(method, url, json=body, headers=reader)
            assert read.status_code == (403 if changes else 409 if path.endswith("{index}") else 200), (method, path)

            for condition in ({"if-match": '"999"'}, {"if-none-match": "*"}) if changes else ():
                conditional = http.request(method, url, json=body, headers=owner | condition)
                assert conditional.status_code in (412, 422), (method, path)

            strange = http.request(method, url, json=body, headers=stranger | (once if changes else {}))
            is_about_a = any(each in url + json.dumps(body) for each in (SECRET, job["id"]))
            if (method, path) == ("PUT", "/v1/programs/{name}"):
                assert strange.is_success
                http.delete(url, headers=stranger)
            elif is_about_a:
                assert strange.status_code == 404, (method, path)
            else:
                assert (strange.status_code, SECRET in strange.text, job["id"] in strange.text) == (
                    200,
                    False,
                    False,
                ), path
            assert str(MARK) not in strange.text
        for method, url, body in STORING:
            refusal(http.request(method, url, json=body, headers=reader | once), "forbidden")
            http.request(method, url, json=body, headers=stranger)
            refusal(http.request(method, url, json=body, headers=owner | {"if-match": '"999"'}), "version_mismatch")
        refusal(http.post("/v1/run", json=READING["/v1/run"], headers=owner | {"if-match": '"1"'}), "invalid_request")
        other = http.post("/v1/jobs", json={"items": [{"expr": "1"}]}, headers=stranger | {"idempotency-key": "j"})
        assert other.json()["id"] != job["id"]
        assert state() == before


def test_a_repeated_call_of_one_name_stays_within_its_namespace(keys, tmp_path):
    callers = {factor: keys.add(f"k{factor}", f"n{factor}") for factor in (2, 3)}
    body = msgpack.packb({"inputs": [wire(np.ones(100, np.int8))]})
    with Server(tmp_path, "--keys-file", keys.path) as server:
        for factor, key in callers.items():
            server.http.put("/v1/programs/p", json={"expr": f"x * {factor}"}, headers=key)
        for factor in [2, 3] * 4:
            reply = server.http.post("/v1/programs/p/run", content=body, headers=MSGPACK | callers[factor])
            assert msgpack.unpackb(reply.content)["outputs"][0]["data"] == bytes([factor]) * 100


def test_a_namespaces_quota(keys, tmp_path):
    small, other = keys.add("s", "small"), keys.add("o", "other")
    keys("limit", "small", "--max-bytes", 5000)
    with in_process(data_dir=tmp_path / "data", keys_file=keys.path) as http:
        assert http.put("/v1/tensors/t", json=[0] * 999, headers=other).is_success
        assert http.put("/v1/tensors/t", json=[0] * 12, headers=small).json()["version"] == 1
        for method, path, body in (
            ("PATCH", "/v1/tensors/t", {"append": [0] * 999}),
            ("PUT", "/v1/programs/p", {"inputs": {"x": [1.5] * 999}, "expr": "x"}),
            ("POST", "/v1/run", {"expr": "1", "outputs": [{"store": "u"}]}),
        ):
            assert "5,000 that the namespace has" in refusal(
                http.request(method, path, json=body, headers=small), "storage_full"
            )
        assert http.patch("/v1/tensors/t", json={"set": 1, "rows": [0]}, headers=small).is_success


def test_the_log_says_who(keys, tmp_path, caplog):
    ada = keys.add("ada", "a") | {"x-forwarded-for": "192.0.2.7"}
    with (
        caplog.at_level(logging.INFO, "tensorops"),
        in_process(data_dir=tmp_path / "data", keys_file=keys.path, slow_call=1e-9) as http,
    ):
        http.put("/v1/tensors/t", json=1, headers=ada)
        http.delete("/v1/tensors/t", headers=ada)
        http.post("/v1/ops/abs", json={"inputs": [1]}, headers=ada)
        http.get("/v1/tensors")
        assert 'tensorops_request_seconds_count{op="numpy.abs"} 1' in http.get("/metrics").text
    lines = {each.message: each for each in caplog.records}
    for line in (lines["deleted"], lines["slow call"]):
        assert (line.key, line.namespace, line.address, line.forwarded_for) == ("ada", "a", "127.0.0.1", "192.0.2.7")
    assert (lines["deleted"].path, lines["slow call"].op) == ("/v1/tensors/t", "numpy.abs")
    assert (lines["request"].status, lines["request"].namespace) == (401, None)
