"""Access control: computes and caches the slots of a snapshot that a caller may see."""

from collections.abc import Iterable
from datetime import datetime

from pyroaring import BitMap

from ardor.catalog.serialization import Json
from ardor.policy.authorization import Caller, has_role
from ardor.registry.replica.slots import SlotTable
from ardor.registry.replica.snapshot import CallerScope, ReplicaSnapshot
from ardor.search.backends import SearchBackend

UNGROUPED_READER = Caller("reader", frozenset({"reader"}))
"""A caller with the reader role and no group."""

_MAX_CACHED_SCOPES = 1024
_MAX_NAMED_REMOVALS = 10


def is_in_groups(caller: Caller, group_limits: Iterable[Iterable[str]]) -> bool:
    """Return True if `caller` is a curator or is in one group of each of `group_limits`."""
    return has_role(caller, "curator") or not any(map(caller.groups.isdisjoint, group_limits))


class AccessControl:
    def __init__(self, slots: SlotTable, index: SearchBackend) -> None:
        self._slots, self._index = slots, index

    def get_scope(self, snapshot: ReplicaSnapshot, caller: Caller, now: datetime) -> CallerScope:
        """Return the scope of `caller`. It is cached unless `snapshot` has expired slots."""
        denied = snapshot.policy_index.get_denied(caller, now)
        denied_tools = snapshot.tool_policy_index.get_denied(caller, now)
        if expired := snapshot.get_expired_slots(now.timestamp()):
            return self._compute_scope(snapshot, caller, now, denied, denied_tools, expired)
        cache, cache_key = (
            snapshot.scope_cache,
            (has_role(caller, "curator") or caller.groups, id(denied), id(denied_tools)),
        )
        if (scope := cache.get(cache_key)) is None:
            if len(cache) >= _MAX_CACHED_SCOPES:
                cache.clear()
            scope = cache[cache_key] = self._compute_scope(
                snapshot, caller, now, denied, denied_tools, expired
            )
        return scope

    def _compute_scope(
        self,
        snapshot: ReplicaSnapshot,
        caller: Caller,
        now: datetime,
        denied: BitMap,
        denied_tools: BitMap,
        expired: BitMap,
    ) -> CallerScope:
        outside_groups = (
            slots
            for groups, slots in snapshot.slots_by_group_limit.items()
            if not is_in_groups(caller, [groups])
        )
        denied_by_rule = snapshot.policy_index.get_denied_by_rule(caller, now)
        hidden_by_cause = {
            "revocation": snapshot.revoked,
            "expiry": expired,
            "suspension": snapshot.suspended,
            "groups": BitMap.union(BitMap(), *outside_groups),
            **{f"policy:{rule}": slots for rule, slots in denied_by_rule.items()},
        }
        permitted = snapshot.live - denied - hidden_by_cause["groups"]
        visible = permitted - snapshot.revoked - snapshot.suspended - expired
        hidden_by_cause["deprecation"] = visible & snapshot.deprecated
        removed = {
            cause: self._summarize_slots(live_slots)
            for cause, slots in hidden_by_cause.items()
            if (live_slots := slots & snapshot.live)
        }
        if snapshot.exclusions:
            removed["trust"] = snapshot.exclusions
        current = visible - snapshot.deprecated
        searchable = self._index.select_latest(current)
        all_tools = self._index.select_tool_keys(visible)
        visible_tools = all_tools - denied_tools - snapshot.revoked_tools
        if hidden_tool_count := len(all_tools) - len(visible_tools):
            removed["tools"] = {"count": hidden_tool_count}
        return CallerScope(
            permitted,
            visible,
            current,
            searchable,
            removed,
            denied,
            snapshot.generation,
            visible_tools,
            visible_tools & self._index.select_tool_keys(searchable),
            denied_tools,
        )

    def _summarize_slots(self, slots: BitMap) -> Json:
        """Return the number of `slots`, and their identifiers if there are few."""
        if len(slots) > _MAX_NAMED_REMOVALS:
            return {"count": len(slots)}
        keys = sorted(metadata.key for _, metadata in self._slots.list_metadata(slots))
        return {"count": len(slots), "identifiers": keys}
