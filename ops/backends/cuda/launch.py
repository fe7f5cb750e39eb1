"""Packing shapes and strides into the `Walk` that every kernel takes."""

import math
from collections.abc import Sequence

import numpy as np

from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.sources import MOST_AXES, KernelSource
from tensorops.ops.backends.cuda.stream import Stream
from tensorops.ops.planning.kernel import Axis, merged


def launch(
    stream: Stream, source: KernelSource, tasks: int, starts: Sequence[int], axes: Sequence[Axis], *numbers: int
) -> None:
    """`starts` has each view's address."""
    if not tasks:
        return
    head = 2 + MOST_AXES + source.numbers
    walk = np.zeros(head + source.views * (1 + MOST_AXES), np.int64)
    walk[: 2 + len(axes)] = tasks, len(axes), *(axis.size for axis in axes)
    walk[2 + MOST_AXES : 2 + MOST_AXES + len(numbers)] = numbers
    table = walk[head:].reshape(source.views, 1 + MOST_AXES)
    table[:, 0] = starts
    for column, axis in enumerate(axes, 1):
        table[:, column] = axis.strides
    stream.launch(source, tasks, walk)


def for_each(stream: Stream, function: str, views: Sequence[DeviceArray], *numbers: int, tasks_each: int = 1) -> None:
    """Run a function of structural.cuh at every element of the views, which broadcast."""
    shape = np.broadcast_shapes(*(view.shape for view in views))
    axes = merged(map(Axis, shape, zip(*(view.broadcast(shape).strides for view in views), strict=True)))
    starts = [view.address for view in views]
    launch(stream, KernelSource(function, len(views)), math.prod(shape) * tasks_each, starts, axes, *numbers)
