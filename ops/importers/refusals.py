"""What every format's reader says of a model that it cannot take."""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from tensorops.schemas.errors import InvalidGraph, MalformedBody
from tensorops.schemas.messages import quote

_MOST_LISTED = 500


def counted(needs: Iterable[tuple[str, Iterable[str]]]) -> set[str]:
    """From each node's name and what it needs: each need, with how many nodes have it and the first of them."""
    nodes = defaultdict[str, list[str]](list)
    for name, own in needs:
        for need in set(own):
            nodes[need].append(name)
    return {
        f"{need} ({f'{len(names):,} nodes, such as' if names[1:] else '1 node,'} {quote(names[0])})"
        for need, names in nodes.items()
    }


def require_nothing_missing(missing: Collection[str]) -> None:
    if missing:
        listed = "; ".join(sorted(missing)[:_MOST_LISTED])
        more = f"; and {len(missing) - _MOST_LISTED:,} more" if len(missing) > _MOST_LISTED else ""
        raise InvalidGraph(f"the model needs what is missing or not supported: {listed}{more}")


@contextmanager
def reading_flatbuffer(format_name: str) -> Iterator[None]:
    """A flatbuffer is read in place, so damage shows as an offset, a length or an index that leads nowhere."""
    try:
        yield
    except (struct.error, LookupError, TypeError, ValueError, OverflowError, AttributeError):
        raise MalformedBody(f"this is not a {format_name} model, or it is damaged or cut short") from None
