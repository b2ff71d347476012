"""Text matching for audit filters.

It runs in Python, because SQLite folds only ASCII, PostgreSQL's folding depends on its locale, and
neither can match the decoded text of an event, whose JSON is stored exactly as it was hashed.
"""

import json
import unicodedata
from collections.abc import Iterator
from typing import Any

from ardor.catalog.serialization import Json

_CALLER_ID_PREFIXES = ("token:", "oidc:")
_BUILT_IN_CALLER_IDS = ("admin", "anonymous", "system")


def fold_text(text: str) -> str:
    """Return `text` in a form that ignores case and Unicode normalization."""
    return unicodedata.normalize("NFKC", text).casefold()


def is_caller_id(text: str) -> bool:
    """Return True if `text` is a whole caller ID, as opposed to part of an ID or a name."""
    return text in _BUILT_IN_CALLER_IDS or text.startswith(_CALLER_ID_PREFIXES)


def get_caller_text(caller_id: str, record: Json | str) -> str:
    """Return the ID and the name of the caller in `record`, a search record or an event's JSON."""
    members = json.loads(record) if isinstance(record, str) else record
    return f"{caller_id}\n{members.get('callerName', '')}"


def get_event_text(action: str, detail: str) -> str:
    """Return an event's `action`, its JSON `detail`, and the strings in that without escapes."""
    if "\\" not in detail:
        return f"{action} {detail}"
    members = json.loads(detail)
    return "\n".join(
        [f"{action} {json.dumps(members, ensure_ascii=False)}", *_iter_strings(members)]
    )


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(child)
