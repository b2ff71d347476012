"""The page that validates a pasted catalog."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from starlette.responses import Response

from ardor.catalog.findings import Finding, Severity
from ardor.errors import InvalidArgument, Unauthenticated
from ardor.policy.authorization import require_role
from ardor.publish.validation import validate_bytes
from ardor.server.console.request import ConsoleRequest

_MAX_DISPLAYED_FINDINGS = 200
_CONTEXT_LINE_COUNT = 2
_EXCERPT_LENGTH = 160
_EXCERPT_PREFIX_LENGTH = 20
"""Characters shown before a finding in a line that is longer than `_EXCERPT_LENGTH`."""


class Excerpt(NamedTuple):
    line_number: int
    text: str
    findings: list[Finding]
    is_after_gap: bool
    """True if the preceding line is omitted."""


def show_check(request: ConsoleRequest) -> Response:
    require_role(request.caller, "reader")
    return request.render_page("check", manifest=None, excerpts=[])


def submit_check(request: ConsoleRequest) -> Response:
    """Validate a pasted catalog and show its findings. Nothing is stored or fetched."""
    try:
        require_role(request.caller, "reader")
    except Unauthenticated:  # a redirect to the sign-in page would lose the text
        request.error = Unauthenticated("your session has ended, so the catalog was not checked")
        return request.render_page("check", manifest=None, excerpts=[])
    text = request.get_field("catalog")
    if not text.strip():
        raise InvalidArgument("paste a catalog first")
    manifest = validate_bytes(text.encode(errors="replace"), "", request.registry.settings.limits)
    sorted_findings = sorted(
        manifest.findings, key=lambda finding: list(Severity).index(finding.severity)
    )
    response = request.render_page(
        "check",
        manifest=manifest,
        counts=Counter(finding.severity.value for finding in sorted_findings),
        excerpts=build_excerpts(text, sorted_findings[:_MAX_DISPLAYED_FINDINGS]),
        omitted_count=len(sorted_findings[_MAX_DISPLAYED_FINDINGS:]),
    )
    # The browser's Back button can show the response to a POST only if it was stored.
    response.headers["Cache-Control"] = "private, no-cache"
    return response


def build_excerpts(text: str, findings: list[Finding]) -> list[Excerpt]:
    """Return the lines of `text` around `findings`. A long line gives one excerpt per finding."""
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    findings_by_position: dict[tuple[int, int], list[Finding]] = defaultdict(list)
    for finding in findings:
        number, column = min(finding.line or 1, len(lines)), (finding.column or 1) - 1
        is_long = len(lines[number - 1]) > _EXCERPT_LENGTH
        findings_by_position[
            number, max(column - _EXCERPT_PREFIX_LENGTH, 0) if is_long else 0
        ].append(finding)
    finding_lines = {number for number, _ in findings_by_position}
    context_lines = {
        number + step
        for number in finding_lines
        for step in range(-_CONTEXT_LINE_COUNT, _CONTEXT_LINE_COUNT + 1)
    }
    positions = sorted(
        [
            *findings_by_position,
            *((number, 0) for number in context_lines - finding_lines if 1 <= number <= len(lines)),
        ]
    )
    return [
        Excerpt(
            number,
            _slice_line(lines[number - 1], start),
            findings_by_position[number, start],
            number > 1 and number - 1 not in context_lines,
        )
        for number, start in positions
    ]


def _slice_line(line: str, start: int) -> str:
    end = start + _EXCERPT_LENGTH
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))
