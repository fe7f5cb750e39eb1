"""Known departures: bugs and gaps through which a real runtime deviates from its dialect's specification.

One list serves the catalogue's notes, the warnings of a comparison, and the differential tests' exceptions.
"""

from functools import cache

import numpy as np

from tensorops.ops.comparing.departures import litert, onnxruntime, source_only, tosa
from tensorops.ops.comparing.departures.departure import Departure, TracedCall

__all__ = ["Departure", "TracedCall", "of", "triggered_by"]


@cache
def of(op: str) -> list[Departure]:
    return [each for system in (litert, tosa, onnxruntime, source_only) for each in system.DEPARTURES if op in each.ops]


def triggered_by(op: str, call: TracedCall) -> list[Departure]:
    """The departures that a call triggers. If its values are unknown, those that some values would trigger."""

    def is_triggered(departure: Departure) -> bool:
        by_values = departure.at or departure.given
        return bool(departure.when(call) and (not by_values or not call.has_values or np.any(by_values(call))))

    with np.errstate(all="ignore"):
        return [departure for departure in of(op) if is_triggered(departure)]
