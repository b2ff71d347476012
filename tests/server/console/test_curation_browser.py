"""The Review, Sources, Revocations, Audit and Overview pages in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.server.catalogs import KEYWORD_ONLY_CONFIG, MARKUP
from tests.support.api import add_source, build_auth_headers, issue_token, post_as_admin
from tests.support.commands import run_server
from tests.support.console import (
    assert_page_is_valid,
    click_button,
    expect_error,
    expect_notice,
    open_page,
)
from tests.support.registry import write_catalog
from tests.support.web import SimulatedPage, create_entry


@pytest.fixture(scope="module")
def server(tmp_path_factory, web):
    config = KEYWORD_ONLY_CONFIG + web.toml
    with run_server(tmp_path_factory.mktemp("curation"), config=config) as server:
        yield server


def publish_for_review(server, directory, *entries):
    path = write_catalog(directory / "catalog.json", *entries)
    add_source(server, path, review=True)
    post_as_admin(server, "/admin/sources/refresh", locations=[str(path)])
    return path


def decide_as_carla(server, identifier, **members):
    [copy] = server.admin.get("/admin/review", params={"identifier": identifier}).json()
    headers = build_auth_headers(issue_token(server, "carla", "curator")["token"])
    decision = {"identifier": identifier, "content": copy["content"], **members}
    assert server.http.post("/admin/reviews", json=[decision], headers=headers).is_success
    [token] = [item for item in server.admin.get("/admin/tokens").json() if "revokedAt" not in item]
    server.admin.delete(f"/admin/tokens/{token['id']}")


def expect_warning(page, text):
    expect(page.locator(".banner.warn[role=status]")).to_contain_text(text)


def test_resubmitted_entry_shows_its_rejection_and_the_change(admin_page, server, tmp_path):
    entry = create_entry("again.example", "mailer", description="Reads every mailbox.")
    publish_for_review(server, tmp_path, entry)
    decide_as_carla(server, entry["identifier"], approve=False, reason=f"too broad {MARKUP}")
    publish_for_review(server, tmp_path, entry | {"description": "Reads one mailbox."})
    click_button(admin_page, "Review", "link")
    item = admin_page.locator(".queue > li", has_text=entry["identifier"])
    expect(item.locator(".badge")).to_have_text("Resubmitted")
    expect(item).to_contain_text("Rejected before by token:carla")
    expect(item).to_contain_text(f"too broad {MARKUP}")
    item.get_by_text("The change since the rejection").click()
    expect(item.locator("del", has_text="every mailbox")).to_be_visible()
    assert_page_is_valid(admin_page)
    click_button(admin_page, "mailer", "link")
    row = admin_page.locator("tr", has=admin_page.locator("del"))
    expect(row.locator("td")).to_contain_text(["every mailbox", "one mailbox"])
    expect(admin_page.get_by_role("table", name="Entry", exact=True)).to_contain_text("displayName")
    assert_page_is_valid(admin_page)


@pytest.mark.parametrize(("button", "status"), [("Approve", 404), ("Reject", 400)])
def test_colleagues_approval_is_named(admin_page, server, tmp_path, button, status):
    entry = create_entry("race.example", button.lower())
    publish_for_review(server, tmp_path, entry)
    open_page(admin_page, server, "/console/review/entry", id=entry["identifier"])
    page_url = admin_page.url
    [copy] = server.admin.get("/admin/review", params={"identifier": entry["identifier"]}).json()
    decide_as_carla(server, entry["identifier"], approve=True)
    admin_page.get_by_label("Reason").fill("checked")
    click_button(admin_page, button)
    expect_error(admin_page, status, "was approved by token:carla")
    expect(admin_page.get_by_role("alert")).not_to_contain_text("--overturn")
    admin_page.goto(f"{page_url}&content={copy['content']}")
    expect_error(admin_page, 404, "was approved by token:carla")


def test_approval_and_undo_name_the_revocation_that_still_applies(admin_page, server, tmp_path):
    entry = create_entry("banned.example", "pager")
    identifier = entry["identifier"]
    publish_for_review(server, tmp_path, entry)
    post_as_admin(
        server, "/admin/revocations", kind="publisher", value="banned.example", reason="breach"
    )
    open_page(admin_page, server, "/console/review/entry", id=identifier)
    expect(admin_page.get_by_text("Hidden even if approved")).to_be_visible()
    click_button(admin_page, "Approve")
    expect_warning(admin_page, f"Approved 1 entry. {identifier} stays hidden by revocation")

    post_as_admin(server, "/admin/revocations", value=identifier, reason="bug")
    click_button(admin_page, "Revocations", "link")
    click_button(admin_page, f"Undo the revocation of {identifier}")
    expect_warning(admin_page, "1 entry stays hidden by revocation")
    expect_warning(admin_page, "of publisher banned.example: breach")
    assert_page_is_valid(admin_page)
    click_button(admin_page, "Undo the revocation of banned.example")
    expect(admin_page.locator(".banner.good")).to_have_text(
        "Undid the revocation of banned.example."
    )
    assert server.http.get(f"/agents/{identifier}").is_success


def test_source_options_are_edited_without_losing_a_concurrent_change(admin_page, server, tmp_path):
    entry = create_entry("options.example", "kite")
    path = publish_for_review(server, tmp_path, entry)
    open_page(admin_page, server, "/console/source", id=path)
    review, hosts = (
        admin_page.get_by_label("Hold its entries"),
        admin_page.get_by_label("these hosts"),
    )
    expect(review).to_be_checked()
    add_source(server, path, allow_hosts=["cdn.example"])
    review.uncheck()
    click_button(admin_page, "Save and crawl")
    expect_error(admin_page, 400, "options were changed after this page was loaded")
    expect(hosts).to_have_value("cdn.example")
    assert_page_is_valid(admin_page)
    review.uncheck()
    click_button(admin_page, "Save and crawl")
    expect_notice(admin_page, "Source saved.")
    expect(review).not_to_be_checked()
    options = server.admin.get("/admin/source", params={"location": str(path)}).json()["options"]
    assert options == {"location": str(path), "allow_hosts": ["cdn.example"]}
    assert server.http.get(f"/agents/{entry['identifier']}").is_success


def test_failing_source_shows_its_cause_also_under_quarantine(admin_page, server, web):
    site = web.add_site("down.example")
    url = site.publish_catalog(create_entry("down.example", "kite"), path="/catalog.json")
    add_source(server, url)
    site.outage = SimulatedPage(status=500)
    click_button(admin_page, "Sources", "link")
    click_button(admin_page, f"Refresh {url}")
    expect_warning(admin_page, "It could not be read")
    row = admin_page.locator("tbody tr", has_text=url)
    expect(row.locator(".reasons")).to_contain_text("500")
    click_button(admin_page, "Overview", "link")
    expect(admin_page.locator(".card", has_text="Failing sources")).to_contain_text("500")
    assert_page_is_valid(admin_page)

    post_as_admin(server, "/admin/revocations", kind="source", value=url, reason=MARKUP)
    open_page(admin_page, server, "/console/sources")
    expect(row.locator(".badge")).to_have_text(["Failing", "Quarantined"])
    assert_page_is_valid(admin_page)
    click_button(admin_page, url, "link")
    expect(admin_page.locator(".banner")).to_contain_text([MARKUP, "500"])
    expect(admin_page.locator(".figures .badge")).to_have_text("Failing")
    assert_page_is_valid(admin_page)
    click_button(admin_page, f"Lift the quarantine of {url}")
    expect_notice(admin_page, "Lifted the quarantine")
    expect(admin_page.get_by_role("link", name="Quarantine…")).to_be_visible()
    assert server.http.get("/agents/urn:air:down.example:kite").is_success


def test_audit_follows_a_search_to_its_tool_calls(admin_page, server, tmp_path):
    tool = {"name": "überweisen", "description": "Überweisung", "inputSchema": {"type": "object"}}
    entry = create_entry(
        "bank.example", "bank", data={"name": "example.bank/bank", "tools": [tool]}
    )
    add_source(server, write_catalog(tmp_path / "bank.json", entry))
    publish_for_review(server, tmp_path, create_entry("bank.example", "held"))
    quarantined = write_catalog(tmp_path / "other.json", create_entry("bank.example", "other"))
    add_source(server, quarantined)
    post_as_admin(
        server, "/admin/revocations", kind="source", value=str(quarantined), reason="spam"
    )
    post_as_admin(server, "/admin/sources/refresh", locations=[str(quarantined)])
    response = server.http.post("/tools/search", json={"query": {"text": "Überweisung"}})
    call = {
        "searchId": response.headers["Ardor-Search-Id"],
        "identifier": entry["identifier"],
        "tool": tool["name"],
        "argumentsDigest": f"sha256:{'0' * 64}",
    }
    outcomes = [call | {"outcome": outcome} for outcome in ("failed", "succeeded")]
    assert server.http.post("/tools/outcomes", json={"outcomes": outcomes}).is_success

    click_button(admin_page, "Audit", "link")
    admin_page.get_by_label("Query contains").fill("überweisung")
    click_button(admin_page, "Filter")
    expect(admin_page.locator("tbody tr")).to_contain_text(["2 tool calls: überweisen"])
    expect(admin_page.locator("tbody .badge")).to_have_text(["Failed", "Succeeded"])
    assert_page_is_valid(admin_page)
    click_button(admin_page, "Überweisung", "link")
    _, excluded, results, calls = (
        admin_page.locator(".steps > li").nth(index) for index in range(4)
    )
    expect(excluded).to_contain_text("Waiting for review")
    expect(excluded.locator("li", has_text="From a quarantined source")).to_contain_text("1 entry")
    expect(results).to_contain_text("2 outcomes")
    expect(calls.locator(".badge")).to_have_text(["Failed", "Succeeded"])
    assert_page_is_valid(admin_page)
    calls.get_by_role("link", name="überweisen").first.click()
    expect(admin_page.get_by_label("Tool called")).to_have_value("überweisen")
    expect(admin_page.locator("tbody a")).to_have_text(["Überweisung"])

    server.search_entries("qqj kkw")
    click_button(admin_page, "Overview", "link")
    expect(admin_page.locator(".card", has_text="Unmet demand")).to_contain_text("qqj kkw")
    expect(admin_page.locator(".card", has_text="Most used tools")).to_contain_text("2 calls")
    assert_page_is_valid(admin_page)
    click_button(admin_page, "überweisen", "link")
    expect(admin_page.locator("tbody a")).to_have_text(["Überweisung"])
