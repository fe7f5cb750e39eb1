"""Checking a call of which some sizes are unknown, because a program leaves them free or they depend on data."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from tensorops.ops.checking.checker import Result, check
from tensorops.ops.checking.oracles import GuessingOracle, NeedsData, NotWithoutRunning, SupposingOracle
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.symbolic import Size
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.plan import make_plan
from tensorops.schemas.errors import InvalidValue, LimitExceeded, OutputMismatch, ShapeMismatch, TensorOpsError
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN

MAY_DEPEND_ON_SIZES = (ShapeMismatch, InvalidValue, LimitExceeded, OutputMismatch)

GUESSES = (1, 5040, 10080)
"""For an unknown size: one that broadcasts, and two that divide in many ways."""
_EXTREMES = (2, 0, 5040 * 2**20)
MOST_SUPPOSED = 256  # sizes
_MOST_TRIES = 12


def check_by_guessing(call: Call, devices: Devices, limits: Limits) -> None:
    """Raises what is wrong for reasons other than sizes."""
    with contextlib.suppress(NotWithoutRunning, *MAY_DEPEND_ON_SIZES):
        check(call, devices, limits, GuessingOracle(call.arrays, devices, limits, GUESSES[0]))


def describe(call: Call, devices: Devices, limits: Limits) -> list[Result]:
    """The results, as descriptions. A size that differs from one guess to another is unknown."""
    outcomes: list[Sequence[Result]] = []
    errors: list[TensorOpsError] = []
    for guess in (*GUESSES, *_EXTREMES):
        try:
            results = check(call, devices, limits, GuessingOracle(call.arrays, devices, limits, guess))
            if not outcomes:
                make_plan([result.value for result in results], limits)
            outcomes.append(results)
        except NotWithoutRunning:
            raise NeedsData("a shape depends on values that a dry run does not compute") from None
        except MAY_DEPEND_ON_SIZES as error:
            errors.append(error)
    if not outcomes:
        supposing = "; a dry run can only suppose the sizes that depend on data, so the real call may still pass"
        raise type(errors[0])(errors[0].detail + supposing, errors[0].loc)
    described = []
    for first, *others in zip(*outcomes, strict=False):
        shapes = [each.value.shape for each in (*others, first)]
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in zip(*shapes, strict=False))
        described.append(first._replace(value=Value(Structural.INPUT, (), first.value.dtype, shape)))
    return described


def require_some_sizes_fit(call: Call, devices: Devices, limits: Limits) -> None:
    """For a call that no guess suits. Raises the error that it would give for any sizes, if it has one.

    The unknown sizes become symbols. The node that fails last, from any hints, is to blame if no guard had a say there.
    """
    call = unconditional_part(call)
    try:
        failures = [
            _last_failure(call, devices, limits, [hint] * MOST_SUPPOSED, iter(range(1, _MOST_TRIES)))
            for hint in (2, 48, GUESSES[1])
        ]
    except (NotWithoutRunning, TypeError):
        return
    _, may_fit, error = max(failures, key=lambda failure: failure[:2])
    if error and not may_fit:
        raise type(error)(f"{error.detail}; no choice of the free sizes would help", error.loc)


def unconditional_part(call: Call) -> Call:
    """Less the nodes that may be skipped, those to which other sizes may give other ranks, and all that follows."""
    graph, left_out = call.graph, set[Name]()
    for node in graph.nodes:
        may_change_rank = node.op.name.lower().endswith(".squeeze") and len(node.edges) == 1
        if node.when or may_change_rank or any(edge.source in left_out for edge in node.edges):
            left_out.add(node.name)
    nodes = tuple(node for node in graph.nodes if node.name not in left_out)
    return Call(graph._replace(nodes=nodes, outputs=(), selections=()), call.inputs) if left_out else call


def _last_failure(
    call: Call, devices: Devices, limits: Limits, hints: list[int], tries: Iterator[int]
) -> tuple[float, bool, TensorOpsError | None]:
    """How many nodes were begun, whether other sizes might pass the last, and its error. Hints learn from failures."""
    oracle = SupposingOracle(call.arrays, devices, limits, hints)
    try:
        check(call, devices, limits, oracle, before_node=oracle.begin_node)
    except TensorOpsError as error:
        doubts = [each for each in dict.fromkeys(oracle.symbols.comparisons) if each[1:] != ("==", True)]
        while doubts and doubts[-1][1] == "==" and (solved := _solve(doubts[-1][0], hints)) and next(tries, None):
            if (outcome := _last_failure(call, devices, limits, solved, tries))[0] >= oracle.nodes_begun:
                return outcome
            if len({variables for variables in doubts[-1][0].terms if variables}) > 1:
                break
            doubts.pop()  # The only size that would change it fails earlier.
        is_certain = isinstance(error, ShapeMismatch) and not doubts and not oracle.symbols.has_fixed_a_size
        return oracle.nodes_begun, not is_certain, error
    return math.inf, True, None


def _solve(difference: Size, hints: list[int]) -> list[int] | None:
    """Hints of which one is changed so that the difference is 0."""
    for variables, factor in difference.terms.items():
        if len(variables) == 1 and (place := variables[0]) < len(hints) and difference.hint % factor == 0:
            size = hints[place] - difference.hint // factor
            return [*hints[:place], size, *hints[place + 1 :]] if size > 0 else None
    return None
