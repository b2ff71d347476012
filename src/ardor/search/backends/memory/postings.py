"""An inverted index in NumPy arrays.

A value is represented by its code, which is its `hash()`. That function is keyed randomly in each
process, so collisions cannot be precomputed and codes cannot be stored. Codes never determine an
order that a caller sees.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from ardor.search.arrays import Array, expand_ranges, find_run_bounds, get_distinct


def hash_values(values: Iterable[object]) -> Array:
    """Return the code of each of `values`."""
    return np.fromiter(map(hash, values), np.int64)


def repeat_rows(counts: list[int]) -> Array:
    """Return each row number as many times as `counts` has for it."""
    return np.arange(len(counts), dtype=np.int32).repeat(counts)


class Postings(NamedTuple):
    """An inverted index from codes to rows, with no Python object per value."""

    codes: Array
    """Distinct and ascending."""
    starts: Array
    """The rows of `codes[i]` are `rows[starts[i] : starts[i + 1]]`, in ascending order."""
    rows: Array
    posting_columns: tuple[Array, ...]
    """Arrays parallel to `rows`."""
    code_columns: tuple[Array, ...]
    """Arrays parallel to `codes`."""

    @classmethod
    def from_unsorted(
        cls,
        codes: Array,
        rows: Array,
        posting_columns: Sequence[Array] = (),
        code_columns: Sequence[Array] = (),
    ) -> Self:
        """Build an index from parallel arrays that have one element per posting."""
        order = codes.argsort(kind="stable")
        starts = find_run_bounds(codes[order]).astype(np.int32)
        first_positions = order[starts[:-1]]
        return cls(
            codes[first_positions],
            starts,
            rows[order],
            tuple(column[order] for column in posting_columns),
            tuple(column[first_positions] for column in code_columns),
        )

    @classmethod
    def from_indexes(cls, indexes: Sequence[Self], row_maps: Sequence[Array]) -> Self:
        """Merge `indexes`. `row_maps` has each one's new row numbers, with -1 for rows to drop.

        Each index is copied directly to its final positions, which minimizes peak memory.
        """
        indexes = [
            index.select_rows(row_map >= 0)
            for index, row_map in zip(indexes, row_maps, strict=True)
        ]
        codes = get_distinct(np.concatenate([index.codes for index in indexes]))
        code_maps = [codes.searchsorted(index.codes) for index in indexes]
        starts = np.zeros(len(codes) + 1, np.int32)
        for index, code_map in zip(indexes, code_maps, strict=True):
            starts[code_map + 1] += np.diff(index.starts)
        starts.cumsum(out=starts)
        rows, cursors, first = np.empty(starts[-1], np.int32), starts.copy(), indexes[0]
        posting_columns = tuple(np.empty(len(rows), array.dtype) for array in first.posting_columns)
        code_columns = tuple(np.empty(len(codes), array.dtype) for array in first.code_columns)
        for index, code_map, row_map in zip(indexes, code_maps, row_maps, strict=True):
            sizes, offsets = np.diff(index.starts), cursors[code_map]
            positions, is_new_code = expand_ranges(offsets, sizes), offsets == starts[code_map]
            cursors[code_map] += sizes
            rows[positions] = row_map[index.rows]
            for target, column in zip(posting_columns, index.posting_columns, strict=True):
                target[positions] = column
            for target, column in zip(code_columns, index.code_columns, strict=True):
                target[code_map[is_new_code]] = column[is_new_code]
        return cls(codes, starts, rows, posting_columns, code_columns)

    def select_rows(self, row_mask: Array) -> Self:
        """Return an index with only the rows in `row_mask`."""
        if row_mask.all():
            return self
        starts, posting_mask = self.compute_masked_starts(row_mask), row_mask[self.rows]
        code_mask = np.diff(starts) > 0
        return type(self)(
            self.codes[code_mask],
            starts[np.append(code_mask, True)],
            self.rows[posting_mask],
            tuple(column[posting_mask] for column in self.posting_columns),
            tuple(column[code_mask] for column in self.code_columns),
        )

    def find_ranges(self, codes: Array, starts: Array | None = None) -> tuple[Array, Array]:
        """Return the start and size of each code's rows. `starts` overrides `self.starts`."""
        starts = self.starts if starts is None else starts
        positions = self.codes.searchsorted(codes)
        is_present = self.codes.take(positions, mode="clip") == codes
        return starts[positions], starts[positions + is_present] - starts[positions]

    def compute_masked_starts(self, row_mask: Array) -> Array:
        """Return the value that `starts` would have with only the rows in `row_mask`."""
        counts = np.zeros(len(self.rows) + 1, np.int32)
        row_mask[self.rows].cumsum(out=counts[1:])
        starts: Array = counts[self.starts]
        return starts
