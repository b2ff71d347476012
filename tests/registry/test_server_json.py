"""Conversion of MCP entries and their cards to `server.json`."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.registry.server_json import build_server_json

URL = "https://acme.example/mcp"
REMOTE = {"type": "streamable-http", "url": URL}
PACKAGE = {"registryType": "npm", "identifier": "pager", "transport": {"type": "stdio"}}
MEMBER_NAMES = [
    "name",
    "title",
    "description",
    "version",
    "remotes",
    "packages",
    "icons",
    "repository",
    "websiteUrl",
    "type",
    "url",
    "headers",
    "variables",
    "value",
    "default",
    "isSecret",
    "src",
    "transport",
    "serverInfo",
    "source",
]
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([1, "", "sse", URL, "/mcp", "//[", "a/b", "x" * 300]),
    lambda values: (
        st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(MEMBER_NAMES), values)
    ),
)


def convert_card(card, identifier="urn:air:acme.example:pager:mcp", authority="origin", **members):
    entry = {"identifier": identifier, "displayName": "Pager", "ardor": {"authority": authority}}
    server = build_server_json(entry | members, read_artifact(card, media.MCP))
    return json.loads(msgspec.json.encode(server))


@pytest.fixture(scope="module")
def card_validator(shared):
    """The official server card schema. A `server.json` is a card plus `packages`."""
    schema = json.loads((shared / "spec/schemas/mcp-server-card.schema.json").read_bytes())
    schema["$defs"]["ServerCard"]["properties"]["$schema"] = {"type": "string"}
    return Draft202012Validator(schema | {"$ref": "#/$defs/ServerCard"})


@pytest.mark.parametrize(
    ("identifier", "authority", "card_name", "expected_name"),
    [
        ("acme.example:pager:mcp", "origin", "example.acme/on-call", "example.acme/on-call"),
        ("acme.example:pager:mcp", "origin", "example.acme.ops/pager", "example.acme.ops/pager"),
        ("acme.example:pager:mcp", "origin", "example.acmecorp/pager", "example.acme/pager"),
        ("acme.example:pager:mcp", "signed", "example.bank/pager", "example.acme/pager"),
        ("acme.example:pager:mcp", "operator", "example.bank/pager", "example.bank/pager"),
        ("acme.example:mcp:ops/pager", "operator", "On call", "example.acme/ops-pager"),
        ("github.com:acme:pager", "origin", "io.github.acme/pager", "io.github.acme/pager"),
        ("github.com:acme:pager", "origin", "io.github.bank/pager", "io.github.acme/acme-pager"),
        ("github.com:acme:pager", "origin", "com.github/pager", "io.github.acme/acme-pager"),
    ],
)
def test_crawled_card_keeps_its_name_only_in_its_publishers_namespace(
    identifier, authority, card_name, expected_name
):
    server = convert_card({"name": card_name}, f"urn:air:{identifier}", authority)
    assert server["name"] == expected_name


def test_entry_text_and_version_take_precedence_and_fit_the_schema():
    card = {"description": "From the card.", "version": "2.0.0", "tools": [{"name": "page"}]}
    server = convert_card(card, description="x" * 101, version="1.0.0")
    assert (server["description"], server["version"]) == ("x" * 99 + "…", "1.0.0")
    assert "tools" not in server
    assert (
        convert_card(card).items() >= {"description": "From the card.", "version": "2.0.0"}.items()
    )
    assert convert_card({}).items() >= {"description": "Pager", "version": "0.0.0"}.items()


@pytest.mark.parametrize(
    "card",
    [
        {"remotes": [REMOTE]},
        {
            "remotes": [
                {"type": "websocket", "url": URL},
                {"type": "sse"},
                {"url": "file:///x"},
                REMOTE,
            ]
        },
        {"remotes": [{"transport_type": "http", "url": URL}]},
        {"serverInfo": {"name": "pager"}, "transport": {"endpoint": "/mcp"}},
    ],
)
def test_remotes_are_normalized_and_invalid_ones_are_omitted(card):
    assert convert_card(card, url="https://acme.example/card.json")["remotes"] == [REMOTE]


def test_bearer_auth_adds_a_header_that_prompts_for_the_token():
    [remote] = convert_card({"remotes": [REMOTE]}, metadata={"auth": "bearer"})["remotes"]
    [header] = remote["headers"]
    assert (header["name"], header["value"]) == ("Authorization", "Bearer {token}")
    assert header["variables"]["token"]["isSecret"]


def test_literal_secrets_are_removed():
    headers = [
        {"name": "X-Key", "isSecret": True, "value": "sesame", "default": "sesame"},
        {"name": "X-Token", "isSecret": True, "value": "{token}"},
    ]
    [remote] = convert_card({"remotes": [REMOTE | {"headers": headers}]})["remotes"]
    assert remote["headers"] == [{"name": "X-Key", "isSecret": True}, headers[1]]


def test_package_keeps_every_member_of_the_schema():
    package = PACKAGE | {
        "version": "1.0.0",
        "registryBaseUrl": "https://packages.acme.example",
        "fileSha256": "0" * 64,
        "runtimeHint": "npx",
        "runtimeArguments": [{"type": "named", "name": "--quiet"}],
        "packageArguments": [{"type": "positional", "valueHint": "directory", "isRepeated": True}],
        "environmentVariables": [{"name": "LEVEL", "default": "low", "choices": ["low", "high"]}],
    }
    assert convert_card({"packages": [package]})["packages"] == [package]


def test_packages_are_normalized_and_unusable_ones_are_omitted():
    packages = [
        PACKAGE | {"registryType": "command"},
        PACKAGE | {"packageArguments": [{"type": "named"}]},
        PACKAGE | {"transport": {"type": "sse"}},
        {"registry_type": "npm", "identifier": "pager", "version": "latest"},
    ]
    assert convert_card({"packages": packages})["packages"] == [PACKAGE]


def test_real_cards_match_the_official_schema_and_keep_their_remotes(shared, card_validator):
    paths = [*(shared / "data/artifacts").glob("mcp-*.json")]
    assert paths
    for path in paths:
        card = json.loads(path.read_bytes())
        server = convert_card(card)
        card_validator.validate(server)
        if path.name.startswith("mcp-server-json"):
            for name in ("remotes", "packages"):
                assert len(server.get(name, [])) == len(card.get(name, [])), path.name


@given(card=st.dictionaries(st.sampled_from(MEMBER_NAMES), JSON_VALUES))
def test_any_card_gives_a_document_that_matches_the_official_schema(card_validator, card):
    card_validator.validate(convert_card(card, url="https://acme.example/card.json"))
