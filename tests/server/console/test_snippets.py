"""The snippets on a resource's page, copied in Chromium and run as they are pasted."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from playwright.sync_api import expect

from ardor.catalog import media
from tests.server.catalogs import KEYWORD_ONLY_CONFIG, MARKUP_IDENTIFIER, create_markup_entry
from tests.support.api import add_source, issue_token
from tests.support.commands import run_server
from tests.support.console import click_button, open_page, run_snippet, sign_in
from tests.support.gateway import call_tool, find_tools, get_text
from tests.support.policies import format_policy
from tests.support.registry import write_catalog
from tests.support.resources import run_expense_server
from tests.support.web import create_entry

PREFIX = "urn:air:acme.example:"
PACKAGE = {"registryType": "npm", "identifier": "@acme/pager", "transport": {"type": "stdio"}}
SKILL = "---\nname: tidy\ndescription: Tidies tables.\n---\nAlign the columns.\n"


@pytest.fixture(scope="module")
def expense_server():
    with run_expense_server() as resource:
        yield resource


@pytest.fixture(scope="module")
def registry(tmp_path_factory, expense_server):
    """A registry that requires a token, with one entry for each kind of snippet."""
    directory = tmp_path_factory.mktemp("snippets")
    (directory / "SKILL.md").write_text(SKILL)
    packaged = {"name": "example.acme/pager", "packages": [PACKAGE | {"version": "1.2.0"}]}
    members_by_name = {
        "remote": {"data": expense_server.card},
        "package": {"data": packaged},
        "unpinned": {"data": packaged | {"packages": [PACKAGE]}},
        "skill": {"type": media.SKILL, "url": "SKILL.md"},
        "api": {"type": media.OPENAPI, "data": {"openapi": "3.1.0", "info": {"title": "A"}}},
        "unread": {"url": "missing.json"},
        "confirmed": {},
    }
    entries = [create_entry("acme.example", name, **item) for name, item in members_by_name.items()]
    newer = create_markup_entry(version="2.0.0")
    catalog = write_catalog(directory / "catalog.json", *entries, create_markup_entry(), newer)
    config = f"{KEYWORD_ONLY_CONFIG}[server]\npublic = false\n"
    with run_server(directory, catalog, config=config) as server:
        policy = format_policy(f'entry.identifier == "{PREFIX}confirmed"', effect="confirm")
        server.admin.put("/admin/policy", json={"policy": policy}).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def env(registry, tmp_path_factory):
    """The environment of a reader whose settings allow the test's server on loopback."""
    settings = tmp_path_factory.mktemp("settings") / "ardor.toml"
    settings.write_text('[fetch]\nallow_networks = ["127.0.0.0/8", "::1/128"]\n')
    return {"ARDOR_TOKEN": issue_token(registry, "reader")["token"], "ARDOR_CONFIG": str(settings)}


@pytest.fixture
def reader_page(page, registry, env):
    sign_in(page, registry.url, env["ARDOR_TOKEN"])
    return page


def copy_snippet(page, label):
    click_button(page, f"Copy: {label}")
    expect(page.get_by_role("button", name=f"Copy: {label}")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def run_python_snippet(page, directory, env, expression):
    code = f"{copy_snippet(page, 'Python')}\nprint({expression})"
    return run_snippet(shlex.join([sys.executable, "-c", code]), directory, env)


def run_async(function):
    """Run `function` in another thread, because Playwright's event loop occupies this one."""
    with ThreadPoolExecutor() as executor:
        return executor.submit(anyio.run, function).result()


def copy_server_config(page, label, env):
    """Return the server in a client config, with its variables expanded as a client does."""
    config = json.loads(Template(copy_snippet(page, label)).substitute(env))
    [server] = config["mcpServers"].values()
    return server


@pytest.mark.parametrize(
    ("name", "file_name", "expected_text", "variable"),
    [
        ("remote", ".mcp.json", "/mcp", "resource"),
        ("package", ".mcp.json", "@acme/pager@1.2.0", "resource"),
        ("unpinned", "ardor.lock", "unpinned", "resource"),
        ("skill", ".agents/skills/tidy/SKILL.md", SKILL, "resource"),
        ("api", "ardor.lock", media.OPENAPI, "resource"),
        ("confirmed", "ardor.lock", "confirmed", "report"),
    ],
)
def test_cli_snippet_installs_the_resource_and_python_snippet_checks_it(
    reader_page, registry, env, tmp_path, name, file_name, expected_text, variable
):
    open_page(reader_page, registry, "/console/resource", id=PREFIX + name)
    expect(reader_page.locator("#usage")).to_contain_text("pip install .")
    run_snippet(copy_snippet(reader_page, "Command line"), tmp_path, env, input="y\n")
    assert expected_text in (tmp_path / file_name).read_text()
    output = run_python_snippet(reader_page, tmp_path, env, f"{variable}.identifier")
    assert output.strip() == PREFIX + name


def test_snippets_only_look_up_an_entry_whose_artifact_is_unreadable(
    reader_page, registry, env, tmp_path
):
    open_page(reader_page, registry, "/console/resource", id=f"{PREFIX}unread")
    assert "missing.json" in run_snippet(copy_snippet(reader_page, "Command line"), tmp_path, env)
    assert "missing.json" in run_python_snippet(reader_page, tmp_path, env, "entry")
    expect(reader_page.get_by_role("button", name="Copy: Gateway")).to_have_count(0)


def test_snippets_quote_the_identifier_and_the_version(reader_page, registry, env, tmp_path):
    version = create_markup_entry()["version"]
    open_page(reader_page, registry, "/console/resource", id=MARKUP_IDENTIFIER, version=version)
    output = run_snippet(copy_snippet(reader_page, "Command line"), tmp_path, env, input="y\n")
    assert f"Pinned {MARKUP_IDENTIFIER} 1" in output
    assert run_python_snippet(reader_page, tmp_path, env, "resource.version").strip() == version


def test_gateway_snippet_calls_the_resources_tool(reader_page, registry, env, tmp_path):
    identifier = f"{PREFIX}remote"
    open_page(reader_page, registry, "/console/resource", id=identifier)
    server = copy_server_config(reader_page, "Gateway", env)
    server["env"] |= {
        "PATH": str(Path(sys.executable).parent),
        "ARDOR_CONFIG": env["ARDOR_CONFIG"],
        "ARDOR_OFFLINE": "1",
    }

    async def file_expense():
        async with Client(StdioServerParameters(**server, cwd=tmp_path)) as gateway:
            [name] = await find_tools(gateway, identifier)
            return await call_tool(gateway, identifier, name, {"amount": 5, "purpose": "tea"})

    assert get_text(run_async(file_expense)) == "Filed 5 for tea"


def test_client_configs_have_a_token_only_if_an_open_registry_requires_it(page, tmp_path):
    card = {"name": "a/b", "tools": [{"name": "write", "inputSchema": {"type": "object"}}]}
    public_entries = [create_entry("acme.example", name, data=card) for name in ("open", "partial")]
    catalog = write_catalog(tmp_path / "public.json", *public_entries)
    private_entry = create_entry("acme.example", "private", data=card)
    with run_server(tmp_path, catalog, config=KEYWORD_ONLY_CONFIG) as server:
        add_source(server, write_catalog(tmp_path / "private.json", private_entry), groups=["hr"])
        condition = 'entry.displayName == "partial" && tool.name == "write"'
        policy = format_policy(f'{condition} && !("hr" in caller.groups)')
        server.admin.put("/admin/policy", json={"policy": policy}).raise_for_status()
        sign_in(page, server.url, issue_token(server, "hr", groups=["hr"])["token"])
        for name, needs_token in [("open", False), ("partial", True), ("private", True)]:
            open_page(page, server, "/console/resource", id=PREFIX + name)
            for label in ("Gateway", "Registry search"):
                assert ("${ARDOR_TOKEN}" in copy_snippet(page, label)) == needs_token, name


def test_registry_snippet_looks_up_the_resource(reader_page, registry, env):
    open_page(reader_page, registry, "/console/resource", id=f"{PREFIX}api")
    server = copy_server_config(reader_page, "Registry search", env)

    async def look_up_entry():
        async with (
            httpx2.AsyncClient(headers=server["headers"], trust_env=False) as http,
            Client(streamable_http_client(server["url"], http_client=http)) as client,
        ):
            return await client.call_tool("lookup", {"identifier": f"{PREFIX}api"})

    assert media.OPENAPI in get_text(run_async(look_up_entry))
