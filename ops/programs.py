"""A program: a graph with declared inputs, defined once and called many times."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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
from tensorops.ops.graphs.declared import as_declared, has_no_dtype, is_deferred, with_unknowns
from tensorops.ops.graphs.graph import Call, Graph, Name, ProgramState, Selection, updating_nodes
from tensorops.ops.graphs.outputs import unchecked_outputs
from tensorops.ops.graphs.pipelines import inlined, with_programs
from tensorops.ops.graphs.program_ops import Finder, ProgramReader, finder_of, nothing_stored, programs_called
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.planning.plan_cache import PlanCache
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import (
    ArityMismatch,
    InvalidRequest,
    InvalidTensor,
)
from tensorops.schemas.inputs import ResidentRef, placement_of, read_input
from tensorops.schemas.limits import KIB, Limits
from tensorops.schemas.messages import about, listing, quote, suggestion, validate
from tensorops.schemas.replies import Port
from tensorops.schemas.requests import DeclaredInput, Labels, ProgramDefinition, ProgramRequest, Quantization
from tensorops.schemas.tensors import ANYWHERE, UNKNOWN, Input, Tensor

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
                    default = read(given)
                    self.defaults[name] = default._replace(is_bare=False) if isinstance(default, Tensor) else default
                    self.declared[name] = DeclaredInput(
                        dtype=default.dtype if isinstance(default, Tensor) and not is_deferred(default) else None
                    )
        self.required = [name for name in self.declared if name not in self.defaults]
        graph, inline = graph_of(definition, list(self.declared), read, limits)
        graph, self.input_aliases, self.aliases = with_aliases(graph, definition.aliases, self.declared, limits)
        graph, inline = _with_constant_nodes_as_inputs(graph, inline)
        own = {**inline, **self.defaults}  # An input that a call gives takes the place of the constant of its name.
        weights, bare = weights or Weights(), _bare_operands_of_programs(graph, inline)
        constants = {
            name: _constant(name, each, weights)
            for name, each in own.items()
            if _is_constant(each) and name not in bare
        }
        self.own_inputs = {name: each for name, each in own.items() if name not in constants}
        free_axes: dict[Name, list[int]] = {
            name: [axis for axis, size in enumerate(declared.shape or ()) if size is None]
            for name, declared in self.declared.items()
        }
        state = ProgramState(weights, PlanCache(), free_axes, on_planned, updating_nodes(graph))
        self.graph = graph._replace(key=object(), constants=constants, program=state)

    def call(self, request: ProgramRequest, read: Reader, limits: Limits, *, all_tensors: bool = False) -> Call:
        self.require_inputs(given := self.by_name(request.inputs))
        own = {name: value for name, value in self.own_inputs.items() if name not in given}
        inputs = {name: read(value.origin) if is_deferred(value) else value for name, value in own.items()}
        for name, document in ((name, given[name]) for name in self.declared if name in given):  # as plans have them
            with about(f"input {quote(name)}", "inputs", name):
                inputs[name] = as_declared(document, self.declared[name], self.quantization.get(name), read)
        specs = output_specs(request.outputs, limits)
        for spec in specs:
            self.aliases.resolve(spec.name or "")  # It refuses a name that could mean two tensors.
        if specs and any(spec.model_fields_set - {"name", "rename"} for spec in self.graph.specs):
            raise InvalidRequest("this program declares or stores its outputs itself, so a call cannot", ("outputs",))
        call = with_programs(Call(self.graph, inputs), read, limits, self)
        if not (specs or all_tensors):
            return call.seeded(request.seed)
        key = (call.graph.key, repr(specs), all_tensors)
        selections = (*call.graph.selections, Selection(specs, by_name=True))
        graph = call.graph._replace(key=key, selections=selections, gives_all_tensors=all_tensors)
        return Call(graph, call.inputs).seeded(request.seed)

    def require_inputs(self, names: Collection[str]) -> None:
        """Refuses those that it does not have, and the lack of one without a default."""
        if unknown := [name for name in names if name not in self.declared]:
            hint = suggestion(unknown[0], self.input_names) or f"; it takes {listing(map(quote, self.declared))}"
            raise ArityMismatch(f"the program has no input {quote(unknown[0])}{hint}", ("inputs",))
        if missing := [name for name in self.required if name not in names]:
            raise ArityMismatch(f"the program also needs {listing(map(quote, missing))}", ("inputs",))

    @property
    def input_names(self) -> list[str]:
        """Aliases included."""
        return [*self.declared, *self.input_aliases.targets]

    @cached_property
    def output_names(self) -> list[str]:
        return [str(output.name) for output in unchecked_outputs(self.graph)]

    def current_output_names(self, read: Reader, limits: Limits) -> list[str]:
        """Unlike `output_names`, they follow the programs that it calls."""
        if not self.graph.programs:
            return self.output_names
        return inlined(Call(self.graph, self.own_inputs), finder_of(read), limits, self).output_names

    @property
    def tensor_names(self) -> list[str]:
        return [*self.declared, *self.graph.tensors, *self.output_names]

    def inputs(self) -> list[Port]:
        ports = (
            Port(name=name, dtype=declared.dtype, shape=declared.shape, optional=name in self.defaults)
            for name, declared in self.declared.items()
        )
        return self._annotated(ports, self.input_aliases)

    def outputs(self, engine: Engine, find: Finder = nothing_stored) -> list[Port]:
        """Check the program as far as its declarations allow, and describe what it gives."""
        return self._annotated(self._outputs(engine, find), self.aliases)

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

    def _outputs(self, engine: Engine, find: Finder) -> list[Port]:
        inputs = {**self.own_inputs, **self.defaults}
        for name, declared in self.declared.items():
            engine.devices.require(declared.device)
            if declared.dtype is not None and declared.shape is not None:
                placement = placement_of(declared.device, declared.tile_set)
                inputs[name] = Tensor(declared.dtype, with_unknowns(declared.shape), placement)
        read = ProgramReader(partial(_read_or_defer, limits=engine.limits), find)
        call = with_programs(Call(self.graph, inputs), read, engine.limits, self)
        if inputs.keys() >= set(self.required) and not any(map(is_deferred, call.inputs.values())):
            require_fixed_guards_pass(call, engine.devices, engine.limits)
            has_free_sizes = any(None in (declared.shape or ()) for declared in self.declared.values())
            with contextlib.suppress(NeedsData, *(MAY_DEPEND_ON_SIZES if has_free_sizes else ())):
                return [
                    Port(
                        name=name,
                        dtype=tensor.dtype,
                        shape=[None if size == UNKNOWN else size for size in tensor.shape],
                    )
                    for name, tensor, _ in engine.describe(call)
                ]
            require_some_sizes_fit(call, engine.devices, engine.limits)
        return [
            Port(name=name, dtype=spec and spec.dtype, shape=spec and spec.shape)
            for _, _, name, spec in unchecked_outputs(call.graph)
        ]

    def by_name(self, given: Sequence[Any] | dict[str, Any], named: Mapping[str, Any] = {}) -> dict[str, Any]:
        """Inputs under their own names. After a list, a graph's node may give further ones that are `named`."""
        if isinstance(given, dict):
            return self.input_aliases.resolve_keys(given)
        required = self.required
        order = required if len(given) <= len(required) else list(self.declared)
        if len(given) > len(required) and len(given) != len(order):
            names = listing(map(quote, order))
            raise ArityMismatch(f"the program takes {names}, or only those without defaults; got {len(given)} inputs")
        listed, others = dict(zip(order, given, strict=False)), self.input_aliases.resolve_keys(dict(named))
        for name in listed.keys() & others.keys():
            raise InvalidRequest(f"{quote(name)} is given twice", ("inputs",))
        return listed | others


def _bare_operands_of_programs(graph: Graph, inline: Mapping[Name, Input]) -> set[Name]:
    """They take the dtype that the program declares, which its next version may change."""
    calling = (node for node in graph.nodes if programs_called(node.op, node.attrs)) if graph.programs else ()
    sources = {edge.source for node in calling for edge in node.edges}
    return {name for name in sources & inline.keys() if has_no_dtype(inline[name])}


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


def _constant(name: Name, given: Tensor, owner: Weights) -> Value:
    if given.nbytes <= LARGEST_CONSTANT:
        return constant(given.values.copy(), given.dtype)
    params = {"array": given.values, "weight": [name], "owner": owner}
    return Value(Structural.CONSTANT, (), given.dtype, given.shape, params)


def _read_or_defer(document: Any, limits: Limits) -> Input:
    """A `ref` is read at each call. Until then a stand-in holds it."""
    if type(document) is dict and "ref" in document:
        validate(ResidentRef, document)
        return Tensor(DType.BOOL, (), origin=document)
    return read_input(document, limits)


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
