"""Evaluation of a registry or a local catalog, and verification of the results' trust claims.

Without queries, the evaluation is a hold-out test of the entries' representative queries.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from ardor.catalog.entry import Entry
from ardor.catalog.manifest import Manifest, read_document, read_manifest
from ardor.catalog.serialization import Json, get_first_text, to_object
from ardor.catalog.versions import strip_resolved_version
from ardor.client import Client
from ardor.client.errors import RouteNotFound, Unsupported
from ardor.client.responses import get_identifier_key
from ardor.client.verification import MAX_DOCUMENTS, adjust_for_normalization, read_served_entry
from ardor.errors import FetchError, InvalidArgument
from ardor.evaluate.datasets import EvaluationQuery, LocalCatalog
from ardor.evaluate.metrics import (
    QueryResult,
    create_search_function,
    create_tool_search_function,
    run_queries,
    run_tool_queries,
)
from ardor.extras import require_extra
from ardor.net.fetcher import Fetcher
from ardor.settings import Settings
from ardor.trust.claims import TRUST_MEMBERS
from ardor.trust.verdict import Verdict
from ardor.trust.verifier import Verifier

MAX_CONCURRENT_FETCHES = 8
_MAX_REPORTED_ERRORS = 10


@dataclass(frozen=True)
class EvaluationRun:
    """Query results, and the catalog or registry that returned them."""

    results: list[QueryResult]
    notes: Json = field(default_factory=dict)
    """The report members that a hold-out test adds."""
    catalog: LocalCatalog | None = None
    registry: str | None = None
    tool_results: Sequence[QueryResult] = ()
    """The results of the queries that name tools."""

    def verify_trust_claims(self, settings: Settings) -> Json:
        """Verify the returned entries, and return the report's trust members."""
        results = (result for query_result in self.results for result in query_result.results)
        trust = asyncio.run(
            check_claims(results, settings, registry=self.registry, catalog=self.catalog)
        )
        claim_count = trust["entriesWithClaims"]
        failed_share = round(len(trust["failed"]) / claim_count, 6) if claim_count else None
        return {"failedTrustShare": failed_share, "trust": trust}


def evaluate_registry(
    client: Client, queries: Sequence[EvaluationQuery], settings: Settings
) -> EvaluationRun:
    """Run `queries` against the registry of `client`, or a hold-out test if there are none."""
    if queries:
        results, tool_results = run_queries(create_search_function(client), queries), []
        with suppress(RouteNotFound, Unsupported):  # tool search is an Ardor extension
            tool_results = run_tool_queries(create_tool_search_function(client), queries)
        return EvaluationRun(results, registry=client.url, tool_results=tool_results)
    # A query cannot be removed from a remote index, so rank a local copy of the entries.
    manifest = read_document({"entries": list(client.list_all())}, limits=settings.limits)
    return replace(
        evaluate_catalog(LocalCatalog(manifest, {}), (), settings),
        catalog=None,
        registry=client.url,
    )


def evaluate_catalog(
    catalog: LocalCatalog, queries: Sequence[EvaluationQuery], settings: Settings
) -> EvaluationRun:
    """Run `queries` against `catalog` in this process, or a hold-out test if there are none.

    Requires the `server` extra. Raises `InvalidArgument` if there is nothing to run.
    """
    require_extra("server", "ranking a catalog locally")
    from ardor.evaluate.local import LocalSearch, find_unretrievable_entries
    from ardor.search.embedding.model import load_model

    entries = catalog.manifest.entries
    if not (queries or any("representativeQueries" in entry.document for entry in entries)):
        raise InvalidArgument("no entry has representative queries; name a file of queries")
    with closing(load_model(settings.search, settings.fetch)) as model:
        query_texts = [query.text for query in queries] or [
            text for entry in entries for text in entry.document.get("representativeQueries", ())
        ]
        local_search = LocalSearch(catalog, model, settings.search, query_texts)
        if queries:
            return EvaluationRun(
                run_queries(local_search.search_entries, queries),
                catalog=catalog,
                tool_results=run_tool_queries(local_search.search_tools, queries),
            )
        query_results = list(local_search.run_holdout_queries())
        notes = {
            "unfindable": find_unretrievable_entries(query_results),
            "withoutQueries": local_search.list_untested_entries(),
        }
        return EvaluationRun(query_results, notes, catalog)


def find_catalog_gaps(catalog: LocalCatalog, queries: Sequence[EvaluationQuery]) -> Iterator[str]:
    """Yield warnings about invalid entries, and relevant identifiers that `catalog` lacks."""
    for finding in catalog.manifest.errors[:_MAX_REPORTED_ERRORS]:
        yield f"left out: {finding}"
    known = {entry.key for entry in catalog.manifest.entries}
    if unknown := sorted({key for query in queries for key in query.relevant} - known):
        yield f"{len(unknown)} relevant identifiers are not in the catalog, such as {unknown[0]}"


async def check_claims(
    results: Iterable[Json],
    settings: Settings,
    *,
    registry: str | None = None,
    catalog: LocalCatalog | None = None,
) -> Json:
    """Verify each distinct entry in `results` that makes a trust claim, and return a summary.

    Pass the `registry` URL or the `catalog` that the results came from.
    """
    distinct = {_get_result_key(result): result for result in results}
    async with Fetcher(settings.fetch) as fetcher:
        verifier = _ClaimVerifier(fetcher, settings, registry, catalog)
        verdicts = await asyncio.gather(*map(verifier.verify_result, distinct.values()))
    checked = [
        (key, verdict) for (key, _), verdict in zip(distinct, verdicts, strict=True) if verdict
    ]
    failed = [
        {"identifier": key, "faults": _list_failures(verdict)}
        for key, verdict in checked
        if _list_failures(verdict)
    ]
    return {
        "entriesWithClaims": len(checked),
        "unverifiable": sum(
            _is_unverifiable(verdict) and not _list_failures(verdict) for _, verdict in checked
        ),
        "failed": failed,
    }


class _ClaimVerifier:
    """Verifies many results, and fetches each URL at most once."""

    def __init__(
        self,
        fetcher: Fetcher,
        settings: Settings,
        registry: str | None,
        catalog: LocalCatalog | None,
    ) -> None:
        self._fetcher, self._registry_url, self._catalog = fetcher, registry, catalog
        self._verifier, self._limits = Verifier(settings.trust), settings.limits
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_FETCHES)
        self._fetches: dict[str, asyncio.Task[bytes | None]] = {}
        self._entries_by_manifest_url = {"": _index_entries(catalog.manifest) if catalog else {}}

    async def verify_result(self, result: Json) -> Verdict | None:
        if TRUST_MEMBERS.isdisjoint(result):
            return None
        published = await self._fetch_published_entry(result)
        if not (parsed := published or self._parse_served_entry(result)):
            return None
        entry, manifest = parsed
        local_artifacts = self._catalog.artifacts if self._catalog else {}
        evidence = {}
        for url, _ in self._verifier.list_required_documents(entry, manifest)[:MAX_DOCUMENTS]:
            content = local_artifacts.get(url) or await self._fetch_cached(
                url, self._limits.artifact_bytes
            )
            if content is not None:
                evidence[url] = content
        (verdict,) = self._verifier.verify_entries([entry], manifest, evidence, datetime.now(UTC))
        return adjust_for_normalization(verdict) if "ardor" in result and not published else verdict

    async def _fetch_published_entry(self, result: Json) -> tuple[Entry, Manifest] | None:
        """Return the entry from its manifest if possible: signatures cover the published form."""
        url = get_first_text(to_object(result.get("ardor")).get("manifest"))
        if url:
            content = await self._fetch_cached(url, self._limits.manifest_bytes)
            if url not in self._entries_by_manifest_url:
                self._entries_by_manifest_url[url] = _index_entries(
                    read_manifest(content or b"", url, self._limits)
                )
        return self._entries_by_manifest_url[url].get(_get_result_key(result))

    def _parse_served_entry(self, result: Json) -> tuple[Entry, Manifest] | None:
        manifest = read_served_entry(result, self._limits)
        return (manifest.entries[0], manifest) if manifest.entries else None

    async def _fetch_cached(self, url: str, max_bytes: int) -> bytes | None:
        if url not in self._fetches:
            self._fetches[url] = asyncio.create_task(self._fetch_content(url, max_bytes))
        return await self._fetches[url]

    async def _fetch_content(self, url: str, max_bytes: int) -> bytes | None:
        async with self._semaphore:
            with suppress(FetchError):
                response = await self._fetcher.fetch_url(
                    url, max_bytes=max_bytes, user_supplied_url=self._registry_url
                )
                return response.content if response.status == 200 else None
        return None


def _get_result_key(result: Json) -> tuple[str, str]:
    version = strip_resolved_version(result).get("version", "")
    return get_identifier_key(result["identifier"]), str(version)


def _index_entries(manifest: Manifest) -> dict[tuple[str, str], tuple[Entry, Manifest]]:
    return {(entry.key, entry.version): (entry, manifest) for entry in manifest.entries}


def _list_failures(verdict: Verdict) -> list[str]:
    failed = (
        attestation
        for attestation in verdict.attestations
        if attestation.status in ("failed", "expired")
    )
    return [
        *verdict.failures,
        *(f"attestation {attestation.type}: {attestation.detail}" for attestation in failed),
    ]


def _is_unverifiable(verdict: Verdict) -> bool:
    return any(check.outcome == "incomplete" for check in verdict.checks) or any(
        attestation.status != "issuer verified" for attestation in verdict.attestations
    )
