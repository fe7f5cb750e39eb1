"""Running a step that has no compiled kernel, one primitive at a time and with the bits that the kernel would give.

Intermediates live only in tiles. A primitive is NumPy's, unless a common kernel does it much faster.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import product
from math import prod

import numpy as np

from tensorops.ops import reference
from tensorops.ops.backends import StepFunction
from tensorops.ops.backends.cpu.fused import Fused, Scheduled, launch_of
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.cpu.target import Target
from tensorops.ops.backends.reference import evaluator, unfused
from tensorops.ops.ir.primitives import LEAVES, VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.fusion import Step, fuse
from tensorops.ops.planning.regions import Box, cut, index_of, whole
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.tensors import Shape

SMALL = 2048
"""Under this many elements, NumPy has finished before a kernel's arguments are packed."""

TILE = 2**16
_SHORTEST_ROW = 256

Signature = tuple[Elementwise, tuple[DType, ...], DType]

_HALVES = (DType.FLOAT16, DType.BFLOAT16)
_ALWAYS_FASTER: frozenset[Signature] = frozenset(
    [
        *(
            (Elementwise(name), (dtype,), dtype)
            for name in ("exp", "log", "tanh", "erf")
            for dtype in (DType.FLOAT32, *_HALVES)
        ),
        (Elementwise.ERF, (DType.FLOAT64,), DType.FLOAT64),
    ]
)
COMMON: frozenset[Signature] = _ALWAYS_FASTER.union(
    ((Elementwise.SELECT, (DType.BOOL, dtype, dtype), dtype) for dtype in DType),
    ((Elementwise.ADD, (dtype, dtype), dtype) for dtype in DType if dtype is not DType.BOOL),
    ((Elementwise.CAST, (half,), DType.FLOAT32) for half in _HALVES),
    ((Elementwise.CAST, (DType.FLOAT32,), half) for half in _HALVES),
)
"""The elementwise primitives that have a kernel of their own, for contiguous operands of one shape."""


def alone(value: Value) -> Step:
    """A step that is one primitive on inputs like the value's operands."""
    operands = tuple(Value(Structural.INPUT, (), each.dtype, each.shape) for each in value.operands)
    result = Value(value.primitive, operands, value.dtype, value.shape, value.params)
    (step,) = fuse([*operands, result], [result])
    step.operands = operands
    return step


@cache
def common_kernel(signature: Signature, target: Target) -> Scheduled | None:
    primitive, sources, result = signature
    operands = tuple(Value(Structural.INPUT, (), dtype, (TILE,)) for dtype in sources)
    step = alone(Value(primitive, operands, result, (TILE,)))
    return Scheduled.of(step, [(dtype.itemsize,) for dtype in sources], target)


class Primitives:
    """The quickest way to do each primitive by itself, on the calling thread."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime._replace(threads=Threads(1))
        self._launch = lru_cache(256)(self._launch_for)
        self._sum = lru_cache(256)(self._sum_for)

    def function(self, value: Value) -> Callable[..., Array]:
        in_numpy = reference.function(value, TRUSTED)
        signature = (value.primitive, tuple(operand.dtype for operand in value.operands), value.dtype)
        if signature in _ALWAYS_FASTER or (signature in COMMON and value.size >= SMALL):
            return partial(self._elementwise, signature, value.shape, in_numpy)
        if value.params.get("how") == "add" and value.dtype is DType.FLOAT64 and value.operands[0].size >= SMALL:
            (x,) = value.operands
            fused = self._sum(value.primitive, x.dtype, x.shape, value.shape, tuple(value.params.items()))
            return lambda x: (fused.run(x) or [in_numpy(x)])[0]
        return in_numpy

    def _elementwise(
        self, signature: Signature, shape: Shape, in_numpy: Callable[..., Array], *operands: Array
    ) -> Array:
        try:
            launch = self._launch(signature, prod(shape))
        except LookupError:
            return in_numpy(*operands)
        out = np.empty(shape, signature[2].numpy)
        launch(
            *(np.ascontiguousarray(each if each.shape == shape else np.broadcast_to(each, shape)) for each in operands),
            out,
        )
        return out

    def _launch_for(self, signature: Signature, size: int) -> Callable[..., None]:
        """It raises, so that nothing is cached, if the kernel is not ready."""
        scheduled = common_kernel(signature, self._runtime.kernels.target)
        # NumPy takes about a hundred passes to give the same bits as one of the transcendental kernels.
        work = 100 * size if signature in _ALWAYS_FASTER else 0
        if not scheduled or not (loaded := self._runtime.load(scheduled.spec, work, is_common=True)):
            raise LookupError
        layout = scheduled.schedule.layout
        layout = layout._replace(kept=[layout.kept[0], layout.kept[1]._replace(size=size)])
        return launch_of(loaded, scheduled.schedule._replace(layout=layout), 0)

    def _sum_for(
        self, primitive: Structural, dtype: DType, shape: Shape, result: Shape, params: tuple[tuple[str, object], ...]
    ) -> Fused:
        x = Value(Structural.INPUT, (), dtype, shape)
        return Fused(alone(Value(primitive, (x,), DType.FLOAT64, result, dict(params))), self._runtime)


def in_tiles(step: Step, primitives: Primitives, threads: Threads) -> StepFunction:
    if step.size <= 4 * TILE:
        return unfused(step, primitives.function)
    given = set(step.operands)
    tilings = [(result, _boxes(result, given)) for result in step.results]

    def fill(result: Value, arrays: dict[Value, Array], out: Array, box: Box) -> None:
        part = cut([result], box, given)
        inputs = [value for value in in_dependency_order(part.values) if value.primitive is Structural.INPUT]
        reads = [part.reads[value.params["name"]] for value in inputs]
        operands = [arrays[value][index_of(needed) or ...] for value, needed in reads]
        (out[index_of(box)],) = evaluator(part.values, inputs, primitives.function)(*operands)

    def run(*operands: Array) -> list[Array]:
        arrays = dict(zip(step.operands, operands, strict=True))
        outs = [buffers.empty(result.shape, result.dtype.numpy) for result in step.results]
        for (result, boxes), out in zip(tilings, outs, strict=True):
            threads.map(partial(fill, result, arrays, out), boxes)
        return outs

    return run


def _boxes(result: Value, given: set[Value]) -> Sequence[Box]:
    """Cut one axis after another until the intermediates are small, but none whose parts would repeat the same work."""

    def sizes(tile: Shape) -> list[int]:
        (part,) = cut([result], whole(tile), given).values
        computed = [value for value in in_dependency_order([part]) if value.primitive not in LEAVES | VIEWS]
        return [max(value.size, value.operands[0].size if "how" in value.params else 0) for value in (part, *computed)]

    tile, before = result.shape, sizes(result.shape)
    for axis, size in enumerate(result.shape):
        extent = max(size * TILE // max(before), _SHORTEST_ROW if axis == result.rank - 1 else 1)
        if extent < size:
            smaller = (*tile[:axis], extent, *tile[axis + 1 :])
            if sum(after := sizes(smaller)) * size <= 2 * sum(before) * extent:
                tile, before = smaller, after
    spans = [
        [range(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(result.shape, tile, strict=True)
    ]
    return list(product(*spans))
