"""Compares tool search with FastMCP's, on each set whose queries name tools.

python -m benchmarks.tools SETS_DIRECTORY
"""

import argparse
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ardor.catalog.artifacts import summarize_artifact
from ardor.config import DEFAULT_LIMITS
from ardor.evaluate.datasets import EvaluationQuery, LocalCatalog, read_catalog, read_queries
from ardor.evaluate.metrics import (
    RESULT_DEPTH,
    QueryResult,
    run_tool_queries,
    summarize_tool_results,
)
from ardor.evaluate.runner import evaluate_catalog
from ardor.settings import Settings
from benchmarks.contenders import BENCHMARKS_DIRECTORY, install_peer

FASTMCP_VERSION = "4.2.12"
METRICS = ("hit@1", "recall@5", "ndcg@10")


def run_fastmcp(catalog: LocalCatalog, queries: Sequence[EvaluationQuery]) -> list[QueryResult]:
    tools = [
        (entry.key, tool)
        for entry in catalog.manifest.entries
        for tool in summarize_artifact(entry.document).tools
    ]
    texts = [query.text for query in queries]
    definitions = [
        {"name": tool.name, "description": tool.description, "inputSchema": tool.input_schema}
        for _, tool in tools
    ]
    python = install_peer("fastmcp-search", [f"fastmcp=={FASTMCP_VERSION}"])
    output = subprocess.check_output(
        [python, "-P", BENCHMARKS_DIRECTORY / "fastmcp_search.py"],
        input=json.dumps({"tools": definitions, "queries": texts, "depth": RESULT_DEPTH}).encode(),
    )
    rankings = dict(zip(texts, json.loads(output), strict=True))
    labels = [(key, tool.name) for key, tool in tools]
    return run_tool_queries(
        lambda query: [labels[index] for index in rankings[query.text]], queries
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    print(f"| Set | Search | {' | '.join(METRICS)} |\n|---|---|---|---|---|")
    for file in sorted(parser.parse_args().directory.glob("*/queries.jsonl")):
        if not (queries := [query for query in read_queries(file) if query.tools]):
            continue
        catalog = read_catalog(file.with_name("catalog.json"), DEFAULT_LIMITS)
        for name, results in (
            ("Ardor", evaluate_catalog(catalog, queries, Settings()).tool_results),
            (f"FastMCP {FASTMCP_VERSION}", run_fastmcp(catalog, queries)),
        ):
            summary = summarize_tool_results(results)
            cells = " | ".join(f"{100 * summary[metric]:.1f}" for metric in METRICS)
            print(f"| {file.parent.name} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
