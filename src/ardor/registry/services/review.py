"""The review queue: lists held copies, compares them with approved ones, records decisions."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import format_time
from ardor.errors import InvalidArgument, NotFound
from ardor.policy.authorization import Caller, format_caller, require_role
from ardor.policy.reasons import format_reasons
from ardor.registry.copy_admission import AdmissionResult, admit_entry, decode_crawled_entry
from ardor.registry.replica.consistency import ChangeCoordinator
from ardor.registry.replica.indexer import get_entry_targets, load_source_states
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.replica.revocations import RevocationWatcher
from ardor.registry.review.comparison import compare_copies, compare_with_rejected
from ardor.registry.services.requests import Decide
from ardor.registry.services.responses import (
    ActiveDecision,
    DecidedEntry,
    ReviewDetail,
    ReviewItem,
    ReviewQueue,
)
from ardor.settings import Settings
from ardor.store import entries, sources
from ardor.store.database import Database
from ardor.store.entries import EntryRecords
from ardor.store.records import StoredDecision, StoredSource

_DIFF_BUDGET_SECONDS = 2
_DIFF_BUDGET_CHARACTERS = 2_000_000

_DecidedCopy = tuple[AdmissionResult, StoredDecision | None]
"""A copy, and the active decision on its content."""
_CopyCache = dict[str, dict[str, list[_DecidedCopy]]]
"""Copies by identifier and version, so that a batch of decisions evaluates an identifier once."""


class _ExcludedCopy(NamedTuple):
    item: ReviewItem
    copy: AdmissionResult
    rejection: StoredDecision | None
    """The decision that `item.last_rejection` describes."""


class DecisionConflictError(InvalidArgument):
    """A decision would reverse one that the reviewer has not seen."""

    def __init__(self, active_decision: StoredDecision) -> None:
        self.summary = _format_decision(active_decision)
        super().__init__(
            f"{self.summary}; to overturn that decision, pass `--overturn {active_decision.id}` "
            "(`overturns` in the API)"
        )


def admit_stored_entry(
    connection: Connection, key: str, settings: Settings
) -> tuple[EntryRecords, list[AdmissionResult], dict[int, StoredSource]]:
    """Return the records of `key`, the admission result of each copy, and their sources by ID."""
    [records] = entries.iter_entry_records(connection, [key])
    stored_sources = sources.list_sources(connection, {copy.source_id for copy in records.copies})
    source_states = load_source_states(stored_sources, connection, settings.governance)
    return (
        records,
        admit_entry(records, source_states, datetime.now(UTC)),
        {source.id: source for source in stored_sources},
    )


class ReviewService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        changes: ChangeCoordinator,
        inspector: ReplicaInspector,
        revocations: RevocationWatcher,
    ) -> None:
        self._database = database
        self._settings = settings
        self._changes = changes
        self._inspector = inspector
        self._revocations = revocations

    def list_queue(
        self,
        caller: Caller,
        state: str = "held",
        offset: int = 0,
        limit: int = 100,
        *,
        with_content: bool = False,
    ) -> ReviewQueue:
        """Return a page of the copies in `state`: `held`, `rejected` or `faulty`.

        With `with_content`, each item is a `ReviewDetail`.
        """
        require_role(caller, "curator")
        queue = sorted(
            entry for entry in self._inspector.iter_excluded_entries() if entry.state == state
        )
        page = queue[offset : offset + limit]
        page_keys = {(entry.key, entry.version, entry.source_id) for entry in page}
        copies = [
            copy
            for key in dict.fromkeys(entry.key for entry in page)
            for copy in self._describe_copies(key)
            if (key, copy.item.version, copy.item.source_id) in page_keys
            and copy.item.state == state
        ]
        items = self._add_diffs(copies) if with_content else [copy.item for copy in copies]
        return ReviewQueue(items=list(items), total=len(queue))

    def get_review(
        self, caller: Caller, identifier: str, content: str = "", offset: int = 0
    ) -> list[ReviewDetail]:
        """Return each copy of `identifier` that is not served, with a page of its diff.

        `content` selects one copy, and `offset` is the `nextOffset` of its previous page.
        """
        require_role(caller, "curator")
        if offset and not content:
            raise InvalidArgument("`offset` needs `content`, the digest of the copy being read")
        key = parse_identifier(identifier).key
        copies = [copy for copy in self._describe_copies(key) if content in ("", copy.item.content)]
        if copies:
            return self._add_diffs(copies, offset)
        if approval := self._find_approval(key, content):
            raise NotFound(f"{_format_decision(approval)}, so it is not held")
        if content:
            raise NotFound(f"{identifier} has changed since it was shown; look at the queue again")
        raise NotFound(f"{identifier} is not held; `ardor why` shows its state")

    def record_decisions(self, caller: Caller, decisions: list[Decide]) -> list[DecidedEntry]:
        """Record all of `decisions` in one transaction, or none of them.

        Raises `NotFound` if a copy has changed or does not await the decision, and
        `InvalidArgument` if a decision is incomplete, ambiguous or conflicts with an active one.
        """
        require_role(caller, "curator")
        if any(not (decision.approve or decision.reason) for decision in decisions):
            raise InvalidArgument("a rejection needs a reason")
        if any(decision.approve and not decision.content for decision in decisions):
            raise InvalidArgument("an approval needs `content`, the digest of what was reviewed")
        decided_entries = []
        with self._changes.apply_change() as change:
            cache: _CopyCache = {}
            for decision in decisions:
                copy, active_decision = self._find_decided_copy(change.connection, decision, cache)
                _require_seen_decision(decision, active_decision)
                entry = copy.entry
                del cache[entry.key][entry.version]  # this decision changes that version's state
                entries.add_decision(
                    change,
                    key=entry.key,
                    version=entry.version,
                    source_id=copy.source_id,
                    content=copy.content_digest,
                    approved=decision.approve,
                    reason=decision.reason,
                    actor=caller.id,
                    actor_name=caller.name or None,
                    record=msgspec.json.encode(entry),
                )
                subject = {
                    "identifier": entry.key,
                    "version": entry.version,
                    "content": copy.content_digest,
                }
                notes = self._list_hidden_notes(change.connection, copy) if decision.approve else []
                decided_entries.append(DecidedEntry(**subject, notes=notes))
                action = "entry.approve" if decision.approve else "entry.reject"
                change.record_event(caller, action, subject | {"reason": decision.reason})
        return decided_entries

    def _list_hidden_notes(self, connection: Connection, copy: AdmissionResult) -> list[str]:
        """Return a note on each revocation that hides `copy` although it is approved."""
        [source] = sources.list_sources(connection, [copy.source_id])
        return [
            f"{copy.entry.key} stays hidden by {revocation}"
            for revocation in self._list_revocations(copy, source)
        ]

    def _list_revocations(self, copy: AdmissionResult, source: StoredSource) -> list[str]:
        targets = get_entry_targets(copy.entry, source.location)
        return self._revocations.describe_revocations(targets)

    def _find_approval(self, key: str, content: str) -> StoredDecision | None:
        """Return the active approval of a stored copy of `key`, with `content` if that is set."""
        with self._database.begin_read() as connection:
            records, results, _ = admit_stored_entry(connection, key, self._settings)
        approvals = (
            decision
            for _, decision in _pair_with_decisions(records, results)
            if decision and decision.approved and content in ("", decision.content)
        )
        return max(approvals, key=lambda decision: decision.id, default=None)

    def _find_decided_copy(
        self, connection: Connection, decision: Decide, cache: _CopyCache
    ) -> _DecidedCopy:
        """Return the copy that `decision` applies to: a held one, or else one it reverses."""
        key = parse_identifier(decision.identifier).key
        if decision.version not in cache.get(key, ()):
            cache[key] = {}
            records, results, _ = admit_stored_entry(connection, key, self._settings)
            for copy, active_decision in _pair_with_decisions(records, results):
                cache[key].setdefault(copy.entry.version, []).append((copy, active_decision))
        if decision.version is None:
            copies = list(chain.from_iterable(cache[key].values()))
        else:
            copies = cache[key].get(decision.version) or [
                (copy, active_decision)
                for copy, active_decision in cache[key].get("", [])
                if copy.entry.resolved_version == decision.version
            ]
        if decision.content:
            copies = [
                (copy, active_decision)
                for copy, active_decision in copies
                if copy.content_digest == decision.content
            ]
        for state in ("held", "rejected" if decision.approve else "served"):
            candidates = {
                (copy.entry.version, copy.content_digest): (copy, active_decision)
                for copy, active_decision in copies
                if copy.state == state
            }
            if len(candidates) > 1:
                raise InvalidArgument(f"{key} has several copies; name the version or the content")
            if candidates:
                return candidates.popitem()[1]
        if failures := [
            reason for copy, _ in copies if copy.state == "faulty" for reason in copy.reasons
        ]:
            raise InvalidArgument(
                f"{key} failed a check, which no review can override: {failures[0]}"
            )
        if repeated := [
            active for _, active in copies if active and active.approved == decision.approve
        ]:
            raise NotFound(f"{_format_decision(repeated[0])}; that decision is already in force")
        cause = (
            "has changed since it was shown" if decision.content else "does not await that decision"
        )
        raise NotFound(f"{key} {cause}; look at the queue again")

    def _describe_copies(self, key: str) -> list[_ExcludedCopy]:
        """Return each copy of `key` that is not served, with its summary."""
        with self._database.begin_read() as connection:
            records, results, stored_sources = admit_stored_entry(connection, key, self._settings)
        last_decisions = {
            (decision.source_id, version): decision
            for decision in records.decisions
            for version in (decision.version, None)
        }
        copies = []
        for copy, decision in _pair_with_decisions(records, results):
            if copy.state not in ("held", "rejected", "faulty"):
                continue
            source = stored_sources[copy.source_id]
            rejection = _find_last_rejection(copy, last_decisions)
            item = ReviewItem(
                identifier=key,
                version=copy.entry.version,
                display_name=copy.entry.document["displayName"],
                state=copy.state,
                **format_reasons(copy.reasons),
                source=source.location,
                source_id=copy.source_id,
                content=copy.content_digest,
                changed=copy.approved is not None,
                decision=_describe_decision(decision) if decision else None,
                last_rejection=_describe_decision(rejection) if rejection else None,
                revocations=self._list_revocations(copy, source),
            )
            copies.append(_ExcludedCopy(item, copy, rejection))
        return copies

    def _add_diffs(self, copies: list[_ExcludedCopy], offset: int = 0) -> list[ReviewDetail]:
        """Add a page of its diff to each of `copies`. Those past the budget get an empty page."""
        deadline = time.monotonic() + _DIFF_BUDGET_SECONDS
        items: list[ReviewDetail] = []
        character_count = 0
        for summary, copy, rejection in copies:
            has_budget = time.monotonic() < deadline and character_count < _DIFF_BUDGET_CHARACTERS
            load_blob = partial(sources.load_blob, self._database, copy.source_id)
            page_offset = offset if has_budget or not items else None
            diff_page = compare_copies(copy.approved, copy.entry, load_blob, page_offset)
            diff_page["sinceRejection"] = (
                compare_with_rejected(decode_crawled_entry(rejection.record), copy.entry, load_blob)
                if rejection and page_offset == 0
                else None
            )
            item = ReviewDetail(**dict(summary), **diff_page)
            items.append(item)
            sections = item.sections + (
                item.since_rejection.sections if item.since_rejection else []
            )
            character_count += sum(len(line) for section in sections for line in section.diff)
        return items


def _find_last_rejection(
    copy: AdmissionResult, last_decisions: dict[tuple[int, str | None], StoredDecision]
) -> StoredDecision | None:
    """Return the last decision before `copy` changed, if that was a rejection.

    `last_decisions` is keyed by source ID and version, where None means any version.
    """
    if all(reason.code != "changed_since_review" for reason in copy.reasons):
        return None
    same_version = last_decisions.get((copy.source_id, copy.entry.version))
    decision = same_version or last_decisions[copy.source_id, None]
    return None if decision.approved else decision


def _pair_with_decisions(
    records: EntryRecords, results: list[AdmissionResult]
) -> Iterator[_DecidedCopy]:
    latest_decisions = {decision.content: decision for decision in records.decisions}
    for copy in results:
        is_undecided = copy.state == "held" or not latest_decisions
        yield copy, None if is_undecided else latest_decisions.get(copy.content_digest)


def _describe_decision(decision: StoredDecision) -> ActiveDecision:
    return ActiveDecision(
        id=decision.id,
        approved=decision.approved,
        actor=decision.actor,
        actor_name=decision.actor_name,
        reason=decision.reason,
        at=format_time(decision.created_at),
    )


def _format_decision(decision: StoredDecision) -> str:
    outcome = "approved" if decision.approved else "rejected"
    reason = f" ({decision.reason})" if decision.reason else ""
    decided_at = format_time(decision.created_at)
    actor = format_caller(decision.actor, decision.actor_name)
    return f"{decision.key} was {outcome} by {actor} at {decided_at}{reason}"


def _require_seen_decision(request: Decide, active_decision: StoredDecision | None) -> None:
    """Raise `InvalidArgument` unless `request.overturns` names `active_decision`."""
    if active_decision is None:
        if request.overturns is not None:
            raise InvalidArgument(
                f"{request.identifier} has no decision {request.overturns} to overturn"
            )
    elif request.overturns != active_decision.id:
        raise DecisionConflictError(active_decision)
