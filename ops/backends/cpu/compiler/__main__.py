"""Reads `{path: spec}` as JSON from standard input, and writes an object file, led by its SHA-256, to each path."""

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numba
from llvmlite import binding as llvm

from tensorops.ops.backends.cpu.compiler.coordinates import coordinates, tally
from tensorops.ops.backends.cpu.compiler.formulas import loop_for
from tensorops.ops.backends.cpu.compiler.streaming import with_streaming_entry
from tensorops.ops.backends.cpu.compiler.team import follow, lead
from tensorops.ops.backends.cpu.compiler.walk import walk
from tensorops.ops.backends.cpu.specs import KernelSpec, host
from tensorops.ops.planning.plan import Formula

SIGNATURE = numba.void(numba.types.CPointer(numba.int64), numba.int64, numba.int64, numba.int64)
BY_NAME: dict[str, Callable[..., None]] = {each.__name__: each for each in (walk, tally, coordinates, lead, follow)}


def object_code(spec: KernelSpec) -> bytes:
    function = loop_for(spec) if isinstance(spec, Formula) else BY_NAME[spec]
    compiled = numba.cfunc(SIGNATURE, error_model="numpy")(function)
    assembly, entry = compiled.inspect_llvm(), compiled.native_name
    module = _exporting(assembly, entry)
    module.get_function(entry).name = "kernel"
    if isinstance(spec, Formula):
        module.link_in(_exporting(with_streaming_entry(assembly, entry, spec.dtypes[-1].itemsize), "streaming"))
    name, features = host()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(cpu=name, features=features, opt=3, reloc="pic", codemodel="small")
    _prune(module, machine)
    return bytes(machine.emit_object(module))


def _exporting(assembly: str, entry: str) -> Any:
    module = llvm.parse_assembly(assembly)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != entry and not symbol.is_declaration:
            symbol.linkage = "internal"
    return module


def _prune(module: Any, machine: Any) -> None:
    """Drop Numba's code for reporting exceptions, which no kernel raises."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def main() -> None:
    llvm.initialize_native_asmparser()  # for `relax`
    for name, spec in msgspec.json.decode(sys.stdin.buffer.read(), type=dict[str, KernelSpec]).items():
        code = object_code(spec)
        partial = Path(f"{name}.{os.getpid()}")
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        partial.replace(name)


if __name__ == "__main__":
    main()
