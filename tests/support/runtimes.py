"""Asking a real runtime, which lives in an environment of its own, what it makes of a call."""

import base64
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from support.tensors import array_of

ROOT = Path(__file__).parent.parent.parent
PYTHON = ROOT / ".tools" / "runtimes" / "bin" / "python"

needs_runtimes = pytest.mark.skipif(
    "CHECK_RUNTIMES" not in os.environ, reason="needs the real runtimes and Chromium; .ci/check-runtimes runs it"
)


class Refusal(NamedTuple):
    reason: str
    is_unpredictable: bool = False


class Runtimes:
    """A process for each dialect's runtime, started when it is first asked."""

    def __init__(self):
        self.processes = {}

    def run(self, op, inputs, attrs):
        """An array, or a `Refusal`."""
        dialect, _, name = op.partition("@")[0].partition(".")
        process = self.processes.get(dialect) or self._start(dialect)
        tensors = [
            None
            if x is None
            else {"dtype": x.dtype.name, "shape": x.shape, "b64": base64.b64encode(x.tobytes()).decode()}
            for x in inputs
        ]
        print(json.dumps({"name": name, "inputs": tensors, "attrs": attrs}), file=process.stdin, flush=True)
        line = process.stdout.readline()
        assert line, f"the {dialect} driver has ended; run {PYTHON} -m drivers {dialect} in tests/differential"
        reply = json.loads(line)
        return Refusal(reply["refusal"], "unpredictable" in reply) if "refusal" in reply else array_of(reply)

    def run_model(self, content, inputs, wanted=0):
        """One output of an ONNX file."""
        return self.run("onnx.model", [np.frombuffer(content, np.uint8), *inputs], {"wanted": wanted})

    def _start(self, dialect):
        self.processes[dialect] = subprocess.Popen(
            [PYTHON, "-m", "drivers", dialect],
            cwd=ROOT / "tests" / "differential",
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        return self.processes[dialect]

    def close(self):
        for process in self.processes.values():
            process.communicate()
