"""Unscoped reads of a replica, for curators, status reports and metrics.

Nothing here checks a role or applies access control; the calling service must.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

from pyroaring import BitMap

from ardor.catalog.entry import RevocationTarget
from ardor.catalog.serialization import Json
from ardor.policy.rules import Policy
from ardor.registry.copy_admission import SourceState
from ardor.registry.replica.access import UNGROUPED_READER
from ardor.registry.replica.indexer import ExcludedEntry, Indexer
from ardor.registry.replica.policy_index import PolicyIndex
from ardor.registry.replica.revocation_audiences import AudienceResolver
from ardor.registry.replica.slots import filter_targets
from ardor.registry.replica.view import ReplicaView
from ardor.store.changelog import LogPosition
from ardor.store.records import StoredSource


class TargetCoverage(NamedTuple):
    """The live entries that a revocation target covers."""

    covered_count: int
    unrevoked_count: int
    unrevoked_sample: list[tuple[str, str]]
    """The key and version of some covered entries that are not revoked yet, sorted."""


class ReplicaInspector:
    def __init__(self, view: ReplicaView, indexer: Indexer) -> None:
        self._view, self._indexer = view, indexer

    @property
    def indexed_position(self) -> LogPosition | None:
        """The last indexed change, or None while the index is loading."""
        return self._indexer.applied_position

    @property
    def is_loaded(self) -> bool:
        return self.indexed_position is not None

    @property
    def policy(self) -> Policy:
        return self._view.policy

    @property
    def sources(self) -> Mapping[int, StoredSource]:
        """The source rows by ID, as of the last indexed change."""
        return self._indexer.sources

    @property
    def excluded_identifier_count(self) -> int:
        return len(self._indexer.excluded_entries)

    def get_source_state(self, source_id: int) -> SourceState | None:
        return self._indexer.source_states.get(source_id)

    def get_excluded_entries(self, key: str) -> list[ExcludedEntry]:
        return self._indexer.excluded_entries.get(key, [])

    def iter_excluded_entries(self) -> Iterator[ExcludedEntry]:
        return chain.from_iterable(self._indexer.excluded_entries.values())

    def count_entries_by_state(self) -> Counter[str]:
        """Count the `served` and `revoked` entries, and the excluded copies in each state."""
        snapshot = self._view.snapshot
        counts = Counter(held=0, faulty=0)
        counts.update(excluded.state for excluded in self.iter_excluded_entries())
        revoked_count = snapshot.live.intersection_cardinality(snapshot.revoked)
        counts.update(served=len(snapshot.live) - revoked_count, revoked=revoked_count)
        return counts

    def list_versions(self, key: str) -> set[str]:
        """Return every stored version of `key`, served or excluded."""
        slots = self._view.slots
        served = {item.resolved_version for _, item in slots.list_metadata(slots.get_by_key(key))}
        return served | {excluded.version for excluded in self.get_excluded_entries(key)}

    def list_target_values(self, kind: str) -> set[str]:
        """Return the value of every revocation target of `kind` that covers a stored copy."""
        if kind == "identifier":
            return self._view.slots.list_keys() | self._indexer.excluded_entries.keys()
        targets = chain(
            filter_targets(self._view.slots.list_labels()),
            *(excluded.targets for excluded in self.iter_excluded_entries()),
        )
        return {value for target_kind, value, _ in targets if target_kind == kind}

    def get_coverage(self, target: RevocationTarget, sample_size: int) -> TargetCoverage:
        covered = self._view.get_covered_slots(target)
        unrevoked = covered - self._view.snapshot.revoked
        sample = self._view.slots.list_metadata(unrevoked[:sample_size])
        versions = sorted((metadata.key, metadata.version) for _, metadata in sample)
        return TargetCoverage(len(covered), len(unrevoked), versions)

    def count_overlaps(
        self, target: RevocationTarget, other_targets: Set[RevocationTarget]
    ) -> Counter[RevocationTarget]:
        """Count the stored entries under `target` that each of `other_targets` also covers."""
        excluded = self.create_audience_resolver().find_excluded_entries(target)
        counts = Counter(
            other for copy in excluded for other in copy.targets if other in other_targets
        )
        if covered := self._view.get_covered_slots(target):
            for other in other_targets:
                counts[other] += len(covered & self._view.get_covered_slots(other))
        return +counts

    def iter_operator_entries(self, keys: Iterable[str] | None) -> Iterator[tuple[int, Json]]:
        """Yield the source ID and latest version of each unrevoked entry with operator authority.

        If `keys` is not None, only those identifiers are considered.
        """
        view, snapshot = self._view, self._view.snapshot
        slots = snapshot.live - snapshot.revoked
        if keys is not None:
            slots &= BitMap(chain.from_iterable(map(view.slots.get_by_key, keys)))
        slots = view.index.select_keys([("ardor.authority", frozenset({"operator"}))], slots)
        for slot, metadata in view.slots.list_metadata(view.index.select_latest(slots)):
            # A slow consumer can outlast the slot, which may then be reused.
            if (entry := view.index.get_entry(slot)) and view.slots.metadata.get(slot) is metadata:
                yield metadata.source_id, entry

    def list_tool_names(self, target: RevocationTarget) -> set[str]:
        """Return the names of the tools of the live entries that `target` covers."""
        slots = self._view.get_covered_slots(target)
        return {tool.name for slot in slots for _, tool in self._view.iter_tools(slot)}

    def create_audience_resolver(self) -> AudienceResolver:
        return AudienceResolver(self._view, self._indexer.excluded_entries)

    def preview_policy(self, policy: Policy, sample_size: int) -> Json:
        """Return what `policy` would hide from, or reveal to, a reader in no group."""
        view, reader, now = self._view, UNGROUPED_READER, datetime.now(UTC)
        snapshot, proposed = view.snapshot, PolicyIndex(policy)
        proposed.update_entries(view.iter_entries(snapshot.live))
        denied_before = snapshot.policy_index.get_denied(reader, now) & snapshot.live
        denied_after = proposed.get_denied(reader, now)
        denied_by_rule = proposed.get_denied_by_rule(reader, now)
        newly_denied = denied_after - denied_before
        hidden = [
            {
                "identifier": metadata.key,
                "version": metadata.version,
                "rules": [rule for rule, slots in denied_by_rule.items() if slot in slots],
            }
            for slot, metadata in view.slots.list_metadata(newly_denied[:sample_size])
        ]
        empty_field_passes = [
            {"identifier": entry["identifier"], "version": entry.get("version", ""), "rules": rules}
            for _, entry in view.iter_entries(snapshot.live - denied_after)
            if (rules := policy.find_empty_field_passes(entry, reader, now))
        ]
        return {
            "total": len(snapshot.live),
            "hidden": hidden,
            "hiddenCount": len(newly_denied),
            "revealedCount": len(denied_before - denied_after),
            "passesOnEmptyFields": empty_field_passes[:sample_size],
            "passesOnEmptyFieldsCount": len(empty_field_passes),
            **self._preview_tool_rules(policy, snapshot.live - denied_after, sample_size),
        }

    def _preview_tool_rules(self, policy: Policy, slots: BitMap, sample_size: int) -> Json:
        """Return the tools of `slots` that `policy` would newly hide from a reader in no group."""
        view, reader, now = self._view, UNGROUPED_READER, datetime.now(UTC)
        proposed = PolicyIndex(policy, for_tools=True)
        proposed.update_facts(view.iter_tool_facts(slots))
        denied_before = view.snapshot.tool_policy_index.get_denied(reader, now)
        newly_denied = proposed.get_denied(reader, now) - denied_before
        denied_by_rule = proposed.get_denied_by_rule(reader, now)
        hidden = [
            {
                "identifier": metadata.key,
                "version": metadata.version,
                "tool": indexed.tool.name,
                "rules": [rule for rule, keys in denied_by_rule.items() if key in keys],
            }
            for key in newly_denied[:sample_size]
            if (indexed := view.index.get_tool(key))
            and (metadata := view.slots.metadata.get(indexed.entry_key))
        ]
        return {"hiddenTools": hidden, "hiddenToolCount": len(newly_denied)}
