"""Canonical media types, and the aliases that publishers use for them."""

import re
from functools import lru_cache

MCP = "application/mcp-server-card+json"
A2A = "application/a2a-agent-card+json"
SKILL = "application/agent-skills+md"
OPENAPI = "application/vnd.oai.openapi+json"
WORKFLOW = "application/vnd.oai.workflows+json"
REGISTRY = "application/ai-registry+json"
CATALOG = "application/ai-catalog+json"

SKILL_PACKAGINGS = frozenset(
    f"application/agent-skills+{packaging}" for packaging in ("md", "json", "zip", "gzip")
)

TYPES_BY_SHORT_NAME = {
    **dict.fromkeys(("mcp", "mcpserver", "server"), MCP),
    **dict.fromkeys(("a2a", "agent", "a2aagent"), A2A),
    **dict.fromkeys(("api", "openapi", "rest", "restapi", "swagger"), OPENAPI),
    **dict.fromkeys(("skill", "agentskill"), SKILL),
    "workflow": WORKFLOW,
    "registry": REGISTRY,
    "catalog": CATALOG,
}
"""The names that a user may write instead of a media type, without separators."""

_TYPE_LABELS = {
    MCP: "MCP server",
    A2A: "A2A agent",
    OPENAPI: "API",
    REGISTRY: "Registry",
    CATALOG: "Catalog",
    WORKFLOW: "Workflow",
    "application/agent-card+json": "Agent",
    **{name: f"Skill ({name.partition('+')[2]})" for name in SKILL_PACKAGINGS},
    SKILL: "Skill",
    **{f"application/agent-plugins+{packaging}": "Plugin" for packaging in ("zip", "gzip")},
}
_ANY_SKILL = "application/ai-skill"
_ALIASES = {
    "application/mcp-server+json": MCP,
    "application/vnd.mcp.server+json": MCP,
    "application/ai-skill+md": SKILL,
    _ANY_SKILL: SKILL,
    "application/agentskill+zip": "application/agent-skills+zip",
    "application/openapi+json": OPENAPI,
    "application/ai-registry": REGISTRY,
    "application/ai-catalog": CATALOG,
}


@lru_cache(maxsize=256)
def canonicalize_type(media_type: str) -> str:
    """Return the canonical form of `media_type`, resolving aliases and dropping parameters."""
    essence = _parse_essence(media_type)
    if essence == "text/markdown" and "urn:air:agent-skills" in media_type.lower():
        return SKILL
    return _ALIASES.get(essence, essence)


def get_matching_types(media_type: str) -> frozenset[str]:
    """Return the canonical types that the filter value `media_type` matches."""
    if _parse_essence(media_type) == _ANY_SKILL:
        return SKILL_PACKAGINGS
    return frozenset({canonicalize_type(media_type), *expand_short_name(media_type)})


def expand_short_name(name: str) -> frozenset[str]:
    """Return the media types for a short `name` such as "mcp", or none if it is not one."""
    media_type = TYPES_BY_SHORT_NAME.get(re.sub(r"[ _-]", "", name.lower()))
    return SKILL_PACKAGINGS if media_type == SKILL else frozenset(filter(None, [media_type]))


def get_type_label(media_type: str) -> str:
    """Return a short name for `media_type`. An unknown type is named after its subtype."""
    canonical = canonicalize_type(media_type)
    subtype = canonical.partition("/")[2].partition("+")[0]
    words = re.sub(r"^(vnd\.|prs\.|x[.-])", "", subtype).replace(".", " ").replace("-", " ")
    return _TYPE_LABELS.get(canonical) or words.capitalize()


def _parse_essence(media_type: str) -> str:
    """Return the lowercase `type/subtype` of `media_type`. The default type is `application`."""
    essence = "".join(media_type.partition(";")[0].lower().split())
    return essence if "/" in essence else f"application/{essence}"
