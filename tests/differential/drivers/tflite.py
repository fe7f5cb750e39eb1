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
    """With the option `file`, it gives the model's bytes instead of its result. The op `model` runs such bytes."""
    if name == "model":
        return result_of(inputs[0].tobytes(), inputs[1:], attrs)
    if name == "transpose" and not inputs[0].ndim and not attrs["perm"]:
        raise Unpredictable("the kernel would loop by whatever lies past the shape")
    model, inputs = lone_operator(name, inputs, attrs)
    result = result_of(model.packed(), inputs, attrs)
    if not attrs.get("file"):
        return result
    model.graph.tensors[model.graph.outputs[0]].shape = list(result.shape)
    return np.frombuffer(model.packed(), np.uint8)


def result_of(model, inputs, attrs):
    resolver = RESOLVERS[attrs.get("resolver", "reference")]
    runtime = interpreter.Interpreter(model_content=model, experimental_op_resolver_type=resolver, num_threads=1)
    runtime.allocate_tensors()
    for port, array in zip(runtime.get_input_details(), inputs, strict=True):
        if array.size:
            runtime.set_tensor(port["index"], array)
    runtime.invoke()
    (output,) = runtime.get_output_details()
    return runtime.get_tensor(output["index"]) if output["shape"].all() else np.empty(output["shape"], output["dtype"])
