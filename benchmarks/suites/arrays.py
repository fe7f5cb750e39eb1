"""A graph of 20 nodes on 64 elements, built from lazy arrays and run, against the same work as an expression."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np

import tensorops.array_api as xp
from benchmarks.harness.equality import fingerprint, require_equal
from benchmarks.harness.rows import OURS, Figures, Row
from benchmarks.harness.run import Run
from benchmarks.harness.timing import interleave, turn
from benchmarks.servers.fleet import TENSOROPS, Fleet
from tensorops import ops
from tensorops.client import Client

EXPRESSION = "expression"
ALLOWED = "expression and 1 ms"
_ROUNDS = 5
_EXPR = "; ".join(f"x{n + 1} = (x{n} * y + 1.5) / y - x{n}" for n in range(_ROUNDS)) + f"; x{_ROUNDS}"
_X = np.linspace(1, 2, 64, dtype=np.float32)

Call = Callable[[], np.ndarray]


def measure(run: Run) -> Iterator[Row]:
    if run.wants(case := "20 nodes in process"):
        yield from _compare(run, case, lambda: _lazily(xp.asarray(_X), _X), partial(ops.evaluate, _EXPR, x0=_X, y=_X))
    if run.wants(case := "20 nodes in process, on a new shape each time"):
        ours, theirs = ((np.ones(size, np.float32) for size in count(start, 2)) for start in (100, 101))
        yield from _compare(
            run,
            case,
            lambda: _lazily(xp.asarray(x := next(ours)), x)[:64],
            lambda: ops.evaluate(_EXPR, x0=(x := next(theirs)), y=x)[:64],
        )
    if run.wants(case := "20 nodes on a resident tensor"):
        with Fleet(run) as fleet, Client(f"http://127.0.0.1:{fleet.server(TENSOROPS).port}") as client:
            client.put_tensor("x", _X)
            expression = partial(client.evaluate, _EXPR, x0={"ref": "x"}, y=_X)
            yield from _compare(run, case, partial(_lazily, client.array("x"), _X), expression)


def _lazily(x: xp.Array, data: np.ndarray) -> np.ndarray:
    y = xp.asarray(data)
    for _ in range(_ROUNDS):
        x = (x * y + 1.5) / y - x
    return np.asarray(x)


def _compare(run: Run, case: str, lazily: Call, expression: Call) -> Iterator[Row]:
    require_equal(fingerprint(lazily()), fingerprint(expression()))
    turns = {name: partial(turn, call, run.seconds) for name, call in ((OURS, lazily), (EXPRESSION, expression))}
    times = interleave(Figures(case), turns, run.rounds)
    for seconds in times.rounds[EXPRESSION]:
        times.add(ALLOWED, seconds + 0.001)
    yield times.within(ALLOWED, times=1)
