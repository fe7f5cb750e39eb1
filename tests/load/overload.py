"""Measures how /healthz and memory fare under the worst single requests, and under twice the load that is served."""

import collections
import multiprocessing
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from pathlib import Path

import msgpack
import numpy as np

from support.servers import Server
from support.tensors import wire
from support.watching import probing, status

SIZE = 32 * 2**20 - 4096
JSON, MSGPACK = "application/json", "application/msgpack"
DATA = b'{"inputs":[{"data":['


def json_list(element, count=None, before=b'{"inputs":[[', after=b"]]}"):
    return before + b",".join([element] * (count or SIZE // (len(element) + 1))) + after


def msgpack_list(element, count=None, before=b"\x81\xa6inputs\x91"):
    count = count or SIZE // len(element)
    return before + b"\xdd" + count.to_bytes(4) + element * count


def many_keys(width):
    keys = [b'"%x":0' % number for number in range(SIZE // 11)]
    maps = (b"{%s}" % b",".join(keys[start : start + width]) for start in range(0, len(keys), width))
    return b'{"inputs":[%s]}' % b",".join(maps)


WORST = {
    "25 million empty msgpack lists": ("ops/abs", MSGPACK, lambda: msgpack_list(b"\x90", 25_000_000)),
    "2 million msgpack lists of one": ("ops/abs", MSGPACK, lambda: msgpack_list(b"\x91\xca\0\0\0\0", 2_000_000)),
    "32 million msgpack integers": ("ops/abs", MSGPACK, lambda: msgpack_list(b"\xe0")),
    "32 million msgpack operands": ("ops/concat", MSGPACK, lambda: msgpack_list(b"\x01", before=b"\x81\xa6inputs")),
    "11 million msgpack extensions": ("ops/abs", MSGPACK, lambda: msgpack_list(b"\xd4\x01\x01")),
    "16 million JSON integers": ("ops/abs", JSON, lambda: json_list(b"1")),
    "16 million JSON integers as data": ("ops/abs", JSON, lambda: json_list(b"1", None, DATA, b"]}]}")),
    "the same, with a mistake at the end": ("ops/abs", JSON, lambda: json_list(b"1", None, DATA, b"]}]")),
    "8 million JSON lists of one as data": ("ops/abs", JSON, lambda: json_list(b"[1]", None, DATA, b"]}]}")),
    "8 million JSON NaN tokens": ("ops/abs", JSON, lambda: json_list(b"NaN")),
    "2 million JSON lists of one": ("ops/abs", JSON, lambda: json_list(b"[0.125]", 2_000_000)),
    "2 million empty JSON maps": ("ops/abs", JSON, lambda: json_list(b"{}", 2_000_000)),
    "6 million JSON strings": ("ops/abs", JSON, lambda: json_list(b'"ab"')),
    "3 million JSON keys": ("run", JSON, lambda: many_keys(SIZE)),
    "3 million JSON keys in the widest maps allowed": ("run", JSON, lambda: many_keys(2**16)),
    "a shape of 16 million sizes": ("ops/abs", JSON, lambda: json_list(b"1", None, b'{"inputs":[{"shape":[', b"]}]}")),
    "a job of 100,000 items": (
        "jobs",
        JSON,
        lambda: json_list(b'{"op":"abs","inputs":[1]}', 100_000, b'{"items":[', b"]}"),
    ),
    "sorting 32 Mi bytes": ("ops/argsort", MSGPACK, lambda: msgpack.packb({"inputs": [wire(np.zeros(SIZE, np.int8))]})),
    "a result of 1,000 MiB": ("run", MSGPACK, lambda: msgpack.packb({"expr": "full(131072000, 1)"})),
    "a graph of 1,000 nodes": (
        "run",
        MSGPACK,
        lambda: msgpack.packb({"expr": "x" + "+x" * 1000, "inputs": {"x": [1]}}),
    ),
}


def send(port, route, media_type, body):
    head = f"POST /v1/{route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: {media_type}\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
        connection.sendall(head.encode() + b"\r\n\r\n" + body)
        with HTTPResponse(connection) as response:
            response.begin()
            while response.read(2**20):
                pass
            return response.status


def send_worst(port, name):
    route, media_type, body = WORST[name]
    return send(port, route, media_type, body())


def offer(port, rate, seconds):
    """Calls that take about 50 ms each: at a steady rate, or with none, four at a time."""
    body, end = msgpack.packb({"expr": "sum(sin(astype(arange(4000000), float64)))"}), time.monotonic() + seconds
    statuses = collections.Counter()

    def call():
        statuses.update([send(port, "run", MSGPACK, body)])

    def in_a_row():
        while time.monotonic() < end:
            call()

    with ThreadPoolExecutor(256) as pool:
        futures = [] if rate else [pool.submit(in_a_row) for _ in range(4)]
        for number in range(int(rate * seconds)):
            time.sleep(max(end - seconds + number / rate - time.monotonic(), 0))
            futures.append(pool.submit(call))
    for future in futures:
        future.result()
    return statuses


def main():
    misses = 0
    # The load comes from another process, so that it does not share a GIL with the probe.
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(1) as caller:
        print("| Request | Status | Slowest /healthz | Peak memory |\n|---|---|---|---|")
        for name in WORST:
            with Server(Path(folder), run_jobs=False) as server, probing(server.port) as waits:
                code = caller.apply(send_worst, (server.port, name))
                peak = status(server.process.pid, "VmHWM")
            print(f"| {name} | {code} | {max(waits, default=0):.2f} s | {peak:,.0f} MiB |", flush=True)
            misses += max(waits, default=0) >= 1 or peak > 1536 or code >= 500
        with Server(Path(folder), run_jobs=False) as server:
            capacity = caller.apply(offer, (server.port, 0, 5))[200] / 5
            with probing(server.port) as waits:
                statuses = caller.apply(offer, (server.port, 2 * capacity, 20))
        p99 = np.quantile(waits, 0.99)
        print(f"\nAt twice {capacity:.0f} calls a second: /healthz p99 {1000 * p99:.1f} ms; statuses {dict(statuses)}")
    return bool(misses or p99 >= 0.1 or statuses.keys() - {200, 503})


if __name__ == "__main__":
    sys.exit(main())
