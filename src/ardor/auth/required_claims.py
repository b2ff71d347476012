"""Tenant restriction: matching `oidc.required_claims`, and rejecting shared issuers without it."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ardor.catalog.serialization import to_list
from ardor.errors import InvalidArgument
from ardor.settings import OidcSettings

_ENTRA_HOST = (
    r"(login\.(microsoftonline\.(com|us)|microsoft\.com|windows\.net|chinacloudapi\.cn"
    r"|partner\.microsoftonline\.cn)|sts\.windows\.net)"
)
_ENTRA_ALIAS_PATTERN = re.compile(
    rf"{_ENTRA_HOST}/(common|organizations|consumers|\{{tenant_?id\}})(/.*)?"
)
"""Endpoints that serve several tenants. Their tokens carry the tenant's own `iss`."""

_TENANT_CLAIMS = {
    r"accounts\.google\.com": "hd email sub",
    rf"{_ENTRA_HOST}/9188040d-6c67-4c5b-b112-36a304b66dad(/.*)?": "oid sub",  # personal accounts
    r"(vs)?token\.actions\.githubusercontent\.com": (
        "repository_owner_id repository_owner repository_id repository enterprise_id enterprise "
        "workflow_ref actor_id sub"
    ),
    r"gitlab\.com": (
        "namespace_id namespace_path project_id project_path groups_direct user_id email sub"
    ),
    r"(appleid|account)\.apple\.com": "email sub",
    r"slack\.com": "https://slack.com/team_id https://slack.com/user_id email sub",
    r"app(\.eu)?\.terraform\.io": (
        "terraform_organization_id terraform_organization_name terraform_project_id "
        "terraform_workspace_id sub"
    ),
    r"agent\.buildkite\.com": "organization_id organization_slug pipeline_id sub",
    r"oidc\.vercel\.com": "owner_id owner project_id sub",
    r"oidc\.codefresh\.io": "account_id account_name pipeline_id sub",
    r"api\.pulumi\.com/oidc": "org sub",
    r"scalr\.io": "scalr_account_id scalr_account_name scalr_environment_id scalr_workspace_id sub",
    r"login\.app\.env0\.com": "organizationId projectId environmentId sub",
    r"identity\.depot\.dev": "org_id repository_owner_id repository_id sub",
    r"oidc\.modal\.com": "workspace_id environment_id app_id sub",
    (
        r"issuer\.enforce\.dev|proidc\.upbound\.io|tokens\.cloud\.shisho\.dev"
        r"|studio\.datachain\.ai/api"
    ): "sub",
    r"(www\.)?facebook\.com|access\.line\.me|id\.twitch\.tv/oauth2": "sub",
}
"""For each shared issuer pattern, the space-separated claims that identify a tenant or user."""


def validate_issuer(settings: OidcSettings) -> None:
    """Raise `InvalidArgument` if `settings` would authenticate other tenants' users."""
    issuer = _normalize_issuer(settings.issuer)
    if _ENTRA_ALIAS_PATTERN.fullmatch(issuer):
        raise InvalidArgument(
            f"oidc.issuer {settings.issuer!r} is shared between tenants and is no token's `iss`, "
            "whatever oidc.required_claims holds; use the issuer URL that contains your tenant ID"
        )
    required_names = set(settings.required_claims)
    verified_values = to_list(settings.required_claims.get("email_verified", False))
    if any(value not in (True, "true") for value in verified_values):
        required_names.discard("email")
    for pattern, names in _TENANT_CLAIMS.items():
        tenant_claims = names.split()
        if re.fullmatch(pattern, issuer) and required_names.isdisjoint(tenant_claims):
            options = ", ".join(tenant_claims).replace("email", "email with email_verified = true")
            raise InvalidArgument(
                f"oidc.issuer {settings.issuer!r} is shared between tenants, so any of its users "
                f"would be a reader; set oidc.required_claims to require one of: {options}"
            )


def find_unmatched_claim(required_claims: Mapping[str, Any], claims: Any) -> str | None:
    """Return the name of the first of `required_claims` that `claims` does not satisfy."""
    for name, expected in required_claims.items():
        if not (isinstance(claims, dict) and _has_expected_value(claims.get(name), expected)):
            return name
    return None


def _has_expected_value(actual: Any, expected: Any) -> bool:
    """Return True if `actual`, or an item of it, matches `expected` or an item of it."""
    values = actual if isinstance(actual, list) else [actual]
    if isinstance(expected, dict):
        return any(find_unmatched_claim(expected, value) is None for value in values)
    return any(
        type(value) is type(allowed) and value == allowed  # in Python, True == 1
        for value in values
        for allowed in to_list(expected)
    )


def _normalize_issuer(issuer: str) -> str:
    """Return the lowercase host and path of `issuer`, without empty path segments."""
    address = re.split(r"[?#]", unquote(issuer).strip().lower().split("://", 1)[-1])[0]
    authority, _, path = address.partition("/")
    host = authority.rpartition("@")[2].partition(":")[0].rstrip(".")
    path = f"/{path}".rstrip("/").removesuffix("/.well-known/openid-configuration")
    return "/".join(filter(None, [host, *path.split("/")]))
