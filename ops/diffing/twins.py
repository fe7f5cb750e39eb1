"""Two models whose tensors are matched: what each layer loses by itself, why, and what that costs the outputs."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from itertools import takewhile

import numpy as np

from tensorops.ops.diffing import causes
from tensorops.ops.diffing.figures import RangeUse, Ratio
from tensorops.ops.diffing.kinds import Kind
from tensorops.ops.diffing.layers import LayerTally, channel_axis
from tensorops.ops.diffing.layouts import Counterpart
from tensorops.ops.diffing.matching import Matcher
from tensorops.ops.diffing.outputs import paired_outputs
from tensorops.ops.diffing.quantization import Values, reals
from tensorops.ops.diffing.run import Run
from tensorops.ops.graphs.graph import Call, Node
from tensorops.schemas.diffing import MOST_DB
from tensorops.schemas.dtypes import Array
from tensorops.schemas.messages import about

_WITH_A_GAIN = 3  # of the worst layers; each costs one more run of the model


class Twins:
    """They are matched once, by the first sample."""

    def __init__(self, own: Run, other: Run, inputs: Mapping[str, str]) -> None:
        self.own, self.other, self._inputs = own, other, inputs
        self.outputs: list[tuple[str | None, str | None]] = []
        self._found: dict[str, Counterpart] = {}
        self._owners: dict[str, str] = {}
        self._input_uses: dict[str, RangeUse] = {}
        self._worst: list[str] = []
        self._gains: dict[str, dict[str, tuple[Ratio, Ratio]]] = defaultdict(dict)
        """For a layer and an output, its ratio with that layer's own loss and without."""

    def execute(self, own: Call, other: Call) -> None:
        """Side by side, so that one is planned while the other waits for the compiler."""

        def execute(run: Run) -> None:
            with about("the other model", "against") if run is self.other else nullcontext():
                run.execute(other if run is self.other else own)

        self.own.threads.map(execute, [self.own, self.other])
        if not self.outputs:
            self.outputs = paired_outputs(self.own, self.other)
            outputs = {name: theirs for name, theirs in self.outputs if name is not None and theirs is not None}
            self._found = Matcher(self.own, self.other, self._inputs, outputs).counterparts()
            self._owners = {found.name: name for name, found in self._found.items()}

    @property
    def moves_channels(self) -> bool:
        shapes = (
            (self.own.tensors[name].array.shape, self.other.tensors[self._inputs[name]].array.shape)
            for name in self.own.inputs
        )
        return any(own != other and len(own) == len(other) for own, other in shapes)

    def matched(self, name: str) -> str | None:
        return dict(self.outputs).get(name) or (self._found[name].name if name in self._found else None)

    def tensors(self) -> dict[str, Values]:
        """The counterparts, in the first model's layouts."""
        return {
            name: it.pulled(self.other.tensors[it.name], self.own.tensors[name]) for name, it in self._found.items()
        }

    def nodes_behind(self, name: str) -> list[Node]:
        """The other model's nodes that stand for one of the first's."""
        return [node for step in self._segment(name) for node in self.other.steps[step].nodes]

    @np.errstate(all="ignore")
    def add_own_losses(self, layers: Mapping[str, LayerTally]) -> None:
        """Both models' nodes get the first one's operands, as the second can hold them.

        So the rounding or clipping of a tensor counts once, toward the layer that gives it.
        """
        own, other = self.own, self.other
        given, held = dict[str, Array](), dict[str, Array]()
        for name in layers:
            found, values = self._found[name], own.tensors[name]
            if values.is_comparable(theirs := other.tensors[found.name]):
                given[found.name] = found.pushed(values, theirs)
                held[name] = found.pulled(theirs._replace(array=given[found.name]), values).stored_as(values)
        expected, actual = own.sweep(held.get), other.sweep(given.get)
        errors = {}
        for name, tally in layers.items():
            found, values = self._found[name], own.tensors[name]
            if not (tally.own_loss and name in expected and found.name in actual):
                tally.own_loss = None
                continue
            theirs = found.pulled(other.tensors[found.name]._replace(array=actual.pop(found.name)), values)
            right, wrong = reals(values._replace(array=expected.pop(name)), theirs)
            tally.own_loss.add(right, wrong)
            if values.is_real and tally.own_loss.noise:
                errors[name] = wrong - right
        self._add_input_uses()
        losses = {name: tally.own_loss.db for name, tally in layers.items() if tally.own_loss}
        self._worst = sorted((name for name in errors if losses[name] < MOST_DB), key=losses.__getitem__)[:_WITH_A_GAIN]
        self._add_gains(errors)

    def gain(self, name: str) -> float | None:
        """In the worst output, over the samples after which it was among the worst. Errors may cancel by chance."""
        if name not in self._worst or not (ratios := self._gains[name].values()):
            return None
        return max(min(without.db for _, without in ratios) - min(with_it.db for with_it, _ in ratios), 0.0)

    def causes(self, tally: LayerTally) -> list[str]:
        if not ((loss := tally.own_loss) and loss.db < MOST_DB):
            return []
        name, steps = tally.name, self.own.segment(tally.name, self._found.__contains__)
        found: list[str] = []
        if not any(causes.byte_weights(self.own, step) for step in steps):
            products = [step for step in self._segment(name) if self.other.kind(step) is Kind.PRODUCT]
            found += causes.of_weights(self.other, products, loss)
        if tally.use and not self.own.tensors[name].is_stored_as(self.other.tensors[self._found[name].name]):
            found += causes.of_range(tally.use, loss, "result")
        for source in self._input_uses.keys() & {operand for step in steps for operand in self.own.operands(step)}:
            found += causes.of_range(self._input_uses[source], loss, "input")
        return found

    def _segment(self, name: str) -> list[str]:
        theirs = self._found[name].name
        return self.other.segment(theirs, self._owners.__contains__) if theirs in self.other.steps else []

    def _add_input_uses(self) -> None:
        """Of the inputs that only the other model quantises, as they come or at once."""
        for name in self.own.inputs:
            theirs, real = self._inputs[name], self.own.tensors[name]
            readers = (each for each in self.other.readers[theirs] if self.other.kind(each) is Kind.CONVERSION)
            forms = (self.other.tensors[each] for each in (theirs, *readers))
            quantized = next((each for each in forms if each.quantization and each.quantization.axis is None), None)
            if quantized and real.is_real and not real.is_stored_as(quantized):
                op = next((self.own.steps[reader].op for reader in self.own.readers[name]), "")
                use = self._input_uses.setdefault(name, RangeUse(quantized))
                use.add(real.real(), quantized, channel_axis(op, real.array))

    def _add_gains(self, errors: Mapping[str, Array]) -> None:
        """The first model is run with each layer's own error added to its result, and again with one left out.

        A float layer in the second model would not do: the next layer would quantise its result by the same range.
        """

        def with_error(spared: str | None, name: str, result: Array) -> Array:
            if name == spared or name not in errors:
                return result
            values = self.own.tensors[name]._replace(array=result)
            return Values(values.real() + errors[name]).stored_as(values)

        def outputs_of(results: Mapping[str, Array], spared: str | None) -> dict[str, Array]:
            real = (name for name in self.own.outputs if name in results and self.own.tensors[name].is_real)
            return {
                name: self.own.tensors[name]._replace(array=with_error(spared, name, results[name])).real()
                for name in real
            }

        results = self.own.sweep(partial(with_error, None)) if self._worst else {}
        with_all = outputs_of(results, None)
        for layer in self._worst:
            unchanged = {name: results[name] for name in takewhile(layer.__ne__, results)}
            for name, without in outputs_of(self.own.sweep(partial(with_error, layer), unchanged), layer).items():
                ratios = self._gains[layer].setdefault(name, (Ratio(), Ratio()))
                for ratio, values in zip(ratios, (with_all.get(name, without), without), strict=True):
                    ratio.add(self.own.tensors[name].real(), values)
