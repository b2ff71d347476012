"""The revocations and suspensions that hide slots without waiting for the indexer."""

from collections.abc import Iterator

from pyroaring import BitMap

from ardor.catalog.entry import RevocationTarget, split_tool_target
from ardor.registry.replica.slots import SOURCE, SlotTable

Suspensions = dict[str | int, int]
"""For each suspended entry key or source ID, the number of the pending change."""


class RevocationState:
    """Resolves targets to slots for each snapshot, so that they also cover later entries.

    Every method needs the view's lock.
    """

    def __init__(self, slots: SlotTable) -> None:
        self._slots = slots
        self.targets: frozenset[RevocationTarget] = frozenset()
        self.suspensions: Suspensions = {}

    def add_suspensions(self, suspensions: Suspensions) -> None:
        for subject, change_number in suspensions.items():
            self.suspensions[subject] = max(change_number, self.suspensions.get(subject, 0))

    def remove_suspensions(self, up_to_change: float) -> None:
        """Remove the suspensions whose change number is at most `up_to_change`."""
        self.suspensions = {
            subject: change_number
            for subject, change_number in self.suspensions.items()
            if change_number > up_to_change
        }

    def compute_revoked_slots(self) -> BitMap:
        return BitMap.union(BitMap(), *map(self._slots.get_by_target, self.targets))

    def iter_revoked_tools(self, live: BitMap) -> Iterator[tuple[int, str]]:
        """Yield the slot and the name of each revoked tool of the slots in `live`."""
        for entry_target, tool_name in map(split_tool_target, self.targets):
            if tool_name:
                slots = self._slots.get_by_target(entry_target) & live
                yield from ((slot, tool_name) for slot in slots)

    def compute_suspended_slots(self) -> BitMap:
        suspended = BitMap()
        for subject in self.suspensions:
            if isinstance(subject, str):
                suspended.update(self._slots.get_by_key(subject))
            else:
                suspended.update(self._slots.get_by_label((SOURCE, subject)))
        return suspended
