"""Further names for a program's tensors, such as those of a TFLite signature."""

from collections.abc import Collection, Mapping
from typing import Any

from tensorops.ops.graphs.graph import Graph
from tensorops.schemas.errors import InvalidGraph, InvalidRequest
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.requests import AliasSpec


class Aliases:
    """A name that is one tensor's own and another's alias is refused. `tensor:NAME` and `alias:NAME` are not."""

    def __init__(self, targets: Mapping[str, str], names: Collection[str]) -> None:
        """`names` are those of all the tensors that could be meant, and `targets` has one of them for each alias."""
        self._names = frozenset(names)
        self._by_target: dict[str, list[str]] = {}
        self.targets: dict[str, str] = {}
        for alias, name in targets.items():
            if type(name) is not str or name not in self._names:
                raise InvalidGraph(
                    f"the alias {quote(alias)} must be for one of the program's tensors, by name", ("aliases",)
                )
            if alias != name:
                self._by_target.setdefault(name, []).append(alias)
                self.targets[alias] = name
        for alias in self.targets.keys() & self._names:
            self.targets.setdefault(f"tensor:{alias}", alias)
            self.targets.setdefault(f"alias:{alias}", targets[alias])

    def of(self, name: str) -> list[str]:
        return self._by_target.get(name, [])

    def is_ambiguous(self, name: str) -> bool:
        return name in self.targets and name in self._names

    def unambiguous(self, name: str) -> str:
        """A spelling of a tensor's own name that means no other."""
        return f"tensor:{name}" if self.is_ambiguous(name) else name

    def resolve(self, name: str) -> str:
        """The tensor's own name. One that is no alias stays as it is."""
        if self.is_ambiguous(name):
            raise InvalidRequest(
                f"{quote(name)} is one tensor's own name, and also an alias of {quote(self.targets[name])}; "
                f"write {quote(f'tensor:{name}')} or {quote(f'alias:{name}')}"
            )
        return self.targets.get(name, name)

    def resolve_keys(self, given: dict[str, Any]) -> dict[str, Any]:
        """No tensor is given twice, which settles an ambiguous name if another key takes one of its two meanings."""
        if not self.targets:
            return given
        taken = {self.resolve(name) for name in given if not self.is_ambiguous(name)}
        resolved: dict[str, Any] = {}
        for name, value in given.items():
            left = {name, self.targets[name]} - taken if self.is_ambiguous(name) else set()
            if (own := left.pop() if len(left) == 1 else self.resolve(name)) in resolved:
                raise InvalidRequest(f"{quote(own)} is given twice, under two of its names")
            resolved[own] = value
        return resolved


def with_aliases(
    graph: Graph, spec: AliasSpec, inputs: Collection[str], limits: Limits
) -> tuple[Graph, Aliases, Aliases]:
    """The graph, whose tensors can then be asked for by alias; the inputs' aliases; and those of all its tensors."""
    limits.enforce_program_nodes(len(spec.inputs) + len(spec.outputs))
    of_inputs, tensors = Aliases(spec.inputs, inputs), graph.tensors
    # Where a result is asked for, a result's name comes before an input's alias.
    spare = {
        alias: name
        for alias, name in spec.inputs.items()
        if name in tensors and (alias in inputs or alias not in tensors)
    }
    of_tensors = Aliases(spare | spec.outputs, tensors)
    further = {alias: tensors[name]._replace(name=alias) for alias, name in of_tensors.targets.items()}
    return graph._replace(tensors={**further, **tensors}), of_inputs, of_tensors
