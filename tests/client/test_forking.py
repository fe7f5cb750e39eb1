"""A client that has been used, in forked processes."""

import asyncio
import multiprocessing

import httpx
import numpy as np
import pytest

from tensorops.client import AsyncClient, Client

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class Wrapper(httpx.BaseTransport):
    def __init__(self):
        self.inner = httpx.HTTPTransport(verify=False)

    def handle_request(self, request):
        return self.inner.handle_request(request)

    def close(self):
        self.inner.close()


class ThroughClients(httpx.BaseTransport):
    def __init__(self):
        self.by_scheme = {"http": httpx.Client(verify=False)}

    def handle_request(self, request):
        return self.by_scheme[request.url.scheme].send(request, stream=True)

    def close(self):
        self.by_scheme["http"].close()


def in_children(call):
    """Each of three children makes its calls at the same time as the others, and must get its own results."""

    def check(first):
        for value in range(first, first + 12):
            assert call(np.full(100, value)).tolist() == [value + 1] * 100

    children = [multiprocessing.get_context("fork").Process(target=check, args=[100 * n]) for n in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join(20)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.mark.parametrize(
    "transport", [lambda: None, lambda: httpx.HTTPTransport(verify=False), Wrapper, ThroughClients]
)
def test_each_child_gets_its_own_replies(server, transport):
    with Client(server.url, transport=transport(), retries=0, timeout=10) as client:
        assert client.call("add", 1, 1) == 2
        in_children(lambda x: client.call("add", x, 1))
        assert client.call("add", 2, 1) == 3


@pytest.mark.parametrize("transport", [lambda: None, lambda: httpx.AsyncHTTPTransport(verify=False)])
def test_likewise_with_asyncio(server, transport):
    async def parent():
        async with AsyncClient(server.url, transport=transport(), retries=0, timeout=10) as client:
            assert await client.call("add", 1, 1) == 2
            runner = asyncio.Runner()  # It makes its loop when first used, so each child has one.
            in_children(lambda x: runner.run(client.call("add", x, 1)))
            assert await client.call("add", 2, 1) == 3

    asyncio.run(parent())
