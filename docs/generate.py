"""Writes docs/ops.md from the ops' declarations. Run it with `make docs`."""

from pathlib import Path

from tensorops.ops import catalogue, descriptions
from tensorops.ops.dialects import DIALECTS
from tensorops.schemas.dtypes import ANY, FLOATS, INTEGERS, NUMERIC
from tensorops.schemas.replies import AttrEntry, OpEntry, OperandEntry

PAGE = Path(__file__).with_name("ops.md")
INTRODUCTION = """# Ops

Generated from the declarations by `make docs`. `GET /v1/ops/{op}` gives the same entry, with an example.
[Dialects](dialects.md) compares the select and add families.

A name without a dialect is NumPy's. `?` marks an optional operand and `...` a variadic one. An operand in *italics*
decides the result's shape, so a dry run needs its data. Any operand may also be given among the attrs.
"""
GROUPS = {ANY: "any", NUMERIC: "numeric", FLOATS: "float", INTEGERS: "integer"}


def operand(entry: OperandEntry) -> str:
    name = f"*{entry['name']}*" if entry["decides_shape"] else entry["name"]
    dtypes = GROUPS.get(frozenset(entry["dtypes"])) or ", ".join(entry["dtypes"])
    return f"{name}{'?' * entry['optional']}{'...' * entry['variadic']} ({dtypes})"


def attr(entry: AttrEntry) -> str:
    default = "required" if entry["required"] else f"default {entry['default']}"
    return f"`{entry['name']}` ({entry['type']}; {default})"


def section(entry: OpEntry) -> str:
    facts = {
        "Operands": "; ".join(map(operand, entry["operands"])),
        "Attrs": ", ".join(map(attr, entry["attrs"])),
        "Dtypes": entry["dtypes"] if entry["operands"] else "",
        "Shapes": entry["shape_rule"] if catalogue.OPS[entry["name"]].shape else "",
        "Results": ", ".join(entry["outputs"]) if entry["outputs"] != ["output"] else "",
        "Notes": " ".join(entry["notes"]),
        "Evidence": entry["evidence"],
    }
    lines = "".join(f"- {label}: {text}\n" for label, text in facts.items() if text)
    return f"### {entry['name']}\n\n{entry['summary']}\n\n{lines}"


def page() -> str:
    parts = [INTRODUCTION]
    for dialect in DIALECTS:
        parts.append(f"## {dialect.name}\n")
        parts += [section(descriptions.describe(op)) for op in sorted(dialect.ops, key=lambda op: op.name)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
