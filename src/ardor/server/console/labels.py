"""Labels for types and trust. An unverified claim never has the style of a passed check."""

from typing import Literal, NamedTuple

from ardor.catalog import media
from ardor.catalog.serialization import Json, get_distinct_texts, to_object, to_objects


class ResourceTypeLabel(NamedTuple):
    label: str
    icon: str
    parts_heading: str = "Contents"


class Badge(NamedTuple):
    tone: Literal["verified", "claimed", "neutral", "warn", "bad"]
    label: str
    description: str


_MAX_ATTESTATION_BADGES = 4
"""Applies separately to verified and to claimed attestations."""
_MAX_ATTESTATION_NAME_LENGTH = 40
_ICONS_AND_PARTS = {
    media.MCP: ("server", "Tools"),
    media.A2A: ("agent", "Skills"),
    media.OPENAPI: ("docs", "Operations"),
    media.REGISTRY: ("sources",),
    media.CATALOG: ("sources",),
    media.WORKFLOW: ("workflow", "Workflows"),
    **dict.fromkeys(media.SKILL_PACKAGINGS, ("skill",)),
}
AUTHORITY_BADGES = {
    "origin": Badge(
        "verified", "Publisher's domain", "It was found over HTTPS through its publisher's domain."
    ),
    "signed": Badge(
        "verified", "Publisher's key", "Its publisher's key signed the whole entry or catalog."
    ),
    "operator": Badge(
        "neutral", "Added by the operator", "This registry's operator vouches for its source."
    ),
    "imported": Badge(
        "claimed", "Imported", "It comes from another kind of registry, and was not verified here."
    ),
    "upstream": Badge(
        "claimed", "From an upstream", "Another registry returned it. It was not verified here."
    ),
    "unproven": Badge(
        "warn", "Origin unproven", "Nothing proves who published it. A curator approved it."
    ),
}
SIGNATURE_BADGES = {
    "valid": Badge("verified", "Signature verified", "Its publisher's signature is valid."),
    "absent": Badge("neutral", "Unsigned", "Its publisher did not sign it."),
    "unverifiable": Badge(
        "claimed", "Signature claimed", "It carries a signature that could not be checked."
    ),
    "invalid": Badge("bad", "Signature invalid", "Its signature is invalid or has expired."),
}
_DIGEST_BADGES = {
    "matches": Badge("verified", "Digest verified", "The artifact matches the stated digest."),
    "absent": Badge("neutral", "No digest", "The entry states no digest for its artifact."),
    "unchecked": Badge("claimed", "Digest claimed", "The artifact has not been compared with it."),
    "mismatch": Badge("bad", "Digest differs", "The artifact does not match the stated digest."),
}
SOURCE_KINDS = {
    "file": "A file on the registry's server",
    "folder": "A directory on the registry's server",
    "url": "A catalog's URL",
    "domain": "A publisher's domain",
    "mcp-registry": "An MCP registry",
    "submission": "A submission to this registry",
}
STATE_TONES = {
    "issuer verified": "verified",
    **dict.fromkeys(("claimed", "digest matches"), "claimed"),
    **dict.fromkeys(("passed", "ok", "fetched", "succeeded", "accepted"), "good"),
    **dict.fromkeys(("incomplete", "held", "kept", "warning", "testing", "deprecated"), "warn"),
    **dict.fromkeys(("failed", "expired", "failing", "faulty", "rejected", "refused"), "bad"),
    "degraded": "warn",
    **dict.fromkeys(("error", "hidden", "quarantined"), "bad"),
}
"""The badge style of each state. Any other state is neutral."""


def get_resource_label(media_type: str) -> ResourceTypeLabel:
    """Return the label, icon and parts heading for `media_type`."""
    return ResourceTypeLabel(
        media.get_type_label(media_type),
        *_ICONS_AND_PARTS.get(media.canonicalize_type(media_type), ("box",)),
    )


def get_digest_badge(entry: Json) -> Badge:
    """Return the digest badge. An unsigned entry's digest of its own inline data proves nothing."""
    state, signature = entry["ardor"]["digest"], entry["ardor"]["signature"]
    is_inline = str(entry.get("url", "data:")).lower().startswith("data:")
    if state == "matches" and is_inline and signature != "valid":
        description = "The unsigned entry contains both the artifact and its digest."
        return Badge("neutral", "Digest consistent", description)
    return _DIGEST_BADGES[state]


def get_badges(entry: Json) -> list[Badge]:
    """Return the badges of `entry`: the registry's checks, then the publisher's claims."""
    annotations = entry["ardor"]
    badges = [
        AUTHORITY_BADGES[annotations["authority"]],
        SIGNATURE_BADGES[annotations["signature"]],
    ]
    if annotations["digest"] != "absent":
        badges.append(get_digest_badge(entry))
    verified_types = annotations.get("attestations", [])
    manifests = [to_object(entry.get("trustManifest")), *to_objects(entry.get("trustManifests"))]
    claimed_types = get_distinct_texts(
        attestation.get("type")
        for manifest in manifests
        for attestation in to_objects(manifest.get("attestations"))
    )
    badges += [
        Badge(
            "verified",
            f"Verified: {name[:_MAX_ATTESTATION_NAME_LENGTH]}",
            "Its issuer's signature was checked.",
        )
        for name in verified_types[:_MAX_ATTESTATION_BADGES]
    ]
    return badges + [
        Badge(
            "claimed",
            f"Claimed: {name[:_MAX_ATTESTATION_NAME_LENGTH]}",
            "The entry claims it. It is not verified.",
        )
        for name in [claim for claim in claimed_types if claim not in verified_types][
            :_MAX_ATTESTATION_BADGES
        ]
    ]
