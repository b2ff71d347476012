"""The `CorpusStatistics` of a snapshot, cached for each set of visible keys."""

from collections.abc import Iterable, Sequence
from typing import override

import numpy as np
from pyroaring import BitMap

from ardor.config import MIB
from ardor.search.arrays import Array
from ardor.search.backends.memory.postings import hash_values
from ardor.search.backends.memory.snapshot import IndexSnapshot
from ardor.search.embedding.vocabulary import TokenEmbeddings
from ardor.search.scoring import compute_idf

_MIN_SORTED_LOOKUP_TERMS = 128
"""From this many terms, sorting them first makes the binary searches faster overall."""
_MAX_CACHED_TERMS = 1024
_MAX_CACHE_BYTES = 64 * MIB
_MAX_CACHED_SCOPES = 256


class SnapshotStatistics:
    """The statistics of every entry in `snapshot`."""

    def __init__(self, snapshot: IndexSnapshot) -> None:
        self.snapshot = snapshot
        self.entry_count = snapshot.entry_count
        self.token_idf = compute_idf(snapshot.token_counts, self.entry_count).astype(np.float32)

    def get_frequencies(self, terms: Sequence[str]) -> Array:
        codes = hash_values(terms)
        if len(codes) < _MIN_SORTED_LOOKUP_TERMS:
            return self._get_code_frequencies(codes)
        order = codes.argsort()
        frequencies = np.empty(len(codes), np.int32)
        frequencies[order] = self._get_code_frequencies(codes[order])
        return frequencies

    def _get_code_frequencies(self, codes: Array) -> Array:
        return self.snapshot.get_frequencies(codes)


class _ScopedStatistics(SnapshotStatistics):
    """The statistics of the entries in `snapshot` whose keys are in `visible`."""

    def __init__(
        self, snapshot: IndexSnapshot, visible: BitMap, token_embeddings: TokenEmbeddings | None
    ) -> None:
        self.snapshot = snapshot
        self.visible = BitMap(visible)
        self.entry_count = snapshot.keys.intersection_cardinality(visible)
        self._row_mask = snapshot.get_row_mask(visible)
        self._frequencies: dict[int, int] = {}
        # Tokens are counted in the smaller of the visible and the hidden set.
        is_mostly_visible = self.entry_count * 2 > snapshot.entry_count
        row_mask = snapshot.live_row_mask & ~self._row_mask if is_mostly_visible else self._row_mask
        counts = count_tokens(snapshot.iter_records(row_mask), token_embeddings)
        counts = snapshot.token_counts - counts if is_mostly_visible else counts
        self.token_idf = compute_idf(counts, self.entry_count).astype(np.float32)

    @override
    def _get_code_frequencies(self, codes: Array) -> Array:
        counts = self.snapshot.get_frequencies(codes)
        indexed_positions = counts.nonzero()[0]
        indexed_codes, cached = codes[indexed_positions].tolist(), self._frequencies
        if missing_codes := [code for code in indexed_codes if code not in cached]:
            missing_counts = self.snapshot.count_terms(np.array(missing_codes), self._row_mask)
            # The dict is replaced, never mutated, because readers hold no lock.
            cached = cached | dict(zip(missing_codes, missing_counts.tolist(), strict=True))
            self._frequencies = cached if len(cached) <= _MAX_CACHED_TERMS else {}
        counts[indexed_positions] = [cached[code] for code in indexed_codes]
        return counts


class StatisticsCache:
    """The statistics of one snapshot for each recently used set of visible keys."""

    def __init__(self, snapshot: IndexSnapshot, token_embeddings: TokenEmbeddings | None) -> None:
        self.snapshot = snapshot
        self._token_embeddings = token_embeddings
        self._unscoped = SnapshotStatistics(snapshot)
        self._scoped: list[_ScopedStatistics] = []
        scope_bytes = snapshot.live_row_mask.nbytes + self._unscoped.token_idf.nbytes + 1
        self._capacity = min(_MAX_CACHE_BYTES // scope_bytes, _MAX_CACHED_SCOPES)

    def get_statistics(self, visible: BitMap | None) -> SnapshotStatistics:
        """Return the statistics of the entries in `visible`, or of all entries if it is None."""
        if visible is None or self.snapshot.keys.issubset(visible):
            return self._unscoped
        for statistics in self._scoped:
            if statistics.visible == visible:
                return statistics
        statistics = _ScopedStatistics(self.snapshot, visible, self._token_embeddings)
        self._scoped = [statistics, *self._scoped[: self._capacity]]
        return statistics


def count_tokens(record_arrays: Iterable[Array], token_embeddings: TokenEmbeddings | None) -> Array:
    """Return the number of records that contain each token of the model."""
    if token_embeddings is None:
        return np.zeros(0, np.int64)
    counts = np.zeros(len(token_embeddings), np.int64)
    for records in record_arrays:
        if len(records):
            tokens = token_embeddings.unpack_tokens(b"".join(record.tokens for record in records))
            counts += np.bincount(tokens, minlength=len(counts))
    return counts
