"""The Open Inference Protocol's infer bodies, with Triton's binary tensor extension."""

import re
from collections.abc import Container, Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import Field, SkipValidation

from tensorops.schemas.codecs import JSON, Buffer, Encoded, joined
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, MalformedBody
from tensorops.schemas.inputs import Model, Size
from tensorops.schemas.limits import KIB, Limits
from tensorops.schemas.messages import about, listing, quote, suggestion, validate
from tensorops.schemas.requests import Attrs, listed
from tensorops.schemas.seeds import Seeded
from tensorops.schemas.tensors import Tensor, raw_bytes

HEADER_LENGTH = "inference-header-content-length"

_CHEAP_TO_COPY = 16 * KIB

DATATYPES = {dtype: dtype.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP") for dtype in DType}

_LABELS = ("trace", "span", "request", "correlation", "client", "user", "tenant", "tag", "custom")
_HINTS = ("priority", "timeout", "headers", "content_type", "binary_data_output")
_OFF_IF_ZERO = ("sequence_id", "sequence_start", "sequence_end", "classification")


class InferInput(Model):
    """`parameters` may hold `binary_data_size`, `device` and `tile_set`."""

    name: str
    datatype: str
    shape: Annotated[list[Size], Field(max_length=64, fail_fast=True)] | None
    data: SkipValidation[list[Any] | None] = None
    parameters: Attrs | None = None


class InferOutput(Model):
    """`parameters` may hold `binary_data`."""

    name: str
    parameters: Attrs | None = None


class InferRequest(Model):
    """An op's attrs, and the call's `seed`, go in `parameters`. A list may be written there as JSON text."""

    id: str | None = None
    model_name: Annotated[str | None, Field(description="Ignored: the path names the model")] = None
    model_version: Annotated[str | None, Field(description="Ignored, likewise")] = None
    inputs: Annotated[SkipValidation[list[InferInput]], listed]
    outputs: Annotated[SkipValidation[list[InferOutput]], listed] | None = None
    parameters: Attrs | None = None


class IndexRequest(Model):
    ready: bool = False


class InferError(Model):
    error: str
    code: str


class Inference(NamedTuple):
    """A decoded infer request, with its inputs in the form that `/v1` takes."""

    id: str | None
    inputs: list[tuple[str, dict[str, Any]]]
    attrs: dict[str, Any]
    binary_by_output: dict[str, bool]
    """The outputs asked for, and whether each is wanted as bytes. If it is empty, all are wanted."""
    binary_by_default: bool
    seed: int | None


def decode(header_length: int, own_parameters: Container[str], body: Buffer, limits: Limits) -> Inference:
    """The body is `header_length` bytes of JSON, and then the inputs' bytes in order.

    A parameter becomes an attr, for the model to use or refuse, unless it is not the model's own and changes nothing.
    """
    view = memoryview(body)
    request = validate(InferRequest, JSON.decode_call(view[:header_length], limits))
    limits.enforce("max_nodes", max(len(request.inputs), len(request.outputs or ())), "got {} inputs or outputs")
    inputs, position = [], header_length
    for index, document in enumerate(request.inputs):
        with about(f"inputs[{index}]", "inputs", index):
            given = validate(InferInput, document)
            parameters = _known_parameters(given.parameters, "binary_data_size", "device", "tile_set")
            data, size = _with_nans(given), parameters.pop("binary_data_size", None)
            if size is not None:
                if data is not None or type(size) is not int or not 0 <= size <= len(view) - position:
                    raise InvalidTensor(
                        "binary_data_size must count bytes that the body holds, and stands in place of data"
                    )
                data, position = view[position : position + size], position + size  # type: ignore[assignment]
        inputs.append((given.name, {"dtype": given.datatype, "shape": given.shape or [], "data": data, **parameters}))
    if position != len(view):
        raise MalformedBody(f"{len(view) - position:,} bytes at the end of the body belong to no input")

    parameters = request.parameters or {}
    with about("parameters", "parameters"):
        seed = validate(Seeded, {"seed": parameters.pop("seed")}).seed if "seed" in parameters else None
    limits.enforce("max_nodes", len(parameters), "got {} parameters")
    if any(parameters.get(name) for name in _OFF_IF_ZERO):
        raise InvalidRequest("sequences and classification are not supported; no call keeps state for the next")
    by_default = bool(parameters.get("binary_data_output"))
    outputs = [validate(InferOutput, document) for document in request.outputs or ()]
    binary = {
        output.name: bool(_known_parameters(output.parameters, "binary_data").get("binary_data", by_default))
        for output in outputs
    }
    attrs = {
        name: JSON.decode(value.encode(errors="replace"), limits)
        if isinstance(value, str) and value.startswith("[")
        else value
        for name, value in parameters.items()
        if any(name.replace("-", mark) in own_parameters for mark in ("-", "_", ""))
        or not _changes_nothing(name, value)
    }
    return Inference(request.id, inputs, attrs, binary, by_default, seed)


def encode(
    model: dict[str, Any], request: Inference, results: Iterable[tuple[str, Tensor]], seed: int | None = None
) -> tuple[Encoded, int | None]:
    """The reply's body, and the length of its JSON header if binary tensors follow it."""
    by_name = dict(results)
    entries, payloads = [], []
    for name, is_binary in (request.binary_by_output or dict.fromkeys(by_name, request.binary_by_default)).items():
        own_name = name if name in by_name else dict(enumerate(by_name)).get(position_in(name, "output"))
        if own_name is None:
            hint = suggestion(name, by_name) or f"; there are {listing(map(quote, by_name))}"
            raise InvalidRequest(f"there is no output {quote(name)}{hint}")
        tensor = by_name[own_name]
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        if is_binary or tensor.dtype is DType.BFLOAT16:  # The protocol has no JSON form for BF16.
            entry["parameters"] = {"binary_data_size": tensor.nbytes}
            payloads.append(raw_bytes(tensor.values))
        else:
            entry["data"] = tensor.values.reshape(-1)
        entries.append(entry)
    fields: dict[str, Any] = {} if request.id is None else {"id": request.id}
    if seed is not None:
        fields["parameters"] = {"seed": seed}
    text = JSON.encode({**model, **fields, "outputs": entries})
    if not payloads:
        return text, None
    header = joined(text)
    parts: list[Buffer] = [header, *payloads]
    return b"".join(parts) if sum(map(len, parts)) <= _CHEAP_TO_COPY else parts, len(header)


def position_in(name: str, kind: str) -> int:
    """The index in a positional name, such as `INPUT2`, `input__2` or `arrays[2]`, or else -1."""
    found = re.fullmatch(rf"{kind}_*([0-9]{{1,4}})|\w+\[([0-9]{{1,4}})\]", name, re.IGNORECASE)
    return int(found[1] or found[2]) if found else -1


def _known_parameters(parameters: dict[str, Any] | None, *known: str) -> dict[str, Any]:
    """Those of a tensor's parameters that are used."""
    for name, value in (parameters or {}).items():
        if name not in known and not _changes_nothing(name, value):
            raise InvalidRequest(f"the parameter {quote(name)} is not supported")
    return {name: value for name, value in (parameters or {}).items() if name in known}


def _changes_nothing(name: str, value: Any) -> bool:
    """Whether a parameter is unset, is a hint for a scheduler or a codec, or is a caller's label for its logs."""
    is_unset = value is None or (name in _OFF_IF_ZERO and not value)
    return is_unset or name in _HINTS or "-" in name or name.lower().startswith((*_LABELS, "triton_"))


def _with_nans(given: InferInput) -> list[Any] | None:
    """The input's data with null as NaN, which is how MLServer writes it."""
    if given.datatype.startswith("FP") and type(given.data) is list and None in given.data:
        return ["NaN" if value is None else value for value in given.data]
    return given.data
