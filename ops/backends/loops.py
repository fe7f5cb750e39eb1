"""Running a loop: some iterations at a time, until its count, its condition, the deadline or the memory limit."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.loops import Body, Loop
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import show

_BYTES_PER_ARRAY = 128
_FIRST_BATCH = 64  # iterations, of a loop that may end at any


class Progress(NamedTuple):
    iterations: int
    carried: Sequence[Array]
    rows: Sequence[Array]
    goes_on: bool


Advance: TypeAlias = Callable[[int, Sequence[Array]], Progress]
"""Runs one iteration or more, up to so many, on the loop's operands."""


def one_at_a_time(loop: Loop, body: Body) -> Advance:
    def advance(most: int, operands: Sequence[Array]) -> Progress:
        inputs: dict[str | int, Array] = dict(enumerate(operands))
        inputs.update({n: operands[n][0, ...] for n in range(loop.carried, loop.carried + loop.scanned)})
        outputs = body(inputs)
        rows = [each[None] for each in outputs[loop.carried :][: len(loop.rows)]]
        return Progress(1, outputs[: loop.carried], rows, not loop.has_condition or bool(outputs[-1].any()))

    return advance


def run(loop: Loop, advance: Advance, limits: Limits, count: Array, *operands: Array) -> list[Array]:
    """Gives what a step for LOOP does: one array without axes, whose element is the list of results."""
    carried: Sequence[Array] = operands[: loop.carried]
    scanned, captured = operands[loop.carried :][: loop.scanned], operands[loop.carried + loop.scanned :]
    total, done, held = min([count.item(), *map(len, scanned)]), 0, 0
    row_bytes = sum(dtype.itemsize * np.prod(shape, dtype=object) for dtype, shape in loop.rows)
    parts: list[Sequence[Array]] = []
    while done < total:
        check_cancelled()
        most = min(total - done, max(done, _FIRST_BATCH) if loop.has_condition else total)
        most = min(most, (limits.max_result_bytes - held) // row_bytes + 1) if row_bytes else most
        iterations, carried, rows, goes_on = advance(most, [*carried, *(each[done:] for each in scanned), *captured])
        done, held = done + iterations, held + sum(each.nbytes + _BYTES_PER_ARRAY for each in rows)
        parts += [rows] if rows else []
        with loop.context:
            limits.enforce(
                "max_result_bytes", held, "what the loop has stacked takes {} bytes", "give it a lower count"
            )
            for first, latest in zip(parts[0] if parts else (), rows, strict=True):
                if first.shape[1:] != latest.shape[1:]:
                    shapes = f"{show(first.shape[1:])} and then {show(latest.shape[1:])}"
                    raise ShapeMismatch(f"what is stacked needs one shape in every iteration, got {shapes}")
        if not goes_on:
            break
    if not done:
        carried, parts = [each.copy() for each in carried], [[np.empty((0, *shape), d.numpy) for d, shape in loop.rows]]
    stacked = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    # Of two results that are one tensor of the body, each needs memory of its own.
    results: list[Array] = []
    for result in (*carried, *stacked):
        results.append(result.copy() if any(np.may_share_memory(result, each) for each in results) else result)
    (whole := np.empty((), object))[()] = results
    return [whole]
