"""Imports an MCP registry: a full listing first, then incremental listings of its changes."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct, field

from ardor.catalog import media
from ardor.catalog.entry import compute_digest
from ardor.catalog.identifier import is_domain
from ardor.catalog.manifest import Manifest, read_document
from ardor.catalog.serialization import Json, format_time, parse_time
from ardor.config import Limits
from ardor.crawl.authority import AuthorityContext
from ardor.crawl.cache import CachedDocument
from ardor.crawl.concurrency import run_cpu_bound
from ardor.crawl.manifests import FetchedManifest
from ardor.crawl.results import CacheMetadata
from ardor.crawl.session import CrawlSession, FetchRequest, HttpStatusError
from ardor.errors import FetchError, FetchRefused, format_truncated

OFFICIAL_META_KEY = "io.modelcontextprotocol.registry/official"

_CACHE_KEY = "mcp-registry"
_FALLBACK_DOMAIN = "mcp-registry.invalid"
_PAGE_SIZE = 100
_RELIST_SECONDS = 7 * 86_400
_CLOCK_MARGIN = timedelta(minutes=10)
_RESPONSE_ERRORS = (FetchError, msgspec.DecodeError, UnicodeError, RecursionError)


class _ServerStatus(Struct, omit_defaults=True):
    status: str = field(name="status", default="active")
    updated_at: str | None = field(name="updatedAt", default=None)
    is_latest: bool = field(name="isLatest", default=True)


class _MirroredServer(Struct):
    document: Json = field(name="document")
    status: _ServerStatus = field(name="status")


class _PageMetadata(Struct, rename="camel"):
    next_cursor: str | None = None
    lists_all_deletions: bool = True
    """False for an Ardor registry, whose incremental listing omits removed and hidden servers."""


class _ServerPage(Struct):
    servers: list[Any]
    metadata: _PageMetadata | None = None


class _Mirror(Struct):
    """The latest version of each server, by name, and the progress of the listing."""

    servers: dict[str, _MirroredServer] = field(name="servers", default_factory=dict)
    since: str | None = field(name="since", default=None)
    """The `updated_since` value of the next listing. None requests a full listing."""
    listed_at: float = field(name="listed_at", default=0)
    cursor: str | None = field(name="cursor", default=None)
    """The cursor at which an interrupted listing resumes."""
    started_at: datetime | None = field(name="began", default=None)
    unseen: list[str] = field(name="unseen", default_factory=list)
    """Mirrored names that the current full listing has not returned yet."""
    unresolved: set[str] = field(name="unresolved", default_factory=set)
    """Names whose mirrored version was deleted or demoted, and whose latest version is unknown."""
    tracks_deletions: bool = field(name="tracks_deletions", default=False)
    """False for a mirror stored by Ardor 0.1.0, which may have missed a deletion."""


async def read_mcp_registry(session: CrawlSession, limits: Limits) -> list[FetchedManifest] | None:
    """Return the registry's servers as one manifest, or None if no page could be read."""
    cached_document = await session.cache.load_document(_CACHE_KEY, can_expire=False)
    mirror = _Mirror()
    if cached_document:
        await session.permit.reserve_bytes(len(cached_document.content))
        mirror = await asyncio.to_thread(msgspec.json.decode, cached_document.content, type=_Mirror)
    if not mirror.tracks_deletions:
        mirror = _Mirror(mirror.servers, tracks_deletions=True)
    page_count = await _synchronize_mirror(mirror, session, limits)
    if not page_count and mirror.cursor:  # the cursor may have expired
        mirror.cursor = None
        page_count = await _synchronize_mirror(mirror, session, limits)
    if not page_count:
        return None
    await _resolve_latest_versions(mirror, session, limits)
    domain = (
        session.source_origin.host if is_domain(session.source_origin.host) else _FALLBACK_DOMAIN
    )
    manifest = await asyncio.to_thread(_build_manifest, mirror, domain, limits)
    if mirror.servers and not manifest.entries:
        session.log.add_findings(session.source_origin.url, manifest.findings)
        session.log.add_event(session.source_origin.url, "failed", "every server is invalid")
        return None
    total_bytes = await _store_mirror(mirror, session)
    return [
        FetchedManifest(
            manifest, session.source_origin.url, AuthorityContext(imported=True), total_bytes
        )
    ]


async def _store_mirror(mirror: _Mirror, session: CrawlSession) -> int:
    """Store `mirror` in the cache and return its size in bytes."""
    content = await asyncio.to_thread(msgspec.json.encode, mirror)
    digest = await run_cpu_bound(len(content), compute_digest, content)
    session.cache.store_document(
        _CACHE_KEY, CachedDocument(content, CacheMetadata(digest, time.time()))
    )
    return len(content)


async def _synchronize_mirror(mirror: _Mirror, session: CrawlSession, limits: Limits) -> int:
    """Apply pages until the last, or until one fails.

    Returns the number of pages read, or 0 if they had items and all were malformed.
    """
    if not mirror.cursor:
        mirror.started_at = datetime.now(UTC)
        if not mirror.since or time.time() - mirror.listed_at > _RELIST_SECONDS:
            mirror.since, mirror.unseen = None, list(mirror.servers)
    endpoint, unseen_names = f"{session.source_origin.url}/v0.1/servers", set(mirror.unseen)
    seen_cursors: set[str | None] = set()
    total_bytes = page_count = 0
    listed_names: set[str | None] = set()
    while mirror.cursor or not page_count:
        # A deleted version is no longer the latest, so `version=latest` would omit its deletion.
        query: Json = {"limit": _PAGE_SIZE, "version": None if mirror.since else "latest"}
        query |= {"updated_since": mirror.since, "cursor": mirror.cursor}
        url = f"{endpoint}?{urlencode({name: value for name, value in query.items() if value})}"
        try:
            _check_budget(mirror, seen_cursors, total_bytes, session, limits)
            content = await _download_json(url, session, limits)
            page = msgspec.json.decode(content, type=_ServerPage)
        except _RESPONSE_ERRORS as error:
            session.log.add_event(url, "failed", str(error))
            mirror.unseen = sorted(unseen_names - listed_names)
            return page_count
        seen_cursors.add(mirror.cursor)
        total_bytes, page_count = total_bytes + len(content), page_count + 1
        listed_names |= {_apply_item(mirror, item, session) for item in page.servers}
        mirror.cursor = page.metadata.next_cursor if page.metadata else None
    if listed_names == {None}:
        return 0
    _finish_listing(mirror, unseen_names - listed_names)
    if page.metadata and not page.metadata.lists_all_deletions:
        mirror.since = None
    session.log.add_event(
        endpoint, "fetched", f"pages: {page_count:,}; servers: {len(mirror.servers):,}"
    )
    return page_count


async def _resolve_latest_versions(mirror: _Mirror, session: CrawlSession, limits: Limits) -> None:
    """Fetch the latest version of each name in `mirror.unresolved`; a failure is retried later.

    Promotion does not change a version's `updatedAt`, so an incremental listing omits it.
    """
    for name in sorted(mirror.unresolved):
        url = f"{session.source_origin.url}/v0.1/servers/{quote(name, safe='')}/versions/latest"
        try:
            item = msgspec.json.decode(await _download_json(url, session, limits))
        except _RESPONSE_ERRORS as error:
            if not (isinstance(error, HttpStatusError) and error.is_not_found):
                session.log.add_event(url, "failed", str(error))
                continue
            mirror.servers.pop(name, None)
        else:
            if _apply_item(mirror, item, session) != name:
                continue
        mirror.unresolved.discard(name)


async def _download_json(url: str, session: CrawlSession, limits: Limits) -> bytes:
    document = await session.download_document(
        FetchRequest(url, "api", limits.artifact_bytes, "application/json")
    )
    await session.permit.reserve_bytes(len(document.content))
    return document.content


def _check_budget(
    mirror: _Mirror,
    seen_cursors: set[str | None],
    total_bytes: int,
    session: CrawlSession,
    limits: Limits,
) -> None:
    if mirror.cursor in seen_cursors:
        raise FetchRefused("the registry returned a pagination cursor that was already used")
    if total_bytes > session.settings.catalogs_bytes:
        raise FetchRefused("the listing exceeds crawl.catalogs_bytes")
    if len(mirror.servers) > limits.manifest_entries - _PAGE_SIZE:
        raise FetchRefused("the listing exceeds limits.manifest_entries")


def _apply_item(mirror: _Mirror, item: Any, session: CrawlSession) -> str | None:
    """Apply a listing item to `mirror`. Return its server name, or None if it is malformed."""
    try:
        server, meta = item["server"], item.get("_meta") or {}
        name = msgspec.convert(server["name"], str)
        status = msgspec.convert(meta.get(OFFICIAL_META_KEY) or {}, _ServerStatus)
    except TypeError, KeyError, AttributeError, msgspec.ValidationError:
        session.log.add_event(
            session.source_origin.url, "failed", f"an item is malformed: {format_truncated(item)}"
        )
        return None
    mirrored = mirror.servers.get(name)
    is_deleted = status.status == "deleted"
    if status.is_latest and not is_deleted:
        mirror.servers[name] = _MirroredServer(server, status)
        mirror.unresolved.discard(name)
    elif mirrored and (
        status.is_latest or mirrored.document.get("version") == server.get("version")
    ):
        mirror.unresolved.add(name)
        if is_deleted:
            del mirror.servers[name]
    return name


def _finish_listing(mirror: _Mirror, unseen_names: set[str]) -> None:
    """Complete a listing: remove `unseen_names` and advance `mirror.since`.

    The next listing starts at the latest change seen, but never after this listing started.
    """
    if mirror.since is None:
        mirror.listed_at = time.time()
    for name in unseen_names:
        mirror.servers.pop(name, None)
    update_times = filter(
        None, (parse_time(server.status.updated_at) for server in mirror.servers.values())
    )
    if mirror.started_at and (latest := max(update_times, default=None)):
        mirror.since = format_time(min(latest, mirror.started_at - _CLOCK_MARGIN))
    mirror.cursor, mirror.started_at, mirror.unseen = None, None, []


def _build_manifest(mirror: _Mirror, domain: str, limits: Limits) -> Manifest:
    entries = [_build_entry(name, server, domain) for name, server in mirror.servers.items()]
    manifest = read_document({"specVersion": "1.0", "entries": entries}, limits=limits)
    manifest.findings = manifest.errors  # warnings about generated entries are not actionable
    return manifest


def _build_entry(name: str, server: _MirroredServer, domain: str) -> Json:
    document, status = server.document, server.status
    metadata = {"mcpName": name} | (
        {"status": "deprecated"} if status.status == "deprecated" else {}
    )
    entry = {
        "identifier": f"urn:air:{domain}:{quote(name).replace('/', ':')}",
        "displayName": document.get("title") or name.rpartition("/")[2],
        "type": media.MCP,
        "description": document.get("description"),
        "version": document.get("version"),
        "updatedAt": status.updated_at,
        "metadata": metadata,
        "data": document,
    }
    return {member: value for member, value in entry.items() if value}
