"""The OpenID Connect client of the console: the authorization code flow with PKCE.

Authlib encodes the protocol's requests. They are sent through the guarded fetcher rather than
Authlib's HTTP client, so that address checks, size limits and the redirect rule apply to them.
"""

import logging
import os

from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from ardor.auth.claims import read_caller
from ardor.auth.jwt_verifier import JwtVerifier, get_endpoint, parse_json_object
from ardor.catalog.serialization import Json, to_list
from ardor.config import MIB
from ardor.errors import ArdorError, FetchRefused, Unauthenticated, Unavailable, format_truncated
from ardor.net.addresses import get_origin
from ardor.net.fetcher import Credential

log = logging.getLogger("ardor")

_DEFAULT_SCOPES = ["profile", "email"]
_OPTIONAL_SCOPES = [*_DEFAULT_SCOPES, "groups"]
_TOKEN_TIMEOUT_SECONDS = 10


class OidcProvider(JwtVerifier):
    """Adds sign-in to `JwtVerifier`. An invalid authorization code raises `Unauthenticated`."""

    @property
    def _client_id(self) -> str:
        return self.settings.client_id or ""

    async def build_sign_in_url(
        self, redirect_uri: str, state: str, nonce: str, verifier: str
    ) -> str:
        """Return the authorization request's URL. `verifier` is the PKCE code verifier."""
        configuration = await self._fetch_configuration()
        supported_scopes = to_list(configuration.get("scopes_supported", _DEFAULT_SCOPES))
        return prepare_grant_uri(
            get_endpoint(configuration, "authorization_endpoint"),
            client_id=self._client_id,
            response_type="code",
            redirect_uri=redirect_uri,
            scope=["openid", *(scope for scope in _OPTIONAL_SCOPES if scope in supported_scopes)],
            state=state,
            nonce=nonce,
            code_challenge=create_s256_code_challenge(verifier),
            code_challenge_method="S256",
        )

    async def redeem_code(self, code: str, redirect_uri: str, nonce: str, verifier: str) -> Json:
        """Exchange an authorization `code` for an ID token, and return the user's claims.

        The other arguments must equal those that were passed to `build_sign_in_url`.
        """
        configuration = await self._fetch_configuration()
        url, headers, body = self._create_client_auth(configuration).prepare(
            "POST",
            get_endpoint(configuration, "token_endpoint"),
            {"Content-Type": "application/x-www-form-urlencoded"},
            prepare_token_request(
                "authorization_code", redirect_uri=redirect_uri, code=code, code_verifier=verifier
            ),
        )
        response = await self._fetcher.fetch_url(
            url,
            method="POST",
            headers=headers,
            content=body.encode(),
            max_bytes=MIB,
            user_supplied_url=self.settings.issuer,
            timeout=_TOKEN_TIMEOUT_SECONDS,
            on_redirect=_reject_redirect,
        )
        document = parse_json_object(response)
        if not isinstance(id_token := document.get("id_token"), str):
            cause = format_truncated(document.get("error", response.status))
            raise Unauthenticated(f"the identity provider returned no ID token ({cause})")
        claims = await self.verify_token(id_token, self._client_id)
        if claims.get("nonce") != nonce or claims.get("azp", self._client_id) != self._client_id:
            raise Unauthenticated(
                "the ID token's nonce or azp claim belongs to another sign-in; sign in again"
            )
        return await self._fetch_user_info(configuration, document, claims) | claims

    async def _fetch_user_info(self, configuration: Json, tokens: Json, claims: Json) -> Json:
        """Return the UserInfo claims if the ID token's `claims` lack the name or the groups.

        OpenID Connect lets a provider return them only there. If the request fails, the result is
        empty, so that the user signs in with the claims of the ID token.
        """
        caller, access_token = read_caller(self.settings, claims), tokens.get("access_token")
        if (caller.name and caller.groups) or not (
            "userinfo_endpoint" in configuration and isinstance(access_token, str)
        ):
            return {}
        try:
            url = get_endpoint(configuration, "userinfo_endpoint")
            response = await self._fetcher.fetch_url(
                url,
                credential=Credential(get_origin(url), access_token),
                max_bytes=MIB,
                user_supplied_url=self.settings.issuer,
                timeout=_TOKEN_TIMEOUT_SECONDS,
            )
            user_info = parse_json_object(response)
            if user_info.get("sub") != claims["sub"]:
                raise Unavailable(f"{url} returned status {response.status} without the user's sub")
        except ArdorError as error:
            log.warning("the identity provider's UserInfo cannot be read: %s", error)
            return {}
        return user_info

    def _create_client_auth(self, configuration: Json) -> ClientAuth:
        """Choose how the client authenticates at the token endpoint."""
        if not (variable_name := self.settings.client_secret_env):
            return ClientAuth(self._client_id, None, "none")
        if not (secret := os.environ.get(variable_name)):
            raise Unavailable(
                f"the environment variable {variable_name} (oidc.client_secret_env) "
                "is not set on the server"
            )
        methods = to_list(configuration.get("token_endpoint_auth_methods_supported"))
        method = "client_secret_post" if "client_secret_post" in methods else "client_secret_basic"
        return ClientAuth(self._client_id, secret, method)


def _reject_redirect(url: str) -> None:
    raise FetchRefused(
        "the identity provider's token endpoint returned a redirect, "
        "which is not followed because the request contains secrets"
    )
