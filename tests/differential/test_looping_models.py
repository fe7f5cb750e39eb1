"""The real runtimes on the models of tests/ops/test_loops.py, so that both are held to the same expected values."""

import numpy as np
import pytest

from support.looping_models import MODELS, model_of
from support.runtimes import needs_runtimes
from support.tosa_files import collatz


@needs_runtimes
@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_gives_what_python_s_loops_do(runtimes, name):
    text, calls, expected = MODELS[name]
    for inputs in calls:
        for wanted, output in enumerate(expected(*inputs)):
            assert runtimes.run_model(model_of(text), inputs, wanted).tolist() == np.asarray(output).tolist()


@needs_runtimes
def test_the_tosa_reference_model_counts_the_same_steps(runtimes):
    for start, steps in ((1, 0), (6, 8), (27, 111)):
        assert runtimes.run("tosa.model", [np.frombuffer(collatz(), np.uint8), np.int32([start])], {}) == [steps]
