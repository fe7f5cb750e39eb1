"""A request as metrics, traces and logs see it."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

from tensorops.service.keys import Caller

_USABLE_ID = re.compile(rb"[\w.:-]{1,128}")
_fresh_ids = map((os.urandom(6).hex().encode() + b"-%x").__mod__, count(1))


class CalledVersion(NamedTuple):
    name: str
    version: int
    revision: str


class RequestRecord:
    op = ""
    """The label that metrics count a call under."""
    program: CalledVersion | None = None
    """The stored program that it runs, for that program's figures."""
    batch_size = 1
    """How many calls ran together with it, itself included."""
    code: str | None = None
    """Why the request was refused."""
    caller = Caller()
    """Until a key says otherwise, or if none is needed."""

    def __init__(self, method: str, path: str, headers: Mapping[bytes, bytes], peer: Sequence[Any] | None) -> None:
        self.method, self.path, self.headers, self.peer = method, path, headers, peer
        given = headers.get(b"x-request-id")
        self.request_id: bytes = given if given and _USABLE_ID.fullmatch(given) else next(_fresh_ids)
        self.started = self._stage_started = perf_counter()
        self.stages: list[tuple[str, float]] = []

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def origin(self) -> dict[str, str | None]:
        """For a log's line. A proxy's word on whom it speaks for is passed on, and not believed."""
        return {
            "key": self.caller.key,
            "namespace": self.caller.namespace if self.code != "unauthorized" else None,
            "address": self.peer[0] if self.peer else None,
            "forwarded_for": self.header(b"x-forwarded-for")[:256] or None,
            "request_id": self.request_id.decode(),
        }

    def finished(self, stage: str) -> None:
        now = perf_counter()
        self.stages.append((stage, now - self._stage_started))
        self._stage_started = now
