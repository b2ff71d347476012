"""Decides which copy of an entry is served, and why the others are not. These rules do no I/O.

- An unproven copy counts only if there is no proven one, and then only once it is approved.
- Among the others, the copy with the highest precedence decides. If it failed a check or lost
  its signature, no other copy is the fallback. A copy that needs a review and has never passed
  one displaces nothing.
- An approval applies to content. Until a change is approved, the last approved content is served,
  as long as its artifact is inline, hosted or observed to be unchanged.
- Revocations, group limits and the policy are not evaluated here. They hide admitted entries
  (see `replica.access`).
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

import msgspec
from msgspec import field

from ardor.catalog.entry import compute_digest, get_lifecycle
from ardor.catalog.filters import format_scalar
from ardor.catalog.serialization import Json, parse_time
from ardor.crawl.results import CrawledEntry
from ardor.policy.authorization import format_caller
from ardor.policy.reasons import SIGNATURE_LOST, SIGNATURE_OLDER, AdmissionReason
from ardor.settings import SourceSettings
from ardor.store.entries import EntryRecords
from ardor.store.records import CopyFingerprint, StoredCopy, StoredDecision

AdmissionState = Literal["served", "held", "rejected", "faulty", "retired", "hidden", "outranked"]

decode_crawled_entry = msgspec.json.Decoder(CrawledEntry).decode

_RENEWABLE_MEMBERS = frozenset({"trustManifest", "trustManifests", "signature"})
_JWS_PATTERN = re.compile(r"ey[\w-]+\.[\w-]*\.[\w-]+", re.ASCII)


class InheritedRestrictions(msgspec.Struct, frozen=True, omit_defaults=True):
    """What other sources impose on a manifest that they also reach. Stored."""

    group_limits: frozenset[frozenset[str]] = field(name="group_limits", default=frozenset())
    requires_review: bool = field(name="requires_review", default=False)
    block_reason: AdmissionReason | None = field(name="block_reason", default=None)

    @classmethod
    def merge_restrictions(cls, restrictions: Iterable[Self]) -> Self:
        """Return the restrictions that enforce all of `restrictions`."""
        items = list(restrictions)
        return cls(
            frozenset(groups for item in items for groups in item.group_limits),
            any(item.requires_review for item in items),
            next((item.block_reason for item in items if item.block_reason), None),
        )


_UNRESTRICTED = InheritedRestrictions()


def parse_inherited_restrictions(stored: Json | None) -> dict[str, InheritedRestrictions]:
    return msgspec.convert(stored or {}, dict[str, InheritedRestrictions])


class SourceState(NamedTuple):
    """The properties of a source that affect admission."""

    options: SourceSettings
    hidden_reason: AdmissionReason | None = None
    """Why none of its entries is served."""
    inherited: Mapping[str, InheritedRestrictions] = MappingProxyType({})
    """By route ID. Empty if no restricted source overlaps this source."""

    def get_inherited(self, route_id: str) -> InheritedRestrictions:
        """Return the restrictions on `route_id`, or those of all routes if it is unknown.

        A copy from an earlier crawl can have an unknown route.
        """
        if not self.inherited:
            return _UNRESTRICTED
        return self.inherited.get(route_id) or InheritedRestrictions.merge_restrictions(
            self.inherited.values()
        )


@dataclass(slots=True)
class AdmissionResult:
    """One copy and its admission state."""

    entry: CrawledEntry
    source_id: int
    first_seen: float
    review_reasons: list[AdmissionReason]
    """The reasons for a review that were recorded when it was crawled."""
    state: AdmissionState = "served"
    reasons: tuple[AdmissionReason, ...] = ()
    approved: CrawledEntry | None = None
    """For a copy that is held or rejected, the last approved content from its source."""
    approved_as: str = ""
    """For the fallback of an unapproved change, the digest under which it was approved."""
    inherited: InheritedRestrictions = _UNRESTRICTED

    @property
    def content_digest(self) -> str:
        """The digest of the reviewed text, URL and artifact. Signature renewals do not alter it."""
        if self.approved_as:
            return self.approved_as
        document = {
            name: _strip_renewable_values(name, value) if name in _RENEWABLE_MEMBERS else value
            for name, value in self.entry.document.items()
            if name != "updatedAt"
        }
        signature_reasons = [
            reason.code
            for reason in self.review_reasons
            if reason in (SIGNATURE_LOST, SIGNATURE_OLDER)
        ]
        content = [
            document,
            self.entry.verdict.artifact_digest,
            self.entry.members,
            signature_reasons,
        ]
        return compute_digest(msgspec.json.encode(content, order="sorted"))


def admit_entry(
    records: EntryRecords, sources: Mapping[int, SourceState], now: datetime
) -> list[AdmissionResult]:
    """Return the state of every copy in `records`. At most one per version is `served`."""
    by_version: dict[str, list[tuple[CrawledEntry, StoredCopy]]] = {}
    for row in records.copies:
        by_version.setdefault(row.version, []).append((decode_crawled_entry(row.record), row))
    has_proven_copy = any(
        entry.authority != "unproven" for copies in by_version.values() for entry, _ in copies
    )
    evaluator = _AdmissionEvaluator(
        records, sources, now, has_proven_copy, _DecisionIndex(records.decisions)
    )
    results = [item for copies in by_version.values() for item in evaluator.admit_version(copies)]
    if len(by_version) > 1:
        _outrank_resolved_duplicates(results)
    return results


def decode_review_reasons(row: StoredCopy | CopyFingerprint) -> list[AdmissionReason]:
    """Return the reasons stored in the `concerns` column of `row`."""
    return msgspec.convert(row.review_reasons, list[AdmissionReason]) if row.review_reasons else []


def get_published_successor(document: Json) -> str | None:
    metadata = document.get("metadata", {})
    successor = metadata.get("successor") or metadata.get("replacedBy")
    return format_scalar(successor) if successor else None


def build_served_entry(entry: CrawledEntry, override: Json, now: datetime) -> Json:
    """Return the document of `entry` with this registry's `ardor` member."""
    lifecycle = get_lifecycle(entry.document, override)
    annotations = {
        "authority": entry.authority,
        **entry.verdict.apply_expiry(now).to_summary(),
        "lifecycle": lifecycle,
    }
    successor = override.get("successor") or get_published_successor(entry.document)
    if successor and lifecycle == "deprecated":
        annotations["successor"] = successor
    if entry.is_hosted:
        annotations["hosted"] = True
    if entry.manifest:
        annotations["manifest"] = entry.manifest
    if inventory := override.get("inventory"):
        annotations["inventory"] = inventory
    if description := entry.artifact_description:  # setting `description` would break a signature
        annotations["artifactDescription"] = description
    if entry.artifact_version:
        annotations["versionSource"] = "artifact"
        return {**entry.document, "version": entry.artifact_version, "ardor": annotations}
    return {**entry.document, "ardor": annotations}


def _strip_renewable_values(name: str, value: Any) -> Any:
    """Return the trust claim `value` without dates and signatures. Other text is kept."""
    if isinstance(value, dict):
        return {
            child_name: _strip_renewable_values(child_name, child)
            for child_name, child in value.items()
        }
    if isinstance(value, list):
        return [_strip_renewable_values(name, child) for child in value]
    is_date = name in ("issuedAt", "expiresAt") and parse_time(value)
    is_signature = name in ("signature", "jws") and _JWS_PATTERN.fullmatch(str(value))
    return None if is_date or is_signature else value


def _outrank_resolved_duplicates(results: list[AdmissionResult]) -> None:
    """Serve one copy of each resolved version: an artifact may declare another copy's version."""
    served_versions = set()
    for copy in sorted(results, key=lambda copy: (copy.entry.precedence, not copy.entry.version)):
        if copy.state == "served":
            if copy.entry.resolved_version in served_versions:
                copy.state, copy.reasons = "outranked", (AdmissionReason("outranked"),)
            served_versions.add(copy.entry.resolved_version)


def _get_precedence(candidate: tuple[CrawledEntry, StoredCopy]) -> tuple[Any, ...]:
    entry, row = candidate
    age = -entry.verdict.signed_at.timestamp() if entry.verdict.signed_at else 0
    return entry.precedence, age, row.source_id


class _DecisionIndex:
    """One identifier's review decisions, indexed so that each lookup takes constant time."""

    def __init__(self, decisions: Sequence[StoredDecision]) -> None:
        """`decisions` are ordered oldest first."""
        self.latest_by_content = {decision.content: decision for decision in decisions}
        self._reviewed_versions = {(decision.source_id, decision.version) for decision in decisions}
        self._first_review_times: dict[int, float] = {}
        self._approvals: dict[tuple[int, str | None], StoredDecision] = {}
        for decision in decisions:
            first_time = self._first_review_times.get(decision.source_id, decision.created_at)
            self._first_review_times[decision.source_id] = min(first_time, decision.created_at)
            if decision.approved and self.latest_by_content[decision.content] is decision:
                self._approvals[decision.source_id, decision.version] = decision
                self._approvals[decision.source_id, None] = decision

    def has_been_reviewed(self, copy: AdmissionResult) -> bool:
        """Return True if the version of `copy` was reviewed, or any was before `copy` appeared."""
        if (copy.source_id, copy.entry.version) in self._reviewed_versions:
            return True
        return self._first_review_times.get(copy.source_id, copy.first_seen) < copy.first_seen

    def get_last_approval(self, copy: AdmissionResult) -> StoredDecision | None:
        """Return the last valid approval for the source of `copy`, preferring its own version."""
        same_version = self._approvals.get((copy.source_id, copy.entry.version))
        return same_version or self._approvals.get((copy.source_id, None))


@dataclass(slots=True)
class _AdmissionEvaluator:
    _records: EntryRecords
    _sources: Mapping[int, SourceState]
    _now: datetime
    _has_proven_copy: bool
    _decisions: _DecisionIndex

    def admit_version(self, copies: list[tuple[CrawledEntry, StoredCopy]]) -> list[AdmissionResult]:
        """Return the state of each of `copies`, which share a version, and any fallback."""
        results: list[AdmissionResult] = []
        is_decided = False
        for entry, row in sorted(copies, key=_get_precedence) if len(copies) > 1 else copies:
            copy = AdmissionResult(entry, row.source_id, row.first_seen, decode_review_reasons(row))
            results.append(copy)
            source = self._sources[row.source_id]
            copy.inherited = source.get_inherited(entry.route_id)
            if hidden_reason := source.hidden_reason or copy.inherited.block_reason:
                copy.state, copy.reasons = "hidden", (hidden_reason,)
            elif is_decided or (entry.authority == "unproven" and self._has_proven_copy):
                copy.state, copy.reasons = "outranked", (AdmissionReason("outranked"),)
            else:
                approval = self._evaluate_copy(copy)
                if (
                    approval
                    and copy.state in ("held", "rejected")
                    and self._can_serve_fallback(copy)
                ):
                    fallback = AdmissionResult(
                        decode_crawled_entry(approval.record), row.source_id, row.first_seen, []
                    )
                    results.append(
                        replace(fallback, approved_as=approval.content, inherited=copy.inherited)
                    )
                is_decided = results[-1].state == "served" or self._is_blocking(copy)
        for copy in results:
            is_retired = get_lifecycle(copy.entry.document, self._records.override) == "retired"
            if is_retired and copy.state == "served":
                copy.state, copy.reasons = "retired", (AdmissionReason("retired"),)
        return results

    def _evaluate_copy(self, copy: AdmissionResult) -> StoredDecision | None:
        """Set the state of `copy`. If it is excluded, return its source's last approval."""
        reasons = list(copy.review_reasons)
        if copy.entry.authority == "unproven":
            reasons.append(AdmissionReason("unproven_authority"))
        if self._is_review_required(copy):
            reasons.append(AdmissionReason("review_required"))
        if self._decisions.has_been_reviewed(copy):
            reasons.append(AdmissionReason("changed_since_review"))
        if failures := copy.entry.verdict.apply_expiry(self._now).failures:
            copy.state = "faulty"
            copy.reasons = tuple(
                AdmissionReason("check_failed", (failure,)) for failure in failures
            )
        elif decision := self._find_decision(copy):
            if not decision.approved:
                copy.state = "rejected"
                actor = format_caller(decision.actor, decision.actor_name)
                copy.reasons = (AdmissionReason("rejected", (actor, decision.reason)),)
        elif reasons:
            copy.state, copy.reasons = "held", tuple(reasons)
        approval = None if copy.state == "served" else self._decisions.get_last_approval(copy)
        copy.approved = decode_crawled_entry(approval.record) if approval else None
        return approval

    def _find_decision(self, copy: AdmissionResult) -> StoredDecision | None:
        """Return the last decision on the content of `copy`.

        The approval of a proven copy does not apply to an unproven one.
        """
        by_content = self._decisions.latest_by_content
        decision = by_content.get(copy.content_digest) if by_content else None
        if decision and decision.approved and copy.entry.authority == "unproven":
            return (
                decision if decode_crawled_entry(decision.record).authority == "unproven" else None
            )
        return decision

    def _can_serve_fallback(self, copy: AdmissionResult) -> bool:
        """Return True if the last approved content may be served while `copy` is excluded."""
        old, new = copy.approved, copy.entry
        if (
            old is None
            or old.version != new.version
            or old.verdict.apply_expiry(self._now).failures
        ):
            return False
        is_retired = get_lifecycle(new.document, self._records.override) == "retired"
        if is_retired or SIGNATURE_LOST in copy.review_reasons:
            return False
        if new.authority == "unproven" and old.authority != "unproven":
            return False
        has_same_url = old.document.get("url") == new.document.get("url")
        # Only the new URL is fetched, so the old artifact is observed only if it is the same.
        observed_digest = new.verdict.artifact_digest if has_same_url else None
        is_stored = "data" in old.document or old.is_hosted
        return is_stored or observed_digest == old.verdict.artifact_digest

    def _is_blocking(self, copy: AdmissionResult) -> bool:
        """Return True if no copy of lower precedence may be served instead of `copy`."""
        needs_review = copy.entry.authority == "unproven" or self._is_review_required(copy)
        if needs_review and copy.approved is None:
            return False
        return copy.state == "faulty" or SIGNATURE_LOST in copy.review_reasons

    def _is_review_required(self, copy: AdmissionResult) -> bool:
        return self._sources[copy.source_id].options.review or copy.inherited.requires_review
