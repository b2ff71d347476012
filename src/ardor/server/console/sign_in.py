"""Pages for signing in with a token or through the identity provider, and for signing out."""

import hmac
import re
import secrets
from typing import TYPE_CHECKING

from anyio import from_thread
from starlette.responses import Response

from ardor.errors import ArdorError, InvalidArgument, NotFound, Unauthenticated, format_truncated
from ardor.registry.services.tokens import hash_token
from ardor.server.auth.authenticator import is_jwt
from ardor.server.console.request import ConsoleRequest

if TYPE_CHECKING:
    from ardor.server.auth.oidc import OidcProvider

_ATTEMPT_TTL_SECONDS = 600
_CONSOLE_PAGE_PATTERN = re.compile(r"(docs|console/(?!sign-|oidc/)[a-z/]+)?(\?[!-~]{0,2000})?")


def show_sign_in(request: ConsoleRequest, next_page: str = "") -> Response:
    """Show the form, which leads to `next_page` or else to the parameter `next`."""
    provider = request.authenticator.provider
    return request.render_page(
        "sign_in",
        has_oidc=bool(provider and provider.settings.client_id),
        next_page=next_page or _get_next_page(request),
    )


def submit_sign_in(request: ConsoleRequest) -> Response:
    """Start a session for the form's admin token, API token or JWT."""
    token, provider = request.get_field("token").strip(), request.authenticator.provider
    digest = hash_token(token)
    if caller := request.authenticator.authenticate_digest(digest):
        request.session.start_token_session(caller, digest)
    elif provider and is_jwt(token):
        try:
            claims = from_thread.run(provider.verify_bearer_token, token)
            request.session.start_oidc_session(provider, claims)
        except Unauthenticated as error:  # shown in the form, rather than causing a redirect
            raise InvalidArgument(str(error)) from None
    else:
        raise InvalidArgument("the token is unknown, expired or revoked")
    return _redirect_after_sign_in(request, _get_next_page(request))


def submit_sign_out(request: ConsoleRequest) -> Response:
    request.session.end_session()
    return request.create_redirect(request.build_url("console/sign-in"), "You have signed out.")


def start_oidc(request: ConsoleRequest) -> Response:
    """Redirect to the identity provider, and store the attempt's secrets in a cookie."""
    attempt = {name: secrets.token_urlsafe(32) for name in ("state", "nonce", "verifier")}
    provider, redirect_uri = _require_provider(request), _get_redirect_uri(request)
    url = from_thread.run(lambda: provider.build_sign_in_url(redirect_uri, **attempt))
    attempt["next"] = _get_next_page(request)
    request.cookies.set_value("attempt", attempt, _ATTEMPT_TTL_SECONDS)
    return request.create_redirect(url)


def finish_oidc(request: ConsoleRequest) -> Response:
    """Redeem the authorization code, if `state` matches this browser's attempt."""
    provider, attempt = _require_provider(request), request.cookies.pop_value("attempt")
    state, code = request.get_param("state"), request.get_param("code")
    try:
        if not attempt or not hmac.compare_digest(attempt["state"].encode(), state.encode()):
            raise InvalidArgument("this sign-in expired or began in another browser; start again")
        if not code:
            cause = format_truncated(request.get_param("error"))
            if description := request.get_param("error_description"):
                cause += f", {format_truncated(description)}"
            raise InvalidArgument(f"the identity provider refused the sign-in: {cause}")
        claims = from_thread.run(
            provider.redeem_code,
            code,
            _get_redirect_uri(request),
            attempt["nonce"],
            attempt["verifier"],
        )
        request.session.start_oidc_session(provider, claims)
    except ArdorError as error:
        request.error = InvalidArgument(str(error))
        return show_sign_in(request, attempt["next"] if attempt else "")
    return _redirect_after_sign_in(request, attempt["next"])


def _require_provider(request: ConsoleRequest) -> OidcProvider:
    provider = request.authenticator.provider
    if not (provider and provider.settings.client_id):
        raise NotFound("single sign-on is not configured; set oidc.client_id")
    return provider


def _get_redirect_uri(request: ConsoleRequest) -> str:
    return f"{request.base_url}console/oidc/callback"


def _get_next_page(request: ConsoleRequest) -> str:
    """Return the parameter `next` if it is a console page, which prevents an open redirect."""
    next_page = request.get_param("next")
    return next_page if _CONSOLE_PAGE_PATTERN.fullmatch(next_page) else ""


def _redirect_after_sign_in(request: ConsoleRequest, next_page: str) -> Response:
    """Redirect to `next_page`, or else to the first page that the new caller may open."""
    request.caller = request.session.load_caller() or request.caller
    first_link = next(link for links in request.navigation.values() for link in links)
    return request.create_redirect(request.build_url(next_page or first_link.path))
