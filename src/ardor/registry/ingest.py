"""Stores each crawl result in one transaction, and schedules the next crawl of its source."""

import hashlib
import random
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ardor.catalog.identifier import get_key_publisher
from ardor.catalog.serialization import Json
from ardor.crawl.results import CrawledEntry, CrawlResult
from ardor.policy.reasons import SIGNATURE_LOST, SIGNATURE_OLDER, AdmissionReason
from ardor.policy.screening import KnownPublishers, screen_entry
from ardor.registry.copy_admission import decode_crawled_entry, decode_review_reasons
from ardor.registry.inherited_restrictions import store_routes
from ardor.search.embedding.model import EmbeddingModel
from ardor.settings import CrawlSettings
from ardor.store import entries, sources
from ardor.store.capacity import require_ingest_space
from ardor.store.changelog import Change, begin_change
from ardor.store.database import Database
from ardor.store.embeddings import EmbeddingCache
from ardor.store.records import CopyFingerprint, StoredSignature, StoredSource

_PUBLISHER_CACHE_SECONDS = 60
_MAX_BACKOFF_EXPONENT = 32
_MAX_JITTER_FACTOR = 1.1
_STATIC_INTERVAL_SECONDS = 7 * 86_400
"""A static submission is crawled only so that it gets the checks of a new release."""


def compute_crawl_delay(settings: CrawlSettings, failures: int, retry_after: float | None) -> float:
    """Return the seconds until the next crawl, after `failures` consecutive failures.

    The delay doubles with each failure, and respects the host's `retry_after`. Jitter
    spreads out sources that were added together.
    """
    delay = settings.interval_seconds
    if failures:
        backoff = min(settings.retry_seconds, delay) * 2.0 ** min(
            failures - 1, _MAX_BACKOFF_EXPONENT
        )
        delay = min(backoff, settings.max_delay_seconds)
    requested_delay = min(retry_after or 0, settings.max_delay_seconds)
    return max(delay, requested_delay) * random.uniform(1, _MAX_JITTER_FACTOR)


class VerifiedSource(NamedTuple):
    """A source that needs no fetch, with the result that a crawl would yield."""

    columns: Json
    previous: StoredSource | None
    """The row that `diff` is relative to; None for a new source."""
    result: CrawlResult
    diff: _CopyDiff


class CrawlIngester:
    """Stores the crawl results of new sources, and of those whose lease belongs to `holder`."""

    def __init__(
        self,
        database: Database,
        settings: CrawlSettings,
        model: EmbeddingModel,
        embedding_cache: EmbeddingCache,
    ) -> None:
        self._database = database
        self._settings = settings
        self._model = model
        self._embedding_cache = embedding_cache
        self.holder = uuid.uuid4().hex
        self._publishers = KnownPublishers()
        self._publishers_loaded_at = 0.0
        self._publishers_lock = threading.Lock()

    def store_result(
        self, source: StoredSource, result: CrawlResult, fingerprint: str | None
    ) -> bool:
        """Store `result`. Return False if `source` was removed or its lease was taken over.

        Raise `Unavailable` if the disk lacks space for the changed entries.
        """
        diff = _CopyDiff(
            self._database, self._model, source.id, result.entries, self._get_known_publishers()
        )
        if diff.changed:  # a crawl that only removes entries must always be stored
            contents = [*(row["record"] for row in diff.changed), *result.blobs.values()]
            require_ingest_space(self._database, sum(map(len, contents)))
        # Encode before the commit, so that no indexer has to wait for the embeddings.
        self._embedding_cache.get_or_encode(diff.texts)
        with begin_change(self._database) as change:
            current = sources.get_leased_source(change, source.id, self.holder)
            if current is None:
                return False
            entries.replace_copies(change, source.id, diff.changed, diff.dropped, diff.signed)
            entries.update_copy_records(change, diff.rerouted)
            columns = self._build_progress_columns(source, current, result, change.now)
            if result.entries is not None:
                _replace_blobs(change, source.id, result)
                columns["memory"] = result.cache_metadata
                store_routes(change, current, result.routes)
            if result.is_final and source.kind != "submission":
                columns["fingerprint"] = fingerprint
            sources.update_source(change, source.id, **columns)
        return True

    def prepare_sources(
        self, results: Iterable[tuple[Json, StoredSource | None, CrawlResult]]
    ) -> list[VerifiedSource]:
        """Screen and encode `results` in one batch. Each has a source's columns and stored row."""
        publishers, verified_sources = self._get_known_publishers(), []
        for columns, previous, result in results:
            source_id = previous.id if previous else None
            diff = _CopyDiff(self._database, self._model, source_id, result.entries, publishers)
            verified_sources.append(VerifiedSource(columns, previous, result, diff))
        self._embedding_cache.get_or_encode(
            [text for source in verified_sources for text in source.diff.texts]
        )
        return verified_sources

    def store_sources(self, change: Change, verified_sources: list[VerifiedSource]) -> list[int]:
        """Store `verified_sources` as crawled, and return their IDs.

        Each `previous` must be the current row, with no crawl pending or running.
        """
        new_sources = [source for source in verified_sources if not source.previous]
        rows = [self._build_crawled_columns(source, change.now) for source in new_sources]
        added = dict(zip(sources.add_sources(change, rows), new_sources, strict=True))
        sources.add_blobs(change, {id_: source.result.blobs for id_, source in added.items()})
        replaced = {source.previous.id: source for source in verified_sources if source.previous}
        sources.update_sources(
            change,
            {id_: self._build_crawled_columns(item, change.now) for id_, item in replaced.items()},
        )
        for source_id, (_, _, result, diff) in replaced.items():
            entries.replace_copies(change, source_id, [], diff.dropped, [])
            entries.update_copy_records(change, diff.rerouted)
            _replace_blobs(change, source_id, result)
        copy_rows: list[Json] = []
        signature_rows: list[Json] = []
        for source_id, source in (added | replaced).items():
            copy_rows += (row | {"source_id": source_id} for row in source.diff.changed)
            signature_rows += (row | {"source_id": source_id} for row in source.diff.signed)
        entries.put_copies(change, copy_rows, signature_rows)
        return [*added, *replaced]

    def _build_crawled_columns(self, source: VerifiedSource, now: float) -> Json:
        crawl_number = source.previous.requested_crawl + 1 if source.previous else 1
        verdicts = (entry.verdict for entry in source.result.entries or ())
        is_static = all(verdict.signature == "absent" for verdict in verdicts)
        fingerprint = sources.STATIC_FINGERPRINT if is_static else None
        return {
            **source.columns,
            **dict.fromkeys(("asked", "shown", "done"), crawl_number),
            **dict.fromkeys(("tried_at", "reached_at"), now),
            "failures": 0,
            "fingerprint": fingerprint,
            "next_at": now + self._compute_delay(fingerprint),
            "memory": source.result.cache_metadata,
            "report": _build_report(source.result),
        }

    def _build_progress_columns(
        self, leased: StoredSource, current: StoredSource, result: CrawlResult, now: float
    ) -> Json:
        """Return the source columns that record `result`. `leased` is the row at crawl start."""
        report = _build_report(result)
        columns: Json = {"shown": leased.requested_crawl, "tried_at": now, "report": report}
        if result.is_reachable:
            columns |= {"reached_at": now, "failures": 0}
        if result.is_final:
            failures = 0 if result.is_reachable else current.failures + 1
            delay = self._compute_delay(current.fingerprint, failures, result.retry_after)
            next_at = now + delay if current.requested_crawl == leased.requested_crawl else 0
            columns |= {"done": leased.requested_crawl, "failures": failures, "next_at": next_at}
            columns |= {"holder": None, "leased_until": 0}
        return columns

    def _compute_delay(
        self, fingerprint: str | None, failures: int = 0, retry_after: float | None = None
    ) -> float:
        delay = compute_crawl_delay(self._settings, failures, retry_after)
        if fingerprint == sources.STATIC_FINGERPRINT and not failures:
            return max(delay, _STATIC_INTERVAL_SECONDS * random.uniform(1, 2))
        return delay

    def _get_known_publishers(self) -> KnownPublishers:
        with self._publishers_lock:
            if time.time() - self._publishers_loaded_at > _PUBLISHER_CACHE_SECONDS:
                publishers = KnownPublishers()
                with self._database.begin_read() as connection:
                    for publisher in entries.list_trusted_publishers(connection):
                        publishers.add_publisher(publisher)
                self._publishers, self._publishers_loaded_at = publishers, time.time()
            return self._publishers


def _replace_blobs(change: Change, source_id: int, result: CrawlResult) -> None:
    used_digests = {metadata.digest for metadata in result.cache_metadata.values()}
    sources.replace_blobs(change, source_id, result.blobs, used_digests)


def _build_report(result: CrawlResult) -> Json:
    findings = [
        {"manifest": url, **msgspec.to_builtins(finding)} for url, finding in result.findings
    ]
    return {"events": result.events, "findings": findings}


class _CopyDiff:
    """The difference between a source's stored copies and its crawled entries.

    `source_id` is None for a source that is not stored yet.
    """

    def __init__(
        self,
        database: Database,
        model: EmbeddingModel,
        source_id: int | None,
        crawled_entries: list[CrawledEntry] | None,
        publishers: KnownPublishers,
    ) -> None:
        self.changed: list[Json] = []
        self.rerouted: list[Json] = []
        """Copies that differ only in `route_id`, and so keep their review reasons."""
        self.dropped: list[tuple[str, str]] = []
        self.signed: list[Json] = []
        self.texts: list[str] = []
        if crawled_entries is None:
            return
        self._source_id, self._publishers, self._now = source_id or 0, publishers, time.time()
        self._database = database
        self._signature_history: dict[str, dict[str, StoredSignature]] = defaultdict(dict)
        self._max_strengths: dict[str, int] = {}
        stored = {} if source_id is None else self._load_stored_state()
        for entry in crawled_entries:
            if self._compare_copy(entry, stored.pop((entry.key, entry.version), None)):
                self.texts += model.get_passage_texts(entry.document, entry.parts)
        self.dropped = list(stored)

    def _load_stored_state(self) -> dict[tuple[str, str], CopyFingerprint]:
        """Load the source's signature history, and return the fingerprints of its copies."""
        with self._database.begin_read() as connection:
            for row in entries.list_signature_history(connection, self._source_id):
                self._signature_history[row.key][row.version] = row
                self._max_strengths[row.key] = max(
                    self._max_strengths.get(row.key, 0), row.strength
                )
            return entries.get_fingerprints(connection, self._source_id)

    def _compare_copy(self, entry: CrawledEntry, old: CopyFingerprint | None) -> bool:
        """Record the row of `entry` if it changed. Return True if it needs embeddings now."""
        content = msgspec.json.encode(msgspec.structs.replace(entry, route_id=""))
        content_digest = hashlib.sha256(content).hexdigest()
        fingerprint = f"{content_digest} {entry.route_id}"
        if old and old.fingerprint == fingerprint:
            return False
        row = {
            **self._get_key_columns(entry),
            "fingerprint": fingerprint,
            "record": msgspec.json.encode(entry),
        }
        if old and old.fingerprint.startswith(content_digest):
            self.rerouted.append(row)
            return False
        reasons = self._find_review_reasons(entry, old)
        if reasons is None:
            return False
        publisher = get_key_publisher(entry.key)
        is_trusted = not (reasons or entry.verdict.failures or entry.authority == "unproven")
        if is_trusted:
            self._publishers.add_publisher(publisher)
        self.changed.append(
            {
                **row,
                "publisher": publisher,
                "trusted": is_trusted,
                "first_seen": old.first_seen if old else self._now,
                "concerns": reasons,
            }
        )
        return is_trusted

    def _find_review_reasons(
        self, entry: CrawledEntry, old: CopyFingerprint | None
    ) -> list[AdmissionReason] | None:
        """Return the reasons to hold `entry`, or None if it must not replace the row `old`."""
        reasons = self._check_signature(entry)
        old_reasons = decode_review_reasons(old) if old else []
        if old and reasons:
            previous = self._load_previous_copy(entry)
            if SIGNATURE_OLDER in reasons and not _is_artifact_swapped(previous, entry):
                return None  # an older signature never replaces a newer one
            was_never_signed = entry.version not in self._signature_history[entry.key]
            if (
                was_never_signed
                and SIGNATURE_LOST not in old_reasons
                and _has_same_artifact_reference(previous, entry)
            ):
                reasons = []  # it was stored before any other version was signed
        reasons += screen_entry(
            entry.document, [*entry.parts, *msgspec.to_builtins(entry.tools or [])]
        )
        publisher = get_key_publisher(entry.key)
        if imitated := self._publishers.find_imitated_publisher(publisher):
            reasons.append(AdmissionReason("lookalike_publisher", (publisher, imitated)))
        # A record also changes when a release rewords a check. That must not hold or release it.
        if (
            old
            and reasons != old_reasons
            and _has_same_content(self._load_previous_copy(entry), entry)
        ):
            return old_reasons
        return reasons

    def _check_signature(self, entry: CrawledEntry) -> list[AdmissionReason]:
        """Return review reasons if `entry` is signed more weakly or earlier than before.

        Strength is compared across all versions from this source, and time within one version.
        """
        verdict, history = entry.verdict, self._signature_history.get(entry.key, {})
        strength = (verdict.signature == "valid") + verdict.covers_entry
        if strength < self._max_strengths.get(entry.key, 0):
            return [SIGNATURE_LOST]
        if not strength:
            return []
        signed_at = verdict.signed_at.timestamp() if verdict.signed_at else 0
        if entry.version in history and signed_at < history[entry.version].signed_at:
            return [SIGNATURE_OLDER]
        self.signed.append(
            {**self._get_key_columns(entry), "strength": strength, "signed_at": signed_at}
        )
        return []

    def _load_previous_copy(self, entry: CrawledEntry) -> CrawledEntry:
        """Return the stored copy that `entry` would replace."""
        with self._database.begin_read() as connection:
            row = entries.get_copy(connection, self._source_id, entry.key, entry.version)
        if row:
            return decode_crawled_entry(row.record)
        return entry  # the source is gone, so none of this will be stored

    def _get_key_columns(self, entry: CrawledEntry) -> Json:
        return {"source_id": self._source_id, "key": entry.key, "version": entry.version}


def _has_same_artifact_reference(old: CrawledEntry, new: CrawledEntry) -> bool:
    """Return True if both copies reference the same artifact."""
    return all(old.document.get(name) == new.document.get(name) for name in ("url", "data"))


def _has_same_content(old: CrawledEntry, new: CrawledEntry) -> bool:
    """Return True if both copies have the same text, artifact and signature state."""
    old_content, new_content = (
        (
            copy.document,
            copy.parts,
            copy.tools,
            copy.verdict.artifact_digest,
            copy.verdict.signature,
            copy.verdict.covers_entry,
            copy.verdict.signed_at,
        )
        for copy in (old, new)
    )
    return old_content == new_content


def _is_artifact_swapped(old: CrawledEntry, new: CrawledEntry) -> bool:
    return (
        _has_same_artifact_reference(old, new)
        and old.verdict.artifact_digest != new.verdict.artifact_digest
    )
