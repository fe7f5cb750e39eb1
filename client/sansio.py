"""The sans-I/O core, through which one definition of a route serves both clients.

A route is a generator that yields requests and is sent their responses, like an httpx auth flow. It does no I/O
itself: `Client` runs it by blocking, and `AsyncClient` by awaiting.
"""

import functools
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar, overload

from tensorops.client.files import Part
from tensorops.schemas.limits import MIB

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_BYTES_PER_TIMEOUT = 128 * MIB


class Request(NamedTuple):
    method: str
    path: str
    parts: Sequence[Part]
    headers: Mapping[str, str]
    params: Mapping[str, Any]

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))

    def read_timeout(self, timeout: float | None) -> float | None:
        """The service answers a large upload only once it has stored it, and warmed a model up."""
        return timeout and timeout * (1 + self.length // _BYTES_PER_TIMEOUT)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """By their names in lower case."""
    body: memoryview


class Sleep(NamedTuple):
    seconds: float


Flow: TypeAlias = Generator[Request | Sleep, Any, Result]
"""A generator that is sent a `Response` for each `Request` it yields, or else the transport's error."""


class route(Generic[Parameters, Result]):
    """Turns a flow into a method: a blocking one on a client used in `with`, and a coroutine on one in `async with`."""

    def __init__(self, flow: Callable[Concatenate[Any, Parameters], Flow[Result]]) -> None:
        @functools.wraps(flow)
        def method(client: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return client._run(flow(client, *arguments, **keywords))

        self._method, self.__doc__ = method, flow.__doc__

    @overload
    def __get__(self, client: AbstractContextManager[Any], owner: type) -> Callable[Parameters, Result]: ...
    @overload
    def __get__(
        self, client: AbstractAsyncContextManager[Any], owner: type
    ) -> Callable[Parameters, Coroutine[Any, Any, Result]]: ...
    @overload
    def __get__(self, client: None, owner: type) -> Callable[..., Any]: ...

    def __get__(self, client: Any, owner: type) -> Any:
        return self._method if client is None else self._method.__get__(client)
