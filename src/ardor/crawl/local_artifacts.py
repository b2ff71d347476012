"""Reads the artifacts that the registry hosts: files beside a local manifest, and attachments.

The registry serves these bytes to readers, so a manifest cannot name an arbitrary file. The file
must be under the manifest's site directory, and must match a claimed digest or be an artifact.
"""

import asyncio
import os
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.catalog.attachments import decode_attachment, is_digest_url
from ardor.catalog.entry import Entry, compute_digest
from ardor.catalog.manifest import find_site_file
from ardor.config import Limits
from ardor.crawl.cache import CachedDocument, DocumentCache, get_claimed_digests
from ardor.crawl.manifests import FetchedManifest
from ardor.crawl.results import CacheMetadata
from ardor.crawl.session import CrawlSession
from ardor.errors import InvalidArgument
from ardor.trust.keyring import is_key_document

_WELL_KNOWN_DIRECTORY = ".well-known"


def create_local_document(content: bytes) -> CachedDocument:
    return CachedDocument(content, CacheMetadata(compute_digest(content), time.time()), True)


def read_attachments(fetched: FetchedManifest, cache: DocumentCache) -> None:
    """Add the attachments of the submission `fetched` to its `hosted_artifacts`."""
    for entry in fetched.manifest.entries:
        if is_digest_url(digest := entry.document.get("url", "")):
            content = decode_attachment(fetched.manifest.root or {}, digest)
            document = fetched.hosted_artifacts[digest] = create_local_document(content)
            cache.store_document(f"attachment {digest}", document)


class AdjacentFileReader:
    """Reads the artifacts beside one source's manifests, up to `crawl.artifacts_bytes`."""

    def __init__(self, session: CrawlSession, limits: Limits) -> None:
        self._session, self._limits = session, limits
        self._total_bytes = 0

    async def read_artifacts(self, fetched: FetchedManifest) -> None:
        """Add the files that the entries of `fetched` refer to to its `hosted_artifacts`.

        A relative `url` becomes the file's digest, except in a well-known manifest: only there is
        the URL that it resolves to, on the publisher's domain, the file's location.
        """
        directory = Path(fetched.location).parent
        files = await asyncio.to_thread(_find_files, fetched.manifest.entries, directory)
        for entry, file in files:
            if document := await self._load_document(entry, file):
                if _is_relative(entry) and directory.name != _WELL_KNOWN_DIRECTORY:
                    entry.document["url"] = document.metadata.digest
                fetched.hosted_artifacts[entry.document["url"]] = document

    async def _load_document(self, entry: Entry, file: Path) -> CachedDocument | None:
        """Read `file`, falling back to its cached version on an error."""
        session, key = self._session, f"adjacent {str(file)!a}"
        try:
            document = await asyncio.to_thread(self._read_document, entry, file)
        except (OSError, InvalidArgument) as error:
            if not _is_relative(entry):
                return None  # the URL is fetched instead
            cached = await session.cache.load_document(key, can_expire=False)
            session.log.add_failure(str(file), "kept" if cached else "failed", error)
            if not cached:
                return None
            document = cached
        else:
            previous = session.cache.previous_metadata.get(key)
            is_unchanged = previous and previous.digest == document.metadata.digest
            session.log.add_event(str(file), "unchanged" if is_unchanged else "fetched")
        self._total_bytes += len(document.content)
        session.cache.store_document(key, document)
        return document

    def _read_document(self, entry: Entry, file: Path) -> CachedDocument:
        max_bytes, max_total = self._limits.artifact_bytes, self._session.settings.artifacts_bytes
        if not file.is_file():
            raise InvalidArgument("there is no such file")
        if file.stat().st_size > max_bytes:
            raise InvalidArgument(f"the file exceeds limits.artifact_bytes ({max_bytes:,})")
        if self._total_bytes >= max_total:
            raise InvalidArgument(f"the source exceeds crawl.artifacts_bytes ({max_total:,})")
        url, document = entry.document["url"], create_local_document(file.read_bytes())
        if is_key_document(url, document.content):
            raise InvalidArgument("the file is a key document, not an artifact")
        digests = get_claimed_digests(entry, url)
        if not (digests and all(map(document.hashed.matches_digest, digests))):
            if not _is_relative(entry):
                raise InvalidArgument("the file does not match the entry's digest")
            read_artifact(document.content)
        return document


def _is_relative(entry: Entry) -> bool:
    url = entry.published.get("url")
    return isinstance(url, str) and not any(urlsplit(url.strip())[:2])


def _find_files(entries: list[Entry], directory: Path) -> list[tuple[Entry, Path]]:
    """Return each of `entries` whose `url` refers to a file beside a manifest in `directory`.

    An absolute URL refers to a file only if the entry claims a digest, which identifies the file.
    """
    site = directory.parent if directory.name == _WELL_KNOWN_DIRECTORY else directory
    files = []
    for entry in entries:
        url, file = entry.document.get("url"), None
        if not url or entry.type in (media.CATALOG, media.REGISTRY):
            continue
        if url != entry.published.get("url") and _is_relative(entry):
            path = unquote(urlsplit(entry.published["url"].strip()).path).replace("\0", "")
            file = (site if path.startswith("/") else directory) / path.lstrip("/")
        elif get_claimed_digests(entry, url):
            file = find_site_file(site, url, by_name=True)
        if file and Path(os.path.realpath(file)).is_relative_to(os.path.realpath(site)):
            files.append((entry, file))
    return files
