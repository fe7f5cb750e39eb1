"""The page at `/`: one document, which holds its style and script and fetches nothing but the API."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")
"""What `/docs` loads, from the package fastapi-offline."""

_SCRIPTS = (
    *("common", "api"),
    *("ops", "question", "results", "dialects"),
    *("seeded", "headers", "files", "layers", "details", "plot", "outcome", "models"),
    "address",
)
"""Joined in this order into one script, so they share one scope. The last starts the page."""


class Page(NamedTuple):
    html: bytes
    headers: dict[str, str]


@cache
def page() -> Page:
    html, style = _read("page.html"), _read("page.css")
    script = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    headers = {"content-security-policy": policy, "x-content-type-options": "nosniff", "referrer-policy": "same-origin"}
    return Page(html.encode(), headers)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
