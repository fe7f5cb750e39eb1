"""The client's own transport, against a scripted server on loopback."""

import contextlib
import gzip
import http.client
import socket
import threading

import httpx
import msgpack
import numpy as np
import pytest

from support.tensors import wire
from tensorops import errors
from tensorops.client import Client, transport

BODY = msgpack.packb({"outputs": [{"name": "output", **wire(np.arange(50_000))}]})
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/msgpack\r\n"
WHOLE = HEAD + b"content-length: %d\r\n\r\n%s" % (len(BODY), BODY)
CHUNKED = HEAD + b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
PACKED = gzip.compress(BODY)


@contextlib.contextmanager
def scripted(*connections, reads_bodies=True):
    """For each connection, a list of replies; then it is closed. Gives the URL, the heads sent and the closings."""
    lines, closed = [], threading.Semaphore(0)

    def serve():
        for replies in connections:
            with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                for reply in replies:
                    line, headers = stream.readline(), http.client.parse_headers(stream)
                    lines.append(line + headers.as_bytes())
                    stream.read(int(headers.get("content-length", 0)) if reads_bodies else 0)
                    connection.sendall(reply) if reply is not None else stream.read()
            closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", lines, closed
        thread.join()


def is_answered(client):
    return (client.call("abs", 1) == np.arange(50_000)).all()


@pytest.mark.parametrize(
    "reply",
    [
        WHOLE,
        CHUNKED,
        HEAD + b"content-encoding: gzip\r\ncontent-length: %d\r\n\r\n%s" % (len(PACKED), PACKED),
        b"HTTP/1.1 103 Early Hints\r\ncontent-type: text/html\r\n\r\n" + WHOLE,
    ],
    ids=["sized", "chunked", "compressed", "after a hint"],
)
def test_a_connection_is_kept_until_the_server_closes_it(reply):
    until_closed = HEAD + b"\r\n" + BODY
    with scripted([reply] * 2, [until_closed], [reply]) as (url, _, closed), Client(url, retries=0) as client:
        assert is_answered(client)
        assert is_answered(client)
        closed.acquire()
        assert is_answered(client)
        assert is_answered(client)


@pytest.mark.parametrize("broken", [WHOLE[:-1], WHOLE[: -len(BODY)], HEAD, CHUNKED[:-5], b"", b"nonsense\r\n"], ids=len)
def test_a_broken_reply_is_an_error_or_is_tried_again(broken):
    with scripted([broken], [broken], [WHOLE]) as (url, _, _):
        with Client(url, retries=0) as client, pytest.raises(errors.Unavailable, match="no answer from"):
            is_answered(client)
        with Client(url, retries=1) as client:
            assert is_answered(client)


def test_a_connection_that_the_reply_says_will_close_is_not_used_again():
    closing = WHOLE.replace(HEAD, HEAD + b"Connection: close\r\n")
    with scripted([closing, None], [WHOLE]) as (url, _, _), Client(url, timeout=5, retries=0) as client:
        assert is_answered(client)
        assert is_answered(client)


def test_a_load_balancer_s_prefix_and_cookies_are_kept():
    sticky = WHOLE.replace(HEAD, HEAD + b"Set-Cookie: a=1; Path=/\r\nSet-Cookie: b=2; Path=/\r\n")
    with scripted([sticky, WHOLE]) as (url, heads, _), Client(f"{url}/t/") as client:
        assert is_answered(client)
        assert is_answered(client)
    assert heads[0].startswith(b"POST /t/v1/ops/abs HTTP/1.1\r\nhost: 127.0.0.1:")
    assert [b"cookie: a=1; b=2" in head for head in heads] == [False, True]


def test_a_silent_server_times_out_and_is_not_asked_again():
    with scripted([None]) as (url, lines, _), Client(url, timeout=0.2) as client:
        with pytest.raises(errors.Unavailable) as raised:
            is_answered(client)
        assert (type(raised.value.__cause__), len(lines)) == (httpx.ReadTimeout, 1)


def test_a_refusal_is_read_even_if_the_upload_is_cut_off():
    refusal = b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n"
    with scripted([refusal], reads_bodies=False) as (url, _, _), Client(url, retries=0) as client:  # noqa: SIM117
        with pytest.raises(errors.TensorOpsError, match="status 413"):
            client.call("abs", np.zeros(2**22))


def test_a_connection_that_has_been_idle_for_long_is_not_trusted(monkeypatch):
    monkeypatch.setattr(transport, "_KEEPALIVE_EXPIRY", 0)
    with scripted([WHOLE, None], [WHOLE]) as (url, _, _), Client(url, timeout=5, retries=0) as client:
        assert is_answered(client)
        assert is_answered(client)


@pytest.mark.parametrize("error", [BrokenPipeError, TimeoutError])
def test_an_error_in_on_progress_reaches_the_caller(server, error):
    def fail(done, total):
        raise error

    with Client(server.url, on_progress=fail, timeout=5) as client, pytest.raises(error):
        client.call("abs", np.zeros(2**20))


def test_a_key_cannot_add_a_header():
    with scripted() as (url, _, _), Client(url, api_key="secret\r\nx: y") as client:  # noqa: SIM117
        with pytest.raises(errors.Unavailable, match=r"holds a line break$"):
            is_answered(client)


def test_a_proxy_in_the_environment_is_used(monkeypatch, server):
    with scripted([WHOLE]) as (url, lines, _):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", url)
        with Client(server.url) as client:
            assert is_answered(client)
    assert lines[0].startswith(f"POST {server.url}/v1/".encode())
