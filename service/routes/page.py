"""The page that shows a comparison."""

from fastapi import APIRouter, Response

from tensorops.service.http.reply import Reply
from tensorops.service.page import page

router = APIRouter(include_in_schema=False)


@router.get("/")
async def show_page() -> Response:
    html, headers = page()
    return Reply(html, "text/html; charset=utf-8", headers=headers)
