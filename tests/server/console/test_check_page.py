"""The catalog check in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.console import (
    assert_page_is_valid,
    click_button,
    expect_error,
    expect_notice,
    open_page,
    sign_in,
)
from tests.support.web import create_entry, create_manifest

ENTRIES = [create_entry("acme.example", f"tool-{index}", description="🛶") for index in range(12)]
CATALOG = json.dumps(
    create_manifest(*ENTRIES, ENTRIES[0] | {"identifier": "no-urn"}), indent=2, ensure_ascii=False
)


def check_catalog(page, text):
    page.get_by_role("textbox").fill(text)
    click_button(page, "Check")


def test_finding_selects_its_line_in_a_full_size_editor(page, server):
    open_page(page, server, "/console/check")
    editor, gutter = page.get_by_role("textbox"), page.locator(".gutter")
    height = editor.bounding_box()["height"]
    check_catalog(page, CATALOG)
    expect_notice(page, "12 entries read and 1 refused")
    assert editor.bounding_box()["height"] == height
    assert gutter.inner_text().split()[-1] == str(len(CATALOG.splitlines()))

    finding = page.locator(".finding", has_text="identifier-invalid")
    finding.get_by_role("link").click()
    expect(editor).to_be_focused()
    expect(editor).to_be_in_viewport()
    expect(finding).to_be_in_viewport()
    selection = editor.evaluate("item => item.value.slice(item.selectionStart, item.selectionEnd)")
    assert selection == '"no-urn",'
    scroll_top = editor.evaluate("item => item.scrollTop")
    assert scroll_top > height
    expect(gutter).to_have_js_property("scrollTop", scroll_top)
    assert_page_is_valid(page)


def test_missing_comma_is_advised_to_add_one(page, server):
    open_page(page, server, "/console/check")
    check_catalog(page, CATALOG.replace('"1.0",', '"1.0"'))
    expect(page.locator(".finding")).to_contain_text("Add a comma after the previous value")


@pytest.mark.parametrize("has_scripts", [True, False])
def test_back_after_a_second_check_shows_a_page(browser, server, has_scripts):
    with browser.new_context(java_script_enabled=has_scripts) as context:
        page = context.new_page()
        open_page(page, server, "/")
        click_button(page, "Check a catalog", "link")
        for text, notice in ((CATALOG, "12 entries read"), ("{", "cannot be read")):
            check_catalog(page, text)
            expect_notice(page, notice)
        page.go_back()
        expect_notice(page, "by name" if has_scripts else "12 entries read")


def test_check_needs_no_cookie_where_search_is_open(admin_page, server):
    open_page(admin_page, server, "/console/check")
    admin_page.context.clear_cookies()
    check_catalog(admin_page, CATALOG)
    expect_notice(admin_page, "12 entries read")


def test_expired_session_keeps_the_text(page, tmp_path):
    with run_server(tmp_path, config=f"{KEYWORD_ONLY_CONFIG}[server]\npublic = false\n") as server:
        sign_in(page, server.url, ADMIN_TOKEN)
        open_page(page, server, "/console/check")
        page.context.clear_cookies()
        check_catalog(page, CATALOG)
        expect_error(page, 401, "Your session has ended")
        with page.expect_popup() as popup:
            click_button(page, "Sign in again in a new tab", "link")
        sign_in(popup.value, server.url, ADMIN_TOKEN)
        click_button(page, "Check")
        expect_notice(page, "12 entries read")
