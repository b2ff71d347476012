"""The formulas of the first ranking stage: semantic similarity plus weighted BM25.

A backend supplies dot products and BM25 sums, and combines them with these functions.
"""

import math

import numpy as np

from ardor.search.arrays import Array
from ardor.search.corpus import AnalyzedQuery, ScoredCandidates
from ardor.search.parameters import RANKING

MAX_SCORE = 100

_MIN_EXACT_RELEVANCE = RANKING.exact_match_bonus / 2
_MIN_POSITIVE_RELEVANCE = 1e-6


def compute_idf(frequencies: Array, entry_count: int) -> Array:
    """Return the inverse document frequency for each document frequency in `frequencies`."""
    idf: Array = np.log((max(entry_count, RANKING.idf_min_entries) + 1) / (frequencies + 0.5))
    return idf


def compute_similarities(query: AnalyzedQuery, products: Array, discounts: Array) -> Array:
    """Convert the dot `products` of query variants and unit vectors to similarities, in place."""
    products *= query.scales[:, None]
    products -= query.offset
    products *= discounts
    return products


def compute_best_part_gains(
    query: AnalyzedQuery,
    similarities: Array,
    part_products: Array,
    part_counts: Array,
    stuffing_discounts: Array,
) -> Array:
    """Return the amount that each entry's best part adds to its `similarities`.

    `part_products` has the dot products of the query variants with the unit vectors of each entry's
    parts in turn, and `part_counts` has each entry's number of parts, which must be positive.
    """
    starts = part_counts.cumsum() - part_counts
    best = np.maximum.reduceat(part_products, starts, axis=1) * query.scales[:, None]
    best -= query.offset + RANKING.part_count_penalty * np.log(part_counts, dtype=np.float32)
    best *= stuffing_discounts
    gains: Array = RANKING.best_part_weight * np.maximum(best - similarities, 0)
    return gains


def add_keyword_scores(query: AnalyzedQuery, variant_scores: Array, keyword_scores: Array) -> None:
    """Add each intent's `keyword_scores` to its variant, and their sum to the first."""
    variant_scores[-len(keyword_scores) :] += keyword_scores
    if len(keyword_scores) > 1:
        variant_scores[0] += keyword_scores.sum(axis=0)
    if not query.embeddings.any():
        variant_scores[variant_scores > 0] += RANKING.keyword_only_bonus


def combine_variants(variant_scores: Array) -> Array:
    """Return each entry's relevance, from its scores for the whole query and its best intent."""
    if len(variant_scores) == 1:
        return variant_scores.ravel()
    weight = RANKING.best_intent_weight
    relevance: Array = (1 - weight) * variant_scores[0] + weight * variant_scores[1:].max(axis=0)
    return relevance


def find_strong_matches(
    query: AnalyzedQuery, candidates: ScoredCandidates, token_scores: Array, discounts: Array
) -> Array:
    """Return the mask of the `candidates` that probably serve `query`.

    Unlike a score, this does not depend on the other results, and it counts keywords for little.
    They count fully for a multilingual query, which has no token matching to replace them.
    """
    evidence = candidates.relevance - candidates.similarity
    if query.embeddings.any():
        evidence *= 1 if query.is_multilingual else RANKING.keyword_evidence_weight
        evidence += candidates.similarity + RANKING.token_evidence_weight * token_scores
        evidence *= discounts**RANKING.evidence_discount_exponent
    is_strong: Array = (evidence >= query.min_strong_evidence) | (candidates.exact_bonus > 0)
    return is_strong


def compute_min_strong_evidence(entry_count: int) -> float:
    """Return the evidence that a strong match needs among `entry_count` entries."""
    log_count = math.log(min(max(entry_count, 1), RANKING.max_chance_entries))
    return RANKING.min_strong_evidence + RANKING.chance_evidence * log_count


def compute_scores(relevance: Array) -> Array:
    """Convert `relevance` to integer scores. Only an exact match reaches `MAX_SCORE`."""
    remainders = np.exp(-RANKING.score_steepness * np.maximum(relevance, 0))
    scores: Array = np.minimum(MAX_SCORE - MAX_SCORE * remainders, MAX_SCORE - 1)
    return scores.astype(np.int32) + (relevance > _MIN_EXACT_RELEVANCE)


def compute_min_relevance(score: int) -> float:
    """Return the lowest relevance that has `score`."""
    if score == MAX_SCORE:
        return _MIN_EXACT_RELEVANCE
    if score == 0:
        return _MIN_POSITIVE_RELEVANCE
    return -math.log(1 - score / MAX_SCORE) / RANKING.score_steepness
