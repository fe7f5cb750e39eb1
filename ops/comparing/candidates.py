"""Expands a compare request into one call for each dialect."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorops.ops import catalogue
from tensorops.ops.comparing import families
from tensorops.ops.comparing.families import Family, Form
from tensorops.ops.dialects import DIALECTS
from tensorops.ops.graphs import expression
from tensorops.ops.graphs.calls import Reader, op_call, read_inputs
from tensorops.ops.graphs.graph import Call, Edge, Name, Node, split_arguments
from tensorops.ops.op import Op, Role
from tensorops.schemas.comparing import CompareRequest
from tensorops.schemas.errors import ArityMismatch, InvalidRequest, TensorOpsError, Unprocessable
from tensorops.schemas.limits import Limits
from tensorops.schemas.messages import about, listing, quote, suggestion
from tensorops.schemas.requests import OpRequest
from tensorops.schemas.tensors import Input, Scalar, Tensor

_LONGEST_ATTR = 64


class Candidate(NamedTuple):
    """The request as one dialect's call, or the error that building that call raised."""

    call: Call | TensorOpsError
    forms: Mapping[Name, tuple[Family, Form]]
    """Each node's family and form, by the node's name."""


def for_op(request: CompareRequest, read: Reader, limits: Limits) -> tuple[dict[str, Candidate], str]:
    """The candidates by op, and the name of the op that was asked for."""
    limits.enforce("max_nodes", len(request.inputs), "got {} operands")
    family, asked = families.find(request.op or "", len(request.inputs), request.attrs or {})
    if len(family.forms) == 1 and request.observed is None:
        raise InvalidRequest(
            f"no other dialect has a form of {asked.op.name}; add observed to judge a result against it, "
            "or see GET /v1/compare for the ops that can be compared",
            ("op",),
        )
    tensors, attrs = _canonical_arguments(family, asked, request, read)

    def candidate(form: Form) -> Candidate:
        try:
            with about(form.op.name):
                own = _own_attrs(form, attrs, _as_attr)
            call = op_call(form.op, OpRequest(inputs=tensors, attrs=own), read, limits)
        except Unprocessable as error:
            return Candidate(error, {})
        return Candidate(call, {call.graph.nodes[0].name: (family, form)})

    return {form.op.name: candidate(form) for form in _selected_forms(family, asked, request.ops)}, asked.op.name


def for_expr(
    request: CompareRequest, read: Reader, limits: Limits
) -> tuple[dict[str, Candidate], dict[str, list[str]]]:
    """By dialect, the expression with each NumPy op replaced by that dialect's form; or else the ops that it lacks.

    An op that is written with another dialect's name stays as it is.
    """
    if request.attrs or not (isinstance(request.inputs, dict) or not request.inputs):
        raise InvalidRequest("an expr takes its inputs as a map by name, and its attrs as keywords")
    inputs = read_inputs(request.inputs if isinstance(request.inputs, dict) else {}, read, limits)
    graph, literals = expression.parse(request.expr or "", tuple(map(str, inputs)), limits)
    if graph.programs:
        raise InvalidRequest("an expr that calls a stored program cannot be compared across dialects", ("expr",))
    known = [dialect.name for dialect in DIALECTS]
    for name in request.ops or ():
        if name not in known:
            raise InvalidRequest(
                f"with an expr, ops names dialects: {listing(known, 'or')}; got {quote(name)}", ("ops",)
            )
    call = Call(graph, {**inputs, **literals})
    plain = _plain_nodes(call)
    dialects = request.ops or ([name for name in known if name in families.DIALECTS] if plain else ["numpy"])
    lacking = {dialect: ops for dialect in dialects if (ops := _lacked_by(dialect, plain))}
    able = {dialect: _in_dialect(call, plain, dialect, read) for dialect in dialects if dialect not in lacking}
    if len(able) + (request.observed is not None) < 2 and (lacking or not request.ops):
        reasons = [f"{dialect} has no form of {listing(ops, 'or')}" for dialect, ops in lacking.items()]
        raise InvalidRequest(
            f"there is nothing to compare: {'; '.join(reasons) or 'the expr has no plain op'}. "
            "See GET /v1/compare for the ops that can be compared",
            ("expr",),
        )
    return able, lacking


def _plain_nodes(call: Call) -> dict[Name, Op]:
    """The op of each node that a dialect must have a form of. Arithmetic on bare scalars, as in `-2`, is Python's."""
    scalars, plain = {name for name, given in call.inputs.items() if isinstance(given, Scalar)}, {}
    for node in call.graph.nodes:
        if node.on_scalars and scalars.issuperset(edge.source for edge in node.edges):
            scalars.add(node.name)
        elif node.op.dialect == "numpy":
            plain[node.name] = node.op
    return plain


def _counterpart(op: Op, dialect: str) -> tuple[Family, Form] | None:
    found = ((family, form) for family in families.families_of(op) for form in family.forms)
    return next((pair for pair in found if pair[1].op.dialect == dialect), None)


def _lacked_by(dialect: str, plain: Mapping[Name, Op]) -> list[str]:
    ops = {op.name: op for op in plain.values()}
    return [name for name, op in ops.items() if op.dialect != dialect and not _counterpart(op, dialect)]


def _selected_forms(family: Family, asked: Form, wanted: Sequence[str] | None) -> list[Form]:
    usual = [form for form in family.forms if asked.is_in_place or not form.is_in_place]
    chosen: dict[str, Form] = {}
    for name in wanted or ():
        found = [form for form in usual if form.op.dialect == name]
        if not found and all(name != dialect.name for dialect in DIALECTS):
            with about("", "ops"):
                found = [form for form in family.forms if form.op is catalogue.find(name)]
        if not found:
            forms = listing(form.op.name for form in family.forms)
            raise InvalidRequest(f"{quote(name)} gives no form of {family.name}; its forms are {forms}", ("ops",))
        chosen |= {form.op.name: form for form in found}
    return list(chosen.values()) or usual


def _canonical_arguments(
    family: Family, asked: Form, request: CompareRequest, read: Reader
) -> tuple[list[Input], dict[str, Any]]:
    """The tensors in order, and the attrs under the family's names. The request may use any form's names."""
    forms = [asked, *family.forms]
    attr_names = {name: name for form in forms for name in form.op.attr_names}
    attr_names |= {
        name: shared for form in reversed(forms) for shared, own in form.names.items() for name in (shared, own)
    }
    places = {operand.name: place for form in reversed(forms) for place, operand in enumerate(form.tensors)}
    given: list[tuple[Any, Any]]
    if isinstance(request.inputs, dict):
        given = list(request.inputs.items())
    else:
        extra = [operand.name for operand in asked.op.operands[len(asked.tensors) :]]
        names = dict(enumerate(extra, len(asked.tensors)))
        given = [(names.get(place, place), value) for place, value in enumerate(request.inputs)]

    tensors: dict[int, list[Input]] = {}
    attrs: dict[str, Any] = {}
    for field, entries in (("inputs", given), ("attrs", list((request.attrs or {}).items()))):
        for key, value in entries:
            name = asked.op.aliases.get(key, key)
            place = name if isinstance(name, int) else places.get(name)
            if (place in tensors) or attr_names.get(name) in attrs:
                raise InvalidRequest(f"{quote(key)} is given twice, under two of its names", (field,))
            with about(f"{field}[{key if isinstance(key, int) else quote(key)}]", field, key):
                if place is not None:
                    is_several = (
                        isinstance(key, str) and type(value) is list and any(each.variadic for each in asked.tensors)
                    )
                    tensors[place] = [read(part) for part in (value if is_several else [value])]
                elif name not in attr_names:
                    raise InvalidRequest(f"no form of {family.name} has it{suggestion(name, [*places, *attr_names])}")
                elif value is not None:
                    attrs[attr_names[name]] = read(value) if type(value) is dict else value
    if sorted(tensors) != list(range(len(tensors))):
        raise ArityMismatch(f"{family.name} takes {listing(operand.name for operand in asked.tensors)}; one is missing")
    return [tensor for place in sorted(tensors) for tensor in tensors[place]], attrs


def _own_attrs(form: Form, attrs: Mapping[str, Any], as_attr: Callable[[Any], Any]) -> dict[str, Any]:
    """Renames the attrs for one form, and drops those that it does not have."""
    own = dict(form.preset)
    for shared, value in attrs.items():
        if (name := form.own_name(shared)) is not None:
            operand = form.op.by_name.get(name)
            is_vector = operand is not None and operand.role is Role.CONSTANT and name in ("axes", "shape")
            own[name] = as_attr(value) if operand is None else [value] if is_vector and type(value) is int else value
    return own


def _as_attr(value: Any) -> Any:
    """Converts a small tensor to plain numbers, for a form that takes an attr where others take an operand."""
    if isinstance(value, Scalar):
        return value.value
    if not isinstance(value, Tensor):
        return value
    if value.array is None or value.array.size > _LONGEST_ATTR:
        raise InvalidRequest("has an attr where other dialects have an operand, so give that as a few plain numbers")
    return value.array.tolist()


def _in_dialect(call: Call, plain: Mapping[Name, Op], dialect: str, read: Reader) -> Candidate:
    inputs, nodes = dict(call.inputs), []
    forms: dict[Name, tuple[Family, Form]] = {}
    try:
        for node in call.graph.nodes:
            if node.name in plain and (found := _counterpart(node.op, dialect)):
                family, target = forms[node.name] = found
                if dialect != "numpy" and (source := family.form_of(node.op)):
                    node = _with_op(node, source, target, inputs, read)
            nodes.append(node)
    except Unprocessable as error:
        return Candidate(error, forms)
    return Candidate(Call(call.graph._replace(nodes=tuple(nodes), key=(call.graph.key, dialect)), inputs), forms)


def _with_op(node: Node, plain: Form, target: Form, inputs: dict[Name, Input], read: Reader) -> Node:
    """The node with another op. An attr that becomes an operand is added to the inputs."""

    def as_attr(inputs: Mapping[Name, Input], value: Any) -> Any:
        if isinstance(value, Edge) and value.source not in inputs:
            raise InvalidRequest(f"takes {value.argument} as an attr, so it cannot be computed")
        return _as_attr(inputs[value.source] if isinstance(value, Edge) else value)

    context = about(node.context.subject.replace(plain.op.name, target.op.name), *node.context.loc)
    tensors = [edge for edge in node.edges if edge.operand in plain.tensors]
    attrs = {edge.operand.name: edge for edge in node.edges if edge.operand not in plain.tensors}
    attrs |= {name: value for name, value in node.attrs.items() if value is not None}
    edges = []
    with context:
        bound, own = split_arguments(target.op, tensors, _own_attrs(target, attrs, partial(as_attr, inputs)))
        for argument, operand, given in bound:
            if not isinstance(given, Edge):
                source = -1 - len(inputs)  # The parser's own numbers count up from 0.
                inputs[source], given = read(given), Edge(argument, operand, source)
            edges.append(given._replace(argument=argument, operand=operand))
    return node._replace(op=target.op, edges=tuple(edges), attrs=own, context=context)
