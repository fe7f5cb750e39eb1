"""PyTorch on cuda:0: eager, and through `torch.compile`."""

from collections.abc import Callable

import torch

from benchmarks.harness.prepared import Prepared
from benchmarks.workloads import Workload

torch.set_grad_enabled(False)


def new(workload: Workload) -> Prepared:
    return _waited_for(workload.function(torch), workload)


def compiled(workload: Workload) -> Prepared:
    return _waited_for(torch.compile(workload.function(torch), dynamic=False, fullgraph=True), workload)


def _waited_for(function: Callable[..., torch.Tensor], workload: Workload) -> Prepared:
    tensors = [torch.from_numpy(array).cuda() for array in workload.arrays().values()]

    def call() -> torch.Tensor:
        result = function(*tensors)
        torch.cuda.synchronize()
        return result

    return Prepared(call, lambda tensor: tensor.cpu().numpy())
