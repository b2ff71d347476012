"""Validates, rescores and filters the results of upstream registries.

An upstream's results are unverified claims. `read_upstream_results` does the work that callers
with equal access share, and `admit_upstream_results` applies the rules for one search.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from types import MappingProxyType
from typing import NamedTuple
from urllib.parse import urlsplit

from ardor.catalog.artifacts import extract_parts
from ardor.catalog.entry import Entry, RevocationTarget, get_lifecycle, get_revocation_targets
from ardor.catalog.filters import (
    FilterCondition,
    extract_field_values,
    get_field_name,
    get_lookups,
    has_lifecycle_condition,
    has_version_condition,
    is_filter_match,
)
from ardor.catalog.identifier import get_publisher_hosts, parse_identifier
from ardor.catalog.manifest import read_document
from ardor.catalog.serialization import Json
from ardor.catalog.versions import select_latest_entry, strip_resolved_version
from ardor.catalog.wire import Match
from ardor.client.responses import normalize_base_url
from ardor.config import Limits
from ardor.errors import FetchRefused, InvalidArgument
from ardor.net.addresses import DEFAULT_PORTS, get_url_host
from ardor.policy.screening import remove_flagged_manifests, screen_entry
from ardor.registry.replica.reader import EntrySelection, ExternalScorer, ScopedReader
from ardor.trust.identity import is_related_host, qualify_kid
from ardor.trust.schemes import get_contributed_claims, get_entry_claim
from ardor.trust.signatures import is_publisher_claim
from ardor.trust.verdict import CheckFailed, CheckIncomplete
from ardor.trust.verifier import Verifier

_PLAIN_URL_PATTERN = re.compile(r"https?://[\w.:\[\]-]{1,260}(/[\w.~%/-]{0,240})?", re.ASCII)
_POSSIBLE_CHECK_VALUES: dict[str, set[str]] = {
    "ardor.authority": {"upstream"},
    "ardor.signature": {"absent", "unverifiable"},
    "ardor.digest": {"absent", "unchecked"},
    "ardor.attestations": set(),
}
"""The values that an upstream result can have in each verification field."""
_MAX_COMPARED_VERSIONS = 100
"""An identifier with this many local versions accepts none from an upstream."""
_MAX_AUDITED_IDENTIFIERS = 10
"""Limit on the identifiers that an audit record lists for each exclusion reason."""


class UpstreamResult(NamedTuple):
    """An upstream's result, validated and scored locally. Callers with equal access share it."""

    entry: Json
    """The entry as it is served, with the local `ardor`, `score` and `source` members."""
    key: str
    publisher: str
    revocation_targets: set[RevocationTarget]
    exclusion_reason: str | None
    """Set if the result is excluded for every caller."""


class RankedUpstreamResult(NamedTuple):
    """An upstream result that is admitted for one search."""

    order: tuple[int, str, str]
    """The sort key: negated score, entry key and version. Page tokens store it as a cursor."""
    entry: Json


class UpstreamAdmission(NamedTuple):
    """The outcome of merging upstream results into one search."""

    results: Sequence[RankedUpstreamResult] = ()
    """Best first."""
    superseded_identifiers: Collection[str] = ()
    """The local entries that are omitted, because `results` has a later version."""
    exclusions: Mapping[str, Json] = MappingProxyType({})
    """The dropped results by reason, for the audit record."""


def can_match_upstream(conditions: list[FilterCondition]) -> bool:
    """Return False if `conditions` require a verification that only local entries can pass."""
    return all(
        any(lookup.texts & _POSSIBLE_CHECK_VALUES[name] for lookup in get_lookups(condition))
        for condition in conditions
        if (name := get_field_name(condition[0]).removesuffix(".*")) in _POSSIBLE_CHECK_VALUES
    )


def is_same_registry(url: str, other_url: str) -> bool:
    """Compare two registry URLs, ignoring scheme, default ports and a `/` or `/search` suffix."""
    return _parse_registry_location(url) == _parse_registry_location(other_url)


def _parse_registry_location(url: str) -> tuple[str, int | None, str]:
    components = urlsplit(normalize_base_url(url))
    port = None if components.port in DEFAULT_PORTS.values() else components.port
    return (components.hostname or "").removesuffix("."), port, components.path


def read_upstream_results(
    raw_results: list[Json],
    upstream_url: str,
    query_text: str,
    scorer: ExternalScorer,
    limits: Limits,
) -> tuple[list[UpstreamResult], int]:
    """Return the scored results, and the number of `raw_results` that are not valid entries.

    The upstream's `score` and `ardor` members are replaced. A result for which `scorer` returns
    no score is omitted.
    """
    entries = [
        entry
        for raw_result in raw_results
        for entry in read_document({"entries": [raw_result]}, upstream_url, limits).entries[:1]
    ]
    for entry in entries:
        entry.document = remove_flagged_manifests(entry.document)
    documents = [(entry.document, extract_parts(entry.document)) for entry in entries]
    hits = scorer(query_text, documents)
    results = [
        _build_result(
            entry,
            upstream_url,
            hit.score,
            hit.match,
            is_flagged=bool(screen_entry(document, parts)),
        )
        for entry, (document, parts), hit in zip(entries, documents, hits, strict=True)
        if hit
    ]
    return results, len(raw_results) - len(entries)


def _build_result(
    entry: Entry, upstream_url: str, score: int, match: Match, *, is_flagged: bool
) -> UpstreamResult:
    published, document = strip_resolved_version(entry.published), dict(entry.document)
    is_version_resolved = published is not entry.published and bool(document.pop("version", None))
    [verdict] = Verifier().verify_entries(
        [replace(entry, document=document, published=published)], None, {}, datetime.now(UTC)
    )
    annotations = {
        "authority": "upstream",
        "upstream": upstream_url,
        "match": match,
        "signature": "absent" if verdict.signature == "absent" else "unverifiable",
        "digest": "unchecked" if verdict.claimed_digest else "absent",
        "lifecycle": get_lifecycle(entry.document),
        **({"versionSource": "artifact"} if is_version_resolved else {}),
    }
    source = _parse_source_url(entry.published.get("source")) or upstream_url
    digests = [verdict.artifact_digest, verdict.claimed_digest]
    # The upstream's `ardor` member is used only as a further digest to match revocations against.
    if isinstance(claimed_annotations := entry.published.get("ardor"), dict):
        digests.append(claimed_annotations.get("artifactDigest"))
    targets = get_revocation_targets(
        entry.identifier,
        entry.version,
        [digest for digest in digests if isinstance(digest, str)],
        _extract_key_ids(entry),
    )
    targets |= {("upstream", normalize_base_url(url), "") for url in (upstream_url, source)}
    exclusion_reason = "screening" if is_flagged else "trust" if verdict.failures else None
    served_entry = {**entry.document, "ardor": annotations, "score": score, "source": source}
    return UpstreamResult(served_entry, entry.key, entry.publisher, targets, exclusion_reason)


def _extract_key_ids(entry: Entry) -> Iterator[str]:
    """Yield the key IDs in the publisher's signatures. Thumbprints would require a key fetch."""
    for claim in filter(None, [get_entry_claim(entry), *get_contributed_claims(entry)]):
        if not is_publisher_claim(claim, entry.identifier):
            continue
        with suppress(CheckFailed, CheckIncomplete):
            yield qualify_kid(claim.signer, claim.parse().token.kid)


def _parse_source_url(value: object) -> str | None:
    """Return `value` only if it is a plain URL, because the `source` member is not screened."""
    if not (isinstance(value, str) and _PLAIN_URL_PATTERN.fullmatch(value)):
        return None
    try:
        normalize_base_url(value)
    except InvalidArgument:
        return None
    return value


def admit_upstream_results(
    results: list[UpstreamResult],
    conditions: list[FilterCondition],
    reader: ScopedReader,
    candidates: EntrySelection,
    local_url: str,
) -> UpstreamAdmission:
    """Return the `results` that the caller may see, after version selection with `candidates`.

    `candidates` are the local entries that satisfy `conditions`. `results` must be in the
    configured order of their upstreams, which decides between copies of one version. A `source`
    that claims to be this registry, at `local_url`, is replaced with the upstream's URL.
    """
    excluded_keys: dict[str, list[str]] = defaultdict(list)
    versions_by_key: dict[str, dict[str, Json]] = defaultdict(dict)
    for result in results:
        entry = {**result.entry, "ardor": dict(result.entry["ardor"])}
        if is_same_registry(entry["source"], local_url):
            entry["source"] = entry["ardor"]["upstream"]
        reason = (
            _get_trust_exclusion(result, reader)
            or _apply_policy(entry, reader)
            or _get_filter_exclusion(entry, conditions)
        )
        if not reason and entry.get("version", "") in versions_by_key.get(result.key, ()):
            reason = "duplicate"
        if reason:
            excluded_keys[f"upstream {reason}"].append(result.key)
        else:
            versions_by_key[result.key][entry.get("version", "")] = entry
    admitted: list[RankedUpstreamResult] = []
    superseded_identifiers = set()
    for key, versions in versions_by_key.items():
        entries = [*versions.values()]
        if not has_version_condition(conditions):
            local_entry = reader.find_selected_entry(candidates, key)
            latest = select_latest_entry([local_entry, *entries] if local_entry else entries)
            entries = [] if latest is local_entry else [latest]
            if local_entry and entries:
                superseded_identifiers.add(local_entry["identifier"])
        admitted += (
            RankedUpstreamResult((-entry["score"], key, entry.get("version", "")), entry)
            for entry in entries
        )
    exclusions = {
        reason: {"count": len(keys), "identifiers": keys[:_MAX_AUDITED_IDENTIFIERS]}
        for reason, keys in excluded_keys.items()
    }
    admitted.sort(key=lambda result: result.order)
    return UpstreamAdmission(admitted, superseded_identifiers, exclusions)


def _get_trust_exclusion(result: UpstreamResult, reader: ScopedReader) -> str | None:
    if result.exclusion_reason:
        return result.exclusion_reason
    if reader.is_revoked(result.revocation_targets):
        return "revocation"
    if reader.is_stored(result.key):
        return None if _can_join_local_versions(result, reader) else "duplicate"
    if reader.has_proven_catalog(result.publisher):
        return "authority"  # the publisher's proven catalog does not list this entry
    return "screening" if reader.is_lookalike_publisher(result.publisher) else None


def _can_join_local_versions(result: UpstreamResult, reader: ScopedReader) -> bool:
    """Return True if `result` may compete with the stored versions of its identifier.

    Anyone can claim a higher version, so the result must not evade a local decision or a
    signature, and its artifact must be on the publisher's domain or at a URL that is listed here.
    """
    version, url = result.entry.get("version"), result.entry.get("url")
    if not (version and url) or reader.is_restricted(result.key):
        return False
    local_entries = reader.list_versions(result.key, _MAX_COMPARED_VERSIONS)
    if len(local_entries) in (0, _MAX_COMPARED_VERSIONS) or any(
        entry.get("version") in (None, version)
        or entry["ardor"]["signature"] == "valid"
        or "inventory" in entry["ardor"]
        for entry in local_entries
    ):
        return False
    return any(entry.get("url") == url for entry in local_entries) or _is_publisher_url(url, result)


def _is_publisher_url(url: str, result: UpstreamResult) -> bool:
    """Return True if `url` is on the publisher's own domain, or on a subdomain of it."""
    try:
        host = get_url_host(url)
    except FetchRefused:
        return False
    identifier = parse_identifier(result.key)
    # For an account on a shared domain, the last host is the account's own.
    return is_related_host(host, identifier) and any(
        f".{host}".endswith(f".{domain}") for domain in get_publisher_hosts(identifier)[-1:]
    )


def _apply_policy(entry: Json, reader: ScopedReader) -> str | None:
    """Add the matching `confirm` rules to `entry`, and return the exclusion reason if denied."""
    decision = reader.policy.evaluate_entry(entry, reader.caller, reader.now)
    if decision.confirm:
        entry["ardor"]["confirm"] = [reason.rule for reason in decision.confirm]
    return f"policy:{decision.denied[0].rule}" if decision.denied else None


def _get_filter_exclusion(entry: Json, conditions: list[FilterCondition]) -> str | None:
    lifecycle = entry["ardor"]["lifecycle"]
    if lifecycle == "retired" or (
        lifecycle == "deprecated" and not has_lifecycle_condition(conditions)
    ):
        return "deprecation"
    if conditions and not is_filter_match(extract_field_values(entry), conditions):
        return "filter"
    return None
