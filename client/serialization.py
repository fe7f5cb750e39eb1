"""Encodes a caller's arrays into request bodies, and decodes responses back into arrays."""

import binascii
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorops.client import files
from tensorops.client.sansio import Response
from tensorops.schemas import program_files
from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, MSGPACK, msgpack, safetensors
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.python import Results, as_attrs, as_operand, as_operands, as_seed, tensor_form
from tensorops.schemas.tensors import Tensor


class Content(NamedTuple):
    """An encoded request body. Large parts are views of the caller's arrays, or files."""

    parts: Sequence[files.Part]
    media_type: str = MSGPACK.media_type


def operand(given: Any) -> Any:
    return _to_wire(as_operand(given))


def computation(document: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the arrays in a request body, a node or a job's item to wire form, and drops fields that are `None`."""
    converters: dict[str, Callable[[Any], Any]] = {
        "inputs": lambda inputs: as_operands(inputs, operand),
        "attrs": lambda attrs: {name: _to_wire(value) for name, value in as_attrs(attrs or {}).items()},
        "nodes": lambda nodes: [computation(node) for node in nodes],
        "seed": as_seed,
    }
    return {field: converters.get(field, as_operand)(value) for field, value in document.items() if value is not None}


def patch(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = {field: list(value) if isinstance(value, range) else value for field, value in fields.items()}
    return {field: value if field == "slice" else operand(value) for field, value in given.items() if value is not None}


def encode_program(program: Mapping[str, Any] | bytes | str | os.PathLike[str]) -> Content:
    if isinstance(program, Mapping):
        return encode(computation(program))
    if isinstance(program, bytes):
        return Content([program], program_files.media_type_of(program))
    return Content(*files.body_of(Path(program)))


def encode_tensor(given: Any) -> Content:
    """Encodes a lone tensor. An array goes as safetensors, which the service streams to disk."""
    value = as_operand(given)
    if not isinstance(value, np.ndarray):
        return encode(_to_wire(value))
    array = np.asarray(Tensor.of(value).values, order="C")
    return Content(list(safetensors.encode({"tensor": array})), safetensors.MEDIA_TYPE)


def _to_wire(value: Any) -> Any:
    if type(value) is list and value and isinstance(value[0], np.ndarray | dict):
        return [_to_wire(part) for part in value]
    form = tensor_form(value) if isinstance(value, np.ndarray) else value
    if isinstance(form, dict) and isinstance(form.get("data"), memoryview):
        return {**form, "data": np.frombuffer(form["data"], np.uint8)}  # The codec sends an array without copying it.
    return form


def encode(document: Any) -> Content:
    try:
        encoded = [] if document is None else MSGPACK.encode(document)
    except OverflowError:
        raise InvalidTensor("an integer does not fit 64 bits; write it as a float") from None
    return Content([encoded] if isinstance(encoded, bytes) else list(encoded))


def decode(reply: Response) -> dict[str, Any]:
    is_msgpack = BY_MEDIA_TYPE.get(reply.headers.get("content-type", "")) is MSGPACK
    return dict(msgpack.decode(reply.body, TRUSTED, writable=True) if is_msgpack else JSON.decode(reply.body, TRUSTED))


def decode_tensor(reply: Response) -> Array:
    """Decodes a safetensors response that holds one array."""
    (array,) = safetensors.decode(reply.body, TRUSTED).values()
    return np.require(array, requirements=["WRITEABLE", "ALIGNED"])


def outputs(reply: Mapping[str, Any]) -> Results[Any]:
    """Maps each output's name to its array, or to its description if it was stored or this was a dry run."""
    named = ((each["name"], to_array(each) if each.keys() & {"data", "b64"} else each) for each in reply["outputs"])
    results = Results(named).with_seed(reply.get("seed"))
    results.version, results.profile = reply.get("version"), reply.get("profile")
    return results


def to_array(tensor: Mapping[str, Any]) -> Array:
    data = tensor["data"] if "data" in tensor else binascii.a2b_base64(tensor["b64"])
    array = np.frombuffer(data, DType(tensor["dtype"]).numpy).reshape(tensor["shape"])
    return np.require(array, requirements=["WRITEABLE", "ALIGNED"])
