"""Runs a graph in one call, in process or on a service."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from tensorops.array_api.graph import Lazy, Node, Parameter, Service, node_of, service_of
from tensorops.array_api.refusals import catchable
from tensorops.array_api.writing import tensor_of, write
from tensorops.ops import local
from tensorops.schemas.dtypes import Array as Values
from tensorops.schemas.errors import InvalidGraph, InvalidRequest, LimitExceeded
from tensorops.schemas.messages import quote


class GraphRequest:
    """The body for `/v1/run` that computes some arrays."""

    def __init__(self, arrays: Sequence[Any], service: Service | None = None) -> None:
        results = [node_of(array) for array in arrays]
        service_of(results, service)
        self.inputs: dict[str, Any] = {}
        self.nodes, self._names = write(results, self._add_input)
        self.outputs = list(dict.fromkeys(self._names))

    def results(self, by_name: Mapping[str, Values]) -> tuple[Values, ...]:
        """An array of its own for each that was asked for."""
        left = dict(by_name)
        return tuple(left.pop(name) if name in left else by_name[name].copy() for name in self._names)

    def _add_input(self, leaf: Node) -> str:
        if isinstance(leaf.source, Parameter):
            refusal = InvalidGraph(
                f"this array depends on the program's input {quote(leaf.source.name)}, so it has no value while the "
                "function is traced; use xp.where(condition, a, b) in place of if, and keep it an array in place of "
                "bool(), float(), len() or np.asarray()"
            )
            raise catchable(refusal, builtin=TypeError)
        self.inputs[name := f"x{len(self.inputs)}"] = tensor_of(leaf)
        return name


def compute(*arrays: Any, client: Service | None = None) -> tuple[Values, ...]:
    """The values of several arrays, in one call, as a tuple of new NumPy arrays.

    It runs on `client`'s service, or on that of the arrays' resident tensors, or else in process.
    """
    if client is not None and not hasattr(client, "_address"):
        raise TypeError(f"client must be a tensorops.client.Client, not a {type(client).__name__}")
    nodes = [node_of(array) for array in arrays]
    service = service_of(nodes, client)
    if isinstance(service, AbstractAsyncContextManager):
        raise InvalidRequest("an AsyncClient cannot block for a result; use `await client.compute(...)`")
    if service is None and all(node.source is None for node in nodes):
        return tuple(node.form.values.copy() for node in nodes)
    try:
        if service is not None:
            return tuple(service.compute(*map(Lazy, nodes)))
        request = GraphRequest(nodes)
        return request.results(local.run_nodes(request.nodes, request.inputs, request.outputs))
    except LimitExceeded as error:
        if "MAX_NODES" not in error.detail:
            raise
        remedy = "compute a part of it first, and go on from xp.asarray(np.asarray(part))"
        raise LimitExceeded(f"{error.detail}; {remedy}") from None
