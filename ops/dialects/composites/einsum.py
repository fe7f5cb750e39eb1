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

    def grouped(self, *groups: Sequence[Label]) -> Value:
        """With one axis for each group of labels."""
        ordered = prim.transpose(self.value, [self.labels.index(label) for group in groups for label in group])
        return prim.reshape(ordered, [prod(self.sizes[label] for label in group) for group in groups])


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """The operands have one dtype. The pair with the smallest product is always contracted first."""
    inputs, output = _labels(equation, operands)
    terms = [_diagonal(_Term(*pair)) for pair in zip(operands, inputs, strict=True)]
    sizes = _sizes(terms)
    terms = [_without_stretched_axes(term, sizes) for term in terms]

    def needed_beyond(*numbers: int) -> set[Label]:
        return set(output).union(*(term.labels for number, term in enumerate(terms) if number not in numbers))

    def size_of(pair: tuple[int, int]) -> int:
        return prod(map(sizes.__getitem__, needed_beyond(*pair) & {*terms[pair[0]].labels, *terms[pair[1]].labels}))

    terms = [_summed(term, needed_beyond(number)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(combinations(range(len(terms)), 2), key=size_of)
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


def _sizes(terms: Sequence[_Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for label, size in (pair for term in terms for pair in term.sizes.items()):
        if sizes.setdefault(label, size) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            named = f"named {label}" if isinstance(label, str) else "under ..."
            raise ShapeMismatch(f"the axes {named} do not broadcast, got sizes {sizes[label]} and {size}")
    return sizes


def _without_stretched_axes(term: _Term, sizes: dict[Label, int]) -> _Term:
    kept = {label: size for label, size in term.sizes.items() if size == sizes[label]}
    return _Term(prim.reshape(term.value, list(kept.values())), tuple(kept))


def _summed(term: _Term, needed: Collection[Label]) -> _Term:
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in needed]):
        return term
    total = prim.reduce("add", prim.widened(term.value), axes)
    return _Term(total, tuple(label for label in term.labels if label in needed))


def _contracted(a: _Term, b: _Term, needed: Collection[Label]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in own.labels if label not in other.labels] for own, other in ((a, b), (b, a)))
    left, right = a.grouped(batch, rows, inner), b.grouped(batch, inner, columns)
    if left.shape[-1] == 1 or left.shape[1] == right.shape[2] == 1:  # no matrices, so it can fuse with its neighbours
        product = prim.widened(left) * prim.widened(right if left.shape[-1] == 1 else prim.transpose(right, [0, 2, 1]))
        product = product if left.shape[-1] == 1 else prim.reduce("add", product, -1)
    else:
        product = prim.matmul(left, right, prim.widened(left).dtype)
    labels, sizes = (*batch, *rows, *columns), a.sizes | b.sizes
    return _Term(prim.reshape(product, [sizes[label] for label in labels]), labels)
