"""Where the real runtimes depart from their dialects' rules.

One list serves the catalogue's notes, the warnings of a comparison, and what the differential tests excuse.
"""

from functools import cache

import numpy as np

from tensorops.ops.comparing.departures import litert, onnxruntime, tosa, unrun
from tensorops.ops.comparing.departures.departure import Departure, Seen

__all__ = ["Departure", "Seen", "met_by", "of"]


@cache
def of(op: str) -> list[Departure]:
    return [each for system in (litert, tosa, onnxruntime, unrun) for each in system.DEPARTURES if op in each.ops]


def met_by(op: str, seen: Seen) -> list[Departure]:
    """Those that a call brings about; without its values, those that some values would."""

    def is_met(departure: Departure) -> bool:
        by_values = departure.at or departure.given
        return bool(departure.when(seen) and (not by_values or not seen.has_values or np.any(by_values(seen))))

    with np.errstate(all="ignore"):
        return [departure for departure in of(op) if is_met(departure)]
