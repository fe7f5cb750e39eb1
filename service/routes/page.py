"""The pages for a browser: the comparison at `/`, and Swagger UI at `/docs`. Neither loads anything from elsewhere."""

from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

from tensorops.schemas.errors import NotFound
from tensorops.schemas.messages import quote
from tensorops.service.http.reply import Reply
from tensorops.service.page import SWAGGER_FILES, page

router = APIRouter(include_in_schema=False)


@router.get("/")
async def show_page() -> Response:
    html, headers = page()
    return Reply(html, "text/html; charset=utf-8", headers=headers)


@router.get("/docs")
async def show_docs() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="tensorops",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon.png",
    )


@router.get("/docs/{name}")
async def get_docs_file(name: str) -> Response:
    if name not in SWAGGER_FILES:
        raise NotFound(f"/docs has no file {quote(name)}")
    return FileResponse(str(files("fastapi_offline") / "static" / name))
