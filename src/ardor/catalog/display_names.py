"""The display name of an entry that has no `displayName`, in the order of ARD §4.2."""

from ardor.catalog import media
from ardor.catalog.entry import Entry
from ardor.catalog.identifier import Identifier
from ardor.catalog.serialization import Json, get_distinct_texts, get_object, to_object
from ardor.errors import InvalidArgument

MAX_DERIVED_NAME_LENGTH = 200

SELF_NAMING_TYPES = frozenset(
    {
        media.MCP,
        media.A2A,
        media.CATALOG,
        media.REGISTRY,
        "application/agent-card+json",
        "application/agent-skills+json",
    }
)
"""The types whose artifact has a name, for which ARD §D.2 does not expect a `displayName`."""


def derive_display_name(identifier: Identifier, media_type: str, artifact: object) -> str:
    """Return the name in `artifact`, else the `<name>` of `identifier`, else all of `identifier`.

    `artifact` is inline `data`, fetched bytes or None. `media_type` is canonical.
    """
    document = _parse_artifact(artifact, media_type)
    members = {**document, **get_object(document, "serverInfo")}
    name = members.get("name")
    is_reverse_dns_name = media_type == media.MCP and "/" in str(name)
    artifact_names = get_distinct_texts(
        (
            members.get("title"),
            get_object(members, "info").get("title"),
            get_object(members, "host").get("displayName"),
            None if is_reverse_dns_name else name,
        )
    )
    if artifact_names:
        return artifact_names[0][:MAX_DERIVED_NAME_LENGTH]
    return identifier.components[0] if identifier.components else identifier.text


def resolve_display_name(entry: Entry, content: bytes | None) -> str:
    """Return the display name of `entry`, given the fetched `content` of its `url`."""
    if content and has_derived_name(entry):
        return derive_display_name(entry.identifier, entry.type, content)
    return str(entry.document["displayName"])


def has_derived_name(entry: Entry) -> bool:
    """Return True if the `displayName` of `entry` is not one that its publisher wrote."""
    name = entry.document["displayName"]
    # A `@context` can give the member another name.
    return all(
        value != name
        for member, value in entry.published.items()
        if member == "displayName" or member not in entry.document
    )


def _parse_artifact(artifact: object, media_type: str) -> Json:
    if not isinstance(artifact, str | bytes):
        return to_object(artifact)
    from ardor.catalog.artifacts import parse_artifact_content  # loads YAML and archive modules

    content = artifact.encode(errors="replace") if isinstance(artifact, str) else artifact
    try:
        return to_object(parse_artifact_content(content, media_type)[0])
    except InvalidArgument:
        return {}
