"""What Numba has no syntax for: raw pointers, 16-bit floats and explicit vectors. The IR suits any 64-bit target."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic as numba_intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
VECTOR_BYTES = 32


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
def call_loop(builder: Any, function: Any, frame: Any, size: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [frame.type, I64, I64, I64])
    builder.call(_at(builder, function, signature), [frame, I64(0), size, I64(0)])


@intrinsic(types.void)
def store_repeated(builder: Any, address: Any, value: Any) -> None:
    """Fill `VECTOR_BYTES` with copies of an integer."""
    vector = _splat(builder, value, 8 * VECTOR_BYTES // value.type.width)
    builder.store(vector, _at(builder, address, vector.type), align=1)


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


@intrinsic(types.int64)
def count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@intrinsic(types.float32)
def from_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@intrinsic(types.uint16)
def to_float16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)


@intrinsic(types.float32)
def from_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), ir.FloatType())


@intrinsic(types.uint16)
def to_bfloat16(builder: Any, value: Any) -> Any:
    """Round to nearest even. A NaN keeps only its sign, as in ml_dtypes."""
    bits = builder.bitcast(value, I32)
    upper = builder.lshr(bits, I32(16))
    rounded = builder.lshr(builder.add(bits, builder.add(builder.and_(upper, I32(1)), I32(0x7FFF))), I32(16))
    nan = builder.or_(builder.and_(upper, I32(0x8000)), I32(0x7FC0))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), nan, rounded), I16)
