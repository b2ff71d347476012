"""Replays successful calls, and measures the ranking of queries that were not replayed.

python -m benchmarks.learning SET_DIRECTORY... [--cache DIRECTORY]

Each quarter of a set's queries is scored after a replay of the other three. A replayed query
succeeds with its labeled entries if they are among its first ten results.
"""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median

from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json
from ardor.evaluate.datasets import EvaluationQuery
from ardor.evaluate.metrics import RESULT_DEPTH, QueryResult, run_queries, summarize_results
from ardor.search.backends import create_backend
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.usage import (
    Success,
    UsageProfiles,
    UsageReranker,
    select_counted_successes,
    update_profiles,
)
from ardor.settings import SearchSettings
from benchmarks.datasets import SEED, Dataset
from benchmarks.ranking import InProcessSearch

FOLD_COUNT = 4
CALLER_COUNT = 10
FALSE_SUCCESS_COUNT = 1_000
ATTACKED_QUERY_COUNT = 100
HOSTILE_CALLER, READER = "hostile", "reader"

type Report = tuple[str, str, str]
"""The identifier, caller and query of a success."""


class Replay:
    def __init__(self, searcher: InProcessSearch, dataset: Dataset) -> None:
        self._model, self._entries = searcher.model, dataset.entries
        self._index = create_backend(searcher.model, searcher.settings)
        self._index.update_entries(searcher.build_documents(dataset.entries))
        self.keys = [parse_identifier(entry["identifier"]).key for entry in dataset.entries]
        queries = [query for query in dataset.queries if query.relevant]
        random.Random(SEED).shuffle(queries)
        self.baseline = self.run_queries(queries, None)

    def run_queries(
        self, queries: Iterable[EvaluationQuery], usage: UsageReranker | None
    ) -> list[QueryResult]:
        def search_query(query: EvaluationQuery) -> list[Json]:
            index = self._index
            hits = index.search_entries(query.text, index.keys, 0, RESULT_DEPTH, usage=usage)
            return [self._entries[hit.key] for hit in hits]

        return run_queries(search_query, queries)

    def learn_reports(self, reports: Iterable[Report], caller: str = READER) -> UsageReranker:
        """Return what a registry applies to the searches of `caller` after `reports`."""
        successes = defaultdict(list)
        for number, (key, reporter, text) in enumerate(reports):
            successes[key].append(Success(0, f"{number:09}", reporter, text))
        counted = {key: select_counted_successes(items) for key, items in successes.items()}
        profiles = UsageProfiles({}, {})
        update_profiles(profiles, counted, self._model, EmbeddingModel.encode_cached, 0)
        return UsageReranker(profiles, caller)

    def list_reports(self, fold: int, callers: Sequence[str]) -> list[Report]:
        """Return the successes of the queries outside `fold`."""
        replayed = (item for index, item in enumerate(self.baseline) if index % FOLD_COUNT != fold)
        return [
            (key, caller, result.query.text)
            for result, caller in zip(replayed, cycle(callers))
            for key in result.returned_keys
            if key in result.query.relevant
        ]

    def print_gain(
        self,
        name: str,
        callers: Sequence[str],
        unused_keys: Collection[str] = (),
    ) -> None:
        """Print nDCG@10. With `unused_keys`, those get no success and only theirs is printed."""
        before, after = [], []
        for fold in range(FOLD_COUNT):
            reports = self.list_reports(fold, callers)
            usage = self.learn_reports(item for item in reports if item[0] not in unused_keys)
            scored = [
                result
                for result in self.baseline[fold::FOLD_COUNT]
                if not unused_keys or all(key in unused_keys for key in result.query.relevant)
            ]
            before += scored
            after += self.run_queries((result.query for result in scored), usage)
        old, new = (100 * summarize_results(results)["ndcg@10"] for results in (before, after))
        print(f"| {name} | {len(before)} | {old:.1f} | {new:.1f} | {new - old:+.1f} |", flush=True)

    def print_attack(self, name: str, reports: list[Report], position: int) -> None:
        """Print how many right first results survive false successes of the result `position`."""
        queries = [result.query for result in self.baseline[::FOLD_COUNT]]
        results = self.run_queries(queries, self.learn_reports(reports))
        solved = (item for item in results if item.is_hit_at(1) and len(item.results) > 1)
        survivals = []
        for result in islice(solved, ATTACKED_QUERY_COUNT):
            false_report = result.returned_keys[position], HOSTILE_CALLER, result.query.text
            usage = self.learn_reports(reports + [false_report] * FALSE_SUCCESS_COUNT)
            survivals.append(self.run_queries([result.query], usage)[0].is_hit_at(1))
        print(f"| {name} | {len(survivals)} | {100 * fmean(survivals):.0f}% |", flush=True)

    def print_latency(self, reports: list[Report]) -> None:
        """Print the median CPU time of a search. The two kinds alternate, so noise affects both."""
        usage = self.learn_reports(reports)
        seconds: tuple[list[float], list[float]] = [], []
        for first_kind in (0, 1):
            for index, result in enumerate(self.baseline[::FOLD_COUNT], first_kind):
                started_at = time.thread_time()
                self.run_queries([result.query], usage if index % 2 else None)
                seconds[index % 2].append(time.thread_time() - started_at)
        old, new = (1000 * median(values) for values in seconds)
        print(f"\nMedian CPU ms of a search: {old:.2f} before, {new:.2f} after.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--cache", type=Path, help="directory for cached embeddings")
    options = parser.parse_args()
    searcher = InProcessSearch(SearchSettings(), options.cache)
    callers = [f"caller {number}" for number in range(CALLER_COUNT)]
    for directory in options.directories:
        replay = Replay(searcher, Dataset(directory.name, directory / "catalog.json"))
        print(f"| {directory.name} | Queries | Before | After | Change |\n|---|---|---|---|---|")
        replay.print_gain(f"{CALLER_COUNT} other callers", callers)
        replay.print_gain("The caller itself", [READER])
        replay.print_gain("One other caller", callers[:1])
        for name, keys in (("even", replay.keys[::2]), ("odd", replay.keys[1::2])):
            replay.print_gain(f"Unused {name} entries, others used", callers, frozenset(keys))
        print("\n| False successes | Queries | Right result still first |\n|---|---|---|")
        honest_reports = replay.list_reports(0, callers)
        for state, reports in (("no other use", []), ("after the replay", honest_reports)):
            for name, position in (("Second", 1), ("Last", -1)):
                replay.print_attack(f"{name} result, {state}", reports, position)
        replay.print_latency(honest_reports)


if __name__ == "__main__":
    main()
