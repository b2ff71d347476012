"""Evaluation reports: saving them, comparing them with a baseline, and checking thresholds."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, PositiveInt

from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument
from ardor.evaluate.metrics import (
    QUALITY_METRICS,
    RESULT_DEPTH,
    TOOL_METRICS,
    QueryResult,
    compute_quality,
    find_worst_misses,
    summarize_results,
    summarize_tool_results,
)

_RATE_METRICS = ("zeroResultRate", "failedTrustShare")
_MINIMUM_METRICS = (*QUALITY_METRICS, *(f"tools.{name}" for name in TOOL_METRICS))


class RankedQuery(BaseModel):
    """The rank and nDCG of one answerable query."""

    text: str
    relevant: tuple[str, ...]
    filter: Json | None = None
    rank: PositiveInt | None
    ndcg: float

    @property
    def key(self) -> str:
        return json.dumps([self.text, self.relevant, self.filter], sort_keys=True)


class SavedRun(BaseModel):
    """The part of a saved report that a comparison reads."""

    ranks: list[RankedQuery]


def build_report(query_results: Sequence[QueryResult], max_misses: int) -> Json:
    """Return the JSON report for `query_results`, listing up to `max_misses` misses."""
    ranks = [
        {
            "text": result.query.text,
            "relevant": sorted(result.query.relevant),
            **({"filter": result.query.filter} if result.query.filter else {}),
            "rank": result.rank,
            "ndcg": round(result.ndcg, 6),
        }
        for result in query_results
        if result.query.relevant
    ]
    return {
        **summarize_results(query_results),
        "misses": find_worst_misses(query_results, max_misses),
        "ranks": ranks,
    }


def build_tool_report(query_results: Sequence[QueryResult], max_misses: int) -> Json:
    """Return the `tools` member of a report, listing up to `max_misses` misses."""
    misses = find_worst_misses(query_results, max_misses)
    return {**summarize_tool_results(query_results), "misses": misses}


def check_replaceable(path: Path | None) -> None:
    """Raise `InvalidArgument` if `path` holds anything but a saved run, such as queries."""
    if path and path.is_file() and path.stat().st_size:
        try:
            read_baseline(path)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error}, so it is not overwritten") from None


def save_run(report: Json, path: Path, baseline: Path | None) -> None:
    """Write `report` to `path`, unless it has breaches and `path` is its `baseline`.

    Otherwise a retry of a failed run would pass against its own results.
    """
    if not (report["breaches"] and baseline and path.exists() and path.samefile(baseline)):
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def read_baseline(path: Path) -> SavedRun:
    """Read the run saved at `path`. Raises `InvalidArgument` if the file is not one."""
    try:
        return SavedRun.model_validate(json.loads(path.read_bytes()))
    except ValueError, RecursionError:
        raise InvalidArgument(f"{path} is not a run that `ardor eval --save` wrote") from None


def compare_with_baseline(report: Json, baseline: SavedRun) -> Json:
    """Return the metric and rank changes from `baseline`, over the queries in both runs.

    Added queries therefore neither hide a regression nor cause a false one.
    """
    baseline_queries = {query.key: query for query in baseline.ranks}
    current_queries = SavedRun.model_validate(report).ranks
    pairs = [
        (baseline_queries[query.key], query)
        for query in current_queries
        if query.key in baseline_queries
    ]
    before = compute_quality([(old.rank, old.ndcg) for old, _ in pairs])
    after = compute_quality([(new.rank, new.ndcg) for _, new in pairs])
    rank_changes = [{"text": new.text, "before": old.rank, "rank": new.rank} for old, new in pairs]
    rank_changes.sort(key=_compute_rank_drop, reverse=True)
    return {
        "sharedQueries": len(pairs),
        "change": {name: round(after[name] - before[name], 6) for name in QUALITY_METRICS if pairs},
        "worse": [
            rank_change for rank_change in rank_changes if _compute_rank_drop(rank_change) > 0
        ],
        "better": [
            rank_change
            for rank_change in reversed(rank_changes)
            if _compute_rank_drop(rank_change) < 0
        ],
    }


class Thresholds:
    """Metric thresholds of the form `hit@1=0.8`, and the maximum drop from a baseline."""

    def __init__(
        self, minimums: Iterable[str], maximums: Iterable[str], max_drop: float | None
    ) -> None:
        self._minimums = dict(_parse_threshold(text, _MINIMUM_METRICS) for text in minimums)
        self.maximums = dict(_parse_threshold(text, _RATE_METRICS) for text in maximums)
        self._max_drop = max_drop

    def find_breaches(self, report: Json) -> list[str]:
        """Describe each threshold that `report` violates. A null metric fails its minimum."""
        changes = report["baseline"]["change"] if self._max_drop is not None else {}
        is_unmeasured = self._max_drop is not None and not changes
        tool_report = report.get("tools", {})
        report = report | {f"tools.{name}": tool_report.get(name) for name in TOOL_METRICS}
        return [
            *(["the baseline has none of these queries"] if is_unmeasured else []),
            *(
                f"{name} is {_format_metric(report[name])}, below {threshold}"
                for name, threshold in self._minimums.items()
                if report[name] is None or report[name] < threshold
            ),
            *(
                f"{name} is {_format_metric(report[name])}, above {threshold}"
                for name, threshold in self.maximums.items()
                if (report[name] or 0) > threshold
            ),
            *(
                f"{name} fell by {-change:g}, more than {self._max_drop}"
                for name, change in changes.items()
                if -change > self._max_drop
            ),
        ]


def _parse_threshold(text: str, names: Sequence[str]) -> tuple[str, float]:
    requested_name, _, number = text.partition("=")
    name = next((name for name in names if name.lower() == requested_name.strip().lower()), None)
    try:
        threshold = float(number)
    except ValueError:
        threshold = math.nan
    if not (name and 0 <= threshold <= 1):
        raise InvalidArgument(
            f"{text!r} is not NAME=NUMBER, with a number from 0 to 1 and one of {', '.join(names)}"
        )
    return name, threshold


def _compute_rank_drop(rank_change: Json) -> int:
    return int(
        (rank_change["rank"] or RESULT_DEPTH + 1) - (rank_change["before"] or RESULT_DEPTH + 1)
    )


def _format_metric(value: float | None) -> str:
    return "unmeasured" if value is None else f"{value:g}"
