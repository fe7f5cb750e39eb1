"""What a suite reports: the figures of each case, and rows that compare two of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

OURS = "tensorops"


class Missing(Exception):
    """A contender could not be installed, started or run, or it gave a wrong result."""


class Unsupported(Exception):
    """A contender has no way to do this case."""


@dataclass
class Figures:
    """One case: a figure for each contender in each round, or the reason why it has none.

    A name such as `torch/out` is a variant of the contender `torch`.
    """

    case: str
    unit: Literal["s", "s/GB", "s/Gi", "B", "B/element", "requests/s", "files", "of the best peer's time"] = "s"
    rounds: dict[str, list[float]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, figure: float) -> None:
        self.rounds.setdefault(name, []).append(figure)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A contender that fails in here loses its figures and is reported. The others go on."""
        try:
            yield
        except Unsupported as reason:
            self.unsupported[name] = str(reason)
        except (Missing, OSError) as reason:
            self.rounds.pop(name, None)
            self.missing[name] = str(reason)

    def scaled(self, unit: Literal["s/GB", "s/Gi", "B/element"], divisors: dict[str, float]) -> "Figures":
        """Each contender's figures over the amount of work it did."""
        rounds = {name: [figure / divisors[name] for figure in figures] for name, figures in self.rounds.items()}
        return Figures(self.case, unit, rounds, self.missing, self.unsupported)

    def beats(self, *peers: str, by: float | None = None, ours: str = OURS, label: str = "") -> "Row":
        """How many times better we are than the best of these peers, in any variant. `by` is the least allowed."""
        return Row(self, ours, peers, "beats", by, label)

    def within(self, *floors: str, times: float | None = None, ours: str = OURS, label: str = "") -> "Row":
        """How many times the least of these floors we take. `times` is the most allowed."""
        return Row(self, ours, floors, "within", times, label)


@dataclass
class Row:
    figures: Figures
    ours: str
    others: tuple[str, ...]
    kind: Literal["beats", "within"]
    target: float | None
    label: str

    @property
    def title(self) -> str:
        return f"{self.figures.case}: {self.label}" if self.label else self.figures.case

    @property
    def other(self) -> str | None:
        """The best of the others that were measured."""
        best = max if self._more_is_better else min
        rounds = self.figures.rounds
        return best(filter(self._is_other, rounds), key=lambda name: median(rounds[name]), default=None)

    @property
    def ratios(self) -> list[float]:
        """One for each round, as figures taken close together share the machine's mood."""
        rounds = self.figures.rounds
        if self.other is None or self.ours not in rounds:
            return []
        pairs = zip(rounds[self.ours], rounds[self.other], strict=True)
        inverted = (self.kind == "beats") != self._more_is_better
        return [other / ours if inverted else ours / other for ours, other in pairs]

    @property
    def verdict(self) -> str:
        if not self.ratios:
            return "not measured"
        if self.target is None:
            return ""
        ratio = median(self.ratios)
        verdict = "met" if (ratio >= self.target if self.kind == "beats" else ratio <= self.target) else "missed"
        absent = ", ".join(filter(self._is_other, self.figures.missing))
        return f"{verdict}, without {absent}" if absent else verdict

    @property
    def _more_is_better(self) -> bool:
        return self.figures.unit in ("requests/s", "files")

    def _is_other(self, name: str) -> bool:
        return name != self.ours and (name in self.others or name.partition("/")[0] in self.others)
