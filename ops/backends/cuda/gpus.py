"""Finding the GPUs, and what a process holds on each: a pool of memory, compiled kernels and idle streams.

CuPy gives us memory, streams and NVRTC. Its arrays and its own kernels are not used: those flush subnormals to zero.
"""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from cachetools import LRUCache

from tensorops.ops.backends.cuda.residents import Residents
from tensorops.ops.backends.cuda.sources import ENTRY, OPTIONS, KernelSource
from tensorops.schemas.errors import DeviceUnavailable
from tensorops.schemas.limits import MIB

STAGING_BYTES = 16 * MIB

_MOST_KERNELS = 1024
_OLDEST_ARCHITECTURE = 70  # the first with __grid_constant__, and with kernel arguments of over 4 KiB
_INSTALL = "install the extra with pip install 'tensorops[cuda]'"

_searching = threading.Lock()


class Channel(NamedTuple):
    """What one call at a time has to itself. It is used again, since the pool keeps free memory by stream."""

    stream: Any
    pinned: Any


class Gpu:
    def __init__(self, cupy: Any, number: int, budget: int | None, share: float) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(number)
        self.cuda, self.number, self.name = cupy.cuda, number, f"cuda:{number}"
        self.model: str = properties["name"].decode()
        self.architecture: int = 10 * properties["major"] + properties["minor"]
        self.total_bytes: int = properties["totalGlobalMem"]
        self.budget_bytes = budget or int(share * self.total_bytes)
        self.residents = Residents()
        self.pool = cupy.cuda.MemoryPool()
        self.calls = 0
        self.has_context = False
        """A context takes hundreds of megabytes of the GPU's memory, so a process opens one only when it must."""
        self._idle: list[Channel] = []
        self._precompiled: dict[KernelSource, bytes] = {}
        self._functions: LRUCache[KernelSource, Any] = LRUCache(_MOST_KERNELS)
        self._lock, self._compiling = threading.Lock(), threading.Lock()

    def require_supported(self) -> None:
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise DeviceUnavailable(
                f"{self.name} ({self.model}) is too old; use a GPU of compute capability 7.0 or more"
            )

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Direct this thread's CUDA calls to this GPU. Afterwards it goes back to the one that it was using, if any.

        `with cupy.cuda.Device` would send a new thread back to GPU 0, and setting a device opens a context on it.
        """
        runtime = self.cuda.runtime
        try:
            before = runtime.getDevice() if self.cuda.driver.ctxGetCurrent() else self.number
            runtime.setDevice(self.number)
            self.has_context = True
            try:
                yield
            finally:
                runtime.setDevice(before)
        except (runtime.CUDARuntimeError, self.cuda.driver.CUDADriverError) as error:
            raise DeviceUnavailable(f"{self.name} failed ({error}); if that persists, restart the service") from error

    def memory(self) -> dict[str, int]:
        """Bytes, by kind. Only a process that has a context can tell how many are `free`."""
        found = {"total": self.total_bytes, "budget": self.budget_bytes, "used": 0, "resident": self.residents.nbytes}
        if self.has_context:
            with self.current():
                found |= {"used": self.pool.used_bytes(), "free": self.cuda.runtime.memGetInfo()[0]}
        return found

    def take_channel(self) -> Channel:
        with self._lock:
            channel = self._idle.pop() if self._idle else None
        if channel is None:
            self.pool.set_limit(size=self.budget_bytes)
            channel = Channel(self.cuda.Stream(non_blocking=True), self.cuda.alloc_pinned_memory(STAGING_BYTES))
        with self._lock:
            self.calls += 1
        return channel

    def give_back(self, channel: Channel) -> None:
        with self._lock:
            self.calls -= 1
            self._idle.append(channel)

    def precompile(self, kernel: KernelSource) -> None:
        """Compile a kernel ahead of its first use. NVRTC needs no context."""
        self._precompiled[kernel] = compiled(self.cuda.nvrtc, kernel.text, self.architecture)

    def function(self, kernel: KernelSource) -> Any:
        """The kernel, compiled and loaded. A call whose kernels are loaded never waits for another's compiling."""
        if (function := self._loaded(kernel)) is None:
            with self._compiling:
                if (function := self._loaded(kernel)) is None:
                    module = self.cuda.Module()
                    code = self._precompiled.get(kernel) or compiled(self.cuda.nvrtc, kernel.text, self.architecture)
                    module.load(code)
                    function = module.get_function(ENTRY)
                    with self._lock:
                        self._functions[kernel] = function
        return function

    def _loaded(self, kernel: KernelSource) -> Any:
        with self._lock:
            return self._functions.get(kernel)


def compiled(nvrtc: Any, source: str, architecture: int) -> bytes:
    """Machine code, or for a GPU that is newer than NVRTC, PTX for the driver to finish.

    This goes to NVRTC itself because `cupy.RawKernel` adds `-ftz=true` to whatever options it is given.
    """
    known = max(each for each in nvrtc.getSupportedArchs() if each <= architecture)
    is_native = known == architecture
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"--gpu-architecture={'sm' if is_native else 'compute'}_{known}"))
        return bytes(nvrtc.getCUBIN(program) if is_native else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        error.add_note(nvrtc.getProgramLog(program))
        raise
    finally:
        nvrtc.destroyProgram(program)


class Found(NamedTuple):
    gpus: dict[str, Gpu]
    remedy: str
    """For a GPU that is not among them."""


def find_gpus(budget: int | None, share: float) -> Found:
    """The engines of one process get the same GPUs, and so share a budget. The first call imports CuPy."""
    with _searching:
        return _find(budget, share)


@cache
def _find(budget: int | None, share: float) -> Found:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else "cannot be imported"
        return Found({}, f"CuPy {problem}, so {_INSTALL}")
    try:
        gpus = [Gpu(cupy, number, budget, share) for number in range(cupy.cuda.runtime.getDeviceCount())]
    except RuntimeError as error:
        return Found({}, f"CUDA finds no GPU ({error}), so install NVIDIA's driver, and give a container --gpus all")
    try:
        cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError):
        return Found({}, f"NVRTC cannot be loaded, so {_INSTALL}")
    return Found({gpu.name: gpu for gpu in gpus}, "CUDA_VISIBLE_DEVICES sets which GPUs there are")
