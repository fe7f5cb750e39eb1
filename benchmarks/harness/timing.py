"""Timing contenders in turns, so that a slow spell of the machine falls on all of them."""

import random
from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

from benchmarks.harness.rows import Figures


def turn(call: Callable[[], object], seconds: float) -> float:
    """The median time of the calls that fit in `seconds`, one at least.

    A first call is not counted: it wakes threads and refills the caches after another contender's turn.
    """
    call()
    times: list[float] = []
    end = perf_counter() + seconds
    while not times or perf_counter() < end:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return median(times)


def interleave(figures: Figures, turns: Mapping[str, Callable[[], float]], rounds: int) -> Figures:
    """Add the figure of each contender's turn, round after round. The order is shuffled, so none always goes first."""
    shuffler = random.Random(figures.case)
    for _ in range(rounds):
        for name in shuffler.sample(list(turns), len(turns)):
            if name not in figures.missing:
                with figures.attempt(name):
                    figures.add(name, turns[name]())
    return figures
