"""onnxruntime on the models that tests/ops/test_loops.py runs, so that both agree with the same expected values."""

import numpy as np
import pytest

from support.looping_models import MODELS, model_of
from support.runtimes import needs_runtimes


@needs_runtimes
@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_gives_what_python_s_loops_do(runtimes, name):
    text, calls, expected = MODELS[name]
    for inputs in calls:
        for wanted, output in enumerate(expected(*inputs)):
            assert runtimes.run_model(model_of(text), inputs, wanted).tolist() == np.asarray(output).tolist()
