"""What each JSON library saves, against doing its work with one that tensorops needs anyway."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np

from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from tensorops.schemas.codecs import JSON, joined
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import Limits

_LIMITS = Limits()


def measure(run: Run) -> Iterator[Row]:
    def race(case: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object]) -> Iterator[Row]:
        if run.wants(case):
            turns = {name: partial(turn, call, run.seconds) for name, call in ((OURS, ours), (peer, theirs))}
            yield interleave(Figures(case), turns, run.rounds).beats(peer)

    floats = np.random.default_rng(0).standard_normal(2**18, np.float32)
    for kind, array in (("float32", floats), ("int32", (floats * 1000).astype(np.int32))):
        yield from race(
            f"orjson: writing 256 Ki {kind}",
            partial(_write, array),
            "msgspec",
            partial(lambda each: msgspec.json.encode(each.tolist()), array),
        )
        body = _request(array)
        ours, theirs = (partial(_read, decode, body) for decode in (JSON.decode_call, JSON.decode))
        yield from race(f"simdjson: reading 256 Ki {kind}", ours, "msgspec", theirs)
    body = _request(floats[:64])
    ours, theirs = partial(JSON.decode, body, _LIMITS), partial(json.loads, body)
    yield from race("msgspec: parsing a call of 64 floats", ours, "the standard library", theirs)


def _write(array: np.ndarray) -> bytes:
    return joined(JSON.encode(array))


def _request(array: np.ndarray) -> bytes:
    return joined(JSON.encode({"inputs": [{"dtype": array.dtype.name, "data": array}]}))


def _read(decode: Callable[[bytes, Limits], Any], body: bytes) -> object:
    return read_input(decode(body, _LIMITS)["inputs"][0], _LIMITS)
