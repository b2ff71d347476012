"""Running evaluation queries, and computing retrieval metrics from their results."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from ardor.catalog.serialization import Json
from ardor.client import Client
from ardor.client.responses import get_identifier_key
from ardor.evaluate.datasets import EvaluationQuery, format_tool_label

RESULT_DEPTH = 10
"""The number of results per query that are scored."""
QUALITY_METRICS = ("hit@1", "hit@3", "ndcg@10", "mrr")
TOOL_RECALL_DEPTH = 5
TOOL_METRICS = (*QUALITY_METRICS, f"recall@{TOOL_RECALL_DEPTH}")

SearchFunction = Callable[[EvaluationQuery], list[Json]]
"""Returns the first `RESULT_DEPTH` results of a query, best first."""
ToolSearchFunction = Callable[[EvaluationQuery], list[tuple[str, str]]]
"""Returns the identifier and name of the first `RESULT_DEPTH` tools of a query, best first."""


@dataclass(frozen=True)
class QueryResult:
    """The results of one query, and its latency."""

    query: EvaluationQuery
    results: list[Json]
    seconds: float

    @cached_property
    def returned_keys(self) -> list[str]:
        return [get_identifier_key(result["identifier"]) for result in self.results[:RESULT_DEPTH]]

    @cached_property
    def ranks(self) -> list[int]:
        """The 1-based rank of the first occurrence of each relevant entry."""
        return sorted(
            self.returned_keys.index(key) + 1
            for key in self.query.relevant & set(self.returned_keys)
        )

    @property
    def rank(self) -> int | None:
        return self.ranks[0] if self.ranks else None

    def is_hit_at(self, max_rank: int) -> bool:
        return self.rank is not None and self.rank <= max_rank

    @property
    def ndcg(self) -> float:
        ideal = range(1, min(len(self.query.relevant), RESULT_DEPTH) + 1)
        return _compute_dcg(self.ranks) / _compute_dcg(ideal)


def create_search_function(client: Client) -> SearchFunction:
    """Return a function that searches the registry of `client` with default federation."""

    def search_query(query: EvaluationQuery) -> list[Json]:
        page = client.search(query.text, query.filter, page_size=RESULT_DEPTH)
        return [result.entry for result in page.results]

    return search_query


def run_queries(search: SearchFunction, queries: Iterable[EvaluationQuery]) -> list[QueryResult]:
    """Run `queries` sequentially with `search`, and time each one."""
    query_results = []
    for query in queries:
        start = time.perf_counter()
        results = search(query)
        query_results.append(QueryResult(query, results, time.perf_counter() - start))
    return query_results


def create_tool_search_function(client: Client) -> ToolSearchFunction:
    """Return a function that searches the tools in the registry of `client`."""

    def search_query(query: EvaluationQuery) -> list[tuple[str, str]]:
        page = client.search_tools(query.text, query.filter, page_size=RESULT_DEPTH)
        return [(tool.identifier, tool.name) for tool in page.results]

    return search_query


def run_tool_queries(
    search: ToolSearchFunction, queries: Iterable[EvaluationQuery]
) -> list[QueryResult]:
    """Run the `queries` that name tools. In the results, tool labels replace identifiers."""

    def search_labels(query: EvaluationQuery) -> list[Json]:
        return [
            {"identifier": format_tool_label(get_identifier_key(identifier), name)}
            for identifier, name in search(query)
        ]

    labeled = (query._replace(relevant=query.tools) for query in queries if query.tools)
    return run_queries(search_labels, labeled)


def summarize_tool_results(query_results: Sequence[QueryResult]) -> Json:
    """Return `TOOL_METRICS` and the latency of the results of `run_tool_queries`."""
    recalls = [
        sum(rank <= TOOL_RECALL_DEPTH for rank in result.ranks) / len(result.query.relevant)
        for result in query_results
    ]
    return {
        "queries": len(query_results),
        **compute_quality([(result.rank, result.ndcg) for result in query_results]),
        f"recall@{TOOL_RECALL_DEPTH}": _compute_mean(recalls),
        "latencyMs": compute_percentiles([result.seconds for result in query_results]),
    }


def summarize_results(query_results: Sequence[QueryResult]) -> Json:
    """Return the metrics. Quality covers answerable queries, and a metric without data is None."""
    answerable = [result for result in query_results if result.query.relevant]
    unanswerable = [result for result in query_results if not result.query.relevant]
    return {
        "queries": len(query_results),
        "answerable": len(answerable),
        **compute_quality([(result.rank, result.ndcg) for result in answerable]),
        "zeroResultRate": _compute_mean([not result.results for result in answerable]),
        "unanswerableZeroResultRate": _compute_mean(
            [not result.results for result in unanswerable]
        ),
        "latencyMs": compute_percentiles([result.seconds for result in query_results]),
    }


def compute_quality(ranks_and_ndcgs: Sequence[tuple[int | None, float]]) -> Json:
    """Return `QUALITY_METRICS`, given the rank and nDCG of each answerable query."""
    ranks = [rank or math.inf for rank, _ in ranks_and_ndcgs]
    return {
        "hit@1": _compute_mean([rank <= 1 for rank in ranks]),
        "hit@3": _compute_mean([rank <= 3 for rank in ranks]),
        "ndcg@10": _compute_mean([ndcg for _, ndcg in ranks_and_ndcgs]),
        "mrr": _compute_mean([1 / rank for rank in ranks]),
    }


def compute_percentiles(seconds: Sequence[float]) -> dict[str, float]:
    """Return nearest-rank percentiles of `seconds`, in milliseconds."""
    ordered = sorted(seconds)
    return {
        f"p{percent}": round(1000 * ordered[math.ceil(len(ordered) * percent / 100) - 1], 3)
        for percent in (50, 90, 95, 99)
        if ordered
    }


def find_worst_misses(query_results: Iterable[QueryResult], limit: int) -> list[Json]:
    """Return up to `limit` answerable queries whose top result is not relevant, worst first."""
    misses = [
        result for result in query_results if result.query.relevant and not result.is_hit_at(1)
    ]
    misses.sort(key=lambda result: -(result.rank or RESULT_DEPTH + 1))
    return [
        {
            "text": result.query.text,
            "relevant": sorted(result.query.relevant),
            "rank": result.rank,
            "beatenBy": result.returned_keys[0] if result.returned_keys else None,
        }
        for result in misses[:limit]
    ]


def _compute_dcg(ranks: Iterable[int]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)


def _compute_mean(values: Sequence[float]) -> float | None:
    return round(fmean(values), 6) if values else None
