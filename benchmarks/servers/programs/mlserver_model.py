"""`where` as an MLServer model."""

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Where(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        result = np.where(*map(NumpyCodec.decode_input, payload.inputs))
        output = NumpyCodec.encode_output("output", result)
        output.shape = list(result.shape)  # The codec turns a vector into a column.
        return InferenceResponse(model_name=self.name, outputs=[output])
