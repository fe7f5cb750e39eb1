"""PyTorch on the CPU: eager, and through `torch.compile`."""

from functools import partial

import numpy as np
import torch

from benchmarks.everyday import Graph
from benchmarks.harness.prepared import Prepared
from benchmarks.harness.rows import Unsupported
from benchmarks.workloads import Workload

torch.set_grad_enabled(False)

_WITH_OUT = {"where": torch.where, "add": torch.add, "nd4j.where": torch.nonzero}


def new(workload: Workload) -> Prepared:
    return Prepared(partial(workload.function(torch), *_tensors(workload)), _as_array)


def out(workload: Workload) -> Prepared:
    if workload.op not in _WITH_OUT:
        raise Unsupported("an expression takes no output buffer")
    return Prepared(partial(_WITH_OUT[workload.op], *_tensors(workload), out=new(workload).call()), _as_array)


def compiled(workload: Workload) -> Prepared:
    """One fused loop for these shapes, which writes to a reused buffer."""
    if "where" not in workload.expr:
        raise Unsupported("compiled only where there is a select to vectorise or a chain to fuse")
    function = workload.function(torch)
    torch.compiler.reset()
    fused = torch.compile(lambda into, *tensors: into.copy_(function(*tensors)), dynamic=False, fullgraph=True)
    tensors = _tensors(workload)
    return Prepared(partial(fused, torch.empty_like(tensors[-1]), *tensors), _as_array)


def everyday(graph: Graph) -> Prepared:
    call = partial(graph.function(graph.torch, torch=torch, F=torch.nn.functional), *_tensors(graph))
    return Prepared(call, lambda result: _as_array(result[0] if isinstance(result, tuple) else result))


def _tensors(workload: Workload | Graph) -> list[torch.Tensor]:
    # Through bytes, as torch does not know NumPy's bfloat16.
    arrays = workload.arrays().values()
    return [torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)) for array in arrays]


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    return data.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
