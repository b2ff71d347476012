"""Fetches evidence (keys, artifacts and attestations) and verifies each entry against it.

Cached evidence never expires, so a failed fetch changes no verdict. `verify_entries` does no I/O.
"""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from typing import NamedTuple

from ardor.catalog import media
from ardor.catalog.artifacts import ArtifactSummary, summarize_artifact
from ardor.catalog.display_names import resolve_display_name
from ardor.catalog.entry import Entry
from ardor.catalog.identifier import is_publisher_identity
from ardor.catalog.manifest import Manifest
from ardor.catalog.serialization import Json
from ardor.config import MIB, Limits
from ardor.crawl.cache import CachedDocument, get_claimed_digests, is_older_than_claims
from ardor.crawl.concurrency import map_concurrently
from ardor.crawl.manifest_routes import compute_route_id
from ardor.crawl.manifests import FetchedManifest
from ardor.crawl.origin import SourceOrigin
from ardor.crawl.parsers import check_document, check_key_document
from ardor.crawl.results import CrawledEntry, compute_precedence
from ardor.crawl.session import CrawlSession, DocumentKind, FetchRequest
from ardor.policy.screening import remove_flagged_manifests
from ardor.trust.claims import EvidenceDocuments
from ardor.trust.verdict import Verdict
from ardor.trust.verifier import Verifier

_MAX_KEY_DOCUMENT_BYTES = MIB
_MAX_CLAIMS_PER_DOCUMENT = 256
_LARGE_ARTIFACT_BYTES = 16_384
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+", re.ASCII)


class EvidenceRequest(NamedTuple):
    """A document to fetch. See `FetchRequest.anonymous`."""

    url: str
    kind: DocumentKind
    anonymous: bool


@dataclass(slots=True)
class EvidenceClaims:
    """The media type and digests that entries claim for one document."""

    type: str
    claimed_digests: frozenset[str] = frozenset()
    """Digests of its bytes; for a key document, `compute_key_claim` of each referenced key."""
    is_publisher_key: bool = False
    """True for a key document on the host of a publisher whose entry refers to it."""
    is_optional: bool = False
    """True if the document is only a candidate, whose absence is not an error."""


def collect_evidence_claims(
    fetched_manifests: list[FetchedManifest], verifier: Verifier, source_origin: SourceOrigin
) -> dict[EvidenceRequest, EvidenceClaims]:
    """Return each document that `verifier` requires, with the claims made about it."""
    evidence_claims: dict[EvidenceRequest, EvidenceClaims] = {}
    for fetched in fetched_manifests:
        for entry in fetched.manifest.entries:
            for required in verifier.list_required_documents(entry, fetched.manifest):
                if required.kind == "artifact" and required.url in fetched.hosted_artifacts:
                    continue
                media_type = entry.type if required.kind == "artifact" else ""
                if required.kind == "key":
                    claimed_digests = verifier.get_key_claims(entry, fetched.manifest, required.url)
                else:
                    claimed_digests = get_claimed_digests(entry, required.url)
                if claimed_digests or media_type not in (media.REGISTRY, media.CATALOG):
                    anonymous = source_origin.is_anonymous_fetch(
                        required.url, is_same_origin=fetched.authority_context.is_same_origin
                    )
                    document_claims = evidence_claims.setdefault(
                        EvidenceRequest(required.url, required.kind, anonymous),
                        EvidenceClaims(media_type),
                    )
                    if required.kind == "key":
                        document_claims.is_publisher_key |= is_publisher_identity(
                            required.url, entry.identifier
                        )
                    if (
                        claimed_digests
                        and len(document_claims.claimed_digests) < _MAX_CLAIMS_PER_DOCUMENT
                    ):
                        document_claims.claimed_digests = document_claims.claimed_digests.union(
                            claimed_digests
                        )
    return evidence_claims


def collect_card_key_requests(
    fetched_manifests: list[FetchedManifest],
    evidence: EvidenceCollector,
    verifier: Verifier,
    source_origin: SourceOrigin,
) -> list[EvidenceRequest]:
    """Return the key documents for the signed agent cards that are inline or in `evidence`."""
    get_documents = cache(evidence.get_documents)
    requests: dict[EvidenceRequest, None] = {}
    for fetched in fetched_manifests:
        is_same_origin = fetched.authority_context.is_same_origin
        for entry in (entry for entry in fetched.manifest.entries if entry.type == media.A2A):
            url = entry.document.get("url", "")
            card = fetched.hosted_artifacts.get(url) or get_documents(
                is_same_origin=is_same_origin
            ).get(url)
            documents = EvidenceDocuments({url: card.hashed} if card else {})
            for key_url in verifier.list_card_key_urls(entry, documents):
                anonymous = source_origin.is_anonymous_fetch(key_url, is_same_origin=is_same_origin)
                requests[EvidenceRequest(key_url, "key", anonymous)] = None
    return list(requests)


class EvidenceCollector:
    """Fetches and holds the evidence of one crawl, within the source's budgets."""

    def __init__(
        self,
        session: CrawlSession,
        evidence_claims: dict[EvidenceRequest, EvidenceClaims],
        limits: Limits,
    ) -> None:
        self._session = session
        self._evidence_claims = evidence_claims
        self._limits = limits
        self._documents: dict[EvidenceRequest, CachedDocument] = {}
        self.size = 0
        """Total size in bytes of the documents held."""

    def get_documents(self, *, is_same_origin: bool) -> dict[str, CachedDocument]:
        """Return the evidence by URL, for same-origin catalogs or for third-party ones.

        If a URL was fetched both as a key document and as another kind, the key document is
        returned.
        """
        source_origin = self._session.source_origin
        ordered = sorted(self._documents.items(), key=lambda item: item[0].kind == "key")
        return {
            request.url: document
            for request, document in ordered
            if request.anonymous
            == source_origin.is_anonymous_fetch(request.url, is_same_origin=is_same_origin)
        }

    def add_optional_keys(self, requests: list[EvidenceRequest]) -> list[EvidenceRequest]:
        """Add the key documents in `requests`, and return those that are new."""
        new_requests = [request for request in requests if request not in self._evidence_claims]
        for request in new_requests:
            self._evidence_claims[request] = EvidenceClaims("", is_optional=True)
        return new_requests

    async def load_cached_documents(self, requests: Iterable[EvidenceRequest]) -> None:
        cache = self._session.cache
        for request in requests if cache.previous_metadata else ():
            if document := await self._session.load_cached_document(
                fetch_request := self._build_fetch_request(request)
            ):
                cache.store_document(fetch_request.cache_key, document)
                self._add_document(request, document)

    async def fetch_keys(self, candidates: Iterable[EvidenceRequest]) -> None:
        """Fetch the key documents among `candidates`. Publishers' come first within the limits."""
        requests = [request for request in candidates if request.kind == "key"]
        requests.sort(key=lambda request: not self._evidence_claims[request].is_publisher_key)
        self._session.start_stage("catalogs_seconds")
        await map_concurrently(self._fetch_evidence, self._apply_count_limit(requests, "max_keys"))

    def plan_bulk_requests(self) -> list[EvidenceRequest]:
        """Return the artifacts and attestations to fetch, up to `crawl.max_artifacts`.

        Those with a claimed digest come first. The rest are shuffled, so that repeated crawls
        eventually fetch all documents of a source that exceeds the limit.
        """
        requests = self._filter_reachable(
            [request for request in self._evidence_claims if request.kind != "key"]
        )
        requests.sort(
            key=lambda request: (
                not self._evidence_claims[request].claimed_digests,
                random.random(),
            )
        )
        return self._apply_count_limit(requests, "max_artifacts")

    async def fetch_bulk(self, requests: list[EvidenceRequest]) -> None:
        self._session.start_stage("artifacts_seconds")
        await map_concurrently(self._fetch_evidence, requests)

    def _filter_reachable(self, requests: list[EvidenceRequest]) -> list[EvidenceRequest]:
        is_skipped = cache(self._session.fetcher.is_skipped_offline)
        reachable = [
            request
            for request in requests
            if not is_skipped("/".join(request.url.split("/", 3)[:3]))
        ]
        if skipped_count := len(requests) - len(reachable):
            self._session.log.add_event(
                "", "failed", f"offline: {skipped_count:,} artifacts not fetched"
            )
        return reachable

    def _apply_count_limit(
        self, requests: list[EvidenceRequest], setting: str
    ) -> list[EvidenceRequest]:
        limit: int = getattr(self._session.settings, setting)
        if len(requests) > limit:
            detail = (
                f"this and {len(requests) - limit - 1:,} more exceed crawl.{setting} ({limit:,})"
            )
            self._session.log.add_event(requests[limit].url, "refused", detail)
        return requests[:limit]

    async def _fetch_evidence(self, request: EvidenceRequest) -> None:
        session, limit = self._session, self._session.settings.artifacts_bytes
        if self.size >= limit and request not in self._documents:
            detail = f"the source exceeds crawl.artifacts_bytes ({limit:,})"
            session.log.add_event(request.url, "refused", detail)
        elif result := await session.fetch_document(
            self._build_fetch_request(request), self._create_validator(request)
        ):
            self._add_document(request, result.document)

    def _add_document(self, request: EvidenceRequest, document: CachedDocument) -> None:
        replaced = self._documents.get(request)
        self.size += len(document.content) - (len(replaced.content) if replaced else 0)
        self._documents[request] = document

    def _build_fetch_request(self, request: EvidenceRequest) -> FetchRequest:
        document_claims = self._evidence_claims[request]
        create_request = partial(
            FetchRequest,
            request.url,
            request.kind,
            claims=tuple(sorted(document_claims.claimed_digests)),
            anonymous=request.anonymous,
        )
        if request.kind == "key":
            return create_request(
                _MAX_KEY_DOCUMENT_BYTES,
                timeout_seconds=self._session.settings.probe_seconds,
                optional=document_claims.is_optional,
            )
        accept = (
            f"{document_claims.type}, */*;q=0.5"
            if _MEDIA_TYPE.fullmatch(document_claims.type)
            else "*/*"
        )
        return create_request(self._limits.artifact_bytes, accept)

    def _create_validator(self, request: EvidenceRequest) -> Callable[[CachedDocument], None]:
        document_claims = self._evidence_claims[request]

        def validate_document(document: CachedDocument) -> None:
            if request.kind == "key":
                check_key_document(request.url, document.content)
            elif document.is_fresh and not any(
                map(document.hashed.matches_digest, document_claims.claimed_digests)
            ):
                check_document(document.content, document_claims.type)

        return validate_document


def verify_entries(
    fetched_manifests: list[FetchedManifest],
    documents: Mapping[bool, Mapping[str, CachedDocument]],
    verifier: Verifier,
    now: datetime,
) -> list[CrawledEntry]:
    """Verify the entries of `fetched_manifests` and return the preferred copy of each.

    `documents` maps each value of `AuthorityContext.is_same_origin` to the evidence by URL.
    """
    entry_verifiers = {
        is_same_origin: _EntryVerifier(documents_by_url, verifier, now)
        for is_same_origin, documents_by_url in documents.items()
    }
    preferred_copies: dict[tuple[str, str], CrawledEntry] = {}
    for fetched in fetched_manifests:
        is_same_origin, manifest = fetched.authority_context.is_same_origin, fetched.manifest
        entry_verifier = entry_verifiers[is_same_origin]
        if hosted := fetched.hosted_artifacts:
            entry_verifier = _EntryVerifier({**documents[is_same_origin], **hosted}, verifier, now)
        location, route_id = fetched.public_url, compute_route_id(fetched)
        entries = [
            entry
            for entry in manifest.entries
            if not _is_outranked(entry, fetched, preferred_copies)
        ]
        for entry, verdict in entry_verifier.compute_verdicts(entries, manifest):
            summary = entry_verifier.get_summary(entry)
            candidate = CrawledEntry(
                entry.key,
                entry.version,
                entry_verifier.resolve_document(entry),
                fetched.authority_context.get_authority(entry, verdict),
                verdict,
                entry.host,
                entry.members,
                summary.parts,
                location,
                _compute_rank(entry, fetched),
                route_id,
                is_hosted=entry.document.get("url") in hosted,
                artifact_version="" if entry.version else summary.version,
                tools=summary.tools if summary.parts else None,
            )
            preferred = preferred_copies.setdefault((candidate.key, candidate.version), candidate)
            if preferred is not candidate and candidate.precedence < preferred.precedence:
                preferred_copies[candidate.key, candidate.version] = candidate
    return list(preferred_copies.values())


class _EntryVerifier:
    """Verifies entries and summarizes their artifacts, using one set of evidence documents."""

    def __init__(
        self, documents: Mapping[str, CachedDocument], verifier: Verifier, now: datetime
    ) -> None:
        self._stale_documents = {
            url: document for url, document in documents.items() if not document.is_fresh
        }
        self._evidence = EvidenceDocuments(
            {url: document.hashed for url, document in documents.items()}
        )
        self._verifier = verifier
        self._now = now
        self._summary_cache: dict[tuple[str, str], ArtifactSummary] = {}

    def compute_verdicts(
        self, entries: list[Entry], manifest: Manifest
    ) -> Iterator[tuple[Entry, Verdict]]:
        """Verify `entries`, ignoring cached documents that predate an entry's current claims."""
        current_entries: list[Entry] = []
        changed_entries: list[Entry] = []
        outdated_urls: set[str] = set()
        for entry in entries:
            urls = self._find_outdated_urls(entry, manifest) if self._stale_documents else []
            (changed_entries if urls else current_entries).append(entry)
            outdated_urls.update(urls)
        results = self._verifier.verify_entries(
            current_entries, manifest, self._evidence, self._now
        )
        if changed_entries:
            evidence = self._evidence.exclude_urls(outdated_urls)
            results += self._verifier.verify_entries(changed_entries, manifest, evidence, self._now)
        return zip(current_entries + changed_entries, results, strict=True)

    def resolve_document(self, entry: Entry) -> Json:
        """Return the document to store, named after its fetched artifact if it has no name."""
        document = remove_flagged_manifests(entry.document)
        name = resolve_display_name(entry, self._evidence.get(document.get("url", "")))
        return document if name == document["displayName"] else {**document, "displayName": name}

    def get_summary(self, entry: Entry) -> ArtifactSummary:
        """Summarize the artifact of `entry`. A large one is parsed once for all entries."""
        content = self._evidence.get(url := entry.document.get("url", ""))
        if not content or len(content) <= _LARGE_ARTIFACT_BYTES:
            return summarize_artifact(entry.document, content)
        if (url, entry.type) not in self._summary_cache:
            self._summary_cache[url, entry.type] = summarize_artifact({"type": entry.type}, content)
        return self._summary_cache[url, entry.type]

    def _find_outdated_urls(self, entry: Entry, manifest: Manifest) -> list[str]:
        required_urls = (
            required.url for required in self._verifier.list_required_documents(entry, manifest)
        )
        stale = self._stale_documents
        return [
            url
            for url in required_urls
            if url in stale and is_older_than_claims(stale[url], get_claimed_digests(entry, url))
        ]


def _is_outranked(
    entry: Entry, fetched: FetchedManifest, preferred_copies: Mapping[tuple[str, str], CrawledEntry]
) -> bool:
    """Return True if a copy in `preferred_copies` outranks `entry` whatever its verdict.

    This avoids verifying most entries of a site's second well-known manifest.
    """
    preferred = preferred_copies.get((entry.key, entry.version))
    if preferred is None or preferred.authority in ("signed", "unproven"):
        return False
    authority = fetched.authority_context.get_authority(entry, Verdict())
    return preferred.precedence <= compute_precedence(authority, _compute_rank(entry, fetched))


def _compute_rank(entry: Entry, fetched: FetchedManifest) -> tuple[int, int]:
    return fetched.depth + entry.depth, int(not fetched.location.endswith("/ard.json"))
