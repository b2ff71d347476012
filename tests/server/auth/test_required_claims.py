"""`oidc.required_claims`, and issuers that are shared between tenants."""

import json

import pytest
from pydantic import ValidationError

from ardor.auth.required_claims import find_unmatched_claim, validate_issuer
from ardor.errors import InvalidArgument
from ardor.settings import OidcSettings
from tests.support.api import build_auth_headers
from tests.support.commands import find_free_port, run_ardor, run_server
from tests.support.console import ConsoleClient
from tests.support.identity import IdentityProvider, parse_query
from tests.support.web import SimulatedWeb

GOOGLE, GITHUB = "https://accounts.google.com", "https://token.actions.githubusercontent.com"
ENTRA = "https://login.microsoftonline.com"


def create_settings(issuer, **required_claims):
    return OidcSettings(issuer=issuer, audience="ardor", required_claims=required_claims)


@pytest.mark.parametrize(
    ("required", "claims", "is_accepted"),
    [
        ({"hd": "acme.example"}, {"hd": "acme.example"}, True),
        ({"hd": "acme.example"}, {"hd": "not.acme.example"}, False),
        ({"hd": "acme.example"}, {"hd": {"acme.example": True}}, False),
        ({"hd": "acme.example"}, {}, False),
        ({"hd": ["a", "b"]}, {"hd": "b"}, True),
        ({"teams": ["a", "b"]}, {"teams": ["c", "b"]}, True),
        ({"teams": "a"}, {"teams": []}, False),
        ({"hd": "a", "verified": True}, {"hd": "a", "verified": False}, False),
        ({"verified": True}, {"verified": 1}, False),
        ({"realm": {"roles": "staff"}}, {"realm": {"roles": ["staff"]}}, True),
        ({"realm": {"roles": "staff"}}, {"realm": "staff", "realm.roles": "staff"}, False),
        ({"https://a.example/org": "7"}, {"https://a.example/org": "7"}, True),
        ({"orgs": {"id": 1, "role": "a"}}, {"orgs": [{"id": 2}, {"id": 1, "role": "a"}]}, True),
        ({"orgs": {"id": 1, "role": "a"}}, {"orgs": [{"id": 1}, {"id": 2, "role": "a"}]}, False),
    ],
)
def test_claims_match_by_type_and_value(required, claims, is_accepted):
    assert (find_unmatched_claim(required, claims) is None) == is_accepted


@pytest.mark.parametrize("expected", ["", [], {}, [""], [["a"]], {"inner": []}, 1.5, None])
def test_empty_or_unmatchable_requirement_is_rejected(expected):
    with pytest.raises(ValidationError, match="must be a non-empty string"):
        create_settings(GOOGLE, hd=expected)


@pytest.mark.parametrize(
    ("issuer", "tenant_claim"),
    [
        (GOOGLE, "hd"),
        ("accounts.google.com", "hd"),
        (" HTTPS://Accounts.Google.com.:443//", "hd"),
        (f"{GOOGLE}/.well-known/openid-configuration", "hd"),
        (GITHUB, "repository_owner_id"),
        ("https://gitlab.com/", "namespace_id"),
        ("https://appleid.apple.com", "sub"),
        ("https://slack.com", "https://slack.com/team_id"),
        ("https://app.terraform.io", "terraform_organization_id"),
        ("https://agent.buildkite.com", "organization_slug"),
        ("https://api.pulumi.com/oidc", "org"),
        ("https://scalr.io", "scalr_account_id"),
        ("https://login.app.env0.com/", "organizationId"),
        ("https://identity.depot.dev", "org_id"),
        ("https://oidc.modal.com", "workspace_id"),
        ("https://issuer.enforce.dev", "sub"),
        ("https://studio.datachain.ai/api", "sub"),
        (f"{ENTRA}/9188040D-6c67-4c5b-b112-36a304b66dad/v2.0", "oid"),
    ],
)
def test_shared_issuer_requires_a_claim_that_identifies_the_tenant(issuer, tenant_claim):
    for required in ({}, {"email_verified": True, "ref": "refs/heads/main"}, {"email": "a@b.c"}):
        with pytest.raises(InvalidArgument, match=f"shared between tenants.*{tenant_claim}"):
            validate_issuer(create_settings(issuer, **required))
    validate_issuer(create_settings(issuer, **{tenant_claim: "acme"}))


def test_email_identifies_a_user_only_if_it_must_be_verified():
    validate_issuer(create_settings(GOOGLE, email="a@acme.example", email_verified=True))
    with pytest.raises(InvalidArgument, match="email_verified = true"):
        validate_issuer(create_settings(GOOGLE, email="a@b.c", email_verified=[True, False]))


@pytest.mark.parametrize("path", ["common", "organizations/v2.0", "Consumers/v2.0/", "{tenantid}"])
def test_entra_alias_is_rejected_in_favor_of_the_tenant_issuer(path):
    with pytest.raises(InvalidArgument, match="your tenant ID"):
        validate_issuer(create_settings(f"{ENTRA}/{path}", tid="acme"))


@pytest.mark.parametrize(
    "issuer",
    [
        f"{ENTRA}/11111111-2222-3333-4444-555555555555/v2.0",
        f"{GITHUB}/acme-enterprise",
        "https://gitlab.com.acme.example",
        "https://oidc.vercel.com/acme",
    ],
)
def test_single_tenant_issuer_needs_no_required_claim(issuer):
    assert validate_issuer(create_settings(issuer)) is None


def test_serve_and_doctor_reject_a_shared_issuer(tmp_path):
    config = tmp_path / "ardor.toml"
    config.write_text(f'search.keyword_only = true\n[oidc]\nissuer = "{GOOGLE}"\naudience = "a"')
    for workers in (1, 2):
        serve_result = run_ardor(
            "serve",
            "--config",
            config,
            "--port",
            find_free_port(),
            "--workers",
            workers,
            cwd=tmp_path,
        )
        assert serve_result.returncode != 0
        assert "oidc.required_claims" in serve_result.stderr
    doctor_result = run_ardor("doctor", "--config", config, "--json", cwd=tmp_path)
    checks = json.loads(doctor_result.stdout)["checks"]
    assert [check["check"] for check in checks if check["outcome"] == "failed"] == ["oidc"]


def test_required_claims_apply_to_bearer_tokens_sign_in_and_existing_sessions(tmp_path):
    port = find_free_port()
    with SimulatedWeb() as web:
        identity = IdentityProvider(web.add_http_site())
        config = identity.format_config()
        with run_server(tmp_path, "--keyword-only", config=config, port=port) as server:
            earlier_session = ConsoleClient(server, identity.create_token())
            assert earlier_session.is_signed_in()

        config = identity.format_config('required_claims.org.id = ["acme"]')
        with run_server(tmp_path, "--keyword-only", config=config, port=port) as server:
            assert not earlier_session.is_signed_in()
            for org, is_accepted in (({"id": "acme"}, True), ({"id": "b"}, False), (None, False)):
                token = identity.create_token(org=org)
                response = server.http.get("/agents", headers=build_auth_headers(token))
                assert response.status_code == (200 if is_accepted else 401)

                token_client = ConsoleClient(server)
                token_client.submit_form("/console/sign-in", token=token)
                assert token_client.is_signed_in() == is_accepted

                identity.id_token_claims, sso_client = {"org": org}, ConsoleClient(server)
                authorization_url = sso_client.get("/console/oidc/start").headers["location"]
                sso_client.get(identity.approve_request(parse_query(authorization_url)))
                assert sso_client.is_signed_in() == is_accepted
