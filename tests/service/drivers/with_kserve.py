"""Calls the service at the given URL with KServe's client. It runs in an environment that has only that."""

import asyncio
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

X = np.array([[1, -2], [3, 4]], np.float32)


def tensor(name, array, binary):
    given = InferInput(name, list(array.shape), "FP32", parameters={"x-mine": "a"})
    given.set_data_from_numpy(array, binary_data=binary)
    return given


async def main(url):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(url) is True
    assert await client.is_server_ready(url) is True
    assert await client.is_model_ready(url, "subtract") is True
    for binary in (False, True):
        request = InferRequest(
            "subtract",
            [tensor("input-0", 3 * X, binary), tensor("input-1", X, binary)],
            parameters={"test-str": "dummy", "test-int": 100},
            request_outputs=[RequestedOutput("output", {"binary_data": binary})],
        )
        reply = await client.infer(url, request, model_name="subtract")
        np.testing.assert_array_equal(reply.outputs[0].as_numpy(), 2 * X, strict=True)
    request = InferRequest("sum", [tensor("x", X, True)], parameters={"axis": 0})
    assert (await client.infer(url, request, model_name="sum")).outputs[0].as_numpy().tolist() == [4, 2]
    await client.close()


asyncio.run(main(sys.argv[1]))
