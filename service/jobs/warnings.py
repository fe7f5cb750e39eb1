"""A job's warnings."""

from collections.abc import Iterable
from itertools import chain

_MOST = 10
_MORE = "There are more warnings than are listed."


def merged(*lists: Iterable[str]) -> list[str]:
    """The first few distinct ones."""
    distinct = list(dict.fromkeys(chain(*lists)))
    return distinct if len(distinct) <= _MOST else [*distinct[:_MOST], _MORE]
