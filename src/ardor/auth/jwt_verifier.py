"""Verification of the identity provider's JWTs against its published keys."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
from joserfc import jwt
from joserfc.errors import ClaimError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet, import_key
from joserfc.jws import JWSRegistry

from ardor.auth.claims import list_audiences, list_issuers, read_caller
from ardor.auth.required_claims import find_unmatched_claim, validate_issuer
from ardor.catalog.serialization import Json
from ardor.config import MIB
from ardor.errors import ArdorError, Unauthenticated, Unavailable, format_truncated
from ardor.net.fetcher import Fetcher, HttpResponse
from ardor.policy.authorization import Caller
from ardor.settings import OidcSettings

log = logging.getLogger("ardor")

KEY_TTL_SECONDS = 300
"""How long the provider's keys are used before they are fetched again."""
KEY_RETRY_SECONDS = 2
"""Minimum interval between fetches of the keys. An unknown key ID triggers a fetch."""
CLOCK_SKEW_SECONDS = 30

_ALGORITHMS = [
    *(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
    "Ed25519",
]
_MAX_JWT_HEADER_BYTES = 8192  # some providers put certificates in the header
_METADATA_TIMEOUT_SECONDS = 5


class JwtVerifier:
    """Verifies the JWTs of the configured identity provider.

    Its methods raise `Unauthenticated` for an invalid token, and `Unavailable` if the provider's
    configuration or keys cannot be read.
    """

    def __init__(
        self, settings: OidcSettings, fetcher: Fetcher, clock: Callable[[], float] = time.monotonic
    ) -> None:
        validate_issuer(settings)
        self.settings, self._fetcher, self._clock = settings, fetcher, clock
        self._keys: KeySet | None = None
        self._keys_refreshed_at = self._keys_requested_at = float("-inf")
        self._refresh_lock = asyncio.Lock()
        self._jws_registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        self._jws_registry.max_header_length = _MAX_JWT_HEADER_BYTES

    async def authenticate_token(self, token: str, resource_urls: Sequence[str] = ()) -> Caller:
        """Return the caller of an access token. The arguments are as in `verify_bearer_token`."""
        return read_caller(self.settings, await self.verify_bearer_token(token, resource_urls))

    async def verify_bearer_token(self, token: str, resource_urls: Sequence[str] = ()) -> Json:
        """Return the claims of an access token for `oidc.audience` or one of `resource_urls`.

        An ID token from a sign-in is rejected.
        """
        audiences = [*list_audiences(self.settings), *resource_urls]
        claims = await self.verify_token(token, *audiences)
        if self.settings.client_id in audiences and "nonce" in claims:
            raise Unauthenticated(
                "the JWT has a nonce, so it is an ID token; send an access token, "
                "or set oidc.audience to a value other than oidc.client_id"
            )
        return claims

    async def verify_token(self, token: str, *audiences: str) -> Json:
        """Return the claims of `token` if it is unexpired and was issued for one of `audiences`."""
        if self._clock() - self._keys_refreshed_at > KEY_TTL_SECONDS:
            await self._refresh_keys()
        try:
            try:
                return self._decode_token(token, audiences)
            except InvalidKeyIdError:  # the provider may have rotated its keys
                await self._refresh_keys()
                return self._decode_token(token, audiences)
        except (JoseError, ValueError, TypeError, RecursionError) as error:
            cause = error.error if isinstance(error, JoseError) else "malformed"
            raise Unauthenticated(f"the JWT is invalid ({cause}); get a new token") from None

    def _decode_token(self, token: str, audiences: Sequence[str]) -> Json:
        if self._keys is None:
            raise Unavailable(
                "the identity provider's keys cannot be read; the server log has the cause",
                KEY_RETRY_SECONDS,
            )
        claims = jwt.decode(token, self._keys, registry=self._jws_registry).claims
        expected_values = {"iss": list_issuers(self.settings), "aud": [*audiences]}
        try:
            jwt.JWTClaimsRegistry(
                leeway=CLOCK_SKEW_SECONDS,
                iss={"essential": True, "values": [*expected_values["iss"]]},
                aud={"essential": True, "values": [*expected_values["aud"]]},
                sub={"essential": True},
                exp={"essential": True},
            ).validate(claims)
        except ClaimError as error:
            raise Unauthenticated(_format_claim_error(error, claims, expected_values)) from None
        if (name := find_unmatched_claim(self.settings.required_claims, claims)) is not None:
            raise Unauthenticated(f"the JWT's {name!r} claim does not match oidc.required_claims")
        return claims

    async def _refresh_keys(self) -> None:
        """Fetch the provider's keys. If the fetch fails, the cached keys stay in use."""
        async with self._refresh_lock:
            if self._clock() - self._keys_requested_at < KEY_RETRY_SECONDS:
                return
            try:
                configured_url = self.settings.jwks_url
                url = configured_url or get_endpoint(await self._fetch_configuration(), "jwks_uri")
                document = await self._fetch_json(url, configured_url or self.settings.issuer)
                self._keys = _parse_key_set(document)
            except ArdorError as error:
                log.error("the identity provider's keys cannot be read: %s", error)
            self._keys_requested_at = self._clock()
            if self._keys:
                self._keys_refreshed_at = self._keys_requested_at

    async def _fetch_configuration(self) -> Json:
        """Fetch the provider's discovery document."""
        url = self.settings.issuer.rstrip("/") + "/.well-known/openid-configuration"
        configuration = await self._fetch_json(url, self.settings.issuer)
        if (issuer := configuration.get("issuer")) != self.settings.issuer:
            raise Unavailable(
                f"{url} has the issuer {format_truncated(issuer)}, which differs from oidc.issuer"
            )
        return configuration

    async def _fetch_json(self, url: str, configured_url: str) -> Json:
        """Fetch `url`. Only the origin of `configured_url` may be private or plain HTTP."""
        response = await self._fetcher.fetch_url(
            url, max_bytes=MIB, user_supplied_url=configured_url, timeout=_METADATA_TIMEOUT_SECONDS
        )
        return parse_json_object(response)


def _format_claim_error(
    error: ClaimError, claims: Json, expected_values: dict[str, list[str]]
) -> str:
    if error.claim in claims and (values := expected_values.get(error.claim)):
        return (
            f"the JWT's {error.claim!r} claim is {format_truncated(claims[error.claim])}, "
            f"but the oidc settings require {' or '.join(map(repr, values))}"
        )
    return f"the JWT's {error.claim!r} claim is invalid ({error.error}); get a new token"


def parse_json_object(response: HttpResponse) -> Json:
    """Return the body of `response`. Raise `Unavailable` unless it is a JSON object."""
    try:
        return msgspec.json.decode(response.content, type=Json)
    except ValueError, RecursionError:
        raise Unavailable(
            f"{response.url} returned status {response.status} without a JSON object"
        ) from None


def _parse_key_set(document: Json) -> KeySet:
    """Parse a JWK set, ignoring keys that cannot be read (RFC 7517, section 5)."""
    if not isinstance(published_keys := document.get("keys"), list):
        raise Unavailable("the response is not a JWK set")
    keys = []
    for key in published_keys:
        with suppress(JoseError, ValueError, LookupError, TypeError):
            keys.append(import_key(dict(key)))
    return KeySet(keys)


def get_endpoint(configuration: Json, name: str) -> str:
    """Return the URL in the field `name`. It may be plain HTTP only if the issuer is."""
    url, issuer_scheme = configuration.get(name), configuration["issuer"].partition(":")[0]
    if not (isinstance(url, str) and url.startswith(("https://", f"{issuer_scheme}://"))):
        raise Unavailable(f"the identity provider's discovery document has no HTTPS {name}")
    return url
