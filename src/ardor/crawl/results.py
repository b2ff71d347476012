"""The result types of a crawl. Names passed to `field` are part of the storage format."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.findings import Finding
from ardor.catalog.serialization import Json
from ardor.catalog.tools import Tool
from ardor.trust.identity import AUTHORITY_PRECEDENCE, Authority
from ardor.trust.verdict import Verdict

FetchOutcome = Literal["fetched", "unchanged", "kept", "absent", "refused", "failed"]


class CrawledEntry(Struct, frozen=True, omit_defaults=True):
    """One source's verified copy of an entry. An unchanged entry yields an equal value."""

    key: str = field(name="key")
    version: str = field(name="version")
    document: Json = field(name="document")
    authority: Authority = field(name="authority")
    verdict: Verdict = field(name="verdict", default=Verdict())
    host: Json | None = field(name="host", default=None)
    members: tuple[tuple[str, str], ...] = field(name="members", default=())
    parts: tuple[ArtifactPart, ...] = field(name="parts", default=())
    manifest: str = field(name="manifest", default="")
    """The URL of the manifest that lists it; empty if local, or if the URL holds a secret."""
    rank: tuple[int, int] = field(name="rank", default=(0, 0))
    """Its depth in links and inline catalogs, then 0 for `ard.json` or 1. Lower is preferred."""
    route_id: str = field(name="route_id", default="")
    """The key of its manifest in `CrawlResult.routes`."""
    is_hosted: bool = field(name="hosted", default=False)
    """True if the registry serves its artifact, which is a local file or an attachment."""
    artifact_version: str = field(name="artifact_version", default="")
    """The version that its artifact declares, if the entry itself has none."""
    tools: tuple[Tool, ...] | None = field(name="tools", default=None)
    """The tools that the last of `parts` describe. None if there are no parts, or if the record
    was stored under schema 0001."""

    @property
    def resolved_version(self) -> str:
        """The version that is served, ordered and filtered on (ARD section 4.6)."""
        return self.version or self.artifact_version

    @property
    def artifact_description(self) -> str:
        """The description in its artifact, if the entry itself has none."""
        has_summary_part = self.tools is not None and len(self.parts) > len(self.tools)
        is_fallback = has_summary_part and not self.document.get("description")
        return self.parts[0].description if is_fallback else ""

    @property
    def precedence(self) -> tuple[int, float, tuple[int, int]]:
        """The sort key among copies of one entry; see `compute_precedence`."""
        return compute_precedence(self.authority, self.rank, self.verdict.signed_at)


def compute_precedence(
    authority: Authority, rank: tuple[int, int], signed_at: datetime | None = None
) -> tuple[int, float, tuple[int, int]]:
    """Return the sort key for copies of one entry. The lowest key takes precedence.

    Copies are ordered by `authority`, then by `rank`. A `signed` copy may be a replay, so among
    those the newest `signed_at` is preferred before `rank` is compared.
    """
    signature_age = -signed_at.timestamp() if signed_at and authority == "signed" else 0
    return AUTHORITY_PRECEDENCE[authority], signature_age, rank


class ManifestRoute(Struct, frozen=True):
    """How a source reached a manifest. See `ardor.crawl.manifest_routes`."""

    locations: tuple[str, ...] = field(name="locations")
    """The locations of each manifest and redirect on the way, in order, ending with its own."""
    covered: tuple[str, ...] = field(name="covered")
    """Its own locations, if the source's restrictions extend to other sources that reach it."""


class CacheMetadata(Struct, frozen=True, omit_defaults=True):
    """Describes the last valid version of a document, whose bytes are a blob in the store."""

    digest: str = field(name="digest")
    fetched_at: float = field(name="fetched_at")
    """When its host last served or confirmed it, in seconds since the epoch."""
    etag: str | None = field(name="etag", default=None)
    last_modified: str | None = field(name="last_modified", default=None)
    route: tuple[str, ...] = field(name="route", default=())
    """The requested URL, followed by each redirect target."""
    links: str = field(name="links", default="")
    """Its `Link` header."""
    claims: tuple[str, ...] = field(name="claims", default=())
    """The digests that entries claimed for it when it was fetched; for keys, of the key IDs."""


class FetchEvent(Struct, frozen=True, omit_defaults=True):
    """The outcome of one fetch. `kept` means that it failed and the cached version was used."""

    url: str = field(name="url")
    outcome: FetchOutcome = field(name="outcome")
    detail: str = field(name="detail", default="")


class CrawlResult(Struct, frozen=True, omit_defaults=True):
    entries: list[CrawledEntry] | None
    """Every entry of the source, including those that failed a check. None means no change."""
    is_reachable: bool
    """True if the source itself returned a readable response in this crawl."""
    is_final: bool = True
    """False if another result follows after slow artifacts and attestations are fetched."""
    cache_metadata: dict[str, CacheMetadata] = field(default_factory=dict)
    """Each document still in use, by opaque key. Pass it to the next crawl."""
    blobs: dict[str, bytes] = field(default_factory=dict)
    """The bytes of each digest that is new in `cache_metadata`."""
    events: list[FetchEvent] = field(default_factory=list)
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    """Pairs of a manifest's location and a finding in it."""
    retry_after: float | None = None
    """The delay in seconds that the source's host requested with `Retry-After`."""
    routes: dict[str, ManifestRoute] = field(default_factory=dict)
