"""Programs and job items keep the meaning that they had when they were stored.

Each is stamped with its format. One without a stamp is of format 1 or 2, and is rewritten as it is read.
"""

from collections.abc import Callable
from typing import Any

from tensorops.ops.graphs import expression
from tensorops.ops.graphs.declared import is_bare
from tensorops.ops.graphs.graph import Graph
from tensorops.ops.graphs.outputs import unchecked_outputs
from tensorops.ops.programs import Program, inputs_of
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.requests import ProgramDefinition

_STAMP = {"format": 3}


def stamp(document: dict[str, Any]) -> dict[str, Any]:
    return document | _STAMP


def is_stamped(stored: dict[str, Any]) -> bool:
    return "format" in stored


def upgrade_definition(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.pop("format", None) or stored.get("expr") is None or not stored.get("outputs"):
        return stored
    names = inputs_of(ProgramDefinition.model_validate(stored), TRUSTED)
    return _spell_out_renames(stored, expression.parse(stored["expr"], tuple(names), TRUSTED).graph)


def upgrade_item(stored: dict[str, Any], program_named: Callable[[str], Program]) -> dict[str, Any]:
    if stored.pop("format", None):
        return stored
    item = {field: part if field == "outputs" else _read_raw(part) for field, part in stored.items()}
    if "program" in item:
        program = program_named(item["program"])
        inputs = program.by_name(item.get("inputs", {}))
        for name in inputs.keys() & program.quantization.keys():  # Bare floats stood for the stored integers.
            if is_bare(inputs[name]):
                inputs[name] = {"dtype": program.declared[name].dtype, "data": inputs[name]}
        return _spell_out_renames(item | {"inputs": inputs}, program.graph)
    if item.get("expr") is not None:
        return _spell_out_renames(item, expression.parse(item["expr"], tuple(item.get("inputs", ())), TRUSTED).graph)
    return _spell_out_renames(item, Graph((), (), None)) if "op" in item else item


def _read_raw(part: Any) -> Any:
    """A file was not decoded unless that was asked for, and its dimension names were ignored."""
    if type(part) is list and dict in map(type, part):
        return [*map(_read_raw, part)]
    if type(part) is not dict:
        return part
    if type(part.get("uri")) is str:
        return part | {"decode": bool(part.get("decode")), "dims": None}
    return {key: _read_raw(value) for key, value in part.items()}


def _spell_out_renames(document: dict[str, Any], graph: Graph) -> dict[str, Any]:
    """A `name` renamed the output at its position, unless it was that of another tensor."""
    own = [output.name for output in unchecked_outputs(graph._replace(selections=()))]
    given = document.get("outputs") or ()
    entries: list[dict[str, Any]] = [{"name": entry} if type(entry) is str else dict(entry) for entry in given]
    for position, entry in enumerate(entries):
        if entry.get("name") not in graph.tensors or [entry["name"]] == own[position : position + 1]:
            entry["as"] = entry.pop("name", None) or None
    return document | {"outputs": entries}
