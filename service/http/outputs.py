"""Tensors as a reply's body, in any of the formats that carry them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorops.schemas import seeds
from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, Encoded, npy, safetensors
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import listing, quote
from tensorops.service.http.reply import Reply

FILE_TYPES = (npy.MEDIA_TYPE, safetensors.MEDIA_TYPE)
_VERSION_HEADER = "x-tensorops-program-version"


def reply(
    media_type: str,
    tensors: Sequence[Mapping[str, Any]],
    seed: int | None,
    headers: Mapping[str, str],
    version: int | None,
) -> Reply:
    """An `OutputsReply`. The seed and a program's version are also headers, since a bare file has no place for them."""
    document: dict[str, Any] = {"outputs": tensors}
    if seed is not None:
        document["seed"], headers = seed, {**headers, seeds.HEADER: str(seed)}
    if version is not None:
        document["version"], headers = version, {**headers, _VERSION_HEADER: str(version)}
    return Reply(*encode(media_type, document, tensors), headers=headers)


def encode(media_type: str, document: Any, tensors: Sequence[Mapping[str, Any]]) -> tuple[Encoded, str]:
    """A document, or as a file only the data of the `tensors` in it; and the media type that it came to."""
    if media_type in BY_MEDIA_TYPE:
        return BY_MEDIA_TYPE[media_type].encode(document), media_type
    arrays = {tensor["name"]: tensor["data"] for tensor in tensors if "data" in tensor}
    if not arrays:  # A dry run, or outputs that were stored or asked for in base64.
        return JSON.encode(document), JSON.media_type
    if media_type == safetensors.MEDIA_TYPE:
        return safetensors.encode(arrays), media_type
    if len(arrays) > 1:
        raise InvalidRequest(f"a .npy file cannot hold {listing(map(quote, arrays))}; accept {safetensors.MEDIA_TYPE}")
    return npy.encode(*arrays.values()), media_type
