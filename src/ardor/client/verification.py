"""Client-side verification of a search result against what its publisher serves.

- The entry is read from the manifest that the result names, and must match the served entry.
- Signatures and digests are verified on bytes that the client fetched.
- An artifact that the registry hosts is fetched from the registry, by its digest.
- The `ardor` member is recomputed. `RegistryClaims` handles the claims that cannot be verified.
- A third party never chooses a URL that is fetched with a credential or an address exemption.
"""

import asyncio
from collections.abc import Iterator, Mapping
from copy import deepcopy
from datetime import datetime
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

from cachetools import LRUCache
from msgspec.structs import replace

from ardor.catalog.attachments import ARTIFACTS_PATH
from ardor.catalog.display_names import has_derived_name, resolve_display_name
from ardor.catalog.entry import RESERVED_MEMBERS, Entry, get_lifecycle
from ardor.catalog.manifest import WELL_KNOWN_PATHS, Manifest, read_document, read_manifest
from ardor.catalog.serialization import Json, format_time, to_list, to_object
from ardor.catalog.versions import strip_resolved_version
from ardor.client.api import AsyncClient
from ardor.client.resource import GateRefusal, Report
from ardor.client.responses import Result
from ardor.config import Limits
from ardor.crawl.parsers import InvalidDocumentError, check_document
from ardor.errors import ArdorError, HostUnreachable, format_truncated
from ardor.net.addresses import get_origin, get_url_host
from ardor.net.fetcher import Credential, Fetcher, HttpResponse
from ardor.trust.claims import EvidenceDocuments, get_member, omit_third_party_manifests
from ardor.trust.identity import is_authoritative_for, is_related_host
from ardor.trust.jws import canonicalize_json
from ardor.trust.verdict import Check, CheckOutcome, Verdict
from ardor.trust.verifier import Verifier

MAX_DOCUMENTS = 64
"""The maximum number of keys, artifacts and attestations fetched for one result."""

_MAX_CONFIRMATION_RULES = 20
_MAX_RULE_NAME_LENGTH = 200
_FETCH_PRIORITY = ("artifact", "key", "attestation")
_LIFECYCLES_MOST_RESTRICTIVE_FIRST = ("retired", "deprecated", "testing", "stable")
_UNVERIFIABLE_AUTHORITIES = ("operator", "imported", "upstream", "unproven")
_DESCRIPTIVE_MEMBERS = frozenset(
    {"displayName", "description", "tags", "capabilities", "representativeQueries", "updatedAt"}
)
_NORMALIZATION_HINT = (
    "the registry may serve a normal form of what was signed; `ardor validate --strict` shows "
    "the publisher what a registry rewrites"
)

ManifestCache = LRUCache[str, tuple[bytes, Manifest]]
"""The content and the parsed form of recently fetched manifests, by URL."""


class RegistryClaims(NamedTuple):
    """The `ardor` member of a result, and the rules for how far it is trusted."""

    claims: Json
    from_home: bool
    """Whether it is from the home registry, the only one that the caller's operator runs."""

    @property
    def hosted_digest(self) -> str:
        """The digest of the artifact if the registry hosts it, or else an empty string."""
        is_hosted = self.claims.get("hosted") is True and not self.claims.get("manifest")
        return str(self.claims.get("artifactDigest", "")) if is_hosted else ""

    def get_operator_fields(self) -> Json:
        """Return the operator's overrides. Only the home registry's `inventory` is accepted."""
        names = ("successor", *(["inventory"] if self.from_home else []))
        return {name: self.claims[name] for name in names if name in self.claims}

    def resolve_lifecycle(self, entry: Entry) -> str:
        """Return the home registry's lifecycle if it states one.

        Otherwise, return the more restrictive of the claimed lifecycle and that of `entry`.
        """
        stages, claimed = _LIFECYCLES_MOST_RESTRICTIVE_FIRST, self.claims.get("lifecycle")
        is_override = self.from_home and claimed in stages
        candidates = [claimed] if is_override else [claimed, get_lifecycle(entry.document)]
        return next((stage for stage in stages if stage in candidates), "stable")

    def resolve_authority(self, verdict: Verdict) -> str:
        """Return the authority of an entry whose origin is not proven."""
        claimed = self.claims.get("authority")
        if claimed == "operator" and self.from_home:
            return "operator"
        if verdict.covers_entry:
            return "signed"
        if claimed not in _UNVERIFIABLE_AUTHORITIES:
            return "unproven" if claimed else "upstream"
        return claimed if self.from_home or claimed == "unproven" else "upstream"

    async def verify_origin(
        self, entry: Entry, manifest_url: str, fetcher: Fetcher, verifier: Verifier
    ) -> bool:
        """Return whether `entry` is reachable from the well-known paths of its publisher's domain.

        `manifest_url` is the URL after redirects. A file that is only stored on that domain is
        not proof of origin.
        """
        if self.claims.get("authority") != "origin" or not entry.publisher:
            return False
        url = urlsplit(manifest_url)
        host = url.hostname or ""
        is_publisher_host = url.scheme == "https" and is_authoritative_for(host, entry.identifier)
        well_known_urls = (get_origin(manifest_url) + path for path in WELL_KNOWN_PATHS)
        if is_publisher_host and str(self.claims["manifest"]) in well_known_urls:
            return True
        from ardor.client.discovery import crawl_published_entries

        for domain in dict.fromkeys([entry.publisher, *([host] if is_publisher_host else [])]):
            try:
                copies = await crawl_published_entries(domain, fetcher, verifier)
            except ArdorError:
                continue
            if any(
                copy.authority == "origin" and copy.document == entry.document for copy in copies
            ):
                return True
        return False

    def iter_confirmation_reasons(self, verdict: Verdict) -> Iterator[str]:
        """Yield the reasons why use of the resource requires confirmation."""
        for rule in to_list(self.claims.get("confirm"))[:_MAX_CONFIRMATION_RULES]:
            yield f"the registry's rule {str(rule)[:_MAX_RULE_NAME_LENGTH]} requires it"
        indexed_digest = self.claims.get("artifactDigest")
        if indexed_digest and indexed_digest != verdict.artifact_digest:
            yield "the artifact has changed since the registry read it"


class ResultVerifier:
    """The verification of one result. An instance is used once."""

    def __init__(
        self,
        home: AsyncClient,
        result: Result,
        verifier: Verifier,
        limits: Limits,
        credentials: Mapping[str, Credential],
        manifests: ManifestCache,
    ) -> None:
        self._registry = home.get_peer(result.registry or home.url)
        self._from_home = self._registry is home
        self._result, self._verifier, self._limits = result, verifier, limits
        self._credentials, self._manifests = credentials, manifests
        self._manifest_origins: set[str] = set()
        """The origins of the manifest's URL and of each redirect from it."""
        self._fetch_errors: dict[str, str] = {}

    async def verify_result(self, now: datetime) -> Report:
        """Verify the result at time `now`. Raises `GateRefusal` unless every check passes."""
        result = await self._fetch_complete_result()
        claims = RegistryClaims(to_object(result.get("ardor")), self._from_home)
        digest = claims.hosted_digest
        if digest and str(result.get("url")).endswith(f"{ARTIFACTS_PATH}/{digest}"):
            result = result | {"url": digest}  # as it was submitted, and possibly signed
        served = self._parse_served_entry(result)
        entry, manifest, manifest_url = served, None, claims.claims.get("manifest")
        if manifest_url:
            entry, manifest, manifest_url = await self._fetch_published(served, str(manifest_url))
        evidence = await self._fetch_evidence(entry, manifest, claims)
        content = self._get_artifact_content(entry, evidence)
        (verdict,) = self._verifier.verify_entries([entry], manifest, evidence, now)
        if claims.claims and not manifest:
            verdict = adjust_for_normalization(verdict)
        self._check_verdict(verdict)
        if verdict.digest == "absent" and "url" in entry.document:
            self._check_artifact_format(entry, content)
        checks = list(verdict.checks)
        if manifest:
            self._compare_entries(served, entry, verdict, claims)
            checks.insert(0, Check("entry", "passed", f"as published at {manifest_url}"))
        if (lifecycle := claims.resolve_lifecycle(entry)) == "retired":
            self._raise_refusal("lifecycle", "failed", "the entry is `retired`; use another one")
        is_origin = manifest_url and await claims.verify_origin(
            entry, manifest_url, self._registry.fetcher, self._verifier
        )
        ardor = {
            **claims.get_operator_fields(),
            "lifecycle": lifecycle,
            "authority": "origin" if is_origin else claims.resolve_authority(verdict),
            "manifest": manifest_url or "",
            "checkedAt": format_time(now),
            **verdict.to_summary(),
        }
        document = {**deepcopy(entry.document), "ardor": ardor}  # The original is cached.
        document["displayName"] = resolve_display_name(entry, evidence.get(document.get("url", "")))
        confirmations = tuple(claims.iter_confirmation_reasons(verdict))
        return Report(self._result, document, content, verdict, tuple(checks), confirmations)

    def _raise_refusal(self, name: str, outcome: CheckOutcome, detail: str) -> NoReturn:
        raise GateRefusal(self._result.identifier, [Check(name, outcome, detail)])

    async def _fetch_complete_result(self) -> Json:
        """Return the result's entry, looking it up if it lacks a type or an artifact."""
        result = self._result
        if result.type and (result.entry.get("url") or "data" in result.entry):
            return result.entry
        try:
            return await self._registry.lookup(result.identifier, result.version)
        except ArdorError as error:
            self._raise_refusal("entry", "incomplete", str(error))

    def _parse_served_entry(self, result: Json) -> Entry:
        manifest = read_served_entry(result, self._limits)
        if not manifest.entries:
            self._raise_refusal("entry", "failed", manifest.errors[0].message)
        return manifest.entries[0]

    async def _fetch_published(self, served: Entry, url: str) -> tuple[Entry, Manifest, str]:
        """Return the published entry, its manifest, and the manifest's URL after redirects."""
        try:
            response = await self._fetch_document(
                url, self._limits.manifest_bytes, is_trusted=self._is_trusted_manifest_url(url)
            )
        except ArdorError as error:
            detail = f"its manifest {url} cannot be fetched: {error}"
            self._raise_refusal("entry", "incomplete", detail)
        self._manifest_origins = set(map(get_origin, (*response.redirects, response.url)))
        manifest = await self._parse_manifest(response)
        if not manifest.is_readable:
            detail = f"its manifest {url} cannot be read: {manifest.errors[0].message}"
            self._raise_refusal("entry", "incomplete", detail)
        for entry in manifest.entries:
            if (entry.key, entry.version) == (served.key, served.version):
                return entry, manifest, response.url
        self._raise_refusal("entry", "failed", f"its manifest {url} does not list it")

    async def _parse_manifest(self, response: HttpResponse) -> Manifest:
        """Parse a fetched manifest, unless the cache has one with the same URL and content."""
        cached = self._manifests.get(response.url)
        if cached and cached[0] == response.content:
            return cached[1]
        manifest = await asyncio.to_thread(
            read_manifest, response.content, response.url, self._limits
        )
        self._manifests[response.url] = (response.content, manifest)
        return manifest

    def _is_trusted_manifest_url(self, url: str) -> bool:
        """Trust a referred registry only for URLs on its origin and for well-known paths."""
        origin = get_origin(url)
        is_same_origin = origin == get_origin(self._registry.url)
        return self._from_home or is_same_origin or url.removeprefix(origin) in WELL_KNOWN_PATHS

    def _is_trusted_evidence_url(self, url: str, entry: Entry, claims: RegistryClaims) -> bool:
        """Return whether `entry`, which names `url`, was itself published by that origin."""
        if self._manifest_origins:
            return self._manifest_origins == {get_origin(url)}
        # A submission also has operator authority, so the URL must be on its publisher's domain.
        is_from_operator = self._from_home and claims.claims.get("authority") == "operator"
        host, identifier = get_url_host(url), entry.identifier
        is_subdomain = host.endswith(f".{entry.publisher}") and is_related_host(host, identifier)
        return is_from_operator and (is_subdomain or is_authoritative_for(host, identifier))

    async def _fetch_document(
        self, url: str, max_bytes: int, accept: str = "*/*", *, is_trusted: bool
    ) -> HttpResponse:
        """Fetch `url`, with its origin's credential only if `is_trusted`."""
        credential = self._credentials.get(get_origin(url))
        has_exemption = is_trusted or not self._manifest_origins
        response = await self._registry.fetcher.fetch_url(
            url,
            max_bytes=max_bytes,
            headers={"Accept": accept},
            credential=credential if is_trusted else None,
            user_supplied_url=self._registry.user_supplied_url if has_exemption else None,
        )
        if response.status != 200:
            message = f"the response has status {response.status}"
            if credential and not is_trusted:
                message += "; a third party named this URL, so no credential was sent"
            raise HostUnreachable(message)
        return response

    async def _fetch_evidence(
        self, entry: Entry, manifest: Manifest | None, claims: RegistryClaims
    ) -> dict[str, bytes]:
        """Return the artifact, keys and attestations that could be fetched, by URL."""
        evidence: dict[str, bytes] = {}
        is_header_safe = entry.type.isascii() and entry.type.isprintable()

        async def fetch_url(url: str) -> None:
            is_artifact = url == entry.document.get("url")
            accept = f"{entry.type}, */*;q=0.5" if is_artifact and is_header_safe else "*/*"
            try:
                if is_artifact and claims.hosted_digest:
                    evidence[url] = await self._registry.fetch_artifact(claims.hosted_digest)
                    return
                is_trusted = self._is_trusted_evidence_url(url, entry, claims)
                response = await self._fetch_document(
                    url, self._limits.artifact_bytes, accept, is_trusted=is_trusted
                )
                evidence[url] = response.content
            except ArdorError as error:
                self._fetch_errors[url] = str(error)

        documents = sorted(
            self._verifier.list_required_documents(entry, manifest),
            key=lambda document: _FETCH_PRIORITY.index(document.kind),
        )
        urls = list(dict.fromkeys(document.url for document in documents))
        await asyncio.gather(*map(fetch_url, urls[:MAX_DOCUMENTS]))
        card_key_urls = self._verifier.list_card_key_urls(entry, EvidenceDocuments(evidence))
        await asyncio.gather(*(fetch_url(url) for url in card_key_urls if url not in evidence))
        return evidence

    def _get_artifact_content(self, entry: Entry, evidence: dict[str, bytes]) -> bytes:
        url = entry.document.get("url")
        if url and (linked := EvidenceDocuments(evidence).get_content(url)):
            return linked.raw
        data = get_member(entry, "data")
        content = (
            None if url else data.encode() if isinstance(data, str) else canonicalize_json(data)
        )
        if content is None:
            cause = self._fetch_errors.get(url or "", "it is malformed, or has no canonical form")
            location = format_truncated(url) if url else "`data`"
            self._raise_refusal("artifact", "incomplete", f"{location}: {cause}")
        return content

    def _check_artifact_format(self, entry: Entry, content: bytes) -> None:
        """Refuse an error page, which could be mistaken for an artifact that has no digest."""
        try:
            check_document(content, entry.type)
        except InvalidDocumentError as error:
            self._raise_refusal("artifact", "incomplete", str(error))

    def _check_verdict(self, verdict: Verdict) -> None:
        """Refuse failed checks, and also the incomplete checks that a registry tolerates."""
        blocking = [check for check in verdict.checks if check.is_blocking]
        if any(check.outcome == "incomplete" for check in blocking):
            blocking += (
                Check(url, "incomplete", cause) for url, cause in self._fetch_errors.items()
            )
        if blocking:
            raise GateRefusal(self._result.identifier, blocking)
        if verdict.signature not in ("valid", "absent"):
            self._raise_refusal("signature", "incomplete", f"it is {verdict.signature}")
        if verdict.digest not in ("matches", "absent"):
            self._raise_refusal("digest", "incomplete", f"it is {verdict.digest}")

    def _compare_entries(
        self, served: Entry, published: Entry, verdict: Verdict, claims: RegistryClaims
    ) -> None:
        """Refuse any difference, except in the descriptive members of an unsigned entry.

        Third parties' trust manifests and a derived display name may always differ.
        """
        expected, actual = (
            omit_third_party_manifests(entry.document, entry) for entry in (published, served)
        )
        ignored = frozenset() if verdict.signature == "valid" else _DESCRIPTIVE_MEMBERS
        if has_derived_name(published):
            ignored |= {"displayName"}
        names = (expected.keys() | actual.keys()) - ignored
        if changed := sorted(name for name in names if expected.get(name) != actual.get(name)):
            detail = f"the served and published entries differ in {', '.join(changed)}"
            self._raise_refusal("entry", "failed", detail)
        if claims.claims.get("signature") == "valid" and verdict.signature != "valid":
            detail = "the registry verified a signature, but the published entry has none"
            self._raise_refusal("signature", "failed", detail)


def read_served_entry(result: Json, limits: Limits) -> Manifest:
    """Return a manifest that holds only `result`, without the members that a registry adds."""
    members = strip_resolved_version(result).items()
    entry = {name: value for name, value in members if name not in RESERVED_MEMBERS}
    return read_document({"entries": [entry]}, limits=limits)


def adjust_for_normalization(verdict: Verdict) -> Verdict:
    """Downgrade a content mismatch in `verdict` from failed to incomplete.

    A signature covers the published entry, so a mismatch with a registry's normal form proves
    nothing. Other failures, such as an expiry, an unlisted key or a wrong digest, are kept.
    """

    def downgrade_check(check: Check) -> Check:
        if check.code == "content_mismatch":
            return Check(check.name, "incomplete", f"{check.detail} ({_NORMALIZATION_HINT})")
        return check

    adjusted = replace(verdict, checks=tuple(map(downgrade_check, verdict.checks)))
    if adjusted == verdict or adjusted.failures:
        return adjusted
    return replace(adjusted, signature="unverifiable")
