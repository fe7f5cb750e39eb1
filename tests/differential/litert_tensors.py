"""Every tensor of some .tflite models, by LiteRT's reference kernels. Run it in the environment of the runtimes.

For each NAME.tflite it reads NAME.inputs.npz, if there is one, and writes that or random inputs, NAME.npz with each
operator's results and new states, and NAME.json with the median seconds of a run, or the words of a refusal.
"""

import json
import os
import sys
import timeit
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.schema_py_generated import Model

STATES = {"UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19), "SVDF": (4,)}


def random_input(rng, dtype, shape):
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def tensors_of(runtime, path):
    """By index, and named as in a program: as in the file, which DENSIFY departs from, or else with that index."""
    graph, taken = Model.GetRootAs(path.read_bytes()).Subgraphs(0), {""}
    details = {each["index"]: each for each in runtime.get_tensor_details()}
    used = (int(index) for each in runtime._get_ops_details() for index in (*each["inputs"], *each["outputs"]))
    for index in (index for index in dict.fromkeys(used) if index in details):
        name = (graph.Tensors(index).Name() or b"").decode()
        details[index]["name"] = f"{name} ({index})".lstrip() if name in taken else name
        taken.add(name)
    return details


def record(path):
    options = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF, "experimental_preserve_all_tensors": True}
    runtime = Interpreter(str(path), num_threads=1, **options)
    runtime.allocate_tensors()
    operators, details = runtime._get_ops_details(), tensors_of(runtime, path)
    ports = [details[each["index"]] for each in runtime.get_input_details()]
    given, rng = path.with_suffix(".inputs.npz"), np.random.default_rng(0)
    if not given.exists():
        np.savez(given, **{port["name"]: random_input(rng, np.dtype(port["dtype"]), port["shape"]) for port in ports})
    with np.load(given) as inputs:
        for port in ports:
            runtime.set_tensor(port["index"], inputs[port["name"]])
    runtime.invoke()
    details = tensors_of(runtime, path)  # Sizes may have changed.
    read = {index for each in operators for index in each["inputs"] if index >= 0}
    read |= {each["index"] for each in runtime.get_output_details()}
    made = [(each["op_name"], index) for each in operators for index in each["outputs"]]
    # A handle is no tensor, and a loop leaves unwritten what nothing reads.
    results = [details[index] for kind, index in made if kind != "VAR_HANDLE" and (kind != "WHILE" or index in read)]
    states = [
        details[operator["inputs"][place]] for operator in operators for place in STATES.get(operator["op_name"], ())
    ]
    results += [each | {"name": f"{each['name']} (new)"} for each in states]
    arrays = {
        each["name"]: runtime.get_tensor(each["index"])
        if each["shape"].all()
        else np.empty(each["shape"], each["dtype"])
        for each in results
    }
    np.savez(path.with_suffix(".npz"), **arrays)
    return {"seconds": float(np.median(timeit.repeat(runtime.invoke, number=1, repeat=int(os.environ.get("RUNS", 1)))))}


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
