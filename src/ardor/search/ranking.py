"""The total order of a query's results: reranked top candidates, then all other matches.

Only the first stage decides what matches. The second stage reorders the top candidates, so a
demoted entry is still returned, and the order never depends on the requested page.
"""

from heapq import nsmallest
from typing import NamedTuple

import numpy as np

from ardor.catalog.wire import Match
from ardor.search.arrays import Array
from ardor.search.corpus import AnalyzedQuery, CandidateSource, CorpusStatistics, ScoredCandidates
from ardor.search.documents import IndexRecord
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.parameters import RANKING
from ardor.search.reranking import (
    RerankedCandidates,
    compute_token_scores,
    find_near_duplicate_group,
    rerank_candidates,
    rescore_without_duplicates,
)
from ardor.search.scoring import (
    MAX_SCORE,
    combine_variants,
    compute_min_relevance,
    compute_scores,
    find_strong_matches,
)
from ardor.search.usage import UsageReranker


class SearchHit(NamedTuple):
    key: int
    score: int
    """From 0 to 100."""
    match: Match
    tools: tuple[str, ...] = ()
    """The names of the entry's best tools for the query, best first."""


def select_best_tools(
    query: AnalyzedQuery, source: CandidateSource, rows: Array, groups: Array
) -> dict[int, tuple[str, ...]]:
    """Return the names of the best tools in each group. `groups` is parallel to `rows`."""
    scored = source.score_rows(query, rows)
    relevance = scored.relevance[scored.rows.searchsorted(rows)]
    order = np.lexsort((-relevance, groups))
    group_starts = groups[order].searchsorted(groups[order])
    min_relevance = RANKING.best_tool_min_fraction * relevance[order[group_starts]].clip(min=0)
    is_leading = np.arange(len(order)) - group_starts < RANKING.best_tool_count
    order = order[is_leading & (relevance[order] > min_relevance)]
    names: dict[int, tuple[str, ...]] = {}
    for group, record in zip(groups[order].tolist(), source.get_records(rows[order]), strict=True):
        names[group] = (*names.get(group, ()), record.name)
    return names


def _create_hit(record: IndexRecord, score: int, is_strong: bool) -> SearchHit:
    return SearchHit(record.key, score, "strong" if is_strong else "weak")


class Ranking:
    """The ranking of the entries in `source` for one query. `cutoff` is the minimum score."""

    def __init__(
        self,
        query: AnalyzedQuery,
        source: CandidateSource,
        statistics: CorpusStatistics,
        model: EmbeddingModel,
        cutoff: int,
        usage: UsageReranker | None = None,
    ) -> None:
        self.query = query
        self._source = source
        self._statistics = statistics
        self._model = model
        self._cutoff = cutoff
        self._usage = usage

    def find_matching_rows(self) -> Array:
        """Return the rows of all entries that reach the cutoff."""
        return self._find_matches(self._source, exhaustive=True).rows

    def find_hits(self, count: int) -> list[SearchHit]:
        """Return the first `count` results. If the first is a weak match, all are."""
        hits = self._rank_matches(count)
        if self.query.name_terms:
            named_hits = self._find_named_hits()
            other_hits = (hit for hit in hits if hit.key not in named_hits)
            return [*named_hits.values(), *other_hits][:count]
        if hits and hits[0].match == "weak":
            return [SearchHit(hit.key, hit.score, "weak") for hit in hits]
        return hits

    def explain_score(self, row: int) -> dict[str, float]:
        """Return the components of the relevance of `row`, which must be the only candidate."""
        query, source, rows = self.query, self._source, np.array([row])
        scored = source.score_rows(query, rows)
        similarity = scored.similarity.item()
        components = {
            "meaning": similarity,
            "keywords": combine_variants(scored.variant_scores).item() - similarity,
            "exact name": scored.exact_bonus.item(),
        }
        if self._usage and not scored.exact_bonus.any():
            (record,) = source.get_records(rows)
            if change := self._usage.compute_change(query, record, scored.similarity):
                components["usage"] = change
        hits = self.find_hits(1)
        score = hits[0].score if hits else compute_scores(np.array(sum(components.values()))).item()
        token_score = compute_token_scores(query, source.get_features(rows), self._model).item()
        return components | {"tokens": token_score, "score": score, "cutoff": self._cutoff}

    def _rank_matches(self, count: int) -> list[SearchHit]:
        matches = self._find_matches(self._source, exhaustive=False)
        reranked = self._rerank_top_candidates(matches)
        records, relevance, is_strong = self._apply_usage(reranked)
        scores = np.maximum(compute_scores(relevance[:count]), self._cutoff).tolist()
        hits = list(map(_create_hit, records, scores, is_strong.tolist(), strict=False))
        if len(hits) < count:
            if not matches.is_complete:
                matches = self._find_matches(self._source, exhaustive=True)
            max_score = hits[-1].score if hits else MAX_SCORE
            remaining = matches.exclude_rows(reranked.rows)
            hits += self._rank_by_relevance(remaining, count - len(hits), max_score)
        return hits

    def _apply_usage(self, reranked: RerankedCandidates) -> tuple[list[IndexRecord], Array, Array]:
        """Return the records, relevance and strong mask of `reranked` in their learned order."""
        records, relevance, is_strong = reranked.records, reranked.relevance, reranked.is_strong
        if self._usage and (
            reordered := self._usage.reorder_results(
                self.query, records, relevance, reranked.similarity
            )
        ):
            order, relevance = reordered
            records = [records[position] for position in order.tolist()]
            is_strong = is_strong[order]
            is_strong[0] |= reranked.is_strong[0]  # it outranks a strong match
        return records, relevance, is_strong

    def _find_named_hits(self) -> dict[int, SearchHit]:
        """Return the best exact match of each listed name, so that no name displaces another."""
        hits = []
        for term in self.query.name_terms:
            query = self.query._replace(exact_terms=[term], name_terms=[])
            ranking = Ranking(query, self._source, self._statistics, self._model, MAX_SCORE)
            hits += ranking.find_hits(1)
        return {hit.key: hit for hit in hits}

    def _find_matches(self, source: CandidateSource, *, exhaustive: bool) -> ScoredCandidates:
        min_relevance = compute_min_relevance(self._cutoff)
        return source.find_matches(self.query, min_relevance, exhaustive=exhaustive)

    def _rerank_top_candidates(self, matches: ScoredCandidates) -> RerankedCandidates:
        """Rerank the best `matches`, adding other publishers' if near-duplicates displace them."""
        query, source, model = self.query, self._source, self._model
        pool = self._select_rerank_pool(matches)
        reranked = rerank_candidates(query, pool, source, model)
        groups: dict[int, Array] = {}
        for _ in range(RANKING.max_duplicate_groups):
            group = find_near_duplicate_group(reranked, matches.rows, groups.keys(), source, model)
            if group is None:
                break
            source, groups[group.publisher] = group.remaining_source, group.rows
            matches = self._find_matches(source, exhaustive=False)
            pool = pool.merge_candidates(self._select_rerank_pool(matches.exclude_rows(pool.rows)))
            duplicate_rows = np.concatenate([*groups.values()])
            rescored = rescore_without_duplicates(
                query, pool, duplicate_rows, source, self._statistics
            )
            reranked = rerank_candidates(query, rescored, source, model)
        return reranked

    def _select_rerank_pool(self, matches: ScoredCandidates) -> ScoredCandidates:
        rows = matches.rows
        positions = set(self._find_top_positions(rows, matches.relevance, RANKING.rerank_count))
        for scores in matches.variant_scores[1:]:
            positions.update(self._find_top_positions(rows, scores, 1))
        return matches.select_positions(np.array(sorted(positions), np.intp))

    def _rank_by_relevance(
        self, candidates: ScoredCandidates, count: int, max_score: int
    ) -> list[SearchHit]:
        """Return the best `count` of `candidates` by first-stage relevance."""
        positions = self._find_top_positions(candidates.rows, candidates.relevance, count)
        if not positions:
            return []
        best = candidates.select_positions(np.sort(positions))
        features = self._source.get_features(best.rows)
        token_scores = compute_token_scores(self.query, features, self._model)
        scores = compute_scores(best.relevance).clip(self._cutoff, max_score).tolist()
        is_strong = find_strong_matches(self.query, best, token_scores, features.discounts).tolist()
        hits = map(_create_hit, features.records, scores, is_strong, strict=True)
        identities = (record.identity for record in features.records)
        return [
            hit
            for *_, hit in sorted(zip((-best.relevance).tolist(), identities, hits, strict=True))
        ]

    def _find_top_positions(self, rows: Array, values: Array, count: int) -> list[int]:
        """Return the unordered positions of the highest `values`, breaking ties by identity."""
        if len(values) <= count:
            return list(range(len(values)))
        threshold = np.partition(values, -count)[-count]
        positions: list[int] = (values >= threshold).nonzero()[0].tolist()
        if len(positions) == count:
            return positions
        identities = (record.identity for record in self._source.get_records(rows[positions]))
        ranked = zip((-values[positions]).tolist(), identities, positions, strict=True)
        return [position for _, _, position in nsmallest(count, ranked)]
