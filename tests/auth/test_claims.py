"""Groups and names in the claim layouts of common identity providers."""

import pytest

from ardor.auth.claims import read_caller
from ardor.errors import Unauthenticated
from ardor.settings import OidcSettings

KEYCLOAK_CLAIMS = {
    "realm_access": {"roles": ["staff"]},
    "resource_access": {"ard.api": {"roles": ["ops"]}, "account": {"roles": ["view-profile"]}},
}
ENTRA_OVERAGE_CLAIMS = {"_claim_names": {"groups": "src1"}, "roles": ["ops"]}


def read_test_caller(claims, groups_claim="groups"):
    settings = OidcSettings(
        issuer="https://login.example",
        audience="ardor",
        groups_claim=groups_claim,
        roles={"ops": ["curator"]},
    )
    return read_caller(settings, {"sub": "u-1"} | claims)


@pytest.mark.parametrize(
    ("groups_claim", "claims", "expected_groups"),
    [
        ("realm_access.roles", KEYCLOAK_CLAIMS, {"staff"}),
        (
            ["realm_access.roles", "resource_access.ard.api.roles"],
            KEYCLOAK_CLAIMS,
            {"staff", "ops"},
        ),
        ("realm_access.roles.name", KEYCLOAK_CLAIMS, set()),
        ("realm_access", KEYCLOAK_CLAIMS, set()),
        (["groups", "roles"], {"groups": ["staff"], "roles": ["ops"]}, {"staff", "ops"}),
        ("groups", {"groups": ["staff"], "roles": ["ops"]}, {"staff"}),
        ("https://acme.example/groups", {"https://acme.example/groups": "ops"}, {"ops"}),
        ("roles", ENTRA_OVERAGE_CLAIMS, {"ops"}),
    ],
)
def test_groups_are_the_union_of_the_configured_claims(groups_claim, claims, expected_groups):
    caller = read_test_caller(claims, groups_claim)
    assert caller.groups == expected_groups
    assert ("curator" in caller.roles) == ("ops" in expected_groups)


@pytest.mark.parametrize("claims", [ENTRA_OVERAGE_CLAIMS, {"hasgroups": True}])
def test_group_overage_is_rejected(claims):
    with pytest.raises(Unauthenticated, match="too many groups"):
        read_test_caller(claims, ["groups", "roles"])


@pytest.mark.parametrize(
    ("claims", "expected_name"),
    [
        ({"name": "First\x1b User", "email": "user@acme.example"}, "First User"),
        ({"name": "", "upn": 7, "email": "user@acme.example"}, "user@acme.example"),
        ({"name": "x" * 1000}, "x" * 100),
        ({}, ""),
    ],
)
def test_name_is_the_first_usable_claim_and_is_printable(claims, expected_name):
    assert read_test_caller(claims).name == expected_name
