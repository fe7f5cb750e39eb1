"""What a library hands to its worker."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np


class Prepared(NamedTuple):
    call: Callable[[], Any]
    """The part that is timed. Its inputs are already in the library's own form."""
    as_array: Callable[[Any], np.ndarray] = np.asarray
    """Puts the result in the common form, for checking."""


def first(outputs: Iterable[np.ndarray]) -> np.ndarray:
    return next(iter(outputs))
