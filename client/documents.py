"""From a caller's arrays to request bodies, and from replies back to arrays."""

import binascii
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorops.client.conversation import Received
from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, MSGPACK, Buffer, msgpack, safetensors
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.python import as_attrs, as_operand, as_operands, tensor_form
from tensorops.schemas.tensors import Tensor


def operand(given: Any) -> Any:
    return _on_the_wire(as_operand(given))


def operands(inputs: Sequence[Any] | Mapping[str, Any]) -> Any:
    return as_operands(inputs, operand)


def attrs(keywords: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: _on_the_wire(value) for name, value in as_attrs(keywords or {}).items()}


def computation(document: Mapping[str, Any]) -> dict[str, Any]:
    """A request body, a node or a job's item, with arrays wherever tensors may stand. What is `None` is left out."""
    converters: dict[str, Callable[[Any], Any]] = {
        "inputs": operands,
        "attrs": attrs,
        "nodes": lambda nodes: [computation(node) for node in nodes],
    }
    return {field: converters.get(field, as_operand)(value) for field, value in document.items() if value is not None}


def one_tensor(given: Any) -> tuple[list[Buffer], str]:
    """A body that is one tensor, and its type. An array goes as a file, which the service streams to disk."""
    value = as_operand(given)
    if not isinstance(value, np.ndarray):
        return encode(_on_the_wire(value)), MSGPACK.media_type
    array = np.asarray(Tensor.of(value).values, order="C")
    return list(safetensors.encode({"tensor": array})), safetensors.MEDIA_TYPE


def _on_the_wire(value: Any) -> Any:
    if type(value) is list and value and isinstance(value[0], np.ndarray | dict):
        return [_on_the_wire(part) for part in value]
    form = tensor_form(value) if isinstance(value, np.ndarray) else value
    if isinstance(form, dict) and isinstance(form.get("data"), memoryview):
        return {**form, "data": np.frombuffer(form["data"], np.uint8)}  # The codec sends an array without copying it.
    return form


def encode(document: Any) -> list[Buffer]:
    try:
        encoded = [] if document is None else MSGPACK.encode(document)
    except OverflowError:
        raise InvalidTensor("an integer does not fit 64 bits; write it as a float") from None
    return [encoded] if isinstance(encoded, bytes) else list(encoded)


def decode(reply: Received) -> Any:
    codec = BY_MEDIA_TYPE.get(reply.headers.get("content-type", ""), JSON)
    if not reply.body:
        return None
    return msgpack.decode(reply.body, TRUSTED, writable=True) if codec is MSGPACK else codec.decode(reply.body, TRUSTED)


def only_array(reply: Received) -> Array:
    """The array of a safetensors reply."""
    (array,) = safetensors.decode(reply.body, TRUSTED).values()
    return _usable(array)


def outputs(reply: Mapping[str, Any]) -> dict[str, Any]:
    """By name, each output's array; or its description, if it was stored or this was a dry run."""
    return {
        output["name"]: _array_in(output) if output.keys() & {"data", "b64"} else output for output in reply["outputs"]
    }


def _array_in(tensor: Mapping[str, Any]) -> Array:
    data = tensor["data"] if "data" in tensor else binascii.a2b_base64(tensor["b64"])
    return _usable(np.frombuffer(data, DType(tensor["dtype"]).numpy).reshape(tensor["shape"]))


def _usable(array: Array) -> Array:
    return array if array.flags.writeable and array.flags.aligned else array.copy()
