"""Writes small .tflite models with random weights, and lowers each with the real converter.

In the runtimes' environment: `small_models.py FOLDER SEED [NAME...]`. With the seed 0, and then litert_tensors.py, it
made the dense and vision files in tests/cases/models.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from drivers.tflite_models import Builder

TOOLS = Path(sys.prefix).parent
HALVED = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2, "padding": "VALID"}


class Net:
    """Picks scales that keep each layer's values spread over int8."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.model = rng, dtype, Builder()

    def input(self, *shape):
        return self.model.input("x", np.empty(shape, self.dtype), 0.05, -3)

    def quantization(self, x):
        found = self.model.graph.tensors[x].quantization
        return (found.scale[0], found.zeroPoint[0]) if found else (1, 0)

    def op(self, op, *operands, scale=None, zero_point=None, dtype=None, **attrs):
        """Without a scale, the result has its first operand's."""
        before = self.quantization(operands[0])
        scale, usual = (scale, int(self.rng.integers(-20, 20))) if scale else before
        attrs |= {"output_scale": scale, "output_zero_point": usual if zero_point is None else zero_point}
        return self.model.operator(op, f"{op}_{len(self.model.graph.operators)}", operands, attrs, dtype or self.dtype)

    def weighted(self, op, x, shape, activation="NONE", **attrs):
        channels = shape[-1] if op == "depthwise_conv_2d" else shape[0]
        spread, scales = np.sqrt(np.prod(shape) / channels) * 73, self.rng.uniform(0.7, 1.3, channels)
        weights, bias = self.rng.integers(-127, 128, shape, np.int8), self.rng.integers(-999, 999, channels, np.int32)
        if self.dtype == "float32":
            weights, bias = np.float32(weights / spread), np.float32(bias / 2000)
        scales = scales[: 1 if op == "fully_connected" else None] / spread
        name = f"{op}_{len(self.model.graph.operators)}"
        constants = self.model.weights(op, name, x, weights, bias, {"filter_scale": scales})
        scale = self.quantization(x)[0] * self.rng.uniform(0.8, 1.2)
        return self.op(op, x, *constants, scale=scale, fused_activation_function=activation, **attrs)

    def packed(self):
        """The converter needs every tensor's shape, which LiteRT works out."""
        options = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF}
        runtime = Interpreter(model_content=self.model.packed(), **options)
        runtime.allocate_tensors()
        for tensor, details in zip(self.model.graph.tensors, runtime.get_tensor_details(), strict=False):
            tensor.shape = details["shape"].tolist()
        return self.model.packed()


def vision(net):
    x = net.op("pad", net.input(1, 14, 14, 3), paddings=[[0, 0], [1, 2], [2, 1], [0, 0]])
    stem = net.weighted("conv_2d", x, [4, 3, 3, 3], "RELU6", padding="VALID", stride_h=2, stride_w=2)
    x = net.weighted("depthwise_conv_2d", stem, [1, 3, 3, 4], "RELU", dilation_w_factor=2)
    x = net.op("add", stem, net.weighted("conv_2d", x, [4, 1, 1, 4]), scale=0.07)
    x = net.op("concatenation", net.op("max_pool_2d", x, **HALVED), net.op("average_pool_2d", x, **HALVED), axis=3)
    x = net.op("strided_slice", x, begin=[0, 0, 1, 0], end=[1, 4, 4, 8], strides=[1, 1, 1, 1])
    x = net.weighted("fully_connected", net.op("mean", x, axis=[1, 2], scale=0.04), [10, 8])
    net.op("softmax", x, scale=1 / 256, zero_point=-128)


def dense(net):
    x = net.weighted("fully_connected", net.input(8, 16), [16, 16], "RELU")
    x = net.weighted("fully_connected", x, [16, 16])
    gate = net.op("logistic", net.weighted("fully_connected", x, [16, 16]), scale=1 / 256, zero_point=-128)
    gated = net.op("mul", gate, net.op("tanh", x, scale=1 / 128, zero_point=0), scale=1 / 128)
    x = net.op("reshape", net.op("sub", x, gated, scale=0.04), shape=[4, 32])
    net.weighted("fully_connected", x, [6, 32])


def lower(path):
    with tempfile.TemporaryDirectory() as scratch:
        for command in (
            [TOOLS / "converter/bin/tosa-converter-for-tflite", path, "--bytecode", "-o", f"{scratch}/m.mlirbc"],
            [
                TOOLS / "runtimes/bin/tosa-translate",
                "--serialize",
                f"{scratch}/m.mlirbc",
                "-o",
                path.with_suffix(".tosa"),
            ],
        ):
            subprocess.run(command, check=True)


def main(folder, seed, *names):
    for build in (vision, dense):
        for dtype in ("int8", "float32"):
            if (name := f"{build.__name__}_{dtype}") in names or not names:
                build(net := Net(np.random.default_rng(int(seed)), dtype))
                (path := Path(folder, f"{name}.tflite")).write_bytes(net.packed())
                lower(path)


main(*sys.argv[1:])
