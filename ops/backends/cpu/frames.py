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

STREAMED_BYTES = 32 * MIB
"""With this much memory traffic the result would not stay in the caches, so it is written past them."""

_MOST_OPERANDS = 2 * LONGEST_FORMULA + 2
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer straight after the object's header.
_word_at = ctypes.c_int64.from_address
_local = threading.local()


def address(array: Array) -> int:
    """`array.ctypes.data`, in a fifth of the time."""
    return _word_at(id(array) + _DATA_FIELD).value


def pack(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def scratch() -> int:
    """The address of this thread's working memory for kernels."""
    try:
        start: int = _local.start
    except AttributeError:
        _local.memory = np.empty((_MOST_OPERANDS + 2) * SLOT_BYTES, np.uint8)
        start = _local.start = -(-address(_local.memory) // 64) * 64
    return start
