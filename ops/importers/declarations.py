"""A file states each result's dtype and shape, and an op that gives another is not the operator that the file means."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from tensorops.ops.backends import Backend
from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.checking.checker import check
from tensorops.ops.checking.dry_runs import GUESSES, MAY_DEPEND_ON_SIZES
from tensorops.ops.checking.oracles import NeedsData, NotWithoutRunning, StaticOracle
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.calls import graph_of
from tensorops.ops.graphs.graph import Call, Graph, Name, Node, Output
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value
from tensorops.ops.op import Role
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import OutputMismatch, RankMismatch
from tensorops.schemas.inputs import check_shape, read_input
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import quote
from tensorops.schemas.requests import GraphSpec
from tensorops.schemas.tensors import UNKNOWN, Shape, Tensor, show


class Declaration(NamedTuple):
    dtype: DType
    shape: Shape | None
    """A free size is `UNKNOWN`. There is none if the rank is left open."""


_Known: TypeAlias = Tensor | Declaration
"""A constant has its data, which may decide a shape."""


def require_as_declared(definition: Mapping[str, Any], declared: Mapping[str, Declaration], limits: Limits) -> None:
    """Checks each node alone, so that one whose shape cannot be told hides none after it. Nothing is computed."""
    limits = limits.model_copy(update={"max_nodes": max(limits.max_nodes, limits.max_program_nodes)})
    for name in definition["inputs"]:
        check_shape(_sized(declared[name], 1).shape, limits)
    spec = GraphSpec(nodes=definition["nodes"], outputs=definition["outputs"])
    graph, inline = graph_of(spec, list(definition["inputs"]), partial(read_input, limits=limits), limits)
    known: dict[Name, _Known] = {name: declared[name] for name in definition["inputs"]}
    known |= {name: each for name, each in inline.items() if isinstance(each, Tensor)}
    lower = partial(_lower, Devices(EngineSettings.model_construct(), backend := ReferenceBackend()), backend, limits)
    named = {node["name"]: node.get("outputs") for node in definition["nodes"]}
    names = {output[:2]: name for name, output in graph.tensors.items() if name in declared}
    for node in graph.nodes:
        edges = (edge._replace(source=names.get(edge[2:], edge.source), result=None) for edge in node.edges)
        node = node._replace(edges=tuple(edges))
        operands = {edge.source: known[edge.source] for edge in node.edges}
        results = cache(partial(lower, node, len(own := named[node.name] or [node.name]), operands))
        for place, name in enumerate(own):
            stated = declared[str(name)]
            found = _infer(node, operands, stated, results, place)
            if not _fits(found, stated):
                with node.context:
                    raise OutputMismatch(
                        f"the model declares {quote(str(name))} as {_show(stated)}, but it is {_show(found)}"
                    )
            known[name] = found if isinstance(found, Tensor) else _merged(found, stated)


def _infer(
    node: Node, operands: Mapping[Name, _Known], stated: Declaration, results: Callable[[int], list[Value]], place: int
) -> _Known:
    """One of the node's results. A size that changes with the guess for the free ones is free too."""
    is_ranked = all(each.shape is not None for each in operands.values())
    is_free = any(each.shape is None or UNKNOWN in each.shape for each in operands.values())
    excused = [*MAY_DEPEND_ON_SIZES] * is_free + [RankMismatch] * (not is_ranked)
    found = None
    for guess in GUESSES if is_free else GUESSES[:1]:
        with contextlib.suppress(NeedsData, NotWithoutRunning, *excused):
            value = results(guess)[place]
            if value.primitive is Structural.INPUT and isinstance(same := operands[value.params["name"]], Tensor):
                return same
            shape = _common(found.shape if found else value.shape, value.shape) if is_ranked else None
            found = Declaration(value.dtype, shape)
            if stated.shape is not None and _fits(found, stated):
                break
    if found:
        return found
    # Most ops whose shapes depend on an operand's values keep their input's dtype.
    dtypes = [operands[edge.source].dtype for edge in node.edges if edge.operand.role is not Role.CONSTANT]
    keeps_none = not dtypes or "output_type" in node.attrs or (place > 0 and node.op.outputs)
    return Declaration(stated.dtype if stated.dtype in dtypes or keeps_none else dtypes[0], None)


def _lower(
    devices: Devices, backend: Backend, limits: Limits, node: Node, count: int, known: Mapping[Name, _Known], guess: int
) -> list[Value]:
    """Its first results."""
    outputs = tuple(Output(node.name, node.op.result_name(place), str(place)) for place in range(count))
    call = Call(Graph((node,), outputs, None), {name: _sized(each, guess) for name, each in known.items()})
    return [result.value for result in check(call, devices, limits, StaticOracle(call.arrays, backend, limits))]


def _merged(found: Declaration, stated: Declaration) -> Declaration:
    if found.shape is None or stated.shape is None:
        return stated if found.shape is None else found
    return Declaration(found.dtype, _common(found.shape, stated.shape))


def _sized(known: _Known, guess: int) -> Tensor:
    if isinstance(known, Tensor):
        return known
    shape = (UNKNOWN,) if known.shape is None else known.shape
    return Tensor(known.dtype, tuple(guess if size == UNKNOWN else size for size in shape))


def _common(a: Shape | None, b: Shape) -> Shape | None:
    if a is None or len(a) != len(b):
        return None
    return tuple(size if size == other else UNKNOWN for size, other in zip(a, b, strict=True))


def _fits(a: _Known, b: Declaration) -> bool:
    if a.dtype is not b.dtype or a.shape is None or b.shape is None:
        return a.dtype is b.dtype
    pairs = zip(a.shape, b.shape, strict=False)
    return len(a.shape) == len(b.shape) and all(size == other or UNKNOWN in (size, other) for size, other in pairs)


def _show(declaration: _Known) -> str:
    return str(declaration.dtype) if declaration.shape is None else f"{declaration.dtype} {show(declaration.shape)}"
