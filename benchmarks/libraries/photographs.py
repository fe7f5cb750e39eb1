"""Classifying photographs in a loop, with Pillow and ONNX Runtime."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from benchmarks.harness.prepared import Prepared

_MEAN, _DEVIATION = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def loop(model: Path, photos: list[Path], in_floats: bool = False) -> Prepared:
    """Gives each photograph's probabilities. Opening the model is not timed.

    Pillow rounds to bytes as it resizes, unless that is done `in_floats`, which is slower.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name

    def classify(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            rgb = image if image.mode == "RGB" else image.convert("RGB")
            parts = [band.convert("F") for band in rgb.split()] if in_floats else [rgb]
            small = np.dstack([part.resize((224, 224), Image.BILINEAR) for part in parts])
        x = (small - _MEAN) / _DEVIATION
        scores = session.run(None, {name: x.transpose(2, 0, 1)[None]})[0][0]
        return (shares := np.exp(scores - scores.max())) / shares.sum()

    return Prepared(lambda: [*map(classify, photos)])
