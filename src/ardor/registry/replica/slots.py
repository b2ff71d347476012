"""Slot allocation.

A slot is the integer under which the search index and the policy index store one served copy.
A changed entry gets a new slot, so a slot's content never changes while a reader can see it.
"""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import count

from msgspec import Struct
from pyroaring import BitMap

from ardor.catalog.entry import RevocationTarget

DEPRECATED, PUBLISHED, PROVEN, SOURCE = "deprecated", "published", "proven", "source id"

_REUSE_DELAY_SECONDS = 60
"""Time before a freed slot is allocated again. No request holds a snapshot for this long."""


class SlotMetadata(Struct, frozen=True, gc=False):
    """The properties of a slot that the search index does not store."""

    key: str
    version: str
    """The entry's own version, under which it is stored."""
    resolved_version: str
    source_id: int
    first_seen: float
    members: tuple[tuple[str, str], ...]
    """The key and version of each entry in an inline catalog."""
    labels: tuple[Hashable, ...]
    """Revocation targets other than the identifier, `DEPRECATED`, `PUBLISHED`,
    `(PROVEN, publisher)`, `(SOURCE, source_id)`, and one frozenset for each group limit."""
    expires_at: float | None
    """When a signature or attestation expires, so that admission must be evaluated again."""


def filter_targets(labels: Iterable[Hashable]) -> list[RevocationTarget]:
    """Return the `labels` that are revocation targets. Only those are triples."""
    return [label for label in labels if isinstance(label, tuple) and len(label) == 3]


class KeyAllocator:
    """Allocates small integers. A freed one is reused only after every request has let go of it."""

    def __init__(self) -> None:
        self._unused_keys = count()
        self._freed_keys: deque[tuple[float, int]] = deque()
        """Pairs of earliest reuse time and key, oldest first."""

    def allocate_key(self) -> int:
        if self._freed_keys and self._freed_keys[0][0] < time.monotonic():
            return self._freed_keys.popleft()[1]
        return next(self._unused_keys)

    def free_keys(self, keys: Iterable[int]) -> None:
        reuse_at = time.monotonic() + _REUSE_DELAY_SECONDS
        self._freed_keys.extend((reuse_at, key) for key in keys)


class SlotTable:
    """Allocates slots, and indexes their metadata by entry key and by label.

    It holds staged and replaced slots too; a snapshot says which are live. Writes and bitmap
    reads need the view's lock. Lookups of a single key, slot or label do not.
    """

    def __init__(self) -> None:
        self.metadata: dict[int, SlotMetadata] = {}
        self.expiries: dict[int, float] = {}
        self._slots_by_key: dict[str, tuple[int, ...]] = {}
        self._slots_by_label: dict[Hashable, BitMap] = {}
        self._group_limits: set[frozenset[str]] = set()
        self._allocator = KeyAllocator()

    def get_by_key(self, key: str) -> tuple[int, ...]:
        return self._slots_by_key.get(key, ())

    def get_by_label(self, label: Hashable) -> BitMap:
        """Return a copy of the slots that have `label`."""
        return BitMap(self._slots_by_label.get(label, ()))

    def get_by_target(self, target: RevocationTarget) -> BitMap:
        """Return the slots that `target` covers. The caller must not modify the result."""
        kind, value, version = target
        if kind != "identifier":
            return self._slots_by_label.get(target) or BitMap()
        items = self.list_metadata(self.get_by_key(value))
        return BitMap(slot for slot, item in items if version in ("", item.resolved_version))

    def group_by_group_limit(self) -> dict[frozenset[str], BitMap]:
        return {groups: self.get_by_label(groups) for groups in self._group_limits}

    def has_label(self, label: Hashable) -> bool:
        return label in self._slots_by_label

    def list_keys(self) -> set[str]:
        return set(self._slots_by_key)

    def list_labels(self) -> list[Hashable]:
        return list(self._slots_by_label)

    def list_metadata(self, slots: Iterable[int]) -> list[tuple[int, SlotMetadata]]:
        """Return each of `slots` that is still registered, with its metadata."""
        return [(slot, metadata) for slot in slots if (metadata := self.metadata.get(slot))]

    def allocate_slot(self) -> int:
        return self._allocator.allocate_key()

    def add_slots(self, metadata_by_slot: dict[int, SlotMetadata]) -> None:
        """Register allocated slots. Each key's tuple of slots is rebuilt only once."""
        added_by_key = defaultdict(list)
        for slot, metadata in metadata_by_slot.items():
            self._add_slot(slot, metadata)
            added_by_key[metadata.key].append(slot)
        for key, slots in added_by_key.items():
            self._slots_by_key[key] = (*self.get_by_key(key), *slots)

    def remove_slots(self, slots: Sequence[int]) -> None:
        """Unregister and free `slots`. Each key's tuple of slots is rebuilt only once."""
        for key in {self._remove_slot(slot).key for slot in slots}:
            if remaining := tuple(slot for slot in self.get_by_key(key) if slot in self.metadata):
                self._slots_by_key[key] = remaining
            else:
                del self._slots_by_key[key]

    def clear_expiries(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.expiries.pop(slot, None)

    def _add_slot(self, slot: int, metadata: SlotMetadata) -> None:
        self.metadata[slot] = metadata
        if metadata.expires_at:
            self.expiries[slot] = metadata.expires_at
        for label in metadata.labels:
            if label not in self._slots_by_label:
                self._slots_by_label[label] = BitMap()
                if isinstance(label, frozenset):
                    self._group_limits.add(label)
            self._slots_by_label[label].add(slot)

    def _remove_slot(self, slot: int) -> SlotMetadata:
        self.expiries.pop(slot, None)
        metadata = self.metadata.pop(slot)
        for label in metadata.labels:
            self._slots_by_label[label].discard(slot)
            if not self._slots_by_label[label]:
                del self._slots_by_label[label]
                if isinstance(label, frozenset):
                    self._group_limits.discard(label)
        self._allocator.free_keys([slot])
        return metadata
