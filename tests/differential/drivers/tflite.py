"""LiteRT, on a model of one operator."""

import numpy as np
from ai_edge_litert import interpreter

from drivers import Unpredictable
from drivers.tflite_models import lone_operator

RESOLVERS = {
    "reference": interpreter.OpResolverType.BUILTIN_REF,
    "builtin": interpreter.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": interpreter.OpResolverType.AUTO,
}


def run(name, inputs, attrs):
    """It gives the result numbered `wanted`, or with the option `file` the model's bytes.

    The op `model` runs such bytes, as many times as the option `calls` says, and keeps the variables in between.
    """
    if name == "model":
        return results_of(inputs[0].tobytes(), inputs[1:], attrs)[attrs.get("wanted", 0)]
    if name == "transpose" and not inputs[0].ndim and not attrs["perm"]:
        raise Unpredictable("the kernel would loop by whatever lies past the shape")
    model, inputs = lone_operator(name, inputs, attrs)
    results = results_of(model.packed(), inputs, attrs)
    if not attrs.get("file"):
        return results[attrs.get("wanted", 0)]
    for index, result in zip(model.graph.outputs, results, strict=True):
        model.graph.tensors[index].shape = list(result.shape)
    return np.frombuffer(model.packed(), np.uint8)


def results_of(model, inputs, attrs):
    resolver = RESOLVERS[attrs.get("resolver", "reference")]
    runtime = interpreter.Interpreter(model_content=model, experimental_op_resolver_type=resolver, num_threads=1)
    ports = [*zip(runtime.get_input_details(), inputs, strict=True)]
    for port, array in ports:
        if -1 in port["shape_signature"]:
            runtime.resize_tensor_input(port["index"], array.shape)
    runtime.allocate_tensors()
    for _ in range(attrs.get("calls", 1)):
        for port, array in ports:
            if array.size:
                runtime.set_tensor(port["index"], array)
        runtime.invoke()
    return [
        runtime.get_tensor(each["index"]) if each["shape"].all() else np.empty(each["shape"], each["dtype"])
        for each in runtime.get_output_details()
    ]
