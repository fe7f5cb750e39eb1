"""Sizes that are not fixed when a plan is made.

A `Size` stands in for an int while one call is checked, planned and scheduled. Arithmetic on it gives a polynomial. A
comparison gives that call's answer and records it as a guard, and so does any use that needs a real int. The plan then
serves every call whose sizes pass the guards.
"""

import operator
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from math import inf, prod
from typing import Any, TypeAlias

import numpy as np

_Terms: TypeAlias = dict[tuple[int, ...], int]
"""A coefficient for each product of variables, which are given by their ascending numbers."""

_TYPICAL = 64
_MOST_COMPARED = 3  # Comparing polynomials takes far longer than evaluating them.


class Symbols:
    """One plan's variables, and the code that computes and guards them. The first are the inputs' sizes."""

    def __init__(
        self, sizes: Sequence[int], free: Container[int], least: float = 2, earlier: Sequence[Sequence[int]] = ()
    ) -> None:
        """The sizes at the `free` positions become symbols, unless they are 0 or 1.

        Equal ones share a symbol, if they were equal in all the `earlier` calls too.
        """
        self.hints, self.least = list(sizes), [least] * len(sizes)
        self.comparisons: list[tuple[Size, str, bool]] = []
        """Those that took a guard: a difference, its relation to 0, and whether that held."""
        self.has_fixed_a_size = False
        self.results: dict[Hashable, Any] = {}
        self._code: dict[str, None] = {}
        self._functions: dict[str, Any] = {}
        self.sizes = list(sizes)
        first: dict[tuple[int, ...], int] = {}
        for number, size in enumerate(sizes):
            if number not in free or size < 2:
                self._require(f"v{number} == {size}")
                continue
            twin = first.setdefault((size, *(each[number] for each in earlier)), number)
            self._require(f"v{number} >= 2" if twin == number else f"v{number} == v{twin}")
            self.sizes[number] = self.variable(twin)

    def variable(self, number: int) -> int:
        return self.polynomial({(number,): 1})  # type: ignore[no-any-return]

    def polynomial(self, terms: _Terms) -> Any:
        """An int if it is constant. Equal polynomials are one object."""
        terms = {variables: factor for variables, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self.results:
            self.results[key] = Size(self, terms)
        return self.results[key]

    def call(self, function: Callable[..., Sequence[int]], arguments: Sequence[Any], least: float) -> list[Any]:
        """New variables for the results of a function."""
        if (key := (function, *arguments)) not in self.results:
            hints = function(*map(hint, arguments))
            numbers = range(len(self.hints), len(self.hints) + len(hints))
            self.hints += hints
            self.least += [least] * len(hints)
            self._functions[name := f"f{len(self._functions)}"] = function
            self._code[f"{_variables(numbers)} = {name}({', '.join(map(repr, arguments))})"] = None
            self.results[key] = [*map(self.variable, numbers)]
        return self.results[key]  # type: ignore[no-any-return]

    def guard(self, difference: "Size", relation: str, holds: bool) -> bool:
        self._require(f"{'' if holds else 'not '}{difference!r} {relation} 0")
        self.comparisons.append((difference, relation, holds))
        return holds

    def binder(self) -> Callable[..., tuple[int, ...] | None]:
        """A function from another call's sizes to every variable, or to `None` if a guard so far fails."""
        return self._compile(len(self.sizes), [*self._code, f"return {_variables(range(len(self.hints)))}"])

    def evaluator(self, sizes: Iterable[int]) -> Callable[..., list[int]]:
        """A function from every variable to these sizes."""
        return self._compile(len(self.hints), [f"return {[*sizes]!r}"])

    def _require(self, condition: str) -> None:
        self._code[f"if not ({condition}): return"] = None

    def _compile(self, parameters: int, lines: Sequence[str]) -> Callable[..., Any]:
        """The text is only integers and our own names. Interpreting the polynomials would take ten times as long."""
        names = dict(self._functions)
        exec("\n    ".join([f"def compiled({_variables(range(parameters))}):", *lines]), names)
        return names.pop("compiled")  # type: ignore[no-any-return]


def _variables(numbers: Iterable[int]) -> str:
    return "".join(f"v{number}, " for number in numbers)


def _arithmetic(on_sizes: Callable[[Any, Any], Any], on_floats: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method, and its reflected one."""

    def apply(symbols: Symbols, a: Any, b: Any) -> Any:
        a, b = (each.item() if isinstance(each, np.generic) else each for each in (a, b))
        if not (isinstance(a, int | Size) and isinstance(b, int | Size)):
            return on_floats(float(a), float(b)) if float in (type(a), type(b)) else NotImplemented
        if (key := (on_sizes, a, b)) not in symbols.results:
            symbols.results[key] = on_sizes(a, b)
        return symbols.results[key]

    return lambda a, b: apply(a.symbols, a, b), lambda b, a: apply(b.symbols, a, b)


def _comparison(relation: str, subtract: Callable[[Any, Any], Any]) -> Any:
    """A method that compares a difference with 0."""
    test = {">=": operator.ge, ">": operator.gt, "==": operator.eq}[relation]

    def compare(a: "Size", b: object) -> Any:
        if not isinstance(b, int | float | np.number | Size):
            return NotImplemented
        difference = subtract(a, b)
        holds, low, high = test(hint(difference), 0), _least(difference), -_least(-difference)
        is_settled = low == high or low > 0 or high < 0 or (relation != "==" and test(low, 0) == test(high, 0))
        return holds if is_settled else a.symbols.guard(difference, relation, holds)

    return compare


def _terms(size: Any) -> _Terms:
    return size.terms if type(size) is Size else {(): int(size)}


def _symbols(*sizes: Any) -> Symbols:
    return next(size.symbols for size in sizes if type(size) is Size)


def _add(a: Any, b: Any) -> Any:
    total = Counter(_terms(a))
    total.update(_terms(b))
    return _symbols(a, b).polynomial(total)


def _multiply(a: Any, b: Any) -> Any:
    total = Counter[tuple[int, ...]]()
    for left, factor in _terms(a).items():
        total.update({tuple(sorted(left + right)): factor * other for right, other in _terms(b).items()})
    return _symbols(a, b).polynomial(total)


def _exact_quotient(a: Any, b: Any) -> Any:
    """By long division of polynomials. `None` if that leaves a rest."""
    quotient, rest = 0, a
    leading, unit = max(_terms(b).items(), key=lambda term: (len(term[0]), term[0]))
    while not same(rest, 0):
        variables, factor = max(_terms(rest).items(), key=lambda term: (len(term[0]), term[0]))
        if factor % unit or Counter(leading) - Counter(variables):
            return None
        part = _symbols(a, b).polynomial({tuple((Counter(variables) - Counter(leading)).elements()): factor // unit})
        quotient, rest = quotient + part, rest - part * b
    return quotient


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    if b == 0:
        raise ZeroDivisionError
    rest = 0 if is_symbolic(b) else _terms(a).get((), 0) % b
    if (quotient := _exact_quotient(a - rest, b)) is not None:
        return quotient, rest
    quotient, rest = _symbols(a, b).call(divmod, (a, b), 0 if min(_least(a), _least(b)) >= 0 else -inf)
    return quotient, rest


def _least(size: Any) -> float:
    return size.least if type(size) is Size else size


class Size:
    """It hashes by identity, so a set or a dict tells apart sizes that merely happen to be equal in this call."""

    __slots__ = ("hint", "least", "symbols", "terms")
    __array_ufunc__ = None

    def __init__(self, symbols: Symbols, terms: _Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.hint = self.at(symbols.hints)
        grows = all(terms[each] > 0 and min(map(symbols.least.__getitem__, each)) >= 0 for each in terms if each)
        self.least = self.at(symbols.least) if grows else -inf

    def at(self, variables: Sequence[Any]) -> Any:
        return sum(factor * prod(map(variables.__getitem__, each)) for each, factor in self.terms.items())

    def __repr__(self) -> str:
        terms = ("*".join([str(factor), *(f"v{number}" for number in each)]) for each, factor in self.terms.items())
        return f"({' + '.join(terms)})"

    __hash__ = object.__hash__
    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + b * -1, operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: int(a) / int(b), operator.truediv)
    __pow__, __rpow__ = _arithmetic(lambda a, b: int(a) ** int(b), operator.pow)
    __divmod__, __rdivmod__ = _arithmetic(_divmod, divmod)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: divmod(a, b)[0], operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: divmod(a, b)[1], operator.mod)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    __ge__ = _comparison(">=", lambda a, b: a - b)
    __le__ = _comparison(">=", lambda a, b: b - a)
    __lt__ = _comparison(">", lambda a, b: b - a)
    __gt__ = _comparison(">", lambda a, b: a - b)
    __eq__ = _comparison("==", lambda a, b: a - b)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.symbols.has_fixed_a_size = self.symbols.guard(self - self.hint, "==", True)
        return int(self.hint)

    def __format__(self, spec: str = "") -> str:
        self.symbols.guard(self - self.hint, "==", True)
        return format(self.hint, spec)

    __str__ = __format__

    def bit_length(self) -> int:
        return int(self).bit_length()


def is_symbolic(*sizes: object) -> bool:
    return Size in map(type, sizes)


def hint(size: Any) -> Any:
    """Its value in the call that is being planned, with no guard. Only speed may depend on this."""
    return size.hint if type(size) is Size else size


def typical(size: Any) -> int:
    """The hint, rounded up so that a choice made for it suits other calls too."""
    return -(-size.hint // _TYPICAL) * _TYPICAL if type(size) is Size else int(size)


def same(a: Hashable, b: Hashable) -> bool:
    """Whether two sizes or shapes are equal in every call. It needs no guard."""
    return hash(a) == hash(b) and a == b


def equal(a: int, b: int) -> bool:
    """Whether they are equal in this call. Only a yes is guarded, so only speed may depend on a no."""
    return bool(hint(a) == hint(b) and a == b)


def never_negative(size: int) -> bool:
    """Whether that is evident for every call. It needs no guard, so only speed may depend on a no."""
    return _least(size) >= 0


def divides(divisor: int, size: int) -> bool:
    """Whether it does in every call."""
    return _exact_quotient(size, divisor) is not None if is_symbolic(divisor, size) else size % divisor == 0


def deferred(function: Callable[..., Sequence[int]], *arguments: int) -> Sequence[int]:
    """Apply a pure function of ints at each call, so that its branches need no guards. It gives nothing negative."""
    return _symbols(*arguments).call(function, arguments, 0) if is_symbolic(*arguments) else function(*arguments)


def largest(sizes: Iterable[int]) -> int:
    """The `max` of 0 and some sizes, with no guard."""
    rivals: list[int] = [0]
    for size in dict.fromkeys(sizes):
        if len(rivals) > _MOST_COMPARED:
            rivals.append(size)
        elif all(_least(rival - size) < 0 for rival in rivals):
            rivals = [*(rival for rival in rivals if _least(size - rival) < 0), size]
    return rivals[0] if len(rivals) == 1 else deferred(_largest, *rivals)[0]


def _largest(*sizes: int) -> list[int]:
    return [max(sizes)]


def substituted(part: Any, evaluate: Callable[[Size], object]) -> Any:
    """A shape, or a primitive's params, with ints in place of its symbolic sizes."""
    if type(part) is Size:
        return evaluate(part)
    if isinstance(part, dict):
        return {key: substituted(each, evaluate) for key, each in part.items()}
    if isinstance(part, slice):
        return slice(*substituted((part.start, part.stop, part.step), evaluate))
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)([substituted(each, evaluate) for each in part])
    return part
