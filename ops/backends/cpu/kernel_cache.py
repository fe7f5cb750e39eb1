"""Compiled kernels: asking for them, keeping them on disk and loading them.

Numba runs in a subprocess and leaves plain object files. So no caller waits for the compiler or
shares the GIL with it, and a loaded kernel costs this process kilobytes instead of a megabyte.
"""

import atexit
import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache

from tensorops.ops.backends.cpu.specs import COMMON, KernelSpec, host
from tensorops.ops.planning.plan import Formula

log = logging.getLogger("tensorops.kernels")

HOT_USES = 2
HOT_WORK = 2**22
"""A formula is compiled once it has been used this often, for this many operations in all."""

_COMPILER = f"{__package__}.compiler"
_COMPILE_TIMEOUT = 300
_LONGEST_QUEUE = 64
_MOST_FILES = 4096
_COMMON = frozenset(COMMON)
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Kernel(NamedTuple):
    call: Callable[[bytes, int, int, Any], None]
    """Takes a frame of int64 arguments, the span of work to do, and scratch memory. It releases the GIL."""
    address: int
    streaming: int
    """The address to call when the result is too large for the caches."""
    library: Any
    """Keeps the code mapped."""


class Kernels:
    def __init__(self, cache_dir: Path, most: int, on_compiled: Callable[[str], None]) -> None:
        self._on_compiled = on_compiled
        self._cache_dir = cache_dir
        self._most = most + len(COMMON)
        self._settled: dict[KernelSpec, Kernel | None] = {}  # None where compiling failed
        self._heat: LRUCache[KernelSpec, tuple[int, int]] = LRUCache(4096)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue: dict[KernelSpec, None] = {}
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return sum(kernel is not None for kernel in list(self._settled.values()))

    def get(self, spec: KernelSpec, work: int = 0) -> Kernel | None:
        """The kernel if it is ready. Otherwise `work` counts toward compiling it in the background."""
        if spec in self._settled or (not work and spec not in _COMMON):
            return self._settled.get(spec)
        with self._changed:
            if spec in self._queue or not self._has_room_for(spec):
                return None
            uses, total = self._heat.get(spec, (0, 0))
            self._heat[spec] = (uses + 1, total + work)
            is_hot = spec in _COMMON or (uses + 1 >= HOT_USES and total + work >= HOT_WORK)
            if (is_hot or not uses) and not self._load(spec) and is_hot:
                self._enqueue([spec])
        return self._settled.get(spec)

    def load_all(self, specs: Iterable[KernelSpec]) -> None:
        """Load these kernels, compiling what the cache lacks, and wait until the compiler is idle."""
        with self._changed:
            self._enqueue([spec for spec in specs if spec not in self._settled and not self._load(spec)])
            self._changed.wait_for(lambda: not self._queue)

    def _has_room_for(self, spec: KernelSpec) -> bool:
        """Loaded code is never freed, so past the cap new formulas stay with NumPy."""
        waiting = len(self._queue)
        return spec in _COMMON or (waiting < _LONGEST_QUEUE and len(self._settled) + waiting < self._most)

    def _enqueue(self, specs: list[KernelSpec]) -> None:
        was_idle = not self._queue
        self._queue.update(dict.fromkeys(specs))
        if was_idle and self._queue:
            threading.Thread(target=self._drain, name="tensorops-compiler", daemon=True).start()

    def _drain(self) -> None:
        while True:
            with self._changed:
                batch = list(self._queue)
            self._compile(batch)
            with self._changed:
                for spec in batch:
                    if not self._load(spec):
                        self._settled[spec] = None
                    del self._queue[spec]
                    self._on_compiled("failed" if self._settled[spec] is None else "compiled")
                if not self._queue:
                    self._changed.notify_all()
                    return

    def _compile(self, batch: list[KernelSpec]) -> None:
        order = msgspec.json.encode({str(self._path(spec)): spec for spec in batch})
        command = [sys.executable, "-P", "-m", _COMPILER]
        try:
            subprocess.run(command, input=order, capture_output=True, timeout=_COMPILE_TIMEOUT, check=True)
            for stale in sorted(self._folder.glob("*.o"), key=os.path.getmtime)[:-_MOST_FILES]:
                stale.unlink(missing_ok=True)
        except (OSError, subprocess.SubprocessError) as error:
            output = (getattr(error, "stderr", None) or b"").decode(errors="replace")
            log.warning("compiling failed, so NumPy goes on doing this work: %s %s", error, output[-2000:])

    def _load(self, spec: KernelSpec) -> bool:
        try:
            stored = self._path(spec).read_bytes()
        except OSError:
            return False
        digest, code = stored[:32], stored[32:]
        if hashlib.sha256(code).digest() != digest:  # LLVM would abort the process on a damaged file.
            return False
        try:
            self._settled[spec] = _link(code, "streaming" if isinstance(spec, Formula) else "kernel")
        except RuntimeError as error:
            log.warning("a kernel could not be loaded, so NumPy goes on doing its work: %s", error)
            self._settled[spec] = None
        return True

    def _path(self, spec: KernelSpec) -> Path:
        return self._folder / f"{hashlib.sha256(msgspec.json.encode(spec)).hexdigest()[:32]}.o"

    @cached_property
    def _folder(self) -> Path:
        """The cache. If it cannot be written, a temporary copy stands in."""
        folder = self._cache_dir / _toolchain().hex()[:16]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
        except OSError:
            pass
        stand_in = Path(tempfile.mkdtemp(prefix="tensorops-kernels-"))
        atexit.register(shutil.rmtree, stand_in, ignore_errors=True)
        for baked in folder.glob("*.o"):
            shutil.copyfile(baked, stand_in / baked.name)
        return stand_in


@cache
def _toolchain() -> bytes:
    """A digest of everything but the spec that decides a kernel's code."""
    digest = hashlib.sha256(repr((host(), version("numba"), version("llvmlite"))).encode())
    here = Path(__file__).parent
    for source in (here / "parallel/board.py", *sorted(here.glob("compiler/*.py"))):
        digest.update(source.read_bytes())
    return digest.digest()


@cache
def _jit() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts the process if they land gigabytes from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _link(code: bytes, streaming: str) -> Kernel:
    from llvmlite import binding as llvm

    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    linked = library.export_symbol("kernel").export_symbol(streaming).link(_jit(), os.urandom(8).hex())
    return Kernel(_SIGNATURE(linked["kernel"]), linked["kernel"], linked[streaming], linked)
