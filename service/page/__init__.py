"""The page at `/`: one document, which holds its style and script and fetches nothing but the API."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")
"""What `/docs` loads, from the package fastapi-offline."""


class Page(NamedTuple):
    html: bytes
    headers: dict[str, str]


@cache
def page() -> Page:
    html, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    headers = {"content-security-policy": policy, "x-content-type-options": "nosniff", "referrer-policy": "same-origin"}
    return Page(html.encode(), headers)


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
