"""Model files as program definitions. Each format's module is slow to import, and most services need none."""

from collections.abc import Mapping
from typing import Any

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.limits import Limits
from tensorops.schemas.program_files import ONNX, TFLITE, TOSA, media_type_of

MEDIA_TYPES = (ONNX, TFLITE, TOSA)


def definition_of(model: Buffer, files: Mapping[str, Buffer], limits: Limits, stated: str = ONNX) -> dict[str, Any]:
    """`files` has the model's external data, by name. A flatbuffer's own identifier wins over `stated`."""
    media_type = stated if media_type_of(model) == ONNX else media_type_of(model)
    if media_type == TFLITE:
        from tensorops.ops.importers import tflite

        return tflite.definition_of(model, limits)
    if media_type == TOSA:
        from tensorops.ops.importers import tosa

        return tosa.definition_of(model, limits)
    from tensorops.ops.importers import onnx

    return onnx.definition_of(model, files, limits)
