"""The texts of an entry that are embedded. They key stored embeddings, so they must not change."""

from collections.abc import Sequence
from typing import NamedTuple

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.serialization import Json
from ardor.search.text import split_identifiers

_MAX_EXAMPLE_QUERIES = 8
_MAX_NAME_SPACES = 3
_MAX_EMBEDDED_CAPABILITIES = 256
_MAX_MAIN_PASSAGE_CHARACTERS = 1_200
_MAX_SHORT_PASSAGE_CHARACTERS = 300


class Passages(NamedTuple):
    main: str
    """The name, description, tags and capabilities."""
    examples: list[str]
    """The representative queries."""
    parts: list[str]


def build_passages(entry: Json, parts: Sequence[ArtifactPart]) -> Passages:
    """Return the truncated passages of `entry` and its `parts`."""
    sentences = (
        " ".join(map(split_identifiers, get_field_strings(entry, "displayName"))),
        " ".join(get_field_strings(entry, "description")).rstrip("."),
        ", ".join(get_field_strings(entry, "tags")),
        ", ".join(map(split_identifiers, get_field_strings(entry, "capabilities"))),
    )
    return Passages(
        ". ".join(filter(None, sentences))[:_MAX_MAIN_PASSAGE_CHARACTERS] or "-",
        get_example_queries(entry),
        [_build_part_passage(part) for part in get_embedded_parts(entry, parts)],
    )


def get_embedded_parts(entry: Json, parts: Sequence[ArtifactPart]) -> Sequence[ArtifactPart]:
    """Return `parts` or, if `entry` has neither parts nor a description, its capability names."""
    if parts or get_field_strings(entry, "description"):
        return parts
    names = dict.fromkeys(get_field_strings(entry, "capabilities"))
    named_parts = [ArtifactPart(name) for name in names if is_plain_name(name)]
    return named_parts[:_MAX_EMBEDDED_CAPABILITIES]


def is_plain_name(text: str) -> bool:
    """Return True if `text` has few enough words to be a name rather than a phrase."""
    return text.count(" ") <= _MAX_NAME_SPACES


def get_field_strings(entry: Json, field: str) -> list[str]:
    """Return the non-blank strings in `entry[field]`, which may be a list or any other value."""
    value = entry.get(field)
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item.strip()]


def get_example_queries(entry: Json) -> list[str]:
    """Return the representative queries of `entry` that are indexed, truncated."""
    queries = get_field_strings(entry, "representativeQueries")[:_MAX_EXAMPLE_QUERIES]
    return [query[:_MAX_SHORT_PASSAGE_CHARACTERS] for query in queries]


def _build_part_passage(part: ArtifactPart) -> str:
    text = " ".join((f"{split_identifiers(part.name)}.", part.description, *part.examples))
    return text[:_MAX_SHORT_PASSAGE_CHARACTERS]
