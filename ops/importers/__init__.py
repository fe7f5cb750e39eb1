"""Model files as program definitions."""

from collections.abc import Mapping
from typing import Any

from tensorops.schemas.codecs import Buffer
from tensorops.schemas.errors import UnsupportedMediaType
from tensorops.schemas.limits import Limits
from tensorops.schemas.program_files import ONNX, TFLITE, TOSA, media_type_of

_NOT_READ = {TFLITE: "TFLite", TOSA: "TOSA"}

MEDIA_TYPES = (ONNX,)


def definition_of(model: Buffer, files: Mapping[str, Buffer], limits: Limits) -> dict[str, Any]:
    """`files` has the model's external data, by name."""
    if name := _NOT_READ.get(media_type_of(model)):
        raise UnsupportedMediaType(f"this is a {name} model, and only ONNX models are read")
    from tensorops.ops.importers import onnx  # slow to import, and most services never need it

    return onnx.definition_of(model, files, limits)
