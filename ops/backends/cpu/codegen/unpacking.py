"""Weights of a few bits, which a contraction turns into floats one panel at a time, in the cache.

A panel has these rows for each block, with a 32-bit word for each column: the scales, the zero points, and then the
codes, from the lowest bits up.
"""

import numpy as np

from tensorops.ops.backends.cpu.codegen.builder import Register
from tensorops.ops.backends.cpu.codegen.packing import Format
from tensorops.ops.ir.blocks import Coding
from tensorops.schemas.dtypes import Array


def packed(form: Format, coding: Coding, codes: Array, zeros: Array, scales: Array) -> Array:
    """From `[blocks, size, columns]`."""
    codes = np.moveaxis(codes, 2, 0).view(np.uint8)
    codes = codes[..., ::2] & 15 | codes[..., 1::2] << 4 if coding.bits == 4 else codes
    floats = (np.moveaxis(each, 2, 0).view(np.uint32) for each in (scales, zeros))
    words = np.concatenate([*floats, np.ascontiguousarray(codes).view(np.uint32)], 2)
    return form.packed(words.reshape(len(words), -1).T)


def unpack(form: Format, coding: Coding, source: Register, count: Register, panel: Register, ahead: Register) -> None:
    """So many terms. The next panel lies `ahead` of this one."""
    f, in_a_word, halves = source.f, 32 // coding.bits, (0, form.step_bytes // 2)
    for first in f.range(0, count, coding.size):
        block = source + first // coding.size * (coding.nbytes * form.width)
        scales, zeros = (
            [f.load(block + (row + half), "float", form.lanes) for half in halves] for row in (0, form.step_bytes)
        )
        for line in range(0, coding.nbytes * form.width, 64):
            f.prefetch(block + ahead + line)
        for row in f.range(0, coding.size // in_a_word):
            target = panel + (first + row * in_a_word) * form.step_bytes
            for half, scale, zero in zip(halves, scales, zeros, strict=True):
                words = f.load(block + (row + 2) * form.step_bytes + half, "i32", form.lanes)
                for term in range(in_a_word):
                    raised = words << 32 - (term + 1) * coding.bits
                    codes = raised.binary("ashr" if coding.is_signed else "lshr", 32 - coding.bits)
                    f.store(target + (term * form.step_bytes + half), (codes.convert("sitofp", "float") - zero) * scale)
