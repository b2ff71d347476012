"""The weights and thresholds that determine ranking, shared by every backend.

Relevance and similarity use one scale: calibrated cosine similarity, on which an unrelated entry is
near 0 and a related one near `related_similarity`. `python -m benchmarks.ranking` measures the
effect of a change. Limits that only bound time or memory are defined where they apply.
"""

from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True, slots=True)
class LinearRamp:
    """A linear mapping of a measurement to the range from 0 to 1."""

    zero_at: float
    one_at: float

    def compute_position(self, value: float) -> float:
        """Return the position of `value` on the ramp, clamped to the range from 0 to 1."""
        return min(max((value - self.zero_at) / (self.one_at - self.zero_at), 0), 1)


@dataclass(frozen=True, slots=True)
class RankingParameters:
    """Ranking weights and thresholds, in the order in which they are applied."""

    # Model calibration
    related_similarity: float = 0.28
    """Typical similarity between a query and an entry that serves it."""
    mean_query_weight: float = 0.15
    """Fraction of the mean query embedding subtracted, to demote entries similar to any query."""

    # Languages
    multilingual_mean_query_weight: float = 0.4
    """`mean_query_weight` of the multilingual model, whose embeddings are less spread out."""
    multilingual_offset: float = 0.04
    """Subtracted from multilingual similarities, because unrelated pairs vary more."""
    min_multilingual_intents: int = 3
    """With fewer sentences, a non-English query is one intent: the other is usually a greeting."""
    min_non_english_fraction: float = 0.004
    """If more entries are not English, English queries are embedded with both models."""
    max_usable_missing_fraction: float = 0.5
    """If more entries lack a multilingual embedding, every query uses only the first model."""
    max_reliable_missing_fraction: float = 0.01
    """If more entries lack a multilingual embedding, results for other languages are weak."""
    missing_similarity: float = 0.06
    """Similarity of an entry that is not embedded yet. One keyword takes it past the cutoff."""

    # Entry embeddings
    examples_weight: float = 1.5
    """Weight of the mean of the representative queries' embeddings, relative to the entry."""
    example_confidence: LinearRamp = LinearRamp(0.02, 0.14)
    """Confidence in representative queries, by their similarity to the rest of the entry."""
    max_full_confidence_examples: int = 16
    """Above this number of representative queries, confidence is inversely proportional to it."""
    example_terms_min_confidence: float = 0.5
    """Confidence above which the terms of representative queries are indexed."""
    examples_discount: float = 0.75
    """Similarity multiplier for an entry with representative queries, which resemble any query."""

    # Entry terms
    bm25_k1: float = 1.5
    bm25_b: float = 0.5
    bm25_average_length: int = 25
    """Fixed number of terms, so that no entry affects the term weights of another."""
    name_term_frequency: int = 2
    """Term frequency of one occurrence in the display name."""
    example_term_frequency: float = 0.5
    """Term frequency of one occurrence in a representative query."""
    min_part_term_weight: float = 0.2
    """Minimum weight of a term in a part, however many other parts lengthen the entry."""

    # Keyword stuffing
    max_undiscounted_words: int = 100
    """An entry with more content words is multiplied by `(this / word count) ** exponent`."""
    prose_length_exponent: float = 0.05
    stuffing_length_exponent: float = 0.75
    listed_word_weight: float = 0.25
    """Contribution to the word count of a word in a capability or in a part's word list."""
    distinct_term_ratio: LinearRamp = LinearRamp(0.68, 0.85)
    """Stuffing signal: the text rarely repeats a term."""
    compression_ratio: LinearRamp = LinearRamp(0.3, 0.22)
    """Stuffing signal: the text is highly repetitive."""
    short_word_ratio: LinearRamp = LinearRamp(0.15, 0.08)
    """Stuffing signal: the text has few function words."""
    query_phrase_ratio: LinearRamp = LinearRamp(0.005, 0.03)
    """Stuffing signal: the text is phrased as queries."""
    word_list_min_words: int = 30
    word_list_min_distinct_ratio: float = 0.95
    """Minimum ratio of distinct content words to all words for a text to be a word list."""
    max_capability_spaces: int = 64
    """With more spaces in total, capabilities that contain a space earn no exact match."""

    # Tools
    tool_entry_weight: float = 0.6
    """Weight of the entry's main passage in the embedding of its tool, relative to the tool."""
    tool_entry_term_weight: float = 0.6
    """Minimum weight, in a tool, of a term in its entry's display name."""
    tool_argument_term_weight: float = 0.1
    """Minimum weight, in a tool, of a term in the name or description of an argument."""
    stuffed_tool_discount: float = 0.75
    """Similarity multiplier for a tool whose first sentence is a query or a word list."""
    best_tool_count: int = 3
    """Maximum number of tools that a result names."""
    best_tool_min_fraction: float = 0.6
    """A tool is named only if it has this fraction of the relevance of the entry's best tool."""

    # Query terms
    keyword_weight: float = 0.025
    """Multiplier of a term's IDF."""
    min_total_keyword_weight: float = 0.6
    """Minimum sum of a query's term weights, so that one matching keyword passes the cutoff."""
    idf_min_entries: int = 50
    """A smaller corpus is treated as this large, so that its IDF values are not all near zero."""

    # First stage
    best_part_weight: float = 0.8
    """Fraction of its best part's additional similarity that an entry gains."""
    part_count_penalty: float = 0.03
    """Subtracted from the best part's similarity per log of the part count, to offset chance."""
    best_intent_weight: float = 0.75
    """Weight of the intent that an entry matches best. The whole query has the remainder."""
    keyword_only_bonus: float = 0.15
    """Added for any shared term if the query has no embedding. It passes the default cutoff."""
    exact_match_bonus: int = 16
    """Added per level of `ExactMatchLevel`. It exceeds any other relevance."""
    score_steepness: float = 1.5
    """A score is `100 * (1 - exp(-score_steepness * relevance))`."""

    # Second stage
    rerank_count: int = 32
    """Number of candidates reranked, by overall relevance. Each intent adds its best one."""
    query_coverage_weight: float = 0.6
    """Weight of the fraction of the query's tokens that the entry matches."""
    entry_coverage_weight: float = 0.4
    """Weight of the fraction of the entry's tokens that the query matches."""
    baseline_coverage: float = 0.3
    """Weighted coverage of barely related texts, which is subtracted."""

    # Strong and weak matches. The evidence for a match is its similarity plus these terms.
    keyword_evidence_weight: float = 0.2
    """Weight of the keyword score, which is low because any rare word can match by chance."""
    token_evidence_weight: float = 0.5
    """Weight of the score from token matching."""
    evidence_discount_exponent: float = -0.45
    """Power of an entry's discount that multiplies its evidence, which undoes part of it."""
    min_strong_evidence: float = 0.125
    """Evidence that a strong match needs in a corpus of one entry."""
    chance_evidence: float = 0.04
    """Added to that minimum per log of the entry count: more entries give better chance matches."""
    max_chance_entries: int = 1_000
    """A larger corpus is treated as this large, because its entries repeat each other's topics."""
    min_strong_keyword_fraction: float = 0.075
    """Without an embedding, the fraction of its query's term weights that a strong match scores."""

    # Diversity among intents
    repeated_intent_penalty: float = 0.11
    """Subtracted per log of a result's rank among the results that match the same intent."""
    min_promoted_relevance: float = 0.3
    """Minimum relevance for an intent's best result to be promoted above repeats of others."""

    # Near-duplicates from one publisher
    duplicate_similarity: LinearRamp = LinearRamp(0.7, 0.9)
    """Degree to which two entries are duplicates, by their similarity."""
    duplicate_count: LinearRamp = LinearRamp(3, 8)
    """Fraction of the demotion that applies to an entry, by its number of near-duplicates."""
    duplicate_penalty: float = 0.4
    """Fraction lost even by the best of a group, so that it ranks below the entry it imitates."""
    duplicate_decay: float = 0.4
    """Multiplier for each higher-ranked near-duplicate."""
    demoted_relevance: float = -0.2
    """Relevance that demotion approaches."""
    max_duplicate_groups: int = 3
    """Maximum number of publishers for which other publishers' candidates are added."""


@dataclass(frozen=True, slots=True)
class UsageParameters:
    """How successful calls change relevance. `python -m benchmarks.learning` measures it."""

    max_callers: int = 16
    """Number of the latest callers whose successes count for one entry or tool."""
    max_caller_queries: int = 8
    """Number of the latest distinct queries that count for each of them."""
    max_caller_weight: int = 4
    """One caller's queries together weigh at most as much as this many successes."""
    half_life_days: float = 30
    max_weight: float = 2
    """With `n` successes, relevance changes by `max_weight * n / (n + 1) * evidence`."""
    expected_slope: float = 0.7
    expected_intercept: float = 0.15
    """Evidence is a query's similarity to the successful queries, less a linear function of its
    similarity to the entry. It is negative for other tasks, which protects unused entries."""
    min_evidence: float = -0.2
    max_evidence: float = 0.3


RANKING: Final = RankingParameters()
USAGE: Final = UsageParameters()
