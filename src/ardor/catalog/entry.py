"""The catalog entry model, with its lifecycle and the revocation targets that cover it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ardor.catalog.identifier import Identifier
from ardor.catalog.media import canonicalize_type
from ardor.catalog.serialization import Json

RESERVED_MEMBERS = ("ardor", "score", "source")
"""Members that a registry adds to a result. They are dropped from publisher and upstream input."""

INVENTORY_FIELDS = ("owner", "region", "dataClassification", "cost", "auth", "scopes")
"""The members of `metadata` that an operator may set, and that policy rules can rely on."""

Lifecycle = Literal["testing", "stable", "deprecated", "retired"]

RevocationKind = Literal["identifier", "tool", "digest", "publisher", "key", "source", "upstream"]

RevocationTarget = tuple[str, str, str]
"""A revocation's kind, value and version. An empty version covers all versions.

The value of a `tool` target is the entry's key, a space and the tool's name."""


class ArtifactPart(NamedTuple):
    """A tool, skill or operation inside a resource. It is stored as an array, in field order."""

    name: str
    description: str = ""
    examples: tuple[str, ...] = ()


@dataclass(slots=True)
class Entry:
    """A validated catalog entry, in normal form and as published."""

    identifier: Identifier
    document: Json
    """The normal form, which is indexed and served."""
    published: Json
    """The entry as its publisher wrote it, which signatures cover."""
    pointer: str = ""
    """The JSON pointer to the entry in its manifest."""
    host: Json | None = None
    """The `host` of the manifest that lists it."""
    depth: int = 0
    """The number of inline catalogs that enclose it."""
    members: tuple[tuple[str, str], ...] = ()
    """For an inline catalog, the key and version of each of its entries. `document` omits those
    entries, so that an excluded entry cannot be read through its parent."""

    @property
    def key(self) -> str:
        return self.identifier.key

    @property
    def publisher(self) -> str:
        return self.identifier.publisher

    @property
    def version(self) -> str:
        """The version, or an empty string if the entry has none."""
        return str(self.document.get("version", ""))

    @property
    def type(self) -> str:
        """The canonical media type."""
        return canonicalize_type(self.document["type"])


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 digest of `content` in ARD's `sha256:<hex>` format."""
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def get_lifecycle(document: Json, override: Json | None = None) -> Lifecycle:
    """Return the lifecycle in the operator's `override`, or else in `document`'s metadata."""
    lifecycle: Lifecycle | None = override.get("lifecycle") if override else None
    metadata = document.get("metadata")
    if lifecycle or not metadata:
        return lifecycle or "stable"
    status = str(metadata.get("status")).strip().lower()
    if status == "retired":
        return "retired"
    if status == "deprecated" or str(metadata.get("deprecated")).lower() in ("true", "1", "yes"):
        return "deprecated"
    return "testing" if status == "testing" else "stable"


def get_revocation_targets(
    identifier: Identifier, version: str, digests: Iterable[str] = (), keys: Iterable[str] = ()
) -> set[RevocationTarget]:
    """Return every target whose revocation covers this version of an entry.

    `digests` are its artifact digests and `keys` its signing keys. Revoking a publisher also covers
    its subdomains.
    """
    labels = identifier.publisher.split(".")
    return {
        ("identifier", identifier.key, ""),
        ("identifier", identifier.key, version),
        *(("publisher", ".".join(labels[index:]), "") for index in range(len(labels) - 1)),
        *(("digest", digest.lower(), "") for digest in digests),
        *(("key", key, "") for key in keys),
    }


def build_tool_target(key: str, version: str, tool_name: str) -> RevocationTarget:
    """Return the target that revokes only the tool `tool_name` of the entry `key`."""
    return "tool", " ".join((key, *tool_name.split())), version


def split_tool_target(target: RevocationTarget) -> tuple[RevocationTarget, str]:
    """Return the target of the whole entry and the tool's name, or else `target` and ""."""
    kind, value, version = target
    if kind != "tool":
        return target, ""
    key, _, tool_name = value.partition(" ")
    return ("identifier", key, version), tool_name
