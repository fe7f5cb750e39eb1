"""The elementwise primitives on registers. There is no fast math, and each rounds to its dtype, as the reference does.

A register holds a bool as an `i1`, a float16 as its bits, and a bfloat16 as the float32 of the same value.
"""

import operator
import struct
from collections.abc import Callable
from math import inf

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.target import IS_X86, Target
from tensorops.ops.ir.functions import Definition, definition
from tensorops.ops.ir.primitives import PREDICATES, Elementwise
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.kernel import Literal
from tensorops.schemas.dtypes import DType

_DIVISIONS = (Elementwise.FLOOR_DIVIDE, Elementwise.REMAINDER, Elementwise.FMOD)


class _Widened(Register):
    """A vector of int64 that came from int32, with its even and its odd lanes apart as well.

    x86 multiplies those where they lie, so on the way back to int32 nothing has to cross the vector. Whichever form
    goes unused is dead code.
    """

    __slots__ = ("halves",)

    def __init__(self, whole: Register, halves: list[Register]) -> None:
        super().__init__(whole.f, whole.text, whole.kind, whole.lanes)
        self.halves = halves


def can_compile(primitive: Elementwise, source: DType, result: DType, target: Target) -> bool:
    if primitive is Elementwise.SELECT or (primitive is Elementwise.CAST and source is result):
        return True
    if DType.FLOAT16 in (source, result) and not target.has_float16:
        return False
    if primitive is Elementwise.CAST and result.is_half:  # Kernels go through float32, which must not round.
        return source.bits <= 16 or source is DType.FLOAT32
    return source.is_float or primitive is not Elementwise.POWER


def stored_kind(dtype: DType) -> str:
    return {DType.FLOAT32: "float", DType.FLOAT64: "double"}.get(dtype, f"i{dtype.bits}")


def from_memory(x: Register, dtype: DType) -> Register:
    if dtype is DType.BFLOAT16:
        if _shuffles_words(x):
            zeros = x.like(0).splat(x.lanes)
            return zeros.shuffle([lane + half for lane in range(x.lanes) for half in (0, x.lanes)], x).view("float")
        return (x.resize("i32") << 16).view("float")
    return x.ne(0) if dtype is DType.BOOL else x


def to_memory(x: Register, dtype: DType) -> Register:
    if dtype is DType.BFLOAT16:
        if _shuffles_words(x):
            return x.view("i16").shuffle(range(1, 2 * x.lanes, 2))
        return x.view("i32").binary("lshr", 16).resize("i16")
    return x.resize("i8") if dtype is DType.BOOL else x


def _shuffles_words(x: Register) -> bool:
    """AVX-512 moves 16-bit lanes anywhere in one instruction, where a conversion and a shift take two or three."""
    return x.lanes > 1 and x.f.target.has("avx512bw")


def apply(primitive: Elementwise, source: DType, result: DType, *operands: Register) -> Register:
    """`source` is the dtype of the last operand."""
    x = operands[0]
    if defined := definition(primitive, source):
        return _by_definition(defined, *operands)
    if primitive is Elementwise.SELECT:
        return x.select(*operands[1:])
    if primitive is Elementwise.CAST:
        return cast(x, source, result)
    if primitive is Elementwise.BITCAST:
        return from_memory(to_memory(x, source).view(stored_kind(result)), result)
    if not source.is_float:
        whole = _on_integers(primitive, source.is_signed, *operands)
        if whole.kind != "i64" or {type(each) for each in operands if each.lanes > 1} != {_Widened}:
            return whole
        halves = zip(*(each.halves if isinstance(each, _Widened) else [each] * 2 for each in operands), strict=True)
        return _Widened(whole, [_on_integers(primitive, source.is_signed, *half) for half in halves])
    if primitive in _ON_SIGN_BITS:
        bits = [operand.view(f"i{x.bits}") for operand in operands]
        changed = _ON_SIGN_BITS[primitive](2 ** (x.bits - 1), *bits)
        return changed if primitive in PREDICATES else changed.view(x.kind)
    if source is DType.FLOAT16 and primitive in (Elementwise.MAXIMUM, Elementwise.MINIMUM):
        # Of two zeros, NumPy's float16 loops keep the first and its wider ones the second.
        a, b = (widened(operand, source) for operand in operands)
        return ((a >= b if primitive is Elementwise.MAXIMUM else a <= b) | a.ne(a)).select(*operands)
    if source is DType.FLOAT16 and primitive is Elementwise.ADD:  # A vector holds twice as many bits as floats.
        addend = ((x & 0x7FFF) > 0x7C00).select(0, operands[1])
        return _narrowed(widened(x, source) + widened(addend, source), result)
    wide = _ON_FLOATS[primitive](*(widened(operand, source) for operand in operands))
    return _narrowed(wide, result)


def _by_definition(defined: Definition, *operands: Register) -> Register:
    """Rare arguments are taken a lane at a time, which keeps the code small."""
    f = operands[0].f

    def take_step(step: Value, *used: Register) -> Register:
        if not used:
            return literal(f, Literal.of(step))
        if step.primitive is Elementwise.ADD and used[0].is_float and not step.dtype.is_half:
            return used[0] + used[1]  # Either NaN will do.
        return apply(Elementwise(step.primitive), step.operands[-1].dtype, step.dtype, *used)

    usual, *is_rare = defined.expand(operands, take_step)
    if not defined.rare:
        return usual
    result = Variable(usual)
    with f.when(is_rare[0].reduce("or")):
        for lane in f.range(0, usual.lanes):
            with f.when(is_rare[0].lane(lane)):
                rare = _by_definition(defined.rare, *(each.lane(lane) for each in operands))
                result.value = f.iota(usual.lanes, "i32").eq(lane.resize("i32")).select(rare, result.value)
    return result.value


def literal(f: Function, number: Literal) -> Register:
    dtype, stored = number.dtype, number.bits.to_bytes(number.dtype.itemsize)
    if dtype.is_float and not dtype.is_half:
        return f.constant(struct.unpack(">f" if dtype.bits == 32 else ">d", stored)[0], stored_kind(dtype))
    return from_memory(f.constant(number.bits, f"i{dtype.bits}"), dtype)


def widened(x: Register, dtype: DType) -> Register:
    return x.view("half").resize("float") if dtype is DType.FLOAT16 else x


def _narrowed(x: Register, dtype: DType) -> Register:
    if dtype is DType.FLOAT16:
        return x.resize("half").view("i16")
    if dtype is not DType.BFLOAT16:
        return x
    bits = x.view("i32")  # Round to nearest even. A NaN keeps only its sign, as in ml_dtypes.
    rounded = (bits + (((bits >> 16) & 1) + 0x7FFF)) & 0xFFFF_0000
    return x.ne(x).select((bits & 0x8000_0000) | 0x7FC0_0000, rounded).view("float")


def cast(x: Register, source: DType, target: DType) -> Register:
    if source is target:
        return x
    x, kind = widened(x, source), "float" if target.is_half else stored_kind(target)
    if target is DType.BOOL:
        return x.ne(0)
    if IS_X86 and (source, target) == (DType.INT32, DType.INT64) and not x.lanes % 4:
        odd = x.shuffle([lane | 1 for lane in range(x.lanes)])
        return _Widened(x.resize(kind, signed=True), [each.view(kind) << 32 >> 32 for each in (x, odd)])
    if isinstance(x, _Widened) and target is DType.INT32:
        even, odd = (half.view(kind) for half in x.halves)
        return even.shuffle([lane + half for lane in range(0, x.lanes, 2) for half in (0, x.lanes)], odd)
    if not target.is_float:
        return _truncated(x, target) if source.is_float else x.resize(kind, signed=source.is_signed)
    return _narrowed(
        x.resize(kind) if source.is_float else x.convert("sitofp" if source.is_signed else "uitofp", kind), target
    )


def _truncated(x: Register, target: DType) -> Register:
    """Out of range the conversion is undefined in LLVM, so the reference's rule is spelled out."""
    bits = 64 if target.bits == 64 or target is DType.UINT32 else 32
    edge = 2.0 ** (bits - 1)

    def toward_zero(y: Register) -> Register:
        return (y.intrinsic("fabs") < edge).select(y, -edge).convert("fptosi", f"i{bits}")

    if target is DType.UINT64:
        return (x >= edge).select(toward_zero(x - edge) ^ 2**63, toward_zero(x))
    return toward_zero(x).resize(stored_kind(target))


def _intrinsic(name: str) -> Callable[..., Register]:
    return lambda x, *others: x.intrinsic(name, *others)


_ON_SIGN_BITS: dict[Elementwise, Callable[..., Register]] = {
    Elementwise.NEGATIVE: lambda sign, x: x ^ sign,
    Elementwise.ABSOLUTE: lambda sign, x: x & sign - 1,
    Elementwise.COPYSIGN: lambda sign, a, b: (a & sign - 1) | (b & sign),
    Elementwise.SIGNBIT: lambda sign, x: x < 0,
}
_ON_NUMBERS: dict[Elementwise, Callable[..., Register]] = {
    Elementwise.SUBTRACT: operator.sub,
    Elementwise.MULTIPLY: operator.mul,
    Elementwise.EQUAL: Register.eq,
    Elementwise.NOT_EQUAL: Register.ne,
    Elementwise.ISNAN: lambda x: x.ne(x),
}
_ON_FLOATS: dict[Elementwise, Callable[..., Register]] = {
    **_ON_NUMBERS,
    Elementwise.ADD: lambda a, b: a + a.ne(a).select(0, b),  # of two NaNs the first, however LLVM orders them
    Elementwise.DIVIDE: operator.truediv,
    Elementwise.MAXIMUM: lambda a, b: a.ne(a).select(a, (a > b).select(a, b)),
    Elementwise.MINIMUM: lambda a, b: a.ne(a).select(a, (a < b).select(a, b)),
    Elementwise.SIGN: lambda x: (x > 0).select(1, (x < 0).select(-1, x.eq(0).select(0, x))),
    Elementwise.LESS: operator.lt,
    Elementwise.LESS_EQUAL: operator.le,
    Elementwise.ISINF: lambda x: x.intrinsic("fabs").eq(inf),
    Elementwise.FMOD: lambda a, b: a.binary("frem", b),
    **{Elementwise(name): _intrinsic(name) for name in ("fma", "floor", "ceil", "trunc", "rint", "sqrt")},
}
_ON_INTEGERS: dict[Elementwise, Callable[..., Register]] = {
    **_ON_NUMBERS,
    Elementwise.ADD: operator.add,
    Elementwise.NEGATIVE: lambda x: x.like(0) - x,
    Elementwise.BITWISE_AND: operator.and_,
    Elementwise.BITWISE_OR: operator.or_,
    Elementwise.BITWISE_XOR: operator.xor,
    Elementwise.INVERT: operator.invert,
    Elementwise.ISINF: lambda x: x.ne(x),
    # A shift past the width is undefined in LLVM. NumPy shifts everything out.
    Elementwise.LEFT_SHIFT: lambda a, b: b.compare("ult", a.bits).select(a << b, 0),
}


def _on_integers(primitive: Elementwise, is_signed: bool, a: Register, *rest: Register) -> Register:
    sign, b = "s" if is_signed else "u", rest[0] if rest else a
    match primitive:
        case Elementwise.LESS | Elementwise.LESS_EQUAL:
            return a.compare(f"{sign}l{'t' if primitive is Elementwise.LESS else 'e'}", b)
        case Elementwise.MAXIMUM | Elementwise.MINIMUM:
            return a.intrinsic(f"{sign}{primitive[:3]}", b)
        case Elementwise.ABSOLUTE:
            return a.max(a.like(0) - a) if is_signed else a
        case Elementwise.SIGN:
            return a.max(-1).min(1) if is_signed else a.intrinsic("umin", 1)
        case Elementwise.RIGHT_SHIFT if is_signed:
            return a >> b.intrinsic("umin", a.bits - 1)
        case Elementwise.RIGHT_SHIFT:
            return b.compare("ult", a.bits).select(a.binary("lshr", b), 0)
        case _ if primitive in _DIVISIONS:
            return _divided(primitive, is_signed, a, b)
    return _ON_INTEGERS[primitive](a, *rest)


def _divided(primitive: Elementwise, is_signed: bool, a: Register, b: Register) -> Register:
    """A divisor of 0 gives 0. It would trap, as would -1 under the lowest value, so 1 stands in for both."""
    divisor = (b.eq(0) | b.eq(-1) if is_signed else b.eq(0)).select(1, b)
    quotient = a.binary("sdiv" if is_signed else "udiv", divisor)
    rest = a - quotient * divisor
    if is_signed and primitive is not Elementwise.FMOD:
        rounded_up = rest.ne(0) & ((rest ^ b) < 0)
        quotient = b.eq(-1).select(a.like(0) - a, rounded_up.select(quotient - 1, quotient))
        rest = rounded_up.select(rest + b, rest)
    return b.eq(0).select(0, quotient) if primitive is Elementwise.FLOOR_DIVIDE else rest
