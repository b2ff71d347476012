"""What query analysis and ranking require from a backend.

A backend implements `CorpusStatistics` and `CandidateSource`, and passes them to `analyze_query`
and `Ranking`. Terms cross this interface as strings, and candidates as arrays of rows. A row is an
integer that identifies an entry within one `CandidateSource` and those derived from it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from ardor.search.arrays import Array
from ardor.search.documents import IndexRecord


class AnalyzedQuery(NamedTuple):
    """A query prepared for scoring.

    A query with one intent has one variant. Otherwise its variants are the whole query, followed
    by each intent.
    """

    embeddings: Array
    """The int8 embedding of each variant. It is zero if the model could read none of the words."""
    scales: Array
    offset: float
    """A variant's similarity to a unit vector is `dot product * scale - offset`."""
    terms: list[str]
    term_weights: Array
    """The weight of each term, with shape (intents, terms)."""
    exact_terms: list[str]
    """The terms under which an entry is indexed if the whole query is its name or identifier."""
    tokens: bytes
    """The packed ids of the query's model tokens."""
    token_idf: Array
    """The inverse document frequency of every token in the model's vocabulary."""
    name_terms: list[str]
    """If the query lists several exact names, the exact-match term of each."""
    min_strong_evidence: float
    """The evidence that a strong match needs. See `scoring.find_strong_matches`."""
    is_multilingual: bool = False
    """True if `embeddings` are compared with the entries' multilingual embeddings."""
    cross_language: AnalyzedQuery | None = None
    """The multilingual form of an English query. A non-English entry has the higher similarity."""


class ScoredCandidates(NamedTuple):
    """The first-stage scores of some entries."""

    rows: Array
    """In ascending order."""
    variant_scores: Array
    """Similarity plus keyword score, with shape (variants, rows)."""
    exact_bonus: Array
    relevance: Array
    """The combined variant scores plus `exact_bonus`."""
    similarity: Array
    """The combined variant scores without keywords."""
    is_complete: bool = False
    """True if no other row matches."""

    def select_positions(self, positions: Array) -> ScoredCandidates:
        return _join_columns(column.take(positions, axis=-1) for column in self[:-1])

    def exclude_rows(self, rows: Array) -> ScoredCandidates:
        return self.select_positions(np.isin(self.rows, rows, invert=True).nonzero()[0])

    def merge_candidates(self, other: ScoredCandidates) -> ScoredCandidates:
        """Return the union with `other`, which must have different rows."""
        column_pairs = zip(self[:-1], other[:-1], strict=True)
        merged = _join_columns(np.concatenate(pair, axis=-1) for pair in column_pairs)
        return merged.select_positions(merged.rows.argsort())


def _join_columns(columns: Iterable[Array]) -> ScoredCandidates:
    return ScoredCandidates._make([*columns, False])


class CandidateFeatures(NamedTuple):
    """The stored values that reranking reads, with one element per row."""

    records: list[IndexRecord]
    embeddings: Array
    publishers: Array
    """Integer codes that are equal for entries with the same publisher."""
    discounts: Array
    """The `similarity_discount` of each entry."""


class CorpusStatistics(Protocol):
    """Document frequencies over the entries that one caller may see.

    Term weights, token weights and spelling correction read the corpus only through this
    interface, so none of them depends on an entry that is hidden from the caller.
    """

    entry_count: int
    token_idf: Array
    """The inverse document frequency of every token in the model's vocabulary, in float32."""

    def get_frequencies(self, terms: Sequence[str]) -> Array:
        """Return the number of entries that contain each of `terms`."""


class CandidateSource(Protocol):
    """The entries that one search may return, in one immutable state of the index.

    Implementations compute scores with the functions in `ardor.search.scoring`.
    """

    @property
    def has_one_publisher(self) -> bool:
        """True only if all entries have one publisher, so that duplicates displace nobody."""

    def find_matches(
        self, query: AnalyzedQuery, min_relevance: float, *, exhaustive: bool
    ) -> ScoredCandidates:
        """Return the entries that reach `min_relevance`.

        Unless `exhaustive` is True, the result may be an approximate shortlist of the best ones.
        """

    def score_rows(self, query: AnalyzedQuery, rows: Array) -> ScoredCandidates:
        """Return the scores of all `rows`, which must not be empty."""

    def get_records(self, rows: Array) -> list[IndexRecord]:
        """Return the record of each of `rows`, which may be in any order."""

    def get_features(self, rows: Array) -> CandidateFeatures:
        """Return the features of `rows`, which must be ascending and not empty."""

    def count_terms(self, terms: Sequence[str], rows: Array) -> Array:
        """Return the number of `rows` that contain each of `terms`."""

    def select_publisher_rows(self, rows: Array, publisher: int) -> Array:
        """Return the subset of `rows` whose publisher has the code `publisher`."""

    def exclude_publisher(self, publisher: int) -> Self | None:
        """Return a source that never matches entries of `publisher`, or None if it is empty."""
