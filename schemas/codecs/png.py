"""PNG. Pillow reads its header, and libpng its pixels, since Pillow would cut 16 bits of colour to 8."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL.PngImagePlugin import PngImageFile

from tensorops.schemas.codecs.images import require_readable, whole_image
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.dtypes import Array
from tensorops.schemas.errors import InvalidTensor
from tensorops.schemas.limits import Limits

_DEPTH_AT = 24  # in the file, and the colour type follows it
_COLOURS = {0: "L", 2: "RGB", 3: "RGB", 4: "LA", 6: "RGBA"}  # by colour type
_MAY_HOLD_EXIF = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_CHUNK_HEAD = struct.Struct(">I4s")


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    def decode() -> Array:
        file.seek(0)
        return np.asarray(imagecodecs.png_decode(file.read()))

    with PngImageFile(file) as image:
        file.seek(_DEPTH_AT)
        depth, colour_type = file.read(2)
        colours, bits = _COLOURS[colour_type], max(depth, 8)
        require_readable(image, bits, limits)
        # One colour that is called transparent adds a channel only for a mode to convert.
        if "transparency" in image.info and (image.mode == "P" or selection.mode):
            colours += "A"
        _read_later_chunks(image, file)
        yield whole_image(image, decode, colours, bits, selection.mode)


def _read_later_chunks(image: Any, file: BinaryIO) -> None:
    """EXIF may follow the pixels, where Pillow would find it only by decoding them."""
    file.seek(image.tile[0].offset - _CHUNK_HEAD.size)
    while len(head := file.read(_CHUNK_HEAD.size)) == _CHUNK_HEAD.size:
        (length, kind), start = _CHUNK_HEAD.unpack(head), file.tell()
        if kind == b"IEND":
            return
        if kind in _MAY_HOLD_EXIF:
            image.png.call(kind, start, length)
        file.seek(start + length + 4)  # past its checksum
    raise InvalidTensor("the PNG file is damaged or cut short: it has no end")
