"""Running ops on a chosen engine."""

from functools import partial

from tensorops.ops import catalogue
from tensorops.ops.backends.cpu.specs import LONGEST_FORMULA, compilable
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import op_call, run_call
from tensorops.ops.planning.plan import fuse
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.inputs import read_input
from tensorops.schemas.requests import OpRequest, RunRequest


def engine_with(**settings):
    return Engine(EngineSettings(**settings))


def call_of(engine, op, *inputs, **attrs):
    request = OpRequest(inputs=list(inputs), attrs=attrs)
    return op_call(catalogue.find(op), request, partial(read_input, limits=engine.limits), engine.limits)


def graph_of(engine, **request):
    return run_call(RunRequest(**request), partial(read_input, limits=engine.limits), engine.limits)


def arrays(engine, call):
    return [output.tensor.array for output in engine.run(call)]


def run(engine, op, *inputs, **attrs):
    (array,) = arrays(engine, call_of(engine, op, *inputs, **attrs))
    return array


def compile_for(engine, calls):
    """Load every kernel that these calls would use once hot, with one run of the compiler. Gives the formulas."""
    formulas = {
        stage.formula
        for call in calls
        for step in engine.prepare(call).plan.steps
        if step.formula
        for stage in fuse([step.mapped], set(step.operands), compilable, LONGEST_FORMULA)
        if compilable(stage.result)
    }
    engine.backend.warm_up()
    engine.backend.kernels.load_all(formulas)
    assert all(map(engine.backend.kernels.get, formulas))
    return formulas
