"""Model files as program definitions. Each format's module is slow to import, and most services need none."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tensorops.schemas.codecs import JSON, Buffer
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.limits import TRUSTED, Limits
from tensorops.schemas.program_files import ONNX, TFLITE, TOSA, media_type_of, read

MEDIA_TYPES = (ONNX, TFLITE, TOSA)


def definition_at(path: str | os.PathLike[str], limits: Limits, signature: str | None = None) -> Any:
    """The file may also be a definition in JSON."""
    media_type, content, external = read(path)
    if media_type != JSON.media_type:
        return definition_of(content, external, limits, media_type, signature)
    require_no_signature(signature)
    return JSON.decode(content, TRUSTED)


def require_no_signature(signature: str | None) -> None:
    if signature is not None:
        raise InvalidRequest("only a TFLite model has signatures to pick from; leave signature out")


def definition_of(
    model: Buffer,
    files: Mapping[str, Buffer],
    limits: Limits,
    stated: str = ONNX,
    signature: str | None = None,
    reserve: Callable[[int], None] = lambda nbytes: None,
) -> dict[str, Any]:
    """`files` has the model's external data, by name. A flatbuffer's own identifier wins over `stated`.

    `reserve` is told of the bytes that are about to be copied, in a format that cannot be read in place.
    """
    media_type = stated if media_type_of(model) == ONNX else media_type_of(model)
    if media_type == TFLITE:
        from tensorops.ops.importers import tflite

        return tflite.definition_of(model, limits, signature)
    require_no_signature(signature)
    if media_type == TOSA:
        from tensorops.ops.importers import tosa

        return tosa.definition_of(model, limits)
    from tensorops.ops.importers import onnx

    return onnx.definition_of(model, files, limits, reserve)
