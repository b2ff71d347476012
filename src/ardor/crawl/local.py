"""Reads local sources: a file, a directory of manifests or skills, or a submission."""

import asyncio
import json
from ast import literal_eval
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.catalog.findings import NO_ENTRIES
from ardor.catalog.naming import mint_identifier
from ardor.catalog.skill_directory import pack_skill
from ardor.config import Limits
from ardor.crawl.authority import AuthorityContext
from ardor.crawl.concurrency import run_cpu_bound
from ardor.crawl.local_artifacts import AdjacentFileReader, create_local_document, read_attachments
from ardor.crawl.manifests import FetchedManifest, read_valid_manifest
from ardor.crawl.parsers import InvalidDocumentError
from ardor.crawl.session import CrawlSession
from ardor.crawl.source import Source, find_files, is_manifest_file, is_skill_file
from ardor.errors import InvalidArgument

DEFAULT_PUBLISHER = "local.invalid"
"""The publisher of a directory's skills if its source names none."""
_FILE_KEY_PREFIX = "file "

type _ContentReader = Callable[[str, CrawlSession, Limits], Awaitable[bytes]]
type _ContentParser = Callable[[str, bytes, Limits], Awaitable[FetchedManifest]]


async def read_local_source(
    source: Source, session: CrawlSession, limits: Limits
) -> list[FetchedManifest] | None:
    """Return the manifests of `source`, or None if it cannot be read.

    Each has the artifacts that are beside it or attached to it.
    """
    fetched_manifests = await _read_manifests(source, session, limits)
    file_reader = AdjacentFileReader(session, limits)
    for fetched in fetched_manifests or ():
        if source.kind == "submission":
            read_attachments(fetched, session.cache)
        else:
            await file_reader.read_artifacts(fetched)
    return fetched_manifests


async def _read_manifests(
    source: Source, session: CrawlSession, limits: Limits
) -> list[FetchedManifest] | None:
    location = source.location
    try:
        if source.kind == "folder":
            return await _read_directory(source, session, limits)
        if source.kind == "file":
            content = await _read_file(location, session, limits)
        else:
            content = source.content or b""
            await session.permit.reserve_bytes(len(content))
        fetched = await _parse_manifest(location, content, limits)
    except (OSError, InvalidDocumentError) as error:
        session.log.add_failure(location, "failed", error)
        return None
    session.log.add_event(location, "fetched")
    return [fetched]


async def _read_directory(
    source: Source, session: CrawlSession, limits: Limits
) -> list[FetchedManifest]:
    """Read the manifests in a directory, and its skills if it has none or `publisher` is set.

    An operator who lists entries in a manifest has not chosen to serve every skill beside it.
    """
    paths = await asyncio.to_thread(
        _list_directory_files, source.location, session.cache.previous_metadata
    )
    skill_files = list(filter(is_skill_file, paths))
    skill_directories = {file.parent for file in skill_files} - {Path(source.location)}

    async def read_files(
        files: Iterable[Path], read_content: _ContentReader, parse_content: _ContentParser
    ) -> list[FetchedManifest]:
        fetched_manifests = [
            await _read_directory_file(str(file), session, limits, read_content, parse_content)
            for file in files
        ]
        return [fetched for fetched in fetched_manifests if fetched]

    manifest_files = [
        path
        for path in filter(is_manifest_file, paths)
        if skill_directories.isdisjoint(path.parents)
    ]
    fetched_manifests = await read_files(manifest_files, _read_file, _parse_manifest)
    if source.publisher or not (fetched_manifests or _is_manifest_invalid(session)):
        parse_skill = partial(_parse_skill, source.publisher or DEFAULT_PUBLISHER)
        fetched_manifests += await read_files(skill_files, _read_skill, parse_skill)
    if not (manifest_files or skill_files):
        session.log.add_event(source.location, "absent", "it has no manifest and no SKILL.md")
    return fetched_manifests


def _is_manifest_invalid(session: CrawlSession) -> bool:
    """Return True if a file that was read is a broken manifest, rather than other JSON."""
    return any(finding.code != NO_ENTRIES.code for _, finding in session.log.findings)


def _list_directory_files(directory: str, cache_keys: Iterable[str]) -> list[Path]:
    """List the files in `directory`, plus cached ones in unreadable subdirectories."""
    paths = set(find_files(Path(directory)))
    cached_paths = (
        key.removeprefix(_FILE_KEY_PREFIX) for key in cache_keys if key.startswith(_FILE_KEY_PREFIX)
    )
    for path in {Path(literal_eval(name)) for name in cached_paths} - paths:
        try:
            path.lstat()
        except OSError as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                paths.add(path)
    return sorted(paths)


async def _read_directory_file(
    path: str,
    session: CrawlSession,
    limits: Limits,
    read_content: _ContentReader,
    parse_content: _ContentParser,
) -> FetchedManifest | None:
    """Read one file of a directory source, falling back to its cached version on an error."""
    key, cache = f"{_FILE_KEY_PREFIX}{path!a}", session.cache
    try:
        content = await read_content(path, session, limits)
        fetched = await parse_content(path, content, limits)
    except (OSError, InvalidArgument, InvalidDocumentError) as error:
        document = await cache.load_document(key)
        session.log.add_failure(path, "kept" if document else "failed", error)
        if document:
            cache.store_document(key, document)
            await session.permit.reserve_bytes(len(document.content))
            with suppress(InvalidDocumentError):  # a limit was lowered after it was cached
                return replace(await parse_content(path, document.content, limits), is_fresh=False)
        return None
    document = await run_cpu_bound(len(content), create_local_document, content)
    previous = cache.previous_metadata.get(key)
    is_unchanged = previous and previous.digest == document.metadata.digest
    cache.store_document(key, document)
    session.log.add_event(path, "unchanged" if is_unchanged else "fetched")
    return fetched


async def _read_skill(location: str, session: CrawlSession, limits: Limits) -> bytes:
    """Pack the directory of the `SKILL.md` at `location`."""
    await asyncio.to_thread(_get_file_size, Path(location))
    content = (
        await asyncio.to_thread(pack_skill, Path(location), limits, is_verbatim=True)
    ).content
    await session.permit.reserve_bytes(len(content))
    return content


async def _parse_skill(
    publisher: str, location: str, content: bytes, limits: Limits
) -> FetchedManifest:
    """Return a manifest whose one entry describes the packed skill `content`."""
    skill = read_artifact(content, None if content.startswith(b"PK") else media.SKILL)
    name, document = skill.name or Path(location).parent.name, create_local_document(content)
    members = {
        "identifier": mint_identifier(publisher, name, skill.type),
        "displayName": name,
        "type": skill.type,
        "url": document.metadata.digest,
        "description": skill.description,
        "version": skill.version,
        "tags": skill.tags,
    }
    entry = {member: value for member, value in members.items() if value}
    manifest_content = json.dumps({"specVersion": "1.0", "entries": [entry]}).encode()
    fetched = await _parse_manifest(location, manifest_content, limits)
    return replace(fetched, hosted_artifacts={document.metadata.digest: document})


async def _read_file(location: str, session: CrawlSession, limits: Limits) -> bytes:
    """Read the file at `location`, after reserving its size with the crawl's permit."""
    path = Path(location)
    await session.permit.reserve_bytes(await asyncio.to_thread(_get_file_size, path))
    return await asyncio.to_thread(_read_bounded_bytes, path, limits)


def _get_file_size(path: Path) -> int:
    if not path.is_file():
        raise InvalidDocumentError("there is no such file")
    return path.stat().st_size


def _read_bounded_bytes(path: Path, limits: Limits) -> bytes:
    size = min(_get_file_size(path), limits.manifest_bytes)
    with path.open("rb") as file:  # one extra byte lets the parser detect an oversized file
        return file.read(size + 1)


async def _parse_manifest(location: str, content: bytes, limits: Limits) -> FetchedManifest:
    manifest = await run_cpu_bound(len(content), read_valid_manifest, content, location, limits)
    return FetchedManifest(
        manifest, location, AuthorityContext(operator=True), len(content), content=content
    )
