"""Choosing the format of a body and of its reply."""

from collections.abc import Collection
from functools import lru_cache

from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, Codec
from tensorops.schemas.errors import UnsupportedMediaType
from tensorops.schemas.messages import listing, quote
from tensorops.service.http.context import RequestContext

# No type at all, and what curl and a browser's fetch send when they are not told one.
_UNLABELLED = frozenset({"", "application/x-www-form-urlencoded", "text/plain"})
_DOCUMENTS = tuple(BY_MEDIA_TYPE)


def body_type(context: RequestContext, *others: str) -> str:
    """The request's media type, which must be JSON, msgpack or one of `others`."""
    return _body_type(context.headers.get(b"content-type", b""), others)


def reply_type(context: RequestContext, *others: str) -> str:
    """What `Accept` likes best of JSON, msgpack and `others`; or else the request's own format."""
    return _reply_type(context.headers.get(b"accept", b""), context.headers.get(b"content-type", b""), others)


def reply_codec(context: RequestContext) -> Codec:
    return BY_MEDIA_TYPE[reply_type(context)]


def _bare(header: str) -> str:
    return header.partition(";")[0].strip().lower()


@lru_cache(64)
def _body_type(header: bytes, others: Collection[str]) -> str:
    media_type = _bare(header.decode("latin-1"))
    if media_type in _UNLABELLED:
        return JSON.media_type
    if media_type not in BY_MEDIA_TYPE and media_type not in others:
        known = listing(["application/json", "application/msgpack", *others], "or")
        raise UnsupportedMediaType(f"this route does not read {quote(media_type)}; send {known}")
    return media_type


@lru_cache(64)
def _reply_type(accept: bytes, content_type: bytes, others: Collection[str]) -> str:
    own = BY_MEDIA_TYPE.get(_bare(content_type.decode("latin-1")), JSON).media_type
    liking = {_bare(entry): _quality(entry) for entry in accept.decode("latin-1").split(",")}
    anything = liking.get("application/*", liking.get("*/*", 0))
    # At equal quality, a type that is named beats a wildcard, and the first named beats the later ones.
    offered = [*(name for name in liking if name in _DOCUMENTS or name in others), own, *_DOCUMENTS]
    best = max(offered, key=lambda name: liking.get(name, anything))
    return best if liking.get(best, anything) > 0 else own


def _quality(entry: str) -> float:
    try:
        return float(entry.replace(" ", "").lower().partition(";q=")[2].partition(";")[0] or 1)
    except ValueError:
        return 1
