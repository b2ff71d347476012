"""Assembly of the ASGI application that serves every interface of one registry."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from operator import itemgetter
from typing import Any, override
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.telemetry import TelemetryConfig
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Match

from ardor import __version__
from ardor.auth.protected_resource import ProtectedResource
from ardor.config import format_validation_error
from ardor.errors import ArdorError, InvalidArgument
from ardor.extras import require_extra
from ardor.net.addresses import is_loopback
from ardor.registry.app import Registry
from ardor.server.auth.authenticator import Authenticator, Exposure
from ardor.server.console.routes import create_console_routes
from ardor.server.middleware import PROBE_PATHS, RequestMiddleware
from ardor.server.responses import (
    ERROR_RESPONSES,
    INTERNAL_ERROR_MESSAGE,
    convert_error_to_response,
    create_error_response,
)
from ardor.server.routes.admin import create_admin_router
from ardor.server.routes.ard import RAW_BODY_MODELS, create_ard_router, create_client_router
from ardor.server.routes.mcp_and_a2a import create_agent_router
from ardor.server.routes.mcp_registry import add_cors_headers, create_mcp_registry_router
from ardor.server.routes.status import create_metrics_router, create_public_router
from ardor.server.routes.tool_calls import create_tool_call_router

log = logging.getLogger("ardor")


class Application(FastAPI):
    """Adds the security scheme, and the bodies that routes parse themselves, to OpenAPI."""

    @override
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        _, body_schemas = models_json_schema(
            [(model, "validation") for model in RAW_BODY_MODELS],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"] |= body_schemas["$defs"]
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{}, {"token": []}]}


def create_app(registry: Registry) -> FastAPI:
    """Create the application for `registry`, which the caller starts and stops.

    Raise `InvalidArgument` if the admin token or the OIDC issuer is unsafe.
    """
    authenticator = Authenticator(registry, Exposure(registry.settings))

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await registry.federation.aclose()

    app = Application(
        title="Ardor",
        summary="An Agentic Resource Discovery registry.",
        version=__version__,
        lifespan=manage_lifespan,
        docs_url=None,  # FastAPI's pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        responses=ERROR_RESPONSES,
        telemetry=_configure_telemetry(registry),
    )
    for create_router in (
        create_ard_router,
        create_client_router,
        create_tool_call_router,
        create_public_router,
        create_agent_router,
        create_mcp_registry_router,
        create_admin_router,
        create_metrics_router,
    ):
        app.include_router(create_router(registry))
    app.router.routes += create_console_routes(registry)
    for error_type in (ArdorError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(RequestMiddleware, registry, authenticator)
    app.add_middleware(add_cors_headers)
    if oidc := registry.settings.oidc:
        resource = ProtectedResource(oidc, registry.settings.server.name, itemgetter("base_url"))
        app.router.routes += resource.create_routes()
        app.add_middleware(resource.add_challenge)
    return app


def _configure_telemetry(registry: Registry) -> TelemetryConfig:
    """Disable FastAPI's instrumentation, except for traces if `telemetry.otlp_endpoint` is set."""
    config = TelemetryConfig(
        tracing=False, metrics=False, logs=False, operation_spans=False, auto_configure=False
    )
    if (endpoint := registry.settings.telemetry.otlp_endpoint) is None:
        return config
    if registry.settings.fetch.offline and not is_loopback(urlsplit(endpoint).hostname or ""):
        log.warning("Offline, so no traces go to telemetry.otlp_endpoint")
        return config
    require_extra("telemetry", "telemetry.otlp_endpoint")
    from ardor.server.tracing import create_tracer_provider

    return config | {
        "tracing": True,
        "tracer_provider": create_tracer_provider(endpoint, registry.recorder),
        "exclude": lambda scope: scope["path"] in (*PROBE_PATHS, "/metrics"),
    }


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = InvalidArgument(format_validation_error(error))
    if isinstance(error, ArdorError):
        return convert_error_to_response(error)
    if isinstance(error, HTTPException):
        status = error.status_code
        code = InvalidArgument.code if status == 400 else HTTPStatus(status).name
        headers = {"Allow": _format_allowed_methods(request)} if status == 405 else error.headers
        return create_error_response(status, code, error.detail, headers)
    return convert_error_to_response(ArdorError(INTERNAL_ERROR_MESSAGE))


def _format_allowed_methods(request: Request) -> str:
    """List the methods of every route with the request's path. Starlette lists only the first."""
    methods = {
        method
        for method in ("GET", "POST", "PUT", "DELETE")
        for route in request.app.router.routes
        if route.matches({**request.scope, "method": method})[0] == Match.FULL
    }
    return ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
