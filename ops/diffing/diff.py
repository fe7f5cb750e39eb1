"""Runs a program beside another, or beside a device's values, and reports on each node and each output."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

from tensorops.ops.comparing import distance
from tensorops.ops.diffing import rules
from tensorops.ops.diffing.dumps import Dump
from tensorops.ops.diffing.layers import Document, LayerTally
from tensorops.ops.diffing.likeness import in_one_dtype
from tensorops.ops.diffing.outputs import OutputTally
from tensorops.ops.diffing.quantization import Values
from tensorops.ops.diffing.run import Run
from tensorops.ops.diffing.samples import Sample, Sampler
from tensorops.ops.diffing.twins import Twins
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import Reader
from tensorops.ops.programs import Program
from tensorops.schemas.diffing import MOST_DB, DiffRequest, DiffTolerance
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import about, validate
from tensorops.schemas.replies import seed_field
from tensorops.schemas.seeds import given_or_drawn

_COPIES = 8  # of the results: themselves, the other side's in their form, and those computed again from either


class Diff:
    """For each of `samples`, reserve the memory that `bytes_for` gives, and `add` it. Then take the `reply`."""

    def __init__(
        self, engine: Engine, request: DiffRequest, program: Program, against: Program | None, read: Reader
    ) -> None:
        with about("tolerance", "tolerance"):
            self._tolerance = None if request.tolerance is None else validate(DiffTolerance, request.tolerance)
        self._engine, self._request, self._program, self._against = engine, request, program, against
        self._dump = Dump(request.observed or {}, program, read, engine.limits)
        self._sampler, self._seed = Sampler(program, against, read, engine.limits), given_or_drawn(request.seed)
        self._own: Run
        self._twins: Twins | None = None
        self._names: Mapping[str, str] | None = None
        self._draws, self._is_alone, self._count = False, True, 0
        self._layers: dict[str, LayerTally] = {}
        self._outputs: list[OutputTally] = []

    def samples(self) -> Iterator[Sample]:
        """The request's."""
        if self._request.samples is None:
            yield from self.read(self._request.inputs or self._dump.inputs, is_alone=True)
        for number, given in enumerate(self._request.samples or ()):
            with about(f"sample {number}", "samples", number):
                yield from self.read(given)

    def read(self, given: Any, *, is_alone: bool = False) -> Iterator[Sample]:
        """The samples in one set of inputs. Unless it is alone, that may be a batch for a model that takes rows."""
        self._is_alone = is_alone
        for own, other, names in self._sampler.samples(given, may_split=not is_alone):
            if self._names is None:
                self._names, self._draws = names, own.graph.draws or bool(other and other.graph.draws)
                self._own = Run(self._engine, own, names, self._program)
                if self._against and other:
                    self._twins = Twins(self._own, Run(self._engine, other, names.values(), self._against), names)
            if names != self._names:
                raise InvalidRequest("it gives other inputs than the first sample does")
            yield Sample(own.seeded(self._seed), other and other.seeded(self._seed), names)

    def bytes_for(self, sample: Sample) -> int:
        needed = _COPIES * self._own.bytes_for(sample.own)
        with about("the other model", "against"):
            return needed + (2 * self._twins.other.bytes_for(sample.other) if self._twins and sample.other else 0)

    def add(self, sample: Sample) -> None:
        own, twins = self._own, self._twins
        if twins and sample.other:
            twins.execute(sample.own, sample.other)
        else:
            own.execute(sample.own)
        theirs = twins.tensors() if twins else self._dump.tensors(own)
        if not self._count:
            self._start(theirs)
        names, number = list(self._layers), None if self._is_alone else self._count
        fits = own.threads.map(lambda name: self._layers[name].add(own.tensors[name], theirs.get(name), number), names)
        fitting = {name: theirs[name] for name in compress(names, fits)}
        for output in self._outputs:
            output.add(own.tensors, twins.other.tensors if twins else theirs)
        self._count_own_differences(fitting | {name: theirs[name] for name in own.inputs if name in theirs})
        if twins:
            twins.add_own_losses({name: self._layers[name] for name in fitting})
        self._count += 1

    def reply(self) -> Document:
        """A `DiffReply`."""
        entries: dict[int, Document] = {}
        for tally in self._layers.values():
            entry = tally.entry(self._rule(tally), self._twins.gain(tally.name) if self._twins else None)
            entries[entry["node"]] = max(entries.get(entry["node"], entry), entry, key=_weight)
        layers = [entries[index] for index in sorted(entries)]
        lossy = [each for each in layers if each["own_sqnr_db"] is not None and each["own_sqnr_db"] < MOST_DB]
        worst = [each["node"] for each in sorted(lossy, key=lambda each: each["own_sqnr_db"])]
        outputs = [output.entry() for output in self._outputs]
        first = next((layer for layer in layers if layer["count"]), None)
        failed = next((output for output in outputs if not output["agree"]), None)
        agree = not (failed or (first and self._least_db is None))
        if failed and layers and not first:
            blamed = next((layer for layer in layers if layer["tensor"] == failed["name"]), layers[-1])
            first = blamed | {"rule": failed["rule"]}
        reply = {"agree": agree, "first": None if agree else first, "worst": worst, "outputs": outputs}
        return reply | {"samples": self._count, "layers": layers, **seed_field(self._seed if self._draws else None)}

    @property
    def _least_db(self) -> float | None:
        return self._tolerance.min_sqnr_db if self._tolerance else None

    def _start(self, theirs: Mapping[str, Values]) -> None:
        own, twins = self._own, self._twins
        for name, step in own.steps.items():
            matched = twins.matched(name) if twins else name if name in theirs else None
            self._layers[name] = LayerTally(name, step, matched, self._tolerance)
        pairs = twins.outputs if twins else [(name, name) for name in own.outputs if name in theirs]
        if not pairs and self._least_db is not None:
            raise InvalidRequest("min_sqnr_db judges the outputs, and observed has none of them", ("tolerance",))
        may_move = bool(twins and twins.moves_channels)
        self._outputs = [OutputTally(*pair, self._tolerance, may_move_channels=may_move) for pair in pairs]

    def _count_own_differences(self, theirs: Mapping[str, Values]) -> None:
        """Each node is given the other side's operands. A dump may lack some, which leaves its figures open."""
        own, twins = self._own, self._twins
        values = {name: each.array for name, each in own.tensors.items()}
        values |= {name: each.stored_as(own.tensors[name]) for name, each in theirs.items()}
        known = {*own.inputs, *own.constants, *theirs}
        for name, step in own.steps.items():
            replayed, tally = own.replay(name, values), self._layers[name]
            if name not in theirs:
                values[name] = values[name] if replayed is None else replayed
                continue
            if replayed is None or not (twins or known.issuperset(step.operands.values())):
                tally.own_count = None
            if replayed is None:
                tally.own_loss, tally.is_replayed = None, False
                continue
            result = own.tensors[name]._replace(array=replayed)
            count = int(distance.differing(*in_one_dtype(theirs[name], result), self._tolerance).sum())
            tally.own_count = None if tally.own_count is None else tally.own_count + count
            if count:
                nodes = twins.nodes_behind(name) if twins else ()
                is_alike = theirs[name].is_stored_as(result)
                tally.rules.add(
                    rules.explain(own, name, values, replayed, nodes, self._tolerance) if is_alike else None
                )
            if not twins and tally.own_loss:
                tally.own_loss.add(result.real(), theirs[name].real())
                tally.own_loss = None if tally.own_count is None else tally.own_loss

    def _rule(self, tally: LayerTally) -> str | None:
        if tally.accumulated.misfit or not tally.accumulated.count:
            return tally.accumulated.misfit
        if self._twins and (found := self._twins.causes(tally)):
            return " ".join(found)
        if not tally.rules:
            return rules.INHERITED if tally.is_replayed else None
        return next(iter(tally.rules)) if len(tally.rules) == 1 else None


def _weight(entry: Mapping[str, Any]) -> tuple[bool, bool]:
    """A node with several results is shown by the first that differs, or else by the first that was matched."""
    return bool(entry["count"]), entry["matched"] is not None
