"""The last valid version of each document of a source, retained between crawls.

A cached document proves a mismatch only for a digest that was claimed when it was fetched. If the
claim has changed since, the document may have changed too.
"""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ardor.catalog.entry import Entry
from ardor.catalog.serialization import get_object
from ardor.crawl.results import CacheMetadata
from ardor.trust import claims
from ardor.trust.claims import HashedContent, parse_digest

_SECONDS_PER_DAY = 86_400

BlobLoader = Callable[[str], Awaitable[bytes | None]]
"""Returns the stored bytes for a digest, or None if they are missing."""


@dataclass(frozen=True)
class CachedDocument:
    content: bytes
    metadata: CacheMetadata
    is_fresh: bool = False
    """True if its host served or revalidated it during this crawl."""

    @property
    def url(self) -> str:
        """The final URL, after redirects."""
        return self.metadata.route[-1]

    @cached_property
    def hashed(self) -> HashedContent:
        return HashedContent(
            self.content, self.metadata.digest, None if self.is_fresh else self.metadata.claims
        )


class DocumentCache:
    """One crawl's cache. Only documents stored during the crawl are exported to the next one."""

    def __init__(
        self,
        previous_metadata: Mapping[str, CacheMetadata],
        load_blob: BlobLoader | None,
        max_age_days: float,
    ) -> None:
        self.previous_metadata = previous_metadata
        self._load_blob = load_blob
        self._min_fetched_at = time.time() - max_age_days * _SECONDS_PER_DAY
        self._loaded_documents: dict[str, CachedDocument | None] = {}
        self._stored_documents: dict[str, CachedDocument] = {}
        self._dropped_digests: set[str] = set()

    async def load_document(self, key: str, *, can_expire: bool = True) -> CachedDocument | None:
        """Return the document that a previous crawl stored under `key`, if any.

        If `can_expire` is set, a document older than `crawl.remember_days` is ignored.
        """
        metadata = self.previous_metadata.get(key)
        if (
            not metadata
            or not self._load_blob
            or (can_expire and metadata.fetched_at < self._min_fetched_at)
        ):
            return None
        if key not in self._loaded_documents:
            content = await self._load_blob(metadata.digest)
            self._loaded_documents[key] = (
                None if content is None else CachedDocument(content, metadata)
            )
        return self._loaded_documents[key]

    def store_document(self, key: str, document: CachedDocument) -> None:
        """Retain `document` under `key` for the next crawl."""
        self._stored_documents[key] = document

    def export_state(self) -> tuple[dict[str, CacheMetadata], dict[str, bytes]]:
        """Return the metadata stored so far by key, and the blobs that the database may lack."""
        metadata_by_key = {
            key: document.metadata for key, document in self._stored_documents.items()
        }
        blobs = {
            document.metadata.digest: document.content
            for document in self._stored_documents.values()
        }
        persisted_digests = {
            document.metadata.digest for document in self._loaded_documents.values() if document
        } - self._dropped_digests
        self._dropped_digests |= {
            metadata.digest for metadata in self.previous_metadata.values()
        } - blobs.keys()
        return metadata_by_key, {
            digest: blobs[digest] for digest in blobs.keys() - persisted_digests
        }


def get_claimed_digests(entry: Entry, url: str) -> tuple[str, ...]:
    """Return the digests that `entry` claims for its artifact or attestation at `url`."""
    if claims.TRUST_MEMBERS.isdisjoint(entry.document):
        return ()
    claim_objects = [
        attestation
        for attestation in claims.get_manifest_items(entry, "attestations")
        if attestation.get("uri") == url
    ]
    if url == entry.document.get("url"):
        subject = get_object(claims.get_trust_manifest(entry), "subject")
        claim_objects += [{"digest": claims.get_member(entry, "digest")}, subject]
    return tuple(
        filter(None, (parse_digest(claim_object.get("digest")) for claim_object in claim_objects))
    )


def has_digest_mismatch(document: CachedDocument, claimed_digests: tuple[str, ...]) -> bool:
    """Return True if `document` does not match a digest in `claimed_digests`.

    A stale document is compared only with digests claimed when it was fetched.
    """
    comparable_digests = (
        digest
        for digest in claimed_digests
        if document.is_fresh or digest in document.metadata.claims
    )
    return not all(map(document.hashed.matches_digest, comparable_digests))


def is_older_than_claims(document: CachedDocument, claimed_digests: tuple[str, ...]) -> bool:
    """Return True if `document` differs from `claimed_digests` without proving a mismatch."""
    return not has_digest_mismatch(document, claimed_digests) and not all(
        map(document.hashed.matches_digest, claimed_digests)
    )
