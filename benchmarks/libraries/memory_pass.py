"""A yardstick for elementwise work: read every operand once and write a reused result, with only an xor between."""

import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.harness.prepared import Prepared
from benchmarks.workloads import Workload

_CORES = int(os.environ["OMP_NUM_THREADS"])
_pool = ThreadPoolExecutor(_CORES)


def threaded(workload: Workload) -> Prepared:
    return _prepare(workload, _CORES)


def alone(workload: Workload) -> Prepared:
    return _prepare(workload, 1)


def _prepare(workload: Workload, threads: int) -> Prepared:
    arrays = [np.empty(workload.result.shape, workload.result.dtype), *workload.arrays().values()]
    words = [array.reshape(-1).view(f"u{array.itemsize}") for array in arrays]
    own, *others = zip(*(np.array_split(array, threads) for array in words), strict=True)
    loop = _two if len(workload.operands) == 2 else _three

    def call() -> None:
        helpers = [_pool.submit(loop, *part) for part in others]
        loop(*own)
        for helper in helpers:
            helper.result()

    return Prepared(call)


@numba.njit(nogil=True)
def _two(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    for index in range(out.size):
        out[index] = a[index] ^ b[index]


@numba.njit(nogil=True)
def _three(out: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    for index in range(out.size):
        out[index] = a[index] ^ b[index] ^ c[index]
