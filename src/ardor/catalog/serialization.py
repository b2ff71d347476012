"""JSON values: parsing, lenient accessors, JSON-LD terms and timestamps.

The accessors accept any untrusted value and never raise. JSON-LD terms are resolved from inline
contexts only; a remote context is never fetched.
"""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

Json = dict[str, Any]

_SEPARATOR_PATTERN = re.compile(r"[\s,:]*")

ARD_NAMESPACE = "https://agenticresourcediscovery.org/ns#"
_BASE_PREFIXES = {"ard": ARD_NAMESPACE}
_TYPE_IRI = f"{ARD_NAMESPACE}mediaType"

CORE_MEMBERS = frozenset(
    {
        "identifier",
        "displayName",
        "type",
        "url",
        "data",
        "description",
        "tags",
        "capabilities",
        "representativeQueries",
        "version",
        "updatedAt",
        "metadata",
        "digest",
        "trustManifest",
        "trustManifests",
    }
)

MAX_IRI_LENGTH = 512
"""A longer definition is ignored, because every use of its term would copy it."""

_PROTECTED_TERMS = CORE_MEMBERS | {"ardor", "host", "publisher"}

TermDefinitions = dict[str, str]

_RFC3339_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)


class DuplicateKeyObject(dict[str, Any]):
    """An object with a duplicate key. It keeps the last value, and no signature may cover it."""


def parse_json(text: str | bytes) -> Any:
    """Parse `text`, marking objects that have duplicate keys as `DuplicateKeyObject`.

    Raises `ValueError` for invalid JSON and `RecursionError` for excessive nesting.
    """
    return json.loads(text, object_pairs_hook=_build_object)


def estimate_value_count(text: bytes) -> int:
    """Return an upper bound on the number of nested values in `text`, without parsing it.

    Every nested value follows a comma or an opening bracket.
    """
    return sum(map(text.count, b",[{"))


def _build_object(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    return members if len(members) == len(pairs) else DuplicateKeyObject(members)


def iter_containers(value: Any) -> Iterator[tuple[int, Any]]:
    """Yield (depth, container) for each object and array in `value`. The root has depth 1."""
    pending = [(1, value)]
    while pending:
        depth, node = pending.pop()
        if isinstance(node, dict | list):
            yield depth, node
            children = node.values() if isinstance(node, dict) else node
            pending.extend((depth + 1, child) for child in children)


def has_duplicate_keys(value: Any) -> bool:
    """Return True if any object in `value`, a result of `parse_json`, had a duplicate key."""
    pending = [value]
    for node in pending:  # breadth first: the loop appends to `pending`
        if type(node) is dict:
            pending += node.values()
        elif type(node) is list:
            pending += node
        elif type(node) is DuplicateKeyObject:
            return True
    return False


def has_non_finite_number(value: Any) -> bool:
    """Return True if `value` contains NaN or an infinity, which only Python's parser allows."""
    return any(
        isinstance(child, float) and not math.isfinite(child)
        for _, node in iter_containers(value)
        for child in (node.values() if isinstance(node, dict) else node)
    )


class PointerLocator:
    """Locates JSON pointers in valid JSON text, scanning only the containers on their paths."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._decode_value = json.JSONDecoder().raw_decode
        self._child_offsets: dict[int, dict[str, int]] = {}

    def get_position(self, pointer: str) -> tuple[int, int]:
        """Return the 1-based line and column of `pointer`, or of its nearest existing ancestor."""
        offset = self._skip_separators(0)
        for token in pointer.split("/")[1:]:
            child = self._get_child_offsets(offset).get(token.replace("~1", "/").replace("~0", "~"))
            if child is None:
                break
            offset = child
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer(r"\r\n?|\n", self._text))]

    def _skip_separators(self, offset: int) -> int:
        match = _SEPARATOR_PATTERN.match(self._text, offset)
        return match.end() if match else offset

    def _get_child_offsets(self, start: int) -> dict[str, int]:
        if start not in self._child_offsets:
            children = self._child_offsets[start] = {}
            opener, offset = self._text[start], self._skip_separators(start + 1)
            while opener in "{[" and self._text[offset] not in "}]":
                name = str(len(children))
                if opener == "{":
                    name, end = self._decode_value(self._text, offset)
                    offset = self._skip_separators(end)
                children[name] = offset
                offset = self._skip_separators(self._decode_value(self._text, offset)[1])
        return self._child_offsets[start]


def to_list(value: Any) -> list[Any]:
    """Return `value` as a list. As in JSON-LD, a bare value is one item and null is none."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def to_object(value: Any) -> Json:
    """Return `value` if it is an object, or else an empty object."""
    return value if isinstance(value, dict) else {}


def to_objects(value: Any) -> list[Json]:
    """Return the objects in `value`, which is an array or a single bare object."""
    return filter_objects(to_list(value))


def filter_objects(value: Any) -> list[Json]:
    """Return the objects in the array `value`. Unlike `to_objects`, ignore a bare object."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_object(parent: Json, name: str) -> Json:
    """Return the member `name` of `parent` if it is an object, or else an empty object."""
    return to_object(parent.get(name))


def get_string(parent: Json, *names: str) -> str:
    """Return the first member among `names` that is a non-empty string, unchanged, or ""."""
    for name in names:
        if isinstance(value := parent.get(name), str) and value:
            return value
    return ""


def get_first_text(*candidates: Any) -> str:
    """Return the first non-blank string or number as one line of valid Unicode, or ""."""
    for value in candidates:
        if type(value) in (str, int, float) and (line := " ".join(str(value).split())):
            return line.encode(errors="replace").decode()
    return ""


def get_distinct_texts(values: Iterable[Any]) -> tuple[str, ...]:
    """Return the distinct non-blank strings in `values`, in order, each on one line."""
    lines = (get_first_text(value) for value in values if isinstance(value, str))
    return tuple(dict.fromkeys(filter(None, lines)))


def parse_term_definitions(context: Any) -> TermDefinitions:
    """Return the prefixes and terms that `context` defines inline. The last definition applies."""
    terms: TermDefinitions = {}
    for item in to_list(context):
        for term, definition in item.items() if isinstance(item, dict) else ():
            iri = definition.get("@id") if isinstance(definition, dict) else definition
            is_definable = not term.startswith("@") and term not in _PROTECTED_TERMS
            if is_definable and isinstance(iri, str) and len(iri) <= MAX_IRI_LENGTH:
                terms[term] = iri
    return terms


def expand_term(name: str, terms: TermDefinitions) -> str:
    """Return the IRI that `terms` gives the member `name`. ARD members keep their short names."""
    name = terms.get(name, name)
    prefix, colon, suffix = name.partition(":")
    namespace = terms.get(prefix, _BASE_PREFIXES.get(prefix)) if colon else None
    if namespace is not None and not suffix.startswith("//"):
        name = namespace + suffix
    return "type" if name == _TYPE_IRI else name.removeprefix(ARD_NAMESPACE)


def parse_time(value: object) -> datetime | None:
    """Parse an ISO 8601 date or time, in UTC unless it has an offset. Return None if invalid."""
    try:
        instant = datetime.fromisoformat(str(value).strip().upper())
        return instant.astimezone(UTC) if instant.tzinfo else instant.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        return None


def is_rfc3339(value: object) -> bool:
    return isinstance(value, str) and bool(_RFC3339_PATTERN.fullmatch(value) and parse_time(value))


def format_time(instant: datetime | float) -> str:
    """Format a datetime or Unix timestamp as RFC 3339 in UTC, with whole seconds."""
    if not isinstance(instant, datetime):
        instant = datetime.fromtimestamp(instant, UTC)
    return instant.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def encode_json(document: Json) -> bytes:
    """Encode `document` as indented UTF-8 JSON. Raises `ValueError` for NaN or an infinity."""
    return f"{json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)}\n".encode()
