"""The application factory."""

from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp

import tensorops
from tensorops.schemas.errors import InvalidRequest, MethodNotAllowed, NotFound
from tensorops.schemas.messages import clip, quote
from tensorops.schemas.replies import Problem
from tensorops.service.http.authentication import Authentication
from tensorops.service.http.middleware import RequestMiddleware, refusal
from tensorops.service.pipeline.context import Context
from tensorops.service.routes import (
    catalogue,
    compare,
    compute,
    documenting,
    inference,
    jobs,
    models,
    operating,
    page,
    programs,
    tensors,
)
from tensorops.service.routes.common import known_parameters_only
from tensorops.service.settings import Settings
from tensorops.service.state import Service

_API = (compute, catalogue, compare, programs, tensors, jobs, inference, models)
_DIRECT = (
    *(compute.run_op, compute.run_graph, programs.run_program, inference.infer, inference.infer_version),
    *(tensors.patch_tensor, tensors.patch_tensors),
)
_COMPUTING = (
    *(compute.run_op, compute.run_graph, programs.run_program, programs.diff_program),
    *(compare.compare_dialects, compare.translate_op),
    *(inference.infer, inference.infer_version, models.repository_index),
)
"""The routes besides GET that a key may use without the role `write`. A call that would store is refused later."""


class _Api(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Without the outermost layer, which would answer any exception with a plain 500 before ours saw it."""
        stack = super().build_middleware_stack()
        return stack.app if isinstance(stack, ServerErrorMiddleware) else stack

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            description = super().openapi()
            components = description.setdefault("components", {})
            components.setdefault("schemas", {}).update(documenting.components())
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            description["security"] = [{}, {"key": []}]
        return super().openapi()


def create_app(settings: Settings | None = None) -> RequestMiddleware:
    service = Service(settings or Settings())
    api = _Api(
        title="tensorops",
        summary="Exact, fast tensor ops over HTTP, with no model to deploy.",
        version=tensorops.__version__,
        docs_url=None,  # FastAPI's own loads its script from a CDN.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # Our middleware traces every route alike.
        redirect_slashes=False,
        lifespan=lambda _: service.running(),
        responses=documenting.refusals(Problem, "application/problem+json"),
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
        generate_unique_id_function=lambda route: route.name,
    )
    for module in _API:
        api.include_router(module.router, dependencies=[Depends(_require_role), Depends(known_parameters_only)])
    api.include_router(operating.router)
    api.include_router(page.router)
    routes = [route for module in _API for route in module.router.routes]
    direct = [route for route in routes if isinstance(route, APIRoute) and route.endpoint in _DIRECT]
    api.state.service = service
    return RequestMiddleware(
        api, direct, Authentication(service.settings, service.keys), service.telemetry, partial(Context, service)
    )


async def _require_role(request: Request) -> None:
    if request.scope["method"] != "GET" and request.scope["endpoint"] not in _COMPUTING:
        Context.of(request).caller.require_write()


async def _refuse(request: Request, error: Exception) -> Response:
    """FastAPI's and Starlette's own refusals, in our form. Their defaults would echo the input."""
    context, path, headers = Context.of(request), request.scope["path"], {}
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = InvalidRequest(f"the parameter {quote(first['loc'][-1])}: {first['msg'].removeprefix('Value error, ')}")
    elif isinstance(error, HTTPException) and error.status_code == 405:
        headers = {"allow": _allowed_methods(path)}
        error = MethodNotAllowed(f"{quote(path)} does not take {clip(context.method)}; /docs lists the routes")
    elif isinstance(error, HTTPException):
        error = NotFound(f"there is no route {quote(path)}; /docs lists the routes")
    reply = refusal(context, error)
    reply.headers.update(headers)
    return reply


def _allowed_methods(path: str) -> str:
    """Starlette names only those of the first route that has the path. FastAPI's own pages take GET."""
    routes = [route for module in (*_API, operating, page) for route in module.router.routes]
    found = [route for route in routes if isinstance(route, APIRoute) and route.path_regex.match(path)]
    methods = {method for route in found for method in route.methods or ()} or {"GET"}
    return ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
