"""Fork safety: a child process must not reuse its parent's connections.

The child inherits its parent's sockets. If two processes send on one, each may read the other's reply.
"""

import copy
from typing import Any

import httpx

_HOLDS_CONNECTIONS = (httpx.BaseTransport, httpx.AsyncBaseTransport, httpx.Client, httpx.AsyncClient)
_INHERITED: list[object] = []
"""The parent's pools. They are never closed: under asyncio, that would shut the sockets down for the parent too."""


def drop_inherited_connections(transport: object) -> None:
    """Make a transport, and any that it wraps, open connections of its own."""
    waiting, seen = [transport], set[int]()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, httpx.HTTPTransport | httpx.AsyncHTTPTransport):
            each._pool = _empty_copy(each._pool)
        elif wrapped := _wrapped_by(each):
            waiting += wrapped
        elif isinstance(each, httpx.BaseTransport):
            each.close()  # Only this process's copies of the sockets.


def _wrapped_by(wrapper: object) -> list[object]:
    """The transports and httpx clients among its attributes, or in a list or map there."""
    found: list[object] = []
    for value in getattr(wrapper, "__dict__", {}).values():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        found += [member for member in members if isinstance(member, _HOLDS_CONNECTIONS)]
    return found


def _empty_copy(pool: Any) -> Any:
    """An httpcore pool with the same options. Its lock is new too, since a thread of the parent may have held it."""
    _INHERITED.append(pool)
    fresh = copy.copy(pool)
    fresh._connections, fresh._requests = [], []
    fresh._optional_thread_lock = type(pool._optional_thread_lock)()
    return fresh
