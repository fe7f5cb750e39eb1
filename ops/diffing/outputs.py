"""Whether two sides' outputs agree, in number, shape and real value. No matching of inner tensors enters into that."""

from collections.abc import Mapping
from itertools import zip_longest

from tensorops.ops.diffing import likeness
from tensorops.ops.diffing.layers import Comparison, Document
from tensorops.ops.diffing.layouts import layouts, permuted
from tensorops.ops.diffing.quantization import Values
from tensorops.ops.diffing.run import Run
from tensorops.ops.diffing.samples import paired_by_name
from tensorops.schemas.diffing import DiffTolerance
from tensorops.schemas.messages import quote
from tensorops.schemas.tensors import Shape


def paired_outputs(own: Run, other: Run) -> list[tuple[str | None, str | None]]:
    """By alias or name if each of the fewer has one, and else by position."""
    named = paired_by_name(own.outputs, own.program.aliases, other.outputs, other.program.aliases)
    if len(named) < min(len(own.outputs), len(other.outputs)):
        return list(zip_longest(own.outputs, other.outputs))
    spare = list(other.outputs)
    pairs = [(name, spare.pop(spare.index(named[name])) if named.get(name) in spare else None) for name in own.outputs]
    return [*pairs, *((None, name) for name in spare)]


class OutputTally:
    def __init__(
        self, name: str | None, matched: str | None, tolerance: DiffTolerance | None, *, may_move_channels: bool
    ) -> None:
        """The channels may lie elsewhere only in a model that takes them elsewhere."""
        self._name, self._matched, self._may_move_channels = name, matched, may_move_channels
        self._comparison, self._least_db = Comparison(tolerance), tolerance.min_sqnr_db if tolerance else None
        self._axes: Shape | None = None

    def add(self, tensors: Mapping[str, Values], theirs: Mapping[str, Values]) -> None:
        if self._name is None or self._matched is None:
            return
        own, other = tensors[self._name], theirs[self._matched]
        ways = [
            each
            for each in layouts(other.array.shape, own.array.shape)
            if permuted(other.array.shape, each) == own.array.shape
        ]
        if self._may_move_channels and ways:
            if self._axes not in ways:
                self._axes = min(ways, key=lambda axes: likeness.distance(other.arranged(axes, own.array.shape), own))
            other = other.arranged(self._axes or (), own.array.shape)
        self._comparison.add(own, other)

    def entry(self) -> Document:
        found, entry = self._comparison, {"name": self._name, "matched": self._matched}
        rule = found.misfit
        if self._name is None or self._matched is None:
            side = "this" if self._matched is None else "the other"
            rule = f"Only {side} side has the output {quote(self._name or self._matched)}."
        if rule:
            return entry | {"agree": False, "sqnr_db": None, "cosine": None, "rule": rule}
        agree = not found.count if self._least_db is None else found.loss.db >= self._least_db
        return entry | {"agree": agree, "sqnr_db": found.loss.db, "cosine": found.loss.cosine, "rule": None}
