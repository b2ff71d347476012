"""JSON responses, including the specification's error body."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, override

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ardor.catalog.serialization import Json
from ardor.catalog.wire import ErrorBody
from ardor.errors import ArdorError, Unauthenticated, Unavailable

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request is refused."},
    "5XX": {"model": ErrorBody, "description": "Try again later."},
}
INTERNAL_ERROR_MESSAGE = "internal error; the registry's log has the cause"

_ETAG_LENGTH = 32


class JsonResponse(Response):
    media_type = "application/json"

    @override
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def create_cacheable_response(
    request: Request, body: Json, *, is_public: bool = False, media_type: str | None = None
) -> Response:
    """Return `body` with an ETag, or 304 if `request` already has that ETag.

    Set `is_public` if `body` is the same for every caller. Any web origin may then read it.
    """
    response: Response = JsonResponse(body, media_type=media_type)
    etag = f'"{hashlib.sha256(response.body).hexdigest()[:_ETAG_LENGTH]}"'
    if etag in request.headers.get("if-none-match", ""):
        response = Response(status_code=304)
    response.headers["ETag"] = etag
    response.headers["Cache-Control"] = "public, no-cache" if is_public else "private, no-cache"
    if is_public:
        response.headers["Access-Control-Allow-Origin"] = "*"
    return response


def create_error_response(
    status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Return an error body. Unpaired surrogates in `message` are escaped."""
    escaped_message = message.encode(errors="backslashreplace").decode()
    return JsonResponse({"errorCode": code, "message": escaped_message}, status, headers)


def convert_error_to_response(error: ArdorError) -> Response:
    """Return the response for `error`, with `Retry-After` or `WWW-Authenticate` if they apply."""
    headers = {}
    if isinstance(error, Unavailable):
        headers["Retry-After"] = str(max(math.ceil(error.retry_after), 1))
    if isinstance(error, Unauthenticated):
        headers["WWW-Authenticate"] = "Bearer"
    return create_error_response(error.status, error.code, str(error), headers)
