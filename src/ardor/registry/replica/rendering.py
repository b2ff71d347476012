"""Converts indexed entries to the form in which one caller receives them."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from pyroaring import BitMap

from ardor.catalog.attachments import ARTIFACTS_PATH, is_digest_url
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument
from ardor.policy.authorization import Caller
from ardor.registry.copy_admission import get_published_successor
from ardor.registry.replica.indexer import Indexer
from ardor.registry.replica.view import ReplicaView

MAX_INLINE_ENTRIES = 1000
"""Maximum number of inline catalog entries in one result. Each is also served on its own."""


class EntryRenderer:
    """Adds the fields that are not indexed, and expands inline catalogs. It serves one request."""

    def __init__(
        self,
        view: ReplicaView,
        indexer: Indexer,
        max_depth: int,
        base_url: str,
        caller: Caller,
        now: datetime,
        visible: BitMap,
    ) -> None:
        self._view, self._indexer, self._max_depth = view, indexer, max_depth
        self._base_url = base_url
        self._caller, self._now, self._visible = caller, now, visible
        self._slots_by_version: dict[str, dict[str, list[int]]] = {}

    def render_entry(
        self, slot: int, allowed: BitMap, rendered: set[int], depth: int = 0
    ) -> Json | None:
        """Return the entry in `slot`, or None if `slot` is not in `allowed`.

        `rendered` collects the slots of one result. Each appears once, so no cycle can form.
        """
        metadata = self._view.slots.metadata.get(slot)
        entry = self._view.index.get_entry(slot) if slot in allowed else None
        if metadata is None or entry is None:
            return None
        rendered.add(slot)
        entry["ardor"]["checkedAt"] = self._indexer.checked_at.get(metadata.source_id, "")
        if "hosted" in entry["ardor"] and is_digest_url(entry["url"]):
            entry["url"] = f"{self._base_url}{ARTIFACTS_PATH}/{entry['url']}"
        if (statuses := self._view.health_statuses) and (
            status := statuses.get((metadata.key, metadata.resolved_version))
        ):
            entry["ardor"]["health"] = status
        policy_index = self._view.snapshot.policy_index
        if rules := policy_index.get_confirmation_rules(slot, self._caller, self._now):
            entry["ardor"]["confirm"] = rules
        if self.has_hidden_successor(entry):
            del entry["ardor"]["successor"]
        if metadata.members and depth < self._max_depth:
            members = (
                self.render_entry(member_slot, allowed, rendered, depth + 1)
                for member_slot in self._iter_member_slots(metadata.members, rendered)
            )
            entry["data"]["entries"] = list(filter(None, members))
        return entry

    def has_hidden_successor(self, entry: Json) -> bool:
        """Return True if an operator set a hidden successor. A publisher's is always served."""
        successor = entry["ardor"].get("successor")
        is_set_by_operator = successor not in (None, get_published_successor(entry))
        return is_set_by_operator and self.is_hidden(successor)

    def is_hidden(self, identifier: str) -> bool:
        """Return True if `identifier` is stored, but the caller may see no version of it."""
        try:
            key = parse_identifier(identifier).key
        except InvalidArgument:
            return False
        slots = BitMap(self._view.slots.get_by_key(key))
        is_stored = bool(slots) or key in self._indexer.excluded_entries
        return is_stored and not slots.intersect(self._visible)

    def _iter_member_slots(
        self, members: Iterable[tuple[str, str]], rendered: set[int]
    ) -> Iterator[int]:
        for key, version in members:
            if len(rendered) > MAX_INLINE_ENTRIES:
                return
            slots = self._get_version_slots(key, version)
            yield from (slot for slot in slots if slot not in rendered)

    def _get_version_slots(self, key: str, version: str) -> list[int]:
        """Return the slots of one version. An identifier's versions are scanned once a request."""
        if key not in self._slots_by_version:
            by_version = self._slots_by_version[key] = {}
            for slot, metadata in self._view.slots.list_metadata(self._view.slots.get_by_key(key)):
                by_version.setdefault(metadata.version, []).append(slot)
        return self._slots_by_version[key].get(version, [])
