"""Every tensor of some .tflite models, by LiteRT's reference kernels. Run it in the environment of the runtimes.

For each NAME.tflite it reads NAME.inputs.npz, if there is one, and writes that or random inputs, NAME.npz with each
operator's result, and NAME.json with the median seconds of a run. If LiteRT refuses, NAME.json has its words.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def random_input(rng, dtype, shape):
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def record(path):
    options = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF, "experimental_preserve_all_tensors": True}
    runtime = Interpreter(str(path), num_threads=1, **options)
    runtime.allocate_tensors()
    ports, given, rng = runtime.get_input_details(), path.with_suffix(".inputs.npz"), np.random.default_rng(0)
    if not given.exists():
        np.savez(given, **{port["name"]: random_input(rng, np.dtype(port["dtype"]), port["shape"]) for port in ports})
    with np.load(given) as inputs:
        for port in ports:
            runtime.set_tensor(port["index"], inputs[port["name"]])
    times = []
    for _ in range(int(os.environ.get("RUNS", 1))):
        start = time.perf_counter()
        runtime.invoke()
        times.append(time.perf_counter() - start)
    details = {each["index"]: each for each in runtime.get_tensor_details()}
    results = [details[index] for operator in runtime._get_ops_details() for index in operator["outputs"]]
    arrays = {
        each["name"]: runtime.get_tensor(each["index"])
        if each["shape"].all()
        else np.empty(each["shape"], each["dtype"])
        for each in results
    }
    np.savez(path.with_suffix(".npz"), **arrays)
    return {"seconds": float(np.median(times))}


for path in map(Path, sys.argv[1:]):
    path.with_suffix(".json").write_text(json.dumps({"refusal": "it ended the process"}))
    if (child := os.fork()) == 0:  # Some models make it abort.
        try:
            outcome = record(path)
        except (RuntimeError, ValueError) as error:
            outcome = {"refusal": str(error)[:300]}
        path.with_suffix(".json").write_text(json.dumps(outcome))
        os._exit(0)
    os.waitpid(child, 0)
