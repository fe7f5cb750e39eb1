"""Writes a graph as the `nodes` of a request."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorops.array_api.graph import Node, Resident, Step
from tensorops.schemas.tensors import UNKNOWN


def write(results: Sequence[Node], name_leaf: Callable[[Node], str]) -> tuple[list[dict[str, Any]], list[str]]:
    """The steps that the results need, operands first, and the results' names. `name_leaf` names any other node."""
    names: dict[Step | Node, str] = {}
    written: list[dict[str, Any]] = []

    def name_of(node: Node) -> str:
        if type(node.source) is not Step:
            return names[node]
        return names[node.source] if node.result == "output" else f"{names[node.source]}.{node.result}"

    stack: list[tuple[Step | None, Iterator[Any]]] = [(None, iter(results))]
    while stack:
        for node in stack[-1][1]:
            if type(node) is not Node:
                continue
            if type(node.source) is not Step:
                names[node] = names.get(node) or name_leaf(node)
            elif node.source not in names:
                stack.append((node.source, iter(node.source.operands)))
                break
        else:
            if step := stack.pop()[0]:
                names[step] = name = f"%{len(written)}"
                inputs = [name_of(each) if isinstance(each, Node) else each for each in step.operands]
                node = {"name": name, "op": step.op, "inputs": inputs}
                written.append({**node, "attrs": step.attrs} if step.attrs else node)
    return written, [name_of(node) for node in results]


def tensor_of(leaf: Node) -> Any:
    """A leaf's data, or a ref that holds a resident tensor to the dtype and shape that the graph was checked for."""
    if not isinstance(leaf.source, Resident):
        return leaf.form.values
    shape = {} if UNKNOWN in leaf.form.shape else {"shape": list(leaf.form.shape)}
    return {"ref": leaf.source.name, "dtype": leaf.form.dtype.value, **shape}
