"""Unranked queries: filters, facets, listing and version selection."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from pyroaring import BitMap

from ardor.catalog.filters import Field, FilterCondition, get_lookups
from ardor.catalog.versions import order_versions
from ardor.search.arrays import Array
from ardor.search.backends import SortField
from ardor.search.backends.memory.segments import sort_positions
from ardor.search.backends.memory.snapshot import IndexSnapshot
from ardor.search.documents import IndexRecord

_PREFILTER_BITMASK = 0xFFFF


def select_keys(
    snapshot: IndexSnapshot, conditions: Sequence[FilterCondition], within: BitMap
) -> BitMap:
    """Return the keys in `within` whose entries satisfy all `conditions`."""
    keys = snapshot.keys & within
    for condition in conditions:
        matches = (
            live.segment.fields.select_keys(lookup, live.segment.keys) & live.keys
            for lookup in get_lookups(condition)
            for live in snapshot.live_segments
        )
        keys &= BitMap.union(BitMap(), *matches)
    return keys


def select_keys_by_name(snapshot: IndexSnapshot, fragment: str, within: BitMap) -> BitMap:
    """Return the keys in `within` whose display name contains `fragment`, ignoring case."""
    fragment = fragment.casefold()
    return BitMap(
        record.key
        for records in snapshot.iter_records(snapshot.get_row_mask(within))
        for record in records
        if fragment in record.name
    )


def select_updated_after(snapshot: IndexSnapshot, timestamp: float, within: BitMap) -> BitMap:
    """Return the keys in `within` whose `updatedAt` is later than `timestamp`."""
    return snapshot.get_keys(
        start + (mask & (segment.timestamps > timestamp)).nonzero()[0]
        for start, segment, mask in snapshot.iter_segments(snapshot.get_row_mask(within))
    )


def count_facet(snapshot: IndexSnapshot, field: Field, keys: BitMap) -> dict[str, int]:
    """Return the number of entries among `keys` that have each value of `field`."""
    totals: dict[str, int] = {}
    for _, segment, mask in snapshot.iter_segments(snapshot.get_row_mask(keys)):
        segment_totals = segment.fields.count_values(field, mask)
        for value in segment_totals.keys() & totals.keys():
            segment_totals[value] += totals[value]
        totals |= segment_totals
    return totals


def list_page(
    snapshot: IndexSnapshot,
    keys: BitMap,
    order: SortField,
    descending: bool,
    offset: int,
    limit: int,
) -> list[int]:
    """Return one page of `keys`, by merging the rows of each segment that can be on it."""
    row_mask = snapshot.get_row_mask(keys)
    total_count = int(np.count_nonzero(row_mask))
    if offset >= total_count:
        return []
    record_arrays, timestamp_arrays, skipped_count = [], [], 0
    for _, segment, mask in snapshot.iter_segments(row_mask):
        rows = segment.get_sorted_rows(order, descending)
        rows = rows[mask[rows]]
        # This many rows precede the page even if all rows of the other segments precede them.
        preceding_count = max(offset - (total_count - len(rows)), 0)
        skipped_count += preceding_count
        rows = rows[preceding_count : offset + limit]
        record_arrays.append(segment.records[rows])
        timestamp_arrays.append(segment.timestamps[rows])
    records = np.concatenate(record_arrays)
    positions = sort_positions(records, np.concatenate(timestamp_arrays), order, descending)
    return [records[position].key for position in positions[offset - skipped_count :][:limit]]


class VersionIndex(NamedTuple):
    """An immutable index of the identifiers that have more than one version."""

    groups: dict[int, tuple[IndexRecord, ...]]
    """For each key, all versions of its identifier, with the latest last."""
    keys: BitMap
    """The keys of `groups`."""
    superseded_keys: BitMap
    """The keys that are not the latest version in their group."""

    def select_latest(self, keys: BitMap) -> BitMap:
        """Return the key of the latest version of each identifier among `keys`."""
        included_keys = self.keys & keys
        latest_keys = keys - self.superseded_keys
        # A partly included group can have a different latest version. It has a member in both
        # the included and the excluded keys, so only the smaller set is scanned.
        for group in self._get_groups(min(included_keys, self.keys - included_keys, key=len)):
            if records := [record for record in group if record.key in included_keys]:
                latest_keys.difference_update(BitMap(record.key for record in records))
                latest_keys.add(records[-1].key)
        return latest_keys

    def apply_changes(self, snapshot: IndexSnapshot, changed_keys: BitMap) -> Self:
        """Return the index for `snapshot`, in which `changed_keys` were upserted or removed."""
        stale_groups = self._get_groups(self.keys & changed_keys)
        stale_keys = BitMap(record.key for group in stale_groups for record in group)
        records_by_identifier = defaultdict(list)
        affected_keys = (changed_keys | stale_keys) & snapshot.keys
        for row in _find_multiversion_rows(snapshot, affected_keys).tolist():
            record = snapshot.get_record(row)
            records_by_identifier[record.identifier].append(record)
        if not (stale_keys or records_by_identifier):
            return self
        groups = dict(self.groups)
        for key in stale_keys:
            del groups[key]
        keys, superseded_keys = self.keys - stale_keys, self.superseded_keys - stale_keys
        for group in map(_sort_by_version, records_by_identifier.values()):
            group_keys = [record.key for record in group]
            groups.update(dict.fromkeys(group_keys, group))
            keys.update(group_keys)
            superseded_keys.update(group_keys)
            superseded_keys.remove(group_keys[-1])
        return type(self)(groups, keys, superseded_keys)

    def _get_groups(self, keys: BitMap) -> Iterable[tuple[IndexRecord, ...]]:
        """Return each group that has a member in `keys`, once."""
        return {id(self.groups[key]): self.groups[key] for key in keys}.values()


def _sort_by_version(records: Sequence[IndexRecord]) -> tuple[IndexRecord, ...]:
    versions = [(record.version, record.updated_at) for record in records]
    return tuple(records[index] for index in order_versions(versions))


def _find_multiversion_rows(snapshot: IndexSnapshot, keys: BitMap) -> Array:
    """Return rows whose identifier has several versions, including all that relate to `keys`."""
    if not keys:
        return np.zeros(0, np.int64)
    codes = np.concatenate([live.segment.identifiers for live in snapshot.live_segments])
    # Filtering by the low bits of the codes saves a small update from sorting all of them.
    prefilter = np.zeros(_PREFILTER_BITMASK + 1, bool)
    prefilter[codes[snapshot.get_rows(keys)] & _PREFILTER_BITMASK] = True
    rows = (snapshot.live_row_mask & prefilter[codes & _PREFILTER_BITMASK]).nonzero()[0]
    _, group_indexes, group_sizes = np.unique(codes[rows], return_inverse=True, return_counts=True)
    multiversion_rows: Array = rows[group_sizes[group_indexes] > 1]
    return multiversion_rows
