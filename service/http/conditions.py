"""If-Match and If-None-Match on a resident tensor (RFC 9110, section 13.1)."""

import re
from typing import NamedTuple

from tensorops.schemas.codecs import BY_MEDIA_TYPE, JSON, MSGPACK
from tensorops.schemas.errors import VersionMismatch
from tensorops.schemas.messages import quote
from tensorops.service.http.context import Exchange
from tensorops.service.http.outputs import FILE_TYPES
from tensorops.service.store.tensors import Resident

_FORMATS = (JSON.media_type, MSGPACK.media_type, *FILE_TYPES)
_MEMBER = re.compile(r'(?:"[^"]*"|[^,])+')  # A comma within quotes does not end a tag.


class Conditions(NamedTuple):
    """Each header's list of tags, or `None` if it was not sent. An empty list matches nothing."""

    match: list[str] | None
    none_match: list[str] | None

    @classmethod
    def of(cls, exchange: Exchange) -> "Conditions":
        return cls(_tags(exchange.headers.get(b"if-match")), _tags(exchange.headers.get(b"if-none-match")))

    @property
    def are_given(self) -> bool:
        return self.match is not None or self.none_match is not None

    def require(self, name: str, current: Resident | None) -> None:
        """Before a change."""
        self.require_match(name, current)
        if current and any(_names(tag.removeprefix("W/"), current) for tag in self.none_match or ()):
            raise VersionMismatch(f"If-None-Match does not hold: {quote(name)} exists, at version {current.version}")

    def require_match(self, name: str, current: Resident | None) -> None:
        if self.match is not None and not (current and any(_names(tag, current) for tag in self.match)):
            found = f"is at version {current.version}" if current else "does not exist"
            raise VersionMismatch(f"If-Match does not hold: {quote(name)} {found}")

    def is_cached(self, etag: str) -> bool:
        """For a GET: whether the caller has this very representation."""
        return any(tag == "*" or tag.removeprefix("W/").strip('"') == etag.strip('"') for tag in self.none_match or ())


def etag_of(resident: Resident, media_type: str) -> str:
    """Each format needs a tag of its own. Leading zeros give it one that still reads as the version."""
    codec = BY_MEDIA_TYPE.get(media_type)  # msgpack goes by several names
    zeros = "0" * _FORMATS.index(codec.media_type if codec else media_type)
    return f'"{zeros}{resident.version}"'


def _tags(header: bytes | None) -> list[str] | None:
    return None if header is None else [tag.strip(" \t") for tag in _MEMBER.findall(header.decode("latin-1"))]


def _names(tag: str, current: Resident) -> bool:
    """Whether a tag is of this version, in any format."""
    return tag == "*" or tag.strip('"').lstrip("0") == str(current.version)
