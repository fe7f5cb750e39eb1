"""The TOSA reference model, on a graph of one operator, at level 8K."""

import json
import subprocess
import tempfile
from itertools import zip_longest
from pathlib import Path

import numpy as np
import tosa_tools
from tosa_tools import tosa_serializer as tosa

from drivers import Unpredictable, tosa_layers
from drivers.tosa_layers import numpy_dtype, tosa_dtype

MODEL = Path(next(iter(tosa_tools.__path__))) / "bin" / "tosa_reference_model"
UNPREDICTABLE = 1
KINDS = {"intdiv": "IntDiv", "argmax": "ArgMax", "matmul": "MatMul"}
SHAPES = {
    "reshape": ["shape"],
    "tile": ["multiples"],
    "slice": ["start", "size"],
    "pad": ["padding"],
    "resize": ["scale", "offset", "border"],
}


def result_of(name, inputs, attrs):
    """The model infers nothing, and checks what is declared."""
    if name in tosa_layers.RESULTS:
        return tosa_layers.result_of(name, inputs, attrs)
    x = inputs[-1] if name == "select" else inputs[0]
    shape = [max(sizes) for sizes in zip_longest(*(each.shape for each in inputs), fillvalue=1)]
    if name == "table":
        return np.dtype("int32" if x.dtype == "int16" else x.dtype), x.shape
    if name == "reshape":
        shape = attrs["shape"]
    if name == "tile":
        shape = [size * count for size, count in zip(x.shape, attrs["multiples"], strict=False)]
    if name == "transpose":
        shape = [x.shape[axis % x.ndim] for axis in attrs["perms"]]
    if name in ("equal", "greater", "greater_equal"):
        return np.dtype(bool), shape
    if name == "mul" and x.dtype.name in ("int8", "int16"):
        return np.dtype("int32"), shape
    return numpy_dtype(attrs.get("out_dtype", x.dtype.name)), shape


def constants_of(name, x, result, attrs):
    def zero_point(key, dtype):
        return np.array([attrs.get(key, 0)]).astype(dtype)

    if name in tosa_layers.ZERO_POINTS:
        return [zero_point(key, x.dtype) for key in tosa_layers.ZERO_POINTS[name]]
    if name == "pad":
        return [zero_point("pad_const", x.dtype)]
    if name == "mul":
        return [np.array([attrs.get("shift", 0)], np.int8)]
    if name == "negate":
        return [zero_point("input1_zp", x.dtype), zero_point("output_zp", x.dtype)]
    if name == "rescale":
        multiplier = np.array(attrs["multiplier"], np.int32 if attrs["scale32"] else np.int16)
        zero_points = [zero_point("input_zp", x.dtype), zero_point("output_zp", result)]
        return [multiplier, np.array(attrs["shift"], np.int8), *zero_points]
    return []


def attribute_of(name, x, attrs):
    nan_mode = getattr(tosa.NanPropagationMode, attrs.get("nan_mode", "PROPAGATE"))
    arguments = {"maximum": [nan_mode], "minimum": [nan_mode], "transpose": [attrs.get("perms")]}.get(name, [])
    if name == "arithmetic_right_shift":
        arguments = [attrs.get("round", False)]
    if name == "clamp":
        arguments = [*(list(np.array(attrs[end], x.dtype).tobytes()) for end in ("min_val", "max_val")), nan_mode]
    if name == "rescale":
        flags = [attrs[flag] for flag in ("per_channel", "input_unsigned", "output_unsigned")]
        arguments = [attrs["scale32"], getattr(tosa.RoundingMode, attrs["rounding_mode"]), *flags]
    if name in tosa_layers.RESULTS:
        arguments = tosa_layers.attributes_of(name, x, attrs)
    attribute = tosa.TosaSerializerAttribute()
    kind = KINDS.get(name) or "".join(word.capitalize() for word in name.split("_"))
    getattr(attribute, f"{kind}Attribute")(*arguments)
    return attribute


def nullary(block, op, kind, name):
    attribute = tosa.TosaSerializerAttribute()
    getattr(attribute, kind)()
    block.addOperator(op, [], [name], attribute)
    return name


def graph_of(name, inputs, attrs, dtype, shape):
    serializer = tosa.TosaSerializer("")
    block = serializer.currRegion.currBasicBlock
    if name in ("const", "const_shape"):
        tosa_layers.write_constant(block, name, *inputs)
        return serializer.serialize()
    operands = [f"input{index}" for index in range(len(inputs))]
    for operand, array in zip(operands, inputs, strict=True):
        block.addTensor(operand, array.shape, tosa_dtype(array.dtype))
        block.addInput(operand)
    for key in SHAPES.get(name, ()):
        block.addShape(key, len(attrs[key]), np.array(attrs[key], np.int64))
        operands.append(nullary(block, tosa.Op.CONST_SHAPE, "ConstShapeAttribute", key))
    for index, array in enumerate(constants_of(name, inputs[0], dtype, attrs)):
        block.addTensor(f"constant{index}", array.shape, tosa_dtype(array.dtype), array)
        operands.append(nullary(block, tosa.Op.CONST, "ConstAttribute", f"constant{index}"))
    block.addTensor("output", shape, tosa_dtype(dtype))
    block.addOutput("output")
    block.addOperator(getattr(tosa.Op, name.upper()), operands, ["output"], attribute_of(name, inputs[0], attrs))
    return serializer.serialize()


def run(name, inputs, attrs):
    """A `model` is its first input. It takes x, and gives steps, which is like x."""
    if name == "model":
        (content, *inputs), names, output = inputs, ["x"], "steps"
        dtype, shape, content = inputs[0].dtype, inputs[0].shape, content.tobytes()
    else:
        (dtype, shape), output = result_of(name, inputs, attrs), "output"
        names = [] if name.startswith("const") else [f"input{index}" for index in range(len(inputs))]
        content = graph_of(name, inputs, attrs, dtype, shape)
    description = {
        "tosa_file": "graph.tosa",
        "ifm_name": names,
        "ifm_file": [f"{each}.npy" for each in names],
        "ofm_name": [output],
        "ofm_file": ["output.npy"],
    }
    with tempfile.TemporaryDirectory() as made:
        folder = Path(made)
        (folder / "graph.tosa").write_bytes(content)
        (folder / "desc.json").write_text(json.dumps(description))
        for each, array in zip(names, inputs, strict=False):
            np.save(folder / f"{each}.npy", array)
        # A fatal error starts gdb if it is on the PATH.
        command = [MODEL, "--test_desc", folder / "desc.json", "--tosa_level", "EIGHTK"]
        done = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True, errors="replace", timeout=20)
        if done.returncode:
            refusal = Unpredictable if done.returncode == UNPREDICTABLE else RuntimeError
            raise refusal((done.stderr + done.stdout)[:300])
        result = np.load(folder / "output.npy")
    return (result.view(dtype) if result.dtype.kind == "V" else result.astype(dtype)).reshape(shape)
