"""A minimal OpenID Connect provider on a simulated site.

provider = IdentityProvider(web.add_http_site())
with run_server(directory, config=provider.format_config()) as server:
    headers = {"Authorization": f"Bearer {provider.create_token(groups=['platform'])}"}
"""

import base64
import hashlib
import secrets
import time
from html import escape
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwk, jwt

from tests.support.web import SimulatedPage

AUDIENCE, CLIENT = "ardor-api", "ardor-console"
DISCOVERY = "/.well-known/openid-configuration"


def generate_key():
    return jwk.generate_key("EC", "P-256", {"kid": secrets.token_hex(4)})


def parse_query(url):
    return dict(parse_qsl(urlsplit(url).query))


class IdentityProvider:
    def __init__(self, site, client_secret=None):
        self.site, self.issuer, self.client_secret = site, site.origin, client_secret
        self.keys = [generate_key()]
        """The published keys. The last one signs."""
        self.id_token_claims = {}
        """Claims that override the defaults in the next ID token."""
        self.fixed_audience = None
        """The `aud` of access tokens, for a provider that ignores the `resource` parameter."""
        self.configuration = {
            "issuer": self.issuer,
            "jwks_uri": site.put_page(
                "/keys", lambda _: jwk.KeySet(self.keys).as_dict(private=False)
            ),
            "authorization_endpoint": site.put_page("/authorize", self._render_consent_page),
            "token_endpoint": site.put_page("/token", self._redeem_code),
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
        }
        site.put_page(DISCOVERY, lambda _: self.configuration)
        self._codes = {}

    def format_config(self, extra=""):
        return f"""
[oidc]
issuer = "{self.issuer}"
audience = "{AUDIENCE}"
client_id = "{CLIENT}"
roles = {{ platform = ["curator", "auditor"], makers = ["publisher"] }}
publishers = {{ makers = ["Acme.example"] }}
{extra}
"""

    def create_claims(self, **changes):
        """Return the default claims with `changes` applied. A None value removes the claim."""
        defaults = {
            "iss": self.issuer,
            "aud": AUDIENCE,
            "sub": "u-1",
            "exp": int(time.time()) + 600,
        }
        return {name: value for name, value in (defaults | changes).items() if value is not None}

    def create_token(self, key=None, alg="ES256", **claims):
        key = key or self.keys[-1]
        return jwt.encode({"alg": alg, "kid": key.kid}, self.create_claims(**claims), key, [alg])

    def approve_request(self, authorization_query):
        """Approve an authorization request, and return the URL to redirect the user to."""
        code = secrets.token_urlsafe()
        self._codes[code] = authorization_query
        response = urlencode({"code": code, "state": authorization_query["state"]})
        return f"{authorization_query['redirect_uri']}?{response}"

    def _render_consent_page(self, request):
        link = f'<a href="{escape(self.approve_request(request.query))}">Allow</a>'
        return SimulatedPage(
            f'<!doctype html><link rel="icon" href="data:,">{link}', type="text/html"
        )

    def _redeem_code(self, request):
        form = dict(parse_qsl(request.body.decode()))
        authorization_query = self._codes.pop(form.get("code"), None)
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        expected = {
            "response_type": "code",
            "code_challenge_method": "S256",
            "code_challenge": base64.urlsafe_b64encode(digest).decode().rstrip("="),
            "redirect_uri": form.get("redirect_uri"),
        }
        if self._get_client_credentials(request, form) != (CLIENT, self.client_secret):
            return SimulatedPage({"error": "invalid_client"}, 401)
        if not authorization_query or not expected.items() <= authorization_query.items():
            return SimulatedPage({"error": "invalid_grant"}, 400)
        if resource := form.get("resource"):  # RFC 8707, as an MCP client sends it
            access_token = self.create_token(aud=self.fixed_audience or resource)
            return {"access_token": access_token, "token_type": "Bearer"}
        return {
            "access_token": secrets.token_urlsafe(),
            "id_token": self.create_token(
                **{"aud": CLIENT, "nonce": authorization_query["nonce"], **self.id_token_claims}
            ),
        }

    def _get_client_credentials(self, request, form):
        if basic := request.headers.get("authorization", "").removeprefix("Basic "):
            return tuple(base64.b64decode(basic).decode().split(":"))
        return form.get("client_id"), form.get("client_secret")
