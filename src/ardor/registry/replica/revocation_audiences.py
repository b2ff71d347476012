"""The audience of a revocation: the callers that could see an entry that it covers.

A revocation outlives its entries, so it stores a bounded sample of them with their group limits.
The current policy is evaluated on that sample. A revocation that has no sample and covers no
served entry is disclosed to curators only, unless the curator declared it public.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice

import msgspec
from msgspec import Struct, field

from ardor.catalog.entry import RevocationTarget, split_tool_target
from ardor.catalog.serialization import Json
from ardor.policy.authorization import Caller, has_role
from ardor.registry.replica.access import is_in_groups
from ardor.registry.replica.indexer import ExcludedEntry
from ardor.registry.replica.view import ReplicaView
from ardor.store.records import StoredRevocation

CURATOR_ONLY_KINDS = ("source", "upstream")
"""The value of these kinds is a path or a URL from the operator's configuration."""

_MAX_SAMPLES = 16
_ANONYMOUS_READER = Caller(roles=frozenset({"reader"}))
"""An anonymous reader in no group. An entry that it may see is public."""


class EntrySample(Struct, frozen=True):
    """What decides who may see one entry. The field names are stored."""

    key: str = field(name="key")
    version: str = field(name="version")
    group_limits: list[list[str]] = field(name="group_limits")
    entry: Json = field(name="entry")
    """The served form, on which the policy is evaluated."""


class Audience(Struct, frozen=True):
    """The `audience` column of a revocation. The field names are stored."""

    public: bool = field(name="public", default=False)
    samples: list[EntrySample] = field(name="samples", default=[])


def parse_audience(row: StoredRevocation | None) -> Audience:
    """Return the audience stored in `row`. It is empty if none was stored."""
    return msgspec.convert(row.audience, Audience) if row and row.audience else Audience()


class AudienceResolver:
    """Computes audiences from the replica's state. Create one for each request."""

    def __init__(self, view: ReplicaView, excluded_entries: dict[str, list[ExcludedEntry]]) -> None:
        self._view, self._excluded_entries = view, excluded_entries
        self._now = datetime.now(UTC)

    def is_disclosed(self, row: StoredRevocation, caller: Caller) -> bool:
        """Return True if `caller` may read the value and the reason of the revocation `row`."""
        if has_role(caller, "curator"):
            return True
        audience = parse_audience(row)
        if audience.public or row.kind in CURATOR_ONLY_KINDS:
            return audience.public
        target, _ = split_tool_target((row.kind, row.value, row.version))
        covered = self._view.get_covered_slots(target)
        if covered.intersect(self._view.get_scope(caller, self._now).permitted):
            return True
        return any(
            self._is_permitted(self._refresh_sample(sample), caller) for sample in audience.samples
        )

    def is_excluded_entry_permitted(self, excluded: ExcludedEntry, caller: Caller) -> bool:
        """Return True if `caller` could see the copy `excluded` when it was served."""
        samples = _sample_excluded_entries([excluded])
        return has_role(caller, "curator") or any(
            self._is_permitted(sample, caller) for sample in samples
        )

    def update_audience(self, audience: Audience, target: RevocationTarget) -> Audience:
        """Return `audience` with its samples refreshed and the entries under `target` added."""
        if target[0] in CURATOR_ONLY_KINDS:
            return audience
        target, _ = split_tool_target(target)
        samples = {
            (sample.key, sample.version): self._refresh_sample(sample)
            for sample in audience.samples
        }
        excluded_samples = islice(
            _sample_excluded_entries(self.find_excluded_entries(target)), _MAX_SAMPLES
        )
        for sample in (*self._sample_slots(self._choose_slots(target)), *excluded_samples):
            samples.setdefault((sample.key, sample.version), sample)
        # Public entries come first, so that truncation never makes a public revocation private.
        ordered = sorted(
            samples.values(), key=lambda sample: not self._is_permitted(sample, _ANONYMOUS_READER)
        )
        return Audience(audience.public, ordered[:_MAX_SAMPLES])

    def find_excluded_entries(self, target: RevocationTarget) -> list[ExcludedEntry]:
        """Return the copies under `target` that are stored but not served."""
        if target[0] == "identifier":
            return [
                copy for copy in self._excluded_entries.get(target[1], ()) if target in copy.targets
            ]
        return self._excluded_by_target.get(target, [])

    @cached_property
    def _excluded_by_target(self) -> dict[RevocationTarget, list[ExcludedEntry]]:
        """The excluded copies under each target, those with the fewest group limits first."""
        copies = (copy for copies in self._excluded_entries.values() for copy in copies)
        by_target = defaultdict(list)
        for copy in sorted(copies, key=lambda copy: len(copy.group_limits)):
            for target in copy.targets:
                if target[0] != "identifier":
                    by_target[target].append(copy)
        return by_target

    def _choose_slots(self, target: RevocationTarget) -> Iterator[int]:
        """Yield a public slot under `target`, one slot for each group limit, then any others."""
        covered = self._view.get_covered_slots(target)
        public_slots = self._view.get_scope(_ANONYMOUS_READER, self._now).permitted
        for slots in (public_slots, *self._view.snapshot.slots_by_group_limit.values()):
            yield from islice(covered & slots, 1)
        yield from islice(covered - public_slots, _MAX_SAMPLES)

    def _sample_slots(self, slots: Iterable[int]) -> Iterator[EntrySample]:
        for slot, entry in self._view.iter_entries(slots):
            if metadata := self._view.slots.metadata.get(slot):
                limits = sorted(
                    sorted(label) for label in metadata.labels if isinstance(label, frozenset)
                )
                yield EntrySample(metadata.key, metadata.version, limits, entry)

    def _refresh_sample(self, sample: EntrySample) -> EntrySample:
        """Return the current state of the entry in `sample`, or `sample` if it was removed."""
        slots = self._view.get_covered_slots(("identifier", sample.key, sample.version))
        excluded = (
            copy
            for copy in self._excluded_entries.get(sample.key, ())
            if copy.version == sample.version
        )
        served = (
            current for current in self._sample_slots(slots) if current.version == sample.version
        )
        return next(served, None) or next(_sample_excluded_entries(excluded), sample)

    def _is_permitted(self, sample: EntrySample, caller: Caller) -> bool:
        return (
            is_in_groups(caller, sample.group_limits)
            and not self._view.policy.evaluate_entry(sample.entry, caller, self._now).denied
        )


def _sample_excluded_entries(copies: Iterable[ExcludedEntry]) -> Iterator[EntrySample]:
    for copy in copies:
        if copy.entry_json:
            limits = sorted(map(sorted, copy.group_limits))
            yield EntrySample(copy.key, copy.version, limits, msgspec.json.decode(copy.entry_json))
