"""Records onnxruntime's answer to the catalogue's example of each of its own operators.

Once `.ci/check-runtimes` has installed the runtimes:

    PYTHONPATH=tests .venv/bin/python tests/differential/record_ort_examples.py
"""

import json

import numpy as np

from support.op_cases import ORT_EXAMPLES
from support.runtimes import Refusal, Runtimes
from tensorops.ops import catalogue
from tensorops.ops.dialects import ort


def line_for(runtimes, op):
    example = catalogue.example(op)
    inputs = [np.array(x["data"], x["dtype"]) if isinstance(x, dict) else x and np.array(x) for x in example["inputs"]]
    answer = runtimes.run(op.name, inputs, example.get("attrs", {}))
    assert not isinstance(answer, Refusal), (op.name, answer)
    return f'"{op.name}": {json.dumps({"dtype": answer.dtype.name, "data": answer.tolist()})}'


if __name__ == "__main__":
    runtimes = Runtimes()
    ORT_EXAMPLES.write_text("{\n" + ",\n".join(line_for(runtimes, op) for op in ort.dialect.ops) + "\n}\n")
    runtimes.close()
