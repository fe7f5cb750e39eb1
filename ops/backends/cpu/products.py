"""Scheduling a step that a matrix product heads: its tiles, its packed weights, and the frame of its kernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorops.ops.backends import pieces
from tensorops.ops.backends.cpu.codegen import contraction, unpacking
from tensorops.ops.backends.cpu.codegen.packing import MOST_COLUMNS, MOST_ROWS, Format
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.launch import Command, Pointer, Sharing, Word
from tensorops.ops.backends.cpu.nest import PRODUCT_BYTES, Mode
from tensorops.ops.backends.cpu.schedule import Schedule, Tiles, schedule
from tensorops.ops.backends.cpu.target import Target
from tensorops.ops.ir.blocks import Coding, blocks_of
from tensorops.ops.ir.shapes import replaced, round_up, row_major
from tensorops.ops.ir.symbolic import deferred, hint, same
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.kernel import Axis, Kernel, Layout
from tensorops.ops.planning.products import column_axis, terms_of
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.tensors import Shape

COMMON = tuple(Spec(contraction.render, (DType.FLOAT32, DType.FLOAT32, each)) for each in (False, True))

_PRODUCTS_PER_BYTE = 4  # that a core does while it waits for memory
_SMALLEST_TILE, _AREA_PER_TERM = 6144, 256  # elements; with few terms to each, a tile's sums stay in the L1 cache
_SHORTEST_SIDE = 96  # of a tile that is cut only for balance
_SKEW = 16  # elements after a row, which keep rows in different cache sets
_TASKS_PER_THREAD = 4


class Packing(NamedTuple):
    """How a product's right operand is packed ahead, if it is a weight."""

    form: Format
    shape: Shape
    axis: int
    """The one that becomes the columns."""

    @property
    def padded(self) -> Shape:
        depth, columns = self.shape[-2], self.shape[self.axis]
        return round_up(columns, self.form.width), round_up(depth, self.form.terms)

    @property
    def strides(self) -> Shape:
        """They hold for the first column of each panel."""
        stack = self.shape[: min(self.axis, len(self.shape) - 2)]
        *outer, across, down = row_major((*stack, *self.padded), self.form.b.itemsize)
        strides = (*outer, *[0] * (len(self.shape) - 2 - len(outer)), down, 0)
        return replaced(strides, self.axis, across)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) // (self.shape[-2] * self.shape[self.axis]) * prod(self.padded) * self.form.b.itemsize

    def apply(self, b: Value) -> Iterator[Array]:
        form, (*stack, depth, columns) = self.form, _swapped(b.shape, self.axis)
        in_panels = (*stack, -(-columns // form.width), -(-depth // form.terms))
        boxes = [
            _swapped((*outer, _scaled(steps, form.terms, depth), _scaled(panels, form.width, columns)), self.axis)
            for *outer, panels, steps in pieces.boxes(in_panels, form.width * form.terms)
        ]
        return (form.packed(np.swapaxes(part, self.axis, -1)) for part in pieces.evaluate(b, boxes))


class BlockPacking(NamedTuple):
    """The same for a matrix of a few bits, which keeps to those."""

    form: Format
    shape: Shape
    coding: Coding

    @property
    def strides(self) -> Shape:
        return *[0] * (len(self.shape) - 2), 1, self.shape[-2] // self.coding.size * self.coding.nbytes

    @property
    def nbytes(self) -> int:
        return round_up(self.shape[-1], self.form.width) * self.strides[-1]

    def apply(self, b: Value) -> Iterator[Array]:
        blocks, width = blocks_of(b), self.form.width
        assert blocks is not None
        count, size, columns = blocks.codes.shape
        spans = pieces.boxes((-(-columns // width), count), width * size)
        parts = (
            pieces.evaluate(
                each, [(rows, range(each.shape[1]), _scaled(panels, width, columns)) for panels, rows in spans]
            )
            for each in blocks[1:]
        )
        return map(partial(unpacking.packed, self.form, self.coding), *parts)


def _swapped(axes: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """With that one and the last exchanged."""
    swapped = list(axes)
    swapped[axis], swapped[-1] = axes[-1], axes[axis]
    return tuple(swapped)


def _scaled(span: range, factor: int, size: int) -> range:
    return range(span.start * factor, min(span.stop * factor, size))


def packing_of(product: Value, target: Target) -> Packing | BlockPacking | None:
    """There is none where the panels would be mostly padding."""
    (a, b), axis = product.operands, column_axis(product)
    form = Format.of(a.dtype, b.dtype, axis < product.rank - 2 and a.shape[axis] != 1, target)
    if blocks := blocks_of(b):
        return BlockPacking(form, b.shape, blocks.coding)
    return Packing(form, b.shape, axis) if 4 * b.shape[axis] >= form.width else None


def can_compile(product: Value, target: Target) -> bool:
    return product.operands[0].dtype is not DType.FLOAT16 or target.has_float16


def command(
    kernel: Kernel,
    layout: Layout,
    pointers: Sequence[Pointer],
    product: Value,
    packing: Packing | BlockPacking | None,
    target: Target,
    threads: int,
) -> Command:
    """`pointers` are to the step's operands and results."""
    (a, b), itemsize, body = product.operands, product.dtype.itemsize, kernel.body
    still = (0,) * len(layout.offsets)
    *_, columns = kept = layout.kept or [Axis(1, still)]
    is_lanewise = packing.form.is_lanewise if packing else columns.strides[-2] != 0
    form, (start, stop) = Format.of(a.dtype, b.dtype, is_lanewise, target), terms_of(product)
    depth = stop - start

    rows = [axis for axis in reversed(kept[:-1]) if axis.strides[-1] == 0]
    matrices = prod(axis.size for axis in kept[:-1] if axis.strides[-1] != 0)
    # A matrix times a vector is bound by memory, so it goes through the matrix's rows in order.
    widest = MOST_COLUMNS if rows or packing or hint(columns.strides[-1]) == b.dtype.itemsize else form.width
    sizes = columns.size, *(axis.size for axis in rows)
    pitch, *found = deferred(_tiler(form, widest, threads, bool(packing)), depth, matrices, *sizes)
    tiled = list(zip([columns, *rows], found[::2], found[1::2], strict=True))
    tiles = {id(axis): (tile, count) for axis, tile, count in tiled}
    heights = [tile for _, tile, _ in tiled[1:]]
    in_scratch = dict(zip(map(id, [*rows[::-1], columns]), row_major((*heights[::-1], pitch), itemsize), strict=True))

    def pointer(address: int) -> Pointer:
        return pointers[kernel.addresses[address].array or 0].moved(layout.offsets[address])

    def tiles_of(axes: Sequence[Axis]) -> Tiles:
        return Tiles(*zip(*(tiles.get(id(axis), (1, axis.size)) for axis in axes), strict=True))

    if len(body.instructions) == len(body.stores) == 1 and (columns.size == 1 or same(columns.strides[1], itemsize)):
        axes, out, epilogue, cost, tile_bytes = kept, pointer(1), list[Word]([0]), 0, 0
        out_strides = [axis.strides[1] for axis in axes]
    else:
        chosen, axes = _epilogue(kernel, layout._replace(kept=kept), target)
        out_strides = [in_scratch.get(id(axis), 0) for axis in axes]
        local = [
            Axis(size, (stride, *strides[1:]))
            for (size, strides), stride in zip(chosen.layout.kept, out_strides, strict=True)
        ]
        offsets = [0, *chosen.layout.offsets[1:]]
        chosen = chosen._replace(layout=chosen.layout._replace(kept=local, offsets=offsets))
        spec, frame, _, cost, _ = chosen.command(pointers, tiles_of(axes))
        out, epilogue, tile_bytes = Pointer(None, 0), [Pointer(spec), *frame], prod(heights) * pitch * itemsize

    inner = layout.reduced or [Axis(1, still)]
    place = next(number for number, axis in enumerate(reversed(axes)) if axis is columns)
    words: list[Word] = [0, pointer(-1), bool(packing), start, stop, len(inner)]
    for axis in reversed(inner):
        words += axis.size, *axis.strides[-2:]
    sharing = None if is_lanewise else Sharing(len(words) - 1, pointer(-1), b.size)
    words += pointer(-2), out, epilogue[0], tile_bytes, place, len(axes)
    for axis, tile, count, stride in reversed(list(zip(axes, *tiles_of(axes), out_strides, strict=True))):
        words += axis.size, tile, count, *axis.strides[-2:], stride
    traffic = cost + product.size * (depth * (4 if is_lanewise else 1) // _PRODUCTS_PER_BYTE + itemsize) + b.nbytes
    coding = [packing.coding] if isinstance(packing, BlockPacking) else []
    spec = Spec(contraction.render, (a.dtype, b.dtype, is_lanewise, *coding))
    return Command(spec, words + epilogue[1:], prod(tiles_of(axes).counts), traffic, sharing)


def _epilogue(kernel: Kernel, layout: Layout, target: Target) -> tuple[Schedule, list[Axis]]:
    """Its schedule, which knows nothing of the factors, and the axes in that order."""
    own = [Axis(size, strides[:-2]) for size, strides in layout.kept]
    arrays = [None, *(address.array for address in kernel.addresses[1:-2])]
    chosen = schedule(kernel.body, arrays, Layout(own, [], layout.offsets[:-2], layout.index_strides), target)
    whole = dict(zip(map(id, own), layout.kept, strict=True))
    axes = [whole.get(id(axis)) or Axis(1, (0,) * len(layout.offsets)) for axis in chosen.layout.kept]
    nest = chosen.nest._replace(is_epilogue=True)
    if axes[-1] is not layout.kept[-1]:  # A packed block takes all of its axis, and a tile may not.
        nest = nest._replace(
            modes=tuple(Mode.TRANSPOSED if each is Mode.PACKED else each for each in nest.modes), packed=0
        )
    return chosen._replace(nest=nest), axes


def _choose_tiles(
    form: Format, widest: int, threads: int, is_packed: bool, depth: int, matrices: int, columns: int, *rows: int
) -> list[int]:
    """The pitch of a tile's rows in scratch memory. Then a tile's size and the number of tiles on each axis."""
    height, across = prod(rows), -(-columns // widest)
    area = min(max(depth * _AREA_PER_TERM, _SMALLEST_TILE), PRODUCT_BYTES // form.sum.itemsize - _SKEW * MOST_ROWS)
    most_rows = (_SMALLEST_TILE if form.is_lanewise else area) // round_up(-(-columns // across), form.width)
    down = -(-height // (min(max(most_rows, 2 * form.height), MOST_ROWS) - form.height))  # with room to round up
    # Cutting the rows reads b again, and cutting the columns packs a again.
    while threads > 1 and (tasks := matrices * down * across) < 2 * _TASKS_PER_THREAD * threads:
        is_even = tasks % threads == 0
        if is_even and tasks >= _TASKS_PER_THREAD * threads:
            break
        tall, wide = height / (down + 1) / (1 if is_packed else 2), columns / (across + 1)
        if max(tall, wide) < (_SHORTEST_SIDE if is_even else form.width):
            break
        down, across = (down + 1, across) if tall > wide else (down, across + 1)
    tile = min(round_up(-(-columns // across), form.width), columns)
    found, room = [tile + _SKEW * (tile % (8 * _SKEW) == 0), tile, -(-columns // tile)], -(-height // down)
    for number, size in enumerate(rows):
        tile = -(-size // -(-size // room))
        tile = tile if number else min(round_up(tile, form.height), size)
        found += tile, -(-size // tile)
        room = max(room // size, 1)
    return found


@lru_cache(256)
def _tiler(*fixed: Any) -> Callable[..., list[int]]:
    """Layers that are alike get one function, so a call evaluates it once for them all."""
    return partial(_choose_tiles, *fixed)
