"""The resolution and order of versions, which search, lookup, federation and the client share."""

import re
from collections.abc import Sequence
from typing import Any

from semver import Version

from ardor.catalog.entry import get_lifecycle
from ardor.catalog.identifier import is_publisher_identity, parse_identifier
from ardor.catalog.serialization import Json, get_string, parse_time, to_object, to_objects
from ardor.errors import InvalidArgument

_RELEASE_PATTERN = re.compile(r"v?(\d{4}-\d\d-\d\d|\d+(?:\.\d+)*)([^+]*)", re.ASCII | re.IGNORECASE)
_PRERELEASE_LABEL = re.compile(
    r"[-._ ]?(?:[abcm]\d|(?:alpha|beta|rc|pre|preview|dev|snapshot|nightly|canary)(?![a-z]))",
    re.IGNORECASE,
)
_NUMBER_PATTERN = re.compile(r"(\d+)", re.ASCII)


def order_versions(versions: Sequence[tuple[str, str | None]]) -> list[int]:
    """Return the indexes of the (version, updatedAt) pairs in `versions`, with the latest last.

    As in ARD section 4.6, SemVer precedence applies if every version is valid SemVer 2.0.0, and
    otherwise `updatedAt` if every pair has one. Release numbers decide the remaining cases and
    ties. The order of `versions` never affects the result.
    """
    keys: list[Any]
    try:
        keys = [(Version.parse(version), version) for version, _ in versions]
    except ValueError:
        times = [parse_time(updated_at) for _, updated_at in versions]
        timestamps = [time.timestamp() if time else float("-inf") for time in times]
        has_all_times = all(times)
        keys = [
            (timestamp if has_all_times else 0, _compute_release_key(version), timestamp, version)
            for (version, _), timestamp in zip(versions, timestamps, strict=True)
        ]
    return sorted(range(len(keys)), key=keys.__getitem__)


def select_latest_entry(entries: Sequence[Json]) -> Json:
    """Return the latest of `entries`, preferring those that are not deprecated, as lookup does."""
    candidates = [entry for entry in entries if not _is_deprecated(entry)] or entries
    versions = [(str(entry.get("version", "")), entry.get("updatedAt")) for entry in candidates]
    return candidates[order_versions(versions)[-1]]


def strip_resolved_version(result: Json) -> Json:
    """Return the search `result` without a `version` that a registry took from the artifact.

    Ardor marks such a version. Another registry does not, but the subject of the publisher's trust
    manifest has a version exactly when the published entry has one.
    """
    if annotations := to_object(result.get("ardor")):
        is_resolved = annotations.get("versionSource") == "artifact"
    else:
        subjects = _get_publisher_subjects(result)
        is_resolved = bool(subjects) and not any("version" in subject for subject in subjects)
    if is_resolved:
        return {name: value for name, value in result.items() if name != "version"}
    return result


def is_semver(version: str) -> bool:
    """Return True if `version` is valid Semantic Versioning 2.0.0."""
    return bool(Version.is_valid(version))


def is_prerelease(version: str) -> bool:
    """Return True for a SemVer pre-release, or a label such as those of `1.0rc1` and `2.dev3`."""
    if not (match := _RELEASE_PATTERN.match(version)):
        return False
    release, suffix = match.groups()
    is_semver_prerelease = release.count(".") == 2 and suffix.startswith("-")
    return is_semver_prerelease or bool(_PRERELEASE_LABEL.match(suffix))


def _get_publisher_subjects(result: Json) -> list[Json]:
    try:
        identifier = parse_identifier(get_string(result, "identifier"))
    except InvalidArgument:
        return []
    return [
        manifest["subject"]
        for manifest in to_objects(result.get("trustManifests"))
        if isinstance(manifest.get("subject"), dict)
        and is_publisher_identity(manifest.get("contributor"), identifier)
    ]


def _is_deprecated(entry: Json) -> bool:
    annotations = entry.get("ardor")
    if isinstance(annotations, dict) and "lifecycle" in annotations:
        return bool(annotations["lifecycle"] == "deprecated")
    return isinstance(entry.get("metadata"), dict) and get_lifecycle(entry) == "deprecated"


def _compute_release_key(version: str) -> tuple[Any, ...]:
    """Order by release numbers, then a pre-release before its release, then by suffix."""
    if not (match := _RELEASE_PATTERN.match(version)):
        return ()
    numbers = [_compute_number_key(digits) for digits in _NUMBER_PATTERN.findall(match[1])]
    while numbers and numbers[-1] == _compute_number_key("0"):
        numbers.pop()
    suffix = [
        _compute_number_key(token) if index % 2 else token.strip("-._ ").lower()
        for index, token in enumerate(_NUMBER_PATTERN.split(match[2]))
    ]
    return numbers, not is_prerelease(version), suffix


def _compute_number_key(digits: str) -> tuple[int, str]:
    """Order `digits` numerically without `int`, which limits the length of its input."""
    significant_digits = digits.lstrip("0")
    return len(significant_digits), significant_digits
