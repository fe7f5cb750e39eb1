"""The kernel cache: deciding what is worth compiling, compiling it in the background, and keeping it on disk."""

import asyncio
import atexit
import contextlib
import hashlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from cachetools import LRUCache

from tensorops.ops.backends.cpu.compiler import Compiled, Compiler, Spec, link
from tensorops.ops.backends.cpu.permissions import find_exposed, others_can_write
from tensorops.ops.backends.cpu.target import Target, host

log = logging.getLogger("tensorops.kernels")

HOT_USES, HOT_WORK = 2, 2**22
"""A kernel is compiled once it has been asked for this often, for this many operations in all."""
HUGE_WORK = 2**28
"""Or at once, for a step that would take NumPy far longer than it takes the compiler."""

PATIENCE = 0.04
"""The seconds that one call may spend waiting for the compiler, if its work is large and it is on no event loop."""

_WORTH_WAITING = 2**19  # operations
_IDLE_SECONDS = 20  # until the compiler's process ends
_LONGEST_QUEUE = 64
_MOST_FILES = 4096

_llvm = threading.RLock()  # A child that was forked while LLVM is being imported or called would deadlock in it.
_exiting = threading.Event()
_caches: "weakref.WeakSet[KernelCache]" = weakref.WeakSet()


class _Call(threading.local):
    waited = 0.0


_call = _Call()


def begin_call() -> None:
    """Renew this thread's patience."""
    _call.waited = 0.0


class KernelCache:
    def __init__(
        self, folder: Path, most: int, on_compiled: Callable[[str], None], target: Target | None = None
    ) -> None:
        self._room, self._on_compiled, self._target = most, on_compiled, target
        self._folder, self._has_warned = Path(os.path.realpath(folder)), False
        self._settled: dict[Spec, Compiled | None] = {}  # None where compiling failed
        self._heat: LRUCache[Spec, tuple[int, int]] = LRUCache(1024)
        self._compiler = Compiler()
        self._reset()
        _caches.add(self)

    def _reset(self) -> None:
        self._compiler.disown()
        self._queue: dict[Spec, None] = {}
        self._changed = threading.Condition()
        self._has_thread = False

    def __len__(self) -> int:
        return sum(kernel is not None for kernel in list(self._settled.values()))

    @property
    def target(self) -> Target:
        if self._target is None:
            with _llvm:
                self._target = host()
        return self._target

    def get(self, spec: Spec, work: int = 0, *, is_common: bool = False, waits: bool = True) -> Compiled | None:
        """The kernel if it is ready, or soon will be. Otherwise `work` counts toward compiling it.

        A common kernel is compiled at once, and does not count toward the most that may be loaded.
        """
        if (settled := self._settled.get(spec, False)) is not False:
            return settled  # type: ignore[return-value]
        may_block = not _is_on_an_event_loop()
        with self._changed:
            uses, total = self._heat.get(spec, (0, 0))
            self._heat[spec] = (uses + 1, total + work)
            # Loaded code is never freed, so past the cap new kernels stay with NumPy.
            if spec not in self._queue and not is_common and (self._room <= 0 or len(self._queue) >= _LONGEST_QUEUE):
                return None
        if not uses and may_block and self._load(spec):
            self._room -= not is_common
        elif is_common or work >= HUGE_WORK or (uses + 1 >= HOT_USES and total + work >= HOT_WORK):
            with self._changed:
                self._room -= self._enqueue([spec]) and not is_common
                if waits and may_block and work >= _WORTH_WAITING:
                    started = time.monotonic()
                    self._changed.wait_for(lambda: spec in self._settled, PATIENCE - _call.waited)
                    _call.waited += time.monotonic() - started
        return self._settled.get(spec)

    def load_all(self, specs: Iterable[Spec]) -> None:
        """Load these kernels, compiling what the disk lacks, and wait until the compiler is idle."""
        missing = [spec for spec in specs if spec not in self._settled and not self._load(spec)]
        with self._changed:
            self._enqueue(missing)
            self._changed.wait_for(lambda: not self._queue)

    def _enqueue(self, specs: list[Spec]) -> bool:
        """Whether any is new."""
        new = [spec for spec in specs if spec not in self._queue and spec not in self._settled]
        self._queue.update(dict.fromkeys(new))
        if new and not self._has_thread:
            threading.Thread(target=self._drain, name="tensorops-compiler", daemon=True).start()
            self._has_thread = True
        self._changed.notify_all()
        return bool(new)

    def _drain(self) -> None:
        while spec := self._next():
            try:
                outcome = None if self._load(spec) else self._compile(spec)
            except Exception as error:
                if _exiting.is_set():
                    return
                log.warning("compiling failed, so NumPy goes on doing this work: %r", error)
                self._settled[spec], outcome = None, "failed"
            if outcome:
                self._on_compiled(outcome)
            with self._changed:
                del self._queue[spec]
                self._changed.notify_all()
        self._prune()

    def _next(self) -> Spec | None:
        """The newest, since a caller may be waiting for that."""
        with self._changed:
            if self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                return next(reversed(self._queue))
            self._compiler.close()
            self._has_thread = False
            return None

    def _compile(self, spec: Spec) -> str:
        code = self._compiler.object_code(spec, self.target)
        with _llvm:
            self._settled[spec] = link(code)
        with contextlib.suppress(OSError):  # A cache that cannot be written costs only time at the next start.
            path = self._trusted_folder(creates=True) / _file_name(spec)
            draft = path.with_suffix(f".{os.urandom(8).hex()}.o")
            draft.touch(0o644)  # The umask alone might let others write.
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
        return "compiled"

    def _load(self, spec: Spec) -> bool:
        try:
            if others_can_write((path := self._trusted_folder() / _file_name(spec)).lstat()):
                return False
            stored = path.read_bytes()
            digest, code = stored[:32], stored[32:]
            if hashlib.sha256(code).digest() != digest:  # LLVM would abort the process on a damaged file.
                return False
            with _llvm:
                self._settled[spec] = self._settled.get(spec) or link(code)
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
    here = Path(__file__).parent
    for source in (here.parents[1] / "planning/kernel.py", *sorted(here.rglob("*.py"))):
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
