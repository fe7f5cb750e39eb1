"""The CUDA back end. Each step of a plan runs on the GPU that its value is placed on, or else on the host's back end.

CuPy is imported only when a GPU is first asked for.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import TypeAlias

import numpy as np

from tensorops.ops import profiling
from tensorops.ops.backends import Executable, HostBackend
from tensorops.ops.backends.cuda import fused, renderer, structural
from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.gpus import Gpu
from tensorops.ops.backends.cuda.stream import Stream, open_stream
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.primitives import Structural
from tensorops.ops.ir.value import Value, select
from tensorops.ops.planning.fusion import Step
from tensorops.ops.planning.plan import Plan, make_plan
from tensorops.schemas.dtypes import FLOATS, Array, DType
from tensorops.schemas.errors import Overloaded
from tensorops.schemas.limits import TRUSTED, Limits

_Function: TypeAlias = Callable[..., Sequence[Array | DeviceArray]]


def compile_placed(plan: Plan, host: HostBackend, gpu_named: Callable[[str], Gpu]) -> Executable:
    """Prepare a plan of which some steps are on GPUs. Its kernels are compiled when they first run."""
    placed = [(step, _gpu_of(step)) for step in plan.steps]
    gpus = {name: gpu_named(name) for _, name in placed if name}
    program = [(step, gpu, (_on_gpu if gpu else host.implement)(step, plan.limits)) for step, gpu in placed]

    @np.errstate(all="ignore")
    def attempt(given: Mapping[str | int, Array], *, use_cache: bool) -> list[Array]:
        with contextlib.ExitStack() as stack:
            held = _Held({name: stack.enter_context(open_stream(gpu, use_cache)) for name, gpu in gpus.items()})
            stack.push(held.release)
            for leaf in plan.leaves:
                is_input = leaf.primitive is Structural.INPUT
                held.copies[leaf] = {None: given[leaf.params["name"]] if is_input else leaf.params["array"]}
            for step, gpu, function in program:
                check_cancelled()
                if profile := profiling.current.get():
                    profile.timed(step, held.run_and_wait, step, gpu, function)
                else:
                    held.run(step, gpu, function)
            return [held.on_host(output) for output in plan.outputs]

    def run(given: Mapping[str | int, Array]) -> list[Array]:
        with contextlib.suppress(Overloaded):
            return attempt(given, use_cache=True)
        # The pool splits its cached blocks, and all of a block counts toward the budget while any part is in use.
        for gpu in gpus.values():
            gpu.residents.clear()
        return attempt(given, use_cache=False)

    return run


def warm_up(gpu: Gpu) -> None:
    """Compile `where` and `add` for the floats."""
    for dtype in FLOATS:
        mask, x, y = (Value(Structural.INPUT, (), each, (2,)) for each in (DType.BOOL, dtype, dtype))
        for result in (select(mask, x, y), x + y):
            (step,) = make_plan([result], TRUSTED).steps
            gpu.precompile(renderer.render(step.kernel().body, has_lines=False))


class _Held:
    """One call's live values. Each is copied to wherever a step needs it; between two GPUs, through the host."""

    def __init__(self, streams: Mapping[str, Stream]) -> None:
        self.streams = streams
        self.copies: dict[Value, dict[str | None, Array | DeviceArray]] = {}

    def release(self, kind: object, error: object, trace: TracebackType | None) -> None:
        """An error's frames would keep the GPU's memory for as long as anything kept the error."""
        self.copies.clear()
        traceback.clear_frames(trace)

    def run(self, step: Step, gpu: str | None, function: _Function) -> None:
        if gpu is None:
            results = function(*map(self.on_host, step.operands))
        else:
            operands = [self._on_gpu(operand, gpu) for operand in step.operands]
            with self._using(gpu) as stream:
                results = function(stream, *operands)
        self.copies.update({value: {gpu: array} for value, array in zip(step.results, results, strict=True)})
        for value in step.frees:
            del self.copies[value]

    def run_and_wait(self, step: Step, gpu: str | None, function: _Function) -> None:
        self.run(step, gpu, function)
        if gpu:
            with self._using(gpu) as stream:
                stream.synchronize()

    def on_host(self, value: Value) -> Array:
        copies = self.copies[value]
        if None not in copies:
            assert value.gpu
            computed = self._on_gpu(value, value.gpu)
            with self._using(value.gpu) as stream:
                copies[None] = stream.download(fused.contiguous(stream, computed))
        array = copies[None]
        assert not isinstance(array, DeviceArray)
        return array

    def _on_gpu(self, value: Value, gpu: str) -> DeviceArray:
        copies = self.copies[value]
        if gpu not in copies:
            on_host = self.on_host(value)
            with self._using(gpu) as stream:
                copies[gpu] = stream.upload(on_host)
        array = copies[gpu]
        assert isinstance(array, DeviceArray)
        return array

    @contextlib.contextmanager
    def _using(self, gpu: str) -> Iterator[Stream]:
        with self.streams[gpu].current():
            yield self.streams[gpu]


def _gpu_of(step: Step) -> str | None:
    """What is neither fused nor structural has no elements, or a size that depends on data. The host does that."""
    result = step.results[0]
    return result.gpu if step.group or result.primitive in structural.FUNCTIONS else None


def _on_gpu(step: Step, limits: Limits) -> _Function:
    if step.group:
        return partial(fused.run, kernel=step.kernel(), results=step.results)
    (result,) = step.results
    extra = {"limits": limits} if result.primitive is Structural.NONZERO else {}
    function = structural.FUNCTIONS[Structural(result.primitive)]
    return lambda *arguments: [function(*arguments, **result.params, **extra)]
