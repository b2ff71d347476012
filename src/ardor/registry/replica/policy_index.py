"""Evaluates a policy over the indexed entries, and caches the results as bitmaps of slots.

When an entry changes, each rule is evaluated on it once, without a caller or a time. CEL returns
a boolean only if neither could change the result, which decides most entries. The others are
grouped into equivalence classes by the values that the rule reads. A new caller profile (the
caller fields that rules read) or a new second then costs one evaluation for each class.
"""

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from msgspec import msgpack
from pyroaring import BitMap

from ardor.catalog.serialization import Json
from ardor.policy.authorization import Caller
from ardor.policy.facts import build_context_facts, build_entry_facts
from ardor.policy.rules import Policy, PolicyRule

_MAX_CACHED_PROFILES = 1024
"""Maximum number of caller profiles whose bitmaps are cached."""
_MAX_CLASSES_PER_SECOND = 10_000
"""A rule that reads `now` and has more classes than this is evaluated less than once a second."""
_MAX_CACHED_INPUTS = 4096
_MAX_CACHED_INPUT_BYTES = 1024


class _PolicyResult(NamedTuple):
    """The bitmaps of one caller profile. They are replaced, never modified."""

    valid_for: tuple[int, int]
    """The index version and the second for which the bitmaps were computed."""
    denied: BitMap
    denied_by_rule: dict[str, BitMap]
    confirm_by_rule: dict[str, BitMap]


class PolicyIndex:
    """Supports one writer thread and any number of readers. Never modify a returned bitmap."""

    def __init__(self, policy: Policy, *, for_tools: bool = False) -> None:
        """With `for_tools`, it holds the tool rules of `policy`, and a slot is a tool's key."""
        rules = policy.tool_rules if for_tools else policy.entry_rules
        self._indexes = [_RuleIndex(rule) for rule in rules]
        self._caller_fields = sorted(
            {name for index in self._indexes for name in index.caller_fields}
        )
        self._reads_time = any(index.reads_time for index in self._indexes)
        self._lock = threading.Lock()
        self._version = 0
        self._results: dict[Hashable, _PolicyResult] = {}

    def update_entries(
        self, upserts: Iterable[tuple[int, Json]], removals: Iterable[int] = ()
    ) -> None:
        """Atomically delete `removals` and add `upserts`, pairs of slot and served entry."""
        self.update_facts(((slot, build_entry_facts(entry)) for slot, entry in upserts), removals)

    def update_facts(
        self, upserts: Iterable[tuple[int, Json]], removals: Iterable[int] = ()
    ) -> None:
        """Like `update_entries`, with pairs of slot and CEL variables."""
        changed = BitMap(removals)
        batches = [(index, _RuleBatch()) for index in self._indexes]
        for slot, facts in upserts if batches else ():
            changed.add(slot)
            for index, batch in batches:
                index.classify_entry(slot, facts, batch)
        with self._lock:
            for index, batch in batches:
                index.apply_batch(changed, batch)
            self._version += 1

    def get_denied(self, caller: Caller, now: datetime) -> BitMap:
        """Return the slots that `caller` may not see. It is the same object until it changes."""
        return self._get_result(caller, now).denied

    def get_denied_by_rule(self, caller: Caller, now: datetime) -> dict[str, BitMap]:
        """Return the slots that each rule denies to `caller`, omitting rules that deny none."""
        return self._get_result(caller, now).denied_by_rule

    def get_confirm_by_rule(self, caller: Caller, now: datetime) -> dict[str, BitMap]:
        """Return the slots that each rule makes `caller` confirm, omitting rules with none."""
        return self._get_result(caller, now).confirm_by_rule

    def get_confirmation_rules(self, slot: int, caller: Caller, now: datetime) -> list[str]:
        """Return the rules that require confirmation before `caller` uses the entry in `slot`."""
        return [
            name for name, slots in self.get_confirm_by_rule(caller, now).items() if slot in slots
        ]

    def _get_result(self, caller: Caller, now: datetime) -> _PolicyResult:
        profile = _get_caller_profile(caller, self._caller_fields)
        second = int(now.timestamp()) if self._reads_time else 0
        cached = self._results.get(profile)
        if cached and cached.valid_for == (self._version, second):
            return cached
        with self._lock:
            results = {index.rule.name: index.get_result(caller, now) for index in self._indexes}
            denied_by_rule = {
                name: result.denied for name, result in results.items() if result.denied
            }
            denied = BitMap.union(BitMap(), *denied_by_rule.values())
            updated = _PolicyResult(
                (self._version, second),
                cached.denied if cached and cached.denied == denied else denied,
                denied_by_rule,
                {name: result.confirm for name, result in results.items() if result.confirm},
            )
            return _store_bounded(self._results, profile, updated)


@dataclass(slots=True)
class _RuleBatch:
    """One rule's classification of the changed entries."""

    matched: BitMap = field(default_factory=BitMap)
    undecided: dict[int, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class _RuleResult:
    """One rule's results for one caller profile."""

    second: int
    stale: BitMap
    """The slots that changed since the bitmaps were computed."""
    denied: BitMap = field(default_factory=BitMap)
    confirm: BitMap = field(default_factory=BitMap)


class _RuleIndex:
    """One rule's unconditional matches, and its equivalence classes by encoded inputs."""

    def __init__(self, rule: PolicyRule) -> None:
        self.rule = rule
        members = rule.condition.accessed_members
        self.reads_time = "now" in members
        self.caller_fields = (
            list(members["caller"] or Caller._fields) if "caller" in members else []
        )
        self._matched = BitMap()
        self._classes: dict[bytes, BitMap] = {}
        self._class_by_slot: dict[int, bytes] = {}
        self._results: dict[Hashable, _RuleResult] = {}
        self._evaluate_cached = lru_cache(maxsize=_MAX_CACHED_INPUTS)(
            self._evaluate_without_context
        )

    def classify_entry(self, slot: int, facts: Json, batch: _RuleBatch) -> None:
        inputs = msgpack.encode(self.rule.condition.select_inputs(facts))
        outcome = (
            self._evaluate_cached(inputs)
            if len(inputs) < _MAX_CACHED_INPUT_BYTES
            else self._evaluate_without_context(inputs)
        )
        batch.matched.discard(slot)
        batch.undecided.pop(slot, None)
        if isinstance(outcome, bytes):
            batch.undecided[slot] = outcome
        elif outcome:
            batch.matched.add(slot)

    def apply_batch(self, changed: BitMap, batch: _RuleBatch) -> None:
        self._matched = (self._matched - changed) | batch.matched
        for slot in changed if self._class_by_slot else ():
            if (class_id := self._class_by_slot.pop(slot, None)) is not None:
                self._classes[class_id].remove(slot)
                if not self._classes[class_id]:
                    del self._classes[class_id]
        for slot, class_id in batch.undecided.items():
            self._classes.setdefault(class_id, BitMap()).add(slot)
        self._class_by_slot.update(batch.undecided)
        for result in self._results.values():
            result.stale |= changed

    def get_result(self, caller: Caller, now: datetime) -> _RuleResult:
        profile = _get_caller_profile(caller, self.caller_fields)
        second = int(now.timestamp()) if self.reads_time else 0
        result = self._results.get(profile)
        if (
            result is None
            or abs(second - result.second) > len(self._classes) // _MAX_CLASSES_PER_SECOND
        ):
            result = self._evaluate_classes(
                _RuleResult(second, BitMap()), self._classes, caller, now
            )
        elif result.stale:
            unchanged = _RuleResult(
                result.second, BitMap(), result.denied - result.stale, result.confirm - result.stale
            )
            changed_classes = {
                self._class_by_slot[slot] for slot in result.stale if slot in self._class_by_slot
            }
            result = self._evaluate_classes(unchanged, changed_classes, caller, now)
        return _store_bounded(self._results, profile, result)

    def _evaluate_classes(
        self, result: _RuleResult, class_ids: Iterable[bytes], caller: Caller, now: datetime
    ) -> _RuleResult:
        condition = self.rule.condition
        context = condition.select_inputs(build_context_facts(caller, now))
        slots = {"deny": result.denied, "confirm": result.confirm}
        slots[self.rule.effect] |= self._matched
        for class_id in class_ids:
            if effect := self.rule.get_effect(
                condition.evaluate_condition(msgpack.decode(class_id) | context)
            ):
                slots[effect] |= self._classes[class_id]
        return result

    def _evaluate_without_context(self, inputs: bytes) -> bool | bytes:
        """Return the result if it depends on neither caller nor time, and else `inputs`."""
        outcome = self.rule.condition.evaluate_condition(msgpack.decode(inputs))
        return outcome if isinstance(outcome, bool) else inputs


def _get_caller_profile(caller: Caller, fields: list[str]) -> Hashable:
    return tuple([getattr(caller, field_name) for field_name in fields])


def _store_bounded[T](cache: dict[Hashable, T], profile: Hashable, value: T) -> T:
    """Store and return `value`, evicting the oldest profile if `cache` is full."""
    if profile not in cache and len(cache) >= _MAX_CACHED_PROFILES:
        del cache[next(iter(cache))]
    cache[profile] = value
    return value
