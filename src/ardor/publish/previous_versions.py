"""Keeps earlier versions in a catalog, so that a new version does not break consumers' pins.

An earlier version is rebuilt from its published artifact with its resource's current settings.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ardor.catalog.artifacts import read_artifact
from ardor.catalog.entry import Entry, compute_digest
from ardor.catalog.manifest import read_manifest
from ardor.catalog.serialization import encode_json, get_string, parse_time
from ardor.catalog.versions import order_versions
from ardor.errors import InvalidArgument
from ardor.publish import output
from ardor.publish.inputs import BuildInput
from ardor.publish.signing import SigningKey, build_did_document
from ardor.settings import Settings
from ardor.trust.verifier import Verifier


class PreviousBuild(NamedTuple):
    entries: list[Entry]
    read_file: Callable[[str], bytes | None]
    """Returns the file at a path relative to the site, or None if it does not exist."""


def read_previous_output(directory: Path, settings: Settings) -> PreviousBuild:
    """Return the build in the output `directory`, which is empty if there is none."""
    read_file = partial(output.read_file, directory)
    manifest = read_manifest(read_file(output.ARD_FILE) or b"", limits=settings.limits)
    return PreviousBuild(manifest.entries, read_file)


def fetch_published_build(
    base_url: str, publisher: str, key: SigningKey | None, now: datetime, settings: Settings
) -> PreviousBuild:
    """Return the build that is served at `base_url`, which is empty if there is none.

    With `key`, only entries that it signed are returned, so that the host cannot get other content
    signed. Raises `InvalidArgument` or `FetchError` if the site cannot be read.
    """
    read_file = partial(_fetch_file, base_url, settings)
    if (content := read_file(output.ARD_FILE)) is None:
        return PreviousBuild([], read_file)
    manifest = read_manifest(content, limits=settings.limits)
    if not manifest.is_readable:
        raise InvalidArgument(f"{base_url}/{output.ARD_FILE}: {manifest.errors[0].message}")
    if not key:
        return PreviousBuild(manifest.entries, read_file)
    did_document = encode_json(build_did_document(publisher, key))
    evidence = {f"https://{publisher}/{output.DID_FILE}": did_document}
    verdicts = Verifier().verify_entries(manifest.entries, manifest, evidence, now)
    pairs = zip(manifest.entries, verdicts, strict=True)
    return PreviousBuild([entry for entry, verdict in pairs if verdict.covers_entry], read_file)


def _fetch_file(base_url: str, settings: Settings, name: str) -> bytes | None:
    import asyncio

    from ardor.net.fetcher import Fetcher

    url, limits = f"{base_url}/{name}", settings.limits
    max_bytes = limits.manifest_bytes if name == output.ARD_FILE else limits.artifact_bytes

    async def fetch_content() -> bytes | None:
        async with Fetcher(settings.fetch) as fetcher:
            response = await fetcher.fetch_url(url, max_bytes=max_bytes, user_supplied_url=base_url)
        if response.status not in (200, 404, 410):
            raise InvalidArgument(f"cannot read {url}: the host responded with {response.status}")
        return response.content if response.status == 200 else None

    return asyncio.run(fetch_content())


def sort_by_version(inputs: list[BuildInput]) -> list[BuildInput]:
    """Return `inputs`, which are versions of one resource, with the latest last."""
    return [inputs[index] for index in order_versions([(item.version, None) for item in inputs])]


def iter_previous_versions(
    latest: BuildInput,
    built_versions: set[str],
    previous_entries: list[Entry],
    read_file: Callable[[str], bytes | None],
) -> Iterator[BuildInput]:
    """Yield the versions in `previous_entries` that precede `latest`, the newest first.

    A later version is dropped, so that a rollback takes effect. So is one whose artifact was
    deleted or modified.
    """
    entries = [entry for entry in previous_entries if entry.version not in {"", *built_versions}]
    order = order_versions([*((entry.version, None) for entry in entries), (latest.version, None)])
    for index in reversed(order[: order.index(len(entries))]):
        document = entries[index].document
        content = read_file(f"artifacts/{PurePosixPath(get_string(document, 'url')).name}")
        if content is None or compute_digest(content) != document.get("digest"):
            continue
        overrides = {
            "version": document["version"],
            "description": document.get("description"),
            "updated_at": parse_time(document.get("updatedAt")),
        }
        resource = latest.resource.model_copy(update=overrides)
        yield BuildInput(resource, read_artifact(content, document["type"]), content)
