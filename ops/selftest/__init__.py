"""Checking that this machine gives the bits that every other does, for the seeded calls in `cases`."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import resources
from math import inf
from typing import cast

import numpy as np

from tensorops.ops.backends.cpu import CpuBackend
from tensorops.ops.engine import Engine
from tensorops.ops.graphs.calls import run_call
from tensorops.ops.graphs.graph import Call
from tensorops.ops.programs import Program
from tensorops.ops.selftest.cases import Case
from tensorops.ops.settings import EngineSettings
from tensorops.schemas.inputs import read_input
from tensorops.schemas.limits import TRUSTED
from tensorops.schemas.requests import ProgramRequest, RunRequest

DIGESTS = resources.files(__package__) / "digests.txt"
"""A line for each case: its digest, and its name. `make digests` writes it."""


def recorded() -> dict[str, str]:
    return {name: bits for bits, name in (line.split(" ", 1) for line in DIGESTS.read_text().splitlines())}


def faults(cases: Iterable[Case], settings: EngineSettings) -> Iterator[str]:
    """A sentence for each case that has other bits, in NumPy or in compiled kernels, or that fails to compile."""
    expected, outcomes = recorded(), list[str]()
    in_numpy = Engine(settings.model_copy(update={"backend": "reference"}))
    compiled = Engine(settings.model_copy(update={"backend": "cpu"}), outcomes.append)
    backend = cast(CpuBackend, compiled.backend)
    backend.patience = lambda plan: inf
    for case in cases:
        call = call_of(case)
        found = {"in NumPy": digest(in_numpy, call), "on its first call": digest(compiled, call)}
        backend.kernels.load_all(())  # Sorts and scatters never wait for their kernels.
        found["compiled"] = digest(compiled, call)
        if wrong := [way for way, bits in found.items() if bits != expected[case.name]]:
            yield f"{case.name} has other bits {' and '.join(wrong)}"
        if "failed" in outcomes:
            yield f"{case.name} has a kernel that does not compile"
        outcomes.clear()


def call_of(case: Case) -> Call:
    """A model's inputs other than `x` are its weights."""
    inputs, read = case.inputs(), partial(read_input, limits=TRUSTED)
    if not case.is_model:
        return run_call(RunRequest(expr=case.expr, inputs=inputs, seed=2**53 - 1), read, TRUSTED)
    program = Program({"expr": case.expr, "inputs": {**inputs, "x": {}}}, TRUSTED)
    return program.call(ProgramRequest(inputs={"x": inputs["x"]}), read, TRUSTED)


def digest(engine: Engine, call: Call) -> str:
    """All NaNs count as one."""
    total = hashlib.sha256()
    for _, tensor, _ in engine.run(call):
        array = tensor.values.copy()
        if tensor.dtype.is_float:
            with np.errstate(invalid="ignore"):
                array[array != array] = np.nan
        total.update(f"{tensor.dtype}{tensor.shape}".encode() + array.tobytes())
    return total.hexdigest()[:16]
