"""Candidate retrieval and first-stage scoring over the segments of a snapshot."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from ardor.search.arrays import Array, concatenate_arrays, expand_ranges, get_distinct
from ardor.search.backends.memory.postings import hash_values
from ardor.search.backends.memory.segments import Segment
from ardor.search.backends.memory.snapshot import IndexSnapshot
from ardor.search.corpus import AnalyzedQuery, CandidateFeatures, ScoredCandidates
from ardor.search.documents import IndexRecord
from ardor.search.parameters import RANKING
from ardor.search.scoring import add_keyword_scores, combine_variants, compute_similarities

_SEMANTIC_SHORTLIST_ROWS = 192
_KEYWORD_SHORTLIST_ROWS = 700
"""Approximate numbers of rows that each intent shortlists from a large segment."""
_KEYWORD_SAMPLE_STRIDE_ROWS = 23
_MIN_SHORTLIST_KEYWORD_SCORE = 1e-9
_MAX_SELECTIVE_FILTER_ROWS = 2_000
_MIN_SELECTIVE_FILTER_FACTOR = 8
"""A filter is selective if it passes few rows, and reduces a segment by at least this factor."""


class MemoryCandidateSource:
    """The `CandidateSource` for the rows of `snapshot` that `row_mask` selects."""

    def __init__(self, snapshot: IndexSnapshot, row_mask: Array) -> None:
        self._snapshot = snapshot
        self._row_mask = row_mask

    @property
    def has_one_publisher(self) -> bool:
        return self._snapshot.has_one_publisher

    def find_matches(
        self, query: AnalyzedQuery, min_relevance: float, *, exhaustive: bool
    ) -> ScoredCandidates:
        return _score_snapshot(self._snapshot, query, self._row_mask, min_relevance, exhaustive)

    def score_rows(self, query: AnalyzedQuery, rows: Array) -> ScoredCandidates:
        row_mask = self._create_row_mask(rows)
        return _score_snapshot(self._snapshot, query, row_mask, -np.inf, exhaustive=True)

    def get_records(self, rows: Array) -> list[IndexRecord]:
        return [self._snapshot.get_record(row) for row in rows.tolist()]

    def get_features(self, rows: Array) -> CandidateFeatures:
        return self._snapshot.get_features(rows)

    def count_terms(self, terms: Sequence[str], rows: Array) -> Array:
        return self._snapshot.count_terms(hash_values(terms), self._create_row_mask(rows))

    def select_publisher_rows(self, rows: Array, publisher: int) -> Array:
        publisher_rows: Array = rows[self._create_publisher_mask(publisher)[rows]]
        return publisher_rows

    def exclude_publisher(self, publisher: int) -> Self | None:
        row_mask = self._row_mask & ~self._create_publisher_mask(publisher)
        return type(self)(self._snapshot, row_mask) if row_mask.any() else None

    def _create_row_mask(self, rows: Array) -> Array:
        row_mask = np.zeros(len(self._row_mask), bool)
        row_mask[rows] = True
        return row_mask

    def _create_publisher_mask(self, publisher: int) -> Array:
        live_segments = self._snapshot.live_segments
        return concatenate_arrays([live.segment.publishers == publisher for live in live_segments])


def _score_snapshot(
    snapshot: IndexSnapshot,
    query: AnalyzedQuery,
    row_mask: Array,
    min_relevance: float,
    exhaustive: bool,
) -> ScoredCandidates:
    """Return the rows in `row_mask`, which must not be empty, that reach `min_relevance`."""
    term_codes, exact_codes = hash_values(query.terms), hash_values(query.exact_terms)
    segment_results, is_complete = [], True
    for start, segment, mask in snapshot.iter_segments(row_mask):
        if not (row_count := np.count_nonzero(mask)):
            continue
        exact_bonus = _compute_exact_bonus(segment, exact_codes)
        keyword_scores = _compute_keyword_scores(segment, term_codes, query.term_weights)
        rows = None  # all rows of the segment
        if row_count <= min(
            _MAX_SELECTIVE_FILTER_ROWS, len(segment) // _MIN_SELECTIVE_FILTER_FACTOR
        ):
            rows = mask.nonzero()[0]
        elif segment.is_large and not exhaustive:
            rows = _select_shortlist(segment, query, mask, keyword_scores, exact_bonus)
            is_complete = False
        variant_scores = _compute_variant_similarities(segment, query, rows)
        similarity = combine_variants(variant_scores).copy()
        keyword_scores = keyword_scores if rows is None else keyword_scores.take(rows, axis=1)
        add_keyword_scores(query, variant_scores, keyword_scores)
        relevance = combine_variants(variant_scores)
        if exact_bonus is None:
            exact_bonus = np.zeros(len(relevance), np.float32)
        else:
            exact_bonus = exact_bonus if rows is None else exact_bonus[rows]
            relevance = relevance + exact_bonus
        is_match = relevance >= min_relevance
        positions = (is_match & mask if rows is None else is_match).nonzero()[0]
        segment_results.append(
            (
                start + (positions if rows is None else rows[positions]),
                variant_scores.take(positions, axis=1),
                exact_bonus[positions],
                relevance[positions],
                similarity[positions],
            )
        )
    columns = (concatenate_arrays(column, -1) for column in zip(*segment_results, strict=True))
    return ScoredCandidates._make([*columns, is_complete])


def _compute_variant_similarities(
    segment: Segment, query: AnalyzedQuery, rows: Array | None
) -> Array:
    """Return each query variant's similarity to `rows`, or to every row if it is None."""
    vectors, parts = segment.get_vector_indexes(query)
    products = vectors.compute_dot_products(query.embeddings, rows)
    discounts = segment.discounts if rows is None else segment.discounts[rows]
    scores = compute_similarities(query, products, discounts)
    parts.add_best_part_gains(query, scores, rows)
    if (missing_mask := vectors.missing_mask) is not None and query.embeddings.any():
        scores[:, missing_mask if rows is None else missing_mask[rows]] = RANKING.missing_similarity
    if query.cross_language:
        positions = (~(segment.is_english if rows is None else segment.is_english[rows])).nonzero()[
            0
        ]
        other_rows = positions if rows is None else rows[positions]
        other_scores = _compute_variant_similarities(segment, query.cross_language, other_rows)
        scores[:, positions] = np.maximum(scores[:, positions], other_scores)
    return scores


def _compute_keyword_scores(segment: Segment, term_codes: Array, term_weights: Array) -> Array:
    """Return each intent's weighted BM25 score for every row."""
    posting_rows, (posting_weights,) = segment.terms.rows, segment.terms.posting_columns
    scores = np.zeros((len(term_weights), len(segment)), np.float32)
    starts, sizes = segment.terms.find_ranges(term_codes)
    intents, terms = term_weights.nonzero()
    starts, sizes, weights = starts[terms], sizes[terms], term_weights[intents, terms]
    if segment.is_large:  # long posting lists are faster one at a time, short ones in one call
        for intent, start, end, weight in zip(
            intents, starts, starts + sizes, weights, strict=True
        ):
            np.add.at(scores[intent], posting_rows[start:end], posting_weights[start:end] * weight)
    else:
        positions = expand_ranges(starts, sizes)
        cells = posting_rows.take(positions) + (intents * len(segment)).repeat(sizes)
        np.add.at(scores.ravel(), cells, posting_weights.take(positions) * weights.repeat(sizes))
    return scores


def _compute_exact_bonus(segment: Segment, exact_codes: Array) -> Array | None:
    """Return the exact-match bonus of every row, or None if no row is an exact match."""
    starts, sizes = segment.terms.find_ranges(exact_codes)
    if not sizes.any():
        return None
    positions = expand_ranges(starts, sizes)
    levels = segment.terms.posting_columns[0][positions]
    bonus = np.zeros(len(segment), np.float32)
    np.maximum.at(bonus, segment.terms.rows[positions], RANKING.exact_match_bonus * levels)
    return bonus


def _select_shortlist(
    segment: Segment,
    query: AnalyzedQuery,
    row_mask: Array,
    keyword_scores: Array,
    exact_bonus: Array | None,
) -> Array:
    """Return the exact matches and each intent's best rows by similarity and by keywords."""
    shortlists = [] if exact_bonus is None else [exact_bonus.nonzero()[0]]
    searches = [(query, row_mask)] if query.embeddings.any() else []
    if query.cross_language:
        searches.append((query.cross_language, row_mask & ~segment.is_english))
    for search_query, mask in searches:
        intent_embeddings = search_query.embeddings[-len(keyword_scores) :]
        for index in segment.get_vector_indexes(search_query):
            shortlists.append(index.find_nearest(intent_embeddings, mask, _SEMANTIC_SHORTLIST_ROWS))
    # The score that the best rows reach is estimated from a sample.
    stride = _KEYWORD_SAMPLE_STRIDE_ROWS
    sample = keyword_scores[:, ::stride] * row_mask[::stride]
    top_sample = np.sort(sample)[:, -(_KEYWORD_SHORTLIST_ROWS // stride) :]
    thresholds = top_sample.min(axis=1).clip(min=_MIN_SHORTLIST_KEYWORD_SCORE)
    for scores, threshold in zip(keyword_scores, thresholds, strict=True):
        shortlists.append((scores >= threshold).nonzero()[0])
    rows = np.concatenate(shortlists)
    return get_distinct(rows[row_mask[rows]])
