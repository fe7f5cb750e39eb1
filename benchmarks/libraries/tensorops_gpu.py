"""tensorops on cuda:0. The call is planned and its inputs are uploaded beforehand, as for resident tensors."""

from contextlib import ExitStack
from functools import partial

from benchmarks.harness.prepared import Prepared
from benchmarks.workloads import Workload
from tensorops.ops.backends.cuda import fused
from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.gpus import find_gpus
from tensorops.ops.backends.cuda.stream import open_stream
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import run_call
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.requests import RunRequest
from tensorops.schemas.tensors import Placement, Tensor

_open = ExitStack()  # for as long as the worker lives


def kernel(workload: Workload) -> Prepared:
    """Allocating the result, launching and waiting are timed. Bringing the result to the host is not."""
    settings, arrays = EngineSettings(max_result_bytes=2**40), workload.arrays()
    read = partial(Tensor.of, placement=Placement("cuda:0"))
    (step,) = (
        Engine(settings).prepare(run_call(RunRequest(expr=workload.expr, inputs=arrays), read, settings)).plan.steps
    )
    gpu = find_gpus(settings.cuda_memory_bytes, settings.cuda_memory_share).gpus["cuda:0"]
    stream = _open.enter_context(open_stream(gpu))
    _open.enter_context(stream.current())
    operands = [stream.upload(arrays[operand.params["name"]]) for operand in step.operands]
    run = partial(fused.run, stream, *operands, kernel=step.kernel(), results=step.results)

    def call() -> DeviceArray:
        (result,) = run()
        stream.synchronize()
        return result

    return Prepared(call, stream.download)
