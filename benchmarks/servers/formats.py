"""A workload as a request in each wire format, with the way to read its reply."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np

from benchmarks.servers.connection import Reply, request
from benchmarks.workloads import Workload

_MSGPACK = {"Content-Type": "application/msgpack"}
_JSON = {"Content-Type": "application/json"}
_INFER = "/v2/models/where/infer"
_PROGRAM = "/v1/programs/measured"
_DATATYPES = {"bool": "BOOL", "float32": "FP32"}
_DTYPES = {datatype: dtype for dtype, datatype in _DATATYPES.items()}


class Exchange(NamedTuple):
    message: bytes
    read: Callable[[Reply], np.ndarray] | None
    """`None` where the reply holds no result to check."""


def v1_msgpack(workload: Workload) -> Exchange:
    path, document = _v1(workload, lambda array: array.data)
    return Exchange(request("POST", path, msgpack.packb(document), _MSGPACK), _read_msgpack)


def program_definition(workload: Workload) -> bytes:
    """The request that stores the program which `v1_program` calls."""
    return request("PUT", _PROGRAM, _compact({"expr": workload.expr, "inputs": list(workload.operands)}), _JSON)


def v1_program(workload: Workload) -> Exchange:
    _, document = _v1(workload._replace(op=None), lambda array: array.data)
    body = msgpack.packb({"inputs": document["inputs"]})
    return Exchange(request("POST", f"{_PROGRAM}/run", body, _MSGPACK), _read_msgpack)


def v1_json(workload: Workload) -> Exchange:
    def read(reply: Reply) -> np.ndarray:
        (output,) = json.loads(bytes(reply.body))["outputs"]
        return np.array(output["data"], output["dtype"]).reshape(output["shape"])

    path, document = _v1(workload, np.ndarray.tolist)
    return Exchange(request("POST", path, _compact(document), _JSON), read)


def v2_binary(workload: Workload) -> Exchange:
    def read(reply: Reply) -> np.ndarray:
        length = reply.number(b"inference-header-content-length")
        (output,) = json.loads(bytes(reply.body[:length]))["outputs"]
        return np.frombuffer(reply.body[length:], _DTYPES[output["datatype"]]).reshape(output["shape"])

    inputs = _v2(workload, lambda array: {"parameters": {"binary_data_size": array.nbytes}})
    header = _compact({"inputs": inputs, "outputs": [{"name": "output", "parameters": {"binary_data": True}}]})
    body = b"".join([header, *workload.arrays().values()])
    return Exchange(request("POST", _INFER, body, {"Inference-Header-Content-Length": len(header)}), read)


def v2_json(workload: Workload) -> Exchange:
    def read(reply: Reply) -> np.ndarray:
        (output,) = json.loads(bytes(reply.body))["outputs"]
        return np.array(output["data"], _DTYPES[output["datatype"]]).reshape(output["shape"])

    inputs = _v2(workload, lambda array: {"data": array.tolist()})
    return Exchange(request("POST", _INFER, _compact({"inputs": inputs}), _JSON), read)


def same_bytes(workload: Workload) -> Exchange:
    """For the bare socket: as many bytes up as the operands have, and as many down as the result."""
    return Exchange(request("POST", f"/{workload.result.nbytes}", b"".join(workload.arrays().values())), None)


def _read_msgpack(reply: Reply) -> np.ndarray:
    (output,) = msgpack.unpackb(reply.body)["outputs"]
    return np.frombuffer(output["data"], output["dtype"]).reshape(output["shape"])


def _v1(workload: Workload, data: Callable[[np.ndarray], object]) -> tuple[str, dict[str, Any]]:
    tensors = {
        name: {"dtype": array.dtype.name, "shape": array.shape, "data": data(array)}
        for name, array in workload.arrays().items()
    }
    if workload.op:
        return f"/v1/ops/{workload.op}", {"inputs": list(tensors.values())}
    return "/v1/run", {"inputs": tensors, "expr": workload.expr}


def _v2(workload: Workload, data: Callable[[np.ndarray], dict[str, Any]]) -> list[dict[str, Any]]:
    named = zip(("condition", "x", "y"), workload.arrays().values(), strict=True)
    return [
        {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape, **data(array)}
        for name, array in named
    ]


def _compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
