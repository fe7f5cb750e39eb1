"""The CPU's renderer for a fused kernel. Each register is filled in the outermost loop that it can be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorops.ops.backends.cpu.codegen import accumulators, elementwise
from tensorops.ops.backends.cpu.codegen.accumulators import Accumulator, Lanes, Progress, SumAlong
from tensorops.ops.backends.cpu.codegen.blocks import SIDE, Block, store_vectors
from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.codegen.elementwise import from_memory, stored_kind, to_memory
from tensorops.ops.backends.cpu.nest import CACHE_BYTES, PRODUCT_BYTES, Mode, Nest, axes_of_registers
from tensorops.ops.ir.orders import SUM_BLOCK
from tensorops.ops.planning.kernel import Apply, Literal, Load, Pass, Position, Reduce, Scan, Store
from tensorops.schemas.dtypes import DType

_IN_BLOCKS = (Mode.TRANSPOSED, Mode.PACKED)
_LINE_BYTES = 64
_STREAM_AHEAD, _SIDE_BY_SIDE_AHEAD = 2048, 512  # bytes
_ROWS_AHEAD = 8
_MOST_PREFETCHED = 4096  # bytes of one row


def render(f: Function, nest: Nest) -> None:
    _Renderer(f, nest).render()


@dataclass
class _Scope:
    """What is known inside a loop."""

    registers: dict[int, Register]
    addresses: list[Register]
    """Of the first lane."""
    positions: tuple[Register, ...] = ()
    """On each of the enclosing loops."""
    active: Register | None = None
    """How many lanes hold elements, if not all do."""
    in_block: dict[int, Register] | None = None
    """For each address that goes through a block, where its vector is."""


class _Renderer:
    def __init__(self, f: Function, nest: Nest) -> None:
        self.f, self.nest, self.body = f, nest, nest.body
        self.rank, self.axes = len(nest.moves), axes_of_registers(nest.body, nest.moves, nest.kept)
        self.is_along = nest.vector_axis is not None and nest.vector_axis >= nest.kept
        self.starts = f.words(len(nest.arrays))
        if nest.is_epilogue:
            self.starts[0] = f.reserve(PRODUCT_BYTES)
        (self.streaming,) = f.words(1)
        self.sizes, self.tiles, self.tile_counts = f.words(self.rank), f.words(nest.kept), f.words(nest.kept)
        self.strides = [f.words(len(nest.arrays)) for _ in range(self.rank)]
        loads = sorted((each.address, len(each.indices)) for each in self.body.instructions if isinstance(each, Load))
        self.index_strides = {address: f.words(count) for address, count in loads}
        self.bounds = [(f.constant(0), size) for size in self.sizes]
        self.caches = {register: f.reserve(CACHE_BYTES // len(nest.cached)) for register in nest.cached}
        self.scans: dict[int, Accumulator] = {}
        self.sums: list[SumAlong] = []

    def render(self) -> None:
        f, nest, body = self.f, self.nest, self.body
        top = _Scope({}, list(self.starts))
        wanted = body.needed_for([store.register for store in body.stores], ())
        last_stores = [store for store in body.stores if not store.is_inner]
        self._hoist(top, wanted, 0)
        for task in f.range(f.start, f.stop):
            rest = task
            for axis in reversed(range(nest.kept)):
                first = (rest % self.tile_counts[axis] if axis else rest) * self.tiles[axis]
                self.bounds[axis] = first, (first + self.tiles[axis]).min(self.sizes[axis])
                rest = rest // self.tile_counts[axis] if axis else rest
            if nest.is_epilogue:
                corners = zip(self.bounds, self.strides, strict=True)
                top.addresses[0] = self.starts[0] - sum(first * strides[0] for (first, _), strides in corners)
            for scope in self._loops(top, range(nest.kept), wanted, last_stores):
                cached: list[int] = []
                for each in body.passes():
                    self._pass(scope, each, cached)
                self._store_all(scope, last_stores)
                if self.rank == nest.kept:
                    self._prefetch(scope, wanted)

    def _pass(self, line: _Scope, work: Pass, cached: list[int]) -> None:
        """Go over the reduced axes once. `cached` gains the registers that this keeps for later passes."""
        f, instructions, lanes = self.f, self.body.instructions, self.nest.lanes
        terms = {register: instructions[register].registers[0] for register in work.reductions}
        targets = [*terms.values(), *(store.register for store in work.stores)]
        wanted = self.body.needed_for(targets, {*line.registers, *cached})
        kept = [register for register in wanted if register in self.caches]
        states = {register: self._accumulator(register) for register in terms}
        self.scans = {each: self._accumulator(each) for each in wanted if isinstance(instructions[each], Scan)}
        self._prefetch_line(line, wanted)
        self.sums = [state for state in states.values() if isinstance(state, SumAlong)]
        done = Variable(f.constant(0))
        for scope in self._loops(line, range(self.nest.kept, self.rank), wanted, work.stores):
            progress = Progress(done.value, scope.active if self.is_along else None)
            for register in cached:
                dtype = instructions[register].dtype
                stored = f.load(self._in_cache(register, progress), stored_kind(dtype), lanes)
                scope.registers[register] = from_memory(stored, dtype)
            self._fill(scope, wanted)
            self._prefetch(scope, wanted, is_second_pass=work in self.body.passes()[1:2])
            for register in kept:
                stored = to_memory(scope.registers[register], instructions[register].dtype)
                f.store(self._in_cache(register, progress), stored.splat(lanes))
            for register, state in states.items():
                state.add(scope.registers[terms[register]].splat(lanes), progress)
            self._store_all(scope, work.stores)
            done.value = progress.done + (
                (lanes if progress.active is None else progress.active) if self.is_along else 1
            )
        line.registers.update({register: state.result() for register, state in states.items()})
        cached += kept

    def _accumulator(self, register: int) -> Accumulator:
        instruction = self.body.instructions[register]
        assert isinstance(instruction, Reduce | Scan)
        lanes = Lanes(self.nest.lanes, self.is_along, self.rank - self.nest.kept > 1)
        source = self.body.instructions[instruction.registers[0]].dtype
        return accumulators.accumulator(self.f, instruction, source, lanes)

    def _in_cache(self, register: int, progress: Progress) -> Register:
        itemsize = self.body.instructions[register].dtype.itemsize
        return self.caches[register] + progress.done * (itemsize if self.is_along else itemsize * self.nest.lanes)

    def _loops(self, scope: _Scope, axes: range, wanted: Sequence[int], stores: Sequence[Store]) -> Iterator[_Scope]:
        """Loop over some axes. This gives the innermost scope once for whole vectors and once for the rest."""
        self._hoist(scope, wanted, axes.start)
        if not axes:
            yield scope
            return
        for inner in self._loop(scope, axes.start, wanted, stores):
            yield from self._loops(inner, axes[1:], wanted, stores) if axes[1:] else [inner]

    def _loop(self, scope: _Scope, axis: int, wanted: Sequence[int], stores: Sequence[Store]) -> Iterator[_Scope]:
        f, (start, stop) = self.f, self.bounds[axis]
        if axis == self.nest.vector_axis:
            whole = self._whole_vectors if self.sums else f.range
            for position, active in f.vectors(start, stop, self.nest.lanes, whole):
                yield replace(self._moved(scope, axis, position), active=active)
        elif axis == self.rank - 1 and any(mode in _IN_BLOCKS for mode in self.nest.modes):
            yield from self._loop_in_blocks(scope, axis, wanted, stores)
        else:
            for position in f.range(start, stop):
                yield self._moved(scope, axis, position)

    def _whole_vectors(self, start: Register | int, stop: Register, lanes: int) -> Iterator[Register]:
        """Along a line that is summed, a block at a time."""
        for first in self.f.range(start, stop, SUM_BLOCK):
            yield from self.f.range(first, (first + SUM_BLOCK).min(stop), lanes)
            with self.f.when(first + SUM_BLOCK < self.sizes[-1]):
                for each in self.sums:
                    each.end_block()

    def _loop_in_blocks(
        self, scope: _Scope, axis: int, wanted: Sequence[int], stores: Sequence[Store]
    ) -> Iterator[_Scope]:
        f, instructions, (start, stop) = self.f, self.body.instructions, self.bounds[axis]
        read = {each.address: each.dtype for each in map(instructions.__getitem__, wanted) if isinstance(each, Load)}
        written = {store.address: instructions[store.register].dtype for store in stores}
        for first in f.range(start, stop, SIDE):
            corner = self._moved(scope, axis, first)
            length = f.constant(self.nest.packed) if self.nest.packed else (stop - first).min(SIDE)
            blocks = {
                address: self._block(corner, address, dtype, length)
                for address, dtype in (read | written).items()
                if self.nest.modes[address] in _IN_BLOCKS
            }
            for address in sorted(blocks.keys() & read):
                blocks[address].read()
                blocks[address].prefetch()
            for position in f.range(0, length):
                places = {address: block.vector_at(position) for address, block in blocks.items()}
                yield replace(self._moved(corner, axis, position), in_block=places)
            for address in sorted(blocks.keys() & written):
                blocks[address].write(self.streaming)

    def _block(self, scope: _Scope, address: int, dtype: DType, length: Register) -> Block:
        buffer, runs = self.f.reserve(SIDE * SIDE * dtype.itemsize), SIDE if scope.active is None else scope.active
        packed = self.nest.packed if self.nest.modes[address] is Mode.PACKED else 0
        where = scope.addresses[address], self._lane_stride(address)
        return Block(self.f, stored_kind(dtype), buffer, *where, runs, length, packed)

    def _moved(self, scope: _Scope, axis: int, position: Register) -> _Scope:
        strides: list[Register | int] = list(self.strides[axis])
        if axis == self.nest.vector_axis:  # A stride that is known becomes a part of the instruction.
            for address, dtype in self._dtypes():
                strides[address] = dtype.itemsize if self.nest.modes[address] is Mode.CONTIGUOUS else strides[address]
        moves = zip(scope.addresses, strides, self.nest.moves[axis], strict=True)
        addresses = [address + position * stride if moved else address for address, stride, moved in moves]
        return replace(
            scope, registers=dict(scope.registers), addresses=addresses, positions=(*scope.positions[:axis], position)
        )

    def _dtypes(self) -> Iterator[tuple[int, DType]]:
        yield from ((each.address, each.dtype) for each in self.body.instructions if isinstance(each, Load))
        yield from ((store.address, self.body.instructions[store.register].dtype) for store in self.body.stores)

    def _hoist(self, scope: _Scope, wanted: Sequence[int], axis: int) -> None:
        """Fill the registers that change along neither this axis nor a later one, and wait for no reduction."""
        for register in wanted:
            instruction = self.body.instructions[register]
            is_ready = not isinstance(instruction, Reduce) and all(
                each in scope.registers for each in instruction.registers
            )
            if is_ready and all(own < axis for own in self.axes[register]):
                self._fill(scope, [register])

    def _fill(self, scope: _Scope, registers: Sequence[int]) -> None:
        known = scope.registers
        for register in registers:
            instruction = self.body.instructions[register]
            if register in known:
                continue
            operands = [known[each] for each in instruction.registers]
            match instruction:
                case Literal():
                    known[register] = elementwise.literal(self.f, instruction)
                case Position(address):
                    known[register] = self._each_lane(scope, address)
                case Load(dtype):
                    known[register] = from_memory(self._load(scope, instruction), dtype)
                case Apply(primitive, dtype, used):
                    known[register] = elementwise.apply(
                        primitive, self.body.instructions[used[-1]].dtype, dtype, *operands
                    )
                case Scan():
                    self.scans[register].add(operands[0].splat(self.nest.lanes), Progress(self.f.constant(0)))
                    known[register] = self.scans[register].result()

    def _lane_stride(self, address: int) -> Register:
        assert self.nest.vector_axis is not None
        return self.strides[self.nest.vector_axis][address]

    def _each_lane(self, scope: _Scope, address: int) -> Register:
        first = scope.addresses[address]
        if self.nest.modes[address] is Mode.UNIFORM:
            return first
        return first + self.f.iota(self.nest.lanes) * self._lane_stride(address)

    def _active_lanes(self, scope: _Scope) -> Register | None:
        return None if scope.active is None else self.f.first_lanes(scope.active, self.nest.lanes)

    def _load(self, scope: _Scope, load: Load) -> Register:
        f, lanes, mode, kind = self.f, self.nest.lanes, self.nest.modes[load.address], stored_kind(load.dtype)
        if mode in _IN_BLOCKS:
            assert scope.in_block is not None
            return f.load(scope.in_block[load.address], kind, lanes)
        shift = self._shift(scope, load)
        address, mask = scope.addresses[load.address] + shift, None if load.mask is None else scope.registers[load.mask]
        is_scalar = mode is Mode.UNIFORM and shift.lanes == 1
        if scope.active is not None and not (is_scalar and (mask is None or mask.lanes == 1)):
            active = f.first_lanes(scope.active, lanes)
            mask = active if mask is None else mask & active

        if mode is Mode.CONTIGUOUS and shift.lanes == 1 and mask is not None and mask.lanes == 1:
            return f.load(mask.select(address, f.scratch), kind, lanes)
        if is_scalar:
            return f.load(address if mask is None else mask.reduce("or").select(address, f.scratch), kind)
        if shift.lanes > 1 or (mode is Mode.STRIDED and mask is not None):
            return f.load(self._each_lane(scope, load.address) + shift, kind, lanes, mask)
        if mode is Mode.STRIDED:
            return f.load_strided(address, self._lane_stride(load.address), kind, lanes)
        if mode is Mode.CONTIGUOUS:
            return f.load(address, kind, lanes, mask)
        backwards = range(lanes)[::-1]
        mask = None if mask is None else mask.splat(lanes).shuffle(backwards)
        return f.load(address - (lanes - 1) * load.dtype.itemsize, kind, lanes, mask).shuffle(backwards)

    def _prefetch(self, scope: _Scope, wanted: Sequence[int], *, is_second_pass: bool = False) -> None:
        """The processor cannot foresee a gather, and loses even a contiguous stream at the end of each page."""
        nest = self.nest
        for register, load in self._contiguous_loads() if scope.active is None else ():
            here = scope.addresses[load.address]
            if load.indices:
                axis = nest.kept - 1 if self.is_along else nest.kept - 2
                has_many_rows = not self.is_along and self.rank > nest.kept
                is_left_to_a_burst = has_many_rows and self.f.target.prefetches_in_bursts
                if register in wanted and not is_left_to_a_burst and self._is_foreseeable(load):
                    steps = (self.sizes[axis] - 1 - scope.positions[axis]).min(1 if has_many_rows else _ROWS_AHEAD)
                    later = self._moved(replace(scope, registers={}), axis, steps)
                    self._prefetch_vector(self._gathered_address(later, load), load)
            elif self.is_along and is_second_pass and nest.moves[nest.kept - 1][load.address]:
                self._prefetch_vector(here + self.strides[nest.kept - 1][load.address], load)  # Memory is idle now.
            elif register in wanted and nest.moves[-1][load.address]:
                is_a_stream = nest.vector_axis == self.rank - 1  # Otherwise many rows are being read side by side.
                ahead, level = (_STREAM_AHEAD, 1) if is_a_stream else (_SIDE_BY_SIDE_AHEAD, 2)
                self._prefetch_vector(here + ahead, load, level)

    def _prefetch_line(self, line: _Scope, wanted: Sequence[int]) -> None:
        """Ask for all of a line's gathered rows in a loop of their own, in which their TLB misses overlap."""
        f, nest = self.f, self.nest
        for register, load in self._contiguous_loads() if f.target.prefetches_in_bursts and not self.is_along else ():
            if load.indices and register in wanted and self._is_foreseeable(load):
                start, stop = self.bounds[nest.kept - 1]
                nbytes = ((stop - start) * load.dtype.itemsize).min(_MOST_PREFETCHED)
                with f.when(line.positions[-1].eq(start)):
                    own = replace(line, registers=dict(line.registers))
                    for scope in self._loops(own, range(nest.kept, self.rank), (), ()):
                        address = self._gathered_address(scope, load)
                        for part in f.range(address & -_LINE_BYTES, address + nbytes, _LINE_BYTES):
                            f.prefetch(part)

    def _contiguous_loads(self) -> Iterator[tuple[int, Load]]:
        for register, each in enumerate(self.body.instructions):
            if isinstance(each, Load) and self.nest.modes[each.address] is Mode.CONTIGUOUS:
                yield register, each

    def _is_foreseeable(self, load: Load) -> bool:
        """Whether its indices are scalars that can be worked out ahead."""
        return not any(
            self.nest.vector_axis in self.axes[each] or isinstance(self.body.instructions[each], Reduce | Scan)
            for each in self.body.needed_for(load.indices, ())
        )

    def _gathered_address(self, scope: _Scope, load: Load) -> Register:
        self._fill(scope, self.body.needed_for(load.indices, scope.registers))
        return scope.addresses[load.address] + self._shift(scope, load)

    def _prefetch_vector(self, address: Register, load: Load, level: int = 2) -> None:
        for offset in range(0, self.nest.lanes * load.dtype.itemsize + bool(load.indices), _LINE_BYTES):
            self.f.prefetch(address + offset, level=level)

    def _shift(self, scope: _Scope, load: Load) -> Register:
        pairs = zip(load.indices, self.index_strides[load.address], strict=True)
        return sum((scope.registers[index] * stride for index, stride in pairs), self.f.constant(0))

    def _store_all(self, scope: _Scope, stores: Sequence[Store]) -> None:
        f, lanes = self.f, self.nest.lanes
        self._fill(scope, self.body.needed_for([store.register for store in stores], scope.registers))
        for store in stores:
            mode, address = self.nest.modes[store.address], scope.addresses[store.address]
            value = to_memory(scope.registers[store.register], self.body.instructions[store.register].dtype)
            if mode is Mode.UNIFORM:
                f.store(address, value)
            elif mode in _IN_BLOCKS:
                assert scope.in_block is not None
                f.store(scope.in_block[store.address], value.splat(lanes))
            elif scope.active is not None:
                address = address if mode is Mode.CONTIGUOUS else self._each_lane(scope, store.address)
                f.store(address, value.splat(lanes), self._active_lanes(scope))
            elif mode is Mode.CONTIGUOUS:
                store_vectors(address, [value.splat(lanes)], self.streaming)
            else:
                for lane in range(lanes):
                    f.store(address + self._lane_stride(store.address) * lane, value.splat(lanes).lane(lane))
