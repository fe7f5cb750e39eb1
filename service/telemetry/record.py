"""A request as metrics, traces and logs see it."""

import os
import re
from collections.abc import Mapping
from itertools import count
from time import perf_counter

_USABLE_ID = re.compile(rb"[\w.:-]{1,128}")
_fresh_ids = map((os.urandom(6).hex().encode() + b"-%x").__mod__, count(1))


class RequestRecord:
    op = ""
    """The label that metrics count a call under."""
    code: str | None = None
    """Why the request was refused."""

    def __init__(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        self.method, self.path, self.headers = method, path, headers
        given = headers.get(b"x-request-id")
        self.request_id: bytes = given if given and _USABLE_ID.fullmatch(given) else next(_fresh_ids)
        self.started = self._stage_started = perf_counter()
        self.stages: list[tuple[str, float]] = []

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def finished(self, stage: str) -> None:
        now = perf_counter()
        self.stages.append((stage, now - self._stage_started))
        self._stage_started = now
