"""NumPy's .npy files. Only the header is parsed, and only plain dtypes are let in, so nothing is ever unpickled."""

import io
import warnings
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from tensorops.schemas.codecs.layout import Layout, with_header
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import DTypeUnsupported, InvalidTensor, MalformedBody
from tensorops.schemas.inputs import check_shape
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import Shape

MEDIA_TYPE = "application/x-npy"
MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 10_012  # NumPy's own limit, with the magic, version and length before it


def read_layout(head: bytes | memoryview, limits: Limits, file_size: int | None = None) -> Layout:
    """Parses the header, given a file's first `LONGEST_HEADER` bytes or all of a shorter one."""
    if head[: len(MAGIC)] != MAGIC:
        hint = "; it is a zip file, so take one array out of the .npz" if head[:2] == b"PK" else ""
        raise MalformedBody(f"this is not a .npy file{hint}")
    end = 10 if head[6:7] == b"\1" else 12  # Version 1 has two bytes for the header's length, and later ones four.
    layout = _parse_header(bytes(head[: min(end + int.from_bytes(head[8:end], "little"), LONGEST_HEADER)]))
    check_shape(layout.shape, limits)
    if file_size is not None:
        layout.require_length(file_size - layout.offset)
    return layout


@lru_cache(64)
def _parse_header(header: bytes) -> Layout:
    """The files of a folder mostly have one header, and parsing it takes longer than reading a small file."""
    stream = io.BytesIO(header)
    try:
        major, _ = np.lib.format.read_magic(stream)
        read = {1: np.lib.format.read_array_header_1_0, **dict.fromkeys((2, 3), np.lib.format.read_array_header_2_0)}
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, stored = read[major](stream)
    except Exception:  # NumPy lets through whatever tokenising and evaluating the header raise.
        raise MalformedBody("the .npy header is damaged or cut short") from None
    if stored.hasobject:
        raise InvalidTensor("the .npy file holds Python objects, which are never read; save numbers or bools")
    if any(type(size) is not int or size < 0 for size in shape):
        raise InvalidTensor("the .npy header's shape must hold sizes of 0 or more")
    DType.of(stored)
    return Layout(stored, shape, stream.tell(), fortran_order)


def decode(body: bytes | memoryview, limits: Limits) -> Array:
    layout = read_layout(body, limits)
    return layout.array(memoryview(body)[layout.offset :])


@lru_cache(64)
def header(dtype: DType, shape: Shape) -> bytes:
    if dtype is DType.BFLOAT16:
        raise DTypeUnsupported(".npy has no bfloat16; use safetensors, or cast to float32")
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": dtype.numpy.str, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def encode(array: Array) -> list[bytes | memoryview] | Iterator[bytes | memoryview]:
    return with_header(header(DType.of(array.dtype), array.shape), array)
