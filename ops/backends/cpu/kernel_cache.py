"""The kernel cache: deciding what is worth compiling, compiling it in the background, and keeping it on disk."""

import asyncio
import atexit
import contextlib
import hashlib
import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

from cachetools import LRUCache

from tensorops.ops.backends.cpu.compiler import Compiled, Compiler, Spec, link
from tensorops.ops.backends.cpu.permissions import find_exposed, others_can_write
from tensorops.ops.backends.cpu.target import Target, host
from tensorops.ops.cancellation import check_cancelled
from tensorops.ops.files import replacing

log = logging.getLogger("tensorops.kernels")

HOT_USES, HOT_WORK = 2, 2**22
"""A kernel is compiled once it has been asked for this often, for this many operations in all."""
HUGE_WORK = 2**28
"""Or at once, for a step that would take NumPy far longer than it takes the compiler."""

_IDLE_SECONDS = 20  # until the compiler's process ends
_LONGEST_QUEUE = 64
_MOST_FILES = 4096

_llvm = threading.RLock()  # A child that was forked while LLVM is being imported or called would deadlock in it.
_exiting = threading.Event()
_caches: "weakref.WeakSet[KernelCache]" = weakref.WeakSet()


class KernelCache:
    """A kernel's code is freed once no plan holds it, and it is neither common nor one of the `most` latest."""

    def __init__(
        self, folder: Path, most: int, on_compiled: Callable[[str], None], target: Target | None = None
    ) -> None:
        self._most, self._on_compiled, self._target = most, on_compiled, target
        self._folder, self._has_warned = Path(os.path.realpath(folder)), False
        self._loaded: weakref.WeakValueDictionary[Spec, Compiled] = weakref.WeakValueDictionary()
        self._latest: deque[Compiled] = deque(maxlen=most)
        self._common: list[Compiled] = []
        self._failed: set[Spec] = set()
        self._heat: LRUCache[Spec, tuple[int, int]] = LRUCache(1024)
        self._compiler = Compiler()
        self._reset()
        _caches.add(self)

    def _reset(self) -> None:
        self._compiler.disown()
        self._queue: dict[Spec, bool] = {}
        """Whether each is common."""
        self._changed = threading.Condition()
        self._has_thread = False

    def __len__(self) -> int:
        return len(self._loaded)

    @property
    def target(self) -> Target:
        if self._target is None:
            with _llvm:
                self._target = host()
        return self._target

    def get(self, spec: Spec, work: int = 0, *, is_common: bool = False, is_urgent: bool = False) -> Compiled | None:
        """The kernel if it is ready. Otherwise `work` counts toward compiling it; a common or urgent one needs none."""
        if (kernel := self._loaded.get(spec)) or not (is_common or self._most):
            return kernel
        with self._changed:
            is_new, (uses, total) = spec not in self._heat, self._heat.get(spec, (0, 0))
            self._heat[spec] = (uses + bool(work), total + work)
        if not is_new or _is_on_an_event_loop() or not self._load(spec, is_common):
            is_hot = work >= HUGE_WORK or (uses + bool(work) >= HOT_USES and total + work >= HOT_WORK)
            if is_common or is_urgent or (is_hot and len(self._queue) < _LONGEST_QUEUE):
                self._enqueue([spec], is_common)
        return self._loaded.get(spec)

    def wait_for(self, specs: Sequence[Spec], seconds: float) -> bool:
        """Whether the compiler is done with these in time. An event loop waits only if there is no other way."""
        deadline = time.monotonic() + (0 if seconds < math.inf and _is_on_an_event_loop() else seconds)
        with self._changed:
            while any(spec in self._queue for spec in specs):
                check_cancelled()
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, 0.001 if _is_on_an_event_loop() else 0.05))
        return True

    def load_all(self, specs: Iterable[Spec]) -> None:
        """Load these common kernels, compiling what the disk lacks, and wait until the compiler is idle."""
        self._enqueue([spec for spec in specs if not self._load(spec, True)], True)
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)

    def _enqueue(self, specs: list[Spec], is_common: bool) -> None:
        with self._changed:
            self._queue.update({spec: is_common for spec in specs if not (spec in self._queue or spec in self._failed)})
            if self._queue and not self._has_thread:
                threading.Thread(target=self._drain, name="tensorops-compiler", daemon=True).start()
                self._has_thread = True
            self._changed.notify_all()

    def _drain(self) -> None:
        while spec := self._next():
            try:
                outcome = None if self._load(spec, self._queue[spec]) else self._compile(spec, self._queue[spec])
            except Exception as error:
                if _exiting.is_set():
                    return
                log.warning("compiling failed, so NumPy goes on doing this work: %r", error)
                self._failed.add(spec)
                outcome = "failed"
            if outcome:
                self._on_compiled(outcome)
            with self._changed:
                del self._queue[spec]
                self._changed.notify_all()
        self._prune()

    def _keep(self, spec: Spec, code: bytes, is_common: bool) -> None:
        with _llvm:
            kernel = self._loaded[spec] = self._loaded.get(spec) or link(code)
        (self._common if is_common else self._latest).append(kernel)
        with self._changed:
            self._heat.pop(spec, None)

    def _next(self) -> Spec | None:
        """The newest, since a caller may be waiting for that."""
        with self._changed:
            if self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                return next(reversed(self._queue))
            self._compiler.close()
            self._has_thread = False
            return None

    def _compile(self, spec: Spec, is_common: bool) -> str:
        code = self._compiler.object_code(spec, self.target)
        self._keep(spec, code, is_common)
        with contextlib.suppress(OSError):  # A cache that cannot be written costs only time at the next start.
            path = self._trusted_folder(creates=True) / _file_name(spec)
            with replacing(path, 0o644, is_durable=False) as file:  # The umask alone might let others write.
                file.write(hashlib.sha256(code).digest() + code)
        return "compiled"

    def _load(self, spec: Spec, is_common: bool) -> bool:
        if spec in self._loaded:
            return True
        try:
            if others_can_write((path := self._trusted_folder() / _file_name(spec)).lstat()):
                return False
            stored = path.read_bytes()
            digest, code = stored[:32], stored[32:]
            if hashlib.sha256(code).digest() != digest:  # LLVM would abort the process on a damaged file.
                return False
            self._keep(spec, code, is_common)
        except (OSError, RuntimeError):
            return False
        return True

    def _prune(self) -> None:
        with contextlib.suppress(OSError):
            files = self._trusted_folder().glob("*.o")
            for stale in sorted(files, key=os.path.getmtime)[:-_MOST_FILES]:
                stale.unlink(missing_ok=True)

    def _trusted_folder(self, *, creates: bool = False) -> Path:
        """The folder of this toolchain's kernels. Raises `PermissionError` if another user could put code there."""
        folder = self._folder / _toolchain(self.target)
        if exposed := find_exposed(self._folder, creates=creates) or find_exposed(folder, creates=creates):
            if not self._has_warned:
                log.warning(
                    "the kernel cache is not used, since another user could write to %s; "
                    "change its owner or mode, or set TENSOROPS_CACHE_DIR",
                    exposed,
                )
            self._has_warned = True
            raise PermissionError(exposed)
        return folder


def _file_name(spec: Spec) -> str:
    return f"{hashlib.sha256(str(spec).encode()).hexdigest()[:32]}.o"


@cache
def _toolchain(target: Target) -> str:
    """A digest of everything but the spec that decides a kernel's code."""
    digest = hashlib.sha256(repr((target, version("llvmlite"))).encode())
    for pattern in ("backends/cpu/**/*.py", "ir/functions/*.py", "ir/orders.py", "planning/kernel.py"):
        for source in sorted(Path(__file__).parents[2].glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _is_on_an_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _after_fork() -> None:
    _llvm.release()
    for each in _caches:
        each._reset()


@atexit.register
def _stop_compilers() -> None:
    _exiting.set()
    for each in list(_caches):
        each._compiler.close()


os.register_at_fork(before=_llvm.acquire, after_in_parent=_llvm.release, after_in_child=_after_fork)
