"""Check, plan and run. Every route, and the in-process interface, comes through here."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorops.ops.backends import Executable, HostBackend
from tensorops.ops.backends.cpu import CpuBackend
from tensorops.ops.backends.cpu.kernel_cache import KernelCache
from tensorops.ops.backends.cpu.parallel.threads import Threads
from tensorops.ops.backends.reference import ReferenceBackend
from tensorops.ops.checking.checker import Oracle, Result, check
from tensorops.ops.checking.dynamic_shapes import Ahead, Guessing, NeedsData, NotWithoutRunning, Running
from tensorops.ops.devices import Devices
from tensorops.ops.graphs.graph import Call, Name
from tensorops.ops.planning.plan import Plan, make_plan
from tensorops.ops.planning.plan_cache import PlanCache
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import (
    InvalidValue,
    LimitExceeded,
    OutputMismatch,
    ShapeMismatch,
    TensorOpsError,
)
from tensorops.schemas.limits import KIB
from tensorops.schemas.requests import OutputSpec
from tensorops.schemas.tensors import UNKNOWN, Scalar, Tensor

_LARGEST_DECIDING = 64 * KIB
_GUESSES = (1, 2, 5040, 10080, 0, 5040 * 2**20)  # one that broadcasts, some that divide in many ways, and the extremes
_GPU_WORK = 2**24  # Any call on a GPU waits for transfers, and perhaps for NVRTC, so none counts as quick.
MAY_DEPEND_ON_SIZES = (ShapeMismatch, InvalidValue, LimitExceeded, OutputMismatch)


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
    deciding: tuple[Name, ...] = ()
    """The inputs whose values decided a shape. It holds only while they are the same."""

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


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        on_compiled: Callable[[str], None] = lambda outcome: None,
        *,
        is_repeatable: bool = False,
    ) -> None:
        """One that `is_repeatable` gives the same bits whether or not its kernels are compiled yet."""
        self.limits = settings
        self.backend: HostBackend = (
            CpuBackend(
                Threads(settings.kernel_threads),
                KernelCache(settings.cache_dir, settings.max_kernels, on_compiled),
                is_repeatable=is_repeatable,
            )
            if settings.backend == "cpu"
            else ReferenceBackend()
        )
        self.devices = Devices(settings, self.backend)
        self.plans = PlanCache()

    def run(self, call: Call) -> list[NamedTensor]:
        return self.execute(call, self.prepare(call))

    def cached(self, call: Call) -> Prepared | None:
        """What `prepare` gave an earlier call with the same graph, dtypes, shapes, placement and deciding values."""
        prepared: Prepared | None = self.plans.get(key := _key(call))
        if prepared and prepared.deciding:
            prepared = self.plans.get((key, _deciding_values(call, prepared.deciding)))
        return prepared

    def prepare(self, call: Call) -> Prepared | None:
        """Check and plan. `None` means that some shapes depend on data, so planning has to go with running."""
        if prepared := self.cached(call):
            return prepared
        oracle = Ahead(_arrays(call), self.devices, self.limits)
        try:
            prepared = self._prepare(call, oracle)
        except NotWithoutRunning:
            with contextlib.suppress(NotWithoutRunning, *MAY_DEPEND_ON_SIZES):
                self._check(call, Guessing(_arrays(call), self.devices, self.limits, _GUESSES[0]))
            return None
        prepared = prepared._replace(deciding=tuple(oracle.inputs_read))
        key, values = _key(call), _deciding_values(call, prepared.deciding)
        weight = 4 * len(repr(key)) + prepared.plan.own_bytes + sum(len(data or b"") for _, data in values)
        if all(data is not None for _, data in values):
            self.plans.put(key, prepared, weight)  # The latest also tells a later call which of its inputs to look at.
            if values:
                self.plans.put((key, values), prepared, weight)
        return prepared

    def execute(self, call: Call, prepared: Prepared | None) -> list[NamedTensor]:
        arrays = _arrays(call)
        return (prepared or self._prepare(call, Running(arrays, self.devices, self.limits))).run(arrays)

    def describe(self, call: Call) -> list[NamedTensor]:
        """A dry run: the outputs without data, or the error that running would give short of reading values."""
        if prepared := self.prepare(call):
            return _described([prepared.results])
        # Sizes that differ from one guess to another depend on data.
        outcomes: list[Sequence[Result]] = []
        errors: list[TensorOpsError] = []
        for guess in _GUESSES:
            try:
                results = self._check(call, Guessing(_arrays(call), self.devices, self.limits, guess))
                if not outcomes:
                    make_plan([result.value for result in results], self.limits)
                outcomes.append(results)
            except NotWithoutRunning:
                raise NeedsData("a shape depends on values that a dry run does not compute") from None
            except MAY_DEPEND_ON_SIZES as error:
                errors.append(error)
        if not outcomes:
            supposing = "; a dry run can only suppose the sizes that depend on data, so the real call may still pass"
            raise type(errors[0])(errors[0].detail + supposing, errors[0].loc)
        return _described(outcomes)

    def _check(self, call: Call, oracle: Oracle) -> list[Result]:
        return check(call, self.devices, self.limits, oracle)

    def _prepare(self, call: Call, oracle: Ahead) -> Prepared:
        results = self._check(call, oracle)
        nodes = call.graph.nodes
        with nodes[0].context if len(nodes) == 1 else contextlib.nullcontext():
            plan = make_plan(oracle.remaining([result.value for result in results]), self.limits)
        if plan.uses_a_gpu:
            plan = plan._replace(work=max(plan.work, _GPU_WORK))
        return Prepared(results, plan, self.devices.compile(plan), Timing())


def _key(call: Call) -> Hashable:
    # repr keeps apart what Python takes for equal: 1, 1.0 and True, or 0.0 and -0.0.
    described = [repr(given.value) if type(given) is Scalar else given[:3] for given in call.inputs.values()]
    return (call.graph.key, *call.inputs, *described)


def _deciding_values(call: Call, names: Sequence[Name]) -> tuple[tuple[Name, bytes | None], ...]:
    """`None` for an input that has no data, or too much of it to be a part of a key."""
    arrays = [(name, getattr(call.inputs[name], "array", None)) for name in names]
    return tuple(
        (name, None if each is None or each.nbytes > _LARGEST_DECIDING else each.tobytes()) for name, each in arrays
    )


def _arrays(call: Call) -> dict[Name, Array]:
    return {
        name: given.array for name, given in call.inputs.items() if type(given) is Tensor and given.array is not None
    }


def _described(outcomes: Sequence[Sequence[Result]]) -> list[NamedTensor]:
    outputs = []
    for first, *others in zip(*outcomes, strict=False):
        shapes = [each.value.shape for each in (*others, first)]
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in zip(*shapes, strict=False))
        outputs.append(NamedTensor(first.name, Tensor(first.value.dtype, shape, first.placement), first.spec))
    return outputs
