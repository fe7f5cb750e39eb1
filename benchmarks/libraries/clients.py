"""Python clients calling `where` on a server, from arrays to an array. The two have different environments."""

from functools import partial

import numpy as np

from benchmarks.harness.prepared import Prepared
from benchmarks.workloads import Workload


def tensorops(workload: Workload, port: int) -> Prepared:
    from tensorops.client import Client

    return Prepared(partial(Client(f"http://127.0.0.1:{port}").call, "where", *workload.arrays().values()))


def tritonclient(workload: Workload, port: int) -> Prepared:
    from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
    from tritonclient.utils import np_to_triton_dtype

    client = InferenceServerClient(f"127.0.0.1:{port}")
    arrays = dict(zip(("condition", "x", "y"), workload.arrays().values(), strict=True))

    def call() -> np.ndarray:
        inputs = [
            InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        return client.infer("where", inputs, outputs=[InferRequestedOutput("output", binary_data=True)]).as_numpy(
            "output"
        )

    return Prepared(call)
