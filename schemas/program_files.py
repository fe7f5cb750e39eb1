"""Reading a program from disk: a model with the external data that it names, or a definition in JSON."""

import os
from pathlib import Path
from typing import NamedTuple

from tensorops.schemas.codecs import JSON, Buffer
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import quote
from tensorops.schemas.onnx_files import external_files

ONNX, TFLITE, TOSA = "application/x-onnx", "application/x-tflite", "application/x-tosa"

_BY_FLATBUFFER_IDENTIFIER = {b"TFL3": TFLITE, b"TOSA": TOSA}
_BY_SUFFIX = {".tflite": TFLITE, ".tosa": TOSA}  # so that a damaged one is named as such
_IR_VERSION_TAG = b"\x08"  # how protobuf begins the first field of an ONNX model


class ProgramFile(NamedTuple):
    media_type: str
    content: bytes
    external: dict[str, bytes]
    """Each file of external data, under the name that the model gives it."""


def media_type_of(model: Buffer) -> str:
    return _BY_FLATBUFFER_IDENTIFIER.get(bytes(model[4:8]), ONNX)


def looks_like_a_model(content: Buffer) -> bool:
    return media_type_of(content) != ONNX or content[:1] == _IR_VERSION_TAG


def describe(path: Path, content: Buffer) -> tuple[str, dict[str, Path]]:
    """A file's media type, and where its external data is."""
    if (media_type := _BY_SUFFIX.get(path.suffix.lower()) or media_type_of(content)) != ONNX:
        return media_type, {}
    if not (looks_like_a_model(content) or path.suffix.lower() == ".onnx"):
        return JSON.media_type, {}
    return ONNX, {name: _beside(path, name) for name in external_files(content)}


def read(path: str | os.PathLike[str]) -> ProgramFile:
    media_type, external = describe(Path(path), content := Path(path).read_bytes())
    return ProgramFile(media_type, content, {name: file.read_bytes() for name, file in external.items()})


def _beside(model: Path, name: str) -> Path:
    """A model may come from anyone, so it cannot have files read, and sent, from outside its folder.

    Links within the folder are followed, since a download cache is made of them.
    """
    if not name or "\0" in name or Path(name).anchor or ".." in Path(name).parts:
        raise InvalidRequest(f"the model names external data outside its own folder, {quote(name)}")
    if not (file := model.parent / name).is_file():
        raise InvalidRequest(f"the model keeps data in the file {quote(name)}, which is not beside it")
    return file
