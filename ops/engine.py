"""Check, plan and run. Every route, and the in-process interface, comes through here."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from tensorops.ops.backends import Executable, HostBackend
from tensorops.ops.backends.cpu import CpuBackend
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.backends.weights import Weights
from tensorops.ops.checking import dry_runs
from tensorops.ops.checking.checker import Result, check
from tensorops.ops.checking.oracles import StagingOracle, Unanswered, as_input
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.symbolic import Symbols, substituted
from tensorops.ops.ir.value import Value
from tensorops.ops.planning.plan import Plan, make_plan
from tensorops.ops.planning.plan_cache import PlanCache
from tensorops.ops.settings import EngineSettings
from tensorops.ops.templates import Family, Template, deciding_values, family_key, input_sizes, with_sizes
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import TensorOpsError
from tensorops.schemas.messages import about
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import ANYWHERE, UNKNOWN, Scalar, Tensor

_GPU_WORK = 2**24  # Any call on a GPU waits for transfers, and perhaps for NVRTC, so none counts as quick.
_BYTES_PER_STEP = 1024  # of a template's command list, for one set of sizes
_TEMPLATE_OVER_PLAN = 8  # in memory
_WORK_PER_NODE = 2**12  # of planning anew, which a template's kernels spare each call
_SMALL_GRAPH = 16  # nodes
_WORTH_AN_EXACT_PLAN = 2**22  # operations of a small graph, which then takes longer to run than to plan
_MOST_STAGES, _MOST_STAGED_NODES = 32, 40_000  # Planning each stage checks the graph from its start.


class NamedTensor(NamedTuple):
    name: str
    tensor: Tensor
    spec: OutputSpec | None = None


@dataclass(slots=True)
class Timing:
    """What a plan has been seen to cost, for a caller that must not rely on `Plan.work` alone."""

    seconds: float = 0.0
    """How long its latest run took."""


class Prepared(NamedTuple):
    """A call that has passed its checks."""

    results: Sequence[Result]
    plan: Plan
    executable: Executable
    timing: Timing
    deciding: tuple[Name, ...]
    """The inputs whose values decided a shape. It holds only while they are the same."""
    question: int | None
    """If it is only a stage of the call: which of the checker's questions its results answer."""
    is_from_a_template: bool = False
    """If so, the plan and the results are good only for their sizes."""

    def run(self, inputs: Mapping[Name, Array]) -> list[NamedTensor]:
        return self.named(self.executable(inputs))

    def named(self, arrays: Sequence[Array]) -> list[NamedTensor]:
        outputs = []
        for result, array in zip(self.results, arrays, strict=True):
            if UNKNOWN in result.value.shape:
                result.verify(array.shape)
            tensor = Tensor(result.value.dtype, array.shape, result.placement, array)
            outputs.append(NamedTensor(result.name, tensor, result.spec))
        return outputs


class _Stage(NamedTuple):
    results: list[Result]
    plan: Plan
    deciding: tuple[Name, ...]
    question: int | None


class Engine:
    def __init__(self, settings: EngineSettings, on_compiled: Callable[[str], None] = lambda outcome: None) -> None:
        self.limits, self.threads = settings, Threads(settings.kernel_threads)
        self.backend: HostBackend = (
            CpuBackend(self.threads, KernelCache(settings.cache_dir, settings.max_kernels, on_compiled))
            if settings.backend == "cpu"
            else ReferenceBackend()
        )
        self.devices = Devices(settings, self.backend, self.run)
        self.plans = PlanCache()
        """Those of all graphs but programs, which keep their own."""

    def run(self, call: Call) -> list[NamedTensor]:
        return self.execute(call, self.prepare(call))

    def cached(self, call: Call) -> Prepared | None:
        """What `prepare` gave an earlier call with the same graph, dtypes, shapes, placement and deciding values."""
        prepared = self._look_up(call, self._key(call))
        return prepared if prepared and prepared.question is None else None

    def prepare(self, call: Call) -> Prepared | None:
        """Check and plan. `None` means that some shapes depend on data, so planning has to go with running."""
        prepared = self._prepare_stage(call, is_first=True)
        return prepared if prepared.question is None else None

    def execute(self, call: Call, prepared: Prepared | None) -> list[NamedTensor]:
        """A call whose shapes or branches depend on data runs in stages. Each one's results are inputs of the next."""
        stages, held_bytes = min(_MOST_STAGES, _MOST_STAGED_NODES // max(len(call.graph.nodes), 1)), 0
        while (
            prepared := prepared or (self._prepare_stage(call) if stages else self._prepare_exactly(call, may_run=True))
        ).question is not None:
            arrays = prepared.executable(call.arrays)
            held_bytes += sum(array.nbytes for array in arrays)
            self.limits.enforce("max_result_bytes", held_bytes, "intermediates would take {} bytes")
            names = (int(result.name) for result in prepared.results)
            answers: dict[Name, Tensor] = {name: as_input(name, each) for name, each in zip(names, arrays, strict=True)}
            call, prepared, stages = Call(call.graph, {**call.inputs, **answers}), None, stages - 1
        return prepared.run(call.arrays)

    def describe(self, call: Call) -> list[NamedTensor]:
        """A dry run: the outputs without data, or the error that running would give short of reading values."""
        prepared = None if UNKNOWN in input_sizes(call) else self.prepare(call)
        results = prepared.results if prepared else dry_runs.describe(call, self.devices, self.limits)
        return [
            NamedTensor(each.name, Tensor(each.value.dtype, each.value.shape, each.placement), each.spec)
            for each in results
        ]

    def _key(self, call: Call) -> Hashable:
        # repr keeps apart what Python takes for equal: 1, 1.0 and True, or 0.0 and -0.0.
        described = [repr(given.value) if type(given) is Scalar else given[:3] for given in call.inputs.values()]
        return (self, call.graph.key, *call.inputs, *described)

    def _plans_of(self, call: Call) -> PlanCache:
        return call.graph.program.plans if call.graph.program else self.plans

    def _look_up(self, call: Call, key: Hashable) -> Prepared | None:
        prepared: Prepared | None = (plans := self._plans_of(call)).get(key)
        return (
            plans.get((key, deciding_values(call, prepared.deciding))) if prepared and prepared.deciding else prepared
        )

    def _prepare_stage(self, call: Call, *, is_first: bool = False) -> Prepared:
        """Sizes that vary get a template. A small graph is quick to plan, so only a first, small call uses one."""
        if prepared := self._look_up(call, key := self._key(call)):
            return prepared
        plans, graph, nbytes = self._plans_of(call), call.graph, key_bytes(call)
        is_small = len(graph.nodes) <= _SMALL_GRAPH and not graph.weights
        prepared = None if is_small and plans.get(seen := (key, "seen")) else self._prepare_from_template(call)
        if not prepared or (is_small and prepared.plan.work >= _WORTH_AN_EXACT_PLAN):
            nbytes += (prepared := self._prepare_exactly(call)).plan.own_bytes
            if is_first and prepared.question is not None:
                dry_runs.check_by_guessing(call, self.devices, self.limits)
        elif is_small and prepared.question is None:
            plans.put(seen, True, nbytes)
            return prepared
        else:
            nbytes += _BYTES_PER_STEP * len(prepared.plan.steps)
        values = deciding_values(call, prepared.deciding)
        if all(data is not None for _, data in values):
            nbytes += sum(len(data or b"") for _, data in values)
            plans.put(key, prepared, nbytes)  # The latest also tells a later call which of its inputs to look at.
            if values:
                plans.put((key, values), prepared, nbytes)
        return prepared

    def _plan_stage(self, call: Call, *, may_run: bool = False) -> _Stage:
        oracle, question = StagingOracle(call, self.devices, self.limits, may_run=may_run), None
        program = call.graph.program
        try:
            results = check(call, self.devices, self.limits, oracle, after_node=oracle.end_node)
        except Unanswered as stop:
            results = [Result(str(name), value, ANYWHERE, None, about("")) for name, value in stop.wanted.items()]
            question = stop.question
        with call.graph.nodes[0].context if len(call.graph.nodes) == 1 else contextlib.nullcontext():
            values = oracle.remaining([result.value for result in results])
            plan = make_plan(values, self.limits, has_weights=bool(program))
        if program and program.on_planned:
            program.on_planned(call)
        return _Stage(results, plan, tuple(oracle.inputs_read), question)

    def _prepare_exactly(self, call: Call, *, may_run: bool = False) -> Prepared:
        results, plan, deciding, question = self._plan_stage(call, may_run=may_run)
        if plan.uses_a_gpu:
            plan = plan._replace(work=max(plan.work, _GPU_WORK))
        return Prepared(results, plan, self.devices.compile(plan, _weights_of(call)), Timing(), deciding, question)

    def _prepare_from_template(self, call: Call) -> Prepared | None:
        """`None` also while the template's kernels are not compiled."""
        if isinstance(self.backend, ReferenceBackend):
            return None
        plans, key = self._plans_of(call), (self, family_key(call))
        if not (family := plans.get(key)):
            plans.put(key, family := Family.of(call), key_bytes(call))
        if not (found := family.find(call)):
            with family.lock:  # Of many callers with new sizes, one plans for all.
                if not (found := family.find(call)) and family.admit(call):
                    family.add(self._make_template(call, family.symbols(call)))
                    plans.put(
                        key,
                        family,
                        key_bytes(call) + _TEMPLATE_OVER_PLAN * sum(each.plan.own_bytes for each in family.templates),
                    )
                    found = family.find(call)
        template, variables = found or (None, ())
        if not (template and (executable := template.executable(variables))):
            return None
        fixed = cache(partial(substituted, evaluate=lambda size: size.at(variables)))
        results = [
            result._replace(value=Value(Structural.INPUT, (), result.value.dtype, fixed(result.value.shape)))
            for result in template.results
        ]
        plan = template.plan._replace(most_bytes=fixed(template.plan.most_bytes), work=fixed(template.plan.work))
        deciding = tuple(name for name, _ in template.deciding)
        return Prepared(results, plan, executable, Timing(), deciding, template.question, is_from_a_template=True)

    def _make_template(self, call: Call, symbols: Symbols) -> Template | None:
        """There is none if the call is refused, which an exact plan then reports, or if a lowering needs real ints."""
        with contextlib.suppress(TensorOpsError, TypeError):
            results, plan, names, question = self._plan_stage(with_sizes(call, symbols.sizes))
            deciding = deciding_values(call, names)
            worth = plan._replace(work=plan.work + _WORK_PER_NODE * len(call.graph.nodes))
            executable = self.backend.compile_symbolic(worth, symbols, _weights_of(call))
            if executable and all(data is not None for _, data in deciding):
                return Template(input_sizes(call), symbols.binder(), results, plan, executable, deciding, question)
        return None


def _weights_of(call: Call) -> Weights | None:
    return call.graph.program.weights if call.graph.program else None


def key_bytes(call: Call) -> int:
    """Roughly the memory that a cache's key for it takes."""
    return 4 * len(repr((call.graph.key, *call.inputs))) + 512 * len(call.inputs)
