"""Versions of stored programs, and rolling them out."""

import contextlib
import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest

from support import backing, chaos
from support.folders import assert_accounted, sql
from support.jobs import Bench
from support.rollouts import model, roll_out_under_callers
from support.servers import Server, in_process, post_msgpack, refusal, teams, wait_for
from support.tensors import wire
from tensorops import errors
from tensorops.client import Client
from tensorops.ops import engine
from tensorops.service.cli import main
from tensorops.service.store.programs import prepared


def plus(number):
    return {"expr": f"x + {number}"}


def answer(client, name):
    results = client.run_program(name, [0])
    return int(results["output"]), results.version


def kept(client, name):
    return [each["version"] for each in client.list_versions(name)]


def onnx_file(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> m {text}').SerializeToString()


@pytest.fixture
def local(http):
    with Client(str(http.base_url), retries=0) as client:
        yield client


@pytest.fixture
def plans(monkeypatch):
    made, make_plan = [], engine.make_plan
    monkeypatch.setattr(engine, "make_plan", lambda *given, **named: made.append(1) or make_plan(*given, **named))
    return made


def test_versions_are_numbered_run_by_name_and_rolled_back(local):
    entries = [local.put_program("v", plus(number)) for number in (10, 20, 10)]
    assert [each["version"] for each in entries] == [1, 2, 3]
    assert entries[0]["digest"] == entries[2]["digest"] != entries[1]["digest"]
    assert local.put_program("v", plus(40), activate=False)["current"] is False
    assert [answer(local, name) for name in ("v", "v@2", "v@4")] == [(10, 3), (20, 2), (40, 4)]
    assert local.diff("v@1", [0], against="v@3")["agree"]
    assert not local.diff("v", [0], against="v@2")["agree"]
    assert local.activate_program("v", 2) == local.get_program("v") == local.get_program("v@2")
    assert [local.roll_back_program("v")["version"] for _ in range(2)] == [3, 2]
    assert [(each["version"], each["current"]) for each in local.list_programs("v") if each["name"] == "v"] == [
        (2, True)
    ]
    with pytest.raises(errors.Conflict, match="current"):
        local.delete_program("v@2")
    local.delete_program("v@4")
    with pytest.raises(errors.NotFound, match="no version 4; it keeps 1, 2 and 3"):
        local.activate_program("v", 4)
    local.delete_program("v")
    assert (local.put_program("v", plus(50))["version"], kept(local, "v")) == (5, [5])


def test_the_newest_are_kept_and_so_is_the_one_to_roll_back_to(local):
    for number in range(1, 7):
        local.put_program("many", plus(number))
    assert kept(local, "many") == [3, 4, 5, 6]
    local.activate_program("many", 3)
    local.put_program("many", plus(7))
    assert (kept(local, "many"), local.roll_back_program("many")["version"]) == ([3, 4, 5, 6, 7], 3)


def test_a_first_version_that_is_only_stored_is_listed_but_not_current(local):
    local.put_program("staged", plus(1), activate=False)
    assert [each["current"] for each in local.list_programs("staged")] == [False]
    with pytest.raises(errors.NotFound, match="no current version"):
        answer(local, "staged")
    assert answer(local, "staged@1") == (1, 1)


def test_conditions_and_keys(http, local):
    first = local.put_program("guarded", plus(1), idempotency_key="once")
    assert http.get("/v1/programs/guarded").headers["etag"] == '"1"'
    local.put_program("guarded", plus(2), if_version=1)
    assert local.put_program("guarded", plus(1), idempotency_key="once") == first
    with pytest.raises(errors.Conflict, match="different request"):
        local.put_program("guarded", plus(3), idempotency_key="once")
    for change in (
        partial(local.put_program, program=plus(3)),
        partial(local.activate_program, version=1),
        local.delete_program,
    ):
        with pytest.raises(errors.VersionMismatch, match="at version 2"):
            change("guarded", if_version=1)
    assert (answer(local, "guarded"), kept(local, "guarded")) == ((2, 2), [1, 2])


def test_concurrent_changes_each_get_a_number_and_one_wins_a_condition(http):
    def put(number, **headers):
        return http.put("/v1/programs/raced", json=plus(number), headers=headers)

    with ThreadPoolExecutor(6) as pool:
        assert sorted(reply.json()["version"] for reply in pool.map(put, range(6))) == [1, 2, 3, 4, 5, 6]
        replies = pool.map(partial(put, **{"if-match": '"6"'}), range(4))
        assert sorted(reply.status_code for reply in replies) == [200, 412, 412, 412]


@pytest.mark.parametrize(
    ("method", "path", "body", "code"),
    [
        ("PUT", "odd@0", plus(1), "invalid_request"),
        ("PUT", "odd@1", plus(2), "conflict"),
        ("GET", f"odd@{10**20}", None, "invalid_request"),
        ("GET", "none/versions", None, "not_found"),
        ("POST", "odd@x/run", {}, "not_found"),
        ("POST", "odd/activate", None, "invalid_request"),
        ("POST", "odd/activate", {"version": 2**64 - 1}, "invalid_request"),
        ("POST", "odd@1/activate", {"version": 2}, "invalid_request"),
        ("DELETE", "odd@7", None, "not_found"),
    ],
)
def test_bad_requests(http, method, path, body, code):
    assert http.put("/v1/programs/odd@1", json=plus(1)).json()["version"] == 1
    refusal(http.request(method, f"/v1/programs/{path}", json=body), code)


def test_every_form_of_reply_says_its_version_and_counts_also_when_replayed(server, client):
    body = {"inputs": [wire(np.zeros(4, "i4"))]}
    for version in (1, 2):
        client.put_program("told", plus(version))
        for _ in range(6):
            reply = post_msgpack(server.http, "/v1/programs/told/run", body, accept="application/x-npy")
            assert (reply.headers["x-tensorops-program-version"], reply.content[-4]) == (str(version), version)
    assert [each["inference_count"] for each in client.get_program_stats("told")] == [6, 6]


def test_a_job_keeps_the_versions_of_its_submission(tmp_path):
    items = [{"program": name, "inputs": [0]} for name in ("p", "p@1", "p@2")]
    with in_process(data_dir=tmp_path / "data", run_jobs=False, sync=False) as http:
        for number in (10, 20):
            http.put("/v1/programs/p", json=plus(number))
        assert "no version 3" in refusal(http.post("/v1/jobs", json={"items": [{"program": "p@3"}]}), "not_found")
        job = http.post("/v1/jobs", json={"items": items}).json()["id"]
        http.delete("/v1/programs/p")
    with contextlib.closing(Bench(tmp_path)) as bench:
        bench.work()
        results = [bench.manager.result(job, index) for index in range(3)]
    assert [(each["outputs"][0]["data"], each["version"]) for each in results] == [(20, 2), (10, 1), (20, 2)]


BRANCHES = """If(c) <then_branch = t () => (float[N, 3] a) { a = Relu(s) },
    else_branch = f () => (float[N, 3] b) { b = Neg(s) }>"""


@pytest.mark.parametrize(
    "text",
    [
        "(float[N, 2] x) => (float[N, 2] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }",
        f"(float[N, 2] x, bool c) => (float[N, 3] y) <float[3] w = {{1, 2, 3}}> {{ s = Add(x, w) y = {BRANCHES} }}",
        "(float[N, 2] x) => (float[N, 1] y) <int64[1] w = {5}> { y = Gather<axis = 1>(x, w) }",
    ],
)
def test_a_model_that_no_call_could_pass_is_refused_and_uses_no_number(local, text):
    live = local.put_program("live", plus(1))["version"]
    with pytest.raises(errors.Unprocessable):
        local.put_program("live", onnx_file(text))
    assert answer(local, "live") == (1, live)
    assert local.put_program("live", plus(2))["version"] == live + 1


def test_a_model_that_zeros_or_guesses_do_not_suit_is_kept(local, monkeypatch):
    local.put_program("late", {"inputs": {"x": {"dtype": "int64", "shape": [None]}}, "expr": "take(x[100:], [0])"})
    inputs = {"i": {"dtype": "int64", "shape": [None]}, "w": np.arange(1024)}
    local.put_program("offset", {"inputs": inputs, "expr": "take(w, i - 5000)"})
    assert local.run_program("offset", [[5007]])["output"] == 7
    monkeypatch.setattr(prepared, "_LOOP_SECONDS", 0.05)
    monkeypatch.setattr(prepared, "_FEW_NODES", 0)
    doubling = """(float x) => (float y) <bool yes = {1}> { y = Loop("", yes, x) <body = b (int64 i, bool c, float a)
        => (bool more, float twice) <float most = {100}> { twice = Add(a, a) more = Less(twice, most) }> }"""
    local.put_program("endless", onnx_file(doubling))
    assert local.run_program("endless", [1])["y"] == 128


def test_a_cut_upload_and_a_failed_warm_up_change_nothing(tmp_path, monkeypatch):
    def failing(*_):
        meanwhile.append((len(rows()), answer(client, "p"), kept(client, "p")))
        raise MemoryError

    meanwhile = []
    content = json.dumps(plus(2)).encode()
    head = f"PUT /v1/programs/p HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n\r\n".encode()
    rows = partial(sql, tmp_path / "store.db", "SELECT version FROM tensorops_programs")
    with in_process(data_dir=tmp_path, sync=False) as http, Client(str(http.base_url)) as client:
        client.put_program("p", plus(1))
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as cut:
            cut.sendall(head + content[:-1])
        with monkeypatch.context() as patch:
            patch.setattr(prepared.LoadedProgram, "warm_up", failing)
            refusal(http.put("/v1/programs/p", content=content), "overloaded")
        assert (meanwhile, rows()) == ([(2, (1, 1), [1])], [(1,)])
        assert client.put_program("p", plus(3))["version"] == 2
    assert_accounted(partial(sql, tmp_path / "store.db"))


def test_a_version_is_planned_before_it_serves_and_once_for_all_lengths(tmp_path, plans):
    def plans_for(client, lengths):
        plans.clear()
        for length in lengths:
            client.run_program("m", [np.ones((length, 64), "f4")])
        return len(plans)

    with in_process(data_dir=tmp_path, sync=False) as http, Client(str(http.base_url)) as client:
        client.put_program("m", model(1))
        assert (plans_for(client, [*range(1, 41)] * 2), plans_for(client, [0]) > 0) == (0, True)
        client.put_program("m", model(2))
        assert plans_for(client, [0, 1, 7]) == 0
    with in_process(data_dir=tmp_path, sync=False) as http, Client(str(http.base_url)) as client:

        def states():
            return [each["state"] for each in http.post("/v2/repository/index").json() if each["name"] == "m"]

        wait_for(lambda: states() == ["UNAVAILABLE", "READY"])
        assert plans_for(client, [1, 7]) == 0
        client.roll_back_program("m")
        assert (plans_for(client, [1, 7]), states()) == (0, ["READY", "READY"])


def test_changes_are_logged_and_figures_stay_in_their_namespace(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensorops")
    one, other = teams(tmp_path / "keys.json", one={}, other={})
    settings = {"keys_file": tmp_path / "keys.json", "kept_versions": 1, "program_metrics": True}
    with in_process(data_dir=tmp_path / "data", sync=False, **settings) as http:
        for headers in (one, one, one, other):
            http.put("/v1/programs/p", json=plus(1), headers=headers)
        http.post("/v1/programs/p/activate", json={"version": 2}, headers=one)
        http.post("/v1/programs/p/run", json={"inputs": [1]}, headers=one)
        counts = [
            [each["inference_count"] for each in http.get("/v2/models/stats", headers=headers).json()["model_stats"]]
            for headers in (one, other)
        ]
        assert counts == [[1, 0], [0]]
        assert 'count{namespace="one",outcome="success",program="p",version="2"} 1' in http.get("/metrics").text
        http.delete("/v1/programs/p@3", headers=one)
    lines = [each for each in caplog.records if each.message == "program" and each.namespace == "one"]
    assert {(each.key, each.program) for each in lines} == {("one", "p")}
    assert [f"{each.change} {each.version}" for each in lines[4:]] == [
        *("stored 3", "activated 3", "dropped 1", "activated 2", "deleted 3")
    ]


def test_the_commands(server, tmp_path, capsys):
    def run(*words):
        assert main(["programs", *map(str, words), "--url", server.url]) == 0
        return capsys.readouterr().out

    (file := tmp_path / "p.json").write_text(json.dumps(plus(1)))
    run("put", "typed", file)
    run("put", "typed", file, "--no-activate", "--if-version", 1)
    assert json.loads(run("activate", "typed", 2, "--json"))["current"]
    assert json.loads(run("run", "typed", 0, "--json"))["version"] == 2
    run("rollback", "typed")
    assert [line.split()[1:3] for line in run("versions", "typed").splitlines()[1:]] == [["1", "True"], ["2", "False"]]
    assert run("stats", "typed@2").splitlines()[1].split()[:5] == ["typed", "2", "1", "0", "1"]


def test_a_rollout_under_callers(server):
    roll_out_under_callers([server.url])


@pytest.mark.slow
def test_a_rollout_over_two_workers_whose_figures_add_up(tmp_path):
    with Server(tmp_path, "--workers", 2, sync=False) as server, Client(server.url) as client:
        wait_for(lambda: len(sql(server.data_dir / "store.db", "SELECT id FROM tensorops_workers")) == 2)
        roll_out_under_callers([server.url])
        assert server.http.get("/v2/models/rolling/versions/2/ready").is_success
        assert "did not warm" not in server.log.read_text()
        client.put_program("counted", plus(1))
        with ThreadPoolExecutor(8) as pool:
            run = partial(server.http.post, json={"inputs": [1]}, headers={"connection": "close"})
            assert all(reply.is_success for reply in pool.map(run, ["/v1/programs/counted/run"] * 40))
        wait_for(lambda: client.get_program_stats("counted")[0]["inference_count"] == 40)
        query = partial(sql, server.data_dir / "store.db")
        query("UPDATE tensorops_programs SET version = -1, expires = 1 WHERE version = 2")  # as a crash leaves a draft
        wait_for(lambda: not query("SELECT 1 FROM tensorops_programs WHERE version < 0"))
        assert_accounted(query)


@pytest.mark.slow
@pytest.mark.servers
def test_replicas_warm_a_version_before_it_serves_and_a_silent_one_holds_nobody_up(tmp_path, plans):
    with backing.Postgres(tmp_path / "postgres.log") as postgres, contextlib.ExitStack() as stack:
        shared = chaos.new_store(postgres, "store") | {"object_store": str(tmp_path / "objects"), "run_jobs": False}
        (tmp_path / "objects").mkdir()
        query = partial(postgres.query, database="store")
        replicas = [stack.enter_context(in_process(data_dir=tmp_path / name, **shared)) for name in "ab"]
        first, second = (stack.enter_context(Client(str(each.base_url))) for each in replicas)
        first.list_programs()
        wait_for(lambda: len(query("SELECT id FROM tensorops_workers")) == 2)
        roll_out_under_callers([str(each.base_url) for each in replicas])
        query("INSERT INTO tensorops_workers VALUES ('silent', '', extract(epoch FROM now()) + 1)")
        first.put_program("rolling", model(4))
        plans.clear()
        assert (second.run_program("rolling", [np.ones((2, 64), "f4")]).version, plans) == (4, [])
        assert [each["version"] for each in second.list_programs()] == [4]
        assert second.get_program_stats("rolling@4")[0]["inference_count"] == 1
        second.delete_program("rolling")
        assert_accounted(query)
