"""From a caller's arrays to request bodies, and from replies back to arrays."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorops.client.conversation import Received
from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, MSGPACK, Buffer
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.python import as_attrs, as_operand, tensor_form

_TRUSTING = Limits(max_text_bytes=sys.maxsize, max_lists=sys.maxsize)


def operand(given: Any) -> Any:
    return _on_the_wire(as_operand(given))


def operands(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: operand(given) for name, given in named.items()}


def attrs(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: _on_the_wire(value) for name, value in as_attrs(keywords).items()}


def _on_the_wire(value: Any) -> Any:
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
    return codec.decode(reply.body, _TRUSTING) if reply.body else None


def array(tensor: Mapping[str, Any]) -> Array:
    flat = np.frombuffer(tensor["data"], DType(tensor["dtype"]).numpy)
    return (flat if flat.flags.writeable and flat.flags.aligned else flat.copy()).reshape(tensor["shape"])


def results(reply: Mapping[str, Any]) -> Any:
    outputs = reply["outputs"]
    arrays = tuple(map(array, outputs))
    return arrays[0] if [output["name"] for output in outputs] == ["output"] else arrays
