"""The Python client: NumPy arrays in and out, over msgpack. Importing it loads neither FastAPI nor LLVM.

    with Client("http://localhost:8000") as client:
        client.call("tosa.select", c, x, y)
        client.evaluate("where(x > 0, x + y, 0)", x=x, y=y)

`AsyncClient` has the same methods, to be awaited. Errors are the classes of `tensorops.errors`.
"""

from tensorops.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
