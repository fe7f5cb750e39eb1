"""JPEG. Of the several pictures in a phone's MPO file, the first is the photograph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from tensorops.schemas.codecs.images import require_readable, whole_image
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.dtypes import Array
from tensorops.schemas.limits import Limits

_END_OF_IMAGE = b"\xff\xd9"


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    def decode() -> Array:
        """Both call libjpeg-turbo. imagecodecs copies less, but only Pillow notices a file that is cut short."""
        file.seek(0)
        if image.mode != "CMYK" and (content := file.read()).endswith(_END_OF_IMAGE):
            return np.asarray(imagecodecs.jpeg8_decode(content, outcolorspace="RGB" if image.mode == "RGB" else None))
        return np.asarray(image)

    with JpegImageFile(file) as image:
        require_readable(image, 8, limits)
        yield whole_image(image, decode, image.mode, 8, selection.mode)
