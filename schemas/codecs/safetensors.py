"""safetensors: an 8-byte length, a JSON header, then the tensors' little-endian bytes, with no gaps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import msgspec

from tensorops.schemas.codecs.layout import Layout, with_header
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import InvalidRequest, InvalidTensor, MalformedBody
from tensorops.schemas.inputs import check_shape
from tensorops.schemas.limits import MIB, Limits
from tensorops.schemas.messages import about, quote

MEDIA_TYPE = "application/x-safetensors"
LONGEST_HEADER = MIB

_METADATA = "__metadata__"
_NAMES = {dtype: f"{dtype.numpy.kind.upper()}{dtype.bits}" for dtype in DType} | {
    DType.BOOL: "BOOL",
    DType.BFLOAT16: "BF16",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[Annotated[int, msgspec.Meta(ge=0)]]
    data_offsets: tuple[int, int]


def _read_header(head: bytes | memoryview, file_size: int | None = None) -> tuple[dict[str, _Entry], int]:
    """The header's entries in file order, and the offset at which the data starts."""
    start = 8 + int.from_bytes(head[:8], "little")
    if start > min(len(head), LONGEST_HEADER):
        raise MalformedBody("this is not a safetensors file, or its header is cut short or over 1 MiB")
    try:
        fields = msgspec.json.decode(head[8:start], type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in fields.items() if name != _METADATA}
    except (ValueError, RecursionError):
        raise MalformedBody("the safetensors header is damaged") from None
    ordered, position = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets)), 0
    for name, entry in ordered.items():
        if not position == entry.data_offsets[0] <= entry.data_offsets[1]:
            raise InvalidTensor(f"tensor {quote(name)}: its data_offsets leave a gap or an overlap")
        position = entry.data_offsets[1]
    if file_size not in (None, start + position):
        raise InvalidTensor(f"the header describes a file of {start + position:,} bytes, but it has {file_size:,}")
    return ordered, start


def _layout(name: str, entry: _Entry, start: int, limits: Limits) -> Layout:
    with about(f"tensor {quote(name)}"):
        if entry.dtype not in _DTYPES:
            raise InvalidTensor(f"the dtype {quote(entry.dtype)} is not supported; use one of {', '.join(_DTYPES)}")
        check_shape(tuple(entry.shape), limits)
        begin, end = entry.data_offsets
        layout = Layout(_DTYPES[entry.dtype].numpy, tuple(entry.shape), start + begin)
        if end - begin != layout.nbytes:
            raise InvalidTensor("its data_offsets do not fit its dtype and shape")
    return layout


def is_file(head: bytes | memoryview) -> bool:
    """The format has no magic number, but a header's length and then its first brace."""
    return head[6:9] == b"\0\0{"


def names(head: bytes | memoryview) -> list[str]:
    return list(_read_header(head)[0])


def layout_of(head: bytes | memoryview, name: str, file_size: int | None, limits: Limits) -> Layout:
    """The layout of one of a file's tensors. The others may have any dtype."""
    entries, start = _read_header(head, file_size)
    return _layout(name, entries[name], start, limits)


def decode(body: bytes | memoryview, limits: Limits, wanted: Sequence[str] = ()) -> dict[str, Array]:
    """These tensors, or all."""
    (entries, start), view = _read_header(body, len(body)), memoryview(body)
    layouts = {name: _layout(name, entries[name], start, limits) for name in wanted or entries}
    return {name: layout.array(view[layout.offset : layout.offset + layout.nbytes]) for name, layout in layouts.items()}


def encode(arrays: Mapping[str, Array]) -> list[bytes | memoryview] | Iterator[bytes | memoryview]:
    if _METADATA in arrays:
        raise InvalidRequest(f"safetensors keeps the name {_METADATA} for itself")
    # The widest items go first, so that every tensor is aligned.
    ordered = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    entries, position = {}, 0
    for name, array in ordered.items():
        entries[name] = _Entry(
            _NAMES[DType.of(array.dtype)], list(array.shape), (position, position := position + array.nbytes)
        )
    text = msgspec.json.encode({name: entries[name] for name in arrays})
    text += b" " * (-len(text) % 8)
    return with_header(len(text).to_bytes(8, "little") + text, *ordered.values())
