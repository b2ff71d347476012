"""The field index of one segment, which answers filters and facets.

A field is resolved to the paths that it selects, and each (path, text) pair has a posting list.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from pyroaring import BitMap

from ardor.catalog.filters import Field, FieldLookup, FieldPath, FieldValues
from ardor.search.arrays import Array, convert_array_to_bitmap, expand_ranges, find_run_bounds
from ardor.search.backends.memory.postings import Postings, hash_values, repeat_rows

_MIN_CACHED_VALUE_ROWS = 256
"""The bitmap of a field value is cached if at least this many rows have the value."""
_MAX_CACHED_FIELDS = 64


class PathTrie(NamedTuple):
    """The distinct paths of a segment, as edges between codes. It is sorted by parent.

    A node is a dotted name or a tuple of steps. An edge has a step as its label, except that the
    edge to a `FieldPath` has that path's `is_string`.
    """

    parents: Array
    labels: Array
    children: Array

    @classmethod
    def from_paths(cls, paths: Iterable[FieldPath]) -> Self:
        edges: set[tuple[object, object, object]] = set()
        for path in paths:
            name, steps, is_string = path
            edges.update((node, is_string, path) for node in {name, steps} - {None, ()})
            while len(steps) > 1 and (edge := (steps[:-1], steps[-1], steps)) not in edges:
                edges.add(edge)
                steps = steps[:-1]
        return cls._from_edges(hash_values(chain.from_iterable(edges)).reshape(-1, 3))

    @classmethod
    def from_tries(cls, tries: Sequence[Self], path_codes: Array) -> Self:
        """Merge `tries`, keeping only the edges that lead to `path_codes`."""
        edges = np.concatenate([np.stack(trie, axis=1) for trie in tries])
        is_needed, codes = np.zeros(len(edges), bool), path_codes
        while len(codes):
            is_incoming = np.isin(edges[:, 2], codes) & ~is_needed
            is_needed |= is_incoming
            codes = edges[is_incoming, 0]
        return cls._from_edges(edges[is_needed])

    @classmethod
    def _from_edges(cls, edges: Array) -> Self:
        edges = edges[np.lexsort((edges[:, 2], edges[:, 0]))]
        is_distinct = np.ones(len(edges), bool)
        is_distinct[1:] = (edges[1:] != edges[:-1]).any(axis=1)
        return cls(*edges[is_distinct].T.copy())

    def find_paths(self, field: Field, is_string: bool | None) -> Array:
        """Return the code of each path that `field` selects, as `FieldLookup` defines it."""
        root, selectors = (field, ()) if isinstance(field, str) else (field[:1], field[1:])
        nodes = hash_values([root])
        for selector in selectors:
            nodes = self._get_children(nodes, None if selector is None else [selector])
        return self._get_children(nodes, [True, False] if is_string is None else [is_string])

    def _get_children(self, nodes: Array, labels: Sequence[object] | None) -> Array:
        starts = self.parents.searchsorted(nodes)
        edges = expand_ranges(starts, self.parents.searchsorted(nodes, "right") - starts)
        if labels is not None:
            edges = edges[(self.labels[edges, None] == hash_values(labels)).any(axis=1)]
        children: Array = self.children[edges]
        return children


class FieldIndex:
    def __init__(self, postings: Postings, trie: PathTrie) -> None:
        self._postings = postings
        """Keyed by the path's code XOR the text's. Code columns: the path's code, the text."""
        self._trie = trie
        self._find_paths = lru_cache(_MAX_CACHED_FIELDS)(partial(PathTrie.find_paths, trie))
        self._keys_by_posting_start: dict[int, BitMap] = {}

    @classmethod
    def from_values(cls, field_values: Sequence[FieldValues]) -> Self:
        """Index `field_values`, which has the pairs of each row."""
        paths, texts = zip(*chain.from_iterable(field_values), strict=True)
        path_codes = hash_values(paths)
        postings = Postings.from_unsorted(
            path_codes ^ hash_values(texts),
            repeat_rows([*map(len, field_values)]),
            code_columns=[path_codes, np.array(texts, object)],
        )
        path_column, text_column = postings.code_columns
        code_columns = path_column, text_column.astype(np.dtypes.StringDType())
        return cls(postings._replace(code_columns=code_columns), PathTrie.from_paths(set(paths)))

    @classmethod
    def from_indexes(cls, indexes: Sequence[Self], row_maps: Sequence[Array]) -> Self:
        """Merge `indexes`, as `Postings.from_indexes` does."""
        postings = Postings.from_indexes([index._postings for index in indexes], row_maps)
        path_codes = np.unique(postings.code_columns[0])
        return cls(postings, PathTrie.from_tries([index._trie for index in indexes], path_codes))

    def select_keys(self, lookup: FieldLookup, row_keys: Array) -> BitMap:
        """Return the keys that match `lookup`. `row_keys` has the key of each row."""
        rows, cache = self._postings.rows, self._keys_by_posting_start
        starts, sizes = self._postings.find_ranges(self._compute_codes(lookup))
        is_rare = sizes < _MIN_CACHED_VALUE_ROWS
        keys = convert_array_to_bitmap(
            row_keys[rows[expand_ranges(starts[is_rare], sizes[is_rare])]]
        )
        for start, size in zip(starts[~is_rare].tolist(), sizes[~is_rare].tolist(), strict=True):
            if start not in cache:
                cache[start] = convert_array_to_bitmap(row_keys[rows[start : start + size]])
            keys |= cache[start]
        return keys

    def count_values(self, field: Field, row_mask: Array) -> dict[str, int]:
        """Return the number of rows in `row_mask` that have each text in `field`."""
        postings, paths = self._postings, self._find_paths(field, None)
        path_codes, texts = postings.code_columns
        positions = np.isin(path_codes, paths).nonzero()[0]
        if not len(positions):
            return {}
        text_codes = postings.codes[positions] ^ path_codes[positions]
        order = text_codes.argsort()
        positions, bounds = positions[order], find_run_bounds(text_codes[order])
        starts = postings.starts[positions]
        sizes = postings.starts[positions + 1] - starts
        rows = postings.rows[expand_ranges(starts, sizes)]
        text_sizes = np.add.reduceat(sizes, bounds[:-1])
        is_counted = row_mask[rows]
        if len(text_sizes) < len(positions):  # a row may have one text at several paths
            pairs = np.arange(len(text_sizes)).repeat(text_sizes) * len(row_mask) + rows
            is_first = np.zeros(len(rows), bool)
            is_first[np.unique(pairs, return_index=True)[1]] = True
            is_counted &= is_first
        counts = np.add.reduceat(is_counted, text_sizes.cumsum() - text_sizes, dtype=np.int64)
        present_texts = texts[positions[bounds[:-1][counts > 0]]].tolist()
        return dict(zip(present_texts, counts[counts > 0].tolist(), strict=True))

    def _compute_codes(self, lookup: FieldLookup) -> Array:
        """Return posting codes that include all that match `lookup`, and no other in the index."""
        paths = self._find_paths(lookup.field, lookup.is_string)
        text_codes = hash_values(lookup.texts)
        codes, path_codes = self._postings.codes, self._postings.code_columns[0]
        if len(paths) * len(text_codes) <= len(codes):
            return np.bitwise_xor.outer(paths, text_codes).ravel()
        # With many paths and many texts, testing each indexed pair is the smaller job.
        matches: Array = codes[np.isin(path_codes, paths) & np.isin(codes ^ path_codes, text_codes)]
        return matches
