"""Known causes of a node's own difference. Each is named only if it accounts for every element."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorops.ops.comparing import distance
from tensorops.ops.diffing.run import Run
from tensorops.ops.graphs.graph import Node
from tensorops.schemas.comparing import Tolerance
from tensorops.schemas.dtypes import Array, DType

INHERITED = "Given the other side's inputs, it agrees: the difference comes from an earlier node."

_ONCE = "rounds once, after a fixed-point multiply"
_TWICE = "rounds twice, after a fixed-point multiply and again after the shift"
_ROUNDINGS = {
    "rounding": {"twice": _TWICE, "once": _ONCE, "float64": "rounds once, after a multiply in float64"},
    "rounding_mode": {"DOUBLE_ROUND": _TWICE, "SINGLE_ROUND": _ONCE},
}
_SUMMING_ERROR = 64  # units in the last place of the largest element, in float32


def explain(
    run: Run, name: str, values: Mapping[str, Array], own: Array, theirs: Sequence[Node], tolerance: Tolerance | None
) -> str | None:
    """`own` is what the node gives from `values`, the other side's tensors. `theirs` are its nodes, if known."""
    nodes, other = run.steps[name].nodes, values[name]
    stated = (meanings.get(node.attrs.get(attr, "")) for node in theirs for attr, meanings in _ROUNDINGS.items())
    for attr, meanings in _ROUNDINGS.items():
        if (used := nodes[-1].attrs.get(attr) if nodes else None) in meanings:
            for choice in [choice for choice in meanings if choice != used]:
                replayed = run.replay(name, values, **{attr: choice})
                if replayed is not None and not distance.measure(other, replayed, tolerance):
                    is_twice = meanings[choice] == _TWICE  # Ways of rounding once seldom differ in their results.
                    alike = (
                        each for each in stated if each and each != meanings[used] and (each == _TWICE) == is_twice
                    )
                    return f"This node {meanings[used]}, whereas the other side {next(alike, meanings[choice])}."
    return _float_rounding(own, other) if DType.of(own.dtype).is_float else _offset(own, other)


@np.errstate(all="ignore")
def _float_rounding(own: Array, other: Array) -> str | None:
    largest = float(abs(own[np.isfinite(own)]).max(initial=0))
    epsilon = float(np.spacing(own.dtype.type(1))) * (_SUMMING_ERROR if own.itemsize > 2 else 2)
    if distance.measure(other, own, Tolerance(atol=epsilon * largest)):
        return None
    return "The gaps are no larger than float rounding makes them, as when sums go in another order; set a tolerance."


def _offset(own: Array, other: Array) -> str | None:
    if own.dtype == bool or own.itemsize > 4 or own.size < 8:
        return None
    limits, gaps = np.iinfo(own.dtype), other.astype(np.int64) - own
    is_inside = (limits.min < np.minimum(own, other)) & (np.maximum(own, other) < limits.max)
    if is_inside.sum() < 8 or not (offset := int(gaps[is_inside][0])):
        return None
    # Where this side is saturated, it may have been beyond the limit by any amount.
    is_saturated = np.isin(own, (limits.min, limits.max)) & (abs(gaps) <= abs(offset))
    if not (is_saturated | (other == np.clip(own.astype(np.int64) + offset, limits.min, limits.max))).all():
        return None
    return f"Short of saturation, the other side's values are all off by {offset}, as with another zero point."
