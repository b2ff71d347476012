"""Computes the paginated diff between a copy under review and a reviewed copy. No I/O.

The line diff takes O(n log n) time on untrusted text, where `difflib` is cubic in the worst case.
"""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import batched, groupby, islice

import msgspec

from ardor.catalog.serialization import Json
from ardor.crawl.results import CrawledEntry
from ardor.registry.review.rendering import (
    SECTION_ORDER,
    SOURCE_TEXT,
    RenderedArtifact,
    render_artifact,
    split_lines,
)

_CONTEXT_LINES = 3
_MAX_HUNK_LINES = 200
_MAX_LINE_LENGTH = 2_000
_MAX_PAGE_LINES = 5_000
_MAX_PAGE_CHARACTERS = 1_000_000
_ENTRY_SECTION = "Entry"

BlobLoader = Callable[[str], bytes | None]
"""Returns the stored bytes of a digest."""


_NOT_FETCHED = "The artifact has not been fetched, so it cannot be shown."
_NOT_STORED = "The registry has no copy of the artifact, so it cannot be shown."
_BASELINE_NOT_STORED = (
    "The registry has no copy of the {} artifact, so the whole new artifact is shown."
)
_UNCHANGED = "The artifact has not changed."
_ENCODING_CHANGED = "Only the artifact's encoding, line endings or archive metadata changed."


def compare_copies(
    approved: CrawledEntry | None,
    proposed: CrawledEntry,
    load_blob: BlobLoader,
    offset: int | None = 0,
) -> Json:
    """Return the page of the diff that begins at hunk `offset`, or an empty page if it is None.

    `nextOffset` is the offset of the following page, or None after the last one.
    """
    sections: list[Json] = []
    notices: list[str] = []
    next_offset: int | None = 0
    if offset is not None:
        sections, notices, next_offset = _compute_page(
            approved, "approved", proposed, load_blob, offset
        )
    return {
        "approved": _describe_copy(approved) if approved else None,
        "proposed": _describe_copy(proposed),
        "notices": notices,
        "sections": sections,
        "diff": [line for section in sections for line in section["diff"]],
        "nextOffset": next_offset,
    }


def compare_with_rejected(
    rejected: CrawledEntry, proposed: CrawledEntry, load_blob: BlobLoader
) -> Json:
    """Return the first page of the diff between the `rejected` content and `proposed`."""
    sections, notices, next_offset = _compute_page(rejected, "rejected", proposed, load_blob, 0)
    return {"notices": notices, "sections": sections, "truncated": next_offset is not None}


def _compute_page(
    baseline: CrawledEntry | None,
    baseline_label: str,
    proposed: CrawledEntry,
    load_blob: BlobLoader,
    offset: int,
) -> tuple[list[Json], list[str], int | None]:
    """Return the sections from hunk `offset` on, the notices and the next page's offset."""
    old, new, notices = _render_artifacts(baseline, baseline_label, proposed, load_blob)
    old[_ENTRY_SECTION], new[_ENTRY_SECTION] = _render_entry(baseline), _render_entry(proposed)
    sections, next_offset = _read_page(_compute_section_hunks(old, new), baseline_label, offset)
    return sections, notices, next_offset


def _render_artifacts(
    baseline: CrawledEntry | None,
    baseline_label: str,
    proposed: CrawledEntry,
    load_blob: BlobLoader,
) -> tuple[dict[str, list[str]], dict[str, list[str]], list[str]]:
    """Return the baseline's sections, the proposed sections and the notices."""
    digest = proposed.verdict.artifact_digest
    if baseline and digest and _identify_artifact(baseline) == _identify_artifact(proposed):
        return {}, {}, [_UNCHANGED]
    if (new := _load_artifact(proposed, load_blob)) is None:
        return {}, {}, [_NOT_STORED if digest else _NOT_FETCHED]
    if not new.sections:
        return {}, {}, new.notices
    old = _load_artifact(baseline, load_blob) if baseline else None
    if old is None:
        return {}, new.sections, [_BASELINE_NOT_STORED.format(baseline_label)] if baseline else []
    if old.sections != new.sections:
        return old.sections, new.sections, []
    if old.text != new.text:
        return {SOURCE_TEXT: split_lines(old.text)}, {SOURCE_TEXT: split_lines(new.text)}, []
    return {}, {}, [_ENCODING_CHANGED]


def _identify_artifact(copy: CrawledEntry) -> tuple[str | None, object]:
    """Return the digest and the inline data, whose canonical digest rounds large numbers."""
    return copy.verdict.artifact_digest, copy.document.get("data")


def _load_artifact(copy: CrawledEntry, load_blob: BlobLoader) -> RenderedArtifact | None:
    content = None
    if "data" in copy.document:
        data = copy.document["data"]
        content = data.encode() if isinstance(data, str) else msgspec.json.encode(data)
    elif digest := copy.verdict.artifact_digest:
        content = load_blob(digest)
    return None if content is None else render_artifact(content, copy.document["type"])


def _render_entry(copy: CrawledEntry | None) -> list[str]:
    """Return the lines of `copy`, without what the artifact's sections already show."""
    if copy is None:
        return []
    entry = _describe_copy(copy)
    del entry["ardor"]["artifact"]["parts"]
    entry.pop("data", None)
    if copy.members:
        entry["ardor"]["members"] = copy.members
    return json.dumps(entry, indent=2, sort_keys=True, ensure_ascii=False).split("\n")


def _describe_copy(copy: CrawledEntry) -> Json:
    parts = [part._asdict() for part in copy.parts]
    artifact = {"digest": copy.verdict.artifact_digest, "parts": parts}
    check_results = {"authority": copy.authority, "signature": copy.verdict.signature}
    return {**copy.document, "ardor": {**check_results, "artifact": artifact}}


def _compute_section_hunks(
    old: dict[str, list[str]], new: dict[str, list[str]]
) -> Iterator[tuple[str, list[str]]]:
    """Yield (title, hunk): `SECTION_ORDER` first, then an archive's files, then the entry."""
    file_titles = sorted((old.keys() | new.keys()) - {*SECTION_ORDER, _ENTRY_SECTION})
    for title in (*SECTION_ORDER, *file_titles, _ENTRY_SECTION):
        if old.get(title) != new.get(title):
            for hunk in compute_hunks(old.get(title, []), new.get(title, [])):
                yield title, hunk


def _read_page(
    hunks: Iterator[tuple[str, list[str]]], baseline_label: str, offset: int
) -> tuple[list[Json], int | None]:
    page: list[tuple[str, list[str]]] = []
    line_count = character_count = 0
    next_offset = None
    for title, hunk in islice(hunks, offset, None):
        if line_count >= _MAX_PAGE_LINES or character_count >= _MAX_PAGE_CHARACTERS:
            next_offset = offset + len(page)
            break
        page.append((title, hunk))
        line_count, character_count = line_count + len(hunk), character_count + sum(map(len, hunk))
    sections = []
    for title, group in groupby(page, key=lambda pair: pair[0]):
        header = [f"--- {baseline_label}: {title}", f"+++ proposed: {title}"]
        sections.append(
            {"title": title, "diff": header + [line for _, hunk in group for line in hunk]}
        )
    return sections, next_offset


def compute_hunks(old_lines: list[str], new_lines: list[str]) -> Iterator[list[str]]:
    """Yield each hunk of a unified diff, beginning with its `@@` header.

    The diff is complete but not always minimal. Long lines are wrapped and long hunks are split.
    """
    old_number = new_number = 1
    lines = list(_align_lines(_wrap_lines(old_lines), _wrap_lines(new_lines)))
    position = 0
    for start, end in _find_changed_ranges(lines):
        old_number, new_number = old_number + start - position, new_number + start - position
        for hunk in batched(lines[start:end], _MAX_HUNK_LINES, strict=False):
            old_count = sum(line[0] != "+" for line in hunk)
            new_count = sum(line[0] != "-" for line in hunk)
            old_range, new_range = (
                f"{number if count else number - 1},{count}"
                for number, count in ((old_number, old_count), (new_number, new_count))
            )
            yield [f"@@ -{old_range} +{new_range} @@", *hunk]
            old_number, new_number = old_number + old_count, new_number + new_count
        position = end


def _wrap_lines(lines: list[str]) -> list[str]:
    return [
        ("↪ " if start else "") + line[start : start + _MAX_LINE_LENGTH]
        for line in lines
        for start in range(0, len(line) or 1, _MAX_LINE_LENGTH)
    ]


def _find_changed_ranges(lines: list[str]) -> list[tuple[int, int]]:
    """Return the index ranges of the added and removed `lines`, with context."""
    ranges: list[tuple[int, int]] = []
    for index, line in enumerate(lines):
        if line[0] != " ":
            start = max(index - _CONTEXT_LINES, 0)
            if ranges and start <= ranges[-1][1]:
                start = ranges.pop()[0]
            ranges.append((start, index + 1 + _CONTEXT_LINES))
    return ranges


def _align_lines(old: list[str], new: list[str]) -> Iterator[str]:
    """Yield every line with its diff prefix: a space, `-` or `+`."""
    old_start = new_start = 0
    for old_index, new_index in [*_find_anchors(old, new), (len(old), len(new))]:
        removed, added = old[old_start:old_index], new[new_start:new_index]
        prefix_count = _count_common_prefix(removed, added)
        suffix_count = _count_common_prefix(
            removed[prefix_count:][::-1], added[prefix_count:][::-1]
        )
        yield from (f" {line}" for line in removed[:prefix_count])
        yield from (f"-{line}" for line in removed[prefix_count : len(removed) - suffix_count])
        yield from (f"+{line}" for line in added[prefix_count : len(added) - suffix_count])
        yield from (f" {line}" for line in old[old_index - suffix_count : old_index + 1])
        old_start, new_start = old_index + 1, new_index + 1


def _count_common_prefix(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next(
        (index for index, (old_line, new_line) in pairs if old_line != new_line),
        min(len(old), len(new)),
    )


def _find_anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Return index pairs of the longest common subsequence of lines unique on both sides."""
    old_counts, new_counts = Counter(old), Counter(new)
    new_indexes = {line: index for index, line in enumerate(new) if new_counts[line] == 1}
    tails: list[int] = []
    predecessors: dict[int, int | None] = {}
    old_indexes: dict[int, int] = {}
    for old_index, line in enumerate(old):
        if old_counts[line] == 1 and (new_index := new_indexes.get(line)) is not None:
            length = bisect_left(tails, new_index)
            predecessors[new_index] = tails[length - 1] if length else None
            old_indexes[new_index] = old_index
            tails[length : length + 1] = [new_index]
    anchors = []
    current = tails[-1] if tails else None
    while current is not None:
        anchors.append((old_indexes[current], current))
        current = predecessors[current]
    return anchors[::-1]
