"""What the ordinary routes share."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, Query, Request
from pydantic import BaseModel

from tensorops.schemas.errors import InvalidRequest
from tensorops.schemas.messages import listing, quote, suggestion
from tensorops.service.http import formats
from tensorops.service.http.reply import Reply
from tensorops.service.pipeline.context import Context


async def _context(request: Request) -> Context:
    return Context.of(request)


CurrentContext = Annotated[Context, Depends(_context)]
After = Annotated[str, Query(description="The `next` of the page before")]
Prefix = Annotated[str, Query(max_length=128, description="Only names that start with this")]
PageSize = Annotated[int, Query(ge=1, le=1000)]


async def known_parameters_only(request: Request) -> None:
    """A mistyped `?dryrun=true` must not run the call."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name not in known:
            hint = suggestion(name, known) or f"; this route has {listing(known)}"
            raise InvalidRequest(f"unknown query parameter {quote(name)}{hint}")


async def unconditional(context: CurrentContext) -> None:
    """A precondition that a route cannot honour must not be ignored."""
    if context.headers.keys() & {b"if-match", b"if-none-match"}:
        raise InvalidRequest(
            "this route takes no If-Match or If-None-Match; only resident tensors and programs have versions"
        )


UNCONDITIONAL = [Depends(unconditional)]


def answer(context: Context, document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    """A reply in JSON or msgpack, whichever the caller wants."""
    codec = formats.reply_codec(context)
    plain = document.model_dump(mode="json") if isinstance(document, BaseModel) else document
    return Reply(codec.encode(plain), codec.media_type, status, headers)
