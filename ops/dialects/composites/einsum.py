"""Einstein summation, as transposes and products of matrices."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple, TypeAlias

from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.value import Value
from tensorops.schemas.errors import ArityMismatch, InvalidValue, LimitExceeded, RankMismatch, ShapeMismatch
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import show

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_MOST_OPERANDS = 32

Label: TypeAlias = str | int
"""A letter, or an axis of the ellipsis counted from its end."""


class _Term(NamedTuple):
    value: Value
    labels: tuple[Label, ...]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def stretched(self, sizes: dict[Label, int]) -> "_Term":
        return _Term(prim.broadcast_to(self.value, tuple((self.sizes | sizes).values())), self.labels)

    def grouped(self, *groups: Sequence[Label]) -> Value:
        """With one axis for each group of labels."""
        ordered = prim.transpose(self.value, [self.labels.index(label) for group in groups for label in group])
        return prim.reshape(ordered, [prod(self.sizes[label] for label in group) for group in groups])


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """The operands have one dtype. The pair whose product has the fewest axes is contracted first.

    No choice looks at a size, since a row's bits would then depend on its batch.
    """
    inputs, output = _labels(equation, operands)
    terms = [_diagonal(_Term(*pair)) for pair in zip(operands, inputs, strict=True)]
    _require_broadcastable(terms)

    def needed_beyond(*numbers: int) -> set[Label]:
        return set(output).union(*(term.labels for number, term in enumerate(terms) if number not in numbers))

    def rank_of(pair: tuple[int, int]) -> int:
        return len(needed_beyond(*pair) & {*terms[pair[0]].labels, *terms[pair[1]].labels})

    terms = [_summed(term, needed_beyond(number)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(combinations(range(len(terms)), 2), key=rank_of)
        terms[first] = _contracted(terms[first], terms[second], needed_beyond(first, second))
        del terms[second]
    return terms[0].grouped(*([label] for label in output)).to(operands[0].dtype)


def _labels(equation: str, operands: Sequence[Value]) -> tuple[list[tuple[Label, ...]], tuple[Label, ...]]:
    """Those of each operand, and those of the result."""
    if len(operands) > _MOST_OPERANDS:
        raise LimitExceeded(f"got {len(operands):,} operands, over the fixed limit of {_MOST_OPERANDS}")
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise ArityMismatch(f"the equation {quote(equation)} is for {len(texts)} operands, got {len(operands)}")
    inputs = []
    for text, operand in zip(texts, operands, strict=True):
        inputs.append(_parsed(text, operand.rank - len(text.replace("...", ""))))
        if len(inputs[-1]) != operand.rank:
            raise RankMismatch(f"the term {quote(text)} does not fit an operand of shape {show(operand.shape)}")
    counts = Counter(label for labels in inputs for label in labels)
    unnamed = sum(isinstance(label, int) for label in counts)
    once = "".join(sorted(label for label, count in counts.items() if isinstance(label, str) and count == 1))
    output = _parsed(right if arrow else f"...{once}", unnamed)
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise InvalidValue(f"each letter after -> must come once there, and also before it, got {quote(equation)}")
    if unnamed and -1 not in output:
        raise InvalidValue(f"the operands have axes under ..., so the result needs ... too, got {quote(equation)}")
    return inputs, output


def _parsed(text: str, unnamed: int) -> tuple[Label, ...]:
    if not (found := _TERM.fullmatch(text)):
        raise InvalidValue(f"a term of the equation holds letters, and ... at most once, got {quote(text)}")
    return (*found[1], *(range(-unnamed, 0) if found[2] else ()), *found[3])


def _diagonal(term: _Term) -> _Term:
    """With one axis for each label."""
    x, labels = term
    for label, count in Counter(labels).items():
        if count > 1:
            same, others = ([axis for axis, each in enumerate(labels) if (each == label) is it] for it in (True, False))
            if len({x.shape[axis] for axis in same}) > 1:
                raise ShapeMismatch(f"the axes named {label} need equal sizes, got shape {show(term.value.shape)}")
            size, rest = x.shape[same[0]], [x.shape[axis] for axis in others]
            flat = prim.reshape(prim.transpose(x, [*others, *same]), [*rest, size**count])
            x = prim.slice_axis(flat, -1, slice(None, None, sum(size**power for power in range(count))))
            labels = (*(labels[axis] for axis in others), label)
    return _Term(x, labels)


def _require_broadcastable(terms: Sequence[_Term]) -> None:
    sizes: dict[Label, int] = {}
    for label, size in (pair for term in terms for pair in term.sizes.items()):
        if sizes.setdefault(label, size) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            named = f"named {label}" if isinstance(label, str) else "under ..."
            raise ShapeMismatch(f"the axes {named} do not broadcast, got sizes {sizes[label]} and {size}")


def _summed(term: _Term, needed: Collection[Label]) -> _Term:
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in needed]):
        return term
    total = prim.reduce("add", prim.widened(term.value), axes)
    return _Term(total, tuple(label for label in term.labels if label in needed))


def _contracted(a: _Term, b: _Term, needed: Collection[Label]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in own.labels if label not in other.labels] for own, other in ((a, b), (b, a)))
    labels, sizes = (
        (*batch, *rows, *columns),
        a.sizes | {label: size for label, size in b.sizes.items() if size != 1 or label not in a.labels},
    )
    if inner and (rows or columns):
        left, right = (term.stretched({label: sizes[label] for label in inner}) for term in (a, b))
        stack = [[label] for label in batch]
        factors = left.grouped(*stack, rows, inner), right.grouped(*stack, inner, columns)
        product = prim.matmul(*factors, prim.widened(a.value).dtype)
    else:  # There are no matrices, so it can fuse with its neighbours.
        x, y = (term.grouped(*([label] * (label in term.labels) for label in (*labels, *inner))) for term in (a, b))
        product = prim.widened(x) * prim.widened(y)
        product = prim.reduce("add", product, range(len(labels), product.rank)) if inner else product
    return _Term(prim.reshape(product, [sizes[label] for label in labels]), labels)
