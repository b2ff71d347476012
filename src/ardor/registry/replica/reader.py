"""Caller-scoped reads. Services query the index through `ScopedReader`, and see no slots."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from typing import Literal

from pyroaring import BitMap

from ardor.catalog.entry import ArtifactPart, RevocationTarget
from ardor.catalog.filters import (
    Field,
    FieldLookup,
    FieldPath,
    FilterCondition,
    get_field_name,
    get_lookups,
)
from ardor.catalog.serialization import Json
from ardor.catalog.tools import Tool
from ardor.errors import Unavailable
from ardor.policy.authorization import Caller
from ardor.policy.facts import AnnotatedTool
from ardor.policy.rules import Policy, PolicyDecision
from ardor.registry.replica.consistency import StalenessGuard
from ardor.registry.replica.indexer import Indexer
from ardor.registry.replica.rendering import EntryRenderer
from ardor.registry.replica.slots import PROVEN, SOURCE, filter_targets
from ardor.registry.replica.view import ReplicaView
from ardor.search.backends import SearchHit
from ardor.search.selection import select_searchable_keys
from ardor.search.usage import UsageReranker, format_usage_target

# These fields change without the entry changing, so they are rendered and not indexed.
_CHECKED_AT: FieldPath = ("ardor.checkedAt", ("ardor", "checkedAt"), True)
_CONFIRM: FieldPath = ("ardor.confirm", ("ardor", "confirm", None), True)
_HEALTH: FieldPath = ("ardor.health", ("ardor", "health"), True)
_SUCCESSOR = "ardor.successor"
_MAX_EXPLAINED_RANK = 1000
_MAX_EXPLAINED_COMPETITORS = 5
_MAX_EXPLAINED_TOOLS = 10

ListOrder = Literal["identifier", "displayName", "updatedAt", "createdAt"]
ExternalScorer = Callable[
    [str, Sequence[tuple[Json, Sequence[ArtifactPart]]]], list[SearchHit | None]
]
"""Scores entries that are not indexed, each with its parts, against a query text."""


class EntrySelection:
    """An opaque set of visible entries. Only the reader that created it can use it."""

    __slots__ = ("_slots",)

    def __init__(self, slots: BitMap) -> None:
        self._slots = slots

    def __len__(self) -> int:
        return len(self._slots)


class ScopedReader:
    """The catalog as one caller sees it at one instant. Create one for each request.

    It delays the deletion of replaced entries, so do not keep it across a network request.
    """

    def __init__(
        self,
        view: ReplicaView,
        indexer: Indexer,
        staleness_guard: StalenessGuard,
        max_catalog_depth: int,
        base_url: str,
        caller: Caller,
    ) -> None:
        """Raise `Unavailable` if the index is not loaded yet or may be out of date."""
        staleness_guard.require_current()
        self.caller, self.now = caller, datetime.now(UTC)
        self._view, self._index, self._indexer = view, view.index, indexer
        self._scope = view.get_scope(caller, self.now)
        self._renderer = EntryRenderer(
            view, indexer, max_catalog_depth, base_url, caller, self.now, self._scope.visible
        )

    # Selecting entries

    def select_visible(self) -> EntrySelection:
        """Select every version of every visible entry, including deprecated ones."""
        return EntrySelection(self._scope.visible)

    def select_searchable(self, conditions: list[FilterCondition]) -> EntrySelection:
        """Apply `conditions`, then keep the latest version of each identifier."""
        scope = self._scope
        if not conditions:
            return EntrySelection(scope.searchable)
        apply_conditions = partial(self._filter_slots, conditions=conditions)
        return EntrySelection(
            select_searchable_keys(
                self._index, conditions, scope.visible, scope.current, apply_conditions
            )
        )

    def filter_by_conditions(
        self, selection: EntrySelection, conditions: list[FilterCondition]
    ) -> EntrySelection:
        return EntrySelection(self._filter_slots(selection._slots, conditions))

    def filter_by_text(self, selection: EntrySelection, text: str) -> EntrySelection:
        """Keep the entries that a search for `text` returns."""
        return EntrySelection(
            self._index.select_matches(text, selection._slots, self._scope.visible)
        )

    def filter_by_name(self, selection: EntrySelection, fragment: str) -> EntrySelection:
        """Keep the entries whose display name contains `fragment`."""
        return EntrySelection(self._index.select_keys_by_name(fragment, selection._slots))

    def filter_updated_after(self, selection: EntrySelection, instant: datetime) -> EntrySelection:
        return EntrySelection(self._index.select_updated_after(instant, selection._slots))

    def filter_created_after(self, selection: EntrySelection, instant: datetime) -> EntrySelection:
        timestamp, items = instant.timestamp(), self._view.slots.list_metadata(selection._slots)
        return EntrySelection(
            BitMap(slot for slot, metadata in items if metadata.first_seen > timestamp)
        )

    # Reading a selection

    def rank_entries(
        self, selection: EntrySelection, text: str, offset: int, limit: int
    ) -> list[SearchHit]:
        """Return one page of the best matches for `text`. Pass each to `render_hit`."""
        scope = self._scope
        return self._index.search_entries(
            text,
            selection._slots,
            offset,
            limit,
            scope.visible,
            visible_tools=scope.visible_tools,
            usage=self._create_usage_reranker(),
        )

    def render_hit(self, hit: SearchHit) -> Json | None:
        """Return the entry of `hit`, or None if it has been deleted since it was ranked."""
        entry = self._renderer.render_entry(hit.key, self._scope.visible, set())
        if entry:
            entry["ardor"]["match"] = hit.match
            if hit.tools:
                entry["ardor"]["tools"] = hit.tools
        return entry

    def rank_tools(
        self, selection: EntrySelection, text: str, offset: int, limit: int
    ) -> list[SearchHit]:
        """Return one page of the best tools of `selection`. Pass each to `render_tool_hit`."""
        scope, within = self._scope, self._scope.searchable_tools
        if selection._slots is not scope.searchable:
            within = scope.visible_tools & self._index.select_tool_keys(selection._slots)
        usage = self._create_usage_reranker(for_tools=True)
        return self._index.search_tools(
            text, within, offset, limit, scope.visible_tools, usage=usage
        )

    def render_tool_hit(self, hit: SearchHit) -> Json | None:
        """Return the `wire.ToolResult` of `hit`, or None if its entry has been deleted since."""
        indexed = self._index.get_tool(hit.key)
        metadata = indexed and self._view.slots.metadata.get(indexed.entry_key)
        if not (indexed and metadata):
            return None
        tool = indexed.tool
        policy_index = self._view.snapshot.tool_policy_index
        optional_members = {
            "version": metadata.version,
            "annotations": tool.annotations,
            "confirm": policy_index.get_confirmation_rules(hit.key, self.caller, self.now),
        }
        return {
            "identifier": metadata.key,
            "name": tool.name,
            "description": tool.description,
            "inputSchema": tool.input_schema,
            **{name: value for name, value in optional_members.items() if value},
            "score": hit.score,
            "match": hit.match,
        }

    def list_page(
        self, selection: EntrySelection, order: ListOrder, descending: bool, offset: int, limit: int
    ) -> list[Json]:
        if order != "createdAt":
            slots = self._index.list_page(selection._slots, order, descending, offset, limit)
            return self._render_entries(slots)
        sign = -1 if descending else 1
        sort_keys = (
            (sign * metadata.first_seen, metadata.key, metadata.version, slot)
            for slot, metadata in self._view.slots.list_metadata(selection._slots)
        )
        page = heapq.nsmallest(offset + limit, sort_keys)[offset:]
        return self._render_entries(slot for *_, slot in page)

    def count_facet(self, selection: EntrySelection, field: Field) -> dict[str, int]:
        """Return the number of entries that have each value of `field`."""
        slots = selection._slots
        if path := _find_unindexed_path(field):
            counts: Counter[str] = Counter()
            for value, value_slots in self._iter_unindexed_values(path):
                counts[value] += value_slots.intersection_cardinality(slots)
            return +counts
        if get_field_name(field) == _SUCCESSOR:
            slots = self._drop_hidden_successors(slots)
        return self._index.count_facet(field, slots)

    def summarize_removals(self, filtered: EntrySelection | None = None) -> Json:
        """Return the hidden entries by cause. `filtered` is the result of the filter, if any."""
        removed = dict(self._scope.removed)
        if filtered is not None:
            count = self._scope.searchable.difference_cardinality(filtered._slots)
            removed["filter"] = {"count": count}
        return removed

    def iter_published_entries(self, limit: int) -> Iterator[Json]:
        """Yield the entries marked for publishing. Their inline catalogs hold no others."""
        slots = self._view.snapshot.published & self._scope.current
        page = self._index.list_page(slots, "identifier", False, 0, limit)
        return filter(None, (self._renderer.render_entry(slot, slots, set()) for slot in page))

    # Reading one identifier

    def find_entry(self, key: str, version: str | None = None) -> Json | None:
        """Return `version` of `key`, or else the latest, preferring one that is not deprecated."""
        slots = self._get_slots(key, self._scope.visible)
        if version:
            slots = self._filter_slots(slots, [("version", frozenset({version}))])
        latest = self._index.select_latest(slots & self._scope.current or slots)
        return next(iter(self._render_entries(latest)), None)

    def list_versions(self, key: str, limit: int) -> list[Json]:
        """Return the visible versions of `key`, the latest first."""
        slots = self._get_slots(key, self._scope.visible)
        ordered: list[int] = []
        while len(ordered) < limit and (latest := self._index.select_latest(slots)):
            ordered += latest
            slots = slots - latest
        return self._render_entries(ordered)

    def list_indexed_documents(self, key: str, version: str) -> list[Json]:
        """Return the visible copies of one version as they were indexed, without rendering."""
        entries = self._view.iter_entries(self._get_slots(key, self._scope.visible))
        return [entry for _, entry in entries if entry.get("version", "") == version]

    def list_tools(self, key: str, version: str) -> tuple[list[Tool], int]:
        """Return the visible tools of one version of `key`, and the number of hidden ones."""
        slots = self._get_version_slots(key, version)[:1]
        keyed_tools = [item for slot in slots for item in self._view.iter_tools(slot)]
        tools = [tool for tool_key, tool in keyed_tools if tool_key in self._scope.visible_tools]
        return tools, len(keyed_tools) - len(tools)

    def get_revocation_targets(self, key: str, version: str) -> set[RevocationTarget]:
        """Return the targets that cover the permitted copy of `version`, or else of the latest."""
        copies = dict(self._view.slots.list_metadata(self._get_slots(key, self._scope.permitted)))
        slots = BitMap(
            slot
            for slot, item in copies.items()
            if version in (item.version, item.resolved_version)
        )
        for slot in slots if slots or version else self._index.select_latest(BitMap(copies)):
            copy = copies[slot]
            return {*filter_targets(copy.labels), ("identifier", key, copy.resolved_version)}
        return set()

    def find_confirmation_rules(self, key: str, version: str) -> list[str] | None:
        """Return the `ardor.confirm` of exactly `version`, or None if it is not visible."""
        policy_index = self._view.snapshot.policy_index
        for slot in self._get_version_slots(key, version):
            return policy_index.get_confirmation_rules(slot, self.caller, self.now)
        return None

    def evaluate_tool(self, key: str, version: str, tool: AnnotatedTool) -> PolicyDecision:
        """Return the tool rules that apply to `tool` of the visible entry `key` at `version`.

        They are evaluated on the caller's annotations and on the indexed ones, so that neither
        lifts a restriction. Raises `Unavailable` if the entry was deleted during the request.
        """
        policy, decision = self.policy, PolicyDecision()
        for slot in self._get_version_slots(key, version) if policy.tool_rules else ():
            tool_key = self._view.find_tool_key(slot, tool.name)
            indexed = None if tool_key is None else self._index.get_tool(tool_key)
            if (entry := self._get_cached_entry(slot)) is None:
                raise Unavailable(f"{key} changed during the check; try again")
            for variant in (tool, indexed.tool) if indexed else (tool,):
                other = policy.evaluate_tool(entry, variant, self.caller, self.now)
                decision = decision.merge_decision(other)
        return decision

    @cached_property
    def _get_cached_entry(self) -> Callable[[int], Json | None]:
        return cache(self._index.get_entry)

    def explain_ranking(self, key: str, text: str) -> Json:
        """Return the rank of `key` for `text`, its score components, and the best competitors."""
        scope, slots = self._scope, self._get_slots(key, self._view.snapshot.live)
        searchable, usage = slots & scope.searchable, self._create_usage_reranker()
        hits = self._index.search_entries(
            text, scope.searchable, 0, _MAX_EXPLAINED_RANK, scope.visible, usage=usage
        )
        rank = next((rank for rank, hit in enumerate(hits, 1) if hit.key in slots), None)
        competitors = (hits[: rank - 1] if rank else hits)[:_MAX_EXPLAINED_COMPETITORS]
        slot = next(iter(searchable or slots), None)
        return {
            "searchable": bool(searchable),
            "rank": rank,
            "score": hits[rank - 1].score if rank else None,
            "parts": {}
            if slot is None
            else self._index.explain_score(text, slot, scope.visible, usage=usage),
            "match": hits[rank - 1].match if rank else None,
            "learned": self._explain_usage(key),
            "tools": self._explain_tools(key, searchable, text),
            "ahead": [
                {"identifier": metadata.key, "score": hit.score}
                for hit in competitors
                if (metadata := self._view.slots.metadata.get(hit.key))
            ],
        }

    def find_hosting_sources(self, digest: str) -> set[int]:
        """Return the source IDs of the visible entries whose hosted artifact has `digest`."""
        slots = self._view.get_covered_slots(("digest", digest, "")) & self._scope.visible
        hosted_slots = BitMap(
            slot
            for slot, entry in self._view.iter_entries(slots)
            if "hosted" in entry["ardor"] and entry["ardor"].get("artifactDigest") == digest
        )
        return {metadata.source_id for _, metadata in self._view.slots.list_metadata(hosted_slots)}

    def _explain_tools(self, key: str, slots: BitMap, text: str) -> list[Json]:
        """Return the best tools of `slots`, with their ranks in a tool search for `text`."""
        if not (keys := self._index.select_tool_keys(slots)):
            return []
        hits = self.rank_tools(self.select_searchable([]), text, 0, _MAX_EXPLAINED_RANK)
        ranked_hits = [(rank, hit) for rank, hit in enumerate(hits, 1) if hit.key in keys]
        return [
            {
                "name": indexed.tool.name,
                "rank": rank,
                "score": hit.score,
                "match": hit.match,
                "learned": self._explain_usage(key, indexed.tool.name),
            }
            for rank, hit in ranked_hits[:_MAX_EXPLAINED_TOOLS]
            if (indexed := self._index.get_tool(hit.key))
        ]

    def _explain_usage(self, key: str, tool_name: str | None = None) -> Json | None:
        target = format_usage_target(key, tool_name)
        success_count, caller_count = self._view.usage_profiles.count_successes(target)
        return (
            {"successCount": success_count, "callerCount": caller_count} if success_count else None
        )

    def _create_usage_reranker(self, *, for_tools: bool = False) -> UsageReranker | None:
        profiles = self._view.usage_profiles
        return UsageReranker(profiles, self.caller.id, for_tools) if any(profiles) else None

    def has_visible_publisher(self, publisher: str) -> bool:
        slots = self._view.get_covered_slots(("publisher", publisher, ""))
        return slots.intersect(self._scope.visible)

    # Checking entries from upstream registries

    @property
    def policy(self) -> Policy:
        return self._view.policy

    def is_revoked(self, targets: Iterable[RevocationTarget]) -> bool:
        return not self._view.revoked_targets.isdisjoint(targets)

    def is_stored(self, key: str) -> bool:
        """Return True if this registry has a copy of `key`, even a hidden or excluded one."""
        return bool(self._view.slots.get_by_key(key)) or key in self._indexer.excluded_entries

    def is_restricted(self, key: str) -> bool:
        """Return True if a copy of `key` is excluded, hidden, deprecated or subject to review."""
        slots = self._get_slots(key, self._view.snapshot.live)
        if key in self._indexer.excluded_entries or not slots.issubset(self._scope.current):
            return True
        source_ids = {item.source_id for _, item in self._view.slots.list_metadata(slots)}
        return any(
            source is None or source.options.review or source.get_inherited("").requires_review
            for source in map(self._indexer.source_states.get, source_ids)
        )

    def find_selected_entry(self, selection: EntrySelection, key: str) -> Json | None:
        """Return a version of `key` that is in `selection`."""
        return next(iter(self._render_entries(self._get_slots(key, selection._slots)[:1])), None)

    def has_proven_catalog(self, publisher: str) -> bool:
        return self._view.slots.has_label((PROVEN, publisher))

    def is_lookalike_publisher(self, publisher: str) -> bool:
        return bool(self._indexer.publishers.find_imitated_publisher(publisher))

    def compute_access_key(self) -> bytes:
        """Return a cache key that is equal for callers who are denied the same entries."""
        return (self._view.snapshot.live - self._scope.permitted).serialize()

    def create_external_scorer(self) -> ExternalScorer:
        """Return a scorer that uses the statistics of visible entries. It may outlive `self`."""
        index, visible = self._index, self._scope.visible
        return lambda text, entries: index.score_external_entries(text, entries, visible)

    def _get_slots(self, key: str, within: BitMap) -> BitMap:
        return BitMap(self._view.slots.get_by_key(key)) & within

    def _get_version_slots(self, key: str, version: str) -> list[int]:
        items = self._view.slots.list_metadata(self._get_slots(key, self._scope.visible))
        return [slot for slot, item in items if version in (item.version, item.resolved_version)]

    def _render_entries(self, slots: Iterable[int]) -> list[Json]:
        render_entry, visible = self._renderer.render_entry, self._scope.visible
        return [entry for slot in slots if (entry := render_entry(slot, visible, set()))]

    def _filter_slots(self, slots: BitMap, conditions: list[FilterCondition]) -> BitMap:
        for condition in conditions:
            if path := _find_unindexed_path(condition[0]):
                lookups = [item for item in get_lookups(condition) if item.is_path_match(path)]
                matches = (
                    value_slots
                    for value, value_slots in self._iter_unindexed_values(path)
                    if any(value in lookup.texts for lookup in lookups)
                )
                slots = slots & BitMap.union(BitMap(), *matches)
            else:
                slots = self._index.select_keys([condition], slots)
            if get_field_name(condition[0]) == _SUCCESSOR:
                slots = self._drop_hidden_successors(slots)
        return slots

    def _drop_hidden_successors(self, slots: BitMap) -> BitMap:
        """Return `slots` without the entries whose successor is hidden from the caller."""
        renderer = self._renderer
        hidden = frozenset(filter(renderer.is_hidden, self._index.count_facet(_SUCCESSOR, slots)))
        entries = self._view.iter_entries(self._index.select_keys([(_SUCCESSOR, hidden)], slots))
        return slots - BitMap(
            slot for slot, entry in entries if renderer.has_hidden_successor(entry)
        )

    def _iter_unindexed_values(self, path: FieldPath) -> Iterable[tuple[str, BitMap]]:
        """Yield each value of the unindexed field `path`, with slots that have it."""
        if path == _CONFIRM:
            policy_index = self._view.snapshot.policy_index
            return policy_index.get_confirm_by_rule(self.caller, self.now).items()
        if path == _HEALTH:
            slots_by_status = defaultdict[str, BitMap](BitMap)
            for (key, version), status in self._view.health_statuses.items():
                slots_by_status[status].update(self._get_version_slots(key, version))
            return slots_by_status.items()
        return (
            (checked_at, self._view.get_labeled_slots((SOURCE, source_id)))
            for source_id, checked_at in list(self._indexer.checked_at.items())
        )


def _find_unindexed_path(field: Field) -> FieldPath | None:
    is_path_match = FieldLookup(field, None, frozenset()).is_path_match
    return next(filter(is_path_match, (_CHECKED_AT, _CONFIRM, _HEALTH)), None)


ReaderFactory = Callable[[Caller], ScopedReader]
