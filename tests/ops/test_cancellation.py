"""Every long step looks in often on whether its caller still waits."""

import threading

import numpy as np
import pytest

from support.engines import compiling_engine, evaluate, graph_of
from tensorops.ops.backends.cpu import CpuBackend
from tensorops.ops.backends.cpu.parallel.team import Team
from tensorops.ops.cancellation import Abandoned, Event, abandoned, within
from tensorops.ops.planning.plan import work_of
from tensorops.schemas import buffers

# Whole, each would take from several seconds to hours.
LONG_STEPS = [
    f"argsort(arange({2**25}) * 2654435761 % 1000003)",
    f"sort(astype(arange({2**25}) * 2654435761 % 1000003, float32))",
    f"scatter_add(full([4], 0, float64), full([{2**26}], 1, int64), 1.0)",
    f"searchsorted(arange({2**20}), arange({2**25}) * 2654435761 % 1000003)",
    f"sum(erf(tanh(exp(reshape(astype(arange({2**14}), float32), [-1, 1]) * astype(arange({2**14}), float32)))))",
]


class SetAtALook(Event):
    """A flag that is set after so many looks from Python."""

    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    def is_set(self):
        self.looks -= 1
        return self.looks < 0


@pytest.mark.slow
@pytest.mark.parametrize("expr", LONG_STEPS)
def test_a_long_step_in_python_stops_part_way(tuned, reference, expr, monkeypatch):
    """The flag is raised at the second look within the longest step, so that step must look at least twice."""
    implement = CpuBackend.implement
    longest = max(reference.prepare(graph_of(reference, expr=expr, inputs={})).plan.steps, key=work_of)

    def watching(backend, step, **options):
        function = implement(backend, step, **options)

        def run(*operands):
            token = abandoned.set(SetAtALook(1) if work_of(step) == work_of(longest) else Event())
            try:
                return function(*operands)
            finally:
                abandoned.reset(token)

        return run

    monkeypatch.setattr(CpuBackend, "implement", watching)
    with pytest.raises(Abandoned):
        evaluate(tuned, expr)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("by", ["flag", "deadline"])
def test_a_command_list_stops_part_way(threads, by, monkeypatch):
    """The whole product would take seconds. What is left of the result shows that it did not run to its end."""
    engine, x = compiling_engine(threads=threads), np.broadcast_to(np.float32(1), (2**12, 2**16))
    call, flag, results, run = (
        graph_of(engine, expr="x @ y", inputs={"x": x[:, : 2**14], "y": x.T[: 2**14]}),
        Event(),
        [],
        Team.run,
    )
    monkeypatch.setattr(buffers, "empty", lambda *form: results.append(np.zeros(*form)) or results[-1])

    def run_and_cancel(*arguments):
        if by == "deadline":
            return within(0.02, run, *arguments)
        threading.Timer(0.02, flag.set).start()
        return run(*arguments)

    monkeypatch.setattr(Team, "run", run_and_cancel)
    token = abandoned.set(flag)
    try:
        with pytest.raises(Abandoned):
            engine.run(call)
    finally:
        abandoned.reset(token)
    assert np.count_nonzero(results[-1]) < results[-1].size / 2
