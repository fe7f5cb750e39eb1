"""The lists that describe an ensemble of trees, as the tensors that the dialect `onnxml` takes."""

from typing import Any, NamedTuple

import numpy as np
import onnx

from tensorops.ops.importers.onnx.arrays import Allowance, array_of
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidGraph
from tensorops.schemas.messages import quote

_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)  # TreeEnsemble's numbers, but for the last
_MODES = {f"BRANCH_{name}".encode(): mode for mode, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_MODES[b"LEAF"] = _LEAF
_NAMES = {
    "aggregate_function": ("AVERAGE", "SUM", "MIN", "MAX"),
    "post_transform": ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"),
}


class _Tests(NamedTuple):
    """The inner nodes. A child is the position of one, or -1 - n for leaf n."""

    feature: Array
    mode: Array
    value: Array
    nan_passes: Array
    if_true: Array
    if_false: Array


class Forest:
    """Takes the attributes that it reads out of a node."""

    def __init__(self, node: onnx.NodeProto, allowance: Allowance) -> None:
        self._node, self._allowance = node, allowance
        self._require(not any(each.ref_attr_name for each in node.attribute), "an attribute that its function is given")
        self._take("nodes_hitrates")  # It is only a hint.
        self._take("nodes_hitrates_as_tensor")

    @np.errstate(all="ignore")
    def attributes(self) -> dict[str, Any]:
        """What takes their place."""
        return self._of_positions() if self._node.op_type == "TreeEnsemble" else self._of_ids()

    def _of_positions(self) -> dict[str, Any]:
        modes, names = self._ints("nodes_modes"), {}
        self._require(np.isin(modes, range(_LEAF)).all(), "an unknown mode")
        children = []
        for side in ("true", "false"):
            child = self._ints(f"nodes_{side}nodeids", modes.size)
            children.append(np.where(self._ints(f"nodes_{side}leafs", modes.size), ~child, child))
        for name, choices in _NAMES.items():
            if given := self._take(name):
                self._require(given.type == given.INT and 0 <= given.i < len(choices), f"an unknown {name}")
                names[name] = choices[given.i]
        tests, members = self._tests(modes, "nodes_splits", *children), self._floats("membership_values")
        targets, count = self._ints("leaf_targetids"), self._take("n_targets")
        votes = np.arange(targets.size), targets, self._floats("leaf_weights", targets.size)
        leaves = self._leaves((targets.size, count.i if count else 1), *votes, names.get("aggregate_function"))
        return {**names, **self._tensors(self._ints("tree_roots")[:, None], tests, members), "leaves": leaves}

    def _of_ids(self) -> dict[str, Any]:
        """In the two older operators, leaves are nodes too, and a node goes by its tree's id and its own."""
        trees = self._ints("nodes_treeids")
        keys, modes = trees << 32 | self._ints("nodes_nodeids", trees.size), self._modes(trees.size)
        order, is_inner = np.argsort(keys, stable=True), modes != _LEAF
        ordered, numbers = keys[order], np.where(is_inner, is_inner.cumsum() - 1, -(~is_inner).cumsum())
        self._require(trees.size and np.diff(ordered).all(), "no nodes, or two with one id")

        def find(tree: Array, node: Array) -> Array:
            places = np.searchsorted(ordered, wanted := tree << 32 | node).clip(max=trees.size - 1)
            self._require((ordered[places] == wanted).all(), "a reference to a node that there is not")
            return np.asarray(numbers[order[places]])

        children = [self._ints(f"nodes_{side}nodeids", trees.size, is_inner) for side in ("true", "false")]
        tests = self._tests(modes, "nodes_values", *(find(trees[is_inner], each) for each in children), kept=is_inner)
        ids, firsts = np.unique(trees, return_index=True)
        roots, count = numbers[firsts], trees.size - int(is_inner.sum())

        kind = "class" if self._node.op_type == "TreeEnsembleClassifier" else "target"
        voters = self._ints(f"{kind}_treeids")
        places = find(voters, self._ints(f"{kind}_nodeids", voters.size))
        is_leaf = places < 0  # No walk ends at an inner node, so its weights never count.
        targets, weights = self._ints(f"{kind}_ids", voters.size), self._floats(f"{kind}_weights", voters.size)
        voters, places, targets, weights = (each[is_leaf] for each in (voters, ~places, targets, weights))
        more: dict[str, Any] = {"base_values": base} if (base := self._floats("base_values")).size else {}
        if kind == "target":
            width, how = self._take("n_targets"), self._find("aggregate_function")
            shape, name = (count, width.i if width else 1), how and how.s.decode(errors="replace")
            leaves = self._leaves(shape, places, targets, weights, name)
            return {**more, **self._tensors(roots[:, None], tests), "leaves": leaves}

        classes = len(labels.ints) if (labels := self._find("classlabels_int64s")) else 0
        self._require(targets.size and targets.max() < classes, "no votes, or one for a class without a label")
        if classes == 2 and targets.min() == targets.max():
            more["binary"], classes = "probability" if weights.min() >= 0 else "margin", int(targets[0]) + 1
        tree_of_vote, class_of_tree = np.searchsorted(ids, voters), np.zeros(ids.size, np.int64)
        class_of_tree[tree_of_vote] = targets
        if (class_of_tree[tree_of_vote] == targets).all():  # As in boosting. A leaf then needs only one weight.
            roots, targets, classes = self._by_class(roots, class_of_tree, classes, ~count), 0 * targets, 1
        leaves = self._leaves((count + 1, classes), places, targets, weights)
        return {**more, **self._tensors(roots.reshape(len(roots), -1), tests), "leaves": leaves}

    def _by_class(self, roots: Array, classes: Array, count: int, empty_leaf: int) -> Array:
        """A column for each class."""
        order = np.argsort(classes, stable=True)
        turns = np.arange(roots.size) - np.searchsorted(classes[order], classes[order])
        columns = self._allowance.full((int(turns.max()) + 1, count), np.array(empty_leaf))
        columns[turns, classes[order]] = roots[order]
        return columns

    def _leaves(
        self, shape: tuple[int, int], rows: Array, targets: Array, weights: Array, how: str | None = None
    ) -> Array:
        self._require(targets.max(initial=0) < shape[1], "a target that is not under n_targets")
        combine, none = {"MIN": (np.minimum, np.inf), "MAX": (np.maximum, -np.inf)}.get(how or "", (np.add, 0))
        leaves = self._allowance.full(shape, np.array(none, weights.dtype))
        combine.at(leaves.reshape(-1), rows * shape[1] + targets, weights)
        return leaves

    def _tests(self, modes: Array, values: str, *children: Array, kept: Array | slice = slice(None)) -> _Tests:
        tracks = "nodes_missing_value_tracks_true"
        given = self._ints(tracks)
        self._require(given.size in (0, modes.size), f"{given.size} {tracks} for {modes.size} nodes")
        nan_passes = given != 0 if given.size else np.zeros(modes.size, bool)
        features, limits = self._ints("nodes_featureids", modes.size, kept), self._floats(values, modes.size)
        return _Tests(features, modes[kept], limits[kept].astype(np.float64), nan_passes[kept], *children)

    def _tensors(self, roots: Array, tests: _Tests, members: Array | None = None) -> dict[str, Array]:
        members, count = np.empty(0) if members is None else members, tests.mode.size
        self._require(np.isnan(members).sum() == (tests.mode == _MEMBER).sum(), "too few or too many sets of members")
        self._require(not members.size or np.isnan(members[-1]), "a set of members that does not end with NaN")
        last = max(each.max(initial=-1) for each in (roots, tests.if_true, tests.if_false))
        self._require(last < count, "a reference to a node that there is not")
        splits, thresholds = _as_splits(_without_sets(tests, members))
        return {"roots": roots.astype(np.int32), "splits": splits, "thresholds": thresholds}

    def _modes(self, count: int) -> Array:
        names = given.strings if (given := self._take("nodes_modes")) else ()
        modes = np.fromiter((_MODES.get(name, -1) for name in names), np.int64)
        self._require(modes.size == count and (modes >= 0).all(), "a node without a known mode")
        return modes

    def _ints(self, name: str, count: int | None = None, kept: Array | slice = slice(None)) -> Array:
        numbers = self._numbers(name, count)[kept]
        is_sound = numbers.dtype.kind in "iu" and ((numbers >= 0) & (numbers.astype(np.uint64) < 2**30)).all()
        self._require(is_sound or not numbers.size, f"a number in {name} that is out of range")
        return numbers.astype(np.int64)

    def _floats(self, name: str, count: int | None = None) -> Array:
        numbers = self._numbers(f"{name}_as_tensor" if self._find(f"{name}_as_tensor") else name, count)
        return numbers if numbers.dtype == np.float64 else numbers.astype(np.float32)

    def _numbers(self, name: str, count: int | None) -> Array:
        given = self._take(name) or onnx.AttributeProto()
        numbers = (array_of(given.t) if given.HasField("t") else listed_numbers(given)).reshape(-1)
        self._require(count in (None, numbers.size), f"{numbers.size} {name} where it needs {count}")
        return numbers

    def _find(self, name: str) -> onnx.AttributeProto | None:
        return next((each for each in self._node.attribute if each.name == name), None)

    def _take(self, name: str) -> onnx.AttributeProto | None:
        names = [each.name for each in self._node.attribute]
        return self._node.attribute.pop(names.index(name)) if name in names else None

    def _require(self, holds: object, fault: str) -> None:
        if not holds:
            name = self._node.name or next(iter(self._node.output), "")
            raise InvalidGraph(f"the {self._node.op_type} {quote(name)} of the model has {fault}")


def listed_numbers(attribute: onnx.AttributeProto) -> Array:
    given, dtype = (attribute.floats, np.float32) if attribute.floats else (attribute.ints, np.int64)
    return np.array(given, dtype)


def _without_sets(tests: _Tests, members: Array) -> _Tests:
    """A test for equality or membership becomes a chain of new nodes, with two comparisons for each member.

    The node itself stays, to send NaN its way. Each set in `members` ends with NaN.
    """
    feature, mode, value, nan_passes, if_true, if_false = tests
    is_negated, ends = mode == _NEQ, np.isnan(members)
    inside, outside = np.where(is_negated, if_false, if_true), np.where(is_negated, if_true, if_false)
    singles = np.flatnonzero(is_negated | (mode == _EQ))
    owners = np.concat([singles, np.flatnonzero(mode == _MEMBER)[ends.cumsum()[~ends]]])
    members, lower = np.concat([value[singles], members[~ends]]), mode.size + np.arange(owners.size)
    is_first, is_last = np.diff(owners, prepend=-1) != 0, np.diff(owners, append=-1) != 0
    following = np.where(is_last, outside[owners], lower + 1)
    outside[owners[is_first]] = lower[is_first]
    is_set, never = mode >= _EQ, np.zeros(owners.size, bool)
    parts = (
        (
            feature,
            np.where(is_set, _GTE, mode),
            np.where(is_set, np.nan, value),
            nan_passes & ~is_negated,
            inside,
            outside,
        ),
        (feature[owners], np.full(owners.size, _GTE), members, never, lower + owners.size, following),
        (feature[owners], np.full(owners.size, _LEQ), members, never, inside[owners], following),
    )
    return _Tests(*map(np.concat, zip(*parts, strict=True)))


def _as_splits(tests: _Tests) -> tuple[Array, Array]:
    """Each as whether a feature, or its negative, is at least a threshold. NaN fails that, so if it passes a test, the
    opposite one is made."""
    feature, mode, value, is_opposite, if_true, if_false = tests
    mode = np.where(is_opposite, _GT - mode, mode)
    is_negative, is_strict = mode <= _LT, (mode == _LT) | (mode == _GT)
    bound = np.where(is_negative, -value, value)
    thresholds = np.where(is_strict, np.where(bound == np.inf, np.nan, np.nextafter(bound, np.inf)), bound)
    thresholds[is_opposite & np.isnan(value)] = -np.inf
    children = np.where(is_opposite, [if_true, if_false], [if_false, if_true])
    return np.stack([2 * feature + is_negative, *children], 1).astype(np.int32), thresholds
