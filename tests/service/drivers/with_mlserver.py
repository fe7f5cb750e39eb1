"""Calls the service at the given URL with MLServer's codecs. It runs in an environment that has only those."""

import sys
import urllib.request

import numpy as np
import pandas as pd
from mlserver.codecs import NumpyCodec, NumpyRequestCodec, PandasCodec
from mlserver.types import InferenceRequest, InferenceResponse

X = np.array([[1, -2], [np.nan, 4]], np.float32)


def infer(model, request):
    url, body = f"{sys.argv[1]}/v2/models/{model}/infer", request.model_dump_json().encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"})) as reply:
        return NumpyRequestCodec.decode_response(InferenceResponse.model_validate_json(reply.read()))


np.testing.assert_array_equal(infer("abs", NumpyRequestCodec.encode_request(X)), abs(X), strict=True)
by_name = InferenceRequest(inputs=[NumpyCodec.encode_input(name, X) for name in ("x1", "x2")])
np.testing.assert_array_equal(infer("add", by_name), 2 * X, strict=True)
columns = PandasCodec.encode_request(pd.DataFrame({"x1": [1, 2], "x2": [10, 20]}))
assert infer("add", columns).tolist() == [[11], [22]]
