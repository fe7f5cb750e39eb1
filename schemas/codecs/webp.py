"""WebP, through Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL.Image import DecompressionBombError
from PIL.WebPImagePlugin import WebPImageFile

from tensorops.schemas.codecs.images import require_readable, whole_image
from tensorops.schemas.codecs.stored import Selection, Stored
from tensorops.schemas.errors import LimitExceeded
from tensorops.schemas.limits import Limits


@contextmanager
def open_array(file: BinaryIO, selection: Selection, limits: Limits) -> Iterator[Stored]:
    try:
        image = WebPImageFile(file)
    except DecompressionBombError:
        raise LimitExceeded("it has more pixels than Pillow's fixed limit for WebP") from None
    with image:
        require_readable(image, 8, limits)
        yield whole_image(image, lambda: np.asarray(image), image.mode, 8, selection.mode)
