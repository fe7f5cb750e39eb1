"""Large bodies, slow and vanishing callers, overload and shutdown, against real servers on loopback."""

import http.client
import json
import os
import select
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgpack
import numpy as np
import pytest

from support.servers import (
    MSGPACK,
    Process,
    Server,
    free_port,
    post_msgpack,
    raw_request,
    refusal,
    tensorops_command,
    variables,
    wait_for,
)
from support.tensors import array_of, wire
from tensorops.client import Client

# Minutes of work in small steps, from a few bytes.
ENDLESS = {"expr": "sum(" + "sin(1e30 * " * 50 + "astype(arange(9000)[:, None] + arange(9000), float64)" + ")" * 51}


def add_one(value, size):
    return msgpack.packb({"inputs": [wire(np.full(size, value, np.int32)), 1]})


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def result_of(response):
    with response:
        return array_of(msgpack.unpackb(response.read())["outputs"][0])


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    settings = {"read_timeout": 1, "write_timeout": 1, "max_queue": 1, "threads": 1, "memory_budget_bytes": 2**27}
    with Server(tmp_path_factory.mktemp("impatient"), **settings) as server:
        yield server


def test_a_slow_reader_s_reply_is_not_overwritten_by_later_calls(server):
    size = 2**22
    with server.connect() as slow, ThreadPoolExecutor(4) as pool, Client(server.url) as client:
        slow.sendall(raw_request(add_one(-7, size)))
        response, pieces = response_on(slow), []

        def other_call(value):
            return (client.call("add", np.full(size, value, np.int32), 1) == value + 1).all()

        while piece := response.read(3_000_000):
            pieces.append(piece)
            assert all(pool.map(other_call, range(4)))
    assert (array_of(msgpack.unpackb(b"".join(pieces))["outputs"][0]) == -6).all()


def test_a_connection_goes_on_after_large_bodies_even_pipelined(server):
    sizes = [2**20, 3, 20_000, 2**20 + 1, 5]
    with server.connect() as connection, ThreadPoolExecutor(1) as pool, connection.makefile("rb") as replies:
        pool.submit(connection.sendall, b"".join(raw_request(add_one(value, size)) for value, size in enumerate(sizes)))
        for value, size in enumerate(sizes):
            assert replies.readline().startswith(b"HTTP/1.1 200")
            length = int(http.client.parse_headers(replies)["content-length"])
            assert array_of(msgpack.unpackb(replies.read(length))["outputs"][0]).tolist() == [value + 1] * size


def test_expect_100_continue(server):
    body = add_one(1, 2**19)
    with server.connect() as connection:
        connection.sendall(raw_request(b"", length=len(body), more="expect: 100-continue\r\n"))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert (result_of(response_on(connection)) == 2).all()


def test_a_caller_that_sends_everything_before_reading_sees_its_413(server):
    with server.connect() as connection:
        connection.sendall(raw_request(bytes(40 * 2**20)).replace(b"msgpack", b"json", 1))
        with response_on(connection) as response:
            assert json.load(response)["code"] == "limit_exceeded"


@pytest.mark.slow
@pytest.mark.parametrize("length", [100, 10**6])
def test_a_stalled_upload_times_out(impatient, length):
    with impatient.connect() as connection:
        connection.sendall(raw_request(b"\x81", length=length))
        with response_on(connection) as response:
            assert json.load(response)["code"] == "timeout"
        assert connection.recv(1) == b""
    wait_for(lambda: impatient.metric("memory_reserved_bytes") == 0)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [b"", b"POST /v1/ops/add HT"])
def test_unfinished_headers_time_out(impatient, sent):
    with impatient.connect() as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_an_unread_reply_is_dropped_and_holds_the_budget_until_then(impatient):
    with impatient.connect() as deaf:
        deaf.sendall(raw_request(msgpack.packb({"expr": "arange(15000000)"}), "/v1/run"))
        wait_for(lambda: impatient.metric("memory_reserved_bytes") > 10**8)
        crowded_out = impatient.http.post("/v1/run", json={"expr": "max(sort(arange(5000000)))"})
        assert "TENSOROPS_MEMORY_BUDGET_BYTES" in refusal(crowded_out, "overloaded")
        assert impatient.http.post("/v1/ops/add", json={"inputs": [1, 2]}).is_success
        wait_for(lambda: impatient.metric("memory_reserved_bytes") == 0)
    assert impatient.http.post("/v1/run", json={"expr": "max(sort(arange(5000000)))"}).is_success


@pytest.mark.parametrize("call", [ENDLESS, {**ENDLESS, "outputs": [{"store": "never"}]}], ids=["returned", "stored"])
def test_a_full_queue_is_overloaded_and_work_stops_when_its_caller_leaves(impatient, call):
    callers = [impatient.connect() for _ in range(3)]
    for caller in callers:
        caller.sendall(raw_request(msgpack.packb(call), "/v1/run"))
    wait_for(lambda: impatient.metric("queued_calls") == 3 and impatient.metric("memory_reserved_bytes"))
    refused = impatient.http.post("/v1/run", json=call)
    assert "TENSOROPS_MAX_QUEUE" in refusal(refused, "overloaded")
    assert refused.headers["retry-after"] == "1"
    assert impatient.http.get("/healthz").is_success
    assert impatient.http.put("/v1/tensors/other", json=[1]).is_success
    for caller in callers:
        caller.close()
    wait_for(lambda: impatient.metric("queued_calls") == impatient.metric("memory_reserved_bytes") == 0, seconds=20)
    refusal(impatient.http.get("/v1/tensors/never"), "not_found")


def test_a_caller_that_leaves_mid_upload_is_no_error(impatient):
    with impatient.connect() as connection:
        connection.sendall(raw_request(bytes(500_000), length=10**6))
        wait_for(lambda: impatient.metric("memory_reserved_bytes"))
    wait_for(lambda: impatient.metric('requests_total{op="numpy.add",status="499"}'))
    assert '"error"' not in impatient.log.read_text()


def test_millions_of_empty_lists_are_refused(server):
    body = b"\x81\xa6inputs\x91\xdd" + (25_000_000).to_bytes(4) + b"\x90" * 25_000_000
    assert "TENSOROPS_MAX_LISTS" in refusal(
        server.http.post("/v1/ops/abs", content=body, headers=MSGPACK), "limit_exceeded"
    )


@pytest.mark.slow
def test_a_deadline_then_sigterm_fails_readiness_and_drains(tmp_path):
    with Server(tmp_path, deadline=1, drain_delay=1) as server, server.connect() as in_flight:
        assert "TENSOROPS_DEADLINE" in refusal(server.http.post("/v1/run", json=ENDLESS), "deadline_exceeded")
        body = add_one(1, 10)
        in_flight.sendall(raw_request(body[:5], length=len(body)))
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: httpx.get(f"{server.url}/readyz").status_code == 503)
        time.sleep(1.5)  # past the delay, when only calls in progress are waited for
        in_flight.sendall(body[5:])
        assert (result_of(response_on(in_flight)) == 2).all()
        assert server.process.wait(30) in (0, -signal.SIGTERM)


@pytest.mark.slow
def test_calls_are_answered_while_the_kernels_compile(tmp_path):
    server = Server(tmp_path, cache_dir=tmp_path / "empty")
    try:
        server.start(until="/healthz")
        assert "compiled" in refusal(server.http.get("/readyz"), "unavailable")
        assert server.http.post("/v1/ops/add", content=add_one(1, 2**16), headers=MSGPACK).is_success
    finally:
        server.kill()


@pytest.mark.slow
def test_metrics_add_up_over_workers_and_logs_are_json(tmp_path):
    with Server(tmp_path, "--workers", 2, memory_budget_bytes=1000) as server:
        wait_for(lambda: server.metric("memory_budget_bytes") == 2000)
        for _ in range(40):
            post_msgpack(server.http, "/v1/ops/add", {"inputs": [1, 2]}, connection="close")
            server.http.post(f"/v1/ops/{os.urandom(4).hex()}")
        wait_for(lambda: server.metric('requests_total{op="numpy.add",status="200"}') == 40)
        assert server.metric('requests_total{op="unknown",status="404"}') == 40
        wait_for(lambda: server.metric("received_bytes_total") == 40 * len(msgpack.packb({"inputs": [1, 2]})))
        assert server.metric('stage_seconds_total{stage="run"}') > 0

        forged = server.http.get('/x%0A{"level": "forged"}', headers={"x-request-id": "mine-1"})
        assert forged.headers["x-request-id"] == "mine-1"
        wait_for(lambda: "mine-1" in server.log.read_text())
        entries = [json.loads(line) for line in server.log.read_text().splitlines()]
        assert "forged" not in {entry["level"] for entry in entries}

        os.kill(next(entry["pid"] for entry in entries if entry["message"] == "request"), signal.SIGKILL)
        wait_for(lambda: server.log.read_text().count("startup complete") == 3)
        assert server.metric("memory_budget_bytes") == 2000
        assert server.metric('requests_total{op="numpy.add",status="200"}') == 40


@pytest.mark.slow
def test_a_unix_socket_and_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost".split()  # noqa: SIM905
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    x = np.arange(2**18)
    for flags, url, transport in [
        (["--uds", tmp_path / "s"], "http://tensorops", httpx.HTTPTransport(uds=str(tmp_path / "s"))),
        (
            ["--port", port, "--ssl-certfile", certificate, "--ssl-keyfile", key],
            f"https://localhost:{port}",
            httpx.HTTPTransport(verify=ssl.create_default_context(cafile=certificate)),
        ),
    ]:
        command = tensorops_command("serve", "--data-dir", tmp_path, *flags)
        with Process(command, log := tmp_path / f"{flags[0]}.log"), Client(url, transport=transport) as client:
            wait_for(lambda: "running on" in log.read_text())
            assert (client.call("add", x, x) == 2 * x).all()


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "mode"), [({}, 0o600), ({"workers": 2}, 0o600), ({"api_keys": "k"}, 0o666)])
def test_a_unix_socket_is_private_unless_there_are_keys(tmp_path, settings, mode):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(path := str(tmp_path / "s"))
    command = tensorops_command("serve", "--data-dir", tmp_path / "data", "--uds", path)
    with (
        Process(command, log := tmp_path / "log", variables(settings) | {"TMPDIR": str(tmp_path)}),
        Client("http://tensorops", api_key="k", transport=httpx.HTTPTransport(uds=path)) as client,
    ):
        wait_for(lambda: "startup complete" in log.read_text())
        assert (client.call("add", 1, 2), (tmp_path / "s").stat().st_mode & 0o777) == (3, mode)
        assert not any(metrics.stat().st_mode & 0o077 for metrics in tmp_path.glob("tensorops-*"))


H2C = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"


@pytest.mark.parametrize("offer", [H2C, "connection: upgrade\r\nupgrade: websocket\r\n"], ids=["h2c", "websocket"])
def test_an_offer_to_upgrade_is_ignored(server, offer):
    sizes = [3, 3, 2**18, 5]
    requests = [raw_request(add_one(1, size), more=offer) for size in sizes]
    head, _, body = requests[0].partition(b"content-length: %d\r\n\r\n" % len(add_one(1, 3)))
    requests[0] = head + b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    with server.connect() as connection, ThreadPoolExecutor(1) as pool, connection.makefile("rb") as replies:
        pool.submit(connection.sendall, b"".join(requests))
        for size in sizes:
            assert replies.readline().startswith(b"HTTP/1.1 200")
            length = int(http.client.parse_headers(replies)["content-length"])
            assert array_of(msgpack.unpackb(replies.read(length))["outputs"][0]).tolist() == [2] * size


def test_curl_with_http2(server):
    command = ["curl", "--silent", "--http2", "--noproxy", "*", f"{server.url}/v1/ops/add", "-d", '{"inputs": [1, 2]}']
    assert json.loads(subprocess.check_output(command, timeout=30))["outputs"][0]["data"] == 3


@pytest.mark.parametrize(
    "head",
    [
        b"GET /healthz HTTP/1.1\r\n" + b"a: b\r\n" * 200_000,
        b"GET /healthz HTTP/1.1\r\n" + b"a: b\r\n" * 11_000 + b"\r\n",
        b"GET /healthz HTTP/1.1\r\na: " + b"b" * 10**6,
        b"GET /" + b"a" * 10**6,
    ],
    ids=["lines", "finished", "one value", "target"],
)
def test_a_head_of_over_64_kib_is_refused(server, head):
    with server.connect() as connection:
        for _ in range(3):  # The bound is on each request, and not on the connection.
            connection.sendall(raw_request(add_one(1, 3), more=f"padding: {'a' * 65_000}\r\n"))
            assert (result_of(response_on(connection)) == 2).all()
        connection.sendall(head)
        with response_on(connection) as response:
            assert (response.status, json.load(response)["code"]) == (431, "limit_exceeded")
        assert connection.recv(1) == b""


def test_trailers_without_end_close_the_connection(server):
    head = b"POST /v1/ops/add HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(head + b"a: b\r\n" * 5_000_000)


@pytest.mark.parametrize(
    "head",
    [
        raw_request(b"", length=2**27),
        raw_request(b"", length=60_000),
        raw_request(b"", "/v1/tensors/t", 2**27).replace(b"POST", b"PUT").replace(b"msgpack", b"x-npy"),
    ],
    ids=["large", "small", "streamed"],
)
@pytest.mark.slow
def test_a_trickling_upload_keeps_nobody_out_and_times_out(impatient, head):
    with impatient.connect() as trickling:
        trickling.sendall(head)
        for _ in range(100):
            assert impatient.http.post("/v1/ops/add", content=add_one(1, 2**16), headers=MSGPACK).is_success
            assert impatient.metric("memory_reserved_bytes") == 0
            if select.select([trickling], [], [], 0.2)[0]:
                break
            trickling.sendall(b"\x81")
        else:
            pytest.fail("the upload was never cut off")
        with response_on(trickling) as response:
            assert json.load(response)["code"] == "timeout"


@pytest.mark.slow
def test_an_upload_that_runs_out_of_budget_midway_is_told_so(tmp_path):
    request = raw_request(add_one(1, 2**20))
    with Server(tmp_path, memory_budget_bytes=6 * 2**20) as server, server.connect() as late, server.connect() as other:
        late.sendall(request[: 2**20])
        wait_for(lambda: server.metric("memory_reserved_bytes") > 2**19)
        other.sendall(request[:-1])
        wait_for(lambda: server.metric("memory_reserved_bytes") > 2**22)
        late.sendall(request[2**20 :])
        with response_on(late) as response:
            assert json.load(response)["code"] == "overloaded"
        other.sendall(request[-1:])
        assert (result_of(response_on(other)) == 2).all()
        late.sendall(request)
        assert (result_of(response_on(late)) == 2).all()
