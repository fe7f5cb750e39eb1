"""Writes docs/ops.md and docs/operators.md from the ops' declarations. Run it with `make docs`."""

from collections.abc import Iterable
from pathlib import Path

from tensorops.ops import catalogue, descriptions
from tensorops.ops.dialects import DIALECTS
from tensorops.ops.importers import tflite, tosa
from tensorops.ops.importers.onnx.support import LOOPS
from tensorops.schemas.dtypes import ANY, FLOATS, INTEGERS, NUMERIC
from tensorops.schemas.replies import AttrEntry, OpEntry, OperandEntry

INTRODUCTION = """# Ops

Generated from the declarations by `make docs`. `GET /v1/ops/{op}` gives the same entry, with an example.
[Dialects](dialects.md) compares the select and add families.

A name without a dialect is NumPy's. `?` marks an optional operand and `...` a variadic one. An operand in *italics*
decides the result's shape, so a dry run needs its data. Any operand may also be given among the attrs.
"""
LAST_BUILTIN = 158  # SIGN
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


def operators() -> str:
    def of_onnx(dialect: str) -> set[str]:
        return {op.unversioned_name.partition(".")[2] for op in catalogue.OPS.values() if op.dialect == dialect}

    def listed(title: str, running: Iterable[str], known: Iterable[str] = ()) -> str:
        missing = sorted({*known} - {*running, "UNKNOWN"})
        return f"## {title}\n\n{', '.join(sorted(running))}.\n" + f"\nMissing: {', '.join(missing)}.\n" * bool(missing)

    # The newest of TFLite's names come and go with the version of the package that has them.
    builtins = [name for number, name in tflite.schema.OPERATORS.items() if number <= LAST_BUILTIN]
    parts = [
        "# Operators\n",
        "What a model's file may use, by the format's own names. Generated from the catalogue by `make docs`.\n"
        "[Models](models.md) has the limits, and [Ops](ops.md) each one's dtypes and attributes.\n",
        listed("ONNX", of_onnx("onnx") | LOOPS.keys()),
        listed("ai.onnx.ml", of_onnx("onnxml")),
        listed("com.microsoft", of_onnx("ort")),
        listed("TFLite", [*filter(tflite.support.runs, builtins)], builtins),
        listed("TOSA", [*filter(tosa.support.runs, tosa.schema.OPS.values())], tosa.schema.OPS.values()),
    ]
    return "\n".join(parts)


PAGES = {"ops.md": page, "operators.md": operators}

if __name__ == "__main__":
    for name, write in PAGES.items():
        Path(__file__).with_name(name).write_text(write())
