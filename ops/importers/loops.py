"""A model's loop, as a node of the op `loop`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any


def loop_node(
    count: str | None,
    body: Sequence[Mapping[str, Any]],
    carried: Iterable[tuple[str, str, str]],
    scanned: Mapping[str, str] = {},
    stack: Sequence[str] = (),
    condition: str | None = None,
) -> dict[str, Any]:
    """Its op, inputs and attrs. `carried` has each one's names outside, at the body's start, and at its end.

    `scanned` maps names inside to those outside. What else the body reads from outside becomes an operand, and so do
    the tensors that are written in it.
    """
    carried = list(carried)
    given: dict[str, Any] = {inner: outer for outer, inner, _ in carried} | dict(scanned)
    own = {name for node in body for name in (node["name"], *node.get("outputs", ()))}

    def lifted(part: Any) -> Any:
        if type(part) is dict and "data" in part:
            given[name := f"(tensor {len(given)})"] = part
            return name
        return part

    nodes = [
        {**node, "inputs": [*map(lifted, node["inputs"])]}
        | ({"attrs": {name: lifted(attr) for name, attr in node["attrs"].items()}} if node.get("attrs") else {})
        for node in body
    ]
    for name in (*_names_in(body), *(last for _, _, last in carried), *stack, condition):
        if name and name not in own:
            given.setdefault(name, name)
    attrs = {
        "body": {"inputs": list(given), "nodes": nodes},
        "carry": {inner: last for _, inner, last in carried},
        "scan": list(scanned),
        "stack": list(stack),
        "condition": condition,
    }
    return {"op": "loop", "inputs": [count, *given.values()], "attrs": attrs}


def _names_in(nodes: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    return (name for node in nodes for name in (*node["inputs"], node.get("when")) if type(name) is str)


def reads(nodes: Iterable[Mapping[str, Any]], name: str) -> bool:
    return name in _names_in(nodes)
