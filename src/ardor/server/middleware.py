"""Steps that precede every route: Host check, authentication, rate limit, quota and body limits."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ardor.catalog.serialization import estimate_value_count
from ardor.config import Limits
from ardor.errors import ArdorError, InvalidArgument, Unauthenticated, Unavailable
from ardor.policy.authorization import Caller, has_role
from ardor.registry.app import Registry
from ardor.registry.services.search import Runner
from ardor.server.auth.authenticator import Authenticator, Exposure, is_proxied_request
from ardor.server.console.session import read_claimed_caller
from ardor.server.quotas import LARGE_REQUEST_BYTES, Permit, Priority, QuotaPool, RequestRateLimiter
from ardor.server.responses import convert_error_to_response

PROBE_PATHS = ("/healthz", "/readyz")

_MANAGEMENT_PATHS = ("/admin", "/console", "/metrics")
_REVOCATION_PATHS = ("/admin/revocations", "/admin/tokens", "/console/revocations")
_EXEMPT_PATHS = ("/metrics", "/console/sign-in", "/console/oidc/", "/console/static/")
_SUBMISSIONS_PATH = "/admin/submissions"
_BODY_TIMEOUT_SECONDS = 30
_MAX_NON_FILTER_VALUES = 1000
"""JSON values that a request may contain in addition to `limits.filter_values`."""
_MAX_ADMIN_VALUES = 10_000
_JSON_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class RequestMiddleware:
    """Sets `authenticator`, `caller`, `base_url`, `body` and `permit` in the ASGI scope."""

    def __init__(self, app: ASGIApp, registry: Registry, authenticator: Authenticator) -> None:
        settings = registry.settings
        proxied_exposure = Exposure(settings, is_proxied=True)
        self._app = app
        self._direct_authenticator = authenticator
        self._proxied_authenticator = authenticator.copy_with_exposure(proxied_exposure)
        self._limits = settings.limits
        self._quotas = QuotaPool(settings.server, registry.metrics.shed_requests.add_amount)
        rate = proxied_exposure.requests_per_minute
        self._rate_limiter = RequestRateLimiter(rate) if rate else None
        self._metrics, self._secret = registry.metrics, registry.secret

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBE_PATHS:
            return await self._app(scope, receive, send)

        has_response_started = False

        async def send_message(message: Message) -> None:
            nonlocal has_response_started
            if message["type"] == "http.response.start":
                has_response_started = True
                self._metrics.count_response(message["status"])
            await send(message)

        try:
            await self._handle_request(scope, receive, send_message)
        except asyncio.CancelledError:  # the shutdown timeout expired, and uvicorn would send 500
            if has_response_started:
                raise
            response = convert_error_to_response(Unavailable("the registry is shutting down"))
            await response(scope, receive, send_message)
        except Exception:  # the outer error middleware sends the response
            self._metrics.count_response(500)
            raise

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        try:
            permit = scope["permit"] = await self._identify_caller(scope, headers)
        except ArdorError as error:
            return await convert_error_to_response(error)(scope, receive, send)
        with permit:
            try:
                scope["body"] = await self._read_body(scope, receive, headers, permit)
                await permit.start_request()
            except ArdorError as error:
                return await convert_error_to_response(error)(scope, receive, send)
            await self._app(scope, replay_body(scope["body"], receive), send)

    async def _identify_caller(self, scope: Scope, headers: dict[bytes, str]) -> Permit:
        """Authenticate the request, apply the rate limit, and return a permit for its quota."""
        is_proxied = is_proxied_request(headers, scope["http_version"])
        authenticator = self._proxied_authenticator if is_proxied else self._direct_authenticator
        exposure, path = authenticator.exposure, scope["path"]
        scope["base_url"] = exposure.get_base_url(scope["scheme"], headers.get(b"host", ""))
        scope["authenticator"] = authenticator
        caller = anonymous_caller = authenticator.anonymous_caller
        try:
            authorization = headers.get(b"authorization", "")
            caller = scope["caller"] = await authenticator.authenticate_header(authorization, path)
            if b"cookie" in headers and (path == "/" or path.startswith("/console")):
                caller = read_claimed_caller(Request(scope), self._secret) or caller
        finally:  # an invalid credential counts against the client's address
            caller_key = (scope["client"] or ("",))[0] if caller is anonymous_caller else caller.id
            priority = _get_priority(path, caller)
            if self._rate_limiter and exposure.requests_per_minute:
                self._rate_limiter.charge_request((caller_key, priority is Priority.REVOCATION))
        if caller is anonymous_caller and path.startswith("/admin"):
            raise Unauthenticated("the admin API needs a token: set ARDOR_TOKEN")
        return self._quotas.create_permit(caller_key, priority)

    async def _read_body(
        self, scope: Scope, receive: Receive, headers: dict[bytes, str], permit: Permit
    ) -> bytes:
        """Read the body once the caller has a slot, so that waiting requests hold little memory."""
        declared_bytes = int(headers.get(b"content-length", 0))
        size_bytes = declared_bytes + len(scope["query_string"])
        if size_bytes > LARGE_REQUEST_BYTES or b"transfer-encoding" in headers:
            await permit.acquire_large_slot()
        elif scope["path"].startswith(_MANAGEMENT_PATHS):
            await permit.acquire_management_slot()
        max_bytes = self._limits.request_bytes
        if scope["path"].startswith(_SUBMISSIONS_PATH) and has_role(scope["caller"], "publisher"):
            max_bytes += self._limits.artifact_bytes * 4 // 3  # one attachment, in base64
        body = await _receive_body(receive, declared_bytes, max_bytes)
        if len(body) > LARGE_REQUEST_BYTES:
            permit.charge_parsing(len(body))
        return body


async def _get_caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


CurrentCaller = Annotated[Caller, Depends(_get_caller)]
"""A route parameter that receives the request's caller."""


async def run_in_thread[**P, T](
    request: Request, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call `function` in a worker thread, within the quota of the request's caller."""
    permit: Permit = request.scope["permit"]
    return await permit.run_in_thread(partial(function, *args, **kwargs))


def get_search_runner(scope: Scope) -> Runner | None:
    """Return the runner for a search: the caller's threads if the request is large, else None."""
    return scope["permit"].run_in_thread if len(scope["body"]) > LARGE_REQUEST_BYTES else None


def replay_body(body: bytes, receive: Receive) -> Receive:
    """Return an ASGI receive function that yields `body`, then delegates to `receive`."""
    pending_messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_message() -> Message:
        return pending_messages.pop() if pending_messages else await receive()

    return receive_message


def check_value_count(scope: Scope, limits: Limits) -> None:
    """Raise `InvalidArgument` if the JSON body in `scope` contains too many values.

    Validation runs on the event loop, so such a body would block all other requests.
    """
    body: bytes = scope["body"]
    if b"\0" in body:  # `json.loads` accepts UTF-16, for which the estimate is wrong
        raise InvalidArgument("the request body is not UTF-8 JSON")
    is_admin = scope["path"].startswith("/admin/")
    max_count = _MAX_ADMIN_VALUES if is_admin else limits.filter_values + _MAX_NON_FILTER_VALUES
    if estimate_value_count(body) >= max_count:
        body_without_strings = _JSON_STRING_PATTERN.sub(b"", body, count=2 * max_count)
        if estimate_value_count(body_without_strings) >= max_count:
            hint = "" if is_admin else f" (limits.filter_values is {limits.filter_values:,})"
            raise InvalidArgument(f"the JSON body contains over {max_count:,} values{hint}")


async def _receive_body(receive: Receive, declared_bytes: int, max_bytes: int) -> bytes:
    body, has_more = bytearray(), True
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            while has_more and max(len(body), declared_bytes) <= max_bytes:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise InvalidArgument("the client disconnected before sending the whole body")
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
    except TimeoutError:
        raise InvalidArgument(
            f"the request body did not arrive within {_BODY_TIMEOUT_SECONDS} s"
        ) from None
    if has_more or len(body) > max_bytes:
        raise InvalidArgument(f"the request body exceeds limits.request_bytes ({max_bytes:,})")
    return bytes(body)


def _get_priority(path: str, caller: Caller) -> Priority:
    if path.startswith(_REVOCATION_PATHS) and has_role(caller, "curator"):
        return Priority.REVOCATION
    return Priority.EXEMPT if path.startswith(_EXEMPT_PATHS) else Priority.NORMAL
