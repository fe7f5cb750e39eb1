"""One seeded random call, put to tensorops and to the real runtime, and what their answers come to."""

import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.engines import arrays, call_of
from support.random_calls import RandomCall, pick, random_call
from support.runtimes import Refusal
from support.tensors import TOLERANCE
from tensorops.ops import catalogue
from tensorops.ops.comparing import departures
from tensorops.ops.ir.shapes import try_broadcast
from tensorops.schemas.dtypes import DType
from tensorops.schemas.errors import Unprocessable
from tensorops.schemas.tensors import Tensor

BACKED = [
    op for op in catalogue.OPS.values() if op.dialect in ("tosa", "tflite") or "running onnxruntime" in op.evidence
]

COPYING = {"select", "select_v2", "where", "reshape", "tile", "transpose", "broadcast_to"}
"""These keep a NaN's payload. Elsewhere, any NaN equals any other."""

OF_UNIT_SCALE = {
    *("sin", "cos", "tanh", "erf", "sigmoid", "logistic", "elu", "selu", "celu", "gelu"),
    *("swish", "mish", "softplus", "softsign", "hardsigmoid", "hardswish"),
    *("log_softmax", "unidirectional_sequence_lstm"),
}
"""Runtimes compute these to an absolute error, so the tolerance is also taken as a fraction of 1."""

TRANSCENDENTAL = {
    *OF_UNIT_SCALE,
    *("exp", "log", "pow", "rsqrt", "mean", "softmax"),
    *(f"{a}{name}{h}" for a in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")),
}


class Trial(NamedTuple):
    call: RandomCall
    verdict: str
    """`equal`, `refused` by both, a listed `departure`, or a `disagreement`."""
    complaint: str = ""


def unequal(op, ours, theirs):
    name, dtype = op.unversioned_name.partition(".")[2].lower(), DType.of(ours.dtype)
    differs = ours.view(f"u{ours.itemsize}") != theirs.view(f"u{ours.itemsize}")
    if not dtype.is_float or name in COPYING:
        return differs
    a, b = ours.astype(float), theirs.astype(float)
    differs = differs & ~(np.isnan(a) & np.isnan(b))
    if name in TRANSCENDENTAL:
        floor = TOLERANCE[dtype] if name in OF_UNIT_SCALE else float(ml_dtypes.finfo(ours.dtype).tiny)
        return differs & ~np.isclose(a, b, TOLERANCE[dtype], floor)
    return differs


def trial(engine, runtimes, op, number, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(op.name.encode()), number])
    with np.errstate(all="ignore"):
        inputs, attrs = random_call(rng, op)
        try:
            results = arrays(engine, call_of(engine, op.name, *inputs, **attrs))
        except Unprocessable as error:
            results = [error]
        ours = results[wanted := number % len(results)]
        resolvers = ["reference"] if "the reference kernels" in op.evidence else ["reference", "builtin"]
        kernels = {"resolver": pick(rng, resolvers)} if op.dialect == "tflite" else {}
        theirs = runtimes.run(op.name, inputs, attrs | kernels | ({"wanted": wanted} if wanted else {}))
        return Trial(
            RandomCall(inputs, attrs | kernels), *judge(op, inputs, attrs, ours, theirs, kernels.get("resolver"))
        )


def is_out_of_date(op, refusal):
    """An op without a version keeps its system's older rules, and its refusal names the op with today's."""
    return "@" not in op.name and f"or call {op.name}@" in refusal.detail


def judge(op, inputs, attrs, ours, theirs, kernels=None):
    we_refuse, they_refuse = isinstance(ours, Unprocessable), isinstance(theirs, Refusal)
    if we_refuse and they_refuse:
        return "refused", ""
    if we_refuse and is_out_of_date(op, ours):
        return "departure", ""
    traced = departures.TracedCall([Tensor.of(x) for x in inputs], attrs, ours if we_refuse else Tensor.of(ours))
    met = [each for each in departures.triggered_by(op.name, traced) if each.kernels in (None, kernels)]
    if we_refuse or they_refuse or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        if any(each.at is None for each in met):
            return "departure", ""
        if we_refuse or they_refuse:
            return "disagreement", f"we-refuse: {ours}" if we_refuse else f"they-refuse: {theirs.reason}"
        return "disagreement", f"type: ours {ours.dtype}{ours.shape}, theirs {theirs.dtype}{theirs.shape}"
    differs = unequal(op, ours, theirs)
    if not differs.any():
        return "equal", ""
    for each in met:  # A departure excuses only the elements that it names.
        differs = differs & ~np.asarray(each.at(traced) if each.at else False)
    if not differs.any():
        return "departure", ""
    fitting = [np.broadcast_to(x, ours.shape) for x in inputs if try_broadcast(x.shape, ours.shape) == ours.shape]
    shown = [
        f"{[x[index].item() for x in fitting]} ours {ours[index].item()} theirs {theirs[index].item()}"
        for index in map(tuple, np.argwhere(differs)[:2])
    ]
    return "disagreement", f"values: {'; '.join(shown)}"
