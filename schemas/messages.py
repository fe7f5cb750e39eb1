"""Helpers for error messages. A caller's text is always quoted and truncated."""

import difflib
from collections.abc import Iterable
from functools import cache
from types import TracebackType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tensorops.schemas.errors import InvalidRequest, TensorOpsError

Model = TypeVar("Model", bound=BaseModel)

_LONGEST_QUOTE = 64


def clip(text: object) -> str:
    """Truncates a caller's text, and escapes anything unprintable."""
    text = str(text)
    short = text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    return short if short.isprintable() else ascii(short)[1:-1]


def quote(text: object) -> str:
    return f"'{clip(text)}'"


def quote_path(path: str) -> str:
    """A long one keeps its end, which tells it from the others of its folder."""
    return quote(path if len(path) <= _LONGEST_QUOTE else f"...{path[3 - _LONGEST_QUOTE :]}")


def listing(items: Iterable[object], conjunction: str = "and") -> str:
    """`a`, `a and b`, `a, b and c`. A very long list is cut."""
    words = [str(item) for item in items]
    if len(words) > 16:
        words = [*words[:15], f"{len(words) - 15} more"]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words) or "none"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "did you mean" clause with the closest known names, or "" if none is close."""
    by_folded = {clip(name).lower(): clip(name) for name in known}
    nearest = difflib.get_close_matches(clip(word).lower(), by_folded, n=3)
    return f"; did you mean {listing((by_folded[name] for name in nearest), 'or')}?" if nearest else ""


class about:
    """A context manager that prefixes an error's `detail` with a subject, and its `loc` with a path."""

    __slots__ = ("loc", "subject")

    def __init__(self, subject: str, *loc: str | int) -> None:
        self.subject = subject
        self.loc = loc

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, TensorOpsError):
            raise self.applied_to(error) from None

    def applied_to(self, error: TensorOpsError) -> TensorOpsError:
        return error._within(self.subject, *(clip(key) if isinstance(key, str) else key for key in self.loc))


@cache
def _field_names(model: type[BaseModel]) -> dict[str, None]:
    return {field.alias or name: None for name, field in model.model_fields.items()}


def validate(
    model: type[Model], document: Any, refusal: type[TensorOpsError] = InvalidRequest, *, noun: str = "field"
) -> Model:
    """Validate with pydantic, and turn its first error into one of our errors. Input is never echoed."""
    known = _field_names(model)
    if type(document) is dict and not document.keys() <= known.keys():
        # Caught here because pydantic would build an error for each of a million unknown keys.
        name = next(key for key in document if key not in known)
        hint = suggestion(str(name), known) or f"; the {noun}s here are: {listing(known)}"
        raise InvalidRequest(f"unknown {noun} {quote(name)}{hint}", (clip(name),))
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        first = failure.errors(include_url=False, include_input=False, include_context=False)[0]
    # Our models nest no other models, so a later name in the path is a union member's: no use to a caller.
    loc = (*first["loc"][:1], *(key for key in first["loc"][1:] if isinstance(key, int)))
    if first["type"] == "model_type":
        raise refusal("expected a map of fields", loc)
    if first["type"] == "missing":
        raise refusal(f"the {noun} {quote(loc[-1])} is required", loc)
    reason = first["msg"].removeprefix("Value error, ")
    subject = f"{noun} {quote('.'.join(map(str, loc)))}: " if loc else ""
    raise refusal(f"{subject}{reason[:1].lower()}{reason[1:]}", loc)
