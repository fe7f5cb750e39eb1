"""Finding an op by name, and describing it from its declaration."""

import inspect
import re
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from tensorops.ops.comparing import departures
from tensorops.ops.dialects import DIALECTS
from tensorops.ops.op import Op, Operand, Role
from tensorops.schemas.dtypes import DType, in_order
from tensorops.schemas.errors import UnknownOp
from tensorops.schemas.messages import listing, quote, suggestion
from tensorops.schemas.replies import AttrEntry, OpEntry, OperandEntry

OPS: dict[str, Op] = {op.name: op for dialect in DIALECTS for op in dialect.ops}

_BY_SPELLING = {
    spelling: op for name, op in OPS.items() for spelling in (name, name.lower(), name.removeprefix("numpy."))
}

# NumPy's older names, for which the array API standard has others.
_STANDARD_NAMES = {
    "absolute": "abs",
    "concatenate": "concat",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "dot": "matmul",
    "invert": "bitwise_invert",
    "mod": "remainder",
    "power": "pow",
    "rint": "round",
    "transpose": "permute_dims",
}


def find(name: str) -> Op:
    """An op by its name in any letter case. A name without a dialect is NumPy's."""
    op = _BY_SPELLING.get(name) or _BY_SPELLING.get(name.lower())
    if op is not None:
        return op
    if "@" in name and (base := _BY_SPELLING.get(name.partition("@")[0].lower())):
        raise UnknownOp(f"there is no op {quote(name)}; its versions are {listing(op.name for op in versions(base))}")
    elsewhere = [_STANDARD_NAMES[name]] if name in _STANDARD_NAMES else []
    elsewhere += [known for known in OPS if known.lower().endswith(f".{name.lower()}")]
    nearest = f"; did you mean {listing(elsewhere, 'or')}?" if elsewhere else ""
    plain = (known.removeprefix("numpy.") if "." not in name else known for known in OPS)
    raise UnknownOp(f"there is no op {quote(name)}{nearest or suggestion(name, plain) or '; GET /v1/ops lists them'}")


def versions(op: Op) -> list[Op]:
    """The op, and those that hold the rules of its system's other versions."""
    return [other for other in OPS.values() if other.unversioned_name == op.unversioned_name]


@cache
def describe(op: Op) -> OpEntry:
    has_values = any(operand.role is Role.VALUE for operand in op.operands)
    return OpEntry(
        name=op.name,
        summary=_one_line(op.summary),
        operands=[
            OperandEntry(
                name=operand.name,
                dtypes=in_order(operand.dtypes),
                optional=operand.optional,
                variadic=operand.variadic,
                decides_shape=operand.role is Role.CONSTANT,
            )
            for operand in op.operands
        ],
        dtypes=_doc(op.dtype) if has_values else "As listed for each operand.",
        shape_rule=" ".join(map(_doc, op.shape)) or "Any shapes that the summary allows.",
        attrs=[
            AttrEntry(
                name=name,
                type=_type_name(TypeAdapter(field.annotation or Any).json_schema()),
                required=field.is_required(),
                default=None if field.is_required() else field.default,
            )
            for name, field in op.attrs.model_fields.items()
        ],
        outputs=["output_0", "output_1", "..."] if op.outputs is None else list(op.outputs),
        notes=[*op.notes, *(departure.text for departure in departures.of(op.name))],
        evidence=op.evidence,
        example={"inputs": _example_inputs(op), **op.example},
    )


def _doc(rule: Any) -> str:
    return _one_line(inspect.getdoc(rule) or "")


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def _type_name(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_type_name, schema["anyOf"]))
    if "$ref" in schema or schema.get("title") == "DType":
        return "dtype"
    if "enum" in schema:
        return " or ".join(f'"{choice}"' for choice in schema["enum"])
    return "list" if schema["type"] == "array" else str(schema["type"])


def _example_inputs(op: Op) -> list[Any]:
    """Small square tensors, which suit any op that does not bring its own."""
    wanted = [operand for operand in op.operands if op.all_or_none or not operand.optional]
    wanted += wanted[-1:] if wanted and wanted[-1].variadic else []
    return [_example_tensor(operand, position) for position, operand in enumerate(wanted)]


def _example_tensor(operand: Operand, position: int) -> dict[str, Any]:
    preferred = [DType.BOOL] * (operand.role is Role.CONTROL) + [DType.FLOAT32, DType.INT32]
    dtype = next(dtype for dtype in [*preferred, *DType] if dtype in operand.dtypes)
    if dtype is DType.BOOL:
        return {"dtype": "bool", "data": [[True, False], [position > 0, True]]}
    return {"dtype": dtype.value, "data": [[1 + position, 2], [3, 4 * (1 + position)]]}
