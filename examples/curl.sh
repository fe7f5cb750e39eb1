#!/bin/sh
# An op, an expression, and .npy files both ways, with nothing but curl.
set -eu
url=${TENSOROPS_URL:-http://127.0.0.1:8000}
ask() { curl --silent --show-error --fail-with-body "$@"; }

ask "$url/v1/ops/tflite.select" -d '{"inputs": [[true, false], [[1, 2], [3, 4]], 0]}'
echo
ask "$url/v1/run" -d '{"expr": "where(x > 0, x + y, 0)", "inputs": {"x": [1.0, -2.0], "y": [10.0, 20.0]}}'
echo
ask "$url/v1/run" -d '{"expr": "arange(-3, 3)"}' -H 'Accept: application/x-npy' -o x.npy
ask "$url/v1/run" -F x=@x.npy -F 'spec={"expr": "maximum(x, 0)"}'
echo
