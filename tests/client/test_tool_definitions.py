"""Digests of tool definitions."""

import pytest

from ardor.client.tool_definitions import (
    compute_tool_digest,
    filter_schema_defaults,
    is_schema_match,
)

SCHEMA = {"type": "object", "properties": {"count": {"minimum": 1, "maximum": 2**63 - 1}}}
TOOL = {"name": "save", "description": "Saves.", "inputSchema": SCHEMA}


def test_digest_ignores_key_order_number_notation_and_unpinned_members():
    schema = {"properties": {"count": {"maximum": 2**63 - 1, "minimum": 1.0}}, "type": "object"}
    equivalent = {"inputSchema": schema, "description": "Saves.", "name": "save"}
    extra_members = {"annotations": {}, "_meta": {"build": 7}}
    assert compute_tool_digest(equivalent | extra_members) == compute_tool_digest(TOOL)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "Save"},
        {"title": "Save"},
        {"description": "Saves.\ud800"},
        {"inputSchema": SCHEMA | {"required": ["count"]}},
        {"outputSchema": SCHEMA},
        {"annotations": {"readOnlyHint": False}},
    ],
)
def test_digest_covers_each_pinned_member(change):
    assert compute_tool_digest(TOOL | change) != compute_tool_digest(TOOL)


def test_defaults_are_removed_but_a_property_named_default_is_kept():
    schema = {"properties": {"default": {"anyOf": [{"default": 1, "enum": [{"default": 2}]}]}}}
    expected = {"properties": {"default": {"anyOf": [{"enum": [{"default": 2}]}]}}}
    assert filter_schema_defaults(schema, lambda *_: False) == expected


@pytest.mark.parametrize(
    ("live_properties", "is_match"),
    [
        ({"limit": {"default": 10}, "key": {"default": "private"}}, True),
        ({"limit": {"default": 11}, "key": {}}, False),
        ({"limit": {}, "key": {}}, False),
        ({"limit": {"default": 10}, "key": {}, "default": {}}, False),
    ],
)
def test_only_the_defaults_that_a_card_states_must_match(live_properties, is_match):
    card_schema = {"properties": {"limit": {"default": 10}, "key": {}}}
    assert is_schema_match(card_schema, {"properties": live_properties}) == is_match
