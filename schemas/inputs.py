"""Parses a request's tensors: nested lists, raw bytes, base64, msgpack-numpy maps and scalars."""

import binascii
import math
import re
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    StrictBool,
    StrictFloat,
    StrictInt,
)

from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote, validate
from tensorops.schemas.tensors import (
    ANYWHERE,
    Input,
    Placement,
    Scalar,
    Shape,
    Tensor,
    clean_bools,
    require_addressable,
    show,
)
from tensorops.schemas.values import NON_FINITE, flatten, infer_dtype, to_array

_STORED_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_WITH_VERSION = re.compile(r"([^@]+)@([1-9][0-9]{0,14})")
HIGHEST_VERSION = 10**15 - 1
_DEVICE = re.compile(r"cpu|(cuda|ipu):(0|[1-9][0-9]{0,5})")


def _device(name: str) -> str:
    if not _DEVICE.fullmatch(name.lower()):
        raise ValueError(f"{quote(name)} is not a device; use cpu, cuda:N or ipu:N")
    return name.lower()


def _stored_name(name: str) -> str:
    if not _STORED_NAME.fullmatch(name):
        raise ValueError(f"{quote(name)} is not a name; use 1 to 128 of A-Za-z0-9_.-, starting with a letter or digit")
    return name


def split_version(reference: str) -> tuple[str, int | None]:
    """`name@3` as a program's name and its version. Anything else is a name alone."""
    found = _WITH_VERSION.fullmatch(reference) if "@" in reference else None
    return (found[1], int(found[2])) if found else (reference, None)


def _program_name(reference: str) -> str:
    if "@" in (name := split_version(reference)[0]):
        raise ValueError(f"{quote(reference)} is not a name with a version, such as embed@3; versions count from 1")
    _stored_name(name)
    return reference


def _whole(size: Any) -> Any:
    return int(size) if type(size) is float and size.is_integer() else size


def _non_finite(number: Any) -> Any:
    return NON_FINITE.get(number, number) if isinstance(number, str) else number


Device: TypeAlias = Annotated[str, AfterValidator(_device)]
TileSet: TypeAlias = Literal["compute", "io"]
StoredName: TypeAlias = Annotated[str, AfterValidator(_stored_name)]
ProgramName: TypeAlias = Annotated[str, AfterValidator(_program_name)]
"""It may have a version, as in `name@3`."""
ArrayName: TypeAlias = Annotated[str, Field(min_length=1)]
ImageMode: TypeAlias = Literal["L", "LA", "RGB", "RGBA"]
Size: TypeAlias = Annotated[int, Field(ge=0, strict=True), BeforeValidator(_whole)]
Ints: TypeAlias = int | Annotated[list[int], Field(max_length=32, fail_fast=True)]
Int64: TypeAlias = Annotated[int, Field(ge=-(2**63), lt=2**63)]
BareNumber: TypeAlias = Annotated[StrictBool | StrictInt | StrictFloat, BeforeValidator(_non_finite)]
Values: TypeAlias = list[Any] | bool | int | float | str


def listed(ints: Ints) -> list[int]:
    return [ints] if isinstance(ints, int) else ints


class Model(BaseModel):
    """The base class of request models. An unknown field is refused, never ignored."""

    model_config = ConfigDict(extra="forbid")


class InlineTensor(Model):
    """A tensor with its data in `data` or `b64`. In a dry run, `dtype` and `shape` are enough."""

    dtype: DType | None = None
    shape: Annotated[list[Size], Field(fail_fast=True)] | None = None
    data: Annotated[
        SkipValidation[Values | None],
        Field(description="Values, flat or nested. In msgpack also bin: little-endian bytes in C order"),
    ] = None
    b64: Annotated[str | None, Field(description="Little-endian bytes in C order, in base64")] = None
    device: Device | None = None
    tile_set: TileSet | None = None
    name: Annotated[str | None, Field(description="Ignored, so that a reply's tensor can be sent back as it is")] = None
    version: Annotated[int | None, Field(description="Ignored, likewise")] = None


class ResidentRef(Model):
    """A resident tensor. Whatever else is stated about it is checked; a null size matches any."""

    ref: StoredName
    dtype: DType | None = None
    shape: Annotated[list[Size | None], Field(max_length=32, fail_fast=True)] | None = None
    device: Device | None = None
    tile_set: TileSet | None = None
    name: str | None = None
    version: int | None = None


class FileOptions(Model):
    """What to read of a file."""

    array: Annotated[
        ArrayName | Annotated[list[ArrayName], Field(min_length=1, fail_fast=True)] | None,
        Field(description="Which array, variable or column of a file or a Zarr group. A list stacks a table's columns"),
    ] = None
    mode: Annotated[ImageMode | None, Field(description="What an image's colours are converted to")] = None


class Location(FileOptions):
    """In a job, an array in a file or a Zarr store under an allowed root. A stated dtype or shape is checked."""

    uri: str
    stack: Annotated[
        bool,
        Field(description="Whether `uri` is a pattern, whose files are joined in sorted order on a new first axis"),
    ] = False
    decode: Annotated[bool, Field(description="Whether to unpack and mask it as xarray does")] = True
    dims: Annotated[None, Field(description="`null` drops the names and coordinates of its dimensions")] = None
    units: Annotated[
        str | None,
        Field(max_length=128, description="What to convert times or durations to, such as `days since 2000-01-01`"),
    ] = None
    dtype: DType | None = None
    shape: Annotated[list[Size], Field(max_length=32, fail_fast=True)] | None = None
    device: Device | None = None
    tile_set: TileSet | None = None
    name: str | None = None

    @property
    def keeps_dims(self) -> bool:
        return "dims" not in self.model_fields_set


TensorForm: TypeAlias = InlineTensor | ResidentRef | Location | Values
"""What OpenAPI shows for a tensor. `read_input` does the validating, so that errors can name the operand."""


def read_input(document: Any, limits: Limits, *, need_data: bool = True) -> Input:
    """Read one operand of a request, or of an in-process call."""
    if type(document) is dict and b"nd" in document:
        document = _from_msgpack_numpy(document, limits)
    elif type(document) is dict:
        return _read_inline(document, limits, need_data)
    if type(document) in (bool, int, float):
        return Scalar(document)
    if isinstance(document, Tensor | Scalar):
        return document
    if isinstance(document, str):
        if document not in NON_FINITE:
            raise InvalidTensor('text is not a tensor; the only text scalars are "NaN", "Infinity" and "-Infinity"')
        return Scalar(NON_FINITE[document])
    if isinstance(document, bytes | memoryview):
        raise InvalidTensor('raw bytes need a description: {"dtype": ..., "shape": ..., "data": <bin>}')
    if is_list_of_tensors(document):
        raise InvalidTensor("this is a list of tensors, where one is wanted; join them first, with stack")
    if not isinstance(document, np.ndarray):
        return Tensor.of(_from_values(document, None, None, limits))._replace(is_bare=True)
    check_shape(document.shape, limits)
    return Tensor.of(document)


def is_list_of_tensors(document: Any) -> bool:
    return type(document) is list and bool(document) and isinstance(document[0], dict | np.ndarray)


def _read_inline(document: dict[Any, Any], limits: Limits, need_data: bool) -> Tensor:
    if type(document.get("shape")) is list:
        limits.enforce("max_rank", len(document["shape"]), "the shape has {} axes")
    form = validate(InlineTensor, document, InvalidTensor)
    placement = placement_of(form.device, form.tile_set)
    shape = None if form.shape is None else tuple(form.shape)
    if shape is not None:
        check_shape(shape, limits)

    data: Any = form.data
    if form.b64 is not None:
        if data is not None:
            raise InvalidTensor("give either data or b64, not both")
        data = _from_base64(form.b64, "b64")
    elif isinstance(data, str) and (data.endswith("=") or (shape and math.prod(shape) != 1)):
        data = _from_base64(data, "data")  # how Go writes bytes in JSON. One element always ends in padding.

    nil_shape = shape is None and "shape" in document  # how Go writes the empty shape of rank 0
    if isinstance(data, bytes | memoryview):
        array = _from_bytes(data, form.dtype, () if nil_shape else shape)
    elif data is not None:
        array = _from_values(data, form.dtype, shape, limits)
        array = array.reshape(()) if nil_shape and array.shape == (1,) else array
    elif form.dtype is None or (shape is None and not nil_shape):
        raise InvalidTensor("a tensor needs data; or, in a dry run, dtype and shape")
    elif shape and 0 in shape:
        array = np.empty(shape, form.dtype.numpy)
    elif need_data:
        raise InvalidTensor("the tensor has no data; add data or b64, or ask for ?dry_run=true")
    else:
        return Tensor(form.dtype, shape or (), placement)
    return Tensor(form.dtype or DType.of(array.dtype), array.shape, placement, array)


def placement_of(device: str | None, tile_set: str | None) -> Placement:
    if device is None and tile_set is None:
        return ANYWHERE
    if tile_set and device and not device.startswith("ipu:"):
        raise InvalidTensor(f"only IPUs have tile sets, and the device is {device}; drop tile_set", ("tile_set",))
    return Placement(device, tile_set)


def check_shape(shape: Shape, limits: Limits) -> None:
    limits.enforce("max_rank", len(shape), "the shape has {} axes")
    require_addressable(shape)


def _from_base64(text: str, field: str) -> bytes:
    try:
        return binascii.a2b_base64(text.replace("\r", "").replace("\n", ""), strict_mode=True)
    except ValueError as reason:
        raise InvalidTensor(f"{field} is not standard, padded base64: {str(reason).lower()}", (field,)) from None


def _from_bytes(data: bytes | memoryview, dtype: DType | None, shape: Shape | None) -> Array:
    if dtype is None or shape is None:
        raise InvalidTensor("raw bytes need both dtype and shape")
    expected = math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise InvalidTensor(f"{dtype} of shape {show(shape)} takes {expected:,} bytes, got {len(data):,}")
    array = np.frombuffer(data, dtype.numpy).reshape(shape)
    return clean_bools(array) if dtype is DType.BOOL else array


def _from_msgpack_numpy(document: dict[Any, Any], limits: Limits) -> Array:
    """msgpack-numpy's map. Its own decoder would unpickle an object array; here only plain dtypes are read."""
    spelling, data = document.get(b"type"), document.get(b"data")
    spelling = spelling.decode("latin-1") if isinstance(spelling, bytes) else spelling
    if document.get(b"kind") or not isinstance(spelling, str) or not re.fullmatch(r"[<>|=]([biuf][1248]|V2)", spelling):
        raise InvalidTensor("a msgpack-numpy array must hold bools or real numbers; object arrays are never read")
    if not isinstance(data, bytes | memoryview) or not document.keys() <= {b"nd", b"type", b"kind", b"shape", b"data"}:
        raise InvalidTensor("a msgpack-numpy map holds nd, type, kind, shape and data, which is bin")
    dtype = DType.of(np.dtype("V2")) if spelling.endswith("V2") else f"<{spelling[1:]}".replace("<b1", "bool")
    tensor = _read_inline({"dtype": dtype, "shape": document.get(b"shape", []), "data": data}, limits, need_data=True)
    return tensor.values.byteswap() if spelling[0] == ">" else tensor.values


def _from_values(data: Any, dtype: DType | None, shape: Shape | None, limits: Limits) -> Array:
    values, nesting = flatten(data)
    check_shape(nesting, limits)
    if shape is None:
        shape = nesting
    elif len(nesting) <= 1 and len(values) != math.prod(shape):
        raise InvalidTensor(f"shape {show(shape)} takes {math.prod(shape):,} values, got {len(values):,}")
    elif len(nesting) > 1 and nesting != (shape if len(values) else shape[: len(nesting)]):
        raise InvalidTensor(f"the lists nest as {show(nesting)}, not as shape {show(shape)}; a flat list would do too")
    return to_array(values, dtype or infer_dtype(values)).reshape(shape)
