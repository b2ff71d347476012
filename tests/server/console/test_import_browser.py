"""The Import page in Chromium, on a registry that starts empty."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.catalogs import KEYWORD_ONLY_CONFIG, MARKUP
from tests.support.api import issue_token
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.console import (
    assert_page_is_valid,
    click_button,
    expect_error,
    expect_notice,
    open_page,
    sign_in,
)
from tests.support.resources import run_expense_server

SECRET = "sk-live-4f9a1c77e0b2"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("import")


@pytest.fixture(scope="module")
def server(directory, web):
    config = KEYWORD_ONLY_CONFIG + "[governance]\nreview_submissions = false\n" + web.toml
    with run_server(directory, config=config) as server:
        yield server


@pytest.mark.parametrize("role", ["reader", "curator", "publisher"])
def test_empty_pages_link_only_to_pages_that_the_role_may_open(page, server, role):
    options = {"publishers": ["acme.example"]} if role == "publisher" else {}
    sign_in(page, server.url, issue_token(server, f"only-{role}", role, **options)["token"])
    for path in ["/", "/console/sources"] if role == "curator" else ["/"]:
        open_page(page, server, path)
        expect(page.locator("main")).to_contain_text(
            "No resources" if path == "/" else "No crawled"
        )
        urls = page.locator("main a").evaluate_all("links => links.map(link => link.href)")
        assert [url for url in urls if not page.goto(url).ok] == []


def test_empty_registry_leads_to_the_import_of_a_client_config(page, server, directory):
    open_page(page, server, "/")
    page.get_by_role("link", name="Import your servers").click()
    page.get_by_label("Token").fill(ADMIN_TOKEN)
    page.keyboard.press("Enter")
    page.get_by_label("Publisher domain").fill("acme.example")
    assert_page_is_valid(page)
    marker = directory / "started"
    with run_expense_server(token=SECRET) as resource:
        url = f"{resource.origin}/mcp"
        servers = {
            "expenses": {"url": url, "headers": {"Authorization": f"Bearer {SECRET}"}},
            "payroll": {"url": url, "headers": {"Authorization": "Bearer ${PAYROLL_TOKEN}"}},
            MARKUP: {"command": "touch", "args": [str(marker)]},
        }
        content = json.dumps({"mcpServers": servers}).encode()
        file = {"name": ".mcp.json", "mimeType": "application/json", "buffer": content}
        page.get_by_label("File", exact=True).set_input_files(file)
        click_button(page, "Import")
        expect_notice(page, "Imported: 2 added. The tools of 1 server could not be listed.")
    expect(page.locator("tbody tr")).to_contain_text(["a value for PAYROLL_TOKEN", "expenses"])
    expect(page.locator(".card-foot")).to_contain_text(f"{MARKUP} was skipped")
    assert_page_is_valid(page)
    assert SECRET not in page.content()
    page.get_by_role("link", name="expenses").click()
    expect(page.locator("main")).to_contain_text("file_expense")
    click_button(page, "Overview", "link")
    expect(page.locator(".figures dd")).to_have_text(["2", "0", "0", "0"])
    open_page(page, server, "/console/sources")
    expect(page.locator("tbody tr")).to_have_count(0)
    click_button(page, "2 imported or submitted entries", "link")
    expect(page.locator("tbody tr")).to_have_count(2)
    assert not marker.exists()
    stored_files = [path for path in directory.rglob("*") if path.is_file()]
    assert [path for path in stored_files if SECRET.encode() in path.read_bytes()] == []


def test_publisher_corrects_previews_and_imports_pasted_rows(page, server):
    token = issue_token(server, "team", "publisher", "reader", publishers=["team.example"])["token"]
    sign_in(page, server.url, token)
    click_button(page, "Import", "link")
    publisher, text = page.get_by_label("Publisher domain"), page.get_by_label("Or paste")
    expect(publisher).to_have_value("team.example")
    rows = "name;url;description\nDonnées;https://data.team.example/mcp;Lit les données\n"
    text.fill(f"{rows}Broken;ftp://team.example;x")
    page.get_by_label("Connect to each server").uncheck()
    click_button(page, "Preview")
    expect_error(page, 400, "line 3: the URL is malformed")
    text.fill(rows)
    publisher.fill("other.example")
    click_button(page, "Import")
    expect_error(page, 403, "may not publish for other.example")
    publisher.fill("team.example")
    click_button(page, "Preview")
    expect_notice(page, "nothing was stored: 1 added")
    assert server.search_entries("données") == []
    expect(text).to_have_value(rows)
    click_button(page, "Import")
    expect_notice(page, "Imported: 1 added")
    assert [entry["displayName"] for entry in server.search_entries("données")] == ["Données"]
    text.fill(rows)
    click_button(page, "Import")
    expect_notice(page, "Imported: 1 unchanged")
