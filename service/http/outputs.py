"""Tensors as a reply's body, in any of the formats that carry them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorops.schemas import seeds
from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, Encoded, npy, safetensors
from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import listing, quote
from tensorops.service.http.reply import Reply

FILE_TYPES = (npy.MEDIA_TYPE, safetensors.MEDIA_TYPE)
_HEADERS = {"seed": seeds.HEADER, "version": "x-tensorops-program-version"}


def reply(
    media_type: str, tensors: Sequence[Mapping[str, Any]], fields: Mapping[str, Any], headers: Mapping[str, str]
) -> Reply:
    """An `OutputsReply`. The seed and a program's version are also headers, since a bare file has no place for them."""
    given = {name: value for name, value in fields.items() if value is not None}
    headers = {**headers, **{header: str(given[name]) for name, header in _HEADERS.items() if name in given}}
    return Reply(*encode(media_type, {"outputs": tensors, **given}, tensors), headers=headers)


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
