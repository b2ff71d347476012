"""The search page in Chromium: matches, facets, paging and history."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.catalogs import EXAMPLE_CATALOG, KEYWORD_ONLY_CONFIG
from tests.support.commands import run_server
from tests.support.console import assert_page_is_valid, click_button, open_page
from tests.support.registry import write_catalog
from tests.support.web import create_entry

PHONE, DESKTOP = {"width": 360, "height": 720}, {"width": 1280, "height": 720}
KAYAK_COUNT = 54


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """The example catalog, and kayak rentals with nine publishers and a tag each."""
    directory = tmp_path_factory.mktemp("search")
    kayaks = (
        create_entry(
            f"boats{index % 9}.example",
            f"kayak-{index:02}",
            description="Rents a kayak.",
            tags=["boats", f"pier-{index:02}"],
        )
        for index in range(KAYAK_COUNT)
    )
    catalog = write_catalog(directory / "boats.json", *kayaks)
    with run_server(directory, EXAMPLE_CATALOG, catalog, config=KEYWORD_ONLY_CONFIG) as server:
        yield server


def test_matching_tool_leads_to_its_input_schema(page, registry):
    text = "payment status of a supplier invoice"
    expected_tools = registry.search_entries(text)[0]["ardor"]["tools"]
    open_page(page, registry, "/", q=text)
    tools = page.get_by_role("list", name="Matching tools").first.get_by_role("link")
    expect(tools).to_have_text(expected_tools)
    expect(page.get_by_text("Nothing fits")).to_have_count(0)
    assert_page_is_valid(page)
    tools.first.click()
    expect(page.locator("#tool b")).to_have_text(expected_tools[0])
    expect(page.locator("#tool pre")).to_be_in_viewport()


def test_weak_matches_are_announced_and_trimmed(page, registry):
    text = "bake sourdough bread for a company birthday report"
    results = registry.search_entries(text, pageSize=20)
    assert len(results) > 3
    assert {result["ardor"]["match"] for result in results} == {"weak"}
    open_page(page, registry, "/", q=text)
    expect(page.get_by_text("Nothing fits this task.")).to_be_visible()
    expect(page.locator(".result")).to_contain_text(["Weak match"] * 3)
    expect(page.locator(".result")).to_have_count(3)
    assert_page_is_valid(page)
    click_button(page, "Show all weak matches", "link")
    expect(page.locator(".result")).to_have_count(len(results))


def test_every_facet_value_is_reachable(page, registry):
    open_page(page, registry, "/", q="kayak")
    publishers = page.get_by_role("group", name="Publisher")
    publishers.get_by_text("3 more").click()
    expect(publishers.get_by_role("checkbox")).to_have_count(9)
    publishers.get_by_role("checkbox", name="boats8.example").check()
    expect(page.locator(".result")).to_have_count(6)
    click_button(page, "Remove Publisher: boats8.example", "link")

    tags, box = page.get_by_role("group", name="Tags"), page.get_by_label("Find in Tags")
    expect(tags.locator("[value=pier-53]")).to_have_count(0)
    search_count = len(registry.admin.get("/admin/audit?limit=1000").json())
    box.press_sequentially("R-53")
    expect(tags.get_by_role("checkbox")).to_have_count(1)
    expect(box).to_be_focused()
    assert len(registry.admin.get("/admin/audit?limit=1000").json()) == search_count
    tags.get_by_role("checkbox").check()
    expect(page.locator(".result h2 a")).to_have_text(["kayak-53"])
    assert_page_is_valid(page)


@pytest.mark.parametrize("query", [{}, {"q": "kayak", "weak": "all"}])
def test_phone_shows_the_range_the_previous_page_and_the_active_filters(page, registry, query):
    page.set_viewport_size(PHONE)
    open_page(page, registry, "/", tags="boats", type="mcp", **query)
    titles, tally = page.locator(".result h2 a"), page.locator("#tally")
    click_button(page, "Next page", "link")
    expect(tally).to_contain_text("showing 21–40")
    second_page = titles.all_inner_texts()
    click_button(page, "Next page", "link")
    expect(tally).to_contain_text(f"showing 41–{KAYAK_COUNT}")
    click_button(page, "Previous", "link")
    expect(titles).to_have_text(second_page)
    active_filters = page.get_by_role("list", name="Active filters").get_by_role("link")
    expect(active_filters).to_have_text(["Type: MCP server ×", "Tags: boats ×", "Clear filters"])
    expect(page.get_by_role("checkbox")).to_have_count(0)
    page.get_by_text("Filters", exact=True).click()
    expect(page.get_by_role("checkbox", name="MCP server")).to_be_checked()
    assert_page_is_valid(page)


@pytest.mark.parametrize("viewport", [PHONE, DESKTOP])
def test_back_from_a_resource_restores_the_scroll_position(page, registry, viewport):
    page.set_viewport_size(viewport)
    open_page(page, registry, "/")
    link = page.locator(".result h2 a").nth(15)
    link.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    assert position > viewport["height"]
    link.click()
    page.wait_for_url(re.compile("resource"))
    page.go_back()
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == position


def test_each_search_has_a_history_entry_and_the_breadcrumb_returns_to_it(page, registry):
    open_page(page, registry, "/")
    box, titles = page.get_by_role("searchbox"), page.locator(".result h2 a")
    for text in ("invoice", "kayak"):
        box.fill(text)
        box.press("Enter")
        expect(page).to_have_url(f"{registry.url}/?q={text}")
    page.get_by_role("checkbox", name="boats1.example").check()
    filtered_url = f"{registry.url}/?q=kayak&publisher=boats1.example"
    expect(page).to_have_url(filtered_url)
    titles.first.click()
    page.locator(".trail a").click()
    expect(page).to_have_url(filtered_url)

    page.evaluate("history.go(-3)")
    expect(page).to_have_url(f"{registry.url}/?q=kayak")
    expect(page.get_by_role("checkbox", name="boats1.example")).not_to_be_checked()
    page.evaluate("history.back()")
    expect(box).to_have_value("invoice")
    expect(titles.first).to_contain_text("Invoice")
    page.evaluate("history.back()")
    expect(box).to_have_value("")


def test_keystrokes_in_quick_succession_share_one_history_entry(page, registry):
    page.clock.install()
    open_page(page, registry, "/")
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 60"))
    initial_length = page.evaluate("history.length")
    for text, pause_ms in (("kay", 500), ("kayak", 5000), ("invoice", 500)):
        page.get_by_role("searchbox").fill(text)
        page.clock.run_for(500)
        expect(page).to_have_url(f"{registry.url}/?q={text}")
        page.clock.run_for(pause_ms)
    assert page.evaluate("history.length") == initial_length + 2
