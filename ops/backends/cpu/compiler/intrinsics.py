"""What Numba has no syntax for: raw pointers, atomics and explicit vectors. The IR suits any 64-bit target."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic as numba_intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
VECTOR_BYTES = 32
LINE_BYTES = 64


def inlined(function: Callable[..., Any]) -> Any:
    return njit(error_model="numpy", forceinline=True)(function)


def intrinsic(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from a kernel. With no `result` type, it has its last argument's."""

    def declare(emit: Callable[..., Any]) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emitted = emit(builder, *(builder.extract_value(values[0], i) for i in range(len(signature.args[0]))))
            return context.get_dummy_value() if result is types.void else emitted

        def typed(context: Any, *arguments: Any) -> Any:
            return (result or arguments[-1])(types.StarArgTuple.from_types(arguments)), codegen

        typed.__name__ = emit.__name__
        return numba_intrinsic(typed)

    return declare


def _pointer(context: Any, address: Any, kind: Any) -> Any:
    typed = types.CPointer(kind.instance_type)
    return typed(address, kind), lambda target, builder, _, values: builder.inttoptr(
        values[0], target.get_value_type(typed)
    )


pointer = numba_intrinsic(_pointer)
"""`pointer(address, np.float32)` can be indexed like an array."""


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(I32, lanes), None))


@intrinsic(None)
def choose(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional expression that is no branch. Both sides have one type."""
    return builder.select(condition, if_true, if_false)


@intrinsic(types.int64)
def address_of(builder: Any, typed: Any) -> Any:
    return builder.ptrtoint(typed, I64)


@intrinsic(types.void)
def call_kernel(builder: Any, kernel: Any, frame: Any, start: Any, stop: Any, scratch: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64, I64])
    builder.call(_at(builder, kernel, signature), [_at(builder, frame, I64), start, stop, scratch])


@intrinsic(types.int64)
def atomic_load(builder: Any, words: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(words, [index]), "seq_cst", 8)


@intrinsic(types.int64)
def atomic_add(builder: Any, words: Any, index: Any, value: Any) -> Any:
    """Gives the earlier value, as `atomic_swap` does."""
    return builder.atomic_rmw("add", builder.gep(words, [index]), value, "seq_cst")


@intrinsic(types.int64)
def atomic_swap(builder: Any, words: Any, index: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", builder.gep(words, [index]), value, "seq_cst")


@intrinsic(types.void)
def relax(builder: Any) -> None:
    """Leave the core's execution units to its other hardware thread for a moment."""
    hint = {"x86_64": "pause", "aarch64": "isb", "arm64": "isb"}.get(platform.machine(), "")
    builder.asm(ir.FunctionType(ir.VoidType(), []), hint, "", [], side_effect=True)


def _repeating(nbytes: int) -> Any:
    def store_repeated(builder: Any, address: Any, value: Any) -> None:
        vector = _splat(builder, value, 8 * nbytes // value.type.width)
        builder.store(vector, _at(builder, address, vector.type), align=1)

    return intrinsic(types.void)(store_repeated)


fill_vector, fill_half_vector = _repeating(VECTOR_BYTES), _repeating(VECTOR_BYTES // 2)
"""`fill_vector(address, value)` stores copies of an integer."""


@intrinsic(types.uint64)
def nonzero_bits(builder: Any, address: Any) -> Any:
    """One bit for each of 64 bytes, set where the byte is not zero."""
    chunk = builder.load(_at(builder, address, ir.VectorType(I8, 64)), align=1)
    return builder.bitcast(builder.icmp_unsigned("!=", chunk, ir.Constant(chunk.type, None)), I64)


@intrinsic(types.void)
def store_eight_plus(builder: Any, target: Any, source: Any, addend: Any) -> None:
    """Copy eight uint16, adding to each."""
    eight = builder.load(_at(builder, source, ir.VectorType(I16, 8)), align=1)
    builder.store(builder.add(eight, _splat(builder, addend, 8)), _at(builder, target, eight.type), align=1)


@intrinsic(types.void)
def stream_eight_plus(builder: Any, line: Any, source: Any, addend: Any) -> None:
    """Widen eight uint16 to int64, add to each, and write them over a whole cache line without reading it."""
    eight = builder.load(_at(builder, source, ir.VectorType(I16, 8)), align=1)
    sums = builder.add(builder.zext(eight, ir.VectorType(I64, 8)), _splat(builder, addend, 8))
    store = builder.store(sums, _at(builder, line, sums.type), align=LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@intrinsic(types.int64)
def count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)
