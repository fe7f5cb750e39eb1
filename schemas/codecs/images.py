"""What the formats of images share: a limit on pixels, EXIF's orientation, and conversion to a `mode`.

Colours have Pillow's names, such as `RGBA`, with a letter for each channel.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from tensorops.schemas.codecs.stored import Stored
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits

ORIENTATION = 274
"""Its tag, in EXIF as in TIFF."""

_TURNS = {  # By EXIF's orientation: whether the stored rows are reversed, and the columns, and whether they then swap.
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def require_readable(image: Any, bits: int, limits: Limits) -> None:
    """Of an image that Pillow has opened. A decoder may hold four channels, whatever the file has."""
    width, height = image.size
    declared = f"its {width:,} x {height:,} pixels take up to {{}} bytes"
    limits.enforce("max_result_bytes", width * height * 4 * bits // 8, declared)
    if (frames := getattr(image, "n_frames", 1)) > 1:
        raise InvalidTensor(f"it is an animation of {frames:,} frames; save the one that is wanted as a still image")


def whole_image(image: Any, decode: Callable[[], Array], colours: str, bits: int, mode: str | None) -> Stored:
    """One that is decoded in one piece. Channels past its `colours` are dropped."""
    (width, height), orientation = image.size, None

    def read(index: tuple[slice, ...]) -> Array:
        pixels = decode().reshape(height, width, -1)[..., : len(colours)]
        return (convert_colours(pixels, colours, mode, bits) if mode else pixels)[index]

    with suppress(SyntaxError, ValueError, struct.error):  # EXIF that cannot be parsed says nothing, as in a viewer.
        orientation = Image.Image.getexif(image).get(ORIENTATION)  # PNG's own method would decode it.
    shape, dtype = (height, width, len(mode or colours)), np.dtype("uint8" if mode else f"uint{bits}")
    return turn_upright(Stored(dtype, shape, shape, read), orientation)


def turn_upright(image: Stored, orientation: object) -> Stored:
    """Of height x width x channels. An orientation that EXIF does not define leaves it as it is."""
    if not isinstance(orientation, int) or orientation not in _TURNS:
        return image
    *flips, swaps = _TURNS[orientation]
    order = (1, 0, 2) if swaps else (0, 1, 2)

    def read(index: tuple[slice, ...]) -> Array:
        spans = [range(size)[index[axis]] for size, axis in zip(image.shape, order, strict=True)]
        stored = (
            slice(size - span.stop, size - span.start) if flip else slice(span.start, span.stop)
            for span, size, flip in zip(spans, image.shape, (*flips, False), strict=True)
        )
        part = np.ascontiguousarray(image.read(tuple(stored)))
        pixels = part.view(f"V{part.shape[2] * part.itemsize}")  # NumPy moves whole pixels several times faster.
        turned = np.flip(pixels, tuple(axis for axis, flip in enumerate(flips) if flip)).transpose(order)
        return turned.copy().view(part.dtype)

    shape, block_shape = (tuple(sizes[axis] for axis in order) for sizes in (image.shape, image.block_shape))
    return Stored(image.dtype, shape, block_shape, read)


def convert_colours(pixels: Array, colours: str, mode: str, bits: int) -> Array:
    """The result has 8 bits a channel."""
    if bits != 8:  # Pillow would clip 16 bits of grey.
        pixels = (pixels >> (bits - 8) if bits > 8 else pixels.astype(np.uint16) * 255 // (2**bits - 1)).astype("u1")
    if colours == mode:
        return pixels
    height, width, _ = pixels.shape
    image = Image.frombytes(colours, (width, height), np.ascontiguousarray(pixels).data)
    if colours.endswith("a"):  # Premultiplied colours convert only to straight ones.
        image = image.convert(colours.upper())
    return np.asarray(image.convert(mode)).reshape(height, width, len(mode))
