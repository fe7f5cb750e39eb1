"""What follows from what in a model, and which of its nodes only convert or copy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from tensorops.ops.diffing.kinds import Kind
from tensorops.ops.diffing.run import Run


class Work(NamedTuple):
    """What some steps do, apart from converting and copying."""

    products: int | None
    """`None` if one op stands for several."""
    others: int
    """A further input counts too."""

    def fits(self, other: "Work") -> bool:
        counts = self.products, other.products
        return self.products == other.products or (None in counts and 0 not in counts)


class Reach(NamedTuple):
    """What the counterparts of some tensors say about those of later ones, as sets of tensors."""

    own: int = 0
    """This side's, up to those tensors."""
    other: int = 0
    """The other side's, up to their counterparts."""
    region: int = -1
    """Those that follow from all of the counterparts."""

    @classmethod
    def of_all(cls, parts: Iterable["Reach"]) -> "Reach":
        return reduce(lambda a, b: cls(a.own | b.own, a.other | b.other, a.region & b.region), parts, cls())


class Wiring:
    """A set of tensors is an integer, with one bit for each that an input reaches."""

    def __init__(self, run: Run) -> None:
        self._run, self._names = run, [*run.inputs, *(name for name in run.steps if name not in run.constants)]
        self.bits = {name: 1 << place for place, name in enumerate(self._names)}
        self.preceding, self.following = dict(self.bits), dict(self.bits)
        """Both include the tensor itself."""
        self.of_kind: dict[Kind | None, int] = defaultdict(int)
        self.of_size: dict[int, int] = defaultdict(int)
        self.origins: dict[str, str] = {}
        """For each tensor, the first that it is an exact copy of. Later nodes may read either."""
        for name in self._names:
            self.of_kind[run.kind(name)] |= self.bits[name]
            self.of_size[run.tensors[name].array.size] |= self.bits[name]
            for operand in (operands := run.operands(name)):
                self.preceding[name] |= self.preceding[operand]
            is_copy = run.kind(name) is Kind.COPY or self.widens(name)
            self.origins[name] = self.origins[operands[0]] if is_copy else name
        for name in reversed(self._names):
            for operand in run.operands(name):
                self.following[operand] |= self.following[name]

    def names(self, tensors: int) -> Iterator[str]:
        while tensors:
            yield self._names[(tensors & -tensors).bit_length() - 1]
            tensors &= tensors - 1

    def work(self, tensors: int) -> Work:
        products = None if tensors & self.of_kind[Kind.PRODUCTS] else (tensors & self.of_kind[Kind.PRODUCT]).bit_count()
        others = reduce(or_, (self.of_kind[kind] for kind in (Kind.OTHER, Kind.CLAMP, Kind.SELECTION, None)))
        return Work(products, (tensors & others).bit_count())

    def rounds(self, name: str) -> bool:
        """Whether it is a quantisation, or a cast to a narrower float."""
        return self._added_bytes(name) < 0

    def widens(self, name: str) -> bool:
        return self._added_bytes(name) > 0

    def sole_reader(self, name: str) -> str | None:
        readers = self._run.readers[name]
        return readers[0] if len(readers) == 1 and name not in self._run.outputs else None

    def rounding_after(self, name: str) -> str | None:
        return reader if (reader := self.sole_reader(name)) and self.rounds(reader) else None

    def fused_into(self, output: str, kind: Kind | None) -> Iterator[str]:
        """The tensors that an output only copies or rounds, if the other side's output is of a kind that does more.

        They include that work, unless the rounding stands for a ReLU.
        """
        while kind not in (Kind.COPY, Kind.CONVERSION) and (
            self.origins.get(output, output) != output or (kind is not Kind.CLAMP and self.rounds(output))
        ):
            yield (output := self._run.operands(output)[0])

    def is_clamped(self, name: str) -> bool:
        """Whether it goes, as it is or widened, into an activation such as ReLU."""
        readers = self._run.readers[name]
        return any(
            self._run.kind(each) is Kind.CLAMP or (self.widens(each) and self.is_clamped(each)) for each in readers
        )

    def _added_bytes(self, name: str) -> int:
        if self._run.kind(name) is not Kind.CONVERSION or name in self._run.constants:
            return 0
        result, source = self._run.tensors[name], self._run.tensors[self._run.operands(name)[0]]
        is_plain = result.is_real and source.is_real and result.array.shape == source.array.shape
        return result.array.itemsize - source.array.itemsize if is_plain else 0
