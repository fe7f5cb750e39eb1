"""How one definition of a route serves both clients.

A method is written once, as a generator that yields what it wants done and is sent the outcome. It
does no I/O itself: `Client` drives it by blocking, and `AsyncClient` by awaiting.
"""

import functools
from collections.abc import Callable, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar, overload

import httpx

from tensorops.schemas.codecs import Buffer

if TYPE_CHECKING:
    from tensorops.client.clients import AsyncClient, Client

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Send(NamedTuple):
    method: str
    path: str
    parts: list[Buffer]
    headers: Mapping[str, str]
    params: Mapping[str, Any]


class Received(NamedTuple):
    status: int
    headers: httpx.Headers
    body: memoryview


class Sleep(NamedTuple):
    seconds: float


Conversation: TypeAlias = Generator[Send | Sleep, Any, Result]
"""Is sent a `Received` for each `Send`, or the transport's error in its place."""


class route(Generic[Parameters, Result]):
    """Makes a conversation a method: a plain one on `Client`, and a coroutine on `AsyncClient`."""

    def __init__(self, converse: Callable[Concatenate[Any, Parameters], Conversation[Result]]) -> None:
        self.converse = converse
        self.__doc__ = converse.__doc__

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[Parameters, Result]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[Parameters, Coroutine[Any, Any, Result]]: ...
    @overload
    def __get__(self, client: None, owner: type) -> Callable[..., Any]: ...

    def __get__(self, client: Any, owner: type) -> Any:
        @functools.wraps(self.converse)
        def method(client: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return client._drive(self.converse(client, *arguments, **keywords))

        return method if client is None else method.__get__(client)
