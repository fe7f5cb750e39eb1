"""A program: a graph with declared inputs, defined once and called many times."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeGuard

from tensorops.ops.backends.weights import Weights
from tensorops.ops.checking.dry_runs import MAY_DEPEND_ON_SIZES, require_some_sizes_fit
from tensorops.ops.checking.fixed_guards import require_fixed_guards_pass
from tensorops.ops.checking.oracles import NeedsData
from tensorops.ops.engine import Engine
from tensorops.ops.graphs import expression
from tensorops.ops.graphs.aliases import Aliases, with_aliases
from tensorops.ops.graphs.calls import Reader, graph_of, output_specs
from tensorops.ops.graphs.graph import Call, Graph, Name, ProgramState, Selection
from tensorops.ops.graphs.outputs import unchecked_outputs
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.planning.plan_cache import PlanCache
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
from tensorops.schemas.messages import about, clip, listing, quote, suggestion, validate
from tensorops.schemas.replies import Port
from tensorops.schemas.requests import DeclaredInput, Labels, ProgramDefinition, ProgramRequest, Quantization
from tensorops.schemas.tensors import ANYWHERE, UNKNOWN, Input, Placement, Scalar, Shape, Tensor, show
from tensorops.schemas.values import flatten

LARGEST_CONSTANT = 4 * KIB
"""Up to this size, a tensor in a program is copied. A larger one is a weight, and is read where it is."""
_CONSTANT_OPS = ("onnx.Constant", "tosa.const", "tosa.const_shape")


class Program:
    def __init__(
        self,
        document: Any,
        limits: Limits,
        weights: Weights | None = None,
        on_planned: Callable[[Call], None] | None = None,
    ) -> None:
        definition = validate(ProgramDefinition, document)
        limits.enforce_program_nodes(len(definition.nodes or ()))
        limits = limits.model_copy(update={"max_nodes": max(limits.max_nodes, limits.max_program_nodes)})
        read = partial(_read_or_defer, limits=limits)
        self.encoding = definition.encoding
        limits.enforce_program_nodes(len(definition.quantization) + len(definition.labels) + len(definition.described))
        with about("quantization", "quantization"):
            self.quantization = {name: validate(Quantization, each) for name, each in definition.quantization.items()}
        with about("labels", "labels"):
            self.labels = {name: validate(Labels, each).root for name, each in definition.labels.items()}
        with about("described", "described"):
            self._described = {name: validate(DeclaredInput, each) for name, each in definition.described.items()}
        self.declared: dict[str, DeclaredInput] = {}
        self.defaults: dict[Name, Input] = {}
        for name, given in inputs_of(definition, limits).items():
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
        graph, self.input_aliases, self.aliases = with_aliases(graph, definition.aliases, self.declared, limits)
        graph, inline = _with_constant_nodes_as_inputs(graph, inline)
        own = {**inline, **self.defaults}  # An input that a call gives takes the place of the constant of its name.
        constants = {name: _constant(name, each) for name, each in own.items() if _is_constant(each)}
        self._own_inputs = {name: each for name, each in own.items() if name not in constants}
        free_axes: dict[Name, list[int]] = {
            name: [axis for axis, size in enumerate(declared.shape or ()) if size is None]
            for name, declared in self.declared.items()
        }
        state = ProgramState(weights or Weights(), PlanCache(), free_axes, on_planned)
        self.graph = graph._replace(key=object(), constants=constants, program=state)

    def call(self, request: ProgramRequest, read: Reader, limits: Limits, *, all_tensors: bool = False) -> Call:
        given = self.by_name(request.inputs)
        if unknown := [name for name in given if name not in self.declared]:
            hint = suggestion(unknown[0], self.input_names) or f"; it takes {listing(map(quote, self.declared))}"
            raise ArityMismatch(f"the program has no input {quote(unknown[0])}{hint}", ("inputs",))
        if missing := [name for name in self.declared if name not in given and name not in self.defaults]:
            raise ArityMismatch(f"the program also needs {listing(map(quote, missing))}", ("inputs",))
        own = {name: value for name, value in self._own_inputs.items() if name not in given}
        inputs = {name: read(value.origin) if _is_deferred(value) else value for name, value in own.items()}
        for name, document in ((name, given[name]) for name in self.declared if name in given):  # as plans have them
            with about(f"input {quote(name)}", "inputs", name):
                inputs[name] = _as_declared(document, self.declared[name], self.quantization.get(name), read)
        specs = output_specs(request.outputs, limits)
        for spec in specs:
            self.aliases.resolve(spec.name or "")  # It refuses a name that could mean two tensors.
        if specs and any(spec.model_fields_set - {"name", "rename"} for spec in self.graph.specs):
            raise InvalidRequest("this program declares or stores its outputs itself, so a call cannot", ("outputs",))
        if not (specs or all_tensors):
            return Call(self.graph, inputs).seeded(request.seed)
        key = (self.graph.key, repr(specs), all_tensors)
        selections = (*self.graph.selections, Selection(specs, by_name=True))
        graph = self.graph._replace(key=key, selections=selections, gives_all_tensors=all_tensors)
        return Call(graph, inputs).seeded(request.seed)

    @property
    def input_names(self) -> list[str]:
        """Aliases included."""
        return [*self.declared, *self.input_aliases.targets]

    @cached_property
    def output_names(self) -> list[str]:
        return [str(output.name) for output in unchecked_outputs(self.graph)]

    @property
    def tensor_names(self) -> list[str]:
        return [*self.declared, *self.graph.tensors, *self.output_names]

    def inputs(self) -> list[Port]:
        ports = (
            Port(name=name, dtype=declared.dtype, shape=declared.shape, optional=name in self.defaults)
            for name, declared in self.declared.items()
        )
        return self._annotated(ports, self.input_aliases)

    def outputs(self, engine: Engine) -> list[Port]:
        """Check the program as far as its declarations allow, and describe what it gives."""
        return self._annotated(self._outputs(engine), self.aliases)

    def _annotated(self, ports: Iterable[Port], aliases: Aliases) -> list[Port]:
        return [
            port.model_copy(
                update=dict(
                    self.quantization.get(port.name, ()),
                    dtype=port.dtype or self._described.get(port.name, port).dtype,
                    shape=self._described.get(port.name, port).shape if port.shape is None else port.shape,
                    labels=self.labels.get(port.name),
                    aliases=aliases.of(port.name),
                )
            )
            for port in ports
        ]

    def _outputs(self, engine: Engine) -> list[Port]:
        inputs = {**self._own_inputs, **self.defaults}
        for name, declared in self.declared.items():
            engine.devices.require(declared.device)
            if declared.dtype is not None and declared.shape is not None:
                placement = placement_of(declared.device, declared.tile_set)
                inputs[name] = Tensor(declared.dtype, _with_unknowns(declared.shape), placement)
        if inputs.keys() >= set(self.required) and not any(map(_is_deferred, inputs.values())):
            require_fixed_guards_pass(Call(self.graph, inputs), engine.devices, engine.limits)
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
            require_some_sizes_fit(Call(self.graph, inputs), engine.devices, engine.limits)
        return [
            Port(name=name, dtype=spec and spec.dtype, shape=spec and spec.shape)
            for _, _, name, spec in unchecked_outputs(self.graph)
        ]

    def by_name(self, given: Sequence[Any] | dict[str, Any]) -> dict[str, Any]:
        """Inputs under their own names."""
        if isinstance(given, dict):
            return self.input_aliases.resolve_keys(given)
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


def _is_constant(given: Input) -> TypeGuard[Tensor]:
    return isinstance(given, Tensor) and given.origin is None and given.placement == ANYWHERE


def _constant(name: Name, given: Tensor) -> Value:
    if given.nbytes <= LARGEST_CONSTANT:
        return constant(given.values.copy(), given.dtype)
    return Value(Structural.CONSTANT, (), given.dtype, given.shape, {"array": given.values, "weight": [name]})


def _read_or_defer(document: Any, limits: Limits) -> Input:
    """A `ref` is read at each call. Until then a stand-in holds it."""
    if type(document) is dict and "ref" in document:
        validate(ResidentRef, document)
        return Tensor(DType.BOOL, (), origin=document)
    return read_input(document, limits)


def _is_deferred(given: Input) -> TypeGuard[Tensor]:
    return isinstance(given, Tensor) and given.origin is not None


def inputs_of(definition: ProgramDefinition, limits: Limits) -> dict[str, Any]:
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


def is_bare(document: Any) -> bool:
    return type(document) in (list, bool, int, float, str)


def _as_declared(document: Any, declared: DeclaredInput, quantization: Quantization | None, read: Reader) -> Input:
    """Bare values take the declared dtype. Anything that states its own must agree."""
    if quantization and is_bare(document) and float in map(type, flatten(document)[0]):
        raise DTypeMismatch(f"the program takes {declared.dtype}, got floats; {_how_to_quantise(quantization)}")
    given = read({"dtype": declared.dtype, "data": document} if is_bare(document) and declared.dtype else document)
    if isinstance(given, Scalar) and not declared.shape:
        return given
    tensor = given if isinstance(given, Tensor) else read({"data": given.value})
    assert isinstance(tensor, Tensor)
    if declared.dtype not in (None, tensor.dtype):
        remedy = _how_to_quantise(quantization) if quantization else "cast it first"
        raise DTypeMismatch(f"the program takes {declared.dtype}, got {tensor.dtype}; {remedy}")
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


def _how_to_quantise(quantization: Quantization) -> str:
    scale, zero_point = (clip(each) for each in (quantization.scale, quantization.zero_point))
    return f"it is quantised with scale {scale} and zero point {zero_point}, so send round(x / scale) + zero point"
