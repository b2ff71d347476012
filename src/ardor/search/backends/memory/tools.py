"""The tools of the indexed entries. They are a second snapshot, ranked by the same code."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from pyroaring import BitMap

from ardor.search.arrays import (
    Array,
    convert_array_to_bitmap,
    convert_bitmap_to_array,
    expand_ranges,
)
from ardor.search.backends.memory.candidates import MemoryCandidateSource
from ardor.search.backends.memory.snapshot import IndexSnapshot
from ardor.search.corpus import AnalyzedQuery
from ardor.search.ranking import SearchHit, select_best_tools


class ToolOwnership(NamedTuple):
    """The entry of each tool, as parallel arrays in ascending order of entry key."""

    entry_keys: Array = np.zeros(0, np.uint32)
    tool_keys: Array = np.zeros(0, np.uint32)

    def select_tool_keys(self, entry_keys: BitMap) -> BitMap:
        if not len(self.tool_keys):
            return BitMap()
        positions, _ = self.find_positions(convert_bitmap_to_array(entry_keys))
        return convert_array_to_bitmap(self.tool_keys[positions])

    def find_positions(self, entry_keys: Array) -> tuple[Array, Array]:
        """Return the positions of the tools of each of `entry_keys` in turn, and their counts."""
        starts = self.entry_keys.searchsorted(entry_keys)
        counts = self.entry_keys.searchsorted(entry_keys, "right") - starts
        return expand_ranges(starts, counts), counts

    def apply_changes(self, changed_keys: BitMap, added: Mapping[int, Sequence[int]]) -> Self:
        """Drop the entries in `changed_keys`, then add the tool keys of each entry in `added`."""
        is_kept = np.isin(self.entry_keys, convert_bitmap_to_array(changed_keys), invert=True)
        counts = np.fromiter(map(len, added.values()), np.intp)
        entry_keys = np.fromiter(added, np.uint32).repeat(counts)
        tool_keys = np.fromiter(chain.from_iterable(added.values()), np.uint32)
        entry_keys = np.concatenate([self.entry_keys[is_kept], entry_keys])
        order = entry_keys.argsort(kind="stable")
        return type(self)(
            entry_keys[order], np.concatenate([self.tool_keys[is_kept], tool_keys])[order]
        )


def add_best_tools(
    hits: list[SearchHit],
    query: AnalyzedQuery,
    snapshot: IndexSnapshot,
    ownership: ToolOwnership,
    visible_tools: BitMap,
) -> list[SearchHit]:
    """Return `hits`, each with the names of its best tools among `visible_tools`."""
    positions, counts = ownership.find_positions(np.array([hit.key for hit in hits], np.uint32))
    rows = snapshot.rows_by_key[ownership.tool_keys[positions]]
    row_mask = snapshot.get_row_mask(visible_tools)
    is_visible = row_mask[rows]
    if not is_visible.any():
        return hits
    hit_indexes = np.arange(len(hits)).repeat(counts)[is_visible]
    source = MemoryCandidateSource(snapshot, row_mask)
    names = select_best_tools(query, source, rows[is_visible], hit_indexes)
    return [hit._replace(tools=names.get(index, ())) for index, hit in enumerate(hits)]
