"""The window functions of signal processing, each of which is a sum of cosines."""

import math
from collections.abc import Sequence
from functools import partial

from tensorops.ops.dialects.onnx.common import INDEX, DataType, dialect, within_rounding
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.primitives import Elementwise
from tensorops.ops.ir.shapes import sizes_of
from tensorops.ops.ir.value import Value, constant, elementwise
from tensorops.ops.op import known
from tensorops.ops.rules import one_element
from tensorops.schemas.dtypes import Array, DType

SIZE = [known("size", INDEX)]
SIZED = {"shape": [one_element("size")], "example": {"inputs": [4]}}


def _sum_cosines(
    coefficients: Sequence[float], size: Array, *, output_datatype: DataType = DType.FLOAT32, periodic: bool = True
) -> Value:
    (count,) = sizes_of([size.item()])
    angles = prim.iota(count).to(DType.FLOAT64) * math.tau / (count if periodic else count - 1)
    total = constant(coefficients[0], DType.FLOAT64)
    for harmonic, coefficient in enumerate(coefficients[1:], 1):
        total = total + coefficient * elementwise(Elementwise.COS, harmonic * angles)
    # Rounding first keeps a peak of 1 from being truncated to the integer 0.
    return (total if output_datatype.is_float else total.to(DType.FLOAT32)).to(output_datatype)


for _name, _coefficients, _formula in (
    ("BlackmanWindow", (0.42, -0.5, 0.08), "0.42 - 0.5 cos(t) + 0.08 cos(2t)"),
    ("HammingWindow", (25 / 46, -21 / 46), "25/46 - 21/46 cos(t)"),
    ("HannWindow", (0.5, -0.5), "0.5 - 0.5 cos(t)"),
):
    _summary = f"{_formula} at size points from 0 to 2 pi. A periodic window stops one step short of 2 pi."
    within_rounding.add(_name, SIZE, partial(_sum_cosines, _coefficients), _summary, **SIZED)


@dialect.op("HammingWindow@29", SIZE, **SIZED)
def hamming_window(
    size: Array,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DataType = DType.FLOAT32,
    periodic: bool = True,
) -> Value:
    """HammingWindow as it is from opset 29 on: alpha - beta cos(t)."""
    return _sum_cosines((alpha, -beta), size, output_datatype=output_datatype, periodic=periodic)
