"""Field extraction and matching for filters and facets.

An entry is reduced to (path, text) pairs, one for each scalar in it. A field selects paths, and is
one of two kinds:

- A term key, which may be dotted, ignores array nesting and compares values as text.
- A path key selects exactly the nodes that RFC 9535 defines, and compares JSON values.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ardor.catalog.identifier import parse_identifier
from ardor.catalog.media import canonicalize_type, get_matching_types
from ardor.catalog.path_keys import PathKey, parse_path_key
from ardor.catalog.serialization import (
    Json,
    TermDefinitions,
    expand_term,
    parse_term_definitions,
    to_list,
)
from ardor.errors import InvalidArgument, format_truncated

type Field = str | PathKey
"""A parsed filter key or facet field: a dotted name, or the selectors of a path key."""

type FilterCondition = tuple[Field, frozenset[str]]
"""A field and its accepted values. An entry matches a filter if it satisfies every condition.

The strings of a path key are enclosed in double quotes, so that "2" and 2 differ.
"""

type FieldPath = tuple[str | None, tuple[str | None, ...], bool]
"""The position and type of a scalar: its dotted name, its steps, and True if it is a string.

A step is a member name, or None for an array element. No term key selects a path whose name is
None, and no path key selects one that has no steps.
"""

type FieldValues = set[tuple[FieldPath, str]]
"""The path and text of each scalar in one entry."""

MAX_PATH_LENGTH = 1024
"""A member with a longer dotted name is served, but cannot be filtered on."""

_UNEXPANDED_MEMBERS = frozenset(
    {"trustManifest", "trustManifests", "publisher", "metadata", "data", "ardor", "host"}
)
_LIFECYCLE_NAMES = frozenset({"ardor.lifecycle", "metadata.status", "metadata.deprecated"})
_DERIVED_NAMES = frozenset({"identifier", "publisher", "type"})


class FieldLookup(NamedTuple):
    """A request for the scalars that `field` selects and whose text is in `texts`."""

    field: Field
    is_string: bool | None
    """Whether the scalars are strings, or None for either."""
    texts: frozenset[str]

    def is_path_match(self, path: FieldPath) -> bool:
        name, steps, is_string = path
        if self.is_string not in (None, is_string):
            return False
        if isinstance(self.field, str):
            return self.field == name
        return len(self.field) == len(steps) and all(
            selector in (None, step) for selector, step in zip(self.field, steps, strict=True)
        )


def extract_field_values(document: Json, host: Json | None = None) -> FieldValues:
    """Return every (path, text) pair of the normalized entry `document` and its `host`."""
    identifier = parse_identifier(document["identifier"])
    derived = {
        "identifier": identifier.key,
        "publisher": identifier.publisher,
        "type": canonicalize_type(document["type"]),
    }
    pairs: FieldValues = set()
    terms = parse_term_definitions(document.get("@context"))
    for name, value in document.items():
        if name in derived and value == derived[name]:
            pairs.add(((name, (name,), True), derived.pop(name)))
        elif name in _UNEXPANDED_MEMBERS and name not in _DERIVED_NAMES:
            _add_scalars(pairs, name, (name,), value, {})
        else:
            pairs |= _extract_term_values(name, value, terms)
    pairs.update(((name, (), True), text) for name, text in derived.items() if text)
    _add_scalars(pairs, "host", (), host, {})
    return pairs


def parse_conditions(filter: Mapping[str, Any], context: Any = None) -> list[FilterCondition]:
    """Convert `filter` to conditions on the pairs that `extract_field_values` returns.

    `context` is the query's `@context`. Raises `InvalidArgument` as `parse_field` does.
    """
    terms = parse_term_definitions(context)
    fields = ((parse_field(key, terms), to_list(values)) for key, values in filter.items())
    return [
        (field, frozenset(text for value in values for text in _normalize_value(field, value)))
        for field, values in fields
    ]


def parse_field(key: str, terms: TermDefinitions) -> Field:
    """Parse `key`, a filter key or a facet field, and expand its JSON-LD terms.

    Raises `InvalidArgument` if it is over `MAX_PATH_LENGTH`, or is an unsupported path key.
    """
    if len(key) <= MAX_PATH_LENGTH:
        parse_key = _parse_path_field if key.startswith("$") else _parse_term_field
        field = parse_key(key, terms)
        if len(get_field_name(field)) <= MAX_PATH_LENGTH:
            return field
    raise InvalidArgument(f"the key {format_truncated(key)} is over {MAX_PATH_LENGTH:,} characters")


def get_field_name(field: Field) -> str:
    """Return the dotted name of `field`, in which a wildcard is `*`."""
    if isinstance(field, str):
        return field
    return ".".join("*" if selector is None else selector for selector in field)


def get_lookups(condition: FilterCondition) -> list[FieldLookup]:
    """Return the lookups of which an entry must match one to satisfy `condition`."""
    field, values = condition
    if isinstance(field, str):
        return [FieldLookup(field, None, values)]
    quoted_values = frozenset(value for value in values if value.startswith('"'))
    lookups = (
        FieldLookup(field, True, frozenset(value[1:-1] for value in quoted_values)),
        FieldLookup(field, False, values - quoted_values),
    )
    return [lookup for lookup in lookups if lookup.texts]


def is_filter_match(pairs: FieldValues, conditions: list[FilterCondition]) -> bool:
    """Return True if an entry's field `pairs` satisfy all `conditions`."""
    return all(
        any(
            text in lookup.texts and lookup.is_path_match(path)
            for lookup in get_lookups(condition)
            for path, text in pairs
        )
        for condition in conditions
    )


def has_lifecycle_condition(conditions: list[FilterCondition]) -> bool:
    """Return True if `conditions` themselves decide whether deprecated entries match."""
    return any(get_field_name(field) in _LIFECYCLE_NAMES for field, _ in conditions)


def has_version_condition(conditions: list[FilterCondition]) -> bool:
    """Return True if `conditions` themselves decide which versions match."""
    return any(get_field_name(field) == "version" for field, _ in conditions)


def format_scalar(value: str | float | bool) -> str:
    """Format `value` for comparison, so that "2", 2 and 2.0 have the same text."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _extract_term_values(name: str, value: Any, terms: TermDefinitions) -> FieldValues:
    """Return the pairs of a publisher's member, under both its written name and its IRI.

    No member can supply a field that the registry derives or verifies.
    """
    pairs: FieldValues = set()
    _add_scalars(pairs, name, (name,), value, {})
    if (terms or ":" in name) and name not in _DERIVED_NAMES:
        iri = expand_term(name, terms)
        if not _is_reserved_name(iri):
            _add_scalars(pairs, iri, (iri,), value, terms)
    if not _is_reserved_name(name):
        return pairs
    return {
        ((None if _is_reserved_name(dotted_name or "") else dotted_name, steps, is_string), text)
        for (dotted_name, steps, is_string), text in pairs
    }


def _is_reserved_name(name: str) -> bool:
    return name in _DERIVED_NAMES or name.partition(".")[0] in ("ardor", "@context")


def _add_scalars(
    pairs: FieldValues,
    name: str,
    steps: tuple[str | None, ...],
    value: Any,
    terms: TermDefinitions,
) -> None:
    """Add each scalar in `value` to `pairs`. `terms` expands names, but never steps."""
    if len(name) > MAX_PATH_LENGTH:
        return
    if isinstance(value, str):
        pairs.add(((name, steps, True), value))
    elif isinstance(value, dict):
        for member, child in value.items():
            segment = expand_term(member, terms) if terms else member
            child_name = name if member == "@value" else f"{name}.{segment}"
            _add_scalars(pairs, child_name, steps and (*steps, member), child, terms)
    elif isinstance(value, list | tuple):
        element_steps = steps and (*steps, None)
        for child in value:
            _add_scalars(pairs, name, element_steps, child, terms)
    elif value is not None:
        pairs.add(((name, steps, False), format_scalar(value)))


def _parse_path_field(key: str, terms: TermDefinitions) -> PathKey:
    first, *rest = parse_path_key(key)
    term = expand_term(str(first), terms)
    # Each member of `ardor` has its own visibility rule, which a wildcard would bypass.
    if term == "ardor" and rest[:1] == [None]:
        raise InvalidArgument(
            f"the key {format_truncated(key)} must name a member of `ardor`, "
            "as in $.ardor.signature"
        )
    return term, *rest


def _parse_term_field(key: str, terms: TermDefinitions) -> str:
    if key in terms:  # a term's name may contain dots
        return expand_term(key, terms)
    first, *rest = expand_term(key, {}).split(".")
    first = expand_term(first, terms)
    if first not in _UNEXPANDED_MEMBERS:
        rest = [expand_term(segment, terms) for segment in rest]
    return ".".join([first, *rest])


def _normalize_value(field: Field, value: str | float | bool) -> Iterator[str]:
    text = format_scalar(value)
    if not isinstance(field, str):
        yield f'"{text}"' if isinstance(value, str) else text
    elif field == "type":
        yield from get_matching_types(text)
    elif field == "publisher":
        yield text.lower()
    else:
        with suppress(InvalidArgument):
            text = parse_identifier(text).key if field == "identifier" else text
        yield text
