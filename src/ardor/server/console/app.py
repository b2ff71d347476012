"""Dispatch of console requests to pages, with CSRF checks, error pages and security headers."""

import asyncio
import logging
from collections.abc import Callable

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import Response

from ardor.errors import ArdorError, InvalidArgument, NotFound, Unauthenticated, Unavailable
from ardor.registry.app import Registry
from ardor.server.console import (
    api_reference,
    audit_pages,
    check_page,
    import_page,
    overview_page,
    resource_page,
    review_pages,
    revocation_pages,
    search_page,
    sign_in,
    source_pages,
)
from ardor.server.console.rendering import ASSETS
from ardor.server.console.request import ConsoleRequest
from ardor.server.middleware import replay_body, run_in_thread
from ardor.server.quotas import LARGE_REQUEST_BYTES
from ardor.server.responses import INTERNAL_ERROR_MESSAGE

log = logging.getLogger("ardor")

PageHandler = Callable[[ConsoleRequest], Response]


def _redirect_to_search(request: ConsoleRequest) -> Response:
    return request.create_redirect(request.build_url())


PAGES: dict[str, tuple[PageHandler, PageHandler | None]] = {
    "/": (search_page.show_search, None),
    "/docs": (api_reference.show_api_reference, None),
    "/console": (_redirect_to_search, None),
    "/console/": (_redirect_to_search, None),
    "/console/resource": (resource_page.show_resource, None),
    "/console/overview": (overview_page.show_overview, None),
    "/console/review": (review_pages.show_review_queue, review_pages.submit_review),
    "/console/review/entry": (review_pages.show_review_entry, review_pages.submit_review),
    "/console/sources": (source_pages.show_sources, source_pages.submit_source),
    "/console/source": (source_pages.show_source, source_pages.submit_source),
    "/console/import": (import_page.show_import, import_page.submit_import),
    "/console/revocations": (revocation_pages.show_revocations, revocation_pages.submit_revocation),
    "/console/audit": (audit_pages.show_audit, None),
    "/console/audit/record": (audit_pages.show_audit_record, None),
    "/console/check": (check_page.show_check, check_page.submit_check),
    "/console/sign-in": (sign_in.show_sign_in, sign_in.submit_sign_in),
    "/console/sign-out": (_redirect_to_search, sign_in.submit_sign_out),
    "/console/oidc/start": (sign_in.start_oidc, None),
    "/console/oidc/callback": (sign_in.finish_oidc, None),
}
"""By path: the GET handler and the POST handler. Handlers run in worker threads."""

_QUOTA_PAGES = {
    "/",
    "/docs",
    "/console/resource",
    "/console/check",
    "/console/import",
    "/console/revocations",
}
"""Pages that run in the caller's quota threads. The others can block for long, as on a crawl."""
_READ_ONLY_FORMS = {check_page.submit_check}
"""These change nothing and need no CSRF token, so an expired cookie does not lose their input."""
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ASSET_HEADERS = _SECURITY_HEADERS | {"Cache-Control": "public, max-age=31536000, immutable"}
"""An asset's URL contains a digest, so its content never changes."""


class ConsoleApp:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def handle_request(self, http_request: Request) -> Response:
        """Return the static asset or the page for `http_request`."""
        path = http_request.scope["path"]
        if asset := ASSETS.get(path):
            return Response(asset.content, 200, _ASSET_HEADERS, asset.media_type)
        request = ConsoleRequest(http_request, self._registry)
        try:
            if http_request.method == "POST":
                request.form = await _read_form(http_request)
            if path in _QUOTA_PAGES:
                response = await run_in_thread(http_request, _handle_page, request)
            else:
                response = await run_in_threadpool(_handle_page, request)
        except Unavailable as error:  # the caller's quota refused the request
            request.error = error
            response = request.render_page("error")
        finally:
            await request.form.close()
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        request.cookies.apply_changes(response)
        return response


async def _read_form(http_request: Request) -> FormData:
    """Parse the body, off the event loop if it is large: the parser is pure Python."""
    body: bytes = http_request.scope["body"]

    async def parse_form() -> FormData:
        buffered_request = Request(http_request.scope, replay_body(body, http_request.receive))
        return await buffered_request.form(max_files=1, max_part_size=len(body))

    if len(body) <= LARGE_REQUEST_BYTES:
        return await parse_form()
    return await run_in_thread(http_request, lambda: asyncio.run(parse_form()))


def _handle_page(request: ConsoleRequest) -> Response:
    """Run the page's handler as the session's caller, and convert any error to a page."""
    try:
        request.caller = request.session.load_caller() or request.caller
        return _dispatch_request(request)
    except Unauthenticated:
        sign_in_url = request.build_url("console/sign-in", next=request.relative_url)
        return request.create_redirect(sign_in_url)
    except ArdorError as error:
        request.error = error
    except Exception:
        log.exception("a console page failed")
        request.error = ArdorError(INTERNAL_ERROR_MESSAGE)
    return request.render_page("error")


def _dispatch_request(request: ConsoleRequest) -> Response:
    http_request = request.http_request
    show_page, submit_form = PAGES.get(http_request.scope["path"], (None, None))
    if show_page and http_request.method != "POST":
        return show_page(request)
    if not (show_page and submit_form):
        raise NotFound("the console has no such page")
    fetch_site = http_request.headers.get("sec-fetch-site")
    if submit_form not in _READ_ONLY_FORMS or fetch_site not in (None, "same-origin"):
        request.session.check_csrf_token(request.get_field("csrf"), fetch_site)
    try:
        return submit_form(request)
    except (InvalidArgument, NotFound) as error:
        request.error = error
        try:
            return show_page(request)
        except NotFound:  # the page's subject was removed; `error` explains the failed action
            raise error from None
