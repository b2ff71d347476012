"""Consumes the change log, and applies changes of entries, sources and the policy to the view."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from ardor.catalog.artifacts import summarize_artifact
from ardor.catalog.entry import RevocationTarget, get_revocation_targets
from ardor.catalog.identifier import get_key_publisher, parse_identifier
from ardor.catalog.serialization import Json, format_time
from ardor.crawl.results import CrawledEntry
from ardor.errors import Unavailable
from ardor.policy.reasons import AdmissionReason
from ardor.policy.rules import Policy
from ardor.policy.screening import KnownPublishers, screen_entry
from ardor.registry.concurrency import PeriodicTask
from ardor.registry.copy_admission import (
    AdmissionResult,
    SourceState,
    admit_entry,
    build_served_entry,
    parse_inherited_restrictions,
)
from ardor.registry.replica.backfill import EmbeddingBackfill
from ardor.registry.replica.revocations import POLL_SECONDS
from ardor.registry.replica.slots import DEPRECATED, PROVEN, PUBLISHED, SOURCE, SlotMetadata
from ardor.registry.replica.view import ReplicaView
from ardor.search.backends import IndexDocument
from ardor.search.embedding.model import EmbeddingModel
from ardor.settings import GovernanceSettings, SourceSettings
from ardor.store import entries, governance, sources
from ardor.store.changelog import LogPosition, Topic, read_changes_since, read_head
from ardor.store.database import Database
from ardor.store.records import StoredSource

_BATCH_SIZE = 500
_DAY_SECONDS = 86_400
_SOURCE_CHECK_INTERVAL_SECONDS = 5
"""Interval between checks for failing sources that are now past `hide_unreachable_days`."""
_QUERY_TIMEOUT_SECONDS = 15
TOPICS: tuple[Topic, ...] = ("entries", "sources", "revocations", "policy")


class ExcludedEntry(NamedTuple):
    """A copy that admission does not serve. Copies that are merely outranked are not recorded."""

    key: str
    version: str
    source_id: int
    state: str
    reasons: tuple[AdmissionReason, ...]
    group_limits: tuple[frozenset[str], ...]
    targets: tuple[RevocationTarget, ...]
    """The revocation targets that cover it."""
    entry_json: bytes
    """Its served form. Empty if it needs a review and has never passed one."""


def load_source_states(
    rows: Iterable[StoredSource], connection: Connection, settings: GovernanceSettings
) -> dict[int, SourceState]:
    """Return the admission state of each source in `rows`, by ID."""
    quarantined = {
        row.value: row.reason
        for row in governance.list_revocations(connection)
        if row.kind == "source" and row.undone_at is None
    }
    min_reached_at = time.time() - settings.hide_unreachable_days * _DAY_SECONDS

    def get_state(row: StoredSource) -> SourceState:
        options = SourceSettings.model_validate(row.options)
        if row.location in quarantined:
            reason = AdmissionReason("source_quarantined", (quarantined[row.location],))
            return SourceState(options, reason)
        if row.failures and row.reached_at and row.reached_at < min_reached_at:
            reason = AdmissionReason("source_unreachable", (format_time(row.reached_at),))
            return SourceState(options, reason)
        return SourceState(options)

    return {
        row.id: get_state(row)._replace(inherited=parse_inherited_restrictions(row.inherited))
        for row in rows
    }


def get_entry_targets(entry: CrawledEntry, location: str) -> set[RevocationTarget]:
    """Return the revocation targets that cover `entry`, crawled from the source `location`."""
    verdict = entry.verdict
    digests = filter(None, (verdict.artifact_digest, verdict.claimed_digest))
    targets = get_revocation_targets(
        parse_identifier(entry.key), entry.resolved_version, digests, verdict.keys
    )
    return targets | {("source", location, "")}


def get_group_limits(
    copy: AdmissionResult, source: SourceSettings, override: Json
) -> tuple[frozenset[str], ...]:
    """Return the group limits of `copy`. A caller must be in one group of each."""
    limits = (source.groups, *copy.inherited.group_limits, override.get("groups"))
    return tuple(dict.fromkeys(frozenset(groups) for groups in limits if groups))


def _summarize_exclusions(excluded: dict[str, list[ExcludedEntry]]) -> Json:
    """Count the identifiers in `excluded`, each under the state of its first copy."""
    states = Counter(
        "quarantined" if copies[0].reasons[0].code == "source_quarantined" else copies[0].state
        for copies in excluded.values()
    )
    return {"count": len(excluded), "states": dict(states)} if excluded else {}


class Indexer:
    def __init__(
        self,
        database: Database,
        settings: GovernanceSettings,
        model: EmbeddingModel,
        backfill: EmbeddingBackfill,
        view: ReplicaView,
        stopping: threading.Event,
    ) -> None:
        self._database = database
        self._settings = settings
        self._model = model
        self._backfill = backfill
        backfill.read_texts = self._read_passage_texts
        self._view = view
        self._stopping = stopping
        self.task = PeriodicTask("indexing", self.apply_changes, POLL_SECONDS, stopping)
        self.applied_position: LogPosition | None = None
        """The last change that is in effect."""
        self.sources: dict[int, StoredSource] = {}
        self.source_states: dict[int, SourceState] = {}
        self.staged_source_states: dict[int, SourceState] = {}
        """The source states that the current step is indexing under."""
        self.checked_at: dict[int, str] = {}
        """The time of the last successful crawl of each source, as served in `ardor.checkedAt`."""
        self.excluded_entries: dict[str, list[ExcludedEntry]] = {}
        self.publishers = KnownPublishers()
        """The publishers that have had a served entry."""
        self._policy_text = ""
        self._policy_lock = threading.Lock()
        self._sources_checked_at = 0.0

    def apply_changes(self) -> None:
        """Index the changes since `applied_position`, or everything if the log lacks them."""
        self._view.delete_obsolete_slots()  # left by a failed step
        now = time.time()
        is_source_check_due = now - self._sources_checked_at > _SOURCE_CHECK_INTERVAL_SECONDS
        with self._database.begin_read(_QUERY_TIMEOUT_SECONDS) as connection:
            position, subjects = read_changes_since(connection, self.applied_position, TOPICS)
            if subjects is None or "policy" in subjects:
                self.load_policy()
            if subjects is None:
                keys = (
                    entries.list_keys(connection)
                    | self._view.slots.list_keys()
                    | self.excluded_entries.keys()
                )
                source_ids = self.sources.keys() | {
                    row.id for row in sources.list_sources(connection)
                }
            else:
                keys, source_ids = subjects.get("entries", set()), subjects.get("sources", set())
                if "revocations" in subjects:  # a quarantine may have begun or ended
                    source_ids |= self.sources.keys()
                if is_source_check_due:
                    source_ids |= {source.id for source in self.sources.values() if source.failures}
            rows = self._reindex_changes(connection, keys, source_ids)
            self._view.advance_position(position, is_reload=subjects is None)
            self._publish_sources(source_ids, rows)
        self.applied_position = position
        if is_source_check_due:
            self._sources_checked_at = now

    def load_policy(self) -> None:
        """Enforce the stored policy. The lock keeps an older read from replacing a newer one."""
        with self._policy_lock:
            with self._database.begin_read(_QUERY_TIMEOUT_SECONDS) as connection:
                text = read_head(connection).policy
            if text != self._policy_text:
                self._view.set_policy(Policy.parse(text))
                self._policy_text = text

    def _reindex_changes(
        self, connection: Connection, keys: set[str], source_ids: set[int]
    ) -> dict[int, StoredSource]:
        """Reindex `keys`, expired entries, and the entries of changed sources in `source_ids`.

        Return the sources in `source_ids` that still exist, by ID.
        """
        rows = {row.id: row for row in sources.list_sources(connection, source_ids)}
        states = load_source_states(rows.values(), connection, self._settings) if rows else {}
        self.staged_source_states = states
        changed_source_ids = [
            source_id
            for source_id, state in states.items()
            if self.source_states.get(source_id, state) != state
        ]
        expired_slots = self._view.snapshot.get_expired_slots(time.time())
        keys |= entries.list_keys(connection, changed_source_ids)
        keys |= {self._view.slots.metadata[slot].key for slot in expired_slots}
        self.checked_at |= {
            row.id: format_time(row.reached_at or row.added_at) for row in rows.values()
        }
        keys |= self._backfill.begin_indexing()
        if keys:
            self._reindex_entries(connection, keys, self.source_states | states)
        self._backfill.end_indexing(keys)
        # Deletion changes scores, so it must end before the change counts as applied.
        self._view.delete_obsolete_slots()
        return rows

    def _publish_sources(self, source_ids: set[int], rows: dict[int, StoredSource]) -> None:
        """Replace the sources in `source_ids` with `rows`. Those without a row were removed."""
        if source_ids:
            remaining_ids = (self.sources.keys() - source_ids) | rows.keys()
            states = self.source_states | self.staged_source_states
            self.sources = _select_items(self.sources | rows, remaining_ids)
            self.source_states = _select_items(states, remaining_ids)
            self.checked_at = _select_items(self.checked_at, remaining_ids)

    def _reindex_entries(
        self, connection: Connection, keys: set[str], source_states: dict[int, SourceState]
    ) -> None:
        """Evaluate admission for `keys`, and replace their slots in one commit."""
        now = datetime.now(UTC)
        excluded = {key: copies for key, copies in self.excluded_entries.items() if key not in keys}

        def iter_batches() -> Iterator[Iterator[tuple[SlotMetadata, IndexDocument]]]:
            all_records = entries.iter_entry_records(connection, sorted(keys))
            for batch in batched(all_records, _BATCH_SIZE, strict=False):
                if self._stopping.is_set():
                    raise Unavailable("the registry is shutting down")
                served: list[tuple[AdmissionResult, Json]] = []
                for records in batch:
                    for copy in admit_entry(records, source_states, now):
                        if copy.state == "served":
                            copy.entry = self._add_missing_tools(copy.entry, copy.source_id)
                            served.append((copy, records.override))
                        elif copy.state != "outranked":
                            source = source_states[copy.source_id].options
                            excluded_entry = _build_excluded_entry(copy, source, records, now)
                            excluded.setdefault(records.key, []).append(excluded_entry)
                yield self._build_documents(served, source_states, now)

        staged_slots = self._view.stage_entries(iter_batches())
        self._view.commit_entries(keys, staged_slots, _summarize_exclusions(excluded))
        self.excluded_entries = excluded
        metadata = self._view.slots.metadata
        for publisher in {get_key_publisher(metadata[slot].key) for slot in staged_slots}:
            self.publishers.add_publisher(publisher)

    def _read_passage_texts(self, keys: list[str]) -> list[str]:
        """Return the passage texts of the served copies of `keys`. Any thread may call it."""
        with self._database.begin_read(_QUERY_TIMEOUT_SECONDS) as connection:
            all_records = list(entries.iter_entry_records(connection, keys))
            source_ids = {copy.source_id for records in all_records for copy in records.copies}
            rows = sources.list_sources(connection, source_ids)
            states = load_source_states(rows, connection, self._settings)
        now = datetime.now(UTC)
        served_entries = (
            self._add_missing_tools(copy.entry, copy.source_id)
            for records in all_records
            for copy in admit_entry(records, states, now)
            if copy.state == "served"
        )
        return [
            text
            for entry in served_entries
            for text in self._model.get_passage_texts(entry.document, entry.parts)
        ]

    def _add_missing_tools(self, entry: CrawledEntry, source_id: int) -> CrawledEntry:
        """Read the tools of a record that was stored without them from its stored artifact.

        If they fail screening, `entry` is returned as it is, and its next crawl holds it.
        """
        if entry.tools is not None or not entry.parts:
            return entry
        digest = None if "data" in entry.document else entry.verdict.artifact_digest
        content = sources.load_blob(self._database, source_id, digest) if digest else None
        parts, _, tools = summarize_artifact(entry.document, content)
        if not tools or screen_entry({}, msgspec.to_builtins(tools)):
            return entry
        return msgspec.structs.replace(entry, parts=parts, tools=tools)

    def _build_documents(
        self,
        served: list[tuple[AdmissionResult, Json]],
        source_states: dict[int, SourceState],
        now: datetime,
    ) -> Iterator[tuple[SlotMetadata, IndexDocument]]:
        """Yield the index input for each copy and override in `served`. The view sets its keys."""
        texts_by_copy = [
            (copy.entry.key, self._model.get_passage_texts(copy.entry.document, copy.entry.parts))
            for copy, _ in served
        ]
        embeddings = self._backfill.load_embeddings(texts_by_copy)
        for (copy, override), (vectors, multilingual_vectors) in zip(
            served, embeddings, strict=True
        ):
            entry, served_entry = copy.entry, build_served_entry(copy.entry, override, now)
            expiry = entry.verdict.get_next_expiry(now)
            source = source_states[copy.source_id].options
            metadata = SlotMetadata(
                entry.key,
                entry.version,
                entry.resolved_version,
                copy.source_id,
                copy.first_seen,
                entry.members,
                _intern_labels(_compute_labels(copy, served_entry, source, override)),
                expiry.timestamp() if expiry else None,
            )
            tools = dict(enumerate(entry.tools or ()))
            yield (
                metadata,
                IndexDocument(
                    0, served_entry, entry.host, entry.parts, vectors, tools, multilingual_vectors
                ),
            )


def _build_excluded_entry(
    copy: AdmissionResult, source: SourceSettings, records: entries.EntryRecords, now: datetime
) -> ExcludedEntry:
    entry, override = copy.entry, records.override
    needs_review = source.review or copy.inherited.requires_review or entry.authority == "unproven"
    was_approved = any(
        decision.approved and decision.source_id == copy.source_id for decision in records.decisions
    )
    is_unreviewed = needs_review and not was_approved
    return ExcludedEntry(
        entry.key,
        entry.version,
        copy.source_id,
        copy.state,
        copy.reasons,
        get_group_limits(copy, source, override),
        tuple(get_entry_targets(entry, source.location)),
        b"" if is_unreviewed else msgspec.json.encode(build_served_entry(entry, override, now)),
    )


def _compute_labels(
    copy: AdmissionResult, served_entry: Json, source: SourceSettings, override: Json
) -> frozenset[Hashable]:
    targets = get_entry_targets(copy.entry, source.location)
    labels: set[Hashable] = {target for target in targets if target[0] != "identifier"}
    labels.add((SOURCE, copy.source_id))
    labels.update(get_group_limits(copy, source, override))
    if served_entry["ardor"]["lifecycle"] == "deprecated":
        labels.add(DEPRECATED)
    if override.get("publish", source.publish):
        labels.add(PUBLISHED)
    publisher = get_key_publisher(copy.entry.key)
    if publisher and copy.entry.authority in ("operator", "origin", "signed"):
        labels.add((PROVEN, publisher))
    return frozenset(labels)


@lru_cache(maxsize=1024)
def _intern_labels(labels: frozenset[Hashable]) -> tuple[Hashable, ...]:
    """Return a shared tuple. Most entries of a source have equal labels, so this saves memory."""
    return tuple(labels)


def _select_items[T](values_by_id: dict[int, T], source_ids: set[int]) -> dict[int, T]:
    return {source_id: values_by_id[source_id] for source_id in source_ids}
