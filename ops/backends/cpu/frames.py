"""What a kernel is called with."""

import ctypes
import mmap
import struct
import threading

from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import MIB

SCRATCH_BYTES = 2 * MIB  # for each thread; only the pages that kernels touch take memory
THREAD_BYTES = SCRATCH_BYTES + MIB
"""The rest is for a command's frame, or in a batch for the epilogues' scratch memory to shift into."""

STREAMED_BYTES = 20 * MIB
"""With this much memory traffic the result would not stay in the caches, so it is written past them."""

_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer straight after the object's header.
_word_at = ctypes.c_int64.from_address
_local = threading.local()


def address(array: Array) -> int:
    """`array.ctypes.data`, in a fifth of the time."""
    return _word_at(id(array) + _DATA_FIELD).value


def pack(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def scratch() -> object:
    """This thread's working memory for kernels. It is passed as an object, so that the call keeps it alive."""
    try:
        return _local.memory
    except AttributeError:
        memory = mmap.mmap(-1, THREAD_BYTES, access=mmap.ACCESS_COPY)
        _local.memory = (ctypes.c_char * len(memory)).from_buffer(memory)
        return _local.memory
