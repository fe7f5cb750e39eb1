"""From a kernel's specification to its object code, and from that to a function in this process."""

import contextlib
import ctypes
import os
import pickle
import select
import subprocess
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tensorops.ops.backends.cpu.codegen.builder import Function
from tensorops.ops.backends.cpu.target import Target

_SERVER = Path(__file__).with_name("compile_server.py")
_TIMEOUT = 60
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Spec(NamedTuple):
    """A kernel: a function that writes its IR, and that function's further arguments."""

    render: Callable[..., None]
    arguments: tuple[Hashable, ...] = ()

    def __str__(self) -> str:
        return f"{self.render.__module__}.{self.render.__name__}{self.arguments}"

    def module(self, target: Target) -> str:
        self.render(f := Function(target), *self.arguments)
        return f.module()


@dataclass(frozen=True)
class Compiled:
    call: Callable[[bytes, int, int, Any], None]
    """Takes a frame of int64 arguments, the span of tasks to do, and scratch memory. It releases the GIL."""
    address: int
    library: Any
    """Keeps the code mapped."""


class Compiler:
    """The compiler's process, started on first use and again after a failure. One thread at a time may use it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def object_code(self, spec: Spec, target: Target) -> bytes:
        order = pickle.dumps((spec.module(target), *target))
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen([sys.executable, "-P", _SERVER], 0, None, subprocess.PIPE, subprocess.PIPE)
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None
        assert stdout is not None
        try:
            with open(stdin.fileno(), "wb", closefd=False) as orders:
                orders.write(order)
            (ready := select.poll()).register(stdout, select.POLLIN)
            if not ready.poll(1000 * _TIMEOUT):
                raise TimeoutError(f"the compiler gave no answer in {_TIMEOUT} s")
            with open(stdout.fileno(), "rb", closefd=False) as answers:
                answer: bytes | str = pickle.load(answers)
        except BaseException:
            self.close()
            raise
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()

    def disown(self) -> None:
        """In a forked child, whose copies of the pipes would keep the parent's compiler alive."""
        if (process := self._process) is not None:
            self._process, process.returncode = None, 0
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()


@cache
def _jit() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts the process if they land gigabytes from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(code: bytes) -> Compiled:
    from llvmlite import binding as llvm

    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    linked = library.export_symbol("kernel").link(_jit(), os.urandom(8).hex())
    return Compiled(_SIGNATURE(linked["kernel"]), linked["kernel"], linked)
