"""`ardor eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ardor.catalog.serialization import Json
from ardor.cli.connection import connect_registry
from ardor.cli.options import ConfigOption, DataOption, JsonOption, OfflineOption, RegistryOption
from ardor.cli.terminal import ellipsize_text, print_json, print_line, print_table, print_warning
from ardor.errors import InvalidArgument
from ardor.evaluate import reports
from ardor.evaluate.datasets import read_catalog, read_queries
from ardor.evaluate.runner import (
    EvaluationRun,
    evaluate_catalog,
    evaluate_registry,
    find_catalog_gaps,
)
from ardor.settings import Settings, load_settings

_MAX_QUERY_LENGTH = 80
_METRIC_LABELS = {
    "hit@1": "hit@1",
    "hit@3": "hit@3",
    "ndcg@10": "nDCG@10",
    "mrr": "MRR",
    "recall@5": "recall@5",
    "zeroResultRate": "No results",
    "unanswerableZeroResultRate": "No results, rightly",
    "failedTrustShare": "Trust claims that fail",
}


def evaluate_queries(
    queries: Annotated[
        Path | None,
        typer.Argument(help="JSON Lines or CSV. Without it, representative queries are held out."),
    ] = None,
    catalog: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Search this manifest or built site, not a registry."),
    ] = None,
    registry: RegistryOption = None,
    minimums: Annotated[
        list[str] | None,
        typer.Option("--min", metavar="NAME=N", help="Fail below this, as in hit@1=0.8."),
    ] = None,
    maximums: Annotated[
        list[str] | None,
        typer.Option("--max", metavar="NAME=N", help="Fail above this, as in failedTrustShare=0."),
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Save this run.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with a saved run.")
    ] = None,
    max_drop: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Fail if a metric is this far below the baseline's."),
    ] = None,
    misses: Annotated[int, typer.Option(min=0, help="How many misses to list.")] = 10,
    verify: Annotated[bool, typer.Option(help="Verify the results' trust claims.")] = True,
    config: ConfigOption = None,
    data: DataOption = None,
    offline: OfflineOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure how well queries find their resources. Exits 1 if a threshold is not met."""
    try:
        thresholds = reports.Thresholds(minimums or (), maximums or (), max_drop)
    except InvalidArgument as error:
        raise typer.BadParameter(str(error)) from None
    if max_drop is not None and not baseline:
        raise typer.BadParameter("--max-drop requires --baseline")
    if "failedTrustShare" in thresholds.maximums and not verify:
        raise typer.BadParameter("--no-verify leaves failedTrustShare unmeasured")
    baseline_report = reports.read_baseline(baseline) if baseline else None
    reports.check_replaceable(save)
    settings = load_settings(config, offline=offline, data=data)
    run = _run_evaluation(queries, catalog, registry, settings)

    report = reports.build_report(run.results, misses) | run.notes
    if run.tool_results:
        report["tools"] = reports.build_tool_report(run.tool_results, misses)
    elif any(result.query.tools for result in run.results):
        print_warning("The registry has no tool search, so `tools` is not scored.")
    report |= run.verify_trust_claims(settings) if verify else {"failedTrustShare": None}
    if baseline_report:
        report["baseline"] = reports.compare_with_baseline(report, baseline_report)
    report["breaches"] = thresholds.find_breaches(report)
    if save:
        reports.save_run(report, save, baseline)
    if as_json:
        print_json(report)
    else:
        _print_report(report, misses)
    for breach in report["breaches"]:
        print_warning(breach, "red")
    raise typer.Exit(1 if report["breaches"] else 0)


def _run_evaluation(
    queries_file: Path | None, catalog_path: Path | None, registry: str | None, settings: Settings
) -> EvaluationRun:
    queries = read_queries(queries_file) if queries_file else []
    if not catalog_path:
        with connect_registry(registry, settings) as client:
            return evaluate_registry(client, queries, settings)
    catalog = read_catalog(catalog_path, settings.limits)
    for gap in find_catalog_gaps(catalog, queries):
        print_warning(gap)
    return evaluate_catalog(catalog, queries, settings)


def _print_report(report: Json, limit: int) -> None:
    print_line(
        f"{report['queries']:,} queries, of which {report['answerable']:,} are answerable", "bold"
    )
    change = report.get("baseline", {}).get("change", {})
    rows = [
        (label, f"{report[name]:.3f}", f"{change[name]:+.3f}" if name in change else "")
        for name, label in _METRIC_LABELS.items()
        if report.get(name) is not None
    ]
    print_table(("", "", ""), rows)
    print_line(
        "Latency: "
        + ", ".join(
            f"{percentile} {milliseconds:.1f} ms"
            for percentile, milliseconds in report["latencyMs"].items()
        )
    )
    _print_misses("Worst misses", report["misses"])
    if tools := report.get("tools"):
        metrics = [
            (label, f"{tools[name]:.3f}") for name, label in _METRIC_LABELS.items() if name in tools
        ]
        _print_section(f"Tool search, over {tools['queries']:,} queries", ("", ""), metrics)
        _print_misses("Worst tool misses", tools["misses"])
    _print_section(
        "Entries that their own queries do not bring into the top three",
        ("Entry", "Beaten by"),
        [
            (item["identifier"], " ".join(item["beatenBy"]) or "-")
            for item in report.get("unfindable", ())
        ],
    )
    if untested := report.get("withoutQueries"):
        print_line(f"Entries without representative queries, and so untested: {len(untested):,}")
    if trust := report.get("trust"):
        failed = [(item["identifier"], "; ".join(item["faults"])) for item in trust["failed"]]
        _print_section("Trust claims that fail", ("Entry", "Failed checks"), failed[:limit])
        if trust["unverifiable"]:
            print_line(
                f"Entries with a claim that could not be verified: {trust['unverifiable']:,}"
            )
    if baseline := report.get("baseline"):
        worse = [
            (item["before"], item["rank"] or "-", ellipsize_text(item["text"], _MAX_QUERY_LENGTH))
            for item in baseline["worse"]
        ]
        _print_section("Worse than the baseline", ("Was", "Is", "Query"), worse[:limit])
        summary = f"{len(baseline['better']):,} better, {len(worse):,} worse"
        print_line(
            f"Of the {baseline['sharedQueries']:,} queries that the baseline also has: {summary}."
        )


def _print_misses(title: str, misses: list[Json]) -> None:
    rows = [
        (
            item["rank"] or "-",
            ellipsize_text(item["text"], _MAX_QUERY_LENGTH),
            item["relevant"][0],
            item["beatenBy"] or "-",
        )
        for item in misses
    ]
    _print_section(title, ("Rank", "Query", "Expected", "Beaten by"), rows)


def _print_section(title: str, headings: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print_line("")
        print_line(title, "bold")
        print_table(headings, rows)
