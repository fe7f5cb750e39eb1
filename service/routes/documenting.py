"""Describing in OpenAPI the bodies that routes read for themselves."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

_REFERENCE = "#/components/schemas/{model}"
_BINARY = {"schema": {"type": "string", "format": "binary"}}

_mentioned: dict[type, None] = {}


def _content(model: type, *binary_types: str, **json_extras: Any) -> dict[str, Any]:
    _mentioned[model] = None
    described = {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}
    binary = dict.fromkeys(binary_types, _BINARY)
    return {"application/json": {**described, **json_extras}, "application/msgpack": described, **binary}


def takes(model: type, examples: Mapping[str, Any], *binary_types: str) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    named = {summary: {"value": value} for summary, value in examples.items()}
    return {"requestBody": {"required": True, "content": _content(model, *binary_types, examples=named)}}


def gives(model: type, *binary_types: str, status: int = 200) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    return {status: {"description": model.__doc__ or "Done.", "content": _content(model, *binary_types)}}


def refusals(model: type, media_type: str) -> dict[int | str, dict[str, Any]]:
    content = {media_type: _content(model)["application/json"]}
    return {
        "4XX": {"description": "Refused.", "content": content},
        "5XX": {"description": "Failed.", "content": content},
    }


def components() -> dict[str, Any]:
    """The schemas of every model that a route has mentioned."""
    _, schemas = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in _mentioned], ref_template=_REFERENCE
    )
    return dict(schemas["$defs"])
