"""Finds which tensors of two models correspond, when names may be lost, and nodes fused, split or quantised.

The wiring comes first: a node's counterpart follows from those of its operands, through as many products. Then comes a
name. Values decide the rest: the node is computed again from its operands' counterparts, which leaves out any inherited
difference, and the nearest tensor wins if it is near enough.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import filterfalse, islice
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.diffing import likeness
from tensorops.ops.diffing.kinds import Kind, plain_name
from tensorops.ops.diffing.layouts import Counterpart, layouts
from tensorops.ops.diffing.quantization import Values
from tensorops.ops.diffing.run import Run
from tensorops.ops.diffing.wiring import Reach, Wiring, Work

_NEAR = 0.25  # Unrelated tensors are about 1.4 apart.
_RELATED = 0.5  # as a correlation
_WORTH_OF_A_NAME, _WORTH_OF_A_PLACE = 4, 1.25  # Another tensor must be this many times nearer.
_BETTER, _NO_WORSE = 0.5, 1.25  # times the distance of a node, once what it follows from is matched anew
_CANDIDATES = 64  # for each tensor, the first in the other model's order
_SECOND_THOUGHTS = 6  # how many earlier tensors, and candidates for each, are tried when a node does not fit
_FUSED = "fused_activation_function"
_QUANTIZERS_SUFFIX = re.compile(r"_(quantized|(Deq|Q)uantizeLinear_(In|Out)put)$")


class _Match(NamedTuple):
    counterpart: Counterpart | None
    values: Values
    """The counterpart's or, without one, what follows from the counterparts before it."""
    reach: Reach
    is_near: bool = False


_Matches: TypeAlias = ChainMap[str, _Match]


class _Choice(NamedTuple):
    counterpart: Counterpart | None = None
    distance: float = np.inf
    is_certain: bool = False
    is_same_op: bool = False
    """And at the same place in the wiring."""


class _Proof(Enum):
    """How well a node must fit, for an earlier tensor to be matched anew."""

    NO_WORSE = auto()
    """That tensor's own values speak for it."""
    BETTER = auto()
    EXACT = auto()
    """They speak against it, and a later op of the node's kind might fit somewhat better by chance."""

    def is_met(self, before: float, after: float, *, keeps_its_op: bool) -> bool:
        if self is _Proof.NO_WORSE:
            return after <= _NO_WORSE * before
        is_better = keeps_its_op and after < min(_BETTER * before, _NEAR)
        return is_better and (self is _Proof.BETTER or after == 0)


class _Candidate(NamedTuple):
    name: str
    own_work: Work
    work: Work
    """What leads to it from the counterparts before it, as `own_work` leads to the node."""


class Matcher:
    def __init__(self, own: Run, other: Run, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        """`inputs` and `outputs` have the other side's for each of this side's."""
        self._own, self._other, self._ours, self._theirs = own, other, Wiring(own), Wiring(other)
        self._are_alike = _outline(own) == _outline(other)
        self._outputs = {name: self._before_widening(name, theirs) for name, theirs in outputs.items()}
        self._reserved = {
            each for name, theirs in self._outputs.items() for each in self._ours.fused_into(name, other.kind(theirs))
        }
        """This side's tensors whose counterpart could only be an output's."""
        self._owners = {
            each: name
            for name, theirs in self._outputs.items()
            for each in self._theirs.fused_into(theirs, own.kind(name))
        } | {theirs: name for name, theirs in self._outputs.items()}
        """This side's tensor that last took each of the other's."""
        self._matches: _Matches = ChainMap()
        for name in own.inputs:
            self._matches[name] = _Match(None, own.tensors[name], self._reach_of(name, inputs[name]))

    def counterparts(self) -> dict[str, Counterpart]:
        for name in self._own.steps:
            trial = self._matches.new_child()
            if self._are_alike or name in self._own.constants:
                self._settle(name, self._namesake(name), self._own.tensors[name], trial)
            elif not self._take_over(name, trial):
                choice = self._choose(name, expected := self._expected(name, trial), trial)
                if better := self._reconsider(name, choice, expected):
                    trial, choice, expected = better
                self._settle(name, choice.counterpart if choice.is_certain else None, expected, trial)
            self._matches.update(trial.maps[0])
            self._owners |= {each.counterpart.name: own for own, each in trial.maps[0].items() if each.counterpart}
        return {name: each.counterpart for name, each in self._matches.items() if each.counterpart}

    def _before_widening(self, name: str, theirs: str) -> str:
        """Later nodes may read an output from before it was dequantised."""
        is_plain = self._are_alike or self._own.kind(name) is Kind.CONVERSION or not self._theirs.widens(theirs)
        return theirs if is_plain else self._other.operands(theirs)[0]

    def _namesake(self, name: str) -> Counterpart | None:
        """For a constant, or where all the wiring is the same."""
        if name in self._outputs or name in self._other.steps:
            gap, found = self._laid_out(self._outputs.get(name, name), self._own.tensors[name])
            if name in self._outputs or not gap or (self._are_alike and gap < np.inf):
                return found
        return None

    def _expected(self, name: str, matches: _Matches) -> Values:
        operands = {each: matches[each].values.array for each in self._own.steps[name].operands.values()}
        replayed, own = self._own.replay(name, operands), self._own.tensors[name]
        return own if replayed is None else own._replace(array=replayed)

    def _settle(self, name: str, found: Counterpart | None, expected: Values, matches: _Matches) -> None:
        gap = likeness.distance(theirs := self._pulled(found, expected), expected) if found else np.inf
        values = expected._replace(array=theirs.stored_as(expected)) if gap < np.inf else expected
        reach = self._reach_of(name, found.name) if found else self._reach(name, matches)
        matches[name] = _Match(found, values, reach, gap < _NEAR)

    def _reach_of(self, name: str, theirs: str) -> Reach:
        if name not in self._ours.bits or theirs not in self._theirs.bits:
            return Reach()
        origin = self._theirs.origins[theirs]
        return Reach(self._ours.preceding[name], self._theirs.preceding[theirs], self._theirs.following[origin])

    def _reach(self, name: str, matches: _Matches) -> Reach:
        return Reach.of_all(matches[operand].reach for operand in self._own.operands(name))

    def _pulled(self, found: Counterpart, like: Values) -> Values:
        return found.pulled(self._other.tensors[found.name], like)

    def _laid_out(self, theirs: str, expected: Values) -> tuple[float, Counterpart]:
        """Its distance in the usual layout, unless another that has the same shape is clearly related."""
        ways = layouts(self._other.tensors[theirs].array.shape, expected.array.shape)
        found, *others = [Counterpart(theirs, axes) for axes in ways or [()]]
        if others:
            related = {each: likeness.correlation(self._pulled(each, expected), expected) for each in (found, *others)}
            found = max(related, key=lambda each: max(abs(related[each]), _RELATED))
        return likeness.distance(self._pulled(found, expected), expected), found

    def _candidates(self, name: str, matches: _Matches) -> Iterator[_Candidate]:
        """None is only the node's own input again. A quantised form is reached by way of what it rounds."""
        reach, own, kind, theirs = (
            self._reach(name, matches),
            self._own.tensors[name],
            self._own.kind(name),
            self._theirs,
        )
        own_work = self._ours.work(self._ours.preceding[name] & ~reach.own)
        only_widens = self._ours.widens(name) and own_work == Work(0, 0)
        for each in islice(theirs.names(reach.region & ~reach.other & theirs.of_size[own.array.size]), _CANDIDATES):
            steps = theirs.preceding[each] & ~reach.other
            if any(work := theirs.work(steps)) or work.products is None:
                is_wanted = not (only_widens or theirs.widens(each) or theirs.rounds(each))
            elif kind is Kind.CLAMP:  # onnxruntime drops a ReLU before a quantisation whose range starts at 0.
                is_wanted = steps == theirs.bits[each] and theirs.rounds(each) and not theirs.is_clamped(each)
            else:
                is_wanted = kind is self._other.kind(each)
            if is_wanted and self._is_free(each, name, matches) and self._other.tensors[each].is_comparable(own):
                yield _Candidate(each, own_work, work)

    def _is_free(self, theirs: str, name: str, matches: _Matches) -> bool:
        if (owner := self._owners.get(theirs, name)) == name or owner in self._outputs or name in self._reserved:
            return owner == name and name not in self._reserved
        return not (found := matches[owner].counterpart) or found.name != theirs

    def _choose(self, name: str, expected: Values, matches: _Matches) -> _Choice:
        if name in self._outputs:
            gap, found = self._laid_out(self._outputs[name], expected)
            return _Choice(found, gap, is_certain=True)
        candidates = list(self._candidates(name, matches))
        fitting = [each for each in candidates if each.own_work.fits(each.work)]
        ranked = [self._weigh(name, expected, each) for each in fitting or candidates]
        _, best = min(ranked, key=lambda pair: pair[0], default=((), _Choice()))
        return best._replace(counterpart=best.counterpart and self._rounded(name, best.counterpart, matches))

    def _weigh(self, name: str, expected: Values, candidate: _Candidate) -> tuple[tuple[float, ...], _Choice]:
        """Its rank, of which the lowest wins. Converters number their tensors, so a name counts only with like work."""
        check_cancelled()
        (theirs, own_work, work), kind = candidate, self._own.kind(name)
        gap, found = self._laid_out(theirs, expected)
        has_products = own_work.products != 0
        is_alike = kind is not Kind.COPY and (own_work.fits(work) if has_products else own_work == work)
        is_named = is_alike and _stem(theirs) == _stem(name)
        is_certain = gap < _NEAR or is_named or (kind is Kind.CLAMP and (own_work, work) == (Work(0, 1), Work(0, 0)))
        is_same_op = _signature(self._own, name) == _signature(self._other, theirs)
        if (
            not is_certain
            and is_alike
            and ((own_work.products == work.products and kind is Kind.PRODUCT) or is_same_op)
        ):
            is_certain = likeness.correlation(self._pulled(found, expected), expected) > _RELATED
        is_reshaped = self._other.tensors[theirs].array.shape != expected.array.shape
        worth = _WORTH_OF_A_NAME if is_named else _WORTH_OF_A_PLACE if own_work == work else 1
        rank = not is_certain, gap / worth, not is_named, is_reshaped
        return rank, _Choice(found, gap, is_certain, is_alike and is_same_op)

    def _rounded(self, name: str, found: Counterpart, matches: _Matches) -> Counterpart:
        """A layer answers for the rounding of its result, unless that stands for this side's next node."""
        rounding, reader = self._theirs.rounding_after(found.name), self._ours.sole_reader(name)
        if not rounding or self._ours.rounding_after(name) or not self._is_free(rounding, name, matches):
            return found
        is_clamped = reader and self._own.kind(reader) is Kind.CLAMP and _stem(rounding) != name
        return found if is_clamped and not self._theirs.is_clamped(rounding) else found._replace(name=rounding)

    def _take_over(self, name: str, matches: _Matches) -> bool:
        """The same, where only this side rounds: it takes its operand's counterpart, or the ReLU after that."""
        (source, *_), theirs = self._own.operands(name), self._theirs
        found = matches[source].counterpart if self._ours.rounding_after(source) == name else None
        if not found or name in self._outputs or theirs.rounding_after(found.name):
            return False
        expected, reader = self._expected(name, matches), theirs.sole_reader(found.name)
        if reader and self._other.kind(reader) is Kind.CLAMP and not self._ours.is_clamped(name):
            found = found._replace(name=reader)
        else:
            self._settle(source, None, self._expected(source, matches), matches)
        self._settle(name, found if self._is_free(found.name, name, matches) else None, expected, matches)
        return True

    def _reconsider(self, name: str, choice: _Choice, expected: Values) -> tuple[_Matches, _Choice, Values] | None:
        """A tensor shows what it stands for by being what the next node was given.

        That finds one into which the other model has fused further nodes, and one with a gross fault. But a node that
        changes little, as a small bias does, seems to give any tensor that is like its input, so it keeps to its op.
        """
        if not choice.counterpart:
            return None
        between = self._own.segment(name, lambda each: bool(self._matches[each].counterpart))[1:]
        ends = [each for step in (name, *between) for each in self._own.operands(step) if each not in between]
        ends = [each for each in dict.fromkeys(ends) if each in self._own.steps and each not in self._outputs]
        trials = [each for end in ends for each in self._fusions(end, between)]
        if self._casts_doubt(name, choice, expected):
            is_lost = not choice.is_same_op and choice.distance > _NEAR
            for each in islice(filterfalse(self._ours.widens, [*between, *ends]), _SECOND_THOUGHTS):
                trials += self._alternatives(each, if_far=_Proof.BETTER if is_lost else _Proof.EXACT)
        before = self._misfit(choice, expected) if trials else 0
        for trial, proof in trials:
            for each in sorted(between, key=self._ours.bits.__getitem__):
                if each not in trial.maps[0]:
                    self._settle(each, None, self._expected(each, trial), trial)
            second = self._choose(name, expected := self._expected(name, trial), trial)
            keeps_its_op = second.is_same_op or not choice.is_same_op
            if proof.is_met(before, self._misfit(second, expected), keeps_its_op=keeps_its_op):
                return trial, second, expected
        return None

    def _casts_doubt(self, name: str, choice: _Choice, expected: Values) -> bool:
        """On the matches before it. A copy would bear out any other, and a ReLU any that is already clamped."""
        kind, is_inner = self._own.kind(name), name not in self._outputs
        if is_inner and (kind is Kind.COPY or self._ours.widens(name) or self._ours.rounds(name)):
            return False
        return choice.distance > (_NEAR if is_inner and kind is Kind.CLAMP else likeness.noise(expected))

    def _misfit(self, choice: _Choice, expected: Values) -> float:
        """The distance, but for clipping. After a fault, values may be far from any that a range was chosen for."""
        if not choice.counterpart or choice.distance == np.inf:
            return np.inf
        return min(choice.distance, likeness.distance(self._pulled(choice.counterpart, expected), expected, clips=True))

    def _fusions(self, end: str, between: Sequence[str]) -> Iterator[tuple[_Matches, _Proof]]:
        """Each hands a tensor's counterpart on to a later one that is made from it alone, such as its ReLU."""
        chain, found = [end], self._matches[end].counterpart
        for each in sorted(between, key=self._ours.bits.__getitem__)[: 4 * _SECOND_THOUGHTS]:
            if set(chain).issuperset(self._own.operands(each)) and self._own.kind(each) is not Kind.PRODUCT:
                chain.append(each)
        if not (found and chain[1:]):
            return
        unfused = self._matches.new_child()
        for each in chain:
            self._settle(each, None, self._expected(each, unfused), unfused)
        before, _ = self._laid_out(found.name, unfused[end].values)
        for last, name in reversed(list(enumerate(chain))[1:]):
            is_private = all(reader in chain[: last + 1] for each in chain[:last] for reader in self._own.readers[each])
            gap, moved = self._laid_out(found.name, values := unfused[name].values)
            is_its_input = before < min(gap, _NEAR) and not (found.name != end and self._is_whole_layer(found.name))
            if is_private and gap not in (before, np.inf) and self._ours.origins[name] == name and not is_its_input:
                trial = self._matches.new_child({each: unfused[each] for each in chain[:last]})
                self._settle(name, self._rounded(name, moved, trial), values, trial)
                may_lack_it = before > _NEAR or self._is_whole_layer(found.name)
                is_likely = gap < before or (may_lack_it and self._own.kind(name) is Kind.CLAMP)
                yield trial, _Proof.NO_WORSE if is_likely else _Proof.BETTER

    def _is_whole_layer(self, theirs: str) -> bool:
        """Whether it is a tensor that comes after a bias and an activation, even if those have been lost."""
        nodes = self._other.steps[theirs].nodes if theirs in self._other.steps else ()
        return bool(self._other.tensors[theirs].quantization) or any(_FUSED in node.attrs for node in nodes)

    def _alternatives(self, name: str, if_far: _Proof) -> Iterator[tuple[_Matches, _Proof]]:
        """Each gives a tensor another of its candidates. A far one in place of a near one needs the proof `if_far`.

        An activation is part of its layer, and so never far. One that has a counterpart stays on that one's branch.
        """
        current, theirs, branch = self._matches[name], self._theirs, -1
        if found := current.counterpart:
            branch = theirs.preceding.get(found.name, 0) | theirs.following.get(found.name, 0)
        fitting = (each for each in self._candidates(name, self._matches) if each.own_work.fits(each.work))
        for candidate in islice((each for each in fitting if theirs.bits[each.name] & branch), _SECOND_THOUGHTS):
            gap, found = self._laid_out(candidate.name, current.values)
            if gap and (found := self._rounded(name, found, self._matches)) != current.counterpart:
                self._settle(name, found, current.values, trial := self._matches.new_child())
                is_far = gap > _NEAR and self._other.kind(candidate.name) is not Kind.CLAMP
                yield trial, if_far if current.is_near and is_far else _Proof.BETTER


def _stem(name: str) -> str:
    return _QUANTIZERS_SUFFIX.sub("", name)


def _signature(run: Run, name: str) -> tuple[str, int]:
    """The sum with a bias is not that of two branches."""
    return plain_name(run.steps[name].op), len(run.operands(name))


def _outline(run: Run) -> list[tuple[str, list[str]]]:
    return [(name, [*step.operands.values()]) for name, step in run.steps.items()]
