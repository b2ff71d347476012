"""Console sessions and CSRF tokens, kept in signed cookies that every replica accepts.

- The cookie contains a token's digest or a JWT's subject, name and roles, never a credential.
  The JWT's groups may exceed a cookie's size, so the event that starts the session holds them.
- The caller is resolved again on every request, so revoking a token ends its sessions.
- The signing key is in the database, so a signature alone grants nothing. A cookie is valid only
  between the audit events that start and end the session with its fingerprint. The key therefore
  cannot forge or extend a session, and signing out invalidates every copy of the cookie.
- Only the console reads the cookie. The API ignores it.
"""

import hashlib
import hmac
import json
import secrets
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from itsdangerous import BadData, URLSafeSerializer
from starlette.requests import Request
from starlette.responses import Response

from ardor.auth.claims import create_caller, read_caller
from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument, PermissionDenied, Unauthenticated
from ardor.policy.authorization import Caller
from ardor.registry.services.console_sessions import SessionStore
from ardor.registry.services.tokens import hash_token
from ardor.server.auth.authenticator import Authenticator

if TYPE_CHECKING:
    from ardor.server.auth.oidc import OidcProvider

_SESSION_TTL_SECONDS = 8 * 3600
_BROWSER_ID_TTL_SECONDS = 30 * 86_400
_MAX_COOKIE_BYTES = 4000  # browsers silently drop a larger cookie
_REGISTRY_ID_LENGTH = 6


class SignedCookies:
    """The signed, `HttpOnly` cookies of one request, and the changes to send in its response."""

    def __init__(self, request: Request, secret: bytes) -> None:
        base_url = urlsplit(request.scope["base_url"])
        self._key = hmac.digest(secret, b"console", "sha256")
        self._received = request.cookies
        self._path, self._is_secure = base_url.path, base_url.scheme == "https"
        secure_prefix = "__Host-" if self._path == "/" else "__Secure-"
        # Browsers share cookies between ports, so two registries on one host need distinct names.
        registry_id = self.compute_mac("name")[:_REGISTRY_ID_LENGTH]
        self._prefix = f"{secure_prefix if self._is_secure else ''}ardor-{registry_id}-"
        self._changes: dict[str, tuple[str, int]] = {}

    def compute_mac(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()

    def get_value(self, name: str) -> Any:
        """Return the value of the cookie `name`, or None if it is absent, modified or expired."""
        signed_value = self._received.get(self._prefix + name, "")
        try:
            expires_at, value = self._create_serializer(name).loads(signed_value)
        except BadData:
            return None
        return value if time.time() < expires_at else None

    def pop_value(self, name: str) -> Any:
        """Return the value of the cookie `name` as `get_value` does, and delete the cookie."""
        if self._prefix + name in self._received:
            self.delete_value(name)
        return self.get_value(name)

    def set_value(self, name: str, value: Any, ttl_seconds: float) -> None:
        """Set the cookie `name`. Raise `InvalidArgument` if `value` does not fit in a cookie."""
        signed_value = self._create_serializer(name).dumps([time.time() + ttl_seconds, value])
        if len(signed_value) > _MAX_COOKIE_BYTES:
            raise InvalidArgument(f"the {name} cookie exceeds {_MAX_COOKIE_BYTES:,} bytes")
        self._changes[name] = signed_value, int(ttl_seconds)

    def delete_value(self, name: str) -> None:
        self._changes[name] = "", 0

    def apply_changes(self, response: Response) -> None:
        """Add a `Set-Cookie` header to `response` for each cookie that was set or deleted."""
        for name, (signed_value, ttl_seconds) in self._changes.items():
            response.set_cookie(
                self._prefix + name,
                signed_value,
                max_age=ttl_seconds,
                path=self._path,
                secure=self._is_secure,
                httponly=True,
                samesite="lax",  # needed for shared links and the identity provider's redirect
            )

    def _create_serializer(self, name: str) -> URLSafeSerializer:
        return URLSafeSerializer(self._key, name, signer_kwargs={"digest_method": hashlib.sha256})


class ConsoleSession:
    """The sign-in state of one request's browser."""

    def __init__(
        self, cookies: SignedCookies, authenticator: Authenticator, store: SessionStore
    ) -> None:
        self._cookies, self._authenticator, self._store = cookies, authenticator, store
        self._data: Json = cookies.get_value("session") or {}
        self._browser_id: str | None = cookies.get_value("browser")

    def load_caller(self) -> Caller | None:
        """Return the session's caller, or None unless the database records it as active."""
        caller = _resolve_caller(self._data, self._authenticator)
        if caller is None:
            return None
        groups = self._store.load_groups(_compute_fingerprint(self._data), self._data["act"])
        if groups is None:
            return None
        if "digest" not in self._data and (provider := self._authenticator.provider):
            return create_caller(provider.settings, caller.id, caller.name, groups)
        return caller

    def start_token_session(self, caller: Caller, digest: str) -> None:
        """Start a session for `caller`, whose token has `digest`."""
        self._start_session(caller, {"digest": digest}, _SESSION_TTL_SECONDS)

    def start_oidc_session(self, provider: OidcProvider, claims: Json) -> None:
        """Start a session for a JWT's verified `claims`, which expires no later than the JWT.

        Raise `Unauthenticated` if the JWT has expired.
        """
        ttl_seconds = min(claims["exp"] - time.time(), _SESSION_TTL_SECONDS)
        if ttl_seconds < 1:
            raise Unauthenticated("the JWT has expired; get a new token")
        caller = read_caller(provider.settings, claims)
        issuer, claims_digest = _get_requirements(provider)
        data = {
            "issuer": issuer,
            "required": claims_digest,
            "caller": {"id": caller.id, "name": caller.name, "roles": sorted(caller.roles)},
        }
        self._start_session(caller, data, ttl_seconds)

    def end_session(self) -> None:
        """Delete the cookie, and record the end of the session so that copies become invalid."""
        self._cookies.delete_value("session")  # first, in case the database is unavailable
        if caller := self.load_caller():
            self._store.end_session(caller, _compute_fingerprint(self._data))
        self._data = {}

    def get_csrf_token(self) -> str:
        """Return a token that is bound to the session or, before sign-in, to the browser."""
        if not (self._data or self._browser_id):
            self._browser_id = secrets.token_urlsafe(16)
            self._cookies.set_value("browser", self._browser_id, _BROWSER_ID_TTL_SECONDS)
        return self._cookies.compute_mac(f"form {self._data.get('id') or self._browser_id}")

    def check_csrf_token(self, token: str, fetch_site: str | None) -> None:
        """Raise `PermissionDenied` unless `token` is valid and the request is same-origin.

        `fetch_site` is the `Sec-Fetch-Site` header. Checking it also stops a sibling host or
        port, which can set cookies.
        """
        expected_token = self.get_csrf_token().encode()
        is_valid = hmac.compare_digest(token.encode(errors="replace"), expected_token)
        if not is_valid or fetch_site not in (None, "same-origin"):
            raise PermissionDenied(
                "this form has expired or came from another site, so nothing was changed; "
                "reload its page"
            )

    def _start_session(self, caller: Caller, data: Json, ttl_seconds: float) -> None:
        data = data | {"id": secrets.token_urlsafe(24), "until": time.time() + ttl_seconds}
        data["act"] = self._store.start_session(caller, _compute_fingerprint(data))
        self._cookies.set_value("session", data, ttl_seconds)
        self._data = data


def read_claimed_caller(request: Request, secret: bytes) -> Caller | None:
    """Return the caller that the signed session cookie names, without querying the database.

    The session may have ended, so use the result to choose a quota and never to authorize.
    """
    data = SignedCookies(request, secret).get_value("session") or {}
    return _resolve_caller(data, request.scope["authenticator"])


def _resolve_caller(data: Json, authenticator: Authenticator) -> Caller | None:
    """Return the caller in the cookie's `data`. A JWT's caller has no groups or publishers."""
    if time.time() >= data.get("until", 0):
        return None
    if "digest" in data:
        return authenticator.authenticate_digest(data["digest"])
    provider = authenticator.provider
    if (
        provider
        and "caller" in data
        and (data["issuer"], data.get("required")) == _get_requirements(provider)
    ):
        user = data["caller"]
        return Caller(user["id"], frozenset(user["roles"]), name=user["name"])
    return None


def _get_requirements(provider: OidcProvider) -> tuple[str, str | None]:
    """Return the issuer and a digest of `required_claims`. A session ends when either changes."""
    claims = provider.settings.required_claims
    digest = hash_token(json.dumps(claims, sort_keys=True)) if claims else None
    return provider.settings.issuer, digest


def _compute_fingerprint(data: Json) -> str:
    """Hash the session's `data`, except for `act`, the ID of the audit event that started it.

    The random `id` is stored only in the cookie, so the hash cannot be reversed.
    """
    fields = {name: value for name, value in data.items() if name != "act"}
    return hash_token(json.dumps(fields, sort_keys=True))
