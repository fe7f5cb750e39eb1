"""Every long step looks in often on whether its caller still waits."""

import pytest

from support.engines import compiling_engine, evaluate
from tensorops.ops.backends.cpu import CpuBackend
from tensorops.ops.cancellation import Abandoned, abandoned
from tensorops.ops.planning.plan import work_of

# Whole, each would take from several seconds to hours.
LONG_STEPS = [
    "full([16000, 16000], 1, int8) @ full([16000, 16000], 2, int8)",
    "full([9000, 9000], 1, float32) @ full([9000, 9000], 2, float32)",
    f"argsort(arange({2**25}) * 2654435761 % 1000003)",
    f"sort(astype(arange({2**25}) * 2654435761 % 1000003, float32))",
    f"scatter_add(full([4], 0, float64), full([{2**26}], 1, int64), 1.0)",
    f"searchsorted(arange({2**20}), arange({2**25}) * 2654435761 % 1000003)",
    f"sum(erf(tanh(exp(reshape(astype(arange({2**14}), float32), [-1, 1]) * astype(arange({2**14}), float32)))))",
]


class SetAtALook:
    """A flag that is set after so many looks."""

    def __init__(self, looks):
        self.looks = looks

    def is_set(self):
        self.looks -= 1
        return self.looks < 0


@pytest.mark.slow
@pytest.mark.parametrize("expr", LONG_STEPS)
@pytest.mark.parametrize("tier", ["compiled", "not compiled"])
def test_a_long_step_stops_part_way(tuned, tier, expr, monkeypatch):
    """The flag is raised at the second look within the longest step, so that step must look at least twice."""
    engine, flag, implement = compiling_engine() if tier == "compiled" else tuned, SetAtALook(1), CpuBackend.implement
    works = []

    def watching(backend, step, *arguments):
        function = implement(backend, step, *arguments)
        works.append(work_of(step))

        def run(*operands):
            token = abandoned.set(flag if work_of(step) == max(works) else None)
            try:
                return function(*operands)
            finally:
                abandoned.reset(token)

        return run

    monkeypatch.setattr(CpuBackend, "implement", watching)
    with pytest.raises(Abandoned):
        evaluate(engine, expr)
