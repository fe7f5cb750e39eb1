"""The CUDA renderer for a fused kernel. Its text is made of enum members and numbers alone.

A kernel's views are its addresses. Its numbers are how many axes are kept, then the length of a line or how many tasks
share the last axis, and then the strides of its indices.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from tensorops.ops.backends.cuda.sources import KernelSource
from tensorops.ops.ir.functions import Definition, definition
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.kernel import Apply, Body, Literal, Load, Position, Reduce, Scan, Store
from tensorops.ops.reference.reductions import identity
from tensorops.schemas.dtypes import DType

_WIDEST_LOAD = 16  # bytes
_MOST_UNROLLED = 128  # instructions; past that, width costs seconds of compiling
_FIRST_STRIDE = 2


def lanes(body: Body) -> int:
    """How many neighbouring elements one task computes, in a kernel that has no reduced axes."""
    moved = [each for each in body.instructions if isinstance(each, Load)]
    width = _WIDEST_LOAD // max(
        each.dtype.itemsize for each in (*moved, *(body.instructions[s.register] for s in body.stores))
    )
    while width > 1 and width * body.length() > _MOST_UNROLLED:
        width //= 2
    return width


@lru_cache(1024)
def render(body: Body, *, has_lines: bool) -> KernelSource:
    renderer = _Renderer(body)
    text = "\n    ".join(renderer.by_lines() if has_lines else renderer.by_packs())
    views = 1 + max(store.address for store in body.stores)
    used = dict.fromkeys((each.primitive, each.dtype) for each in body.instructions if isinstance(each, Apply))
    functions = [_function(f"{name}_{dtype}", defined) for name, dtype in used if (defined := definition(name, dtype))]
    functions.append(f"inline void fused(const Argument& walk, int64 task) {{\n    {text}\n}}")
    return KernelSource("fused", views, "\n".join(functions), renderer.numbers)


def _function(name: str, defined: Definition) -> str:
    lines, inputs = list[str](), [f"x{number}" for number in range(len(defined.inputs))]

    def take_step(step: Value, *used: str) -> str:
        if not used:
            return _literal(step.dtype, Literal.of(step).bits)
        lines.append(f"const {step.dtype} t{len(lines)} = {_call(Elementwise(step.primitive), step.dtype, used)};")
        return f"t{len(lines) - 1}"

    (result, *is_rare), dtype = defined.expand(inputs, take_step), defined.inputs[0].dtype
    lines.append(
        f"return {is_rare[0]} ? rare_{name}({', '.join(inputs)}) : {result};" if is_rare else f"return {result};"
    )
    head = f"inline {dtype} {name}({', '.join(f'{dtype} {each}' for each in inputs)}) {{"
    return "\n    ".join([_function(f"rare_{name}", defined.rare) + head if defined.rare else head, *lines]) + "\n}\n"


def _call(primitive: Elementwise, dtype: DType, operands: Sequence[str]) -> str:
    name = f"{primitive}<{dtype}>" if primitive in (Elementwise.CAST, Elementwise.BITCAST) else f"op::{primitive}"
    return f"{f'{primitive}_{dtype}' if definition(primitive, dtype) else name}({', '.join(operands)})"


class _Renderer:
    def __init__(self, body: Body) -> None:
        self.body, self.numbers, self._first_strides = body, _FIRST_STRIDE, dict[int, int]()
        for address, count in sorted(
            (each.address, len(each.indices)) for each in body.instructions if isinstance(each, Load)
        ):
            self._first_strides[address] = self.numbers
            self.numbers += count

    def by_packs(self) -> Iterator[str]:
        """A task is a few neighbours, which are loaded and stored together where they can be."""
        body, width = self.body, lanes(self.body)
        packed = {
            number: each
            for number, each in enumerate(body.instructions)
            if isinstance(each, Load) and not each.registers
        }
        yield "const int last = walk.rank - 1;"
        yield "const int64 outer = last ? task / walk.numbers[1] : 0;"
        yield f"const int64 start = (task - outer * walk.numbers[1]) * {width}, count = walk.shape[last] - start;"
        yield "const auto row = locate(walk, outer, last);"
        for number, load in packed.items():
            yield f"const auto in{number} = Pack<{load.dtype}, {width}>::load({_span(load.address)});"
        for store in body.stores:
            yield f"Pack<{body.instructions[store.register].dtype}, {width}> out{store.address};"
        yield f"\n#pragma unroll\n    for (int lane = 0; lane < {width}; ++lane) {{"
        yield "    const auto here = moved(walk, row, start + (lane < count ? lane : 0), last, walk.rank);"
        yield from (f"    const {load.dtype} r{number} = in{number}.lanes[lane];" for number, load in packed.items())
        yield from self._filled([store.register for store in body.stores], [*packed])
        yield from (f"    out{store.address}.lanes[lane] = r{store.register};" for store in body.stores)
        yield "}"
        yield from (f"out{store.address}.store({_span(store.address)});" for store in body.stores)

    def by_lines(self) -> Iterator[str]:
        """A task is one line, so its elements are combined in the order that the CPU has."""
        body, known = self.body, list[int]()
        yield "const auto line = locate(walk, task, walk.numbers[0]);"
        for turn, (reductions, stores) in enumerate(body.passes()):
            targets = [
                *(body.instructions[each].registers[0] for each in reductions),
                *(each.register for each in stores),
            ]
            scans = [each for each in body.needed_for(targets, known) if isinstance(body.instructions[each], Scan)]
            yield from (self._accumulator(each, f"a{turn}_{each}") for each in (*reductions, *scans))
            yield "for (int64 at = 0; at < walk.numbers[1]; ++at) {"
            yield "    const auto here = moved(walk, line, at, walk.numbers[0], walk.rank);"
            yield from self._filled(targets, known, turn)
            yield from (f"    a{turn}_{each}.add(r{body.instructions[each].registers[0]}, at);" for each in reductions)
            yield from map(self._stored, stores)
            yield "}"
            yield from (
                f"const {body.instructions[each].dtype} r{each} = a{turn}_{each}.result();" for each in reductions
            )
            known += reductions
        last = [store for store in body.stores if not store.is_inner]
        yield "const auto& here = line;"
        yield from self._filled([store.register for store in last], known)
        yield from map(self._stored, last)

    def _accumulator(self, register: int, name: str) -> str:
        instruction = self.body.instructions[register]
        assert isinstance(instruction, Reduce | Scan)
        how, dtype = instruction.how, instruction.dtype
        if how in ("argmax", "argmin"):
            return (
                f"PositionOf<{self.body.instructions[instruction.registers[0]].dtype}, {int(how == 'argmax')}> {name};"
            )
        if isinstance(instruction, Reduce) and how == "add" and dtype.is_float:
            return f"{'Sum' if instruction.totals > 1 else 'SumInTurn'} {name};"
        combine = (
            f"extreme<{dtype}, {int(how == 'maximum')}>" if how in ("maximum", "minimum") else f"op::{how}<{dtype}>"
        )
        start = -identity(how, dtype) if how == "add" and dtype.is_float else identity(how, dtype)
        return f"Total<{dtype}, {combine}> {name}{{{_literal(dtype, start.view(f'u{dtype.itemsize}').item())}}};"

    def _filled(self, targets: Sequence[int], known: Sequence[int], turn: int = 0) -> Iterator[str]:
        for register in self.body.needed_for(targets, known):
            match instruction := self.body.instructions[register]:
                case Literal(dtype, bits):
                    value = _literal(dtype, bits)
                case Position(address):
                    value = f"here.at[{address}]"
                case Load(dtype, address, indices, mask):
                    strides = enumerate(indices, self._first_strides[address])
                    shift = " + ".join(f"r{index} * walk.numbers[{number}]" for number, index in strides)
                    value = f"here.item<{dtype}>({address}, {shift or 0})"
                    value = value if mask is None else f"r{mask} ? {value} : {dtype}{{}}"
                case Apply(primitive, dtype, used):
                    value = _call(primitive, dtype, [f"r{each}" for each in used])
                case _:
                    value = f"(a{turn}_{register}.add(r{instruction.registers[0]}, at), a{turn}_{register}.result())"
            yield f"    const {instruction.dtype} r{register} = {value};"

    def _stored(self, store: Store) -> str:
        return f"    here.item<{self.body.instructions[store.register].dtype}>({store.address}) = r{store.register};"


def _span(address: int) -> str:
    return f"row.at[{address}], walk.views[{address}].strides[last], start, count"


def _literal(dtype: DType, bits: int) -> str:
    return f"{dtype}{{{bits:#x}}}" if dtype.is_float else f"{dtype}({bits:#x}ULL)"
