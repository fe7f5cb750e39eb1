"""How a contraction's operands are packed and multiplied. Packing a is also a convolution's im2col."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorops.ops.backends.cpu.codegen.blocks import SIDE, Block
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.elementwise import cast, from_memory, stored_kind
from tensorops.ops.backends.cpu.target import Target
from tensorops.ops.ir.builders import accumulator
from tensorops.ops.ir.orders import RUN
from tensorops.schemas.dtypes import Array, DType

MOST_ROWS, MOST_COLUMNS = 256, 384
"""Of a task."""

_ROWS_AHEAD = 8
_LONG_LINE = 2**13  # bytes


class Format(NamedTuple):
    """b lies in panels of `width` columns. A panel has a row for each step, with `terms` elements for each column."""

    a: DType
    b: DType
    is_lanewise: bool
    terms: int
    """How many one instruction multiplies and adds up in each lane. None of those instructions saturates."""
    lanes: int
    height: int
    """The rows of a register tile, which is two vectors wide and takes three quarters of the registers."""

    @classmethod
    def of(cls, a: DType, b: DType, is_lanewise: bool, target: Target) -> "Format":
        terms = 2 if _multiplies_in_int16(a, b, target) and not is_lanewise else 1
        if (a, b) == (DType.UINT8, DType.INT8) and not is_lanewise and (target.has_vnni or target.has("dotprod")):
            terms = 4
        itemsize = accumulator(a).itemsize
        lanes = max(target.vector_bytes // itemsize, SIDE // 2)
        height = target.vector_registers * 3 // 4 * target.vector_bytes // (2 * lanes * itemsize)
        return cls(a, b, is_lanewise, terms, lanes, height)

    @property
    def width(self) -> int:
        return 2 * self.lanes

    @property
    def sum(self) -> DType:
        return accumulator(self.a)

    @property
    def kind(self) -> str:
        return stored_kind(self.sum)

    @property
    def a_step_bytes(self) -> int:
        return self.sum.itemsize

    @property
    def row_pitch(self) -> int:
        """Of packed a. It is no power of two, so that rows fall in different cache sets."""
        return (RUN + 16) * self.a_step_bytes

    @property
    def step_bytes(self) -> int:
        return self.width * self.terms * self.b.itemsize

    @property
    def run_bytes(self) -> int:
        return RUN * self.step_bytes

    @property
    def panel_pitch(self) -> int:
        """From one panel to the next in scratch memory, with room for a block that overhangs."""
        return self.run_bytes + SIDE * self.step_bytes + 64

    @property
    def panels_bytes(self) -> int:
        return MOST_COLUMNS // self.width * self.panel_pitch

    def packed(self, b: Array) -> Array:
        """A stack of matrices as panels, with zeros to fill the last step and the last panel."""
        *stack, depth, columns = b.shape
        padded = np.pad(b, [*[(0, 0)] * len(stack), (0, -depth % self.terms), (0, -columns % self.width)])
        blocks = padded.reshape(*stack, -(-depth // self.terms), self.terms, -(-columns // self.width), self.width)
        return np.ascontiguousarray(np.moveaxis(blocks, (-2, -3), (-4, -1)))

    def load_wide(self, address: Register, dtype: DType, lanes: int, mask: Register | None = None) -> Register:
        """Elements at the width that they are multiplied in."""
        f, wide = address.f, {1: self.sum, 2: DType.INT16, 4: dtype}[self.terms]
        x = cast(from_memory(f.load(address, stored_kind(dtype), lanes, mask), dtype), dtype, wide)
        return x ^ 128 if dtype is DType.UINT8 and self._is_a_lowered(f) else x

    def _is_a_lowered(self, f: Function) -> bool:
        """Arm multiplies only bytes of one signedness, so a is packed less 128."""
        return self.terms == 4 and f.target.has("dotprod")

    def first_totals(self, panel: Register, steps: Register) -> list[Register]:
        """What each row's two vectors of sums start from: 0, or what makes up for a lowered a."""
        f = panel.f
        totals = [Variable(f.constant(0, self.kind).splat(self.lanes)) for _ in range(2)]
        for step in f.range(0, steps) if self._is_a_lowered(f) else ():
            for total, column in zip(totals, (0, self.lanes), strict=True):
                b = self.load_b(panel + step * self.step_bytes, column)
                total.value = dot_products(b.like(1).splat(b.lanes), b, total.value)
        return [total.value * 128 if self._is_a_lowered(f) else total.value for total in totals]

    def load_a(self, step: Register) -> Register:
        return step.f.load(step, self.kind).splat(self.lanes)

    def load_b(self, step: Register, column: int) -> Register:
        return self.load_wide(step + column * self.terms * self.b.itemsize, self.b, self.lanes * self.terms)

    def multiply_add(self, a: Register, b: Register, total: Register) -> Register:
        if self.terms > 1:
            return dot_products(a.view(b.kind), b, total)
        if _multiplies_in_int16(self.a, self.b, a.f.target):  # With a second term of 0, that is still the quicker.
            return dot_products(a.view("i16"), (b & 0xFFFF).view("i16"), total)
        return a.intrinsic("fma", b, total) if self.sum.is_float else total + a * b


def _multiplies_in_int16(a: DType, b: DType, target: Target) -> bool:
    return target.has("avx2") and {a, b} <= {DType.INT8, DType.UINT8, DType.INT16}


def dot_products(a: Register, b: Register, total: Register) -> Register:
    """Add to each lane the products of the bytes, or of the int16, that lie in it. On x86, a's bytes are unsigned."""
    f, bits = a.f, 32 * total.lanes
    if f.target.has("dotprod"):
        if bits == 128:
            return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", [total, a, b], "i32", total.lanes)
        low, high = (
            dot_products(*(x.shuffle(range(half * x.lanes // 2, (half + 1) * x.lanes // 2)) for x in (a, b, total)))
            for half in (0, 1)
        )
        return low.shuffle(range(total.lanes), high)
    if a.kind == "i8":
        return f.call(f"llvm.x86.avx512.vpdpbusd.{bits}", [total, a, b], "i32", total.lanes)
    name = "avx512.pmaddw.d.512" if bits == 512 else "avx2.pmadd.wd"
    return total + f.call(f"llvm.x86.{name}", [a, b], "i32", total.lanes)


class Operands(NamedTuple):
    """Those of one task."""

    form: Format
    a_rows: Register
    rows: Register
    b: Register
    columns: Register
    a_column_stride: Register
    b_column_stride: Register
    inner: Register
    inner_rank: Register

    def _segments(self, first: Register, count: Register) -> Iterator[tuple[Register, Register, Register, Register]]:
        """The stretches of a run that lie along the innermost axis: where each starts in the run, its length, and
        its offsets in a and in b."""
        f, done = first.f, Variable(first.f.constant(0))
        for leave in f.forever():
            leave(done.value >= count)
            rest, a, b = map(Variable, (first + done.value, f.constant(0), f.constant(0)))
            length = (f.load(self.inner) - rest.value % f.load(self.inner)).min(count - done.value)
            for axis in f.range(0, self.inner_rank):
                size, a_stride, b_stride = f.words_at(self.inner + 24 * axis, 3)
                a.value += rest.value % size * a_stride
                b.value += rest.value % size * b_stride
                rest.value //= size
            yield done.value, length, a.value, b.value
            done.value += length

    def tap_offsets(self, first: Register, count: Register) -> Register:
        f = first.f
        table, stride = f.reserve(8 * RUN), f.load(self.inner + 8)
        for start, length, offset, _ in self._segments(first, count):
            for term in f.range(0, length):
                f.store(table + 8 * (start + term), offset + term * stride)
        return table

    def pack_a(self, first: Register, count: Register, packed: Register) -> None:
        f, form = first.f, self.form
        pitch, size = form.row_pitch, form.a_step_bytes // form.terms
        stride = f.load(self.inner + 8)
        with f.when((count % form.terms).ne(0)):
            for row in f.range(0, self.rows):
                f.store(packed + row * pitch + count * size, f.constant(0, "i32"))
        for start, length, offset, _ in self._segments(first, count):
            widths = [64 // size, 16 // size, 1]
            usable = stride.eq(form.a.itemsize).select(length, 1)
            for lanes in f.cases(
                (usable >= widths[0]).select(widths[0], (usable >= widths[1]).select(widths[1], 1)), widths
            ):
                if lanes == 1:  # The rows may lie side by side, so they are the inner loop.
                    places = ((row, term) for term in f.range(0, length) for row in f.range(0, self.rows))
                else:  # The last vector overlaps the one before it.
                    places = (
                        (row, term.min(length - lanes))
                        for row in f.range(0, self.rows)
                        for term in f.range(0, length, lanes)
                    )
                for row, term in places:
                    source = f.load(self.a_rows + 8 * row) + offset + term * (stride if lanes == 1 else form.a.itemsize)
                    f.store(packed + row * pitch + (start + term) * size, form.load_wide(source, form.a, lanes))

    def pack_rows_of_b(self, first: Register, count: Register, panels: Register) -> None:
        """All panels at once, where the columns lie side by side."""
        f, form, stride = first.f, self.form, first.f.load(self.inner + 16)
        for start, length, _, offset in self._segments(first, count):
            for term in f.range(0, length):
                for column, active in f.vectors(0, self.columns, SIDE):
                    source = self.b + offset + term * stride + column * form.b.itemsize
                    f.prefetch(source + stride * _ROWS_AHEAD)
                    mask = None if active is None else f.first_lanes(active, SIDE)
                    target = panels + column // form.width * form.panel_pitch
                    self._put(
                        target, start + term, column % form.width, f.load(source, stored_kind(form.b), SIDE, mask)
                    )

    def pack_panel(
        self, first: Register, count: Register, left: Register, panel: Register, row: Register | None = None
    ) -> None:
        """One panel of b, or of a lanewise row of a, by transposing blocks."""
        f, form, which = first.f, self.form, int(row is None)
        dtype, across = (form.a, form.b)[which], (self.a_column_stride, self.b_column_stride)[which]
        kind, stride, pitch = stored_kind(dtype), f.load(self.inner + 8 + 8 * which), form.width * dtype.itemsize
        corner = (self.b if row is None else f.load(self.a_rows + 8 * row)) + left * across
        columns, buffer = (self.columns - left).min(form.width), f.reserve(SIDE * pitch)
        with f.when(columns < form.width):  # Stale subnormals would be slow to multiply.
            f.call("memset", [f.pointer(panel), f.constant(0, "i32"), count * pitch], "ptr")
        for start, length, *offsets in self._segments(first, count):
            for column in f.range(0, columns, SIDE):
                for top in f.range(0, length, SIDE):
                    source, height = corner + offsets[which] + top * stride + column * across, (length - top).min(SIDE)
                    target = buffer if form.terms > 1 else panel + (start + top) * pitch + column * dtype.itemsize
                    block = Block(
                        f, kind, target, source, across, (columns - column).min(SIDE), height, 0, stride, pitch
                    )
                    block.read()
                    # A long line comes back in the next run. Otherwise the next panel is read next.
                    block.prefetch((across <= _LONG_LINE).select(across * form.width, stride * RUN))
                    for term in f.range(0, height) if form.terms > 1 else ():
                        self._put(panel, start + top + term, column, f.load(block.vector_at(term), kind, SIDE))

    def _put(self, panel: Register, term: Register, column: Register, vector: Register) -> None:
        """Write one term of `SIDE` columns."""
        f, form = term.f, self.form
        address = panel + term // form.terms * form.step_bytes + column * (form.terms * form.b.itemsize)
        if form.terms > 1:
            kind, within = f"i{form.terms * vector.bits}", term % form.terms
            earlier = within.eq(0).select(0, f.load(address, kind, SIDE))
            vector = earlier | (vector.resize(kind) << (within * vector.bits).resize(kind))
        f.store(address, vector)
