"""Answers calls for one runtime: a line of JSON in, a line of JSON out."""

import base64
import importlib
import json
import os
import resource
import signal
import sys

import ml_dtypes
import numpy as np

from drivers import Unpredictable

PATIENCE = 30  # seconds


def array_of(tensor):
    dtype = ml_dtypes.bfloat16 if tensor["dtype"] == "bfloat16" else tensor["dtype"]
    return np.frombuffer(base64.b64decode(tensor["b64"]), dtype).reshape(tensor["shape"]).copy()


def answer(driver, call):
    try:
        result = np.asarray(
            driver.run(call["name"], [given and array_of(given) for given in call["inputs"]], call["attrs"])
        )
    except Unpredictable as error:
        return {"refusal": str(error), "unpredictable": True}
    except Exception as error:
        return {"refusal": f"{type(error).__name__}: {error}"[:400]}
    return {"dtype": result.dtype.name, "shape": result.shape, "b64": base64.b64encode(result.tobytes()).decode()}


def in_a_child(driver, call):
    """Some inputs make a runtime abort, which counts as a refusal."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE)
        with os.fdopen(writing, "w") as pipe:
            json.dump(answer(driver, call), pipe)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        reply = pipe.read()
    _, status = os.waitpid(child, 0)
    return reply or json.dumps({"refusal": f"ended with wait status {status}"})


def main():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The runtimes print.
    driver = importlib.import_module(f"drivers.{sys.argv[1]}")
    for line in sys.stdin:
        print(in_a_child(driver, json.loads(line)), file=replies, flush=True)


main()
