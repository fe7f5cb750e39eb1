"""One call's use of one GPU: its memory, its transfers and its launches, in order on a stream of its own."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.gpus import STAGING_BYTES, Gpu
from tensorops.ops.backends.cuda.residents import file_of
from tensorops.ops.backends.cuda.sources import BLOCK, KernelSource
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.ir.shapes import row_major
from tensorops.schemas import buffers
from tensorops.schemas.dtypes import Array, DType
from tensorops.schemas.errors import LimitExceeded, Overloaded, TensorOpsError
from tensorops.schemas.tensors import Shape, raw_bytes


class Stream:
    """Its methods need the GPU and the stream to be current, as they are within `current`."""

    def __init__(self, gpu: Gpu, use_cache: bool) -> None:
        """Without `use_cache` each allocation is a new block of its own size, which is slow but wastes nothing."""
        self._gpu, self._channel, self._use_cache = gpu, gpu.take_channel(), use_cache
        self._staging = np.frombuffer(self._channel.pinned, np.uint8, STAGING_BYTES)
        self._staged = 0  # bytes that transfers under way may still be reading
        # Memory is reused in its own stream's order. What calls share has to outlast this call's queued work.
        self._shared: set[object] = set()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with self._gpu.current(), self._channel.stream:
            yield

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        memory = self._allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(memory, memory.ptr, dtype, shape, row_major(shape, dtype.itemsize))

    def launch(self, kernel: KernelSource, tasks: int, argument: Array) -> None:
        check_cancelled()
        function = self._gpu.function(kernel)
        self._shared.add(function)
        # CuPy passes an array of one element by value.
        function((-(-tasks // BLOCK),), (BLOCK,), (argument.view(f"V{argument.nbytes}"),), stream=self._channel.stream)

    def upload(self, array: Array) -> DeviceArray:
        """A resident tensor is sent only if no copy of that version is there."""
        if (file := file_of(array)) is None:
            unstretched = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
            return self._send(unstretched).broadcast(array.shape)
        if (copy := self._gpu.residents.find(file)) is None:
            copy = self._send(array)
            self.synchronize()  # Other streams may read it from now on.
            self._gpu.residents.keep(file, copy)
        self._shared.add(copy)
        return copy

    def download(self, array: DeviceArray) -> Array:
        """The array must be contiguous."""
        result = buffers.empty(array.shape, array.dtype.numpy)
        target, runtime = result.reshape(-1).view(np.uint8), self._gpu.cuda.runtime
        for start in range(0, array.nbytes, STAGING_BYTES):
            check_cancelled()
            size = min(STAGING_BYTES, array.nbytes - start)
            self._copy(self._channel.pinned.ptr, array.address + start, size, runtime.memcpyDeviceToHost)
            self.synchronize()
            target[start : start + size] = self._staging[:size]
        return result

    def synchronize(self) -> None:
        self._channel.stream.synchronize()
        self._staged = 0

    def close(self) -> None:
        try:
            self.synchronize()
        finally:
            self._shared.clear()
            self._gpu.give_back(self._channel)

    def _send(self, array: Array) -> DeviceArray:
        result = self.empty(array.shape, DType.of(array.dtype))
        source, runtime = np.asarray(raw_bytes(array)), self._gpu.cuda.runtime
        for start in range(0, array.nbytes, STAGING_BYTES):
            check_cancelled()
            piece = source[start : start + STAGING_BYTES]
            if self._staged + piece.size > STAGING_BYTES:
                self.synchronize()
            staged = self._staging[self._staged : self._staged + piece.size]
            if result.dtype is DType.BOOL:
                np.not_equal(piece, 0, out=staged.view(np.bool_))
            else:
                staged[:] = piece
            self._copy(result.address + start, staged.ctypes.data, piece.size, runtime.memcpyHostToDevice)
            self._staged += piece.size
        return result

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        self._gpu.cuda.runtime.memcpyAsync(target, source, size, direction, self._channel.stream.ptr)

    def _allocate(self, nbytes: int) -> Any:
        gpu = self._gpu
        while True:
            if not self._use_cache:
                self.synchronize()  # Queued work may still use what has been freed.
                gpu.pool.free_all_blocks()
            try:
                return gpu.pool.malloc(nbytes)
            except MemoryError:
                if nbytes > gpu.budget_bytes or not gpu.residents.evict_one(spared=self._shared):
                    raise self._out_of_memory(nbytes) from None

    def _out_of_memory(self, nbytes: int) -> TensorOpsError:
        gpu = self._gpu
        needed = nbytes + (gpu.pool.used_bytes() if gpu.calls == 1 else 0)
        if needed > gpu.budget_bytes:
            return LimitExceeded(
                f"the call needs at least {needed:,} bytes on {gpu.name}, over the budget of {gpu.budget_bytes:,} "
                "(TENSOROPS_CUDA_MEMORY_BYTES); send smaller tensors, or submit a job"
            )
        return Overloaded(f"{gpu.name} has no room now for {nbytes:,} more bytes; try again shortly, or send less")


@contextlib.contextmanager
def open_stream(gpu: Gpu, use_cache: bool = True) -> Iterator[Stream]:
    """On leaving, for whatever reason, the stream's work has finished."""
    with gpu.current(), contextlib.closing(Stream(gpu, use_cache)) as stream:
        yield stream
