"""Plans with symbolic sizes, each of which serves every call that passes its guards."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeAlias

from tensorops.ops.backends import SymbolicExecutable
from tensorops.ops.cancellation import Mutex
from tensorops.ops.checking.checker import Result
from tensorops.ops.checking.oracles import FIRST_ANSWER
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.ir.symbolic import Symbols
from tensorops.ops.planning.plan import Plan
from tensorops.schemas.limits import KIB
from tensorops.schemas.tensors import Scalar, Tensor

_MOST_TEMPLATES, _MOST_MISSES = 64, 8
_PATIENCE = 5
_LARGEST_DECIDING = 64 * KIB

Deciding: TypeAlias = tuple[tuple[Name, bytes | None], ...]
"""Some inputs' values. `None` is for one that has no data, or too much of it to be a part of a key."""


class Template(NamedTuple):
    sizes: Sequence[int]
    """Of the call that it was made for."""
    bind_symbols: Callable[..., tuple[int, ...] | None]
    results: Sequence[Result]
    plan: Plan
    executable: SymbolicExecutable
    deciding: Deciding
    question: int | None


@dataclass
class Family:
    """The calls of one graph that differ only in their sizes."""

    sizes: Sequence[int]
    """The first call's."""
    free: set[int]
    """The positions of those that a program declares free, that earlier stages gave, or that have changed since."""
    patience: int
    """For how many more calls exact plans will do. A graph may well never come again, unlike a program."""
    templates: list[Template] = field(default_factory=list)
    misses: int = 0
    """Calls that no template suited, less those that one did."""
    lock: Mutex = field(default_factory=Mutex)

    @classmethod
    def of(cls, call: Call) -> "Family":
        declared = call.graph.program.free_axes if call.graph.program else {}
        axes = [(name, axis) for name, given in call.inputs.items() for axis in range(len(getattr(given, "shape", ())))]
        free = {place for place, (name, axis) in enumerate(axes) if axis in declared.get(name, ())}
        free |= {place for place, (name, _) in enumerate(axes) if isinstance(name, int) and name >= FIRST_ANSWER}
        return cls(input_sizes(call), free, 0 if call.graph.program else _PATIENCE)

    def find(self, call: Call) -> tuple[Template, Sequence[int]] | None:
        """A template that the call suits, and its variables."""
        sizes = input_sizes(call)
        for template in self.templates:
            variables = template.bind_symbols(*sizes)
            if variables and template.deciding == deciding_values(call, [name for name, _ in template.deciding]):
                self.misses = max(self.misses - 1, 0)
                return template, variables
        return None

    def admit(self, call: Call) -> bool:
        """Whether to make a template for a call that suits none."""
        sizes = input_sizes(call)
        self.free |= {place for place, size in enumerate(sizes) if size != self.sizes[place]}
        self.patience -= 1
        if self.patience > 0 or all(sizes[place] < 2 for place in self.free):
            return False
        self.misses += 1  # While templates fail, or each suits one call, attempts grow rare.
        return self.misses <= _MOST_MISSES or self.misses.bit_count() == 1

    def symbols(self, call: Call) -> Symbols:
        return Symbols(input_sizes(call), self.free, earlier=[template.sizes for template in self.templates])

    def add(self, template: Template | None) -> None:
        if template:
            self.templates = [template, *self.templates][:_MOST_TEMPLATES]
            self.misses += 1  # Its own call is about to count as a hit.


def deciding_values(call: Call, names: Sequence[Name]) -> Deciding:
    arrays = [(name, getattr(call.inputs[name], "array", None)) for name in names]
    return tuple(
        (name, None if each is None or each.nbytes > _LARGEST_DECIDING else each.tobytes()) for name, each in arrays
    )


def family_key(call: Call) -> Hashable:
    forms = [
        repr(given.value) if isinstance(given, Scalar) else (given.dtype, len(given.shape), given.placement)
        for given in call.inputs.values()
    ]
    return Family, call.graph.key, *call.inputs, *forms


def input_sizes(call: Call) -> list[int]:
    return [size for given in call.inputs.values() if isinstance(given, Tensor) for size in given.shape]


def with_sizes(call: Call, sizes: Sequence[int]) -> Call:
    rest = iter(sizes)
    inputs = {
        name: given._replace(shape=tuple(islice(rest, len(given.shape)))) if isinstance(given, Tensor) else given
        for name, given in call.inputs.items()
    }
    return Call(call.graph, inputs)
