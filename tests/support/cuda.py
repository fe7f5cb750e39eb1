"""A stand-in for the part of CuPy that the CUDA back end uses. Its kernels are the generated source, built by g++.

It is stricter than a GPU, so that mistakes show: a stream does nothing until it is waited for, fresh and freed memory
holds rubbish, copies must stay within an allocation and go through pinned memory, and undefined behaviour traps.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import secrets
import subprocess
import sys
import threading
import weakref
from collections import Counter, deque
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tensorops.ops.backends.cuda import gpus

TOTAL_BYTES = 2**30
_FENCE = 512  # bytes on either side of an allocation, and its alignment
_RUBBISH = 0xA5
_SHIM = Path(__file__).with_name("cuda_on_host.h").read_text()
_FLAGS = "-std=c++17 -shared -fPIC -pipe -nostdlib -fno-exceptions -ffp-contract=off"
_TRAPS = "-fsanitize=undefined,float-cast-overflow -fsanitize-undefined-trap-on-error"
_COMMAND = ["g++", *_FLAGS.split(), *_TRAPS.split(), "-xc++", "-", "-lm", "-lgcc"]


def lacking(reason):
    """Skip, unless this run is meant to have everything."""
    (pytest.fail if os.environ.get("REQUIRE_CUDA") else pytest.skip)(reason)


@cache
def real_nvrtc():
    return importlib.import_module("cupy").cuda.nvrtc if importlib.util.find_spec("cupy") else None


@cache
def for_sm_90(source):
    return gpus.compiled(real_nvrtc(), source, 90)


@cache
def for_the_host(source):
    text = f"{_SHIM}\n{source}\nLAUNCHER\n"
    folder = Path(os.environ["TENSOROPS_CACHE_DIR"]) / "cuda-on-host"
    path = folder / f"{hashlib.sha256(repr((text, _COMMAND)).encode()).hexdigest()}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([*_COMMAND, "-o", draft := folder / secrets.token_hex(8)], input=text, text=True, check=True)
        draft.replace(path)
    return ctypes.CDLL(path)


@contextlib.contextmanager
def as_cupy(module):
    """Have `import cupy` give this, or fail if it is None."""
    real_nvrtc()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", module)
        patch.setattr(gpus, "_find", cache(gpus._find.__wrapped__))
        yield module


class CudaError(RuntimeError):
    pass


class Memory:
    def __init__(self, size):
        self.block = np.full(size + 3 * _FENCE, _RUBBISH, np.uint8)
        self.start = _FENCE + -self.block.ctypes.data % _FENCE
        self.ptr, self.size = self.block.ctypes.data + self.start, size


class Pinned(np.ndarray):
    @property
    def ptr(self):
        return self.ctypes.data


class StandIn:
    """`launches` counts by device, and `uploaded` and `downloaded` count bytes."""

    def __init__(self, devices=2):
        self.launches, self.uploaded, self.downloaded, self.sources = Counter(), 0, 0, set()
        self.taken_by_others, self.fault, self.contexts = 0, None, set()
        self.streams, self._spans, self._local = {}, {}, threading.local()
        self.cuda = SimpleNamespace(
            Stream=partial(Stream, self),
            MemoryPool=partial(Pool, self),
            Module=partial(Module, self),
            alloc_pinned_memory=self._pinned,
            driver=SimpleNamespace(CUDADriverError=CudaError, ctxGetCurrent=lambda: hasattr(self._local, "device")),
            runtime=SimpleNamespace(
                CUDARuntimeError=CudaError,
                getDevice=lambda: getattr(self._local, "device", 0),
                setDevice=self._set_device,
                getDeviceCount=lambda: devices,
                getDeviceProperties=lambda number: dict(name=b"Stand-in", major=9, minor=0, totalGlobalMem=TOTAL_BYTES),  # noqa: C408
                memGetInfo=lambda: (TOTAL_BYTES - self.allocated(self.device), TOTAL_BYTES),
                memcpyAsync=self._copy,
                memcpyHostToDevice=1,
                memcpyDeviceToHost=2,
            ),
            nvrtc=SimpleNamespace(
                NVRTCError=CudaError,
                getVersion=lambda: (12, 9),
                getSupportedArchs=lambda: (80, 90),
                createProgram=lambda source, name, headers, names: source,
                compileProgram=lambda program, options: self.sources.add(program),
                getCUBIN=str.encode,
                destroyProgram=lambda program: None,
            ),
        )

    @property
    def device(self):
        return self._local.device

    @property
    def stream(self):
        assert self._local.stream.device == self.device
        return self._local.stream

    def allocated(self, device):
        return self.taken_by_others + sum(size for size, where in list(self._spans.values()) if where == device)

    def _set_device(self, number):
        """As from CUDA 12 on, this opens a context. A thread that has never called it has none, and is on GPU 0."""
        self.contexts.add(number)
        self._local.device = number

    def _pinned(self, size):
        memory = np.zeros(size, np.uint8).view(Pinned)
        self._spans[memory.ptr] = (size, "pinned")
        return memory

    def _copy(self, target, source, size, direction, stream):
        on_device, on_host = (target, source) if direction == 1 else (source, target)
        for address, place in ((on_device, self.device), (on_host, "pinned")):
            spans = [(start, start + length) for start, (length, where) in list(self._spans.items()) if where == place]
            assert any(start <= address and address + size <= stop for start, stop in spans)
        self.uploaded += size * (direction == 1)
        self.downloaded += size * (direction == 2)
        self.streams[stream].queue.append(partial(ctypes.memmove, target, source, size))


class Stream:
    def __init__(self, cupy, *, non_blocking):
        self._cupy, self.device, self.ptr, self.queue = cupy, cupy.device, id(self), deque()
        cupy.streams[self.ptr] = self

    def __enter__(self):
        assert self._cupy.device == self.device
        self._cupy._local.stream = self

    def __exit__(self, *exception):
        self._cupy._local.stream = None

    def synchronize(self):
        while self.queue:
            self.queue.popleft()()


class Block:
    """What the pool got from the driver. Its `parts` are the ranges of it that are in use."""

    def __init__(self, stream, size):
        self.stream, self.size, self.parts = stream, size, set()

    def gaps(self):
        parts = sorted(self.parts.copy(), key=lambda part: part.start)
        return map(range, [0, *(part.stop for part in parts)], [*(part.start for part in parts), self.size])


class Pool:
    """As in CuPy, freed blocks are cached by stream and split to fit, and the limit is on the blocks' total."""

    def __init__(self, cupy):
        self._cupy, self._limit, self._sizes = cupy, None, {}
        self._blocks, self._lock = [], threading.RLock()

    def set_limit(self, size):
        self._limit = size

    def used_bytes(self):
        return sum(self._sizes.copy().values())

    def free_all_blocks(self):
        with self._lock:
            self._blocks = [block for block in self._blocks if block.parts]

    def malloc(self, size):
        cupy = self._cupy
        if cupy.allocated(cupy.device) + size > TOTAL_BYTES:
            raise MemoryError
        with self._lock:
            block, start = self._best_fit(size) or self._new_block(size)
            block.parts.add(part := range(start, start + size))
        memory = Memory(size)
        weakref.finalize(memory, block.parts.discard, part).atexit = False
        self._sizes[memory.ptr], cupy._spans[memory.ptr] = size, (size, cupy.device)
        weakref.finalize(memory, self._free, cupy.stream, memory.ptr, memory.block, memory.start).atexit = False
        return memory

    def _best_fit(self, size):
        cached = [block for block in self._blocks if block.stream is self._cupy.stream]
        fitting = [(block, gap) for block in cached for gap in block.gaps() if len(gap) >= size]
        block, gap = min(fitting, key=lambda fit: len(fit[1]), default=(None, None))
        return block and (block, gap.start)

    def _new_block(self, size):
        def fits():
            return sum(block.size for block in self._blocks) + size <= self._limit

        if not fits():
            self.free_all_blocks()
        if not fits():
            raise MemoryError
        self._blocks.append(Block(self._cupy.stream, size))
        return self._blocks[-1], 0

    def _free(self, stream, ptr, block, start):
        size = self._sizes.pop(ptr)
        del self._cupy._spans[ptr]

        def reuse():
            assert (block[:start] == _RUBBISH).all(), "written before an allocation"
            assert (block[start + size :] == _RUBBISH).all(), "written past an allocation"
            block[:] = _RUBBISH

        stream.queue.append(reuse)


class Module:
    def __init__(self, cupy):
        self._cupy, self._device = cupy, cupy.device

    def load(self, cubin):
        self._source = cubin.decode()

    def get_function(self, name):
        assert f" {name}(" in self._source
        return self._launch

    def _launch(self, grid, block, arguments, stream):
        cupy, library, (walk,) = self._cupy, for_the_host(self._source), arguments
        if cupy.fault:
            raise CudaError(cupy.fault)
        assert self._device == cupy.device == stream.device
        assert walk.size == 1
        assert walk.nbytes == ctypes.c_long.in_dll(library, "argument_bytes").value <= 32764
        cupy.launches[f"cuda:{cupy.device}"] += 1
        stream.queue.append(partial(library.launch, *grid, *block, walk.tobytes()))
