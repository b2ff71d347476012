"""The rules of a robots.txt file, which `CrawlSession` applies to each request."""

import re

from protego import Protego

from ardor.config import KIB
from ardor.crawl.parsers import InvalidDocumentError, is_html

USER_AGENT_TOKEN = "Ardor"
_MAX_ROBOTS_PARSE_BYTES = 512 * KIB  # RFC 9309 lets the rest be ignored
_AGENTMAP = re.compile(r"^[ \t]*agentmap[ \t]*:[ \t]*([^\s#]+)", re.IGNORECASE | re.MULTILINE)
_ROBOTS_LINE = re.compile(
    r"^[ \t]*(?:#|(?:user-agent|allow|disallow|sitemap|agentmap)[ \t]*:)",
    re.IGNORECASE | re.MULTILINE,
)
_USER_AGENT_LINE = re.compile(
    r"^[ \t]*user[- ]?agent[ \t:]+([^\s#/;(]*).*", re.IGNORECASE | re.MULTILINE
)
"""Its group is the product token, without a version or comment."""


class RobotsRules:
    """A parsed robots.txt. Without `content`, or if `is_enforced` is False, it allows every URL."""

    def __init__(
        self, content: bytes = b"", route: tuple[str, ...] = (), *, is_enforced: bool = True
    ) -> None:
        if len(content) > _MAX_ROBOTS_PARSE_BYTES:
            # Drop the partial last line, which could be a broader rule.
            content = b"\n".join(content[: _MAX_ROBOTS_PARSE_BYTES + 1].splitlines()[:-1])
        text = "\n".join(content.decode("utf-8-sig", errors="replace").splitlines())
        if is_html(content) or (text.strip() and not _ROBOTS_LINE.search(text)):
            raise InvalidDocumentError("the response is not a robots.txt file")
        self._rules = _parse_rules(text) if text and is_enforced else None
        self.route = route
        """The requested URL, followed by each redirect target."""
        self.size = len(content)
        self.agentmaps: list[str] = _AGENTMAP.findall(text)
        self.delay: float = (self._rules and self._rules.crawl_delay(USER_AGENT_TOKEN)) or 0

    def is_allowed(self, url: str) -> bool:
        return not self._rules or bool(self._rules.can_fetch(url, USER_AGENT_TOKEN))


def _parse_rules(text: str) -> Protego:
    """Parse `text`, matching whole product tokens (RFC 9309). Protego also matches a prefix."""

    def normalize_line(match: re.Match[str]) -> str:
        if match[1].strip("*").lower() == USER_AGENT_TOKEN.lower():
            return f"User-agent: {USER_AGENT_TOKEN}"
        return "User-agent: *" if match[1] == "*" else "User-agent: other"

    return Protego.parse(_USER_AGENT_LINE.sub(normalize_line, text))
