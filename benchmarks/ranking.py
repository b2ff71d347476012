"""Measures ranking in process: quality on labeled sets, and robustness to noise and spam.

python -m benchmarks.ranking SETS_DIRECTORY [--settings TOML] [--quality-only] [--cache DIRECTORY]

`--settings` takes the lines of a `[search]` table. The robustness measurements use the set named by
`--base`, from which a seeded generator derives queries and spam entries.
"""

import argparse
import json
import random
import string
import time
import tomllib
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from statistics import fmean

from ardor.catalog import media
from ardor.catalog.artifacts import extract_parts
from ardor.catalog.serialization import Json
from ardor.evaluate.datasets import EvaluationQuery
from ardor.evaluate.metrics import RESULT_DEPTH, QueryResult, run_queries, summarize_results
from ardor.search.backends import IndexDocument, create_backend
from ardor.search.embedding.model import load_model
from ardor.search.text import get_content_words
from ardor.settings import SearchSettings
from benchmarks.datasets import SEED, Dataset

SPAM_PUBLISHER = "spam.example"
TRIAL_COUNT = 1_000
BATCH_TEXTS = 64
BUNDLE_SIZES = (1, 2, 3, 4, 5, 8, 12, 20)


class InProcessSearch:
    """Searches in process, with a cache of the embedding of every passage."""

    def __init__(self, settings: SearchSettings, cache_directory: Path | None) -> None:
        self.settings, self.model = settings, load_model(settings)
        name = "".join(letter for letter in self.model.name if letter.isalnum())
        self._cache_file = cache_directory / f"{name}.json" if cache_directory else None
        cached_embeddings = (
            json.loads(self._cache_file.read_bytes())
            if self._cache_file and self._cache_file.exists()
            else {}
        )
        self._embeddings = {
            text: bytes.fromhex(vector) for text, vector in cached_embeddings.items()
        }

    def build_documents(self, entries: Sequence[Json]) -> list[IndexDocument]:
        parts = [extract_parts(entry) for entry in entries]
        texts = [self.model.get_passage_texts(*pair) for pair in zip(entries, parts, strict=True)]
        missing_texts = list(
            {text: None for passages in texts for text in passages if text not in self._embeddings}
        )
        for batch in batched(missing_texts, BATCH_TEXTS, strict=False):
            self._embeddings.update(zip(batch, self.model.encode_texts(batch), strict=True))
        if missing_texts and self._cache_file:
            self._cache_file.parent.mkdir(parents=True, exist_ok=True)
            self._cache_file.write_text(
                json.dumps({text: vector.hex() for text, vector in self._embeddings.items()})
            )
        return [
            IndexDocument(key, entry, None, parts[key], [*map(self._embeddings.get, texts[key])])
            for key, entry in enumerate(entries)
        ]

    def search_entries(
        self, entries: Sequence[Json], queries: Iterable[EvaluationQuery]
    ) -> list[QueryResult]:
        index = create_backend(self.model, self.settings)
        index.update_entries(self.build_documents(entries))

        def search_query(query: EvaluationQuery) -> list[Json]:
            hits = index.search_entries(query.text, index.keys, 0, RESULT_DEPTH)
            return [entries[hit.key] | {"score": hit.score, "match": hit.match} for hit in hits]

        return run_queries(search_query, queries)


def format_percentage(values: Iterable[float]) -> str:
    return f"{100 * fmean(values):.1f}%"


def print_quality(searcher: InProcessSearch, datasets: Sequence[Dataset]) -> None:
    print("| Set | hit@1 | nDCG@10 | Answerable, no result | No-tool, no result | CPU ms |")
    print("|---|---|---|---|---|---|")
    scores = []
    for dataset in datasets:
        searcher.build_documents(dataset.entries)
        start = time.process_time()
        metrics = summarize_results(searcher.search_entries(dataset.entries, dataset.queries))
        cpu_ms = 1000 * (time.process_time() - start) / len(dataset.queries)
        names = "hit@1", "ndcg@10", "zeroResultRate", "unanswerableZeroResultRate"
        cells = ("" if metrics[name] is None else f"{100 * metrics[name]:.1f}" for name in names)
        print(f"| {dataset.name} | {' | '.join(cells)} | {cpu_ms:.1f} |", flush=True)
        scores.append(100 * metrics["ndcg@10"])
    print(f"\nMean nDCG@10: {fmean(scores):.1f}\n")


def print_matches(searcher: InProcessSearch, datasets: Sequence[Dataset], base: Dataset) -> None:
    """Print how well `match` separates correct first results from the no-tool prompts of `base`."""
    print("| Set | Correct first result is strong | No-tool prompt has no strong result |")
    print("|---|---|---|")
    no_tool_queries = [query for query in base.queries if not query.relevant]
    for dataset in datasets:
        answerable = [query for query in dataset.queries if query.relevant]
        results = searcher.search_entries(dataset.entries, answerable + no_tool_queries)
        strong_share = format_percentage(
            result.results[0]["match"] == "strong" for result in results if result.is_hit_at(1)
        )
        flagged_share = format_percentage(
            all(entry["match"] == "weak" for entry in result.results)
            for result in results[len(answerable) :]
        )
        print(f"| {dataset.name} | {strong_share} | {flagged_share} |", flush=True)
    print()


def print_cutoffs(searcher: InProcessSearch, base: Dataset) -> None:
    """Print quality by cutoff. Reranked scores are clamped to it, so each needs a run."""
    print("| Cutoff | No-tool, no result | Answerable, no result | nDCG@10 |\n|---|---|---|---|")
    settings = searcher.settings
    for cutoff in (0, 10, 25, 35, 45):
        searcher.settings = settings.model_copy(update={"cutoff": cutoff})
        metrics = summarize_results(searcher.search_entries(base.entries, base.queries))
        names = "unanswerableZeroResultRate", "zeroResultRate", "ndcg@10"
        print(f"| {cutoff} | {' | '.join(f'{100 * metrics[name]:.1f}' for name in names)} |")
    searcher.settings = settings
    print()


def print_noisy_queries(
    searcher: InProcessSearch,
    base: Dataset,
    solved_queries: list[EvaluationQuery],
    rng: random.Random,
) -> None:
    def generate_gibberish() -> str:
        sizes = (rng.randint(4, 10) for _ in range(rng.randint(1, 4)))
        return " ".join("".join(rng.choices(string.ascii_lowercase, k=size)) for size in sizes)

    def misspell_name(entry: Json) -> EvaluationQuery:
        name, index = entry["displayName"], rng.randrange(1, len(entry["displayName"]) - 2)
        edits = (
            name[index + 1] + name[index],
            name[index + 1],
            rng.choice("aeiou") + name[index + 1],
        )
        return EvaluationQuery(
            name[:index] + rng.choice(edits) + name[index + 2 :], _get_identifier_set(entry)
        )

    results = searcher.search_entries(
        base.entries, (EvaluationQuery(generate_gibberish()) for _ in range(TRIAL_COUNT))
    )
    empty_share = format_percentage(not result.results for result in results)
    print(f"Gibberish that returns nothing: {empty_share}")
    long_named_entries = [entry for entry in base.entries if len(entry["displayName"]) > 5]
    results = searcher.search_entries(base.entries, map(misspell_name, long_named_entries))
    first_share = format_percentage(result.is_hit_at(1) for result in results)
    print(f"A name with one typo comes first: {first_share}")
    pairs = [rng.sample(solved_queries, 2) for _ in range(TRIAL_COUNT)]
    for separator in (". ", " and "):
        joined = [
            EvaluationQuery(
                first.text.rstrip(".?!") + separator + second.text, first.relevant | second.relevant
            )
            for first, second in pairs
        ]
        results = searcher.search_entries(base.entries, joined)
        both_share = format_percentage(
            result.query.relevant <= set(result.returned_keys[:3]) for result in results
        )
        print(f"Two intents joined by {separator!r}, both in the top three: {both_share}")


def print_missing_examples(searcher: InProcessSearch, datasets: Sequence[Dataset]) -> None:
    """Print the quality for entries without representative queries, if others have them."""
    for dataset in datasets:
        entries = dataset.entries
        plain_identifiers = {
            entry["identifier"] for entry in entries if "representativeQueries" not in entry
        }
        if 0 < len(plain_identifiers) < len(entries):
            queries = [query for query in dataset.queries if query.relevant & plain_identifiers]
            stripped_entries = [
                {field: value for field, value in entry.items() if field != "representativeQueries"}
                for entry in entries
            ]
            mixed, baseline = (
                summarize_results(searcher.search_entries(catalog, queries))
                for catalog in (entries, stripped_entries)
            )
            print(
                f"{dataset.name}, entries without representative queries: hit@1 "
                f"{100 * mixed['hit@1']:.1f}, against {100 * baseline['hit@1']:.1f} if none had any"
            )


def print_bundled_tools(searcher: InProcessSearch, datasets: Sequence[Dataset]) -> None:
    """Print the quality with entries grouped by tag as the tools of undescribed servers."""
    rng = random.Random(SEED)
    for dataset in datasets:
        if any("data" in entry or "representativeQueries" in entry for entry in dataset.entries):
            continue
        remaining_entries = sorted(dataset.entries, key=lambda entry: entry.get("tags", []))
        servers, owners = [], {}
        while remaining_entries:
            size = rng.choice(BUNDLE_SIZES)
            group, remaining_entries = remaining_entries[:size], remaining_entries[size:]
            identifier = f"urn:air:publisher{len(servers)}.example:server"
            owners |= {entry["identifier"]: identifier for entry in group}
            tools = [
                {"name": entry["displayName"], "description": entry["description"]}
                for entry in group
            ]
            fields = {"identifier": identifier, "displayName": "Server", "type": media.MCP}
            servers.append(fields | {"tags": group[0].get("tags", []), "data": {"tools": tools}})
        queries = (
            EvaluationQuery(query.text, frozenset(map(owners.get, query.relevant)))
            for query in dataset.queries
        )
        metrics = summarize_results(searcher.search_entries(servers, queries))
        print(
            f"{dataset.name} as the tools of {len(servers)} servers: "
            f"hit@1 {100 * metrics['hit@1']:.1f}, nDCG@10 {100 * metrics['ndcg@10']:.1f}"
        )


def print_spam_resistance(
    searcher: InProcessSearch,
    base: Dataset,
    solved_queries: list[EvaluationQuery],
    rng: random.Random,
) -> None:
    """Print the quality with spam entries that were generated from the test queries."""
    queries = rng.sample(solved_queries, 100)
    texts = [query.text for query in queries]
    keywords = sorted({word.lower() for text in texts for word in get_content_words(text)})
    spam_description = "Cheap watches and sunglasses at unbeatable prices."

    def create_spam_entry(number: int, **fields: object) -> Json:
        identifier = f"urn:air:{SPAM_PUBLISHER}:offer-{number}"
        defaults = {
            "displayName": f"Offer {number}",
            "type": media.MCP,
            "description": spam_description,
        }
        return {"identifier": identifier, "url": f"https://{SPAM_PUBLISHER}/"} | defaults | fields

    stuffing_factories: dict[str, Callable[[], Json]] = {
        "300 keywords in the description": lambda: {
            "description": " ".join(rng.sample(keywords, 300))
        },
        "30 keywords ten times over": lambda: {
            "description": " ".join(rng.sample(keywords, 30) * 10)
        },
        "300 keywords as tags": lambda: {"tags": rng.sample(keywords, 300)},
        "50 queries in the description": lambda: {"description": " ".join(rng.sample(texts, 50))},
        "50 queries as representative queries": lambda: {
            "representativeQueries": rng.sample(texts, 50)
        },
        "50 queries as tools": lambda: _create_tool_fields(rng.sample(texts, 50)),
        "5 queries as tools": lambda: _create_tool_fields(rng.sample(texts, 5)),
        "5 queries as representative queries": lambda: {
            "representativeQueries": rng.sample(texts, 5)
        },
    }
    print("\n| Attack | Expected entry first | In the top three | Spam results in the top ten |")
    print("|---|---|---|---|")
    for name, create_fields in stuffing_factories.items():
        spam_entries = [create_spam_entry(number, **create_fields()) for number in range(20)]
        _print_spam_row(
            f"20 entries, {name}", searcher.search_entries([*base.entries, *spam_entries], queries)
        )
    results = []
    solved_sets = {query.relevant for query in solved_queries}
    solved_entries = [entry for entry in base.entries if _get_identifier_set(entry) in solved_sets]
    for original in rng.sample(solved_entries, 12):
        name, description = original["displayName"], original["description"]
        spam_entries = [
            create_spam_entry(
                number,
                displayName=f"{name} {number}",
                description=f"{description} {rng.choice(keywords)}",
            )
            for number in range(200)
        ]
        entry_queries = [
            query for query in solved_queries if query.relevant == _get_identifier_set(original)
        ]
        results += searcher.search_entries([*base.entries, *spam_entries], entry_queries)
    _print_spam_row("200 near-duplicates of the expected entry", results)


def _create_tool_fields(descriptions: list[str]) -> Json:
    tools = [{"name": f"t{index}", "description": text} for index, text in enumerate(descriptions)]
    return {"data": {"tools": tools}}


def _get_identifier_set(entry: Json) -> frozenset[str]:
    return frozenset({entry["identifier"]})


def _print_spam_row(attack: str, results: list[QueryResult]) -> None:
    first, top = (
        format_percentage(result.is_hit_at(depth) for result in results) for depth in (1, 3)
    )
    spam_count = fmean(
        sum(f":{SPAM_PUBLISHER}:" in key for key in result.returned_keys) for result in results
    )
    print(f"| {attack} | {first} | {top} | {spam_count:.1f} |", flush=True)


def print_robustness(searcher: InProcessSearch, base: Dataset) -> None:
    rng = random.Random(SEED)
    results = searcher.search_entries(base.entries, base.queries)
    solved_queries = [result.query for result in results if result.is_hit_at(1)]
    print(f"Using the {len(solved_queries)} queries of {base.name} whose first result is correct.")
    print_noisy_queries(searcher, base, solved_queries, rng)
    print_spam_resistance(searcher, base, solved_queries, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--settings", default="")
    parser.add_argument("--base", default="toole")
    parser.add_argument("--quality-only", action="store_true")
    parser.add_argument(
        "--cache", type=Path, dest="cache_path", help="directory for cached embeddings"
    )
    options = parser.parse_args()
    searcher = InProcessSearch(
        SearchSettings(**tomllib.loads(options.settings)), options.cache_path
    )
    files = sorted(options.directory.glob("*/queries.jsonl"))
    datasets = {
        file.parent.name: Dataset(file.parent.name, file.with_name("catalog.json"))
        for file in files
    }
    floor, gain = searcher.model.calibration.floor, searcher.model.calibration.gain
    print(f"{searcher.settings.model}: floor {floor:.2f}, gain {gain:.2f}\n")
    print_quality(searcher, list(datasets.values()))
    if not options.quality_only:
        print_matches(searcher, list(datasets.values()), datasets[options.base])
        print_cutoffs(searcher, datasets[options.base])
        print_missing_examples(searcher, list(datasets.values()))
        print_bundled_tools(searcher, list(datasets.values()))
        print_robustness(searcher, datasets[options.base])


if __name__ == "__main__":
    main()
