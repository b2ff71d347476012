"""Reads an entry's trust claims, and checks claimed digests against content.

The members read here are untrusted and may hold any JSON value.
"""

import hashlib
import re
from base64 import b64decode
from collections.abc import Container, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, override
from urllib.parse import unquote_to_bytes

from ardor.catalog.entry import Entry
from ardor.catalog.identifier import MAX_IDENTITY_LENGTH, is_publisher_identity
from ardor.catalog.serialization import (
    Json,
    filter_objects,
    get_object,
    has_duplicate_keys,
    to_list,
    to_object,
)
from ardor.errors import format_truncated
from ardor.trust.verdict import Check, DigestState

MAX_TRUST_MANIFESTS = 16
MAX_MANIFEST_ITEMS = 32

TRUST_MEMBERS = frozenset({"digest", "trustManifest", "trustManifests"})

_DIGEST_PATTERN = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")


def get_member(entry: Entry, name: str) -> Any:
    """Return member `name` as published, or normalized if it was published under a JSON-LD name."""
    value = entry.published.get(name)
    return entry.document.get(name) if value is None else value


def get_trust_manifest(entry: Entry) -> Json:
    """Return the singular `trustManifest` of ARD v0.9 and v0.91."""
    return get_object(entry.document, "trustManifest")


def get_contributed_manifests(entry: Entry) -> list[Json]:
    """Return up to `MAX_TRUST_MANIFESTS` of `trustManifests`, each with a `contributor` string.

    The publisher's come first, so that third parties cannot push them past a limit.
    """
    return sorted(
        entry.document.get("trustManifests", ()),
        key=lambda manifest: not is_publisher_manifest(manifest, entry),
    )[:MAX_TRUST_MANIFESTS]


def get_attributed_items(entry: Entry, name: str) -> list[tuple[Json, str | None]]:
    """Return the `attestations` or `provenance` items, per `name`, of all trust manifests.

    Each is paired with its contributor, or with None if that is the publisher.
    """
    items: list[tuple[Json, str | None]] = [
        (item, None) for item in filter_objects(get_trust_manifest(entry).get(name))
    ]
    for manifest in get_contributed_manifests(entry):
        is_publisher = is_publisher_manifest(manifest, entry)
        third_party = None if is_publisher else manifest["contributor"][:MAX_IDENTITY_LENGTH]
        items += ((item, third_party) for item in filter_objects(manifest.get(name)))
    return items[:MAX_MANIFEST_ITEMS]


def get_manifest_items(entry: Entry, name: str) -> list[Json]:
    """Return the items of `get_attributed_items`, without their contributors."""
    return [item for item, _ in get_attributed_items(entry, name)]


def is_publisher_manifest(manifest: Any, entry: Entry) -> bool:
    """Return True if the `contributor` of `manifest` denotes the publisher of `entry`."""
    return is_publisher_identity(to_object(manifest).get("contributor"), entry.identifier)


def omit_third_party_manifests(members: Json, entry: Entry) -> Json:
    """Return `members`, a form of `entry`, with only the publisher's `trustManifests`, if any."""
    manifests = to_list(members.get("trustManifests"))
    result = {
        **members,
        "trustManifests": [
            manifest for manifest in manifests if is_publisher_manifest(manifest, entry)
        ],
    }
    if not result["trustManifests"]:
        del result["trustManifests"]
    return result


def get_enclosing_catalogs(entry: Entry, root: Json | None) -> list[Json]:
    """Return `root` and each inline catalog that contains `entry`; empty if `root` lacks it."""
    catalogs: list[Json] = []
    catalog, member = root or {}, None
    for index in entry.pointer.split("/")[2::3]:  # /entries/3/data/entries/0
        entries = catalog.get("entries")
        if not (isinstance(entries, list) and index.isdecimal()):
            return []
        catalogs.append(catalog)
        member = entries[int(index)] if int(index) < len(entries) else None
        catalog = get_object(member, "data") if isinstance(member, dict) else {}
    return catalogs if member is entry.published or member == entry.published else []


class DigestCheckResult(NamedTuple):
    state: DigestState
    actual_digest: str | None
    claimed_digest: str | None = None
    checks: tuple[Check, ...] = ()


def parse_digest(value: Any) -> str | None:
    """Return `value` in lowercase, or None if it is malformed or weaker than SHA-256."""
    return (
        value.lower()
        if isinstance(value, str) and _DIGEST_PATTERN.fullmatch(value.lower())
        else None
    )


def is_data_uri(uri: str) -> bool:
    return uri[:5].lower() == "data:"


class HashedContent:
    """Bytes with cached digests, so that they are hashed once for all entries."""

    def __init__(
        self, raw: bytes, sha256: str | None = None, claims_at_fetch: Container[str] | None = None
    ) -> None:
        self.raw = raw
        self.claims_at_fetch = claims_at_fetch
        """For a stale cached document, the claims that existed when it was fetched."""
        self._digests = {"sha256": sha256} if sha256 else {}

    def get_digest(self, algorithm: str = "sha256") -> str:
        if algorithm not in self._digests:
            self._digests[algorithm] = f"{algorithm}:{hashlib.new(algorithm, self.raw).hexdigest()}"
        return self._digests[algorithm]

    def matches_digest(self, digest: str) -> bool:
        return self.get_digest(digest.partition(":")[0]) == digest


class EvidenceDocuments(Mapping[str, bytes]):
    """Evidence by URL. Computed digests are retained across verifications."""

    def __init__(self, evidence: Mapping[str, bytes | HashedContent]) -> None:
        self._contents = {
            url: content if isinstance(content, HashedContent) else HashedContent(content)
            for url, content in evidence.items()
        }

    @override
    def __getitem__(self, url: str) -> bytes:
        return self._contents[url].raw

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    @override
    def __len__(self) -> int:
        return len(self._contents)

    def exclude_urls(self, urls: Container[str]) -> EvidenceDocuments:
        return EvidenceDocuments(
            {url: content for url, content in self._contents.items() if url not in urls}
        )

    def get_content(self, uri: str) -> HashedContent | None:
        """Return the document fetched from `uri`, or the decoded content of a `data:` URI."""
        return _decode_data_uri(uri) if is_data_uri(uri) else self._contents.get(uri)


def _decode_data_uri(data_uri: str) -> HashedContent | None:
    media_type, comma, text = data_uri.partition(",")
    try:
        raw = unquote_to_bytes(text)
        decoded = b64decode(raw + b"==") if media_type.lower().endswith(";base64") else raw
    except ValueError:
        return None
    return HashedContent(decoded) if comma else None


def check_extensions(entry: Entry, manifest: Json) -> Iterator[Check]:
    """Compare each extension of `entry` that the signed `manifest` selects with its digest."""
    from ardor.trust.jws import canonicalize_json

    extensions = to_object(get_member(entry, "extensions"))
    claimed_digests = get_object(get_object(manifest, "subject"), "extensionDigests")
    for key, value in islice(claimed_digests.items(), MAX_MANIFEST_ITEMS):
        content = canonicalize_json(extensions[key]) if key in extensions else None
        digest = parse_digest(value)
        is_match = bool(digest and content and HashedContent(content).matches_digest(digest))
        yield Check(
            "extension",
            "passed" if is_match else "failed",
            f"{format_truncated(key)} {'matches' if is_match else 'does not match'} "
            f"the digest that {manifest['contributor']} signed",
        )


def check_artifact(entry: Entry, documents: EvidenceDocuments) -> DigestCheckResult:
    """Compare the artifact with the `digest` of `entry` and of its trust manifest's subject."""
    from ardor.trust.jws import canonicalize_json  # validation does not load cryptography

    url, data = entry.document.get("url"), get_member(entry, "data")
    inline_content = None if url else canonicalize_json(data)
    content = (
        documents.get_content(url)
        if url
        else HashedContent(inline_content)
        if inline_content
        else None
    )
    actual_digest = content.get_digest() if content else None
    subject = get_object(get_trust_manifest(entry), "subject")
    claimed_values = [
        value for value in (get_member(entry, "digest"), subject.get("digest")) if value
    ]
    if not claimed_values:
        return DigestCheckResult("absent", actual_digest)
    digests = [digest for digest in map(parse_digest, claimed_values) if digest]
    state: DigestState
    if not digests:
        state, detail = (
            "unchecked",
            f"{format_truncated(claimed_values[0])} is not a SHA-256, SHA-384 or SHA-512 digest",
        )
    elif not url and (content is None or has_duplicate_keys(data)):
        state, detail = "mismatch", "the inline artifact has no canonical form, and so no digest"
    elif content is None:
        state, detail = "unchecked", "the artifact has not been fetched"
    elif mismatches := [digest for digest in digests if not content.matches_digest(digest)]:
        state, detail = "mismatch", f"the artifact is {actual_digest}, not {mismatches[0]}"
    else:
        state, detail = "matches", f"the artifact is {digests[0]}"
    check = Check(
        "digest",
        "passed" if state == "matches" else "failed" if state == "mismatch" else "incomplete",
        detail,
    )
    return DigestCheckResult(state, actual_digest, digests[0] if digests else None, (check,))
