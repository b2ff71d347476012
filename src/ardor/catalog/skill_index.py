"""Converts between catalog entries and an Agent Skills index (discovery draft 0.2.0)."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urldefrag, urljoin, urlsplit

from ardor.catalog import media
from ardor.catalog.findings import ENTRY_MALFORMED, Finding
from ardor.catalog.identifier import is_domain
from ardor.catalog.naming import create_slug, mint_identifier
from ardor.catalog.serialization import Json, get_string, to_object

SKILL_INDEX_PATH = "/.well-known/agent-skills/index.json"

_SCHEMA_URL = "https://schemas.agentskills.io/discovery/0.2.0/schema.json"
_ZIP, _GZIP = "application/agent-skills+zip", "application/agent-skills+gzip"
_INDEX_TYPES = {media.SKILL: "skill-md", _ZIP: "archive", _GZIP: "archive"}
_MAX_DESCRIPTION_LENGTH = 1024


def build_skill_index(named_entries: Iterable[tuple[str, Json]]) -> Json:
    """Build the index of (skill name, entry) pairs. The last entry of each name is listed."""
    skills = {
        name: {
            "name": name,
            "type": _INDEX_TYPES[entry["type"]],
            "description": entry.get("description", name)[:_MAX_DESCRIPTION_LENGTH],
            "url": entry["url"],
            "digest": entry["digest"],
        }
        for name, entry in named_entries
    }
    return {"$schema": _SCHEMA_URL, "skills": list(skills.values())}


def is_skill_index(root: Any, location: str) -> bool:
    """Return True if `root`, fetched from the URL `location`, is an index of a known version."""
    root = to_object(root)
    has_known_schema = root.get("$schema") == _SCHEMA_URL or (
        "$schema" not in root and location.endswith("skills/index.json")
    )
    is_index = isinstance(root.get("skills"), list) and "entries" not in root
    return has_known_schema and is_index and location.startswith(("https://", "http://"))


def convert_skill_index(root: Json, url: str) -> tuple[Json, list[Finding]]:
    """Return the index `root` as a catalog, with an error for each unusable skill.

    The publisher is the host of `url`. As the draft requires, an unknown `type` is skipped.
    """
    entries, findings = [], []
    for index, skill in enumerate(map(to_object, root["skills"])):
        if skill.get("type", "skill-md") not in ("skill-md", "archive"):
            continue
        if entry := _convert_skill(skill, url, requires_digest="$schema" in root):
            entries.append(entry)
        else:
            message = f"skill {index} of the index needs a `name`, one `url` and its `digest`"
            finding_type = ENTRY_MALFORMED._replace(fix=f"Write the index as {_SCHEMA_URL} does.")
            findings.append(finding_type.create_finding(f"/entries/{index}", message))
    return {"specVersion": "1.0", "entries": entries}, findings


def _convert_skill(skill: Json, index_url: str, *, requires_digest: bool) -> Json | None:
    name, reference, digest = (get_string(skill, member) for member in ("name", "url", "digest"))
    if not name.isprintable() or not name or (requires_digest and not digest):
        return None
    if not reference and skill.get("files") == ["SKILL.md"]:  # draft 0.1.0
        reference = f"{quote(name)}/SKILL.md"
    url = ""
    with suppress(ValueError):
        url = reference and urljoin(index_url, reference)
    if not url:
        return None
    media_type = media.SKILL
    if skill.get("type") == "archive":
        media_type = _ZIP if urlsplit(url).path.lower().endswith(".zip") else _GZIP
    host = urlsplit(index_url).hostname or ""
    entry = {
        "identifier": mint_identifier(host, name, media_type)
        if is_domain(host)
        else f"{urldefrag(index_url).url.partition('?')[0]}#{create_slug(name)}",
        "displayName": name,
        "type": media_type,
        "url": url,
        "digest": digest,
        "description": get_string(skill, "description"),
    }
    return {member: value for member, value in entry.items() if value}
