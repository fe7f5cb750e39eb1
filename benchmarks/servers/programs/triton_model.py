"""`where` as a model for Triton's Python back end."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list["triton.InferenceRequest"]) -> list["triton.InferenceResponse"]:
        return [_answer(request) for request in requests]


def _answer(request: "triton.InferenceRequest") -> "triton.InferenceResponse":
    operands = [triton.get_input_tensor_by_name(request, name).as_numpy() for name in ("condition", "x", "y")]
    return triton.InferenceResponse([triton.Tensor("output", np.where(*operands))])
