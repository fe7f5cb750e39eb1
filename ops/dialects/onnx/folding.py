"""Putting windows, or what was pooled from them, back into an image."""

from math import prod

from tensorops.ops.dialects.composites import filled
from tensorops.ops.dialects.onnx.common import INT64, floats, index_into, ints, require_shape, within_rounding
from tensorops.ops.dialects.onnx.convolution import HAS_SPACE, Amounts, Counts, places_of, slides_of
from tensorops.ops.ir import builders as prim
from tensorops.ops.ir.shapes import sizes_of
from tensorops.ops.ir.value import Value, constant
from tensorops.ops.op import Operand, indices, known, sizes
from tensorops.ops.rules import rank_of
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import ShapeMismatch
from tensorops.schemas.tensors import require_addressable, show


@within_rounding.op(
    "Col2Im",
    [Operand("input"), sizes("image_shape", INT64), known("block_shape", INT64)],
    shape=[rank_of("input", exactly=3)],
    example={"inputs": [[[[1.0, 2.0], [3.0, 4.0]]], [1, 3], [1, 2]]},
)
def col2im(
    x: Value, image_shape: Array, block_shape: Array, *,
    dilations: Counts | None = None, pads: Amounts | None = None, strides: Counts | None = None,
) -> Value:  # fmt: skip
    """Add each column of the input, `[batch, channels * block, windows]`, to its window of an image."""
    space, block = sizes_of(ints(image_shape, 8)), sizes_of(ints(block_shape, 8))
    if not block or 0 in block or x.shape[1] % prod(block):
        raise ShapeMismatch(f"the input's axis 1 needs whole blocks of shape {show(block)}, got {show(x.shape)}")
    zero, leading = constant(0, prim.widened(x).dtype), (x.shape[0], x.shape[1] // prod(block))
    slides = slides_of(image := filled(zero, (*leading, *space)), block, strides, dilations, pads)
    places = places_of(image, slides)
    terms = prim.reshape(require_shape("the input", x, (*x.shape[:2], prod(places))), (*leading, *block, *places))
    padded = [before + size + after for size, (_, before, after) in zip(space, slides, strict=True)]
    seen = prim.windows(prim.reshape(prim.iota(prod(padded)), (1, 1, *padded)), [slide.window for slide in slides])
    targets = prim.transpose(prim.reshape(seen, seen.shape[2:]), range(-len(block), len(block)))
    image = prim.scatter("add", filled(zero, (*leading, prod(padded))), targets, prim.widened(terms), 2)
    image = prim.reshape(image, (*leading, *padded))
    for size, (window, before, _) in zip(space, slides, strict=True):
        image = prim.slice_axis(image, window.axis, slice(before, before + size))
    return image.to(x.dtype)


@within_rounding.op(
    "MaxUnpool",
    [*floats("X"), indices("I", INT64), sizes("output_shape", INT64, optional=True)],
    shape=HAS_SPACE,
    example={"inputs": [[[[5.0, 7.0]]], [[[1, 2]]]], "attrs": {"kernel_shape": [2], "strides": [2]}},
)
def max_unpool(
    x: Value, positions: Value, output_shape: Array | None, *,
    kernel_shape: Counts, pads: Amounts | None = None, strides: Counts | None = None,
) -> Value:  # fmt: skip
    """Zeros of the shape that MaxPool took, with X at the flat positions I. The last of several there stays."""
    slides = slides_of(x, kernel_shape, strides, None, pads)
    space = [window.reach(x.shape[window.axis]) - before - after for window, before, after in slides]
    shape = sizes_of([*x.shape[:2], *space] if output_shape is None else ints(output_shape))
    if len(shape) != x.rank:
        raise ShapeMismatch(f"output_shape needs {x.rank} numbers, got {len(shape)}")
    require_addressable(shape)
    targets = index_into("I", require_shape("I", positions, x.shape), prod(shape))
    return prim.reshape(prim.scatter("replace", filled(constant(0, x.dtype), [prod(shape)]), targets, x, 0), shape)
