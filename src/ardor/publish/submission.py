"""Submits inputs to a registry in bulk, sending only the entries that it does not have as is."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import msgspec

from ardor.catalog import media
from ardor.catalog.attachments import encode_attachments
from ardor.catalog.manifest import read_document
from ardor.catalog.serialization import Json
from ardor.client import Client
from ardor.config import KIB, MIB, Limits
from ardor.errors import InvalidArgument, RateLimited
from ardor.publish.entries import build_entry, get_entry_name
from ardor.publish.inputs import BuildInput
from ardor.publish.project import InventoryConfig
from ardor.trust.jws import canonicalize_json

type Change = Literal["added", "updated", "unchanged", "kept"]
"""`kept`: the stored entry lists tools and this one could not, so it was not replaced."""

MAX_BATCH_ENTRIES = 500
_MAX_BATCH_BYTES = 2 * MIB
"""In base64, this is within the default of `limits.request_bytes`."""
_MAX_INLINE_BYTES = 4 * KIB
_INLINE_TYPES = (media.MCP, media.A2A, media.OPENAPI)
_LONG_NUMBER_OR_SURROGATE = re.compile(rb"\d{16}|\\u[dD]")
_TIMEOUT_SECONDS = 3600
_MAX_RETRIES = 10
_NO_DEFAULTS = InventoryConfig()


@dataclass
class Submission:
    """One entry, and what became of it."""

    entry: Json
    attachment: bytes = field(repr=False)
    """The artifact for the registry to host; empty if it is inline or linked."""
    source: str
    tool_count: int
    error: str = ""
    """Why its tools are not listed."""
    change: Change = "added"
    state: str = ""
    """`accepted`, or the registry's admission state. Empty until the registry has the entry."""
    reasons: Sequence[str] = ()

    @property
    def is_changed(self) -> bool:
        return self.change in ("added", "updated")

    @property
    def is_refused(self) -> bool:
        return self.state in ("faulty", "rejected")


class SubmissionApi(Protocol):
    """A registry's `/admin/submissions` routes. Each method returns the response's JSON."""

    def preview_manifest(self, manifest: Json) -> Any: ...

    def submit_manifest(self, manifest: Json) -> Any: ...


@dataclass(frozen=True)
class HttpSubmissionApi:
    client: Client

    def preview_manifest(self, manifest: Json) -> Any:
        return self._post_manifest("/admin/submissions/preview", manifest)

    def submit_manifest(self, manifest: Json) -> Any:
        return self._post_manifest("/admin/submissions", manifest)

    def _post_manifest(self, path: str, manifest: Json) -> Any:
        """Post `manifest`, waiting while the registry limits this caller's rate."""
        for _ in range(_MAX_RETRIES):
            try:
                return self.client.request("POST", path, json=manifest, timeout=_TIMEOUT_SECONDS)
            except RateLimited as error:
                time.sleep(error.retry_after)
        return self.client.request("POST", path, json=manifest, timeout=_TIMEOUT_SECONDS)


def create_submission(
    item: BuildInput, publisher: str, limits: Limits, error: str = ""
) -> Submission:
    """Return the entry of `item`. Raises `InvalidArgument` if a registry would reject it.

    Only a small artifact without tools is inline, which keeps search results short.
    """
    name = get_entry_name(item, publisher, "name:kind")
    entry, attachment = build_entry(name, item, publisher, "", _NO_DEFAULTS), b""
    artifact = item.artifact
    if len(item.content) > limits.artifact_bytes:
        raise InvalidArgument(
            f"{item.source} exceeds limits.artifact_bytes ({limits.artifact_bytes:,})"
        )
    is_small = 0 < len(item.content) <= _MAX_INLINE_BYTES and not artifact.parts
    if is_small and artifact.type in _INLINE_TYPES and _has_canonical_form(item):
        del entry["url"], entry["digest"]
        entry["data"] = artifact.document
    elif item.content:
        entry["url"], attachment = entry["digest"], item.content
    if errors := read_document({"entries": [entry]}, limits=limits).errors:
        raise InvalidArgument(f"cannot import {item.source}: {errors[0].message}")
    return Submission(entry, attachment, item.source, len(artifact.tools), error)


def preview_submissions(
    api: SubmissionApi, submissions: Sequence[Submission], advance: Callable[[int], object]
) -> None:
    """Set the `change` of each of `submissions`, and the state of those that need none.

    `advance` receives the size of each finished batch. Raises `ArdorError`.
    """
    for batch in _iter_batches(submissions):
        previews = api.preview_manifest(_build_manifest(batch))
        for submission, preview in zip(batch, previews, strict=True):
            is_kept = submission.error and preview["dropsCapabilities"]
            submission.change = "kept" if is_kept else preview["change"]
            if submission.change in ("kept", "unchanged"):
                _set_state(submission, preview["stored"])
        advance(len(batch))


def send_submissions(
    api: SubmissionApi, submissions: Sequence[Submission], advance: Callable[[int], object]
) -> None:
    """Submit `submissions`, and set the state of each. Raises `ArdorError`."""
    for batch in _iter_batches(submissions):
        results = api.submit_manifest(_build_manifest(batch))["entries"]
        for submission, result in zip(batch, results, strict=True):
            _set_state(submission, result)
        advance(len(batch))


def _has_canonical_form(item: BuildInput) -> bool:
    """Return whether `item` has an RFC 8785 form. The slow encoder runs only if it may fail."""
    is_plain = not _LONG_NUMBER_OR_SURROGATE.search(item.content)
    return is_plain or bool(canonicalize_json(item.artifact.document))


def _set_state(submission: Submission, result: Json) -> None:
    submission.state, submission.reasons = result["state"], result["reasons"]


def _iter_batches(submissions: Sequence[Submission]) -> Iterator[list[Submission]]:
    batch: list[Submission] = []
    batch_bytes = 0
    for submission in submissions:
        size = len(msgspec.json.encode(submission.entry)) + len(submission.attachment)
        if batch and (len(batch) == MAX_BATCH_ENTRIES or batch_bytes + size > _MAX_BATCH_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(submission)
        batch_bytes += size
    if batch:
        yield batch


def _build_manifest(batch: list[Submission]) -> Json:
    return {
        "specVersion": "1.0",
        "entries": [submission.entry for submission in batch],
        **encode_attachments(item.attachment for item in batch if item.attachment),
    }
