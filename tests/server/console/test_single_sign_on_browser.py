"""Single sign-on in Chromium, against a certified provider and with the registry on PostgreSQL."""

import pytest
from playwright.sync_api import expect

from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.api import add_source
from tests.support.commands import find_free_port, run_server
from tests.support.console import (
    assert_page_is_valid,
    click_button,
    expect_error,
    expect_notice,
    open_page,
)
from tests.support.oidc_provider import CLIENT_ENVIRONMENT, run_oidc_provider
from tests.support.registry import write_catalog
from tests.support.web import create_entry


@pytest.fixture
def server(tmp_path, postgres):
    port, options = find_free_port(), ["--database", postgres.create_database()]
    with run_oidc_provider(tmp_path, f"http://127.0.0.1:{port}") as oidc_config:
        config = KEYWORD_ONLY_CONFIG + oidc_config
        with run_server(
            tmp_path, *options, config=config, env=CLIENT_ENVIRONMENT, port=port
        ) as server:
            yield server


def test_retried_sign_in_returns_to_the_page_and_records_the_users_name(page, server, tmp_path):
    entry = create_entry("acme.example", "pager")
    add_source(server, write_catalog(tmp_path / "catalog.json", entry), review=True)
    open_page(page, server, "/console/review/entry", id=entry["identifier"])
    click_button(page, "Continue with single sign-on", "link")
    click_button(page, "Deny", "link")
    expect_error(page, 400, "refused the sign-in: 'access_denied', 'the user declined'")
    click_button(page, "Continue with single sign-on", "link")
    click_button(page, "Allow", "link")
    expect(page.get_by_role("heading", level=1)).to_have_text("pager")
    # This provider puts the name and the groups in UserInfo, and not in the ID token.
    expect(page.locator(".account")).to_contain_text("Carla Müller Roles: auditor, curator, reader")

    page.get_by_label("Reason").fill("no owner")
    click_button(page, "Reject")
    open_page(page, server, "/console/review", state="rejected")
    expect(page.locator(".queue")).to_contain_text("Carla Müller (oidc:00u8f3) rejected it")
    open_page(page, server, "/console/revocations", value=entry["identifier"])
    page.get_by_label("Reason").fill("no owner")
    click_button(page, "Revoke")
    expect(page.locator("[data-label=By]")).to_contain_text("Carla Müller")

    open_page(page, server, "/console/audit", kind="act", caller="MÜLLER")
    expect(page.locator("tbody a")).to_contain_text(["revoke", "entry.reject", "session.start"])
    expect(page.locator("[data-label=By]")).to_have_text(["Carla Mülleroidc:00u8f3"] * 3)
    assert_page_is_valid(page)
    page.locator("tbody a").first.click()
    expect(page.locator(".heading")).to_contain_text("By Carla Müller (oidc:00u8f3)")
    click_button(page, "Sign out")
    expect_notice(page, "signed out")
