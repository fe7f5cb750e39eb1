"""Running ops on a chosen engine."""

import contextlib
from functools import partial

import pytest

from tensorops.ops import catalogue
from tensorops.ops.backends.cpu import CpuBackend, primitives, tiers
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.cpu.target import Target, host
from tensorops.ops.devices import Devices
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import op_call, run_call
from tensorops.ops.programs import Program
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.inputs import read_input
from tensorops.schemas.requests import OpRequest, ProgramRequest, RunRequest

AVX2 = Target("haswell", "+avx2,+fma,+f16c")


def engine_with(**settings):
    return Engine(EngineSettings(**settings))


class _WaitingCache(KernelCache):
    def get(self, spec, work=0, **options):
        self.load_all([spec])
        kernel = super().get(spec)
        assert kernel, "a kernel failed to compile"
        return kernel


@contextlib.contextmanager
def _whatever_the_size():
    with pytest.MonkeyPatch.context() as patch:
        for module, threshold in ((tiers, "_WORTH_SCHEDULING"), (primitives, "SMALL")):
            patch.setattr(module, threshold, 1)
        yield


class _EagerBackend(CpuBackend):
    def compile(self, plan, weights=None):
        return _whatever_the_size()(super().compile(plan, weights))


def compiling_engine(target=None, threads=3, **settings):
    """An engine that compiles every kernel before its first use, however small the step."""
    if target == AVX2 and not all(map(host().has, ("avx2", "fma", "f16c"))):
        pytest.skip("needs a processor with AVX2")
    if target == AVX2 and host().vector_bytes == 32:  # Its own kernels are those, and are compiled already.
        target = None
    engine = engine_with(**settings)
    kernels = _WaitingCache(engine.limits.cache_dir, 0, lambda outcome: None, target)
    engine.backend = _EagerBackend(Threads(threads), kernels)
    engine.devices = Devices(engine.limits, engine.backend, engine.run)
    return engine


def call_of(engine, op, *inputs, **attrs):
    seed = 0 if "seed" in catalogue.find(op).attr_names else attrs.pop("seed", 0)
    request = OpRequest(inputs=list(inputs), attrs=attrs, seed=seed)
    return op_call(catalogue.find(op), request, partial(read_input, limits=engine.limits), engine.limits)


def graph_of(engine, **request):
    return run_call(RunRequest(**request), partial(read_input, limits=engine.limits), engine.limits)


class ProgramRunner:
    """A program that is called with its inputs as keywords, and gives its outputs' arrays."""

    def __init__(self, engine, weights=None, **definition):
        self.engine, self.program = engine, Program(definition, engine.limits, weights)

    def call(self, inputs):
        limits = self.engine.limits
        return self.program.call(ProgramRequest(inputs=inputs), partial(read_input, limits=limits), limits)

    def plan(self, **inputs):
        return self.engine.prepare(self.call(inputs)).plan

    def __call__(self, **inputs):
        return arrays(self.engine, self.call(inputs))


def arrays(engine, call):
    return [output.tensor.array for output in engine.run(call)]


def run(engine, op, *inputs, **attrs):
    (array,) = arrays(engine, call_of(engine, op, *inputs, **attrs))
    return array


def evaluate(engine, expr, **inputs):
    return arrays(engine, graph_of(engine, expr=expr, inputs=inputs))
