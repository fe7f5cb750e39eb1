"""The CUDA back end. Each step of a plan runs on the GPU that its value is placed on, or else on the host's back end.

CuPy is imported only when a GPU is first asked for.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import TracebackType

import numpy as np

from tensorops.ops.backends import Backend, Executable, StepFunction, reference
from tensorops.ops.backends.cuda import formulas, sources, structural
from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.gpus import Gpu
from tensorops.ops.backends.cuda.stream import Stream, open_stream
from tensorops.ops.cancellation import checkpoint
from tensorops.ops.ir.primitives import VIEWS, Elementwise, Structural
from tensorops.ops.ir.value import Value, in_dependency_order
from tensorops.ops.planning.plan import Formula, Instruction, Plan, Step, fuse, make_plan
from tensorops.schemas.dtypes import FLOATS, Array, DType
from tensorops.schemas.limits import Limits
from tensorops.schemas.tensors import UNKNOWN


def compile_placed(plan: Plan, host: Backend, gpu_named: Callable[[str], Gpu]) -> Executable:
    """Prepare a plan of which some steps are on GPUs. Its kernels are compiled when they first run."""
    steps = plan.steps
    if any(step.formula and len(step.formula.instructions) > sources.LONGEST_FORMULA for step in steps):
        steps = fuse(plan.outputs, set(plan.leaves), longest=sources.LONGEST_FORMULA)
    gpus = {step.result.gpu: gpu_named(step.result.gpu) for step in steps if step.result.gpu}
    program = [
        (step, _on_gpu(step, plan.limits) if step.result.gpu else _on_host(step, host, plan.limits)) for step in steps
    ]

    @np.errstate(all="ignore")
    def run(given: Mapping[str | int, Array]) -> list[Array]:
        with contextlib.ExitStack() as stack:
            held = _Held({name: stack.enter_context(open_stream(gpu)) for name, gpu in gpus.items()})
            stack.push(held.release)
            for leaf in plan.leaves:
                is_input = leaf.primitive is Structural.INPUT
                held.copies[leaf] = {None: given[leaf.params["name"]] if is_input else leaf.params["array"]}
            for step, function in program:
                checkpoint()
                held.run(step, function)
            return [held.on_host(output) for output in plan.outputs]

    return run


def warm_up(gpu: Gpu) -> None:
    """Compile `where` and `add` for the floats."""
    with gpu.current():
        for dtype in FLOATS:
            for primitive, inputs in (
                (Elementwise.SELECT, (DType.BOOL, dtype, dtype)),
                (Elementwise.ADD, (dtype, dtype)),
            ):
                instruction = Instruction(primitive, dtype, tuple(range(len(inputs))))
                gpu.function(sources.mapping(Formula(inputs, (instruction,))))


class _Held:
    """One call's live values. Each is copied to wherever a step needs it; between two GPUs, through the host."""

    def __init__(self, streams: Mapping[str, Stream]) -> None:
        self.streams = streams
        self.copies: dict[Value, dict[str | None, Array | DeviceArray]] = {}

    def release(self, kind: object, error: object, trace: TracebackType | None) -> None:
        """An error's frames would keep the GPU's memory for as long as anything kept the error."""
        self.copies.clear()
        traceback.clear_frames(trace)

    def run(self, step: Step, function: Callable[..., Array | DeviceArray]) -> None:
        gpu = step.result.gpu
        if gpu is None:
            result = function(*map(self.on_host, step.operands))
        else:
            operands = [self._on_gpu(operand, gpu) for operand in step.operands]
            with self._using(gpu) as stream:
                result = function(stream, *operands)
        self.copies[step.result] = {gpu: result}
        for value in step.frees:
            del self.copies[value]

    def on_host(self, value: Value) -> Array:
        copies = self.copies[value]
        if None not in copies:
            assert value.gpu
            computed = self._on_gpu(value, value.gpu)
            with self._using(value.gpu) as stream:
                copies[None] = stream.download(formulas.contiguous(stream, computed))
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


def _on_gpu(step: Step, limits: Limits) -> Callable[..., Array | DeviceArray]:
    primitive, params = step.result.primitive, dict(step.result.params)
    if step.formula is not None:
        params["formula"] = step.formula
    if primitive is Structural.NONZERO:
        params["limits"] = limits
    return partial(
        structural.FUNCTIONS[primitive] if isinstance(primitive, Structural) else formulas.evaluate, **params
    )


def _on_host(step: Step, host: Backend, limits: Limits) -> StepFunction:
    """The step as a plan of its own, unless it is a view, which a plan would copy, or has no fixed shape."""
    if step.result.primitive in VIEWS or any(UNKNOWN in operand.shape for operand in step.operands):
        function = reference.implement(step, limits)
        return lambda *operands: np.asarray(function(*operands))
    operands = dict.fromkeys(step.operands)
    twins = {each: Value(Structural.INPUT, (), each.dtype, each.shape, {"name": n}) for n, each in enumerate(operands)}
    for value in in_dependency_order([step.result], operands):
        twins[value] = replace(value, operands=tuple(twins[operand] for operand in value.operands))
    run = host.compile(make_plan([twins[step.result]], limits))
    names = [twins[operand].params["name"] for operand in step.operands]
    return lambda *arrays: run(dict(zip(names, arrays, strict=True)))[0]
