"""Names build inputs and converts them to catalog entries.

All text in an entry comes from the artifact or the project file. None is generated.
"""

import hashlib
import re
from collections.abc import Iterable
from itertools import chain, pairwise, zip_longest

from ardor.catalog import media
from ardor.catalog.artifacts import SKILL_GZIP, SKILL_ZIP, Artifact
from ardor.catalog.entry import compute_digest
from ardor.catalog.naming import IdentifierForm, create_entry_name
from ardor.catalog.serialization import Json, format_time
from ardor.errors import InvalidArgument
from ardor.publish.inputs import BuildInput
from ardor.publish.project import (
    MAX_QUERIES,
    MIN_QUERIES,
    PROJECT_FILE,
    InventoryConfig,
)
from ardor.trust.schemes import omit_members

_MAX_DESCRIPTION_LENGTH = 2_000
_MAX_CAPABILITIES = 256
_MAX_FILE_STEM_LENGTH = 120
_FILE_HASH_LENGTH = 12

_FILE_EXTENSIONS = {media.SKILL: "md", SKILL_ZIP: "zip", SKILL_GZIP: "tar.gz"}


def assign_names(
    inputs: Iterable[BuildInput], publisher: str, form: IdentifierForm
) -> list[tuple[str, BuildInput]]:
    """Return each input with its entry name, sorted by name and version.

    Raises `InvalidArgument` if two inputs share a name, unless the project file assigns that
    name to both and their versions differ.
    """
    named_inputs = [(get_entry_name(item, publisher, form), item) for item in inputs]
    named_inputs.sort(key=lambda pair: (pair[0], pair[1].version))
    collisions = [
        f"{first.source} and {second.source} would both be urn:air:{publisher}:{name}"
        for (name, first), (next_name, second) in pairwise(named_inputs)
        if name == next_name and not _is_version_pair(first, second)
    ]
    if collisions:
        fix = f"Set a different `name` for one in {PROJECT_FILE}, which `ardor init` writes."
        raise InvalidArgument("\n".join([*collisions, fix]))
    return named_inputs


def get_entry_name(item: BuildInput, publisher: str, form: IdentifierForm) -> str:
    """Return the project file's name for `item`, or else one derived from its artifact."""
    artifact = item.artifact
    return item.resource.name or create_entry_name(publisher, artifact.name, artifact.type, form)


def get_artifact_path(name: str, item: BuildInput) -> str:
    """Return the artifact's path in the output directory.

    The path includes a content hash, so that no cache pairs an old artifact with a new digest.
    """
    stem = re.sub("[:/]", "-", name.lower()).lstrip(".")[:_MAX_FILE_STEM_LENGTH]
    content_hash = hashlib.sha256(item.content).hexdigest()[:_FILE_HASH_LENGTH]
    return f"artifacts/{stem}-{content_hash}.{_FILE_EXTENSIONS.get(item.artifact.type, 'json')}"


def build_entry(
    name: str, item: BuildInput, publisher: str, base_url: str, defaults: InventoryConfig
) -> Json:
    """Build the unsigned entry for `item`. Project file values override the artifact's."""
    artifact, resource = item.artifact, item.resource
    capabilities = [tool.name for tool in artifact.tools[:_MAX_CAPABILITIES]]
    attestations = [
        attestation.model_dump(by_alias=True, exclude_none=True)
        for attestation in resource.attestations
    ]
    identity = {"identity": f"did:web:{publisher}", "identityType": "did"}
    entry = {
        "identifier": f"urn:air:{publisher}:{name}",
        "displayName": resource.display_name or artifact.title or artifact.name or name,
        "type": artifact.type,
        "url": item.artifact_url or f"{base_url}/{get_artifact_path(name, item)}",
        "digest": item.content and compute_digest(item.content),
        "description": resource.description or artifact.description[:_MAX_DESCRIPTION_LENGTH],
        "version": item.version,
        "updatedAt": resource.updated_at and format_time(resource.updated_at),
        "tags": list(artifact.tags if resource.tags is None else resource.tags),
        "capabilities": capabilities if resource.capabilities is None else [*resource.capabilities],
        "representativeQueries": list(resource.queries or _select_example_queries(artifact)),
        "metadata": dict(sorted((defaults.to_metadata() | resource.to_metadata()).items())),
        "trustManifest": attestations and {**identity, "attestations": attestations},
        "trustManifests": attestations and [_build_publisher_manifest(publisher, attestations)],
    }
    return {member: value for member, value in entry.items() if value}


def _build_publisher_manifest(publisher: str, attestations: list[Json]) -> Json:
    """Build the v1.0 form of `attestations`, whose schema has no `mediaType`."""
    return {
        "contributor": f"did:web:{publisher}",
        "attestations": [omit_members(attestation, "mediaType") for attestation in attestations],
    }


def _is_version_pair(first: BuildInput, second: BuildInput) -> bool:
    is_explicit = all(item.resource.name and item.version for item in (first, second))
    return is_explicit and first.version != second.version


def _select_example_queries(artifact: Artifact) -> list[str]:
    """Select examples round-robin from the parts, or none if the spec's minimum is not met."""
    rounds = zip_longest(artifact.examples, *(part.examples for part in artifact.parts))
    queries = {text.casefold(): text for text in chain.from_iterable(rounds) if text}
    return list(queries.values())[:MAX_QUERIES] if len(queries) >= MIN_QUERIES else []
