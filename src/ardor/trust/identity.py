"""Publisher identities: their key URLs, and which hosts are authoritative."""

import re
from typing import Literal, get_args

from ardor.catalog.identifier import (
    MAX_IDENTITY_LENGTH,
    Identifier,
    get_identity_host,
    get_publisher_hosts,
    get_registrable_domain,
    is_domain,
)

Authority = Literal["operator", "origin", "signed", "imported", "upstream", "unproven"]

AUTHORITY_PRECEDENCE: dict[Authority, int] = {
    name: index for index, name in enumerate(get_args(Authority))
}
"""Among copies of one entry, the lowest number takes precedence."""

_REGEX_FLAGS = re.ASCII | re.IGNORECASE
_DID_WEB = re.compile(r"did:web:([a-z0-9.-]+(?:%3A\d{1,5})?)((?::[\w-][\w.-]*)*)", _REGEX_FLAGS)
_KEY_SET_URL = re.compile(r"https://[a-z0-9.-]+(?::\d{1,5})?(?:/[\w.~%/-]*)?", _REGEX_FLAGS)
_WELL_KNOWN_URL = re.compile(r"https://[^/]+/\.well-known(?:/[\w-][\w.-]*)+", re.ASCII)


def get_key_url(identity: str) -> str | None:
    """Return the URL of the `did:web` document or JWKS of `identity`; None for other kinds."""
    if len(identity) > MAX_IDENTITY_LENGTH:
        return None
    if match := _DID_WEB.fullmatch(identity):
        authority, path = match[1].lower().replace("%3a", ":"), match[2].replace(":", "/")
        return f"https://{authority}{path or '/.well-known'}/did.json"
    return identity if _KEY_SET_URL.fullmatch(identity) else None


def is_root_did(identity: str) -> bool:
    """Return True if `identity` is `did:web:` and a lowercase domain, with no port or path."""
    domain = get_identity_host(identity) or ""
    return identity == f"did:web:{domain}" and is_domain(domain)


def is_well_known(url: str) -> bool:
    """Return True if `url` is under `/.well-known/`, which only the site's owner can write to."""
    return bool(_WELL_KNOWN_URL.fullmatch(url))


def qualify_kid(identity: str, kid: str) -> str:
    """Return `kid` qualified with `identity`, so that it cannot match another publisher's key."""
    return kid if kid.startswith(("did:", "https:")) else f"{identity}#{kid.removeprefix('#')}"


def is_authoritative_for(host: str, identifier: Identifier) -> bool:
    """Return True if `host` is exactly the publisher's. A subdomain, parent or sibling is not."""
    return host.lower().removesuffix(".") in get_publisher_hosts(identifier)


def is_related_host(host: str, identifier: Identifier) -> bool:
    """Return True if `host` is the publisher's or shares its registrable domain.

    An identity on such a host passes, but only `is_authoritative_for` grants authority.
    """
    domain = get_registrable_domain(host)
    is_same_site = domain is not None and domain == get_registrable_domain(identifier.publisher)
    return is_same_site or is_authoritative_for(host, identifier)
