"""Threefry-2x32-20, of Salmon, Moraes, Dror and Shaw: "Parallel random numbers: as easy as 1, 2, 3" (2011)."""

from tensorops.ops.ir.value import Value
from tensorops.schemas.dtypes import DType

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: Value, counter: Value) -> Value:
    """64 random bits. Each uint64 is two words, of which the high one is the first."""
    keys = _words(key)
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    a, b = (word + part for word, part in zip(_words(counter), keys, strict=False))
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return (a.to(DType.UINT64) << 32) | b.to(DType.UINT64)


def _words(x: Value) -> list[Value]:
    return [(x >> 32).to(DType.UINT32), x.to(DType.UINT32)]
