"""If-Match and If-None-Match on a resident tensor, or on a program's current version (RFC 9110, section 13.1)."""

import re
from typing import NamedTuple, Protocol

from tensorops.schemas.errors import VersionMismatch
from tensorops.schemas.messages import quote
from tensorops.service.pipeline.context import Context

_MEMBER = re.compile(r'(?:"[^"]*"|[^,])+')  # A comma within quotes does not end a tag.


class Versioned(Protocol):
    @property
    def version(self) -> int: ...


class Conditions(NamedTuple):
    """Each header's list of tags, or `None` if it was not sent. An empty list matches nothing."""

    match: list[str] | None
    none_match: list[str] | None

    @classmethod
    def of(cls, context: Context) -> "Conditions":
        return cls(_tags(context.headers.get(b"if-match")), _tags(context.headers.get(b"if-none-match")))

    @property
    def are_given(self) -> bool:
        return self.match is not None or self.none_match is not None

    def require(self, name: str, current: Versioned | None) -> None:
        """Before a change."""
        self.require_match(name, current)
        if current and self.is_unchanged(current):
            raise VersionMismatch(f"If-None-Match does not hold: {quote(name)} exists, at version {current.version}")

    def require_match(self, name: str, current: Versioned | None) -> None:
        if self.match is not None and not (current and any(_names(tag, current) for tag in self.match)):
            found = f"is at version {current.version}" if current else "does not exist"
            raise VersionMismatch(f"If-Match does not hold: {quote(name)} {found}")

    def is_unchanged(self, current: Versioned) -> bool:
        return any(_names(tag.removeprefix("W/"), current) for tag in self.none_match or ())


def _tags(header: bytes | None) -> list[str] | None:
    return None if header is None else [tag.strip(" \t") for tag in _MEMBER.findall(header.decode("latin-1"))]


def _names(tag: str, current: Versioned) -> bool:
    return tag == "*" or tag.strip('"') == str(current.version)
