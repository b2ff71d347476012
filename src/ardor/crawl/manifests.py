"""Fetched manifests, links to further manifests, and the check that a manifest is usable."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urldefrag, urljoin

from ardor.catalog import media
from ardor.catalog.manifest import Manifest, read_manifest
from ardor.config import Limits
from ardor.crawl.authority import AuthorityContext
from ardor.crawl.cache import CachedDocument
from ardor.crawl.parsers import InvalidDocumentError
from ardor.errors import FetchRefused, format_truncated
from ardor.net.addresses import SECRET_PARAMETER, parse_url


@dataclass(slots=True)
class FetchedManifest:
    manifest: Manifest
    location: str
    """The requested URL, or a file path."""
    authority_context: AuthorityContext
    size: int
    is_fresh: bool = True
    """False if the fetch failed and this is the cached fallback."""
    url: str = ""
    """The final URL, after redirects; empty for a local file."""
    depth: int = 0
    """The number of links and inline catalogs between the source and this manifest."""
    route: tuple[str, ...] = ()
    """For a linked manifest, each file and URL on the first path from the source to it."""
    content: bytes = b""
    """The file or page that `manifest` was read from; empty for an MCP registry."""
    hosted_artifacts: dict[str, CachedDocument] = field(default_factory=dict)
    """The artifacts that were read from local files or attachments, by entry URL."""

    @property
    def public_url(self) -> str:
        """The URL to show callers; empty for a local path or a source URL with a secret."""
        is_secret = not self.depth and SECRET_PARAMETER.search(self.location)
        return self.location if self.url and not is_secret else ""


class ManifestLink(NamedTuple):
    """A reference to a URL that is expected to serve a manifest."""

    url: str
    authority_context: AuthorityContext
    depth: int = 0
    claims: tuple[str, ...] = ()
    """The digests that the link claims for the manifest."""
    optional: bool = False
    """True if a 404 or 410 response is not an error."""
    route: tuple[str, ...] = ()
    """Each file and URL on the path from the source to the manifest that holds the link."""


def read_valid_manifest(content: bytes, location: str, limits: Limits) -> Manifest:
    """Parse `content`. Raises `InvalidDocumentError` if it is unreadable or has no valid entry."""
    manifest = read_manifest(content, location, limits)
    if not manifest.is_readable:
        raise InvalidDocumentError(manifest.findings[0].message, *manifest.findings)
    require_valid_entry([manifest])
    return manifest


def require_valid_entry(manifests: Sequence[Manifest]) -> None:
    """Raise `InvalidDocumentError` if `manifests` list entries and none is valid.

    An inline catalog counts only through its members. An empty `entries` array is a withdrawal.
    """
    entries = (entry for manifest in manifests for entry in manifest.entries)
    if any(entry.type != media.CATALOG or "data" not in entry.document for entry in entries):
        return
    errors = [
        error for manifest in manifests for error in manifest.errors if "/entries/" in error.pointer
    ]
    if errors:
        findings = (finding for manifest in manifests for finding in manifest.findings)
        message = f"every entry is invalid; {errors[0].pointer}: {errors[0].message}"
        raise InvalidDocumentError(message, *findings)


def resolve_link(base: str, reference: str) -> str:
    """Return `reference` as a normalized absolute URL. Raises `FetchRefused` if not HTTP(S)."""
    try:
        return str(parse_url(urldefrag(urljoin(base, reference.strip())).url))
    except ValueError:
        raise FetchRefused(f"{format_truncated(reference)} is not a URL") from None
