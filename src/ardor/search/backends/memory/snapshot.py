"""An immutable state of the whole index, and the policy for merging its segments.

Rows are numbered consecutively across segments. A replaced or removed entry remains in its segment
as a deleted row until the next merge. Deleted rows affect no result, so results never depend on the
history of updates.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
from pyroaring import AbstractBitMap, BitMap

from ardor.search.arrays import (
    Array,
    concatenate_arrays,
    convert_array_to_bitmap,
    convert_bitmap_to_array,
)
from ardor.search.backends.memory.segments import Segment
from ardor.search.corpus import CandidateFeatures
from ardor.search.documents import IndexRecord

_MAX_SEGMENT_ROWS = 262_144
"""Bounds the time and memory of one merge."""
_BULK_MERGE_SEGMENTS = 32
_SEGMENT_GROWTH_FACTOR = 4
_MIN_LIVE_ROW_FRACTION = 0.75
"""A segment with a smaller fraction of live rows is rewritten."""
_MAX_CACHED_ROW_MASKS = 16
"""Callers with the same access and filters repeatedly request the same keys."""


class LiveSegment(NamedTuple):
    """A segment, and which of its rows are not deleted."""

    segment: Segment
    row_mask: Array
    keys: BitMap
    """The keys of the live rows."""
    term_starts: Array
    """`segment.terms.starts` without deleted rows. Its differences are document frequencies."""

    @classmethod
    def from_segment(cls, segment: Segment) -> Self:
        row_mask = np.ones(len(segment), bool)
        return cls(segment, row_mask, convert_array_to_bitmap(segment.keys), segment.terms.starts)

    @property
    def entry_count(self) -> int:
        return len(self.keys)

    def exclude_keys(self, keys: BitMap) -> Self:
        """Return this segment with the rows of `keys` deleted."""
        if not (deleted_keys := self.keys & keys):
            return self
        row_mask = self.row_mask & ~np.isin(
            self.segment.keys, convert_bitmap_to_array(deleted_keys)
        )
        term_starts = self.segment.terms.compute_masked_starts(row_mask)
        return type(self)(self.segment, row_mask, self.keys - deleted_keys, term_starts)


class IndexSnapshot:
    """The segments that a reader uses for the whole of one call."""

    def __init__(
        self, live_segments: Sequence[LiveSegment], keys: BitMap, token_counts: Array
    ) -> None:
        self.live_segments = live_segments
        self.keys = keys
        self.entry_count = len(keys)
        self.token_counts = token_counts
        """The number of entries that contain each token of the model."""
        self.live_row_mask = np.concatenate(
            [np.zeros(0, bool), *(live.row_mask for live in live_segments)]
        )
        self._segment_starts = [0, *accumulate(len(live.segment) for live in live_segments)]
        self._keys_by_row = np.concatenate(
            [np.zeros(0, np.uint32), *(live.segment.keys for live in live_segments)]
        )
        self.rows_by_key = np.zeros(keys.max() + 1 if keys else 0, np.int32)
        self.rows_by_key[self._keys_by_row[self.live_row_mask]] = self.live_row_mask.nonzero()[0]
        self._cached_row_masks: list[tuple[BitMap, Array]] = []

    @cached_property
    def has_one_publisher(self) -> bool:
        """True if all rows, including deleted ones, have the same publisher."""
        publishers = [live.segment.publishers for live in self.live_segments]
        return all((codes == publishers[0][0]).all() for codes in publishers)

    def get_row(self, key: int) -> int:
        return int(self.rows_by_key[key])

    def get_rows(self, keys: AbstractBitMap) -> Array:
        """Return the row of each of `keys`, which must all be indexed."""
        rows: Array = self.rows_by_key[convert_bitmap_to_array(keys)]
        return rows

    def get_keys(self, row_arrays: Iterable[Array]) -> BitMap:
        """Return the keys of the live rows in `row_arrays`."""
        rows = np.concatenate([np.zeros(0, np.int32), *row_arrays])
        return convert_array_to_bitmap(self._keys_by_row[rows[self.live_row_mask[rows]]])

    def get_row_mask(self, keys: AbstractBitMap) -> Array:
        """Return the mask of the live rows that have one of `keys`. It must not be mutated."""
        selected_count = self.keys.intersection_cardinality(keys)
        if selected_count == self.entry_count:
            return self.live_row_mask
        for cached_keys, row_mask in self._cached_row_masks:
            if cached_keys == keys:
                return row_mask
        if selected_count * 2 > self.entry_count:
            row_mask = self.live_row_mask.copy()
            row_mask[self.get_rows(self.keys - keys)] = False
        else:
            row_mask = np.zeros(len(self.live_row_mask), bool)
            row_mask[self.get_rows(self.keys & keys)] = True
        retained_masks = self._cached_row_masks[: _MAX_CACHED_ROW_MASKS - 1]
        self._cached_row_masks = [(BitMap(keys), row_mask), *retained_masks]
        return row_mask

    def iter_segments(self, row_mask: Array) -> Iterator[tuple[int, Segment, Array]]:
        """Yield the first row of each segment, the segment, and its slice of `row_mask`."""
        for start, live in zip(self._segment_starts, self.live_segments, strict=False):
            yield start, live.segment, row_mask[start : start + len(live.row_mask)]

    def iter_records(self, row_mask: Array) -> Iterator[Array]:
        """Yield each segment's records that `row_mask` selects."""
        return (segment.records[mask] for _, segment, mask in self.iter_segments(row_mask))

    def get_record(self, row: int) -> IndexRecord:
        index = bisect_right(self._segment_starts, row) - 1
        records = self.live_segments[index].segment.records
        record: IndexRecord = records[row - self._segment_starts[index]]
        return record

    def get_features(self, rows: Array) -> CandidateFeatures:
        """Return the features of `rows`, which must be ascending and not empty."""
        segment_features, starts = [], self._segment_starts
        bounds = pairwise(rows.searchsorted(starts).tolist())
        for live, start, (first, end) in zip(self.live_segments, starts, bounds, strict=False):
            if first < end:
                segment, segment_rows = live.segment, rows[first:end] - start
                matrix = segment.vectors.matrix
                columns = segment.records, matrix, segment.publishers, segment.discounts
                segment_features.append([column.take(segment_rows, axis=0) for column in columns])
        records, *arrays = map(concatenate_arrays, zip(*segment_features, strict=True))
        return CandidateFeatures(records.tolist(), *arrays)

    def get_frequencies(self, codes: Array) -> Array:
        """Return the number of live rows that contain each term in `codes`."""
        counts = np.zeros(len(codes), np.int32)
        for live in self.live_segments:
            counts += live.segment.terms.find_ranges(codes, live.term_starts)[1]
        return counts

    def count_terms(self, codes: Array, row_mask: Array) -> Array:
        """Return the number of rows in `row_mask` that contain each term in `codes`."""
        counts = np.zeros(len(codes), np.int32)
        for _, segment, mask in self.iter_segments(row_mask):
            starts, sizes = segment.terms.find_ranges(codes)
            for index in sizes.nonzero()[0].tolist():
                rows = segment.terms.rows[starts[index] : starts[index] + sizes[index]]
                counts[index] += np.count_nonzero(mask.take(rows))
        return counts


def merge_newest_segments(segments: list[LiveSegment]) -> None:
    """Merge the last `segments` in place while their sizes are similar.

    This lets a bulk load reuse the memory of its small segments.
    """
    while len(segments) >= _BULK_MERGE_SEGMENTS:
        newest = segments[-_BULK_MERGE_SEGMENTS:]
        counts = [live.entry_count for live in newest]
        if counts[0] >= 2 * counts[-1] or sum(counts) > _MAX_SEGMENT_ROWS:
            return
        segments[-_BULK_MERGE_SEGMENTS:] = [_merge_segments(newest)]


def compact_segments(pending: list[LiveSegment]) -> list[LiveSegment]:
    """Return the same entries in few segments. `pending` is emptied to release memory early."""
    compacted: list[LiveSegment] = []
    pending[:] = (live for live in pending if live.entry_count)
    pending.sort(key=lambda live: -live.entry_count)
    while pending:
        group = [pending.pop()]
        entry_count = group[0].entry_count
        while pending and _can_merge(entry_count, pending[-1].entry_count):
            entry_count += pending[-1].entry_count
            group.append(pending.pop())
        is_dense = entry_count >= _MIN_LIVE_ROW_FRACTION * len(group[0].segment)
        compacted.append(group[0] if len(group) == 1 and is_dense else _merge_segments(group))
    return compacted[::-1]


def _can_merge(group_count: int, next_count: int) -> bool:
    is_similar = next_count < _SEGMENT_GROWTH_FACTOR * group_count
    return is_similar and group_count + next_count <= _MAX_SEGMENT_ROWS


def _merge_segments(group: Sequence[LiveSegment]) -> LiveSegment:
    segments, row_masks = [live.segment for live in group], [live.row_mask for live in group]
    return LiveSegment.from_segment(Segment.from_segments(segments, row_masks))
