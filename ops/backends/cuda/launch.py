"""Packing shapes and strides into the `Walk` that every kernel takes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorops.ops.backends.cuda.arrays import DeviceArray
from tensorops.ops.backends.cuda.sources import MOST_AXES, MOST_NUMBERS, Kernel
from tensorops.ops.backends.cuda.stream import Stream


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each view."""


def merged(views: Sequence[DeviceArray], along: Iterable[int]) -> list[Axis]:
    """Some axes of views of one shape, as the fewest axes that meet the same elements in the same order."""
    axes: list[Axis] = []
    for number in along:
        size, strides = views[0].shape[number], tuple(view.strides[number] for view in views)
        if size == 0:
            return [Axis(0, strides)]
        if axes and axes[-1].strides == tuple(size * stride for stride in strides):
            axes[-1] = Axis(axes[-1].size * size, strides)
        elif size != 1:
            axes.append(Axis(size, strides))
    return axes


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def launch(
    stream: Stream, kernel: Kernel, tasks: int, views: Sequence[DeviceArray], axes: Sequence[Axis], *numbers: int
) -> None:
    if not tasks:
        return
    head = 2 + MOST_AXES + MOST_NUMBERS
    walk = np.zeros(head + kernel.views * (1 + MOST_AXES), np.int64)
    walk[: 2 + len(axes)] = tasks, len(axes), *(axis.size for axis in axes)
    walk[2 + MOST_AXES : 2 + MOST_AXES + len(numbers)] = numbers
    table = walk[head:].reshape(kernel.views, 1 + MOST_AXES)
    table[:, 0] = [view.address for view in views]
    for column, axis in enumerate(axes, 1):
        table[:, column] = axis.strides
    stream.launch(kernel, tasks, walk)


def for_each(stream: Stream, function: str, views: Sequence[DeviceArray], *numbers: int, tasks_each: int = 1) -> None:
    """Run a function of structural.cuh at every element of the views, which broadcast."""
    shape = np.broadcast_shapes(*(view.shape for view in views))
    views = [view.broadcast(shape) for view in views]
    axes = merged(views, range(len(shape)))
    launch(stream, Kernel(function, len(views)), count(axes) * tasks_each, views, axes, *numbers)
