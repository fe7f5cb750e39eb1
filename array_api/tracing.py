"""What a client's graphs start from: resident tensors, and the inputs of a function that becomes a program."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorops.array_api.array_object import Array
from tensorops.array_api.graph import LOCK, Node, Parameter, Resident, Service, node_of, service_of, walk
from tensorops.array_api.memory import ResidentMemory
from tensorops.array_api.residents import Handle, form_of, is_tracing, version_of
from tensorops.array_api.writing import passing_on, tensor_of, write
from tensorops.schemas.errors import ArityMismatch, InvalidGraph, InvalidRequest, InvalidTensor, ShapeMismatch
from tensorops.schemas.inputs import placement_of
from tensorops.schemas.messages import about, listing, quote, validate
from tensorops.schemas.python import as_operand
from tensorops.schemas.requests import DeclaredInput
from tensorops.schemas.tensors import UNKNOWN, Shape, Tensor, has_shape, show

_EXAMPLE = '{"dtype": "float32", "shape": [None]}'


def resident(service: Service, name: str, entry: Mapping[str, Any], shape: Sequence[int | None] | None) -> Array:
    """The array for a resident tensor that is described so. In `shape`, `None` leaves a size free."""
    own = form_of(entry)
    stated = own if shape is None else own._replace(shape=_with_unknowns(shape))
    if not has_shape(own, stated.shape):
        raise ShapeMismatch(f"{quote(name)} has shape {show(own.shape)}, not {show(stated.shape)}")
    return Array.over(ResidentMemory(Handle(service, name, stated, entry["version"])), Node(stated))


def definition_of(function: Callable[..., Any], inputs: Mapping[str, Any] | None, service: Service) -> dict[str, Any]:
    """Call a function once on stand-ins for its inputs, and write what it computes as a program."""
    if not isinstance(inputs, Mapping):
        raise InvalidRequest(f'a function needs its inputs declared, as in inputs={{"x": {_EXAMPLE}}}')
    declared = {name: as_operand(given) for name, given in inputs.items()}
    parameters = {name: _parameter(name, given) for name, given in declared.items()}
    token = is_tracing.set(True)
    try:
        results = _by_name(_called(function, {name: Array(node) for name, node in parameters.items()}))
    finally:
        is_tracing.reset(token)
    service_of(list(results.values()), service)
    constants: list[dict[str, Any]] = []

    def name_leaf(leaf: Node) -> str:
        if isinstance(leaf.source, Resident) and not leaf.source.readers:
            raise InvalidGraph(
                "the function uses an array that is in a temporary tensor; keep it with store_array first"
            )
        if not isinstance(leaf.source, Parameter):
            tensor = tensor_of(leaf, None if leaf.is_traced else version_of(leaf))
            constants.append(passing_on(name := f"%c{len(constants)}", tensor) | {"hidden": True})
            return name
        if parameters.get(leaf.source.name) is not leaf:
            raise InvalidGraph(f"the function uses {quote(leaf.source.name)}, an input of another traced function")
        return leaf.source.name

    with LOCK:
        nodes, names = write(walk(list(results.values())), name_leaf)
    outputs = [passing_on(output, names[node]) for output, node in results.items() if output != names[node]]
    return {"inputs": declared, "nodes": [*constants, *nodes, *outputs], "outputs": list(results)}


def _parameter(name: str, given: Any) -> Node:
    with about(f"input {quote(name)}", "inputs", name):
        declared = validate(DeclaredInput, given if isinstance(given, dict) else {}, InvalidTensor)
        if declared.dtype is None or declared.shape is None:
            raise InvalidTensor(f"tracing needs its dtype and shape, with None for a free size, as in {_EXAMPLE}")
        placement = placement_of(declared.device, declared.tile_set)
    return Node(Tensor(declared.dtype, _with_unknowns(declared.shape), placement), Parameter(name), is_traced=True)


def _called(function: Callable[..., Any], arrays: Mapping[str, Array]) -> Any:
    """Inputs go to the parameters of their names, or if none has such a name, in order."""
    if isinstance(function, np.ufunc):
        return function(*arrays.values())
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    by_name = any(each.name in arrays and each.kind is not each.POSITIONAL_ONLY for each in parameters) or all(
        each.kind is each.VAR_KEYWORD for each in parameters
    )
    try:
        bound = signature.bind(**arrays) if by_name else signature.bind(*arrays.values())
    except TypeError as reason:
        raise ArityMismatch(f"the function cannot take the inputs {listing(map(quote, arrays))}: {reason}") from None
    return function(*bound.args, **bound.kwargs)


def _by_name(returned: Any) -> dict[str, Node]:
    if isinstance(returned, Mapping):
        named = dict(returned)
    elif isinstance(returned, tuple | list):
        names = getattr(returned, "_fields", None) or [f"output_{place}" for place in range(len(returned))]
        named = dict(zip(names, returned, strict=True))
    else:
        named = {"output": returned}
    if not named or any(result is None for result in named.values()):
        raise InvalidGraph("the function must return an array, or a tuple or a dict of arrays")
    return {name: node_of(result) for name, result in named.items()}


def _with_unknowns(shape: Sequence[int | None]) -> Shape:
    return tuple(UNKNOWN if size is None else size for size in shape)
