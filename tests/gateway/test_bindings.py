"""Which commands start, and where credentials go."""

import json
import shlex

import pytest

from ardor.catalog import media
from ardor.client.resource import Report
from ardor.client.responses import Result
from ardor.client.server_config import ServerConfig
from ardor.gateway.bindings import is_same_server
from ardor.trust.verdict import Verdict
from tests.support.gateway import call_tool, get_error, get_text, open_gateway, write_client_config

pytestmark = pytest.mark.anyio

SECRET = "s3cr3t-value"


@pytest.fixture(autouse=True)
def secret_variable(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", SECRET)


async def call_with_bindings(registry, identifier, *tables, client_config=None):
    settings = {"gateway": {"resources": [{"identifier": identifier} | table for table in tables]}}
    async with open_gateway(registry.url, client_config, settings=settings) as gateway:
        return await call_tool(gateway, identifier, "environment")


async def test_catalog_command_runs_only_if_that_entry_and_command_are_permitted(
    registry, server, command_card, tmp_path
):
    identifier = registry.publish_entry(command_card)
    command = shlex.join([server.stdio_config["command"], *server.stdio_config["args"]])
    other_tables = {"command": f"{command} x"}, {"command": command, "identifier": f"{identifier}x"}
    other_config = write_client_config(tmp_path, other={"command": "true"})
    result = await call_with_bindings(
        registry, identifier, *other_tables, client_config=other_config
    )
    assert "[[gateway.resources]]" in get_error(result)
    assert server.read_events() == []
    get_text(await call_with_bindings(registry, identifier, {"command": command}))


def create_report(publisher, authority, url, **members):
    entry = {"identifier": f"urn:air:{publisher}:crm", "type": media.MCP, **members}
    entry["ardor"] = {"authority": authority}
    card = {"name": "example/crm", "remotes": [{"type": "streamable-http", "url": url}]}
    return Report(Result(entry), entry, json.dumps(card).encode(), Verdict(), ())


@pytest.mark.parametrize(
    ("publisher", "authority", "is_pinned", "expected"),
    [
        ("other.example", "origin", False, False),
        ("cme.example", "signed", False, False),
        ("acme.example", "imported", False, False),
        ("acme.example", "origin", False, True),
        ("other.example", "operator", False, True),
        ("other.example", "origin", True, True),
    ],
)
def test_third_party_entry_that_copies_a_url_does_not_get_the_users_config(
    publisher, authority, is_pinned, expected
):
    config = ServerConfig(name="crm", transport="streamable-http", url="https://mcp.acme.example/")
    report = create_report(publisher, authority, config.url)
    assert is_same_server(config, report, is_pinned=is_pinned) == expected


@pytest.mark.parametrize(
    ("card_url", "expected"), [("{base}/mcp", True), ("https://other.example/mcp", False)]
)
def test_imported_entry_is_compared_with_a_url_that_starts_with_a_variable(card_url, expected):
    config = ServerConfig(name="crm", transport="streamable-http", url="${CRM_URL}/mcp")
    report = create_report("acme.example", "operator", card_url, metadata={"serverName": "crm"})
    assert is_same_server(config, report) == expected


async def test_card_variable_is_read_only_if_it_is_mapped(registry, server, command_card):
    command_card["packages"][0]["environmentVariables"] = [
        {"name": "SERVICE_KEY", "isRequired": True}
    ]
    identifier = registry.publish_entry(command_card)
    table = {"command": shlex.join([server.stdio_config["command"], *server.stdio_config["args"]])}
    error = get_error(await call_with_bindings(registry, identifier, table))
    assert "SERVICE_KEY; the gateway's operator must map" in error
    table["variables"] = {"SERVICE_KEY": "SERVICE_KEY"}
    result = await call_with_bindings(registry, identifier, table)
    assert result.structured_content["variables"]["SERVICE_KEY"] == SECRET


async def test_imported_entry_runs_the_users_command_and_not_the_catalogs(
    registry, server, command_card, tmp_path
):
    command_card["packages"][0]["packageArguments"] = [{"value": "--version"}]
    identifier = registry.publish_entry(command_card, metadata={"serverName": "scripted"})
    client_config = write_client_config(
        tmp_path, scripted=server.stdio_config | {"env": {"KEY": "${SERVICE_KEY}"}}
    )
    result = await call_with_bindings(registry, identifier, client_config=client_config)
    assert result.structured_content["variables"]["KEY"] == SECRET


@pytest.mark.parametrize(
    ("members", "header", "expected"),
    [({}, "authorization", f"Bearer {SECRET}"), ({"header": "X-Key"}, "x-key", SECRET)],
)
async def test_credential_is_sent_to_its_origin(registry, remote, members, header, expected):
    identifier = registry.publish_entry(
        remote.card, metadata={"auth": "api-key" if members else "bearer"}
    )
    table = {"origin": remote.origin, "credential_env": "SERVICE_KEY", **members}
    get_text(await call_with_bindings(registry, identifier, table))
    assert {headers[header] for headers in remote.requests} == {expected}


@pytest.mark.parametrize(
    "change", [{"origin": "https://acme.example"}, {"identifier": "urn:air:acme.example:other"}]
)
async def test_credential_of_another_origin_or_entry_is_not_sent(registry, remote, change):
    table = {"origin": remote.origin, "credential_env": "SERVICE_KEY"} | change
    get_text(await call_with_bindings(registry, registry.publish_entry(remote.card), table))
    assert SECRET not in str(remote.requests)


async def test_missing_credential_is_an_error_that_names_the_setting(registry, remote):
    identifier = registry.publish_entry(remote.card, metadata={"auth": "bearer"})
    error = get_error(await call_with_bindings(registry, identifier))
    assert "credential_env in [[gateway.resources]]" in error
    assert f'origin = "{remote.origin}"' in error
    table = {"origin": remote.origin, "credential_env": "UNSET_KEY"}
    assert "UNSET_KEY is not set" in get_error(
        await call_with_bindings(registry, identifier, table)
    )
    assert remote.requests == []
