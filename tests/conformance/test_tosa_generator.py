"""The tests of TOSA's own conformance generator, for version 1.0.2. `.ci/check-tosa-conformance` runs them.

Integers must equal the reference model's. Floats are judged by TOSA's verifier, which knows each operator's bound.
"""

import json
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from support.runtimes import PYTHON
from tensorops import ops
from tensorops.ops import catalogue
from tensorops.schemas.errors import LimitExceeded, TensorOpsError

pytestmark = pytest.mark.skipif("TOSA_TESTS" not in os.environ, reason=".ci/check-tosa-conformance runs it")

OURS = {op.unversioned_name.removeprefix("tosa.") for op in catalogue.OPS.values() if op.dialect == "tosa"}
OPERATORS = os.environ.get("TOSA_OPERATORS", "").split() or sorted(OURS - {"const_shape"})  # It has no tests.
PROFILES = os.environ.get("TOSA_PROFILES", "").split() or ["tosa-pro-int", "tosa-pro-fp"]


def tool(name, *arguments):
    # The generator finds its helpers on the PATH. The model would start gdb from there, on a fatal error.
    environment = {"PATH": str(PYTHON.parent), "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    binaries = PYTHON.parent.parent.glob(f"lib/*/site-packages/tosa_tools/bin/{name}")  # quicker than their wrappers
    command = [next(binaries, PYTHON.with_name(name)), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")


def generated(profile, operator):
    folder = Path(os.environ["TOSA_TESTS"]).absolute() / profile / operator
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "tests")).mkdir()
            done = tool(
                "tosa_verif_conformance_generator",
                *("--operators", operator, "--profile", profile, "--tosa-version", "1.0.2", "--output-type", "binary"),
                *("--build-directory", f"{scratch}/build", "--output-directory", made, "-j1"),
            )
            assert done.returncode == 0, (done.stdout + done.stderr)[-2000:]
            made.rename(folder)
    return sorted(folder.rglob("desc.json"))


def our_results(path, test):
    program = ops.load(path.with_name(test["tosa_file"]))
    inputs = {
        name: np.load(path.with_name(file)) for name, file in zip(test["ifm_name"], test["ifm_file"], strict=True)
    }
    return program.run(inputs)


def complaint_about(results, path, test, scratch):
    (name,), (file,) = test["ofm_name"], test["ofm_file"]
    is_float = results[name].dtype.kind == "f"
    precision = ["--precise_mode=1"] * is_float
    done = tool("tosa_reference_model", "--test_desc", path, "--output_dir", scratch, "--tosa_level=EIGHTK", *precision)
    if done.returncode:
        return f"the reference model failed: {done.stderr[-300:]}"
    if not is_float:
        return None if np.array_equal(results[name], np.load(scratch / file)) else "the results differ"
    np.save(scratch / "ours.npy", results[name])
    files = ["--imp_result_file", scratch / "ours.npy", "--ref_result_file", scratch / file]
    files += ["--bnd_result_file", scratch / f"bounds_{file}"] * test["test_requirements"]["bounds_file_required"]
    done = tool("tosa_verify", "--test_desc", path, *files)
    return (done.stdout + done.stderr)[-300:] or "not compliant" if done.returncode else None


def outcome_of(path):
    """The kind of test, and what went wrong, if anything."""
    test = json.loads(path.read_text())
    kind = "negative" if test["expected_failure"] else "positive"
    try:
        results = our_results(path, test)
    except TensorOpsError as error:
        is_right = kind == "negative" and 400 <= error.status < 500 and not isinstance(error, LimitExceeded)
        return kind, None if is_right else f"refused: {error}"
    if kind == "negative":
        return kind, f"accepted, though: {test['expected_failure_desc']}"
    with tempfile.TemporaryDirectory() as scratch:
        return kind, complaint_about(results, path, test, Path(scratch))


@pytest.fixture(scope="module")
def tally(request):
    counts = Counter()
    yield counts
    with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        print(f"\n{counts.total():,} conformance tests: {dict(sorted(counts.items()))}")
    assert counts, "the generator made no tests"


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("operator", OPERATORS)
def test_every_generated_test_passes(tally, operator, profile):
    assert operator in OURS
    outcomes = {path.parent.name: outcome_of(path) for path in generated(profile, operator)}
    tally.update(f"{kind} {'failed' if complaint else 'passed'}" for kind, complaint in outcomes.values())
    if failures := [f"{name}: {complaint}" for name, (_, complaint) in outcomes.items() if complaint]:
        pytest.fail("\n".join([f"{len(failures)} of {len(outcomes)} failed", *failures]), pytrace=False)
