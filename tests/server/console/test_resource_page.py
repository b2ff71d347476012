"""The tools on a resource's page in Chromium: schemas, visibility, health and use."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.api import post_as_admin
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.console import assert_page_is_valid, click_button, open_page, sign_in
from tests.support.registry import write_catalog
from tests.support.scripted_server import ScriptedServer, define_tool
from tests.support.web import create_entry

CRM, LARGE = "urn:air:acme.example:crm", "urn:air:acme.example:large"
READ, WRITE = define_tool("read", id="string"), define_tool("write", id="string")


@pytest.fixture(scope="module")
def registry(tmp_path_factory, web):
    """A registry with a server whose tools have drifted, and a card with 120 tools."""
    directory = tmp_path_factory.mktemp("resource")
    scripted_server = ScriptedServer(directory / "server")
    scripted_server.set_tools(define_tool("read", id="integer"), define_tool("export"))
    large_card = {"name": "a/large", "tools": [define_tool(f"t{index}") for index in range(120)]}
    config = f"{KEYWORD_ONLY_CONFIG}{web.toml}[health]\nenabled = true\n"
    with scripted_server.serve_http() as resource:
        catalog = write_catalog(
            directory / "catalog.json",
            create_entry("acme.example", "crm", data=resource.card | {"tools": [READ, WRITE]}),
            create_entry("acme.example", "large", data=large_card),
        )
        with run_server(directory, catalog, config=config) as server:
            post_as_admin(server, "/admin/health/probe")
            yield server


def test_reader_sees_schemas_and_the_health_status_only(page, registry):
    open_page(page, registry, "/console/resource", id=CRM)
    tool = page.locator(".tool").first
    tool.get_by_text("Input schema").click()
    assert json.loads(tool.locator("pre").inner_text()) == READ["inputSchema"]
    expect(page.locator("#health")).to_contain_text("Drifted")
    expect(page.locator("#health dl, .tool .bad, .tool .count")).to_have_count(0)


def test_admin_sees_the_health_and_the_use_of_each_tool(page, registry):
    call = {"identifier": CRM, "tool": "read", "argumentsDigest": f"sha256:{'0' * 64}"}
    outcomes = [call | {"outcome": name} for name in ("succeeded", "succeeded", "failed")]
    outcomes.append(call | {"identifier": LARGE, "outcome": "succeeded"})
    registry.http.post("/tools/outcomes", json={"outcomes": outcomes}).raise_for_status()
    sign_in(page, registry.url, ADMIN_TOKEN)
    open_page(page, registry, "/console/resource", id=CRM)
    expect(page.locator(".tool .bad")).to_have_text(
        ["Changed on the server", "Missing from the server"]
    )
    expect(page.locator("#health")).to_contain_text("export")
    expect(page.locator(".tool .count")).to_have_text(["3 calls, 2 succeeded", "No calls"])
    assert_page_is_valid(page)


def test_tools_are_paged_and_a_revoked_one_is_omitted(page, registry):
    post_as_admin(registry, "/admin/revocations", value=LARGE, tool="t7", reason="unsafe")
    open_page(page, registry, "/console/resource", id=LARGE, tool="t119")
    expect(page.locator("#tool b")).to_have_text("t119")
    expect(page.locator("#parts")).to_contain_text("1 tool is revoked")
    names = page.locator(".tool b").all_inner_texts()
    for expected_range in ("51–100", "1–50"):
        click_button(page, "Previous", "link")
        expect(page.locator(".pager .count")).to_have_text(expected_range)
        names += page.locator(".tool b").all_inner_texts()
    assert sorted(names) == sorted(f"t{index}" for index in range(120) if index != 7)
