"""Learning from use: reorders the reranked results by the queries for which they succeeded.

Invariants:

- Only the order and the scores of the reranked results change, never which entries match.
- Another caller cannot change the first result alone: there, a change of relevance counts only
  as far as it remains without any one such caller.
- Exact matches are not adjusted.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ardor.search.arrays import (
    Array,
    compute_dot_products,
    compute_norms,
    normalize_vectors,
    quantize_to_int8,
)
from ardor.search.corpus import AnalyzedQuery
from ardor.search.documents import IndexRecord
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.parameters import USAGE
from ardor.search.scoring import MAX_SCORE, combine_variants, compute_min_relevance

_DAY_SECONDS = 86_400
_MIN_EXACT_RELEVANCE = compute_min_relevance(MAX_SCORE)


class Success(NamedTuple):
    """A successful call of one entry or tool, which the search `search_id` had returned."""

    searched_at: float
    search_id: str
    caller: str
    text: str


class UsageCentroid(NamedTuple):
    """The weighted mean of the queries of some successes."""

    embedding: bytes
    inverse_norm: float
    weight: float
    """The relevance per unit of similarity. It is 0 for no success, and below `max_weight`."""


class UsageProfile(NamedTuple):
    """What was learned about one entry or tool."""

    centroid: UsageCentroid
    centroids_without_caller: dict[str, UsageCentroid]
    """For each caller, the centroid of all other callers' successes."""
    search_ids: tuple[str, ...]
    """The search of each success."""


class UsageProfiles(NamedTuple):
    """The profiles by `format_usage_target`. Each model has its own, from the queries it reads."""

    primary: dict[str, UsageProfile]
    multilingual: dict[str, UsageProfile]

    def count_successes(self, target: str) -> tuple[int, int]:
        """Return the numbers of successes and of callers that count for `target`."""
        found = [profile for profiles in self if (profile := profiles.get(target))]
        callers = {caller for profile in found for caller in profile.centroids_without_caller}
        return len({*chain(*(profile.search_ids for profile in found))}), len(callers)


def format_usage_target(identifier: str, tool_name: str | None = None) -> str:
    """Return the key of the profile of an entry, or of one of its tools."""
    return identifier if tool_name is None else f"{identifier} {tool_name}"


def select_counted_successes(successes: Iterable[Success]) -> list[Success]:
    """Return the latest distinct queries of the latest callers among one target's `successes`."""
    by_caller: dict[str, dict[str, Success]] = {}
    for success in sorted(successes, reverse=True):
        by_text = by_caller.setdefault(success.caller, {})
        if len(by_text) < USAGE.max_caller_queries:
            by_text.setdefault(success.text, success)
    counted = list(by_caller.values())[: USAGE.max_callers]
    return [success for by_text in counted for success in by_text.values()]


def update_profiles(
    profiles: UsageProfiles,
    successes_by_target: Mapping[str, Sequence[Success]],
    model: EmbeddingModel,
    encode_texts: Callable[[EmbeddingModel, Sequence[str]], list[bytes]],
    now: float,
) -> None:
    """Replace the profiles of the targets in `successes_by_target`, deleting those without any.

    A query whose route depends on which of its words are indexed is learned by both models.
    """
    texts = {success.text for success in chain(*successes_by_target.values())}
    english_texts = {text for text in texts if model.is_english_query(text, lambda _: True)}
    other_texts = {text for text in texts if not model.is_english_query(text, lambda _: False)}
    for model_profiles, text_model, model_texts in (
        (profiles.primary, model, english_texts),
        (profiles.multilingual, model.multilingual, other_texts),
    ):
        embeddings: dict[str, bytes] = {}
        if text_model and model_texts:
            passages = list(map(model.format_example, model_texts))
            embeddings = dict(zip(model_texts, encode_texts(text_model, passages), strict=True))
        for target, successes in successes_by_target.items():
            if embedded := [success for success in successes if success.text in embeddings]:
                vectors = [embeddings[success.text] for success in embedded]
                model_profiles[target] = _build_profile(embedded, vectors, now)
            else:
                model_profiles.pop(target, None)


def _build_profile(
    successes: Sequence[Success], embeddings: Sequence[bytes], now: float
) -> UsageProfile:
    """Return the profile of the counted `successes`. `embeddings` has the query of each."""
    vectors = np.frombuffer(b"".join(embeddings), np.int8).reshape(len(successes), -1)
    age_days = np.array([max(now - success.searched_at, 0) for success in successes]) / _DAY_SECONDS
    callers = np.array([success.caller for success in successes], object)
    query_counts = Counter(callers.tolist())
    caller_scales = [min(USAGE.max_caller_weight / query_counts[caller], 1) for caller in callers]
    weights = 0.5 ** (age_days / USAGE.half_life_days) * caller_scales
    # One row of weights for all successes, followed by one without each caller.
    weight_rows = np.array([weights, *(weights * (callers != caller) for caller in query_counts)])
    means = quantize_to_int8(weight_rows @ normalize_vectors(vectors))
    totals = weight_rows.sum(axis=1)
    centroid, *partial_centroids = map(
        UsageCentroid,
        [mean.tobytes() for mean in means],
        (1 / compute_norms(means)).tolist(),
        (USAGE.max_weight * totals / (totals + 1)).tolist(),
        strict=True,
    )
    centroids_without_caller = dict(zip(query_counts, partial_centroids, strict=True))
    search_ids = tuple(success.search_id for success in successes)
    return UsageProfile(centroid, centroids_without_caller, search_ids)


class UsageReranker(NamedTuple):
    """Applies `profiles` to one caller's search."""

    profiles: UsageProfiles
    caller: str
    for_tools: bool = False

    def compute_change(self, query: AnalyzedQuery, record: IndexRecord, similarity: Array) -> float:
        """Return the change to the relevance of `record`, which has `similarity` to `query`."""
        (profile,) = self._get_profiles(query, [record])
        return _compute_changes(query, [profile.centroid], similarity).item() if profile else 0

    def reorder_results(
        self,
        query: AnalyzedQuery,
        records: Sequence[IndexRecord],
        relevance: Array,
        similarity: Array,
    ) -> tuple[Array, Array] | None:
        """Return the new order of `records` and their relevance in it, or None if unchanged.

        `relevance` must be descending. The returned relevance is too.
        """
        profiles = self._get_profiles(query, records)
        if not any(profiles):
            return None
        positions = np.array([position for position, profile in enumerate(profiles) if profile])
        centroids = [profile.centroid for profile in profiles if profile]
        adjusted = relevance.copy()
        adjusted[positions] += _compute_changes(query, centroids, similarity[positions])
        if relevance[0] >= _MIN_EXACT_RELEVANCE:
            adjusted = np.where(relevance >= _MIN_EXACT_RELEVANCE, relevance, adjusted)
            first = 0
        else:
            first = self._select_first(query, profiles, relevance, adjusted, similarity)
        sort_keys = -adjusted
        sort_keys[first] = -np.inf
        order = sort_keys.argsort(kind="stable")
        return order, np.minimum(adjusted[order], adjusted[first])

    def _get_profiles(
        self, query: AnalyzedQuery, records: Sequence[IndexRecord]
    ) -> list[UsageProfile | None]:
        if not query.embeddings.any():
            return [None] * len(records)
        profiles = self.profiles.multilingual if query.is_multilingual else self.profiles.primary
        if self.for_tools:
            return [
                profiles.get(format_usage_target(item.identifier, item.name)) for item in records
            ]
        return [profiles.get(record.identifier) for record in records]

    def _select_first(
        self,
        query: AnalyzedQuery,
        profiles: Sequence[UsageProfile | None],
        relevance: Array,
        adjusted: Array,
        similarity: Array,
    ) -> int:
        """Return the best position, counting only the changes that no one other caller causes.

        Such a change is the one nearest to zero, of those with each caller left out in turn.
        """
        can_be_first = np.maximum(relevance, adjusted) >= np.minimum(relevance, adjusted).max()
        positions: list[int] = can_be_first.nonzero()[0].tolist()
        if len(positions) == 1:
            return positions[0]
        cells = [
            (position, centroid)
            for position in positions
            if (profile := profiles[position])
            for caller, centroid in profile.centroids_without_caller.items()
            if caller != self.caller
        ]
        lowest, highest = adjusted.copy(), adjusted.copy()
        if cells:
            cell_positions = np.array([position for position, _ in cells])
            centroids = [centroid for _, centroid in cells]
            changes = _compute_changes(query, centroids, similarity[cell_positions])
            np.minimum.at(lowest, cell_positions, relevance[cell_positions] + changes)
            np.maximum.at(highest, cell_positions, relevance[cell_positions] + changes)
        return int(np.minimum(np.maximum(relevance, lowest), highest).argmax())


def _compute_changes(
    query: AnalyzedQuery, centroids: Iterable[UsageCentroid], similarity: Array
) -> Array:
    """Return the change of relevance that each of `centroids` gives a result with `similarity`."""
    embeddings, inverse_norms, weights = zip(*centroids, strict=True)
    matrix = np.frombuffer(b"".join(embeddings), np.int8).reshape(len(embeddings), -1)
    products = compute_dot_products(query.embeddings, matrix) * query.scales[:, None]
    usage_similarity = combine_variants(products) * inverse_norms - query.offset
    evidence = usage_similarity - USAGE.expected_slope * similarity - USAGE.expected_intercept
    changes: Array = evidence.clip(USAGE.min_evidence, USAGE.max_evidence) * weights
    return changes
