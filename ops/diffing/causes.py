"""Why a quantised layer loses what it does, and what would help. A cause is named only if it is of the loss's size."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorops.ops.diffing.figures import RangeUse, Ratio
from tensorops.ops.diffing.run import Run
from tensorops.schemas.dtypes import Array

_POOR_DB = 30  # Eight bits that are well used give about 35 to 45.
_MOST_USED_IF_WASTEFUL = 1 / 3
_DOMINANT = 10  # times the median channel's extent
_FEWEST_IN_A_CHANNEL = 8
_LEEWAY_DB = 15  # between the noise in weights, and that in their product


def of_range(use: RangeUse, loss: Ratio, whose: str) -> Iterator[str]:
    span, values = (f"{low:.3g} to {high:.3g}" for low, high in (use.range, (use.low, use.high)))
    is_input = whose == "input"  # The layer has made something else of an input's noise.
    if use.clipped and (loss.db < _POOR_DB if is_input else 2 * use.clipping >= loss.noise):
        yield (
            f"Its {whose}'s range, {span}, clips {100 * use.clipped / use.size:.3g}% of values that run from {values}; "
            "calibrate on data like this, or widen the range."
        )
    elif use.low <= use.high and (is_input or 2 * use.rounding >= loss.noise):
        used = (use.high - use.low) / (use.range[1] - use.range[0])
        has_channels = use.peaks is not None and use.size >= _FEWEST_IN_A_CHANNEL * use.peaks.size
        if used <= _MOST_USED_IF_WASTEFUL and loss.db < _POOR_DB:
            yield (
                f"Its {whose}'s range, {span}, wastes {100 * (1 - used):.3g}% of its steps on values that run only "
                f"from {values}; calibrate without the outliers, or narrow the range."
            )
        elif use.peaks is not None and has_channels and (found := _dominant(use.peaks)):
            yield f"In its {whose}, {found}; rescale the channels to be alike, or give it 16 bits."


def of_weights(run: Run, steps: Sequence[str], loss: Ratio) -> Iterator[str]:
    """With a scale for each channel, every channel would fill the integers."""
    for name in steps:
        for weights in byte_weights(run, name):
            channels = np.moveaxis(weights, _channel_axis(run, name), 0)
            lines = channels.reshape(len(channels), -1).astype(np.float32)
            is_of_its_size = lines.std(dtype=np.float64) * math.sqrt(12) < 10 ** ((loss.db + _LEEWAY_DB) / 20)
            if is_of_its_size and (found := _dominant(np.ptp(lines, axis=1))):
                yield f"In its weights, {found}; quantise them per channel."


def byte_weights(run: Run, name: str) -> list[Array]:
    return [each for each in run.weights(name) if each.dtype in (np.int8, np.uint8) and each.ndim > 1 and each.size]


def _channel_axis(run: Run, name: str) -> int:
    """Of a product's weights."""
    op, nodes = run.steps[name].op.lower(), run.steps[name].nodes
    is_transposed = any(node.attrs.get("transB") or node.op.name == "onnx.Transpose" for node in nodes)
    return 0 if is_transposed or (("conv" in op or "fully" in op) and "depthwise" not in op) else -1


def _dominant(extents: Array) -> str | None:
    largest, median = int(extents.argmax()), float(np.median(extents))
    if not extents[largest] >= _DOMINANT * median or not extents[largest]:
        return None
    share = f"{100 * median / extents[largest]:.2g}%"
    return f"channel {largest} dominates a per-tensor scale, of which half the channels use {share} or less"
