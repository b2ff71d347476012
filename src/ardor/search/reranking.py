"""The second ranking stage: token matching, intent diversity and near-duplicate demotion."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ardor.search.arrays import Array, compute_dot_products, compute_norms
from ardor.search.corpus import (
    AnalyzedQuery,
    CandidateFeatures,
    CandidateSource,
    CorpusStatistics,
    ScoredCandidates,
)
from ardor.search.documents import IndexRecord
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.parameters import RANKING, LinearRamp
from ardor.search.scoring import compute_idf, find_strong_matches

_PROMOTION_MARGIN = 1e-3
_NORM_EPSILON = 1e-6


class RerankedCandidates(NamedTuple):
    """Candidates in descending order of relevance."""

    rows: Array
    records: list[IndexRecord]
    relevance: Array
    publishers: Array
    duplicate_counts: Array
    """The number of each candidate's near-duplicates among these, from the same publisher."""
    is_strong: Array
    similarity: Array


class NearDuplicateGroup(NamedTuple):
    """Near-duplicates from one publisher that displace other candidates."""

    publisher: int
    rows: Array
    remaining_source: CandidateSource
    """The candidates of the other publishers."""


def rerank_candidates(
    query: AnalyzedQuery, pool: ScoredCandidates, source: CandidateSource, model: EmbeddingModel
) -> RerankedCandidates:
    """Return the candidates in `pool` in their final order. Ties are sorted by identity."""
    if not len(pool.rows):
        return RerankedCandidates(
            pool.rows, [], pool.relevance, pool.rows, pool.relevance, pool.rows, pool.similarity
        )
    features = source.get_features(pool.rows)
    identities = [record.identity for record in features.records]
    order = np.array(sorted(range(len(identities)), key=identities.__getitem__))
    token_scores = compute_token_scores(query, features, model)
    relevance = pool.relevance + token_scores
    order = _sort_by_relevance(order, relevance)
    if len(pool.variant_scores) > 1:
        relevance -= pool.exact_bonus
        relevance[order] = _diversify_intents(relevance[order], pool.variant_scores[1:, order])
        relevance += pool.exact_bonus
        order = _sort_by_relevance(order, relevance)
    relevance, publishers = relevance[order], features.publishers[order]
    duplicate_counts = np.zeros(len(order), np.float32)
    largest_count = max(Counter(publishers.tolist()).values())
    if largest_count - 1 > RANKING.duplicate_count.zero_at and not source.has_one_publisher:
        duplicates = _compute_duplicate_matrix(features, order, model)
        duplicate_counts = duplicates.sum(axis=1)
        # Demotion protects other publishers, so it does not apply if there is only one.
        if duplicate_counts.max() > RANKING.duplicate_count.zero_at and largest_count < len(order):
            relevance = _demote_duplicates(relevance, pool.exact_bonus[order], duplicates)
            relevance = _restore_order_within_publishers(relevance, publishers)
    final_order = (-relevance).argsort(kind="stable")
    order = order[final_order]
    return RerankedCandidates(
        pool.rows[order],
        [features.records[position] for position in order.tolist()],
        relevance[final_order],
        publishers[final_order],
        duplicate_counts[final_order],
        find_strong_matches(query, pool, token_scores, features.discounts)[order],
        pool.similarity[order],
    )


def compute_token_scores(
    query: AnalyzedQuery, features: CandidateFeatures, model: EmbeddingModel
) -> Array:
    """Return the relevance that token-level similarity to `query` adds to each candidate."""
    if query.is_multilingual or not (model.token_embeddings and query.embeddings.any()):
        return np.zeros(len(features.records), np.float32)
    query_coverage, entry_coverage = model.token_embeddings.compute_coverage(
        query.tokens, [record.tokens for record in features.records], query.token_idf
    )
    query_coverage *= features.discounts
    scores: Array = (
        RANKING.query_coverage_weight * query_coverage
        + RANKING.entry_coverage_weight * entry_coverage
        - RANKING.baseline_coverage
    )
    if query.cross_language:  # English tokens say nothing against an entry in another language
        scores = np.where(
            [record.is_english for record in features.records], scores, scores.clip(0)
        )
    return scores


def find_near_duplicate_group(
    reranked: RerankedCandidates,
    matching_rows: Array,
    excluded_publishers: Collection[int],
    source: CandidateSource,
    model: EmbeddingModel,
) -> NearDuplicateGroup | None:
    """Return the highest-ranked large group of near-duplicates, with its `matching_rows`.

    Return None if `reranked` has no such group outside `excluded_publishers`, or if `source` has
    no other publisher.
    """
    is_duplicated = reranked.duplicate_counts >= RANKING.duplicate_count.one_at
    for excluded_publisher in excluded_publishers:
        is_duplicated &= reranked.publishers != excluded_publisher
    top_rows = reranked.rows[is_duplicated][:1]
    if not len(top_rows):
        return None
    top_features = source.get_features(top_rows)
    publisher = int(top_features.publishers[0])
    if (remaining_source := source.exclude_publisher(publisher)) is None:
        return None
    rows = source.select_publisher_rows(matching_rows, publisher)
    if len(rows):
        embeddings, top_embedding = source.get_features(rows).embeddings, top_features.embeddings
        norms = compute_norms(embeddings) * compute_norms(top_embedding)
        cosines = compute_dot_products(embeddings, top_embedding).ravel() / norms
        floor = model.calibration.floor
        rows = rows[cosines >= floor + RANKING.duplicate_similarity.zero_at * (1 - floor)]
    return NearDuplicateGroup(publisher, rows, remaining_source)


def rescore_without_duplicates(
    query: AnalyzedQuery,
    pool: ScoredCandidates,
    duplicate_rows: Array,
    source: CandidateSource,
    statistics: CorpusStatistics,
) -> ScoredCandidates:
    """Rescore the rest of `pool` with IDF values that do not count `duplicate_rows`."""
    other_rows = pool.exclude_rows(duplicate_rows).rows
    if not len(other_rows):
        return pool
    frequencies = statistics.get_frequencies(query.terms)
    frequencies = frequencies - source.count_terms(query.terms, duplicate_rows)
    weights = RANKING.keyword_weight * compute_idf(frequencies, statistics.entry_count)
    weights = np.maximum(query.term_weights, (query.term_weights > 0) * weights.astype(np.float32))
    rescored = source.score_rows(query._replace(term_weights=weights), other_rows)
    return pool.exclude_rows(other_rows).merge_candidates(rescored)


def _sort_by_relevance(order: Array, relevance: Array) -> Array:
    """Return the positions in `order`, stably sorted by descending `relevance`."""
    sorted_order: Array = order[(-relevance[order]).argsort(kind="stable")]
    return sorted_order


def _evaluate_ramp(ramp: LinearRamp, values: Array) -> Array:
    fractions: Array = ((values - ramp.zero_at) / (ramp.one_at - ramp.zero_at)).clip(0, 1)
    return fractions


def _diversify_intents(relevance: Array, intent_scores: Array) -> Array:
    """Return the `relevance` of ranked candidates, changed so that no intent fills a page."""
    best_intents, positions = intent_scores.argmax(axis=0), np.arange(len(relevance))
    running_counts = (best_intents == np.arange(len(intent_scores))[:, None]).cumsum(axis=1)
    ranks = running_counts[best_intents, positions]
    changed: Array = relevance - RANKING.repeated_intent_penalty * np.log(ranks, dtype=np.float32)
    # The best result of each well-matched intent precedes the second repeat of any intent.
    if len(repeats := changed[ranks > 1]) > 1:
        is_relevant = intent_scores[best_intents, positions] >= RANKING.min_promoted_relevance
        is_promoted = (ranks == 1) & is_relevant
        changed[is_promoted] = changed[is_promoted].clip(np.sort(repeats)[-2] + _PROMOTION_MARGIN)
    return changed


def _demote_duplicates(relevance: Array, exact_bonus: Array, duplicates: Array) -> Array:
    """Return the descending `relevance`, lowered for each candidate with many `duplicates`."""
    # Exact matches lie far above the rest, and are demoted only relative to each other.
    margins = np.maximum(relevance - exact_bonus - RANKING.demoted_relevance, 0)
    preceding_counts = np.tril(duplicates, -1).sum(axis=1)
    retained = (1 - RANKING.duplicate_penalty) * RANKING.duplicate_decay**preceding_counts
    severity = _evaluate_ramp(RANKING.duplicate_count, duplicates.sum(axis=1))
    demoted: Array = relevance - margins * severity * (1 - retained)
    return demoted


def _compute_duplicate_matrix(
    features: CandidateFeatures, order: Array, model: EmbeddingModel
) -> Array:
    """Return the degree, from 0 to 1, to which each pair in `order` are one publisher's duplicates.

    The tools of one entry resemble each other without being duplicates.
    """
    embeddings, publishers = features.embeddings[order], features.publishers[order]
    identifiers = np.array([hash(record.identifier) for record in features.records])[order]
    products = compute_dot_products(embeddings, embeddings)
    norms = np.sqrt(products.diagonal()) + _NORM_EPSILON
    floor = model.calibration.floor
    similarities = (products / (norms[:, None] * norms) - floor) / (1 - floor)
    duplicates = _evaluate_ramp(RANKING.duplicate_similarity, similarities)
    duplicates *= (publishers[:, None] == publishers) & (identifiers[:, None] != identifiers)
    return duplicates


def _restore_order_within_publishers(demoted_relevance: Array, publishers: Array) -> Array:
    """Reassign each publisher's relevance values to its entries in descending order.

    Demotion then costs a publisher positions, but its best entries fill the remaining ones.
    """
    reassigned = np.empty_like(demoted_relevance)
    descending_order = np.lexsort((-demoted_relevance, publishers))
    reassigned[publishers.argsort(kind="stable")] = demoted_relevance[descending_order]
    return reassigned
