"""LiteRT, on a model of one operator."""

import numpy as np
from ai_edge_litert import interpreter

from drivers.tflite_models import lone_operator

RESOLVERS = {
    "reference": interpreter.OpResolverType.BUILTIN_REF,
    "builtin": interpreter.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": interpreter.OpResolverType.AUTO,
}


def run(name, inputs, attrs):
    """With the option `file`, it gives the model's bytes instead of its result."""
    model, inputs = lone_operator(name, inputs, attrs)
    if attrs.get("file"):
        return np.frombuffer(model, np.uint8)
    resolver = RESOLVERS[attrs.get("resolver", "reference")]
    runtime = interpreter.Interpreter(model_content=model, experimental_op_resolver_type=resolver, num_threads=1)
    runtime.allocate_tensors()
    for index, array in enumerate(inputs):
        if array.size:
            runtime.set_tensor(index, array)
    runtime.invoke()
    (output,) = runtime.get_output_details()
    return runtime.get_tensor(output["index"]) if output["shape"].all() else np.empty(output["shape"], output["dtype"])
