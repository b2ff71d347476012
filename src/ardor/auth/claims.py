"""Interpretation of a JWT's claims: accepted issuers and audiences, groups and the caller."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ardor.catalog.serialization import Json, to_list, to_object
from ardor.errors import Unauthenticated
from ardor.policy.authorization import Caller
from ardor.settings import OidcSettings

_ENTRA_V2_ISSUER_PATTERN = re.compile(r"https://login\.microsoftonline\.com/([0-9a-f-]{36})/v2\.0")
_NAME_CLAIMS = ("name", "preferred_username", "upn", "email")
_MAX_NAME_LENGTH = 100


def list_issuers(settings: OidcSettings) -> list[str]:
    """Return the accepted values of `iss`.

    Entra ID issues v1 access tokens from its v2.0 endpoint too, under the tenant's v1 issuer.
    """
    match = _ENTRA_V2_ISSUER_PATTERN.fullmatch(settings.issuer)
    return [settings.issuer, *([f"https://sts.windows.net/{match[1]}/"] if match else [])]


def list_audiences(settings: OidcSettings) -> list[str]:
    """Return the accepted values of an access token's `aud`.

    Where an Entra ID v2.0 token has the application ID, a v1 token has `api://` and that ID.
    """
    audiences: list[str] = to_list(settings.audience)
    if _ENTRA_V2_ISSUER_PATTERN.fullmatch(settings.issuer):
        return audiences + [f"api://{audience}" for audience in audiences if ":" not in audience]
    return audiences


def read_groups(settings: OidcSettings, claims: Json) -> frozenset[str]:
    """Return the union of the claims that `oidc.groups_claim` names.

    Raise `Unauthenticated` if the provider omitted one for its size. Treating that user as a member
    of no group would bypass policy rules that deny a group.
    """
    omitted_names = set(to_object(claims.get("_claim_names")))
    if claims.get("hasgroups"):
        omitted_names.add("groups")
    groups: set[str] = set()
    for name in to_list(settings.groups_claim):
        values = [*_iter_claim_values(claims, name)]
        if not values and name in omitted_names:
            raise Unauthenticated(
                f"the identity provider omitted the {name!r} claim because the user has too many "
                "groups; have it send only the groups that are assigned to this application, "
                'or assign application roles and set oidc.groups_claim = "roles"'
            )
        groups.update(value for value in values if isinstance(value, str))
    return frozenset(groups)


def read_caller(settings: OidcSettings, claims: Json) -> Caller:
    """Return the caller for verified `claims`. Raise as `read_groups` does."""
    names = (claims[claim] for claim in _NAME_CLAIMS if isinstance(claims.get(claim), str))
    name = _remove_unprintable(next(filter(None, names), "")[:_MAX_NAME_LENGTH])
    caller_id = f"oidc:{_remove_unprintable(claims['sub'])}"
    return create_caller(settings, caller_id, name, read_groups(settings, claims))


def create_caller(
    settings: OidcSettings, caller_id: str, name: str, groups: Iterable[str]
) -> Caller:
    """Create a reader that also has the roles and publishers of its `groups`."""
    groups = frozenset(groups)
    roles = {role for group in groups for role in settings.roles.get(group, ())}
    publishers = frozenset(
        domain.lower() for group in groups for domain in settings.publishers.get(group, ())
    )
    return Caller(caller_id, frozenset({"reader", *roles}), groups, publishers, name)


def _iter_claim_values(claims: Json, path: str) -> Iterator[Any]:
    """Yield the values at the dotted `path`. A claim's own name may contain dots too."""
    if path in claims:
        yield from to_list(claims[path])
        return
    for name, value in claims.items():
        if isinstance(value, dict) and path.startswith(f"{name}."):
            yield from _iter_claim_values(value, path.removeprefix(f"{name}."))


def _remove_unprintable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
