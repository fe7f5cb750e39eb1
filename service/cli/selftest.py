"""`tensorops selftest`."""

import argparse

from tensorops.ops import selftest
from tensorops.ops.backends.cpu.target import host
from tensorops.ops.selftest.cases import CASES
from tensorops.ops.settings import EngineSettings


def run(options: argparse.Namespace) -> int:
    cases, faults = [case for case in CASES if case.is_quick or options.full], 0
    for faults, fault in enumerate(selftest.faults(cases, EngineSettings()), 1):  # noqa: B007
        print(fault, flush=True)
    verdict = f"faults: {faults}" if faults else "all have the recorded bits, in NumPy and compiled"
    print(f"{len(cases)} calls on {host().description}: {verdict}")
    return int(bool(faults))
