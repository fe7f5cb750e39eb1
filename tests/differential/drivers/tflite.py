"""LiteRT, on a model of one operator."""

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

RESOLVERS = {
    "reference": interpreter.OpResolverType.BUILTIN_REF,
    "builtin": interpreter.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": interpreter.OpResolverType.AUTO,
}
PREDICATES = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
CONSTANTS = {"reshape": "shape", "broadcast_to": "shape", "transpose": "perm"}


def tensor(dtype, shape, attrs=None, name=""):
    made = schema.TensorT()
    made.type, made.shape = getattr(schema.TensorType, dtype.upper()), list(shape)
    if attrs and f"{name}_scale" in attrs:
        made.quantization = schema.QuantizationParametersT()
        made.quantization.scale = [attrs[f"{name}_scale"]]
        made.quantization.zeroPoint = [attrs.get(f"{name}_zero_point", 0)]
    return made


def result_dtype(name, inputs, attrs):
    fixed = {"where": "int64", "cast": attrs.get("out_data_type"), **dict.fromkeys(PREDICATES, "bool")}
    return fixed.get(name) or inputs[-1].dtype.name


def set_options(operator, name, attrs):
    if name in ("add", "sub", "mul", "div"):
        kind = f"{name.capitalize()}Options"
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        options = operator.builtinOptions = getattr(schema, f"{kind}T")()
        activation = attrs.get("fused_activation_function", "NONE")
        options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
        options.potScaleInt16 = attrs.get("pot_scale_int16", False)


def model_of(name, inputs, attrs):
    model, graph, operator, code = schema.ModelT(), schema.SubGraphT(), schema.OperatorT(), schema.OperatorCodeT()
    model.version, model.buffers, model.subgraphs, model.operatorCodes = 3, [schema.BufferT()], [graph], [code]
    code.builtinCode = getattr(schema.BuiltinOperator, name.upper())
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = 2 if name == "broadcast_to" else 1
    graph.tensors = [tensor(x.dtype.name, x.shape, attrs, role) for x, role in zip(inputs, "xyz", strict=False)]
    graph.inputs = list(range(len(inputs)))
    if name in CONSTANTS:
        numbers = np.array(attrs[CONSTANTS[name]], np.int32)
        graph.tensors.append(tensor("int32", numbers.shape))
        graph.tensors[-1].buffer = 1
        model.buffers.append(schema.BufferT())
        model.buffers[1].data = numbers.view(np.uint8)
    operator.inputs = list(range(len(graph.tensors)))
    graph.outputs = operator.outputs = [len(graph.tensors)]
    # SELECT would keep the shape of a placeholder that had one element.
    graph.tensors.append(tensor(result_dtype(name, inputs, attrs), [2], attrs, "output"))
    set_options(operator, name, attrs)
    graph.operators = [operator]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def run(name, inputs, attrs):
    model = model_of("add" if name == "quantized_add" else name, inputs, attrs)
    resolver = RESOLVERS[attrs.get("resolver", "reference")]
    runtime = interpreter.Interpreter(model_content=model, experimental_op_resolver_type=resolver, num_threads=1)
    runtime.allocate_tensors()
    for index, array in enumerate(inputs):
        if array.size:
            runtime.set_tensor(index, array)
    runtime.invoke()
    (output,) = runtime.get_output_details()
    return runtime.get_tensor(output["index"]) if output["shape"].all() else np.empty(output["shape"], output["dtype"])
