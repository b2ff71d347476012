"""Parsing of entry identifiers and identities, and publisher domain lookups.

An identifier is any absolute URI. Only the form `urn:air:<publisher>:<name>[:<kind>]` has a
publisher, and a URI that begins with `urn:air:` must have that publisher's domain.
"""

import re
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from ardor.errors import InvalidArgument, format_truncated

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList

MAX_IDENTIFIER_LENGTH = 1024
MAX_IDENTITY_LENGTH = 2000

_URN_PREFIX = "urn:air:"
_REGEX_FLAGS = re.ASCII | re.IGNORECASE
_URN_PATTERN = re.compile(r"urn:air?:([^:]*):?(.*)", _REGEX_FLAGS | re.DOTALL)
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN_PATTERN = re.compile(rf"(?:{_LABEL}\.)+(?=[a-z]){_LABEL}", _REGEX_FLAGS)
_NAME_CHARACTER = r"[\w.~!$&'()*+,;=:@/-]|%[0-9a-f]{2}"  # RFC 8141
_NAME_PATTERN = re.compile(rf"(?:{_NAME_CHARACTER})+", _REGEX_FLAGS)
_URI_PATTERN = re.compile(rf"[a-z][a-z0-9+.-]*:(?:{_NAME_CHARACTER}|[?#\[\]])+", _REGEX_FLAGS)
_NAME_AND_KIND_PATTERN = re.compile(r"([^:]+)(?::([^:]+))?")
_V09_PATTERN = re.compile(r"urn:air:[a-zA-Z0-9.-]+(?::[a-zA-Z0-9._-]+)+")
_IDENTITY_HOST_PATTERN = re.compile(
    r"(?:(?:https?|spiffe|dns)://(?:[^/?#\\]*@)?|did:web:|dns:|urn:air?:)([^/?#\\:]*)", _REGEX_FLAGS
)


class Identifier(NamedTuple):
    """A well-formed identifier."""

    text: str
    """The served form: as published, with the legacy `urn:ai:` prefix replaced by `urn:air:`."""
    publisher: str
    """The publisher's domain as lowercase A-labels. Empty unless the URI is a `urn:air`."""
    name: str
    """All that follows the publisher, including any kind; without a publisher, the whole URI."""

    @property
    def key(self) -> str:
        """The comparison form: `text`, with the publisher as lowercase A-labels."""
        return f"{_URN_PREFIX}{self.publisher}:{self.name}" if self.publisher else self.text

    @property
    def components(self) -> tuple[str, str] | None:
        """The `<name>` and the `<kind>`, which may be empty. None if the URI has another form."""
        match = _NAME_AND_KIND_PATTERN.fullmatch(self.name) if self.publisher else None
        return (match[1], match[2] or "") if match else None


def parse_identifier(text: str) -> Identifier:
    """Parse `text` as an identifier. Raises `InvalidArgument` if it is malformed or too long."""
    if len(text) > MAX_IDENTIFIER_LENGTH:
        raise InvalidArgument(
            f"an identifier has at most {MAX_IDENTIFIER_LENGTH} characters, not {len(text)}"
        )
    match = _URN_PATTERN.fullmatch(text)
    if not match and is_absolute_uri(text):
        return Identifier(text, "", text)
    if not (match and match[2]):
        expected = "of the form" if match else "an absolute URI, such as"
        raise InvalidArgument(
            f"{format_truncated(text)} is not {expected} urn:air:<publisher domain>:<name>"
        )
    publisher, name = match.groups()
    if not is_domain(domain := convert_to_a_labels(publisher)):
        raise InvalidArgument(
            f"the publisher {format_truncated(publisher)} is not a public domain name"
        )
    if not _NAME_PATTERN.fullmatch(name):
        raise InvalidArgument(
            f"the name {format_truncated(name)} has characters that a URN does not allow"
        )
    return Identifier(f"{_URN_PREFIX}{publisher}:{name}", domain, name)


def get_key_publisher(key: str) -> str:
    """Return the publisher of the `Identifier.key` `key`, or "". Validates nothing."""
    return key.split(":", 3)[2] if key.startswith(_URN_PREFIX) else ""


def is_absolute_uri(text: str) -> bool:
    """Return True if `text` has a scheme, followed by only the characters of RFC 3986."""
    return bool(_URI_PATTERN.fullmatch(text))


def convert_to_a_labels(host: str) -> str:
    """Return `host` as lowercase IDNA A-labels, or "" if it is an invalid international name.

    `host` may be percent-encoded. IDNA 2008 applies, which keeps `faß.de` and `fass.de` distinct.
    """
    if host.isascii() and "%" not in host:
        return host.lower()
    import idna

    decoded = unquote(host)
    try:
        return "" if decoded.isascii() else idna.encode(decoded.lower(), strict=True).decode()
    except UnicodeError:
        return ""


def get_identity_host(identity: str) -> str | None:
    """Return the host in `identity` as A-labels, or None if it has none, as with `did:key`."""
    if len(identity) > MAX_IDENTITY_LENGTH:
        return ""  # matches no publisher
    text = identity.strip().lower()
    if match := _IDENTITY_HOST_PATTERN.match(text):
        return convert_to_a_labels(re.sub(r"%3a\d+$", "", match[1]).removesuffix("."))
    bare_host = convert_to_a_labels(re.split("[/:]", text)[0].removesuffix("."))
    return bare_host if is_domain(bare_host) else None


def get_publisher_hosts(identifier: Identifier) -> tuple[str, ...]:
    """Return the publisher's domain, plus the GitHub Pages host of a `github.com` account.

    The result is empty if `identifier` has no publisher.
    """
    if identifier.publisher == "github.com":
        account = identifier.name.replace("/", ":").partition(":")[0].lower()
        if "." not in account:
            return identifier.publisher, f"{account}.github.io"
    return (identifier.publisher,) if identifier.publisher else ()


def is_publisher_identity(identity: object, identifier: Identifier) -> bool:
    """Return True if the host in `identity` is exactly the publisher's. A subdomain is not."""
    return isinstance(identity, str) and get_identity_host(identity) in get_publisher_hosts(
        identifier
    )


def is_domain(text: str) -> bool:
    """Return True if `text` has two or more valid DNS labels and is not an IP address."""
    return bool(_DOMAIN_PATTERN.fullmatch(text))


def is_v09_identifier(text: str) -> bool:
    """Return True if `text` matches the narrower identifier grammar of ARD v0.9."""
    return bool(_V09_PATTERN.fullmatch(text))


@lru_cache(maxsize=4096)
def get_registrable_domain(host: str) -> str | None:
    """Return the registrable domain of `host`, according to the Public Suffix List.

    The result is None for an IP address or a public suffix.
    """
    host = host.lower().removesuffix(".")
    domain: str | None = _load_public_suffix_list().privatesuffix(host) if is_domain(host) else None
    return domain


def get_site_domain(host: str) -> str:
    """Return the registrable domain of `host`, or `host` itself if it has none."""
    return get_registrable_domain(host) or host


@cache
def _load_public_suffix_list() -> PublicSuffixList:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList()
