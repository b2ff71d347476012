"""JWT verification and the authorization code flow, against a simulated identity provider."""

import time
from types import SimpleNamespace
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from joserfc import jwk

from ardor.auth import jwt_verifier
from ardor.errors import FetchRefused, Unauthenticated, Unavailable
from ardor.net.fetcher import Fetcher
from ardor.net.settings import FetchSettings
from ardor.server.auth import oidc
from ardor.settings import OidcSettings
from tests.support.api import build_auth_headers
from tests.support.commands import run_server, wait_until
from tests.support.console import ConsoleClient
from tests.support.identity import AUDIENCE, CLIENT, IdentityProvider, generate_key, parse_query
from tests.support.signing import encode_base64url
from tests.support.web import SimulatedPage, SimulatedWeb, create_entry, create_manifest

REDIRECT_URI = "http://127.0.0.1/console/oidc/callback"


@pytest.fixture(scope="module")
def web():
    with SimulatedWeb() as web:
        yield web


@pytest.fixture(scope="module")
def identity(web):
    return IdentityProvider(web.add_http_site())


@pytest.fixture(scope="module")
def server(identity, web, tmp_path_factory):
    """A registry that requires a token, with one entry that only the group `finance` may see."""
    catalog = web.add_http_site().publish_catalog(create_entry("acme.example", "ledger"))
    config = f"""
        sources = [{{ location = "{catalog}", groups = ["finance"] }}]
        server.allowed_hosts = ["ard.corp.example"]
        server.requests_per_minute = 0
        search.keyword_only = true
    """
    with run_server(
        tmp_path_factory.mktemp("oidc"), config=config + identity.format_config()
    ) as server:
        yield server


def get_with_token(server, token, path="/agents"):
    return server.http.get(path, headers=build_auth_headers(token))


def assert_unauthenticated(response):
    assert (response.status_code, response.json()["errorCode"]) == (401, "UNAUTHENTICATED")


def test_jwt_authenticates_and_its_subject_and_name_are_audited(server, identity):
    assert_unauthenticated(server.http.get("/agents"))
    claims = {"sub": "u-7", "name": "Test User", "aud": ["other", AUDIENCE], "groups": ["platform"]}
    headers = build_auth_headers(identity.create_token(**claims))
    response = server.http.post("/search", json={"query": {"text": "ledger"}}, headers=headers)
    record = server.admin.get(f"/admin/audit/{response.headers['Ardor-Search-Id']}").json()
    assert (record["caller"], record["callerName"]) == ("oidc:u-7", "Test User")
    console = ConsoleClient(server, identity.create_token(**claims | {"name": "Auditor"}))
    page = console.get("/console/audit/record", params={"id": record["id"]})
    assert "Test User (oidc:u-7)" in page.text
    revocation = {"kind": "identifier", "value": "urn:air:acme.example:other", "reason": "test"}
    server.http.post("/admin/revocations", json=revocation, headers=headers)
    [event] = server.admin.get("/admin/audit", params={"kind": "act", "limit": 1}).json()
    assert (event["action"], event["detail"]["callerName"]) == ("revoke", "Test User")


@pytest.mark.parametrize(
    "claims",
    [
        {"iss": "https://other.example"},
        {"iss": None},
        {"aud": "another-api"},
        {"aud": CLIENT},
        {"aud": AUDIENCE[:-1]},
        {"aud": []},
        {"aud": None},
        {"exp": 1_000_000_000},
        {"exp": "9999999999"},
        {"exp": float("nan")},
        {"exp": None},
        {"nbf": 9_999_999_999},
        {"sub": ""},
        {"sub": None},
    ],
    ids=str,
)
def test_invalid_or_missing_claim_is_rejected(server, identity, claims):
    assert_unauthenticated(get_with_token(server, identity.create_token(**claims)))


@pytest.mark.parametrize(
    ("claims", "expected_text"),
    [
        (
            {"aud": "api://other"},
            f"'aud' claim is 'api://other', but the oidc settings require '{AUDIENCE}'",
        ),
        ({"iss": "https://other.example"}, "'iss' claim is 'https://other.example'"),
        ({"exp": 1_000_000_000}, "'exp' claim is invalid (expired_token)"),
        ({"sub": None}, "'sub' claim is invalid (missing_claim)"),
        ({"_claim_names": {"groups": "src1"}}, "omitted the 'groups' claim"),
    ],
)
def test_rejection_names_the_claim(server, identity, claims, expected_text):
    assert (
        expected_text in get_with_token(server, identity.create_token(**claims)).json()["message"]
    )


def test_clock_skew_is_accepted_within_the_limit(server, identity):
    assert (
        get_with_token(server, identity.create_token(nbf=int(time.time()) + 10)).status_code == 200
    )
    assert_unauthenticated(
        get_with_token(
            server,
            identity.create_token(exp=int(time.time()) - jwt_verifier.CLOCK_SKEW_SECONDS - 5),
        )
    )


def test_token_without_the_providers_signature_is_rejected(server, identity):
    key, claims = identity.keys[-1], encode_base64url(identity.create_claims())
    header, _, signature = identity.create_token().split(".")
    public_as_secret = jwk.OctKey.import_key(key.as_dict()["x"], {"kid": key.kid})
    for token in (
        f"{encode_base64url({'alg': 'none', 'kid': key.kid})}.{claims}.",
        identity.create_token(public_as_secret, "HS256"),
        identity.create_token(jwk.generate_key("EC", "P-256", {"kid": key.kid})),
        identity.create_token(generate_key()),
        f"{header}.{encode_base64url(identity.create_claims(groups=['platform']))}.{signature}",
    ):
        assert_unauthenticated(get_with_token(server, token))


@given(
    st.dictionaries(
        st.sampled_from(["alg", "kid", "crit", "typ", "jwk", "b64"]),
        st.none() | st.booleans() | st.sampled_from(["ES256", "RS256", [], ["b64"], [[]], {}, 1]),
    )
    | st.sampled_from([[], ["alg"], "alg", 1, None]),
)
def test_malformed_jwt_header_returns_401(server, identity, header):
    assert_unauthenticated(
        get_with_token(
            server, f"{encode_base64url(header)}.{encode_base64url(identity.create_claims())}.AAAA"
        )
    )


def test_groups_grant_roles_publishers_and_visibility(server, identity):
    def submit_entry(token, publisher):
        headers = build_auth_headers(token)
        body = create_manifest(create_entry(publisher, "new"))
        return server.http.post("/admin/submissions", json=body, headers=headers).status_code

    reader_token, curator_token = (
        identity.create_token(groups=["admin", 7]),
        identity.create_token(groups=["platform"]),
    )
    assert get_with_token(server, reader_token, "/admin/status").status_code == 403
    assert get_with_token(server, curator_token, "/admin/status").status_code == 200
    assert get_with_token(server, curator_token, "/admin/tokens").status_code == 403
    assert get_with_token(server, reader_token).json()["total"] == 0
    assert get_with_token(server, identity.create_token(groups="finance")).json()["total"] == 1
    publisher_token = identity.create_token(groups=["makers"])
    assert (
        submit_entry(publisher_token, "acme.example"),
        submit_entry(publisher_token, "other.example"),
    ) == (200, 403)


def test_rotation_accepts_the_new_key_and_rejects_the_old_key(server, identity):
    old_token = identity.create_token()
    assert get_with_token(server, old_token).status_code == 200
    identity.keys = [generate_key()]
    wait_until(lambda: get_with_token(server, identity.create_token()).status_code == 200)
    assert_unauthenticated(get_with_token(server, old_token))


@pytest.fixture
def identity_provider(web):
    """An identity provider that a test may modify."""
    return IdentityProvider(web.add_http_site())


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
async def provider_factory(identity_provider, clock):
    async with Fetcher(FetchSettings(offline=True)) as fetcher:
        defaults = {"issuer": identity_provider.issuer, "audience": AUDIENCE, "client_id": CLIENT}
        yield lambda **changes: oidc.OidcProvider(
            OidcSettings(**defaults | changes), fetcher, lambda: clock.now
        )


@pytest.mark.anyio
async def test_unknown_key_ids_cause_one_fetch_per_retry_interval(
    identity_provider, provider_factory
):
    provider = provider_factory()
    for _ in range(5):
        with pytest.raises(Unauthenticated):
            await provider.verify_token(identity_provider.create_token(generate_key()), AUDIENCE)
    assert len(identity_provider.site.get_requests("/keys")) == 1


@pytest.mark.anyio
async def test_cached_keys_are_used_during_an_outage_until_they_are_removed(
    identity_provider, provider_factory, clock
):
    provider, token, outage = (
        provider_factory(),
        identity_provider.create_token(),
        SimulatedPage("down", 500, "text/plain"),
    )
    identity_provider.site.outage = outage
    with pytest.raises(Unavailable):
        await provider.verify_token(token, AUDIENCE)
    for identity_provider.site.outage in (None, outage):
        clock.now += jwt_verifier.KEY_TTL_SECONDS + 1
        assert (await provider.verify_token(token, AUDIENCE))["sub"] == "u-1"
    identity_provider.site.outage, identity_provider.keys = None, [generate_key()]
    clock.now += jwt_verifier.KEY_TTL_SECONDS + 1
    with pytest.raises(Unauthenticated):
        await provider.verify_token(token, AUDIENCE)


@pytest.mark.anyio
async def test_rsa_keys_from_jwks_url_need_no_discovery(identity_provider, provider_factory):
    identity_provider.keys.append(jwk.generate_key("RSA", 2048, {"kid": "rsa"}))
    identity_provider.configuration["issuer"] = "https://other.example"
    token = identity_provider.create_token(alg="RS256")
    with pytest.raises(Unavailable):
        await provider_factory().verify_token(token, AUDIENCE)
    assert await provider_factory(jwks_url=identity_provider.site.get_url("/keys")).verify_token(
        token, AUDIENCE
    )


@pytest.mark.anyio
async def test_invalid_keys_are_skipped_and_an_empty_set_removes_all_keys(
    identity_provider, provider_factory, clock
):
    provider, valid_key = provider_factory(), identity_provider.keys[0].as_dict(private=False)
    invalid_keys = [
        valid_key | {"crv": "BP-256", "kid": "odd"},
        {"kty": "RSA"},
        {"kty": []},
        {},
        "key",
        None,
    ]
    identity_provider.site.put_page("/keys", {"keys": [*invalid_keys, valid_key]})
    assert await provider.verify_token(identity_provider.create_token(), AUDIENCE)
    identity_provider.site.put_page("/keys", {"keys": []})
    clock.now += jwt_verifier.KEY_TTL_SECONDS + 1
    with pytest.raises(Unauthenticated):
        await provider.verify_token(identity_provider.create_token(), AUDIENCE)


@pytest.mark.anyio
async def test_id_token_is_rejected_as_a_bearer_token(identity_provider, provider_factory):
    provider = provider_factory(audience=CLIENT)
    assert await provider.verify_bearer_token(identity_provider.create_token(aud=CLIENT))
    with pytest.raises(Unauthenticated, match="ID token"):
        await provider.verify_bearer_token(identity_provider.create_token(aud=CLIENT, nonce="n"))


@pytest.mark.anyio
async def test_entra_v1_token_is_accepted_from_the_configured_tenant_only(
    identity_provider, provider_factory
):
    tenant_id, other_tenant_id, application_id = (str(UUID(int=number)) for number in (1, 2, 3))
    provider = provider_factory(
        issuer=f"https://login.microsoftonline.com/{tenant_id}/v2.0",
        audience=application_id,
        jwks_url=identity_provider.site.get_url("/keys"),
    )
    v1_claims = {"iss": f"https://sts.windows.net/{tenant_id}/", "aud": f"api://{application_id}"}
    for claims in (v1_claims, {"iss": provider.settings.issuer, "aud": application_id}):
        caller = await provider.authenticate_token(identity_provider.create_token(**claims))
        assert caller.id == "oidc:u-1"
    for changes in ({"iss": f"https://sts.windows.net/{other_tenant_id}/"}, {"aud": "api://other"}):
        with pytest.raises(Unauthenticated):
            await provider.authenticate_token(identity_provider.create_token(**v1_claims | changes))


@pytest.mark.anyio
async def test_each_listed_audience_is_accepted(identity_provider, provider_factory):
    provider = provider_factory(audience=["first", "second"])
    for audience in ("first", "second"):
        assert await provider.verify_bearer_token(identity_provider.create_token(aud=audience))
    with pytest.raises(Unauthenticated):  # only Entra ID reserves this form for the application
        await provider.verify_bearer_token(identity_provider.create_token(aud="api://first"))


async def complete_sign_in(identity_provider, provider, verifier="v" * 43):
    url = await provider.build_sign_in_url(REDIRECT_URI, "state", "nonce", "v" * 43)
    return await provider.redeem_code(
        parse_query(identity_provider.approve_request(parse_query(url)))["code"],
        REDIRECT_URI,
        "nonce",
        verifier,
    )


@pytest.mark.anyio
@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
async def test_client_secret_uses_the_providers_auth_method(
    identity_provider, provider_factory, monkeypatch, method
):
    identity_provider.client_secret = "s3cret"
    identity_provider.configuration["token_endpoint_auth_methods_supported"] = [method]
    provider = provider_factory(client_secret_env="CONSOLE_SECRET")
    with pytest.raises(Unavailable, match="CONSOLE_SECRET"):
        await complete_sign_in(identity_provider, provider)
    monkeypatch.setenv("CONSOLE_SECRET", "s3cret")
    assert (await complete_sign_in(identity_provider, provider))["sub"] == "u-1"
    [request] = identity_provider.site.get_requests("/token")
    assert ("authorization" in request.headers) == (method == "client_secret_basic")


@pytest.mark.anyio
async def test_code_with_wrong_verifier_nonce_or_client_is_rejected(
    identity_provider, provider_factory
):
    with pytest.raises(Unauthenticated, match="invalid_grant"):
        await complete_sign_in(identity_provider, provider_factory(), verifier="w" * 43)
    for identity_provider.id_token_claims in (
        {"nonce": "other"},
        {"nonce": None},
        {"azp": "other"},
        {"aud": AUDIENCE},
    ):
        with pytest.raises(Unauthenticated):
            await complete_sign_in(identity_provider, provider_factory())


@pytest.mark.anyio
async def test_token_endpoint_redirect_is_not_followed(identity_provider, provider_factory):
    identity_provider.site.put_redirect(
        "/token", identity_provider.site.put_page("/elsewhere", {}), 307
    )
    with pytest.raises(FetchRefused):
        await complete_sign_in(identity_provider, provider_factory())
    assert not identity_provider.site.get_requests("/elsewhere")
