"""The service that one would write in an afternoon: FastAPI, msgpack and NumPy, with no checks."""

import msgpack
import numpy as np
from fastapi import FastAPI, Request, Response

app = FastAPI()


@app.post("/v1/ops/where")
async def where(request: Request) -> Response:
    tensors = msgpack.unpackb(await request.body())["inputs"]
    result = np.where(*(np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"]) for tensor in tensors))
    output = {"dtype": result.dtype.name, "shape": result.shape, "data": result.data}
    return Response(msgpack.packb({"outputs": [output]}), media_type="application/msgpack")
