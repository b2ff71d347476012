"""Imports a client configuration or an inventory that a user uploaded to a registry.

The file is not the operator's, so it can start no command, read no local file or environment
variable, and reach only the addresses that the fetch settings allow.
"""

import asyncio
import codecs
import re
from pathlib import Path
from typing import NamedTuple

from ardor.net.fetcher import Fetcher
from ardor.publish.importers.collection import remove_duplicates
from ardor.publish.importers.server_cards import Candidate, ProbeResult
from ardor.publish.importers.server_lists import parse_server_list
from ardor.publish.project import load_project
from ardor.publish.submission import (
    Submission,
    SubmissionApi,
    create_submission,
    preview_submissions,
    send_submissions,
)
from ardor.settings import Settings

_MAX_FILE_NAME_LENGTH = 100
_JSON_START_PATTERN = re.compile(rb"\s*[{/]")
_CODEX_TABLE_PATTERN = re.compile(rb"^[ \t]*\[?[ \t]*mcp_servers\b", re.MULTILINE)


class Upload(NamedTuple):
    file_name: str
    """Empty for pasted text."""
    content: bytes


class ImportReport(NamedTuple):
    submissions: list[Submission]
    notes: list[str]
    """What was assumed, ignored or skipped."""


def import_upload(
    upload: Upload,
    publisher: str,
    api: SubmissionApi,
    settings: Settings,
    *,
    connect: bool,
    dry_run: bool,
) -> ImportReport:
    """Submit the resources in `upload`, with their tools if `connect` is set.

    Raises `ArdorError` before storing any entry if the file is invalid or `api` refuses one.
    """
    publisher = load_project(None, publisher=publisher).publisher or ""
    candidates, notes = parse_server_list(
        upload.content, _get_display_path(upload), publisher, is_upload=True
    )
    candidates = remove_duplicates(candidates, publisher)
    # A caller who may not publish must be refused before any connection is made.
    first = create_submission(candidates[0].item, publisher, settings.limits)
    preview_submissions(api, [first], _ignore_progress)
    if connect:
        results = asyncio.run(_probe_candidates(candidates, settings))
    else:
        results = [candidate.skip_probe() for candidate in candidates]
    submissions = [
        create_submission(item, publisher, settings.limits, error) for item, error in results
    ]
    preview_submissions(api, submissions, _ignore_progress)
    if not dry_run:
        send_submissions(api, [item for item in submissions if item.is_changed], _ignore_progress)
    return ImportReport(submissions, notes)


async def _probe_candidates(candidates: list[Candidate], settings: Settings) -> list[ProbeResult]:
    from ardor.publish.importers.probing import probe_servers

    async with Fetcher(settings.fetch) as fetcher:
        return await probe_servers(candidates, fetcher, _ignore_progress, is_upload=True)


def _get_display_path(upload: Upload) -> Path:
    """Return a name for messages, whose suffix gives the format. It is never opened."""
    if name := Path(upload.file_name).name:
        return Path(name[-_MAX_FILE_NAME_LENGTH:])
    content = upload.content.removeprefix(codecs.BOM_UTF8)
    if _JSON_START_PATTERN.match(content):
        return Path("pasted.json")
    return Path("pasted.toml" if _CODEX_TABLE_PATTERN.search(content) else "pasted.csv")


def _ignore_progress(_step_count: int = 1) -> None:
    pass
