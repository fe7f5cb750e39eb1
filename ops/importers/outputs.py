"""A file may list one tensor as several outputs, whereas each of a program's has a name of its own."""

from collections.abc import Container, Iterable
from itertools import count
from typing import Any

_LONGEST_STEM = 1000


def distinct_outputs(listed: Iterable[str], taken: Container[str]) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """Each output's tensor, by the output's name, and the nodes that copy those that are listed again."""
    outputs: dict[str, str] = {}
    copies, numbers = [], count(2)
    for tensor in listed:
        name = tensor
        while name in outputs or (name != tensor and name in taken):
            name = f"{tensor[:_LONGEST_STEM]} ({next(numbers)})"
        outputs[name] = tensor
        if name != tensor:
            copies.append({"name": name, "op": "onnx.Identity", "inputs": [tensor], "hidden": True})
    return outputs, copies
