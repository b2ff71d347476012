"""Atomic publication of the state that one process serves from memory.

Invariants:

- Slots, access rules and revocations are published together by one assignment of `snapshot`.
  A reader sees a whole change or none of it, and never new content under an old permission.
- Indexing never delays a revocation: `_publish_lock` is not held while entries are encoded,
  indexed or evaluated against the policy.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from itertools import starmap

from pyroaring import BitMap

from ardor.catalog.entry import RevocationTarget
from ardor.catalog.serialization import Json
from ardor.catalog.tools import Tool
from ardor.policy.authorization import Caller
from ardor.policy.facts import build_entry_facts, build_tool_facts
from ardor.policy.rules import Policy
from ardor.registry.replica.access import AccessControl
from ardor.registry.replica.policy_index import PolicyIndex
from ardor.registry.replica.revocation_state import RevocationState, Suspensions
from ardor.registry.replica.slots import (
    DEPRECATED,
    PUBLISHED,
    KeyAllocator,
    SlotMetadata,
    SlotTable,
)
from ardor.registry.replica.snapshot import CallerScope, ReplicaSnapshot, SlotGeneration
from ardor.search.backends import IndexDocument, SearchBackend
from ardor.search.usage import UsageProfiles
from ardor.store.changelog import LogPosition

_READER_TIMEOUT_SECONDS = 1
"""Maximum time that the deletion of replaced slots waits for requests that still read them."""
_READER_POLL_SECONDS = 0.002
_MAX_CACHED_TOOL_TABLES = 1024


class ReplicaView:
    """Only the indexer's thread may stage, commit or delete slots, or advance the position."""

    def __init__(self, index: SearchBackend) -> None:
        self.index = index
        self.slots = SlotTable()
        self.policy = Policy()
        self.snapshot = ReplicaSnapshot(PolicyIndex(self.policy), PolicyIndex(self.policy))
        self.position: LogPosition | None = None
        """The change log position up to which entries are indexed."""
        self.health_statuses: dict[tuple[str, str], str] = {}
        """The `ardor.health` of each probed key and version. It is replaced, never modified."""
        self.usage_profiles = UsageProfiles({}, {})
        self._revocations = RevocationState(self.slots)
        self._access = AccessControl(self.slots, index)
        self._tool_key_allocator = KeyAllocator()
        self._get_tool_table = lru_cache(_MAX_CACHED_TOOL_TABLES)(self._load_tool_table)
        self._publish_lock = threading.Lock()
        self._policy_lock = threading.Lock()
        """Keeps the set of live slots fixed while `set_policy` evaluates a policy over it."""
        self._staging_policy_index = self.snapshot.policy_index
        self._obsolete_slots: list[int] = []
        self._get_replaced_generation: Callable[[], SlotGeneration | None] = lambda: None

    @property
    def revoked_targets(self) -> frozenset[RevocationTarget]:
        return self._revocations.targets

    def get_scope(self, caller: Caller, now: datetime) -> CallerScope:
        return self._access.get_scope(self.snapshot, caller, now)

    def get_labeled_slots(self, label: Hashable) -> BitMap:
        with self._publish_lock:
            return self.slots.get_by_label(label)

    def get_covered_slots(self, target: RevocationTarget) -> BitMap:
        """Return the live slots that a revocation of `target` hides."""
        with self._publish_lock:
            return self.slots.get_by_target(target) & self.snapshot.live

    def iter_entries(self, slots: Iterable[int]) -> Iterator[tuple[int, Json]]:
        """Yield each of `slots` that is still indexed, with its entry."""
        return ((slot, entry) for slot in slots if (entry := self.index.get_entry(slot)))

    def iter_tools(self, slot: int) -> Iterator[tuple[int, Tool]]:
        """Yield the key and the record of each tool of `slot`."""
        keys = self.index.select_tool_keys(BitMap([slot]))
        return ((key, indexed.tool) for key in keys if (indexed := self.index.get_tool(key)))

    def find_tool_key(self, slot: int, name: str) -> int | None:
        """Return the key of the tool `name` of the committed `slot`, if it has one."""
        keys_by_name, _ = self._get_tool_table(slot, id(self.slots.metadata.get(slot)))
        return keys_by_name.get(name)

    def iter_tool_facts(self, slots: Iterable[int]) -> Iterator[tuple[int, Json]]:
        """Yield the key and the CEL variables of each tool of `slots`."""
        for slot, entry in self.iter_entries(slots):
            yield from _iter_tool_facts(entry, self.iter_tools(slot))

    def stage_entries(
        self, batches: Iterable[Iterable[tuple[SlotMetadata, IndexDocument]]]
    ) -> list[int]:
        """Index `batches` under new slots, and return them. They are invisible until committed.

        The index receives one stream, so that it creates as few segments as possible.
        """
        staged_slots: list[int] = []
        allocate_tool_key = self._tool_key_allocator.allocate_key
        snapshot = self.snapshot
        policy_index = self._staging_policy_index = snapshot.policy_index
        tool_policy_index = snapshot.tool_policy_index

        def iter_documents() -> Iterator[IndexDocument]:
            for batch in batches:
                metadata_by_slot, documents = {}, []
                for metadata, document in batch:
                    slot = self.slots.allocate_slot()
                    metadata_by_slot[slot] = metadata
                    tools = {allocate_tool_key(): tool for tool in document.tools.values()}
                    documents.append(document._replace(key=slot, tools=tools))
                with self._publish_lock:
                    self.slots.add_slots(metadata_by_slot)
                    staged_slots.extend(metadata_by_slot)
                policy_index.update_entries(
                    (document.key, document.entry) for document in documents
                )
                tool_policy_index.update_facts(
                    item
                    for document in documents
                    for item in _iter_tool_facts(document.entry, document.tools.items())
                )
                yield from documents

        try:
            self.index.update_entries(iter_documents())
        except BaseException:
            self._obsolete_slots += staged_slots
            raise
        return staged_slots

    def commit_entries(
        self, keys: Iterable[str], staged_slots: Sequence[int], exclusions: Json
    ) -> None:
        """Replace the live slots of `keys` with `staged_slots`, in one snapshot."""
        replaced = BitMap(slot for key in keys for slot in self.slots.get_by_key(key))
        replaced &= self.snapshot.live
        with self._policy_lock:
            if self.snapshot.policy_index is not self._staging_policy_index:  # the policy changed
                self.snapshot.policy_index.update_entries(self.iter_entries(staged_slots))
                self.snapshot.tool_policy_index.update_facts(self.iter_tool_facts(staged_slots))
            with self._publish_lock:
                self.slots.clear_expiries(replaced)
                live = (self.snapshot.live - replaced) | BitMap(staged_slots)
                snapshot = replace(self.snapshot, live=live, exclusions=exclusions)
                if replaced:
                    self._get_replaced_generation = weakref.ref(snapshot.generation)
                    snapshot = replace(snapshot, generation=SlotGeneration())
                self._publish_snapshot(snapshot)
        self._obsolete_slots += replaced

    def delete_obsolete_slots(self) -> None:
        """Delete replaced and abandoned slots, after the requests that read them have ended."""
        if obsolete_slots := self._obsolete_slots:
            deadline = time.monotonic() + _READER_TIMEOUT_SECONDS
            while self._get_replaced_generation() and time.monotonic() < deadline:
                time.sleep(_READER_POLL_SECONDS)
            tool_keys = self.index.select_tool_keys(BitMap(obsolete_slots))
            self.index.update_entries((), obsolete_slots)
            self._tool_key_allocator.free_keys(tool_keys)
            with self._policy_lock:
                self.snapshot.policy_index.update_entries((), obsolete_slots)
                self.snapshot.tool_policy_index.update_facts((), tool_keys)
            with self._publish_lock:
                self.slots.remove_slots(obsolete_slots)
            self._obsolete_slots = []

    def advance_position(self, position: LogPosition, *, is_reload: bool) -> None:
        """End the suspensions up to `position`, or all if `is_reload`: numbers may be reused."""
        with self._publish_lock:
            self.position = position
            if self._revocations.suspensions:
                self._revocations.remove_suspensions(math.inf if is_reload else position.number)
                self._publish_snapshot(self.snapshot)

    def set_policy(self, policy: Policy) -> None:
        """Evaluate `policy` on every live slot, then enforce it."""
        policy_index, tool_policy_index = PolicyIndex(policy), PolicyIndex(policy, for_tools=True)
        with self._policy_lock:
            policy_index.update_entries(self.iter_entries(self.snapshot.live))
            tool_policy_index.update_facts(self.iter_tool_facts(self.snapshot.live))
            with self._publish_lock:
                self.policy = policy
                self._publish_snapshot(
                    replace(
                        self.snapshot,
                        policy_index=policy_index,
                        tool_policy_index=tool_policy_index,
                    )
                )

    def set_revoked_targets(self, targets: frozenset[RevocationTarget]) -> None:
        """Enforce `targets` immediately, even while entries are being staged."""
        with self._publish_lock:
            self._revocations.targets = targets
            self._publish_snapshot(self.snapshot)

    def add_suspensions(self, suspensions: Suspensions, position: LogPosition) -> bool:
        """Hide each entry key or source ID in `suspensions` until its change number is indexed.

        Return False, and hide nothing, if the view is no longer at `position`.
        """
        with self._publish_lock:
            if position != self.position:
                return False
            if suspensions:
                self._revocations.add_suspensions(suspensions)
                self._publish_snapshot(self.snapshot)
            return True

    def _load_tool_table(self, slot: int, _: int) -> tuple[dict[str, int], SlotMetadata | None]:
        """Return the tool keys of `slot` by name.

        Slots are reused, so the cache key includes the metadata's `id()`, which the result keeps.
        """
        return {tool.name: key for key, tool in self.iter_tools(slot)}, self.slots.metadata.get(
            slot
        )

    def _publish_snapshot(self, snapshot: ReplicaSnapshot) -> None:
        """Recompute the derived fields of `snapshot` and publish it. Needs `_publish_lock`."""
        revoked_tools = self._revocations.iter_revoked_tools(snapshot.live)
        revoked_tool_keys = starmap(self.find_tool_key, revoked_tools)
        self.snapshot = replace(
            snapshot,
            revoked=self._revocations.compute_revoked_slots(),
            revoked_tools=BitMap(key for key in revoked_tool_keys if key is not None),
            suspended=self._revocations.compute_suspended_slots(),
            deprecated=self.slots.get_by_label(DEPRECATED),
            published=self.slots.get_by_label(PUBLISHED),
            slots_by_group_limit=self.slots.group_by_group_limit(),
            expiries=dict(self.slots.expiries),
            next_expiry=min(self.slots.expiries.values(), default=math.inf),
            scope_cache={},
        )


def _iter_tool_facts(entry: Json, tools: Iterable[tuple[int, Tool]]) -> Iterator[tuple[int, Json]]:
    entry_facts: Json = {}
    for key, tool in tools:
        entry_facts = entry_facts or build_entry_facts(entry)
        yield key, entry_facts | build_tool_facts(tool)
