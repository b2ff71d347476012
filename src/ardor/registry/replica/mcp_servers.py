"""The MCP servers that a caller may see, as versions sorted by server name.

Nothing is computed until the MCP registry API is used. Each entry is then converted once, and each
distinct set of visible entries is sorted once.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import batched
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from cachetools import LRUCache
from pyroaring import BitMap

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.catalog.filters import parse_conditions
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json, parse_time
from ardor.errors import InvalidArgument
from ardor.policy.authorization import Caller
from ardor.registry.replica.consistency import StalenessGuard
from ardor.registry.replica.slots import SlotMetadata
from ardor.registry.replica.snapshot import SlotGeneration
from ardor.registry.replica.view import ReplicaView
from ardor.registry.server_json import build_server_json, is_publisher_name
from ardor.store import sources
from ardor.store.database import Database
from ardor.trust.identity import AUTHORITY_PRECEDENCE

_MAX_CACHED_LISTINGS = 64
_BLOB_BATCH_SIZE = 100
_TYPE_CONDITIONS = parse_conditions({"type": [media.MCP]})

ServerStatus = Literal["active", "deprecated", "deleted"]


class ServerRecord(NamedTuple):
    """The caller-independent form of one MCP entry."""

    name: str
    version: str
    document: msgspec.Raw
    """The encoded `server.json`."""
    key: str
    published_at: float
    updated_at: float
    is_deprecated: bool
    precedence: tuple[bool, int, str]
    """Among identifiers with one server name, the lowest value has the name."""


class ServerVersion(NamedTuple):
    """An item of a caller's listing."""

    record: ServerRecord
    status: ServerStatus
    """`deleted` if the entry is revoked."""
    is_latest: bool


class McpServerIndex:
    """Builds and caches listings. It is thread-safe, and may query the database."""

    def __init__(
        self, view: ReplicaView, staleness_guard: StalenessGuard, database: Database
    ) -> None:
        self._view, self._staleness_guard, self._database = view, staleness_guard, database
        self._records: dict[int, tuple[SlotMetadata, ServerRecord | None]] = {}
        """By slot. A slot is reused, so its record is valid only for the same metadata object."""
        self._listings: WeakKeyDictionary[
            SlotGeneration, LRUCache[tuple[bytes, bytes], list[ServerVersion]]
        ] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def list_versions(self, caller: Caller, *, only_published: bool) -> list[ServerVersion]:
        """Return the versions that `caller` may see, or could see if they were not revoked.

        They are sorted by name and version. The caller must not modify the list.
        """
        self._staleness_guard.require_current()
        scope, snapshot = self._view.get_scope(caller, datetime.now(UTC)), self._view.snapshot
        slots = scope.visible | (scope.permitted & snapshot.revoked) - snapshot.suspended
        if only_published:
            slots &= snapshot.published
        slots = self._view.index.select_keys(_TYPE_CONDITIONS, slots)
        revoked_slots = slots - scope.visible
        cache_key = (slots.serialize(), revoked_slots.serialize())
        with self._lock:
            listings = self._listings.setdefault(scope.generation, LRUCache(_MAX_CACHED_LISTINGS))
            if cache_key not in listings:
                self._update_records(slots)
                listings[cache_key] = self._build_listing(slots, revoked_slots)
            return listings[cache_key]

    def _update_records(self, slots: BitMap) -> None:
        """Discard the records of replaced entries, and convert the new entries among `slots`."""
        slot_table = self._view.slots
        self._records = {
            slot: item
            for slot, item in self._records.items()
            if slot_table.metadata.get(slot) is item[0]
        }
        new_items = slot_table.list_metadata(slots - BitMap(self._records))
        for batch in batched(new_items, _BLOB_BATCH_SIZE, strict=False):
            metadata_by_slot = dict(batch)
            entries = dict(self._view.iter_entries(metadata_by_slot))
            blob_keys = {
                slot: (metadata_by_slot[slot].source_id, digest)
                for slot, entry in entries.items()
                if "data" not in entry and (digest := entry["ardor"].get("artifactDigest"))
            }
            blobs = sources.load_blobs(self._database, set(blob_keys.values()))
            for slot, entry in entries.items():
                metadata = metadata_by_slot[slot]
                card = blobs.get(blob_keys[slot]) if slot in blob_keys else entry.get("data")
                self._records[slot] = metadata, _build_record(entry, card, metadata)

    def _build_listing(self, slots: BitMap, revoked_slots: BitMap) -> list[ServerVersion]:
        records_by_name: dict[str, dict[int, ServerRecord]] = defaultdict(dict)
        for slot in slots:
            if (item := self._records.get(slot)) and (record := item[1]):
                records_by_name[record.name][slot] = record
        return [
            version
            for name in sorted(records_by_name)
            for version in self._iter_versions(records_by_name[name], revoked_slots)
        ]

    def _iter_versions(
        self, records: dict[int, ServerRecord], revoked_slots: BitMap
    ) -> Iterator[ServerVersion]:
        """Yield the versions of one name, from the identifier that takes precedence."""
        slots = [*records]
        latest_slot = slots[0]
        if len(slots) > 1:
            _, precedence = min((slot in revoked_slots, records[slot].precedence) for slot in slots)
            slots = [slot for slot in slots if records[slot].key == precedence[-1]]
            visible = BitMap(slots) - revoked_slots
            current = BitMap(slot for slot in visible if not records[slot].is_deprecated)
            latest_slot = self._view.index.select_latest(current or visible or BitMap(slots)).min()
            # An unversioned entry may have its card's version, so only the last duplicate stays.
            slots.sort(key=lambda slot: (slot == latest_slot, slot in visible))
            slots_by_version = {records[slot].version: slot for slot in slots}
            slots = [slots_by_version[version] for version in sorted(slots_by_version)]
        for slot in slots:
            if slot in revoked_slots:
                yield ServerVersion(records[slot], "deleted", is_latest=False)
            else:
                status: ServerStatus = "deprecated" if records[slot].is_deprecated else "active"
                yield ServerVersion(records[slot], status, is_latest=slot == latest_slot)


def _build_record(
    entry: Json, card: bytes | Json | None, metadata: SlotMetadata
) -> ServerRecord | None:
    """Return the record of `entry`, or None if its `card` is unavailable or unreadable."""
    if card is None:
        return None
    try:
        server = build_server_json(entry, read_artifact(card, media.MCP))
        document = msgspec.Raw(msgspec.json.encode(server))
    except InvalidArgument, UnicodeError:
        return None
    updated_at = parse_time(entry.get("updatedAt"))
    is_foreign_name = not is_publisher_name(server.name, parse_identifier(metadata.key))
    return ServerRecord(
        server.name,
        server.version,
        document,
        metadata.key,
        metadata.first_seen,
        max(metadata.first_seen, updated_at.timestamp() if updated_at else 0),
        entry["ardor"]["lifecycle"] == "deprecated",
        (is_foreign_name, AUTHORITY_PRECEDENCE[entry["ardor"]["authority"]], metadata.key),
    )
