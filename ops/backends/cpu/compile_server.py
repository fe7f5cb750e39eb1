"""The compiler's process: it reads pickled modules of LLVM IR, and answers each with object code or with an error.

LLVM aborts on some errors, so it runs apart from the service. This file is run by its path and imports nothing of
tensorops, which lets it start in a tenth of a second. It ends when its input does, and so never outlives its parent.
"""

import contextlib
import pickle
import signal
import sys
from functools import cache
from typing import Any

from llvmlite import binding as llvm


@cache
def _machine(cpu: str, features: str) -> Any:
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


def object_code(text: str, cpu: str, features: str) -> bytes:
    """The IR is vectorised and hoisted already. All that it needs is for its variables to be put in registers."""
    machine, module = _machine(cpu, features), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    # That pass folds a masked load into a shuffle under the same mask, which then reads the lanes that are masked off.
    llvm.set_option("tensorops", "--disable-peephole")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), open(1, "wb", buffering=0) as answers:
        while True:
            order = pickle.load(sys.stdin.buffer)
            try:
                answer: bytes | str = object_code(*order)
            except RuntimeError as error:
                answer = str(error)
            pickle.dump(answer, answers)


if __name__ == "__main__":
    main()
