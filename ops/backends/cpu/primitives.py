"""The quickest way to do one primitive by itself: NumPy's, unless a common kernel is much faster."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from math import inf, prod
from sys import maxsize
from typing import Any, TypeAlias

import numpy as np

from tensorops.ops import reference
from tensorops.ops.backends import Executable, StepFunction
from tensorops.ops.backends.cpu.compiler import Spec
from tensorops.ops.backends.cpu.launch import Runtime
from tensorops.ops.backends.cpu.tiers import Linker, Tiers
from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.functions import definition
from tensorops.ops.ir.primitives import ALONG_AXES, Elementwise, Structural
from tensorops.ops.ir.symbolic import Symbols
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import make_plan
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.tensors import Shape

SMALL = 2048
"""Under this many elements, NumPy has finished before a kernel's arguments are packed."""

_WORTH_SCHEDULING = 2**16  # elements of a reduction's operand
_WORTH_WAITING = 2**16  # elements of a function, which NumPy takes in dozens of passes
_UNLIMITED = TRUSTED.model_copy(update={"max_result_bytes": maxsize, "max_rank": 64})  # Its plan has been held to them.

Signature: TypeAlias = tuple[Elementwise, tuple[DType, ...], DType]

_HALVES = (DType.FLOAT16, DType.BFLOAT16)
_ELEMENTWISE: set[Signature] = {
    *(
        (Elementwise(name), (dtype,), dtype)
        for name in ("exp", "log", "tanh", "erf")
        for dtype in (DType.FLOAT32, *_HALVES)
    ),
    *((Elementwise.SELECT, (DType.BOOL, dtype, dtype), dtype) for dtype in DType),
    *((Elementwise.ADD, (dtype, dtype), dtype) for dtype in DType if dtype is not DType.BOOL),
    *((Elementwise.MULTIPLY, (half, half), half) for half in _HALVES),
    *((Elementwise.CAST, (half,), DType.FLOAT32) for half in _HALVES),
    *((Elementwise.CAST, (DType.FLOAT32,), half) for half in _HALVES),
}
"""Those whose kernel, for contiguous operands of one shape, is compiled ahead. Other functions' is when first used."""

# Shapes and axes that between them take each of the usual schedules.
_ROWS, _COLUMNS = ((64, 1024), 1), ((64, 1024), 0)
_SUMS = (_ROWS, _COLUMNS, ((64, 64), 0), ((64, 16), 0), ((1024, 3), 0), ((1024, 3), 1))


def common_specs(runtime: Runtime) -> Iterator[Spec]:
    def input_of(shape: Shape, dtype: DType = DType.FLOAT32) -> Value:
        return Value(Structural.INPUT, (), dtype, shape, {"name": 0})

    along_axes = [
        *(prim.reduced("add", input_of(shape), (axis,)) for shape, axis in _SUMS),
        *(prim.reduced("add", input_of(shape, DType.FLOAT64), (axis,)) for shape, axis in (_ROWS, _COLUMNS)),
        *(prim.reduced("maximum", input_of(shape), (axis,)) for shape, axis in (_ROWS, _COLUMNS)),
        prim.arg_reduce("argmax", input_of(_ROWS[0]), 1, keepdims=True),
        prim.scan("add", input_of(_ROWS[0]), 1),
    ]
    linkers = [Linker(make_plan([value], TRUSTED), runtime, _in_numpy) for value in along_axes]
    linkers += [_dense(runtime, signature)[0] for signature in sorted(_ELEMENTWISE)]
    return (spec for linker in linkers for spec in linker.specs)


class Primitives:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._dense, self._alone = runtime, cache(partial(_dense, runtime)), lru_cache(256)(self._tiers)

    def function(self, value: Value) -> Callable[..., Array]:
        in_numpy = reference.function(value, TRUSTED)
        signature: Any = (value.primitive, tuple(operand.dtype for operand in value.operands), value.dtype)
        is_large = signature in _ELEMENTWISE and value.size >= SMALL
        is_dense = all(operand.size == value.size for operand in value.operands)
        if (definition(value.primitive, value.dtype) and value.size > 1) or (
            is_large and (is_dense or value.dtype.is_half or value.primitive is Elementwise.SELECT)
        ):
            return partial(self._elementwise, signature, value.shape, in_numpy)
        if value.primitive is Structural.MATMUL or (
            value.primitive in ALONG_AXES and value.operands[0].size >= _WORTH_SCHEDULING
        ):
            forms = tuple((operand.dtype, operand.shape) for operand in value.operands)
            alone = self._alone(value.primitive, value.dtype, value.shape, forms, *value.params.items())
            return lambda *operands: alone(dict(enumerate(operands)))[0]
        return in_numpy

    def _elementwise(
        self, signature: Signature, shape: Shape, in_numpy: Callable[..., Array], *operands: Array
    ) -> Array:
        linker, bind_symbols = self._dense(signature)
        if prod(shape) >= _WORTH_WAITING and definition(signature[0], signature[2]):
            linker.link(0, inf)
        if not ((variables := bind_symbols(prod(shape))) and (executable := linker.bind(variables))):
            return in_numpy(*operands)
        stretched = (each if each.shape == shape else np.broadcast_to(each, shape) for each in operands)
        return executable({name: each.reshape(-1) for name, each in enumerate(stretched)})[0].reshape(shape)

    def _tiers(
        self, primitive: Structural, dtype: DType, shape: Shape, forms: tuple[Any, ...], *params: Any
    ) -> Executable:
        """A product waits for its kernel, since NumPy is slow at it in our order."""
        operands = tuple(
            Value(Structural.INPUT, (), form[0], form[1], {"name": number}) for number, form in enumerate(forms)
        )
        plan, is_product = (
            make_plan([Value(primitive, operands, dtype, shape, dict(params))], _UNLIMITED),
            primitive is Structural.MATMUL,
        )
        linker = partial(Linker, plan, self._runtime, _in_numpy, is_common=is_product)
        return Tiers(plan, linker, partial(ReferenceBackend().compile, plan), inf if is_product else 0)


def _in_numpy(step: Step) -> StepFunction:
    return ReferenceBackend().implement(step, TRUSTED)


def _dense(runtime: Runtime, signature: Signature) -> tuple[Linker, Callable[[int], tuple[int, ...] | None]]:
    """For contiguous operands of any one size."""
    (primitive, sources, result), symbols = signature, Symbols([_WORTH_SCHEDULING], [0])
    shape = tuple(symbols.sizes)
    operands = tuple(Value(Structural.INPUT, (), dtype, shape, {"name": name}) for name, dtype in enumerate(sources))
    plan = make_plan([Value(primitive, operands, result, shape)], _UNLIMITED)
    return Linker(plan, runtime, _in_numpy, symbols=symbols, is_common=True), symbols.binder()
