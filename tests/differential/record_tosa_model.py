"""Writes tests/cases/models/small_int8.tosa with TOSA's own serializer, and the reference model's answer beside it.

Once `.ci/install-runtimes` has run:

    .tools/runtimes/bin/python tests/differential/record_tosa_model.py
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from drivers import tosa as driver
from tosa_tools import tosa_serializer as tosa

MODEL = Path(__file__).resolve().parent.parent / "cases" / "models" / "small_int8.tosa"


def layers(rng):
    """Each one's result, operator, constant operands and attrs. Its first operand is the result before it."""

    def int8(*shape):
        return rng.integers(-128, 128, shape, np.int8)

    conv = {"pad": [1, 0, 1, 0], "stride": [2, 2], "dilation": [1, 1], "input_zp": -3, "weight_zp": 2}
    scale = {"out_dtype": "int8", "multiplier": [2**30, 2**30 + 7, 2**29], "shift": [40, 39, 38], "output_zp": 5}
    scale |= {"scale32": True, "rounding_mode": "DOUBLE_ROUND", "per_channel": True}
    pool = {"kernel": [2, 2], "stride": [1, 1], "pad": [0, 0, 0, 0], "input_zp": 5, "output_zp": -1}
    return [
        ("padded", "pad", [], {"padding": [0, 0, 1, 1, 0, 2, 0, 0], "pad_const": -3}),
        ("sums", "conv2d", [int8(3, 3, 3, 2), np.int32([100, -2000, 5])], conv),
        ("scaled", "rescale", [], {**scale, "input_unsigned": False, "output_unsigned": False}),
        ("clamped", "clamp", [], {"min_val": -20, "max_val": 100}),
        ("pooled", "avg_pool2d", [], pool),
        ("rows", "reshape", [], {"shape": [1, 4, 3]}),
        ("y", "matmul", [int8(1, 3, 2)], {"A_zp": -1}),
    ]


def serialized(x, steps):
    serializer = tosa.TosaSerializer("")
    block, last = serializer.currRegion.currBasicBlock, "x"
    block.addTensor(last, x.shape, driver.tosa_dtype(x.dtype))
    block.addInput(last)
    for result, name, weights, attrs in steps:
        dtype, shape = driver.result_of(name, [x, *weights], attrs)
        operands = [last]
        for key in driver.SHAPES.get(name, ()):
            block.addShape(key, len(attrs[key]), np.int64(attrs[key]))
            operands.append(driver.nullary(block, tosa.Op.CONST_SHAPE, "ConstShapeAttribute", key))
        for n, array in enumerate([*weights, *driver.constants_of(name, x, dtype, attrs)]):
            block.addTensor(f"{result}_{n}", array.shape, driver.tosa_dtype(array.dtype), array)
            operands.append(driver.nullary(block, tosa.Op.CONST, "ConstAttribute", f"{result}_{n}"))
        block.addTensor(result, shape, driver.tosa_dtype(dtype))
        block.addOperator(getattr(tosa.Op, name.upper()), operands, [result], driver.attribute_of(name, x, attrs))
        last, x = result, np.zeros(shape, dtype)
    block.addOutput(last)
    return serializer.serialize()


def main():
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (1, 4, 4, 2), np.int8)
    MODEL.write_bytes(serialized(x, layers(rng)))
    with tempfile.TemporaryDirectory() as folder:
        files = {"ifm_name": ["x"], "ifm_file": ["x.npy"], "ofm_name": ["y"], "ofm_file": ["y.npy"]}
        Path(folder, "model.tosa").write_bytes(MODEL.read_bytes())
        Path(folder, "desc.json").write_text(json.dumps({"tosa_file": "model.tosa", **files}))
        np.save(f"{folder}/x.npy", x)
        subprocess.run([driver.MODEL, "--test_desc", f"{folder}/desc.json"], env={"PATH": ""}, check=True)
        answer = {"x": x.tolist(), "y": np.load(f"{folder}/y.npy").tolist(), "source": "tosa-tools 2026.11.0"}
    MODEL.with_suffix(".tosa.json").write_text(json.dumps(answer) + "\n")


if __name__ == "__main__":
    main()
