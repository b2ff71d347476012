"""Parses the signature schemes: who claims to have signed what. No key is needed.

- A: `trustManifests[].signature`, or a catalog's `signature` object (profile did-web-v1).
- B: `trustManifest.signature` over that manifest, or a catalog's `signature` string.
- C: `trustManifest.signature` over the whole entry.
"""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from ardor.catalog.entry import Entry
from ardor.catalog.identifier import get_identity_host
from ardor.catalog.serialization import (
    DuplicateKeyObject,
    Json,
    get_object,
    get_string,
    has_duplicate_keys,
    is_rfc3339,
    parse_time,
    to_list,
)
from ardor.errors import format_truncated
from ardor.trust import claims
from ardor.trust.claims import parse_digest
from ardor.trust.identity import is_root_did
from ardor.trust.jws import JwsToken, parse_token
from ardor.trust.verdict import CheckFailed, CheckIncomplete

PROFILE = "did-web-v1"
MANIFEST_TYP = "ai-catalog-trust-manifest+jws"
CATALOG_TYP = "ai-catalog+jws"

_FORBIDDEN_HEADERS = ("b64", "crit", "jku", "jwk", "x5c", "x5u")
_HTTPS_URL_PATTERN = re.compile(r"https://[^/?#\s]", re.IGNORECASE)


class SignedPayload(NamedTuple):
    """A candidate for the JSON value that a signature covers."""

    description: str
    value: Json
    covers_entry: bool
    """True if `value` contains every member of the entry."""
    check_subject: Callable[[], None] = lambda: None
    """Raises unless the payload's subject is this entry. Called after the signature verifies."""


class ParsedSignature(NamedTuple):
    """A well-formed signature that has not been verified with a key yet."""

    token: JwsToken
    payloads: tuple[SignedPayload, ...]
    issued_at: datetime | None
    expires_at: datetime | None


class SignatureClaim(NamedTuple):
    """A signature member of an entry or catalog, which may be malformed."""

    signer: str
    """The claimed signer's identity; empty if there is none."""
    is_strict: bool
    """True for scheme A, which has stricter rules for signers and keys."""
    parse: Callable[[], ParsedSignature]
    """Parses the signature. Raises `CheckFailed` or `CheckIncomplete`."""
    jws: Any
    """The unvalidated value of the member that should contain the JWS."""
    manifest: Json | None = None
    """The item of `trustManifests` that contains the signature, if any."""

    @property
    def kid(self) -> str:
        token = parse_token(self.jws)
        return token.kid if token else ""


def get_contributed_claims(entry: Entry) -> list[SignatureClaim]:
    """Return a scheme A claim for each signed item of `trustManifests`."""
    manifests = claims.get_contributed_manifests(entry)
    return [
        _create_object_claim(
            signature, partial(_parse_manifest_signature, entry, manifest)
        )._replace(manifest=manifest)
        for manifest in manifests
        if (signature := get_object(manifest, "signature"))
    ]


def get_entry_claim(entry: Entry) -> SignatureClaim | None:
    """Return the claim in `trustManifest.signature`, which is of scheme B or C."""
    manifest = claims.get_trust_manifest(entry)
    if not manifest.get("signature"):
        return None
    read = partial(_parse_entry_signature, entry, manifest)
    return SignatureClaim(get_string(manifest, "identity"), False, read, manifest["signature"])


def get_catalog_claim(catalog: Json) -> SignatureClaim | None:
    """Return the claim in the `signature` member of `catalog`, if any."""
    signature = catalog.get("signature")
    if not signature:
        return None
    if isinstance(signature, dict):
        return _create_object_claim(signature, partial(_parse_catalog_object_signature, catalog))
    # `host` only locates the key. The signer must still be authoritative for each entry.
    token, host = parse_token(signature), get_object(catalog, "host")
    identities = (
        token.kid.partition("#")[0] if token and token.kid.startswith(("did:", "https:")) else "",
        get_string(get_object(host, "trustManifest"), "identity"),
        get_string(host, "identifier"),
    )
    signer = next(filter(get_identity_host, identities), "")
    return SignatureClaim(
        signer, False, partial(_parse_catalog_string_signature, catalog), signature
    )


def _create_object_claim(signature: Json, read: Callable[[], ParsedSignature]) -> SignatureClaim:
    return SignatureClaim(get_string(signature, "signer"), True, read, signature.get("jws"))


def _parse_manifest_signature(entry: Entry, manifest: Json) -> ParsedSignature:
    signature, subject = get_object(manifest, "signature"), get_object(manifest, "subject")
    description = "the trust manifest"
    if "digest" not in subject:
        description += ", which binds the artifact's URL and not its content"
    parsed_signature = _parse_signature_object(
        manifest, MANIFEST_TYP, description, covers_entry=False
    )
    _reject_duplicate_keys(manifest)
    _reject_ambiguous_entry(entry)
    if signature["signer"] != manifest["contributor"]:
        raise CheckFailed(f"the signer {signature['signer']} is not the manifest's contributor")
    if ("digest" in subject or "url" not in subject) and not parse_digest(subject.get("digest")):
        raise CheckFailed("the subject has no digest of SHA-256 or stronger")
    for name in ("identifier", "type", "digest", "version"):
        _check_subject_member(subject, entry, name)
    if "url" in subject:
        if not is_https_url(subject["url"]):
            raise CheckFailed("the subject's `url` is not an absolute HTTPS URL")
        _check_subject_member(subject, entry, "url")
    return parsed_signature


def is_https_url(value: object) -> bool:
    return isinstance(value, str) and bool(_HTTPS_URL_PATTERN.match(value))


def _parse_catalog_object_signature(catalog: Json) -> ParsedSignature:
    parsed_signature = _parse_signature_object(
        catalog, CATALOG_TYP, "the whole catalog", covers_entry=True
    )
    _reject_duplicate_keys(catalog)
    return parsed_signature


def _parse_signature_object(
    signed: Json, typ: str, description: str, *, covers_entry: bool
) -> ParsedSignature:
    signature = get_object(signed, "signature")
    if signature.get("profile") != PROFILE:
        raise CheckIncomplete(
            f"the profile {format_truncated(signature.get('profile'))} is not supported"
        )
    signer = get_string(signature, "signer")
    if not is_root_did(signer):
        raise CheckFailed(
            f"the signer {format_truncated(signer)} is not did:web: and a lowercase domain"
        )
    token = parse_token(signature.get("jws"))
    if token is None or token.payload:
        raise CheckFailed("`jws` is not a detached compact JWS")
    _check_profile_header(token, signer, typ)
    for name in ("issuedAt", "expiresAt"):
        timestamp = signature.get(name)
        if (name == "issuedAt" or name in signature) and not is_rfc3339(str(timestamp).upper()):
            raise CheckFailed(f"`{name}` is not an RFC 3339 time")
    value = {
        **omit_members(signed, "additionalSignatures"),
        "signature": omit_members(signature, "jws"),
    }
    issued_at, expires_at = _parse_validity_period(signature)
    if issued_at and expires_at and expires_at <= issued_at:
        raise CheckFailed("`expiresAt` is not later than `issuedAt`")
    payloads = (SignedPayload(description, value, covers_entry),)
    return ParsedSignature(token, payloads, issued_at, expires_at)


def _check_profile_header(token: JwsToken, signer: str, typ: str) -> None:
    for name, required in (("alg", "ES256"), ("typ", typ)):
        if token.header.get(name) != required:
            raise CheckFailed(f"the header's `{name}` is not {required}")
    if not token.kid.startswith(f"{signer}#") or token.kid == f"{signer}#":
        raise CheckFailed(f"the header's `kid` is not {signer}# and a key's name")
    for name in _FORBIDDEN_HEADERS:
        if name in token.header:
            raise CheckFailed(f"the header may not have `{name}`")


def _parse_entry_signature(entry: Entry, manifest: Json) -> ParsedSignature:
    token = _parse_detached_token(manifest["signature"])
    _reject_ambiguous_entry(entry)
    unsigned_manifest = omit_members(manifest, "signature")
    unsigned_entry = {
        name: unsigned_manifest if value is manifest else value
        for name, value in entry.published.items()
    }
    payloads = (
        SignedPayload(
            "the trust manifest",
            unsigned_manifest,
            False,
            partial(_check_manifest_subject, entry, manifest),
        ),
        *_iter_entry_payloads(entry, unsigned_entry),
    )
    ordered_payloads = payloads if "subject" in manifest else (*payloads[1:], payloads[0])
    return ParsedSignature(token, ordered_payloads, *_parse_validity_period(manifest))


def _iter_entry_payloads(entry: Entry, unsigned_entry: Json) -> Iterator[SignedPayload]:
    """Yield the entry as it is, and as it was if third parties' manifests were added later."""
    yield SignedPayload("the whole entry", unsigned_entry, True)
    manifests = to_list(unsigned_entry.get("trustManifests"))
    is_publishers = [claims.is_publisher_manifest(manifest, entry) for manifest in manifests]
    if all(is_publishers):
        return
    description = "the whole entry, except for third parties' later trust manifests"
    yield SignedPayload(description, claims.omit_third_party_manifests(unsigned_entry, entry), True)
    if any(is_publishers) and not is_publishers[-1]:  # `ardor build` lists its own manifest last
        signed_count = len(manifests) - is_publishers[::-1].index(True)
        signed_entry = {**unsigned_entry, "trustManifests": manifests[:signed_count]}
        yield SignedPayload(description, signed_entry, True)


def _parse_catalog_string_signature(catalog: Json) -> ParsedSignature:
    token = _parse_detached_token(catalog["signature"])
    _reject_duplicate_keys(catalog)
    payload = SignedPayload("the whole catalog", omit_members(catalog, "signature"), True)
    return ParsedSignature(token, (payload,), *_parse_validity_period(catalog))


def _parse_detached_token(signature: Any) -> JwsToken:
    token = parse_token(signature)
    if token is None or token.payload:
        raise CheckIncomplete("the scheme is unknown: this is not a detached compact JWS")
    token.check_header()
    return token


def _check_manifest_subject(entry: Entry, manifest: Json) -> None:
    subject = get_object(manifest, "subject")
    if not (subject.get("type") and subject.get("digest") and manifest.get("issuedAt")):
        raise CheckIncomplete(
            "without `subject` and `issuedAt`, the signature is not bound to an entry"
        )
    signed_digest, entry_digest = (
        parse_digest(subject["digest"]),
        parse_digest(claims.get_member(entry, "digest")),
    )
    if not signed_digest:
        raise CheckFailed("the subject has no digest of SHA-256 or stronger")
    if entry_digest and len(entry_digest) == len(signed_digest) and entry_digest != signed_digest:
        raise CheckFailed(f"it was made for the digest {signed_digest}, not {entry_digest}")
    for name in ("identifier", "type", "url", "version"):
        if name in subject and subject[name] != entry.document.get(name):
            _check_subject_member(subject, entry, name)


def _check_subject_member(subject: Json, entry: Entry, name: str) -> None:
    signed_value, entry_value = subject.get(name), claims.get_member(entry, name)
    if signed_value != entry_value:
        raise CheckFailed(
            f"it was made for the {name} {format_truncated(signed_value)}, "
            f"not {format_truncated(entry_value)}",
            "content_mismatch" if name in ("identifier", "type") else None,
        )


def _parse_validity_period(container: Json) -> tuple[datetime | None, datetime | None]:
    def parse_member(name: str) -> datetime | None:
        if container.get(name) is None:
            return None
        if parsed := parse_time(get_string(container, name)):
            return parsed
        raise CheckFailed(f"`{name}` is not a time")

    return parse_member("issuedAt"), parse_member("expiresAt")


def _reject_duplicate_keys(signed: Json) -> None:
    if has_duplicate_keys(signed):
        raise CheckFailed("the signed JSON has a duplicate key")


def _reject_ambiguous_entry(entry: Entry) -> None:
    """Raise `CheckFailed` if `entry` has a duplicate key outside third parties' manifests."""
    published = entry.published
    if has_duplicate_keys(published):
        is_top_level = isinstance(published, DuplicateKeyObject)
        _reject_duplicate_keys(
            published if is_top_level else claims.omit_third_party_manifests(published, entry)
        )


def omit_members(members: Json, *names: str) -> Json:
    return {name: value for name, value in members.items() if name not in names}
