"""A program: a graph with declared inputs, defined once and called many times."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeGuard

from tensorops.ops.checking.dynamic_shapes import NeedsData
from tensorops.ops.engine import MAY_DEPEND_ON_SIZES, Engine
from tensorops.ops.graphs import expression
from tensorops.ops.graphs.calls import Reader, graph_of, output_specs
from tensorops.ops.graphs.graph import Call, Graph, Name
from tensorops.ops.ir.value import constant
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import (
    ArityMismatch,
    DTypeMismatch,
    InvalidRequest,
    InvalidTensor,
    PlacementMismatch,
    RankMismatch,
    ShapeMismatch,
)
from tensorops.schemas.inputs import ResidentRef, placement_of, read_input
from tensorops.schemas.limits import KIB, Limits
from tensorops.schemas.messages import about, listing, quote, suggestion, validate
from tensorops.schemas.replies import Port
from tensorops.schemas.requests import DeclaredInput, ProgramDefinition, ProgramRequest, Quantization
from tensorops.schemas.tensors import ANYWHERE, UNKNOWN, Input, Placement, Scalar, Shape, Tensor, show

LARGEST_CONSTANT = 4 * KIB
"""Up to this size, a tensor that is written in a program is a part of its plans. A larger one is an input to them."""
_CONSTANT_OPS = ("onnx.Constant", "tosa.const", "tosa.const_shape")


class Program:
    def __init__(self, document: Any, limits: Limits) -> None:
        definition = validate(ProgramDefinition, document)
        limits.enforce_program_nodes(len(definition.nodes or ()))
        limits = limits.model_copy(update={"max_nodes": max(limits.max_nodes, limits.max_program_nodes)})
        read = partial(_read_or_defer, limits=limits)
        self.encoding = definition.encoding
        limits.enforce_program_nodes(len(definition.quantization))
        with about("quantization", "quantization"):
            self._quantization = {name: validate(Quantization, each) for name, each in definition.quantization.items()}
        self.declared: dict[str, DeclaredInput] = {}
        self.defaults: dict[Name, Input] = {}
        for name, given in _inputs_of(definition, limits).items():
            with about(f"input {quote(name)}", "inputs", name):
                if given is None or (type(given) is dict and not given.keys() & {"data", "b64", "ref", b"nd"}):
                    self.declared[name] = validate(DeclaredInput, given or {}, InvalidTensor)
                else:
                    default = self.defaults[name] = read(given)
                    self.declared[name] = DeclaredInput(
                        dtype=default.dtype if isinstance(default, Tensor) and not _is_deferred(default) else None
                    )
        self.required = [name for name in self.declared if name not in self.defaults]
        graph, inline = graph_of(definition, list(self.declared), read, limits)
        graph, inline = _with_constant_nodes_as_inputs(graph, inline)
        constants = {name: constant(each.values.copy(), each.dtype) for name, each in inline.items() if _is_small(each)}
        self._inline = {name: each for name, each in inline.items() if name not in constants}
        self.graph = graph._replace(key=object(), constants=constants)

    def call(self, request: ProgramRequest, read: Reader, limits: Limits, *, all_tensors: bool = False) -> Call:
        given = request.inputs if isinstance(request.inputs, dict) else self.by_name(request.inputs)
        if unknown := [name for name in given if name not in self.declared]:
            hint = suggestion(unknown[0], self.declared) or f"; it takes {listing(map(quote, self.declared))}"
            raise ArityMismatch(f"the program has no input {quote(unknown[0])}{hint}", ("inputs",))
        if missing := [name for name in self.declared if name not in given and name not in self.defaults]:
            raise ArityMismatch(f"the program also needs {listing(map(quote, missing))}", ("inputs",))
        own = {name: value for name, value in {**self._inline, **self.defaults}.items() if name not in given}
        inputs = {name: read(value.origin) if _is_deferred(value) else value for name, value in own.items()}
        for name, document in given.items():
            with about(f"input {quote(name)}", "inputs", name):
                inputs[name] = _as_declared(document, self.declared[name], read)
        specs = output_specs(request.outputs, limits)
        own_specs = (*self.graph.by_position, *(output.spec for output in self.graph.outputs if output.spec))
        if specs and any(spec.model_fields_set - {"name"} for spec in own_specs):
            raise InvalidRequest("this program declares or stores its outputs itself, so a call cannot", ("outputs",))
        if not (specs or all_tensors):
            return Call(self.graph, inputs)
        key = (self.graph.key, repr(specs), all_tensors)
        return Call(self.graph._replace(key=key, by_position=specs, gives_all_tensors=all_tensors), inputs)

    @property
    def output_names(self) -> list[str]:
        return [output.name or "output" for output in self.graph.outputs]

    @property
    def tensor_names(self) -> list[str]:
        return [*self.declared, *self.graph.tensors, *self.output_names]

    def inputs(self) -> list[Port]:
        return self._with_quantization(
            Port(name=name, dtype=declared.dtype, shape=declared.shape, optional=name in self.defaults)
            for name, declared in self.declared.items()
        )

    def outputs(self, engine: Engine) -> list[Port]:
        """Check the program as far as its declarations allow, and describe what it gives."""
        return self._with_quantization(self._outputs(engine))

    def _with_quantization(self, ports: Iterable[Port]) -> list[Port]:
        return [port.model_copy(update=dict(self._quantization.get(port.name, ()))) for port in ports]

    def _outputs(self, engine: Engine) -> list[Port]:
        inputs = {**self._inline, **self.defaults}
        for name, declared in self.declared.items():
            engine.devices.require(declared.device)
            if declared.dtype is not None and declared.shape is not None:
                placement = placement_of(declared.device, declared.tile_set)
                inputs[name] = Tensor(declared.dtype, _with_unknowns(declared.shape), placement)
        if inputs.keys() >= self.declared.keys() and not any(map(_is_deferred, inputs.values())):
            has_free_sizes = any(None in (declared.shape or ()) for declared in self.declared.values())
            with contextlib.suppress(NeedsData, *(MAY_DEPEND_ON_SIZES if has_free_sizes else ())):
                return [
                    Port(
                        name=name,
                        dtype=tensor.dtype,
                        shape=[None if size == UNKNOWN else size for size in tensor.shape],
                    )
                    for name, tensor, _ in engine.describe(Call(self.graph, inputs))
                ]
        ops = {node.name: node.op for node in self.graph.nodes}
        ports = []
        for source, result, label, spec in self.graph.outputs:
            parts = ["output"] if result or source not in ops else ops[source].outputs or ["output_0"]
            names = [(label or part) if part == "output" else f"{label}.{part}" if label else part for part in parts]
            ports += [Port(name=each, dtype=spec and spec.dtype, shape=spec and spec.shape) for each in names]
        return ports

    def by_name(self, given: Sequence[Any]) -> dict[str, Any]:
        required = self.required
        order = required if len(given) <= len(required) else list(self.declared)
        if len(given) > len(required) and len(given) != len(order):
            names = listing(map(quote, order))
            raise ArityMismatch(f"the program takes {names}, or only those without defaults; got {len(given)} inputs")
        return dict(zip(order, given, strict=False))


def _with_constant_nodes_as_inputs(graph: Graph, inline: Mapping[Name, Input]) -> Call:
    """Half of a model's nodes only pass on a tensor that is written in them. These need no checking at each call."""
    inline, nodes = dict(inline), []
    for node in graph.nodes:
        is_plain = (
            node.op.name in _CONSTANT_OPS and not node.when and all(value is None for value in node.attrs.values())
        )
        given = inline.get(node.edges[0].source) if is_plain and node.edges else None
        if isinstance(given, Tensor) and given.origin is None and isinstance(node.name, str):
            inline[node.name] = inline.pop(node.edges[0].source)
        else:
            nodes.append(node)
    return Call(graph._replace(nodes=tuple(nodes)), inline)


def _is_small(given: Input) -> TypeGuard[Tensor]:
    is_plain = isinstance(given, Tensor) and given.origin is None and given.placement == ANYWHERE
    return is_plain and given.nbytes <= LARGEST_CONSTANT  # type: ignore[union-attr]


def _read_or_defer(document: Any, limits: Limits) -> Input:
    """A `ref` is read at each call. Until then a stand-in holds it."""
    if type(document) is dict and "ref" in document:
        validate(ResidentRef, document)
        return Tensor(DType.BOOL, (), origin=document)
    return read_input(document, limits)


def _is_deferred(given: Input) -> TypeGuard[Tensor]:
    return isinstance(given, Tensor) and given.origin is not None


def _inputs_of(definition: ProgramDefinition, limits: Limits) -> dict[str, Any]:
    inputs: Any = definition.inputs
    if "inputs" not in definition.model_fields_set and definition.expr is not None:
        inputs = expression.free_names(definition.expr)
    limits.enforce("max_nodes", len(inputs), "got {} inputs")
    if isinstance(inputs, list) and (not all(type(name) is str for name in inputs) or len(set(inputs)) < len(inputs)):
        raise InvalidRequest(
            "as a list, inputs holds distinct names; to declare dtypes and shapes, use a map", ("inputs",)
        )
    return dict.fromkeys(inputs) if isinstance(inputs, list) else dict(inputs)


def _with_unknowns(shape: Sequence[int | None]) -> Shape:
    return tuple(UNKNOWN if size is None else size for size in shape)


def _as_declared(document: Any, declared: DeclaredInput, read: Reader) -> Input:
    """Bare values take the declared dtype. Anything that states its own must agree."""
    is_bare = type(document) in (list, bool, int, float, str)
    given = read({"dtype": declared.dtype, "data": document} if is_bare and declared.dtype else document)
    if isinstance(given, Scalar) and not declared.shape:
        return given
    tensor = given if isinstance(given, Tensor) else read({"data": given.value})
    assert isinstance(tensor, Tensor)
    if declared.dtype not in (None, tensor.dtype):
        raise DTypeMismatch(f"the program takes {declared.dtype}, got {tensor.dtype}; cast it first")
    wanted = tensor.shape if declared.shape is None else _with_unknowns(declared.shape)
    if len(wanted) != len(tensor.shape) or any(
        size not in (UNKNOWN, own) for size, own in zip(wanted, tensor.shape, strict=True)
    ):
        error = ShapeMismatch if len(wanted) == len(tensor.shape) else RankMismatch
        raise error(f"the program takes shape {show(wanted)}, got {show(tensor.shape)}")
    places = list(zip((declared.device, declared.tile_set), tensor.placement, strict=True))
    for required, stated in places:
        if required and stated and required != stated:
            raise PlacementMismatch(f"the program takes it on {required}, got {stated}; nothing moves implicitly")
    return tensor._replace(placement=Placement(*(required or stated for required, stated in places)))
