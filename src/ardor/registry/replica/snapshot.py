"""The immutable state that one request reads: live slots, revocations and access rules."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pyroaring import BitMap

from ardor.catalog.serialization import Json
from ardor.registry.replica.policy_index import PolicyIndex


class SlotGeneration:
    """Identifies a set of live slots. While it is referenced, a request may be reading them."""


class CallerScope(NamedTuple):
    """The slots of one snapshot that callers with equal permissions may see."""

    permitted: BitMap
    """Allowed by group limits and the policy, whether revoked or not."""
    visible: BitMap
    """`permitted` without revoked, suspended and expired slots."""
    current: BitMap
    """`visible` without deprecated slots."""
    searchable: BitMap
    """`current` without older versions."""
    removed: Json
    """A summary of the hidden entries by cause, for the audit record."""
    denied: BitMap
    """Denied by the policy. Its `id()` is part of the cache key, so the scope keeps it alive."""
    generation: SlotGeneration
    visible_tools: BitMap
    """The keys of the tools that the caller may see. Every read of tools starts from it."""
    searchable_tools: BitMap
    """`visible_tools` without those of entries that are not `searchable`."""
    denied_tools: BitMap
    """Like `denied`, for tool keys."""


@dataclass(frozen=True)
class ReplicaSnapshot:
    policy_index: PolicyIndex
    tool_policy_index: PolicyIndex
    live: BitMap = field(default_factory=BitMap)
    revoked: BitMap = field(default_factory=BitMap)
    revoked_tools: BitMap = field(default_factory=BitMap)
    suspended: BitMap = field(default_factory=BitMap)
    """Slots hidden until a change that restricts them is indexed."""
    deprecated: BitMap = field(default_factory=BitMap)
    published: BitMap = field(default_factory=BitMap)
    slots_by_group_limit: dict[frozenset[str], BitMap] = field(default_factory=dict)
    expiries: dict[int, float] = field(default_factory=dict)
    next_expiry: float = math.inf
    exclusions: Json = field(default_factory=dict)
    """The `count` of identifiers that have an excluded copy, and their number by state."""
    scope_cache: dict[Hashable, CallerScope] = field(default_factory=dict)
    generation: SlotGeneration = field(default_factory=SlotGeneration)

    def get_expired_slots(self, now: float) -> BitMap:
        """Return the live slots that are hidden until admission is evaluated again."""
        expiries = self.expiries if now >= self.next_expiry else {}
        return BitMap([slot for slot, expiry in expiries.items() if expiry <= now]) & self.live
