"""The quickest way to do one primitive by itself: NumPy's, unless a common kernel is much faster."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from math import prod
from typing import TypeAlias

import numpy as np

from tensorops.ops import reference
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.fused import Fused, Scheduled, launch_of
from tensorops.ops.backends.cpu.launch import Launch, Runtime
from tensorops.ops.backends.cpu.target import Target
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import ALONG_AXES, Elementwise, Structural
from tensorops.ops.ir.shapes import row_major
from tensorops.ops.ir.value import Value
from tensorops.ops.planning import summation
from tensorops.ops.planning.fusion import Step, fuse
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.tensors import Shape

SMALL = 2048
"""Under this many elements, NumPy has finished before a kernel's arguments are packed."""

_WORTH_SCHEDULING = 2**16  # elements of a reduction's operand
_NUMPY_PASSES = 100  # to give the same bits as one of the transcendental kernels

Signature: TypeAlias = tuple[Elementwise, tuple[DType, ...], DType]

_HALVES = (DType.FLOAT16, DType.BFLOAT16)
_TRANSCENDENTAL: frozenset[Signature] = frozenset(
    (Elementwise(name), (dtype,), dtype)
    for name in ("exp", "log", "tanh", "erf")
    for dtype in (DType.FLOAT32, *_HALVES)
) | {(Elementwise.ERF, (DType.FLOAT64,), DType.FLOAT64)}
_ELEMENTWISE: frozenset[Signature] = _TRANSCENDENTAL.union(
    ((Elementwise.SELECT, (DType.BOOL, dtype, dtype), dtype) for dtype in DType),
    ((Elementwise.ADD, (dtype, dtype), dtype) for dtype in DType if dtype is not DType.BOOL),
    ((Elementwise.MULTIPLY, (half, half), half) for half in _HALVES),
    ((Elementwise.CAST, (half,), DType.FLOAT32) for half in _HALVES),
    ((Elementwise.CAST, (DType.FLOAT32,), half) for half in _HALVES),
)
"""The elementwise primitives that have a common kernel, for contiguous operands of one shape."""

# Shapes and axes that between them take each of the usual schedules.
_ROWS, _COLUMNS = ((64, 1024), 1), ((64, 1024), 0)
_SUMS = (_ROWS, _COLUMNS, ((64, 64), 0), ((64, 16), 0), ((1024, 3), 0), ((1024, 3), 1))


def common_specs(target: Target) -> Iterator[Spec]:
    def input_of(shape: Shape, dtype: DType = DType.FLOAT32) -> Value:
        return Value(Structural.INPUT, (), dtype, shape)

    reductions = [
        *(prim.reduced("add", input_of(shape), (axis,)) for shape, axis in _SUMS),
        *(prim.reduced("add", input_of(shape, DType.FLOAT64), (axis,)) for shape, axis in (_ROWS, _COLUMNS)),
        *(prim.reduced("maximum", input_of(shape), (axis,)) for shape, axis in (_ROWS, _COLUMNS)),
    ]
    others = [prim.arg_reduce("argmax", input_of(_ROWS[0]), 1, keepdims=True), prim.scan("add", input_of(_ROWS[0]), 1)]
    scheduled = [_dense(signature, target) for signature in sorted(_ELEMENTWISE)]
    for value in (*map(summation.in_order, reductions), *others):
        (x,) = value.operands
        scheduled.append(Scheduled.of(_alone(value), [row_major(x.shape, x.dtype.itemsize)], target))
    return (each.spec for each in scheduled if each)


class Primitives:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._launch = lru_cache(256)(self._launch_for)
        self._along_axes: dict[tuple[object, ...], Fused] = {}

    def function(self, value: Value) -> Callable[..., Array]:
        in_numpy = reference.function(value, TRUSTED)
        signature = (value.primitive, tuple(operand.dtype for operand in value.operands), value.dtype)
        if signature in _TRANSCENDENTAL:
            return partial(self._elementwise, signature, value.shape, in_numpy)
        if signature in _ELEMENTWISE and value.size >= SMALL:
            is_dense = all(operand.size == value.size for operand in value.operands)
            if is_dense or value.dtype.is_half or value.primitive is Elementwise.SELECT:
                return partial(self._elementwise, signature, value.shape, in_numpy)
        if value.primitive in ALONG_AXES and value.operands[0].size >= _WORTH_SCHEDULING:
            key = (*signature, value.operands[0].shape, *value.params.items())
            if (fused := self._along_axes.get(key)) is None:
                self._along_axes = self._along_axes if len(self._along_axes) < 256 else {}
                fused = self._along_axes[key] = Fused(_alone(value), self._runtime._replace(waits=False))
            return lambda x: (fused.run(x) or [in_numpy(x)])[0]
        return in_numpy

    def _elementwise(
        self, signature: Signature, shape: Shape, in_numpy: Callable[..., Array], *operands: Array
    ) -> Array:
        try:
            launch = self._launch(signature, prod(shape))
        except LookupError:
            return in_numpy(*operands)
        out = buffers.empty(shape, signature[2].numpy)
        stretched = (each if each.shape == shape else np.broadcast_to(each, shape) for each in operands)
        launch(*map(np.ascontiguousarray, stretched), out)
        return out

    def _launch_for(self, signature: Signature, size: int) -> Launch:
        """It raises, so that nothing is cached, if the kernel is not ready."""
        scheduled = _dense(signature, self._runtime.kernels.target)
        work = _NUMPY_PASSES * size if signature in _TRANSCENDENTAL else 0
        if not scheduled or not (loaded := self._runtime.load(scheduled.spec, work, is_common=True)):
            raise LookupError
        layout = scheduled.schedule.layout
        layout = layout._replace(kept=[layout.kept[0], layout.kept[1]._replace(size=size)])
        return launch_of(loaded, scheduled.schedule._replace(layout=layout), 0)


def _alone(value: Value) -> Step:
    """A step that is one primitive, on inputs like the value's operands."""
    operands = tuple(Value(Structural.INPUT, (), each.dtype, each.shape) for each in value.operands)
    result = replace(value, operands=operands)
    (step,) = fuse([*operands, result], [result])
    return step


@cache
def _dense(signature: Signature, target: Target) -> Scheduled | None:
    (primitive, sources, result), shape = signature, (_WORTH_SCHEDULING,)
    operands = tuple(Value(Structural.INPUT, (), dtype, shape) for dtype in sources)
    step = _alone(Value(primitive, operands, result, shape))
    return Scheduled.of(step, [(dtype.itemsize,) for dtype in sources], target)
