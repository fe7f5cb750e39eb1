"""Writes a graph as the `nodes` of a request."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorops.array_api.graph import Node, Resident, Step
from tensorops.schemas.tensors import ANYWHERE, UNKNOWN


def write(graph: Sequence[Node], name_leaf: Callable[[Node], str]) -> tuple[list[dict[str, Any]], dict[Node, str]]:
    """The steps of a graph as `walk` gives it, and each node's name. `name_leaf` names one that has no step."""
    names: dict[Node, str] = {}
    written: dict[Step, dict[str, Any]] = {}
    for node in graph:
        if type(step := node.source) is not Step:
            names[node] = name_leaf(node)
            continue
        if step not in written:
            inputs = [names[each] if type(each) is Node else each for each in step.operands]
            attrs = {"attrs": step.attrs} if step.attrs else {}
            written[step] = {"name": f"%{len(written)}", "op": step.op, "inputs": inputs, **attrs}
        names[node] = written[step]["name"] + ("" if node.result == "output" else f".{node.result}")
    return list(written.values()), names


def passing_on(name: str, operand: Any) -> dict[str, Any]:
    return {"name": name, "op": "asarray", "inputs": [operand]}


def tensor_of(leaf: Node, version: int | None) -> Any:
    """A leaf's data, or a ref that holds a resident tensor to any version, and to the form that was checked."""
    form = leaf.form
    if isinstance(leaf.source, Resident):
        shape = [None if size == UNKNOWN else size for size in form.shape]
        stated = {} if version is None else {"version": version}
        return {"ref": leaf.source.name, "dtype": form.dtype.value, "shape": shape, **stated}
    if form.placement == ANYWHERE:
        return form.values
    return {"data": form.values, **{field: value for field, value in form.placement._asdict().items() if value}}
