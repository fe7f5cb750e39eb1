"""A call that differs from an earlier one only in its tensors is replayed. Nothing but its speed may show that."""

import asyncio
import gzip
import http.client
import io
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import uvicorn
from hypothesis import given, settings
from hypothesis import strategies as st
from uvicorn.server import ServerState

from support.folders import put_program
from support.servers import Server, raw_request, wait_for
from support.tensors import array_of, wire
from tensorops.service.app import create_app
from tensorops.service.http.protocol import Protocol
from tensorops.service.replay.protocol import ReplayProtocol
from tensorops.service.settings import Settings
from tensorops.service.store.programs.changes import Change

WARM = 4  # calls after which a request is replayed


def body_of(value, divisor=1, shape=8):
    return msgpack.packb({"inputs": [wire(np.full(shape, each, np.int32)) for each in (value, divisor)]})


def replies_in(stream):
    while status := stream.readline():
        headers = http.client.parse_headers(stream)
        yield int(status.split()[1]), headers, stream.read(int(headers.get("content-length", 0)))


def value_in(reply):
    assert reply[0] == 200
    return array_of(msgpack.unpackb(reply[2])["outputs"][0])[0]


class Wire(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.written, self.is_closed = b"", False

    def write(self, data):
        self.written += bytes(data)

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def pause_reading(self):
        pass

    resume_reading = pause_reading


@pytest.fixture(scope="module")
def converse(tmp_path_factory):
    """Feeds reads to one connection. Gives the replies, and how many requests the application saw."""
    app = create_app(Settings(data_dir=tmp_path_factory.mktemp("data"), api_keys=["k" * 32]))
    service = app.api.state.service

    class Replaying(ReplayProtocol):
        cache, telemetry = service.request_cache, service.telemetry

    async def feed(reads, replay, forget):
        seen = []
        if forget:
            service.request_cache.by_head.clear()

        async def counting(scope, receive, send):
            seen.append(scope["path"])
            await app(scope, receive, send)

        config = uvicorn.Config(counting, ws="none", log_config=None, access_log=False, proxy_headers=False)
        protocol, transport = (Replaying if replay else Protocol)(config, ServerState(), {}), Wire()
        protocol.connection_made(transport)
        for read in reads:
            if callable(read):
                read(service, protocol)
            elif not transport.is_closed:
                protocol.data_received(read)
            while protocol.tasks and (protocol.pipeline or not protocol.cycle.more_body):
                await asyncio.sleep(0)
            await asyncio.sleep(0)
        protocol.connection_lost(None)
        return list(replies_in(io.BytesIO(transport.written))), len(seen)

    yield lambda reads, replay=True, forget=True: asyncio.run(feed(reads, replay, forget))
    service.admission.close()
    service.folder.close()


def call(body, path="/v1/ops/onnx.Div", more="", key="k" * 32):
    return raw_request(body, path, more=f"authorization: Bearer {key}\r\n{more}")


def visible(replies):
    return [(status, [h for h in headers.items() if h[0] != "x-request-id"], body) for status, headers, body in replies]


def test_later_calls_skip_the_application_and_get_their_own_answers(converse):
    replies, seen = converse([call(body_of(value)) for value in range(20)])
    assert list(map(value_in, replies)) == list(range(20))
    assert seen < WARM
    assert len({headers["x-request-id"] for _, headers, _ in replies}) == 20


def test_request_ids_and_trace_headers_may_differ(converse):
    replies, _ = converse([call(body_of(1), more="x-request-id:\tafter-a-tab\r\n")] * 2 * WARM)
    assert {headers["x-request-id"] for _, headers, _ in replies} == {"after-a-tab"}
    ids = [f"id-{number}" for number in range(10)]
    more = [f"X-Request-ID:  {each} \r\ntraceparent: 00-{each}\r\n" for each in [*ids, "not safe", ""]]
    replies, seen = converse([call(body_of(1), more=lines) for lines in more])
    *echoed, unsafe, empty = (headers["x-request-id"] for _, headers, _ in replies)
    assert echoed == ids
    assert " " not in unsafe
    assert empty
    assert seen < WARM


REQUESTS = {
    "plain": call(body_of(6, 2)),
    "other data": call(body_of(-9, 3)),
    "a zero divisor": call(body_of(1, 0)),
    "other dtypes in as many bytes": call(body_of(6, 2).replace(b"int32", b"int64")),
    "another shape in as many bytes": call(body_of(6, 2, (2, 4))),
    "a third shape in as many bytes": call(body_of(6, 2, (4, 2))),
    "a wrong key": call(body_of(6, 2), key="x" * 32),
    "as JSON": call(body_of(6, 2), more="accept: application/json\r\n"),
    "as a file": call(body_of(6, 2), more="accept: application/x-npy\r\n"),
    "a dry run": call(body_of(6, 2), "/v1/ops/onnx.Div?dry_run=true"),
    "compressed": call(gzip.compress(body_of(6, 2)), more="content-encoding: gzip\r\n"),
    "a request within a body": call(call(body_of(6, 2))),
    "a request within an unread body": call(call(body_of(6, 2)), key="x" * 32),
    "a bad id": call(body_of(6, 2), more="x-request-id: a\0b\r\n"),
    "a length hidden in an id": call(body_of(6, 2), more="x-request-id: a\ncontent-length: 1\r\n"),
}


@settings(max_examples=150)
@given(st.data(), st.lists(st.sampled_from([*["plain"] * 6, *REQUESTS]), min_size=1, max_size=8))
def test_any_requests_cut_into_any_reads_get_the_application_s_own_replies(converse, data, names):
    stream = b"".join(REQUESTS[name] for name in names)
    edges = [at for at in range(1, len(stream)) if stream[at:].startswith(b"POST") or stream[:at].endswith(b"\r\n\r\n")]
    cuts = {at for at in edges if data.draw(st.integers(0, 3))} | data.draw(
        st.sets(st.integers(1, len(stream) - 1), max_size=2)
    )
    reads = [stream[start:end] for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True)]
    warm = [REQUESTS[name] for name in dict.fromkeys(names) if "id" not in name.split() for _ in range(WARM)]
    warm += [REQUESTS["plain"]] * WARM
    (quick, seen), (plain, all_seen) = converse(warm + reads), converse(warm + reads, replay=False)
    assert visible(quick) == visible(plain)
    assert seen < all_seen


def test_a_reader_that_lags_is_left_to_the_application(converse):
    def lag(service, protocol):
        protocol.pause_writing()
        protocol.loop.call_later(0.01, protocol.resume_writing)

    warm = [call(body_of(1))] * WARM
    converse(warm)
    replies, seen = converse([*warm, lag, call(body_of(5))])
    assert (value_in(replies[-1]), seen) == (5, 2)


def test_a_program_stored_later_takes_over_its_name_on_v2(converse):
    entries = [
        {"name": n, "datatype": "INT8", "shape": [1], "parameters": {"binary_data_size": 1}} for n in ("x1", "x2")
    ]
    header = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
    infer = call(header + bytes([7, 2]), "/v2/models/add/infer", f"inference-header-content-length: {len(header)}\r\n")

    def store(service, protocol):
        put_program(service.programs, service.settings, "add", {"inputs": ["x1", "x2"], "expr": "x1 - x2"})

    replies, seen = converse([*[infer] * 8, store, infer])
    assert [body[-1] for _, _, body in replies] == [9] * 8 + [5]
    assert seen <= WARM


def test_calls_of_many_shapes_are_replayed_in_any_order(converse):
    shapes = [(rows, columns) for rows in range(1, 7) for columns in range(1, 7)]
    requests = {shape: call(body_of(6, 2, shape)) for shape in shapes}
    converse([*requests.values()] * WARM)
    replies, seen = converse([requests[shape] for shape in shapes[::-1]], forget=False)
    results = [array_of(msgpack.unpackb(body)["outputs"][0]) for _, _, body in replies]
    assert [result.tolist() for result in results] == [np.full(shape, 3).tolist() for shape in shapes[::-1]]
    assert seen == 0


def test_another_connection_needs_the_key_too(converse):
    converse([call(body_of(1))] * WARM)
    replies, _ = converse([call(body_of(1), key="x" * 32)], forget=False)
    assert replies[0][0] == 401


def test_a_stored_program_is_replayed_until_it_is_replaced_or_deleted(converse):
    def store(expr):
        return lambda service, protocol: put_program(
            service.programs, service.settings, "p", {"inputs": ["a", "b"], "expr": expr}
        )

    inputs = {"a": wire(np.full(8, 7, np.int32)), "b": wire(np.full(8, 2, np.int32))}
    calls = [call(msgpack.packb({"inputs": inputs}), "/v1/programs/p/run")] * 8
    replies, seen = converse(
        [
            store("a + b"),
            *calls,
            store("a - b"),
            *calls,
            lambda service, _: Change(service.programs, "p", service.settings).delete(),
            calls[0],
        ]
    )
    assert list(map(value_in, replies[:-1])) == [9] * 8 + [5] * 8
    assert replies[-1][0] == 404
    assert seen < 2 * WARM


@pytest.mark.parametrize(
    "request_", [call(body_of(1), more="connection: close\r\n"), call(body_of(1)).replace(b"HTTP/1.1", b"HTTP/1.0")]
)
def test_a_connection_that_is_to_close_does(converse, request_):
    for _ in range(2 * WARM):
        replies, _ = converse([request_, request_], forget=False)
        assert [headers["connection"] for _, headers, _ in replies] == ["close"]


def warmed(server):
    connection = server.connect()
    with connection.makefile("rb") as stream:
        for _ in range(WARM):
            connection.sendall(raw_request(body_of(1)))
            assert value_in(next(replies_in(stream))) == 2
    return connection


def test_concurrent_connections_are_answered_and_counted(server):
    samples = ['requests_total{op="onnx.Sub",status="200"}', "request_seconds_count", "received_bytes_total"]
    before = list(map(server.metric, samples))

    def work(number):
        with server.connect() as connection, connection.makefile("rb") as stream:
            for value in range(number * 50, number * 50 + 50):
                connection.sendall(raw_request(body_of(value), "/v1/ops/onnx.Sub"))
                assert value_in(next(replies_in(stream))) == value - 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [server.metric(s) - was for s, was in zip(samples, before, strict=True)] == [200, 200, 200 * len(body_of(0))]


def test_a_real_server_replays(server):
    with warmed(server) as connection, connection.makefile("rb") as stream:
        before = server.metric('stage_seconds_total{stage="read"}')  # a stage that only the application has
        connection.sendall(raw_request(body_of(2)))
        assert value_in(next(replies_in(stream))) == 3
        assert server.metric('stage_seconds_total{stage="read"}') == before


@pytest.mark.slow
def test_timeouts_and_draining_hold(tmp_path):
    message = raw_request(body_of(4))
    with Server(tmp_path, read_timeout=1, drain_delay=1) as server:
        with warmed(server) as idle, warmed(server) as stalled, warmed(server) as busy, busy.makefile("rb") as stream:
            stalled.sendall(message[:-3])
            for _ in range(8):  # for longer than an idle connection is kept
                busy.sendall(message[:-3])
                time.sleep(0.01)
                busy.sendall(message[-3:])
                assert value_in(next(replies_in(stream))) == 5
                time.sleep(0.2)
            assert stalled.recv(12) == b"HTTP/1.1 408"
            assert idle.recv(1) == b""
            with warmed(server) as leaving:
                leaving.sendall(message[:-3])
            wait_for(lambda: server.metric('requests_total{op="numpy.add",status="499"}'), seconds=10)

            def closes():
                busy.sendall(message)
                return next(replies_in(stream))[1]["connection"] == "close"

            server.process.send_signal(signal.SIGTERM)
            wait_for(closes, seconds=10)
        assert server.process.wait(30) in (0, -signal.SIGTERM)
