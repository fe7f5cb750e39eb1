"""Expressions. They are parsed as Python, held to a short list of syntax, and never evaluated."""

import ast
import keyword
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorops.ops import catalogue, reference
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.graphs.graph import Call, Edge, Graph, Layer, Name, Node, Output, draws_itself, split_arguments
from tensorops.ops.graphs.program_ops import NAME, ProgramOp, find_op, programs_called
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.value import constant, elementwise
from tensorops.ops.op import Op
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import InvalidGraph, InvalidRequest, LimitExceeded
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import KIB, Limits
from tensorops.schemas.messages import about, clip, quote, suggestion
from tensorops.schemas.tensors import Input, Number, Scalar

_LONGEST = 64 * KIB
_LONGEST_CACHED = KIB
_CALLED_PROGRAM = re.compile(rf"(?<=\bprogram\.){NAME.pattern}(?= *\()")
_LOCAL_NAMED_PROGRAM = re.compile(r"(^|[;\n])\s{0,256}program *=")


def _bounded_power(base: Number, exponent: Number) -> Any:
    math.pow(base, exponent)  # raises rather than give a huge integer or a complex number
    if isinstance(exact := base**exponent, int):
        return exact
    operands = (constant(float(each), DType.FLOAT64) for each in (base, exponent))
    return reference.evaluate(elementwise(Elementwise.POWER, *operands)).item()  # The C library's may differ.


def _bounded_shift(value: int, count: int) -> int:
    math.ldexp(1, count)  # raises rather than give a huge integer
    return value << count


_OPERATORS: dict[type[ast.AST], tuple[str, Callable[..., Any] | None]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("subtract", operator.sub),
    ast.Mult: ("multiply", operator.mul),
    ast.Div: ("divide", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: ("pow", _bounded_power),
    ast.MatMult: ("matmul", None),
    ast.BitAnd: ("bitwise_and", operator.and_),
    ast.BitOr: ("bitwise_or", operator.or_),
    ast.BitXor: ("bitwise_xor", operator.xor),
    ast.LShift: ("bitwise_left_shift", _bounded_shift),
    ast.RShift: ("bitwise_right_shift", operator.rshift),
    ast.USub: ("negative", operator.neg),
    ast.UAdd: ("positive", operator.pos),
    ast.Invert: ("bitwise_invert", lambda value: not value if isinstance(value, bool) else ~value),
    ast.Eq: ("equal", None),
    ast.NotEq: ("not_equal", None),
    ast.Lt: ("less", None),
    ast.LtE: ("less_equal", None),
    ast.Gt: ("greater", None),
    ast.GtE: ("greater_equal", None),
}
_CONSTANTS: dict[str, Number] = {"inf": math.inf, "nan": math.nan}
_INSTEAD: dict[type[ast.AST], str] = {
    ast.BoolOp: "; use & and |, with each comparison in parentheses",
    ast.Not: "; use ~ or logical_not",
    ast.IfExp: "; use where(condition, x, y)",
    ast.In: "; use isin",
}
_ALLOWED = "; an expression has inputs, numbers, operators, comparisons, subscripts and op calls"


class _Term(NamedTuple):
    source: Name
    result: str | None = None


def parse(text: str, inputs: tuple[str, ...], limits: Limits) -> Call:
    """The graph of an expression over inputs of these names, with the literals in it."""
    if len(text) > _LONGEST:
        raise LimitExceeded(f"expr has {len(text):,} characters, over the fixed limit of {_LONGEST:,}; use nodes")
    is_short = len(text) + sum(map(len, inputs)) <= _LONGEST_CACHED
    call = (_parse_cached if is_short else _parse)(text, inputs)
    limits.enforce("max_nodes", len(call.graph.nodes), "expr has {} operations")
    return call


def free_names(text: str) -> list[str]:
    """The names that an expression uses as inputs, in the order written."""
    try:
        statements = _Text.of(text[:_LONGEST]).parsed()
    except (InvalidGraph, RecursionError, MemoryError):
        return []  # `parse` says what is wrong
    free: dict[str, None] = {}
    taken = {*_CONSTANTS, *DType}
    for statement in statements:
        parts = list(ast.walk(statement))
        callees = {inner for part in parts if isinstance(part, ast.Call) for inner in ast.walk(part.func)}
        names = [part for part in parts if isinstance(part, ast.Name) and part not in callees]
        names.sort(key=lambda name: (name.lineno, name.col_offset))
        free |= {name.id: None for name in names if isinstance(name.ctx, ast.Load) and name.id not in taken}
        taken |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return list(free)


def _parse(text: str, inputs: tuple[str, ...]) -> Call:
    try:
        parser = _Parser(text, inputs)
        root = parser.after_assignments()
        if isinstance(root, ast.Tuple) and root.elts:
            outputs = [Output(*parser.term(part), f"output_{index}") for index, part in enumerate(root.elts)]
        else:
            outputs = [Output(*parser.term(root))]
    except (RecursionError, MemoryError):
        raise InvalidGraph("expr nests too deeply; use nodes", ("expr",)) from None
    tensors = {name: Output(*parser.names[name], name) for name in parser.assigned}
    ops = {node.name: node.op.name for node in parser.nodes}
    layers = tuple(Layer(n, ops.get(tensors[name].source, "constant"), (name,)) for n, name in enumerate(tensors))
    labels = {tensor.source: name for name, tensor in reversed(tensors.items())}
    nodes = tuple(node._replace(label=labels.get(node.name)) for node in parser.nodes)
    graph = Graph(nodes, tuple(outputs), ("expr", text), (), tensors, layers)
    return Call(graph._replace(draws=bool(parser.draws), programs=tuple(parser.programs)), parser.literals)


_parse_cached = lru_cache(256)(_parse)


class _Text(NamedTuple):
    """The text without indentation, which means nothing here."""

    lines: list[str]
    indents: list[int]
    masked: dict[str, str]
    """Programs' names that Python cannot parse, such as `my-model@3`, by the identifiers that take their places."""

    @classmethod
    def of(cls, text: str) -> "_Text":
        masked: dict[str, str] = {}

        def mask(found: re.Match[str]) -> str:
            if (name := found[0]).isidentifier() and not keyword.iskeyword(name):
                return name
            masked[identifier := f"_{len(masked)}".ljust(len(name), "_")] = name
            return identifier

        lines = (text if _LOCAL_NAMED_PROGRAM.search(text) else _CALLED_PROGRAM.sub(mask, text)).rstrip().split("\n")
        return cls([line.lstrip() for line in lines], [len(line) - len(line.lstrip()) for line in lines], masked)

    def parsed(self) -> list[ast.stmt]:
        try:
            return ast.parse("\n".join(self.lines), "expr").body
        except SyntaxError as error:
            place = self.place(error.lineno or 1, max((error.offset or len(self.lines[-1]) + 1) - 1, 0))
            raise InvalidGraph(f"expr, {place}: {clip(error.msg)}", ("expr",)) from None
        except ValueError:
            raise InvalidGraph("expr holds a character that is not text", ("expr",)) from None

    def place(self, line: int, offset: int) -> str:
        column = sum(self.indents[line - 1 : line]) + offset + 1
        return f"column {column}" if line == 1 else f"line {line}, column {column}"


class _Parser:
    def __init__(self, text: str, inputs: Sequence[str]) -> None:
        self.source = _Text.of(text)
        self.names = {name: _Term(name) for name in inputs}
        self.assigned: dict[str, None] = {}
        self._written: dict[_Term, Any] = {}  # The literals as they were written, for a name that stands for an attr.
        self.nodes: list[Node] = []
        self.literals: dict[Name, Input] = {}
        self.draws: dict[ast.expr, int] = {}
        self.programs: dict[str, None] = {}
        self._seen: dict[str, _Term] = {}  # What is written twice is computed once, unless it is random.

    def after_assignments(self) -> ast.expr:
        """Bind the local names, and give the final expression."""
        if not (statements := self.source.parsed()):
            raise InvalidGraph("expr is empty", ("expr",))
        *assignments, last = statements
        for statement in assignments:
            if not isinstance(statement, ast.Assign):
                raise self._refusal(statement, "only assignments, as in p = softmax(x), may come before the result")
            self._bind(
                {name: term for target in statement.targets for name, term in self._pairs(target, statement.value)}
            )
        if not isinstance(last, ast.Expr):
            raise self._refusal(last, "the result must come last, as an expression")
        return last.value

    def _bind(self, terms: dict[str, _Term]) -> None:
        self.names |= terms
        self.assigned |= dict.fromkeys(terms)

    def _pairs(self, target: ast.expr, value: ast.expr) -> list[tuple[str, _Term]]:
        if isinstance(target, ast.Name):
            return [(target.id, self.term(value))]
        if not (isinstance(target, ast.Tuple) and all(isinstance(part, ast.Name) for part in target.elts)):
            raise self._refusal(
                target, "only names can be assigned to; to change elements, use where or put_along_axis"
            )
        names = [part.id for part in target.elts if isinstance(part, ast.Name)]
        if isinstance(value, ast.Tuple):
            terms = [self.term(part) for part in value.elts]
        else:
            source, picked = self.term(value)
            op = next((node.op for node in self.nodes if node.name == source and not picked), None)
            results = (op.results or [op.result_name(n) for n in range(len(names))]) if op else ["output"]
            terms = [_Term(source, result) for result in results[: max(len(names), len((op and op.outputs) or ()))]]
        if len(terms) != len(names):
            raise self._refusal(
                target, f"there are {len(names)} names for {len(terms)} result{'s' * (len(terms) != 1)}"
            )
        return list(zip(names, terms, strict=True))

    def term(self, tree: ast.expr) -> _Term:
        match tree:
            case ast.Name(id=name) if name in self.names:
                return self.names[name]
            case ast.Name(id=name) if name not in _CONSTANTS:
                raise self._refusal(tree, f"there is no input named {quote(name)}{suggestion(name, self.names)}")
            case ast.Name() | ast.Constant(value=bool() | int() | float()) | ast.List() | ast.Tuple():
                return self._literal_term(tree)
            case ast.BinOp():
                return self._binary_chain(tree)
            case ast.UnaryOp(op=symbol, operand=operand):
                return self._operator(symbol, tree, self.term(operand))
            case ast.Compare():
                return self._comparisons(tree)
            case ast.Subscript(value=ast.Call() | ast.Name() as value, slice=ast.Constant(value=str(result))):
                return self.term(value)._replace(result=result)
            case ast.Subscript(value=value, slice=key):
                parts = key.elts if isinstance(key, ast.Tuple) else [key]
                x, key_parts = self.term(value), [self._subscript(part) for part in parts]
                indices = [part for part in key_parts if isinstance(part, _Term)]
                attrs = {"key": ["tensor" if isinstance(part, _Term) else part for part in key_parts]}
                return self._node(catalogue.find("index" if indices else "getitem"), tree, [x, *indices], attrs)
            case ast.Attribute(value=ast.Call() as call, attr=result):
                return self._call(call)._replace(result=result)
            case ast.Attribute(value=ast.Name(id=name), attr=result) if name in self.assigned:
                return self.names[name]._replace(result=result)
            case ast.Call():
                return self._call(tree)
        raise self._not_allowed(tree, tree)

    def _binary_chain(self, tree: ast.BinOp) -> _Term:
        """`a + b + c + ...` nests as deep as it is long, so it is walked without recursion."""
        chain = [tree]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        term = self.term(chain[-1].left)
        for link in reversed(chain):
            term = self._operator(link.op, link, term, self.term(link.right))
        return term

    def _comparisons(self, tree: ast.Compare) -> _Term:
        terms = [self.term(part) for part in (tree.left, *tree.comparators)]
        result, *others = (self._operator(symbol, tree, *terms[i : i + 2]) for i, symbol in enumerate(tree.ops))
        for other in others:
            result = self._node(catalogue.find("logical_and"), tree, [result, other], {})
        return result

    def _operator(self, symbol: ast.AST, tree: ast.expr, *terms: _Term) -> _Term:
        if type(symbol) not in _OPERATORS:
            raise self._not_allowed(tree, symbol)
        name, on_scalars = _OPERATORS[type(symbol)]
        return self._node(catalogue.find(name), tree, terms, {}, on_scalars)

    def _call(self, tree: ast.Call) -> _Term:
        keywords = {each.arg or "": each.value for each in tree.keywords}
        if "" in keywords or len(keywords) < len(tree.keywords):
            raise self._refusal(tree, "give each keyword once, by its name")
        match tree.func:
            case ast.Name(id=name):
                pass
            case ast.Attribute(value=ast.Name(id=dialect), attr=member) if dialect not in self.names:
                name = f"{'numpy' if dialect == 'np' else dialect}.{self.source.masked.get(member, member)}"
            case _:
                raise self._refusal(tree, "only ops can be called, as in sum(x) or tosa.select(c, x, y)")
        if "version" in keywords:
            name += f"@{self._literal(keywords.pop('version'))}"
        with self._context(tree):
            op = find_op(name)
        if isinstance(op, ProgramOp):
            named = op.name_operands(tree.args) | keywords
            return self._node(op, tree, {name: self.term(operand) for name, operand in named.items()}, {})

        # Positions past the operands are attrs, as in top_k(x, 20). A list stands for a variadic operand's parts.
        positional = tree.args
        if positional and op.operands and op.attr_names and isinstance(getattr(positional[0], "value", None), str):
            keywords, positional = {op.attr_names[0]: positional[0], **keywords}, positional[1:]  # einsum("ij->i", x)
        if op.operands and op.operands[-1].variadic:
            is_listed = (
                bool(positional)
                and isinstance(positional[0], ast.List | ast.Tuple)
                and self._holds_terms(positional[0])
            )
            operands, rest = (positional[0].elts, positional[1:]) if is_listed else (positional, [])  # type: ignore[attr-defined]
        else:
            count = len(op.operands) if op.attr_names else len(positional)
            operands, rest = positional[:count], positional[count:]
        if len(rest) > len(op.attr_names) or keywords.keys() & set(op.attr_names[: len(rest)]):
            operands, rest = positional, []
        attrs = {
            name: self._operand(value) if op.aliases.get(name, name) in op.by_name else self._literal(value)
            for name, value in {**dict(zip(op.attr_names, rest, strict=False)), **keywords}.items()
        }
        return self._node(op, tree, [self._operand(operand) for operand in operands], attrs)

    def _holds_terms(self, tree: ast.List | ast.Tuple) -> bool:
        return any(not isinstance(part, ast.Constant | ast.UnaryOp) for part in tree.elts) or any(
            isinstance(inner, ast.Name) and inner.id in self.names for inner in ast.walk(tree)
        )

    def _operand(self, tree: ast.expr) -> _Term | None:
        return None if isinstance(tree, ast.Constant) and tree.value is None else self.term(tree)

    def _node(
        self,
        op: Op,
        tree: ast.expr,
        terms: Sequence[_Term | None] | Mapping[str, _Term],
        given: dict[str, Any],
        on_scalars: Callable[..., Any] | None = None,
    ) -> _Term:
        check_cancelled()
        context = self._context(tree, op.name)
        with context:
            bound, attrs = split_arguments(op, terms, given)
            if any(term is None for _, _, term in bound):
                raise InvalidRequest("None may stand only for an optional operand")
            programs = programs_called(op, attrs)
            if op.name == "numpy.loop" and not programs:
                raise InvalidGraph("in an expression, the body is the name of a stored program; for others, use nodes")
        self.programs |= dict.fromkeys(programs)
        edges = tuple(Edge(argument, operand, *term) for argument, operand, term in bound)
        draw = self.draws.setdefault(tree, len(self.draws)) if programs or draws_itself(op, edges) else None
        identity = repr((op.name, on_scalars is None, [(name, term) for name, _, term in bound], attrs, draw))
        if identity not in self._seen:
            self._seen[identity] = _Term(len(self._seen))
            self.nodes.append(Node(self._seen[identity].source, op, edges, attrs, context, on_scalars, draw=draw))
        return self._seen[identity]

    def _literal_term(self, tree: ast.expr) -> _Term:
        value = self._literal(tree)
        if repr(value) not in self._seen:
            with self._context(tree):
                literal = read_input(value, Limits()) if isinstance(value, list) else Scalar(value)
            self.literals[len(self._seen)] = literal
            self._written[_Term(len(self._seen))] = value
            self._seen[repr(value)] = _Term(len(self._seen))
        return self._seen[repr(value)]

    def _literal(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(value=int(value)) if value.bit_length() > 1024:
                raise self._refusal(tree, "the number is too large for any dtype")
            case ast.Constant(value=float(value)) if math.isinf(value):
                raise self._refusal(tree, "the number is too large for any dtype; for an infinity, write inf")
            case ast.Constant(value=bool() | int() | float() | str() | None as value):
                return value
            case ast.Name(id=name) if name not in self.names:
                return _CONSTANTS.get(name, name)  # so that dtype=float32 needs no quotes
            case ast.Name(id=name) if (value := self._value_of(self.names[name])) is not None:
                return value
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                if isinstance(value := self._literal(operand), int | float):
                    return -value if isinstance(sign, ast.USub) else value
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                return [self._literal(part) for part in parts]
            case ast.Dict(keys=keys, values=parts) if all(type(getattr(key, "value", None)) is str for key in keys):
                return {self._literal(key): self._literal(part) for key, part in zip(keys, parts, strict=True) if key}
        raise self._refusal(tree, "only a literal can stand here: a number, a string, None, or a list of them")

    def _value_of(self, term: _Term) -> Any:
        """What a local name stands for, if that is a literal or its negative."""
        if term not in self._written and self.assigned:
            node = next((node for node in self.nodes if node.name == term.source), None)
            inner = node and node.on_scalars is operator.neg and self._written.get(_Term(node.edges[0].source))
            return -inner if type(inner) in (int, float) else None  # type: ignore[operator]
        return self._written.get(term)

    def _subscript(self, tree: ast.expr) -> Any:
        """An entry of a key, or else the term of a tensor of indices."""
        if isinstance(tree, ast.Constant) and tree.value is ...:
            return "..."
        if not isinstance(tree, ast.Slice | ast.Constant) and not isinstance(
            getattr(tree, "operand", None), ast.Constant
        ):
            return self.term(tree)
        bounds = [tree.lower, tree.upper, tree.step] if isinstance(tree, ast.Slice) else [tree]
        values = [bound and self._literal(bound) for bound in bounds]
        if not all(value is None or type(value) is int for value in values):
            raise self._refusal(tree, "a subscript holds integers, slices of them, ..., None and integer tensors")
        return values if isinstance(tree, ast.Slice) else values[0]

    def _context(self, tree: ast.expr | ast.stmt, op_name: str = "") -> about:
        place = self.source.place(tree.lineno, tree.col_offset)
        return about(f"expr, {place}" + (f" ({op_name})" if op_name else ""), "expr")

    def _refusal(self, tree: ast.expr | ast.stmt, reason: str) -> Exception:
        return self._context(tree).applied_to(InvalidGraph(reason))

    def _not_allowed(self, tree: ast.expr, syntax: ast.AST) -> Exception:
        return self._refusal(
            tree, f"{type(syntax).__name__} syntax is not allowed{_INSTEAD.get(type(syntax), _ALLOWED)}"
        )
