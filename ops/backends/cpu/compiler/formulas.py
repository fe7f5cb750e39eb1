"""A formula as one loop over contiguous operands.

The loop has no branch: both sides of a choice are computed and one is kept, so it vectorises. There is
no fast math, and every instruction rounds to its dtype, so the bits are those of the reference back end.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorops.ops.backends.cpu.compiler import halves, intrinsics
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.planning.plan import Formula
from tensorops.schemas.dtypes import DType

# `a` and `b` are the operands, `bits` their width, and `T` their type.
_ANY_DTYPE = {
    Elementwise.ADD: "{a} + {b}",
    Elementwise.SUBTRACT: "{a} - {b}",
    Elementwise.MULTIPLY: "{a} * {b}",
    Elementwise.DIVIDE: "{a} / {b}",
    Elementwise.MAXIMUM: "choose(({a} > {b}) | ({a} != {a}), {a}, {b})",
    Elementwise.MINIMUM: "choose(({a} < {b}) | ({a} != {a}), {a}, {b})",
    Elementwise.NEGATIVE: "-{a}",
    Elementwise.ABSOLUTE: "abs({a})",
    Elementwise.FLOOR: "np.floor({a})",
    Elementwise.CEIL: "np.ceil({a})",
    Elementwise.TRUNC: "np.trunc({a})",
    Elementwise.RINT: "np.rint({a})",
    Elementwise.SQRT: "np.sqrt({a})",
    Elementwise.BITWISE_AND: "{a} & {b}",
    Elementwise.BITWISE_OR: "{a} | {b}",
    Elementwise.BITWISE_XOR: "{a} ^ {b}",
    Elementwise.INVERT: "~{a}",
    # A shift past the width is undefined in LLVM. NumPy shifts everything out.
    Elementwise.LEFT_SHIFT: "choose(np.uint64({b}) < np.uint64({bits}), {T}({a} << {b}), {T}(0))",
    Elementwise.RIGHT_SHIFT: "choose(np.uint64({b}) < np.uint64({bits}), {T}({a} >> {b}), {T}(-({a} < 0)))",
    Elementwise.EQUAL: "{a} == {b}",
    Elementwise.NOT_EQUAL: "{a} != {b}",
    Elementwise.LESS: "{a} < {b}",
    Elementwise.LESS_EQUAL: "{a} <= {b}",
    Elementwise.ISNAN: "{a} != {a}",
    Elementwise.ISINF: "abs({a}) == {T}(np.inf)",
}
_FLOAT = {
    **_ANY_DTYPE,
    Elementwise.ADD: "{a} + choose({a} != {a}, {T}(0), {b})",  # of two NaNs the first, however LLVM orders them
}
_FLOAT16 = {
    **_FLOAT,
    # Of two zeros, NumPy's float16 loops keep the first and its wider ones the second.
    Elementwise.MAXIMUM: "choose(({a} >= {b}) | ({a} != {a}), {a}, {b})",
    Elementwise.MINIMUM: "choose(({a} <= {b}) | ({a} != {a}), {a}, {b})",
}
_HALF_BITS = {Elementwise.NEGATIVE: "{a} ^ 0x8000", Elementwise.ABSOLUTE: "{a} & 0x7FFF"}


def loop_for(formula: Formula) -> Callable[..., None]:
    namespace: dict[str, Any] = {"np": np, **vars(intrinsics), **vars(halves)}
    exec(source_for(formula), namespace)  # The source is made of enum members and register numbers alone.
    loop: Callable[..., None] = namespace["loop"]
    return loop


def source_for(formula: Formula) -> str:
    """The frame holds the result's address, then each input's."""
    dtypes = formula.dtypes
    lines = ["def loop(frame, start, stop, scratch):", f"    out = pointer(frame[0], {_stored(dtypes[-1])})"]
    lines += [f"    in{n} = pointer(frame[{n + 1}], {_stored(dtype)})" for n, dtype in enumerate(formula.inputs)]
    if {*formula.inputs, dtypes[-1]} == {DType.BFLOAT16}:
        lines += _in_pairs(formula)
    loads = [f"in{n}[i]{' != 0' * (dtype is DType.BOOL)}" for n, dtype in enumerate(formula.inputs)]
    lines += [
        "    for i in range(start, stop):",
        *_element(formula, "r", loads),
        f"        out[i] = r{len(dtypes) - 1}",
    ]
    return "\n".join(lines)


def _in_pairs(formula: Formula) -> list[str]:
    """All but an odd last element. The halves of a 32-bit word become floats by a shift and a mask, with no shuffle."""
    words = [f"words{n}[i]" for n in range(len(formula.inputs) + 1)]
    last = len(formula.dtypes) - 1
    return [
        *(f"    words{n} = pointer(frame[{n}] + 2 * start, np.uint32)" for n in range(len(words))),
        "    for i in range((stop - start) // 2):",
        *_element(formula, "first", [f"np.uint16({word})" for word in words[1:]]),
        *_element(formula, "second", [f"np.uint16({word} >> 16)" for word in words[1:]]),
        f"        {words[0]} = paired(first{last}, second{last})",
        "    start = stop - (stop - start) % 2",
    ]


def _element(formula: Formula, register: str, loads: list[str]) -> list[str]:
    values = list(loads)
    for primitive, dtype, used in formula.instructions:
        values.append(_expression(primitive, [f"{register}{n}" for n in used], formula.dtypes[used[-1]], dtype))
    return [f"        {register}{n} = {value}" for n, value in enumerate(values)]


def _stored(dtype: DType) -> str:
    """Registers hold 16-bit floats as their bits too."""
    return "np.uint8" if dtype is DType.BOOL else "np.uint16" if dtype.is_half else f"np.{dtype}"


def _computed(dtype: DType) -> str:
    return "np.bool_" if dtype is DType.BOOL else "np.float32" if dtype.is_half else f"np.{dtype}"


def _expression(primitive: Elementwise, registers: list[str], source: DType, target: DType) -> str:
    if primitive is Elementwise.SELECT:
        return "choose({}, {}, {})".format(*registers)
    if primitive is Elementwise.CAST and source is target:
        return registers[0]
    if source.is_half and primitive in _HALF_BITS:
        return f"np.uint16({_HALF_BITS[primitive].format(a=registers[0])})"
    if source is DType.FLOAT16 and primitive is Elementwise.ADD:
        return "add_float16({}, {})".format(*registers)
    operands = [f"from_{source}({register})" if source.is_half else register for register in registers]
    if primitive is Elementwise.CAST:
        text = _cast(operands[0], source, target)
    else:
        templates = _FLOAT16 if source is DType.FLOAT16 else _FLOAT if source.is_float else _ANY_DTYPE
        text = templates[primitive].format(a=operands[0], b=operands[-1], T=_computed(source), bits=source.bits)
    text = f"{_computed(target)}({text})"
    return f"to_{target}({text})" if target.is_half else text


def _cast(x: str, source: DType, target: DType) -> str:
    if target is DType.BOOL:
        return f"{x} != {_computed(source)}(0)"
    if not (source.is_float and target.is_integer):
        return x
    # Out of range the conversion is undefined in LLVM, so the reference back end's rule is spelled out.
    bits = 64 if target.bits == 64 or target is DType.UINT32 else 32
    edge = f"{_computed(source)}({2.0 ** (bits - 1)})"

    def truncated(value: str) -> str:
        return f"np.int{bits}(choose(abs({value}) < {edge}, {value}, -{edge}))"

    if target is DType.UINT64:
        return f"choose({x} >= {edge}, {truncated(f'({x} - {edge})')} ^ (-1 << 63), {truncated(x)})"
    return truncated(x)
