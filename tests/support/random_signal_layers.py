"""Seeded random calls of ONNX's operators on spectra, grids and regions, in the form of `random_layers`."""

from functools import partial
from math import prod

import numpy as np


def dft(draw, opset):
    shape, attrs = draw.shape(2, 3), draw.some(inverse=1, onesided=1)
    axis = draw.int(0, len(shape) - 1)
    shape[axis], is_default = draw.pick(2, 7, 16, 20), axis == (1 if opset < 20 else len(shape) - 1)
    x = draw.floats(*shape, 1 + ("inverse" in attrs) if "onesided" in attrs else draw.int(1, 2))
    axis, length = draw.pick(axis, axis - x.ndim, *[None] * is_default), draw.maybe(np.array(draw.int(2, 24)))
    if len(attrs) == 2 and length is not None:  # onnxruntime neither cuts nor pads half a spectrum as NumPy does.
        length = np.array(2 * x.shape[-2 if axis is None else axis] - draw.int(1, 2))
    if opset < 20:
        return [x, length], {"opset": opset, **attrs, **({} if axis is None else {"axis": axis})}, 1
    return [x, length, None if axis is None else np.array(axis)], attrs, 1


def stft(draw):
    length, attrs = draw.int(2, 20), draw.some(onesided=0)
    window = draw.maybe(draw.positive(length))
    stated = np.array(length) if window is None else draw.maybe(np.array(length))
    signal = draw.floats(draw.int(1, 3), draw.int(20, 50), draw.int(1, 1 + len(attrs)))
    return [signal, np.array(draw.int(1, 9)), window, stated], attrs, 1


def mel_weights(draw):
    counts = draw.int(1, 20), draw.pick(16, 64, 400, 511), draw.pick(8000, 16000, 22050)
    edges = np.float32([draw.pick(0, draw.int(20, 300)), draw.int(2000, 3900)])
    return [*map(np.array, (*counts, *edges))], draw.some(output_datatype=11), 1


def grid_sample(draw, opset):
    mode = draw.pick("nearest", *(("bilinear", "bicubic") if opset < 20 else ("linear", "cubic")))
    rank, batch = 2 if opset < 20 or mode == "cubic" else draw.int(2, 3), draw.int(1, 2)
    attrs = draw.some(mode=mode, align_corners=1, padding_mode=draw.pick("border", "reflection"))
    x, grid = draw.floats(batch, 2, *draw.ints(rank, 2, 5)), draw.floats(batch, *draw.ints(rank, 1, 4), rank)
    return [x, grid], {"opset": opset, **attrs}, 1


def affine_grid(draw):
    rank, batch = draw.int(2, 3), draw.int(1, 2)
    size = np.int64([batch, 3, *draw.ints(rank, 2, 5)])
    return [draw.floats(batch, rank, rank + 1), size], draw.some(align_corners=1), 1


def regions(draw):
    """Images, the one that each region is in, and corners that may lie outside it."""
    x, count = draw.floats(*draw.ints(2, 1, 3), *draw.ints(2, 4, 9)), draw.int(1, 4)
    starts = draw.integers("int64", (count, 2), -8, 24)
    corners = np.hstack([starts, starts + draw.integers("int64", (count, 2), 0, 28)]).astype("f4") / 4
    return x, draw.integers("int64", count, 0, len(x) - 1), corners


def roi_align(draw, opset):
    x, images, corners = regions(draw)
    attrs = draw.some(output_height=2, output_width=3, sampling_ratio=draw.int(1, 3), spatial_scale=0.5)
    attrs |= draw.pick({}, {"mode": "max"})
    attrs |= draw.some(coordinate_transformation_mode="output_half_pixel") if opset > 10 else {}
    return [x, corners + draw.positive(len(corners), 1) / 9, images], {"opset": opset, **attrs}, 1


def max_roi_pool(draw):
    x, images, corners = regions(draw)
    attrs = {"opset": 21, "pooled_shape": draw.ints(2, 1, 3), **draw.some(spatial_scale=0.5)}
    return [x, np.hstack([images[:, None], corners], dtype="f4")], attrs, 1


def windows(draw, rank):
    """An image's sizes, a kernel's, how many places it has along each axis, and the attrs."""
    space, kernel = draw.ints(rank, 5, 8), draw.ints(rank, 1, 3)
    attrs = draw.some(strides=draw.ints(rank, 1, 3), dilations=draw.ints(rank, 1, 2), pads=draw.ints(2 * rank, 0, 2))
    if rank != 2:  # There, onnxruntime's Col2Im differs from ONNX's reference.
        attrs.pop("dilations", None)
    padded = space + np.reshape(attrs.get("pads", [0] * 2 * rank), (2, rank)).sum(0)
    places = (padded - np.subtract(kernel, 1) * attrs.get("dilations", 1) - 1) // attrs.get("strides", 1) + 1
    return space, kernel, places.tolist(), attrs


def deform_conv(draw):
    (space, kernel, places, attrs), (batch, group, offset_group) = windows(draw, 2), draw.ints(3, 1, 2)
    taps, filters = offset_group * prod(kernel), group * draw.int(1, 2)
    inputs = [draw.floats(batch, 4, *space), draw.floats(filters, 4 // group, *kernel)]
    inputs += [draw.floats(batch, 2 * taps, *places), draw.maybe(draw.floats(filters))]
    attrs |= {"group": group, "offset_group": offset_group, **draw.some(kernel_shape=kernel)}
    return [*inputs, draw.maybe(draw.positive(batch, taps, *places))], attrs, 1


def col2im(draw):
    space, block, places, attrs = windows(draw, draw.int(1, 3))
    x = draw.floats(draw.int(1, 2), draw.int(1, 2) * prod(block), prod(places))
    return [x, np.int64(space), np.int64(block)], attrs, 1


def max_unpool(draw):
    x = draw.floats(*draw.shape(3, 5))
    kernel, strides = draw.ints(x.ndim - 2, 2, 3), draw.ints(x.ndim - 2, 1, 2)
    shape = np.int64([*x.shape[:2], *(np.multiply(x.shape[2:], 2) + 1)])
    attrs = {"kernel_shape": kernel, "strides": strides, **draw.some(pads=[1] * len(kernel) + [0] * len(kernel))}
    return [x, draw.integers("int64", x.shape, 0, x.size - 1), draw.maybe(shape)], attrs, 1


SIGNAL_LAYERS = {
    "AffineGrid": affine_grid,
    "Col2Im": col2im,
    "DeformConv": deform_conv,
    "Det": lambda draw: ([draw.floats(*draw.shape(0, 2), *[draw.int(1, 6)] * 2)], {}, 1),
    "DFT": partial(dft, opset=20),
    "DFT@17": partial(dft, opset=17),
    "GridSample": partial(grid_sample, opset=20),
    "GridSample@16": partial(grid_sample, opset=16),
    "MaxRoiPool": max_roi_pool,
    "MaxUnpool": max_unpool,
    "MelWeightMatrix": mel_weights,
    "RoiAlign": partial(roi_align, opset=16),
    "RoiAlign@10": partial(roi_align, opset=10),
    "STFT": stft,
}
