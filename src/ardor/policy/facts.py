"""The CEL variables `entry`, `ardor`, `tool`, `caller` and `now`, with their defaults."""

import math
import re
from datetime import datetime
from typing import Any, Protocol

from ardor.catalog.entry import INVENTORY_FIELDS, RESERVED_MEMBERS
from ardor.catalog.filters import format_scalar
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.media import canonicalize_type
from ardor.catalog.serialization import Json, to_list, to_object, to_objects
from ardor.policy.authorization import Caller

type MemberTree = dict[str, MemberTree | None]
"""The members that a rule reads, as a tree. None selects the whole value."""

ARDOR_DEFAULTS: Json = {
    "authority": "",
    "lifecycle": "stable",
    "successor": "",
    "manifest": "",
    "signature": "absent",
    "digest": "absent",
    "artifactDigest": "",
    "attestations": [],
    "contributors": [],
    "host": "",
    "cardSignature": "absent",
    "inventory": {},
}
TOOL_MEMBERS = ("name", "annotations")
_MAX_INTEGER_BITS = 63
_ENTRY_DEFAULTS: Json = {
    "displayName": "",
    "description": "",
    "version": "",
    "updatedAt": "",
    "url": "",
    "data": {},
    "digest": "",
    "extensions": {},
    "tags": [],
    "capabilities": [],
    "representativeQueries": [],
}
_MANIFEST_DEFAULTS: Json = {"attestations": [], "provenance": []}
_TRUST_DEFAULTS: Json = {"identity": "", "identityType": "", **_MANIFEST_DEFAULTS}

# The CEL binding truncates a string at NUL, which would hide the rest from a rule.
_UNSUPPORTED_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")


class AnnotatedTool(Protocol):
    """The members of a tool that rules can read."""

    @property
    def name(self) -> str: ...

    @property
    def annotations(self) -> Json:
        """The MCP tool annotations, under their names on the wire."""


def build_entry_facts(entry: Json) -> Json:
    """Build the `entry` and `ardor` variables from `entry` in its served form."""
    ardor = {**ARDOR_DEFAULTS, **to_object(entry.get("ardor"))}
    for name in ("confirm", "checkedAt"):  # a registry adds these after the rules have run
        ardor.pop(name, None)
    metadata = to_object(entry.get("metadata"))
    inventory = _normalize_inventory({**metadata, **to_object(ardor["inventory"])})
    identifier = parse_identifier(entry["identifier"])
    members = {
        **_ENTRY_DEFAULTS,
        **entry,
        **inventory,
        "identifier": identifier.key,
        "publisher": identifier.publisher,
        "type": canonicalize_type(str(entry["type"])) if "type" in entry else "",
        "metadata": {**metadata, **inventory},
        "trustManifest": {**_TRUST_DEFAULTS, **to_object(entry.get("trustManifest"))},
        "trustManifests": [
            {"contributor": "", **_MANIFEST_DEFAULTS, **manifest}
            for manifest in to_objects(entry.get("trustManifests"))
        ],
    }
    for name in RESERVED_MEMBERS:
        members.pop(name, None)
    return {"entry": members, "ardor": ardor}


def build_tool_facts(tool: AnnotatedTool) -> Json:
    """Build the `tool` variable. A hint that is not a boolean gets MCP's pessimistic default."""
    annotations = tool.annotations
    is_read_only = annotations.get("readOnlyHint") is True
    defaults = {
        "title": "",
        "readOnlyHint": False,
        "destructiveHint": not is_read_only,
        "idempotentHint": is_read_only,
        "openWorldHint": True,
    }
    fallbacks = {
        name: default
        for name, default in defaults.items()
        if not isinstance(annotations.get(name), type(default))
    }
    return {"tool": {"name": tool.name, "annotations": annotations | fallbacks}}


def omit_empty_inventory(entry: Json) -> tuple[Json, list[str]]:
    """Return the facts of `entry` without its unset inventory fields, and those fields' names."""
    facts = build_entry_facts(entry)
    declared_values = to_object(entry.get("metadata")) | to_object(facts["ardor"]["inventory"])
    members = facts["entry"]
    empty_fields = [
        name
        for name in INVENTORY_FIELDS
        if not members[name] and declared_values.get(name) not in (0, "0")
    ]
    for name in empty_fields:
        del members[name], members["metadata"][name]
    return facts, empty_fields


def build_context_facts(caller: Caller, now: datetime) -> Json:
    """Build the `caller` and `now` variables. `now` is truncated to whole seconds."""
    return {
        "caller": {
            "id": caller.id,
            "roles": sorted(caller.roles),
            "groups": sorted(caller.groups),
            "publishers": sorted(caller.publishers),
        },
        "now": now.replace(microsecond=0),
    }


def select_members(value: Any, member_tree: MemberTree | None) -> Any:
    """Return the members of `value` in `member_tree`, converted to types that CEL accepts."""
    if isinstance(value, str):
        return value if value.isprintable() else _UNSUPPORTED_CHARACTER.sub("\ufffd", value)
    if isinstance(value, dict):
        if member_tree is None:
            return {
                select_members(name, None): select_members(child, None)
                for name, child in value.items()
            }
        return {
            name: select_members(value[name], member_tree[name])
            for name in member_tree
            if name in value
        }
    if isinstance(value, list | tuple):
        return [select_members(child, None) for child in value]
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        return float(str(value))  # via a string, so that an overflow gives infinity
    return value


def _normalize_inventory(values: Json) -> Json:
    inventory: Json = dict.fromkeys(INVENTORY_FIELDS, "")
    for name in inventory.keys() & values.keys():
        items = (format_scalar(item) for item in to_list(values[name]) if item is not None)
        inventory[name] = " ".join(items).strip()
    return inventory | {
        "scopes": inventory["scopes"].split(),
        "cost": _parse_cost(inventory["cost"]),
    }


def _parse_cost(text: str) -> float | str:
    """Parse a cost, which is 0 if unset. Non-numeric text stays text, so comparing it denies."""
    try:
        cost = float(text or 0)
    except ValueError:
        return text
    return text if math.isnan(cost) else cost
