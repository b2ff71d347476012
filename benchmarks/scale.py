"""Latency, memory and recall with a million synthetic entries in one server."""

from itertools import islice
from unittest.mock import patch

from pyroaring import BitMap

from ardor.catalog.filters import parse_conditions
from ardor.catalog.serialization import Json
from ardor.evaluate.metrics import RESULT_DEPTH
from ardor.registry.replica.backfill import EmbeddingBackfill
from ardor.registry.replica.indexer import Indexer
from ardor.registry.replica.view import ReplicaView
from ardor.search.backends import SearchBackend, create_backend
from ardor.search.backends.memory.candidates import MemoryCandidateSource
from benchmarks.contenders import open_registry_process
from benchmarks.datasets import PUBLISHERS, Dataset
from benchmarks.harness import BenchmarkRun, compare_throughput


def measure_scale(run: BenchmarkRun) -> Json:
    """Measure ten synthetic catalogs in one server against the largest real set, with filters.

    Recall compares the first ten results with those of exhaustive scoring.
    """
    real, synthetic = run.datasets.largest, run.datasets.synthetic_shards
    queries, count, filters = (
        run.datasets.iter_unique_queries(),
        run.scale_count(50),
        _build_filters(synthetic),
    )
    results: Json = {}
    with (
        run.ardor.serve_dataset(real) as real_server,
        run.ardor.serve_dataset(synthetic) as synthetic_server,
    ):
        for name, filter in filters.items():
            # The real set has none of these values, so the comparison is with a plain search.
            synthetic_server.filter = filter
            throughput = compare_throughput(
                {"small": (real_server, count), "large": (synthetic_server, count)}, queries
            )
            metrics, baseline = throughput["large"], throughput["small"]
            results[name] = metrics | {"p50AgainstReal": round(metrics["p50"] / baseline["p50"], 2)}
        server_metrics = {
            "peakMegabytes": synthetic_server.read_peak_megabytes(),
            "restartSeconds": synthetic_server.start_seconds,
        }
    with open_registry_process(run.ardor.prepare_directory(synthetic)) as process:
        settings, model = process.settings, process.model
        index = create_backend(model, settings.search)
        backfill = EmbeddingBackfill(
            model,
            process.embedding_cache,
            settings.data / "models",
            process.stopping,
            fetches_model=False,
        )
        Indexer(
            process.database,
            settings.governance,
            model,
            backfill,
            ReplicaView(index),
            process.stopping,
        ).apply_changes()
        for name, filter in filters.items():
            within = index.select_keys(parse_conditions(filter), index.keys)
            texts = [query.text for query in islice(queries, run.scale_count(300))]
            results[name] |= {
                "passing": len(within),
                "recall": measure_recall(index, texts, within),
            }
    return {synthetic.name: results, "server": {synthetic.name: server_metrics}}


def measure_recall(index: SearchBackend, texts: list[str], within: BitMap) -> float:
    """Return the fraction of exhaustive scoring's top results that the shortlist also finds."""
    find_matches = MemoryCandidateSource.find_matches

    def find_all_matches(*arguments: object, exhaustive: bool) -> object:
        return find_matches(*arguments, exhaustive=True)

    def search_top_keys() -> list[set[int]]:
        return [
            {hit.key for hit in index.search_entries(text, within, 0, RESULT_DEPTH)}
            for text in texts
        ]

    actual_keys = search_top_keys()
    with patch.object(MemoryCandidateSource, "find_matches", find_all_matches):
        expected_keys = search_top_keys()
    pairs = zip(actual_keys, expected_keys, strict=True)
    common_count = sum(len(actual & expected) for actual, expected in pairs)
    return round(common_count / sum(map(len, expected_keys)), 4)


def _build_filters(dataset: Dataset) -> dict[str, Json]:
    return {
        "no filter": {},
        "4 publishers of 7": {"publisher": PUBLISHERS[:4]},
        "1 publisher of 7": {"publisher": PUBLISHERS[:1]},
        "100 identifiers": {"identifier": [entry["identifier"] for entry in dataset.entries[:100]]},
    }
