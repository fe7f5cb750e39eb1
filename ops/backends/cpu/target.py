"""The processor that kernels are compiled for."""

import platform
from functools import cache
from importlib import import_module
from typing import NamedTuple

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


class Target(NamedTuple):
    """As LLVM spells it. It decides how fast a kernel runs, and never what it gives."""

    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def description(self) -> str:
        vectors = {64: "AVX-512", 32: "AVX2", 16: "SSE" if IS_X86 else "NEON"}[self.vector_bytes]
        return f"{self.cpu} with {vectors}" + " and dot products" * (self.has_vnni or self.has("dotprod"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if IS_X86 and self.vector_bytes < 64 else 32

    @property
    def has_masks(self) -> bool:
        """Whether a masked load or store of any dtype is as quick as a plain one."""
        return self.has("avx512bw")

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")

    @property
    def prefetches_in_bursts(self) -> bool:
        """AMD's later cores overlap the TLB misses of prefetches only if those come together. Others stall on that."""
        return self.cpu.startswith("znver") and self.vector_bytes == 64

    @property
    def has_float16(self) -> bool:
        return not IS_X86 or self.has("f16c")


@cache
def host() -> Target:
    from llvmlite import binding as llvm

    if IS_X86:
        return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    # On Arm, LLVM takes dot products from the processor's name, which it may not know. NumPy asks the system.
    has_dot_products = import_module("numpy._core._multiarray_umath").__cpu_features__["ASIMDDP"]
    return Target(llvm.get_host_cpu_name(), "+neon" + ",+dotprod" * has_dot_products)
