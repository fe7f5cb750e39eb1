"""Using a transport in a forked child.

The child inherits its parent's sockets. If two processes send on one, each may read the other's reply.
"""

import copy
from typing import Any

import httpx

_INHERITED: list[object] = []
"""The parent's pools. They are never closed: under asyncio, that would shut the sockets down for the parent too."""


def drop_inherited_connections(transport: object) -> None:
    """Make a transport, and any that it wraps, open connections of its own."""
    if isinstance(transport, httpx.HTTPTransport | httpx.AsyncHTTPTransport):
        transport._pool = _emptied(transport._pool)
    elif wrapped := _wrapped_by(transport):
        for inner in wrapped:
            drop_inherited_connections(inner)
    elif isinstance(transport, httpx.BaseTransport):
        transport.close()  # Only this process's copies of the sockets.


def _wrapped_by(transport: object) -> list[object]:
    attributes = getattr(transport, "__dict__", {}).values()
    return [each for each in attributes if isinstance(each, httpx.BaseTransport | httpx.AsyncBaseTransport)]


def _emptied(pool: Any) -> Any:
    """An httpcore pool with the same options. Its lock is new too, since a thread of the parent may have held it."""
    _INHERITED.append(pool)
    fresh = copy.copy(pool)
    fresh._connections, fresh._requests = [], []
    fresh._optional_thread_lock = type(pool._optional_thread_lock)()
    return fresh
