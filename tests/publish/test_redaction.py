"""Removal of secrets from published artifacts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.publish.redaction import redact_secrets
from tests.support.artifacts import API, CARD, create_json_strategy

SECRET = "s3cr3t-value"


def test_secrets_never_reach_the_output(repo):
    bearer = {"name": "Authorization", "value": "Bearer {token}"}
    headers = [
        {"name": "X-Custom", "isSecret": True, "value": SECRET},
        {"name": "X-Api-Key", "default": SECRET},
        {**bearer, "variables": {"token": {"default": SECRET}}},
        {"name": "X-Region", "value": "eu"},
    ]
    package = {
        "environmentVariables": [{"name": "DB", "value": SECRET, "default": SECRET}],
        "packageArguments": [{"type": "named", "name": "--password", "value": SECRET}],
        "runtimeArguments": [
            {"type": "named", "name": "-e", "value": f"db={SECRET}"},
            {
                "type": "named",
                "name": "-e",
                "value": "db={db}",
                "variables": {"db": {"value": SECRET}},
            },
            {"type": "positional", "value": f"DB={SECRET}"},
            {"type": "named", "name": "--header", "value": f"Authorization: Bearer {SECRET}"},
        ],
        "transport": {"headers": {"Cookie": SECRET}},
    }
    url = f"https://me:{SECRET}@acme.example/mcp?team=ops&api_key={SECRET}"
    remote = {"type": "sse", "url": url, "headers": headers}
    card = {**CARD, "remotes": [remote], "packages": [package], "env": {"DB": SECRET}}
    parameter = f"{{name: X-Token, in: header, example: {SECRET}, schema: {{default: {SECRET}}}}}"
    api = API.replace("parameters: []", f"parameters: [{parameter}]")
    repo.write_files({"pager/server.json": card, "api/invoices.yaml": api})
    result = repo.build_site()
    assert (
        SECRET.encode()
        not in b"".join(repo.read_output().values()) + (result.out + result.err).encode()
    )
    assert "pager/server.json: environment values or credentials were left out" in result.err
    published = json.loads(repo.read_artifact("mcp:pager").read_bytes())
    [remote] = published["remotes"]
    assert remote["url"] == "https://acme.example/mcp?team=ops&api_key={api_key}"
    assert [header.get("value") for header in remote["headers"]][2:] == ["Bearer {token}", "eu"]
    assert published["packages"][0]["environmentVariables"] == [{"name": "DB"}]


@pytest.mark.parametrize(
    "members",
    [
        {"args": ["--port", "80", "--token", SECRET, f"--api-key={SECRET}", "-e", f"db={SECRET}"]},
        {"packageArguments": [{"value": "--token"}, {"value": SECRET, "valueHint": "text"}]},
        {"packageArguments": [{"value": f"--db=postgres://app:{SECRET}@db/main"}]},
        {"packageArguments": [{"value": f"jdbc:mysql://db/main?user=app&password={SECRET}"}]},
        {"package_arguments": [{"name": "--password", "value": SECRET}]},
        {"headers": [{"name": "X-Upstream", "value": f"Bearer {SECRET}"}]},
        {"headers": {"X-Upstream": f"Basic {SECRET}"}},
        {"user_config": {"licence": {"sensitive": True, "default": SECRET}}},
        {"authentication": {"schemes": ["Bearer"], "credentials": SECRET}},
        {"_meta": {"deploy": {"apiKey": SECRET, "client_secret": SECRET}}},
        {"description": f"Connect to https://acme.example/mcp?token={SECRET} first."},
    ],
)
def test_secret_is_removed_from_any_card_member(members):
    redacted = redact_secrets({**CARD, **members}, media.MCP)
    assert SECRET not in json.dumps(redacted)
    assert redact_secrets(redacted, media.MCP) == redacted


@pytest.mark.parametrize(
    "members",
    [
        {"parameters": [{"name": "api_key", "in": "query", "schema": {"default": SECRET}}]},
        {"servers": [{"url": "/{token}", "variables": {"token": {"default": SECRET}}}]},
        {"x-api-key": SECRET},
    ],
)
def test_secret_is_removed_from_any_openapi_member(members):
    assert SECRET not in json.dumps(redact_secrets(members, media.OPENAPI))


def test_non_secret_values_are_unchanged():
    card = {
        "args": ["-y", "pager", "--no-auth", "--port", "80", "--token", "${TOKEN}"],
        "flows": {"tokenUrl": "https://acme.example/token?tenant=ops"},
        "description": "See https://acme.example/@ana, or write to ana@acme.example.",
    }
    api = {
        "parameters": [{"name": "sort_key", "in": "query", "schema": {"enum": ["date"]}}],
        "discriminator": {"mapping": {"token": "#/components/schemas/Token"}},
    }
    assert (redact_secrets(card, media.MCP), redact_secrets(api, media.OPENAPI)) == (card, api)


MEMBER_NAMES = (
    "args --token env headers variables url name value -e isSecret in header schema token"
)


@given(create_json_strategy(MEMBER_NAMES.split()), st.sampled_from([media.MCP, media.OPENAPI]))
def test_redaction_is_idempotent(value, media_type):
    redacted = redact_secrets({"packages": value}, media_type)
    assert json.dumps(redact_secrets(redacted, media_type)) == json.dumps(redacted)


@pytest.mark.parametrize(
    "members",
    [
        {"remotes": [{"url": "https://acme.example/mcp?auth=none&auth_mode=tenant&max_tokens=9"}]},
        {"headers": [{"name": "X-Session-Scope", "value": "team", "isSecret": False}]},
        {"headers": [{"name": "X-Auth-Type", "value": "tenant"}]},
        {"environmentVariables": [{"name": "REGION", "default": "eu-1", "isSecret": False}]},
        {"environment_variables": [{"name": "REGION", "value": "eu-1", "is_secret": False}]},
        {"environmentVariables": [{"name": "UNITS", "default": "si", "choices": ["si", "us"]}]},
        {"environmentVariables": [{"name": "TRANSPORT", "value": "stdio"}]},
        {"packageArguments": [{"name": "--keyspace", "value": "orders", "isSecret": False}]},
        {"args": ["--auth", "oauth", "--auth-mode=tenant"]},
    ],
)
def test_settings_are_kept(members):
    assert redact_secrets(members, media.MCP) == members


@pytest.mark.parametrize(
    "variable",
    [
        {"name": "SERVICE_API_KEY", "default": SECRET},
        {"name": "UPSTREAM", "value": f"Bearer {SECRET}"},
        {"name": "DATABASE", "value": f"postgres://app:{SECRET}@db/main"},
        {"name": "HEADER", "value": "{a}", "variables": {"a": {"default": SECRET}}},
    ],
)
def test_evident_credential_is_removed_although_marked_as_not_secret(variable):
    card = {"environmentVariables": [{**variable, "isSecret": False}]}
    assert SECRET not in json.dumps(redact_secrets(card, media.MCP))


def test_tool_description_with_a_secret_is_omitted_and_not_edited():
    tool = {"name": "open", "description": f"Opens https://acme.example/?token={SECRET}"}
    assert redact_secrets({"tools": [tool]}, media.MCP) == {"tools": [{"name": "open"}]}
