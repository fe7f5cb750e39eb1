"""A model's upload: its limits, its digest, and what it takes of memory and disk."""

import gzip
import os
import re
from hashlib import sha256
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest

from support import tflite_files
from support.packed_models import model_of
from support.servers import Server, in_process, refusal, wait_for
from support.watching import status
from tensorops import errors
from tensorops.client import Client
from tensorops.schemas.limits import MIB

ONNX = {"content-type": "application/x-onnx"}
TABLE = np.arange(100_000, dtype=np.float32).reshape(-1, 100)


def lookup(table=TABLE, op="Gather"):
    return model_of(f"(int64[N] x) => (y) {{ y = {op}(table, x) }}", table=table)


def with_external_data(folder, table=TABLE):
    onnx.save(lookup(table), folder / "m.onnx", save_as_external_data=True, location="data")
    return {"model": (folder / "m.onnx").read_bytes(), "data": (folder / "data").read_bytes()}


def row_of(http, number):
    return http.post("/v1/programs/m/run", json={"inputs": [[number]]}).json()["outputs"][0]["data"][0]


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    limits = {"max_body_bytes": 50_000, "max_upload_bytes": 2 * TABLE.nbytes, "max_resident_bytes": 3 * TABLE.nbytes}
    with in_process(data_dir=tmp_path_factory.mktemp("data"), **limits) as http:
        yield http


def test_a_model_may_be_larger_than_any_body_in_each_form(limited, tmp_path):
    content = lookup().SerializeToString()
    for body in (
        {"content": content, "headers": ONNX},
        {"content": iter([content[:9], content[9:]]), "headers": ONNX},
        {"content": gzip.compress(content, 1), "headers": ONNX | {"content-encoding": "gzip"}},
        {"files": with_external_data(tmp_path)},
    ):
        assert limited.put("/v1/programs/m", **body).is_success
        assert row_of(limited, 999) == TABLE[999].tolist()
        assert limited.delete("/v1/programs/m").is_success


def test_a_model_over_a_limit_gets_advice_that_suits_a_model(limited):
    large = lookup(np.zeros((3, *TABLE.shape), np.float32)).SerializeToString()
    for content, more in ((large, {}), (iter([large]), {}), (gzip.compress(large, 1), {"content-encoding": "gzip"})):
        detail = refusal(limited.put("/v1/programs/m", content=content, headers=ONNX | more), "limit_exceeded")
        assert "MAX_UPLOAD_BYTES); raise that setting" in detail
    (listed := lookup(0)).graph.initializer[0].CopyFrom(onnx.helper.make_tensor("table", 7, [60_000], [1] * 60_000))
    detail = refusal(limited.put("/v1/programs/m", content=listed.SerializeToString(), headers=ONNX), "limit_exceeded")
    assert "as raw_data" in detail
    for unlabelled, code in ((large, "limit_exceeded"), (tflite_files.two_results(), "malformed_body")):
        assert "with its Content-Type" in refusal(limited.put("/v1/programs/m", content=unlabelled), code)


def test_the_digest_and_a_repeat_depend_on_the_files_alone(http, tmp_path):
    def put(key, headers=(), **body):
        return http.put("/v1/programs/digested", headers={"idempotency-key": key, **dict(headers)}, **body).json()

    content, files = lookup().SerializeToString(), with_external_data(tmp_path)
    whole = put("whole", ONNX, content=content)
    assert whole["digest"] == f"sha256:{sha256(content).hexdigest()}"
    assert put("whole", ONNX | {"content-encoding": "gzip"}, content=gzip.compress(content, 1)) == whole
    assert put("whole", files={"model": content}) == whole
    listing = "".join(f"{sha256(files[name]).hexdigest()}  {name}\n" for name in ("data", "model"))
    parts = put("parts", files=files)
    assert parts["digest"] == f"sha256:{sha256(listing.encode()).hexdigest()}"
    assert put("parts", files=dict(reversed(files.items()))) == parts
    assert "code" in put("parts", files=files | {"data": files["data"][::-1]})
    model = {"headers": {"content-type": "application/x-tflite"}, "content": tflite_files.several_signatures("a", "b")}
    assert len({put(key, **model, params={"signature": key})["digest"] for key in "ab"}) == 2


def test_a_form_that_is_cut_or_repeats_a_part_is_refused(http, tmp_path):
    files = with_external_data(tmp_path)
    refusal(http.put("/v1/programs/m", files=[*files.items(), ("data", b"")]), "invalid_request")
    form = httpx.Request("PUT", "/", files=files)
    cut = {"content": form.read()[:-50], "headers": {"content-type": form.headers["content-type"]}}
    refusal(http.put("/v1/programs/m", **cut), "malformed_body")


def test_the_client_reads_files_again_for_a_retry_and_notices_a_change(tmp_path):
    bodies, files = [], with_external_data(tmp_path)

    def refuse(request):
        bodies.append(request.content)
        if len(bodies) == 2:
            os.utime(tmp_path / "data", ns=(0, 0))
        return httpx.Response(503)

    with Client(transport=httpx.MockTransport(refuse)) as client, pytest.raises(errors.InvalidRequest, match="changed"):
        client.put_program("m", tmp_path / "m.onnx")
    assert bodies[0] == bodies[1]
    assert all(content in bodies[0] for content in files.values())


def test_the_client_waits_longer_for_the_reply_to_a_large_upload(tmp_path):
    class Unread(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200, json=request.extensions["timeout"])

    (path := tmp_path / "m.tflite").touch()
    os.truncate(path, 2048 * MIB)
    with Client(transport=Unread()) as client:
        assert client.put_program("m", path) == {"connect": 90, "write": 90, "pool": 90, "read": 17 * 90}


@pytest.mark.slow
def test_uploads_in_progress_count_and_leave_no_file(tmp_path):
    def begin(length):
        connection = server.connect()
        head = f"PUT /v1/programs/m HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n"
        connection.sendall(f"{head}content-type: application/x-onnx\r\n\r\n".encode() + content[:1000])
        return connection

    def count_files():
        return len(list((server.data_dir / "files").iterdir()))

    content = lookup().SerializeToString()
    with Server(tmp_path, max_resident_bytes=MIB) as server:
        assert server.http.put("/v1/programs/m", content=content, headers=ONNX).is_success
        with begin(MIB + 1) as connection:
            assert connection.recv(12) == b"HTTP/1.1 507"
        with begin(MIB):
            wait_for(lambda: count_files() == 2)
            for body in (content, iter([content])):
                refusal(server.http.put("/v1/programs/m", content=body, headers=ONNX), "overloaded")
        wait_for(lambda: count_files() == 1)
        wait_for(lambda: server.http.put("/v1/programs/n", content=b"\0", headers=ONNX).status_code == 400)
        with begin(MIB):
            wait_for(lambda: count_files() == 2)
            server.kill()
        server.start()
        wait_for(lambda: count_files() == 1)
        assert row_of(server.http, 7) == TABLE[7].tolist()


@pytest.mark.slow
def test_an_upload_takes_far_less_memory_than_its_model_and_a_refused_one_is_given_back(tmp_path):
    table = np.ones((2**15, 2**10), np.float32)
    with_external_data(tmp_path, table)
    with Server(tmp_path / "server", sync=False) as server, Client(server.url) as client:
        client.put_program("m", lookup().SerializeToString())  # which imports what it needs
        client.run_program("m", [[0]])
        process = Path(f"/proc/{server.process.pid}")
        (process / "clear_refs").write_text("5")  # It resets the peak.
        before = status(process.name, "VmHWM")
        for model in (lookup(table).SerializeToString(), tmp_path / "m.onnx"):
            client.put_program("large", model)
            assert client.run_program("large", [[2**15 - 1]])["y"].sum() == 2**10
        assert status(process.name, "VmHWM") - before < table.nbytes / MIB / 2
        with pytest.raises(errors.InvalidGraph):
            client.put_program("large", lookup(table, "Odd").SerializeToString())
        client.delete_program("large")
        wait_for(lambda: not re.search("/files/.*deleted", (process / "maps").read_text()))
