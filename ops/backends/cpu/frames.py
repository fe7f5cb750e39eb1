"""What a kernel is called with."""

import ctypes
import struct
import threading

import numpy as np

from tensorops.ops.backends.cpu.specs import LONGEST_FORMULA
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import MIB

TILE_BYTES = 8192  # of the widest operand; a few of these fit in the L1 cache
SLOT_BYTES = TILE_BYTES + 320  # room for a vector store to overrun, and no two slots on one cache set
SCRATCH_BYTES = (2 * LONGEST_FORMULA + 3) * SLOT_BYTES  # a slot for each operand, the result, and their addresses

STREAMED_BYTES = 32 * MIB
"""With this much memory traffic the result would not stay in the caches, so it is written past them."""

_LINE_BYTES = 64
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
        memory = np.empty(SCRATCH_BYTES + _LINE_BYTES, np.uint8)
        _local.memory = (ctypes.c_char * SCRATCH_BYTES).from_buffer(memory.data, -address(memory) % _LINE_BYTES)
        return _local.memory
