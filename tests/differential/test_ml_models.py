"""Random models of ai.onnx.ml against onnxruntime."""

import zlib

import numpy as np
import pytest

from support.engines import ProgramRunner
from support.ml_models import NODES, random_model
from support.random_layers import Draw
from support.runtimes import Refusal, needs_runtimes
from tensorops.ops.importers import definition_of


@needs_runtimes
@pytest.mark.parametrize("name", [*NODES, "ArrayFeatureExtractor"])
def test_onnxruntime_agrees(tuned, runtimes, name):
    for number in range(12 if "Tree" in name or "Classifier" in name else 5):
        content, x = random_model(name, Draw(np.random.default_rng([zlib.crc32(name.encode()), number])))
        for wanted, ours in enumerate(ProgramRunner(tuned, **definition_of(content, {}, tuned.limits))(x=x)):
            theirs = runtimes.run_model(content, [x], wanted)
            assert not isinstance(theirs, Refusal), theirs.reason
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=f"model {number}", strict=True)
