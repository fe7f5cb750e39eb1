"""An op's entry in the catalogue and the manual, made from its declaration."""

import inspect
import json
import re
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from tensorops.ops import catalogue
from tensorops.ops.comparing import departures
from tensorops.ops.op import Op, Role
from tensorops.schemas.dtypes import in_order
from tensorops.schemas.replies import AttrEntry, OpEntry, OperandEntry


@cache
def describe(op: Op) -> OpEntry:
    has_values = any(operand.role is Role.VALUE for operand in op.operands)
    return OpEntry(
        name=op.name,
        summary=_one_line(op.summary),
        operands=[
            OperandEntry(
                name=operand.name,
                dtypes=[dtype.value for dtype in in_order(operand.dtypes)],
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
                default=None if field.is_required() else to_jsonable_python(field.default),
            )
            for name, field in op.attrs.model_fields.items()
        ],
        outputs=["output_0", "output_1", "..."]
        if op.outputs is None
        else [*op.outputs, *(f"{name}?" for name in op.optional_outputs)],
        notes=[*op.notes, *(departure.text for departure in departures.of(op.name))],
        evidence=op.evidence,
        example=catalogue.example(op),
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
        return " or ".join(map(json.dumps, schema["enum"]))
    return "list" if schema["type"] == "array" else str(schema["type"])
