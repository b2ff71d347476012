"""The console in Chromium. Each test also fails on any console error (see `page`)."""

import json

from playwright.sync_api import expect

from ardor.client.responses import Result, trim_weak_results
from tests.server.catalogs import (
    MARKUP,
    MARKUP_IDENTIFIER,
    create_markup_entry,
    write_markup_catalog,
)
from tests.support.api import add_source
from tests.support.commands import wait_until
from tests.support.console import (
    assert_page_is_valid,
    click_button,
    expect_error,
    expect_notice,
    open_page,
)
from tests.support.signing import Signer
from tests.support.web import create_entry, create_manifest


def list_audited_queries(server, contains):
    return [
        record["text"] for record in server.admin.get(f"/admin/audit?contains={contains}").json()
    ]


def get_served_entry(server, identifier):
    response = server.http.get(f"/agents/{identifier}")
    return response.json() if response.status_code == 200 else None


def test_live_search_updates_results_facets_and_url(page, server):
    open_page(page, server, "/")
    page.keyboard.type("expense report")
    titles = page.locator(".result h2 a")
    expect(titles.first).to_have_text("Expense Agent")
    results = map(Result, server.search_entries("expense report", pageSize=20))
    expected = [result.display_name for result in trim_weak_results(results)]
    expect(titles).to_have_text(expected)
    expect(page.locator(".relevance")).to_have_count(len(expected))

    agents = page.get_by_role("checkbox", name="A2A agent")
    count = int(page.locator("label", has=agents).locator(".count").inner_text())
    agents.press("Space")
    expect(page.get_by_role("link", name="Clear filters")).to_be_visible()
    expect(titles).to_have_count(count)
    expect(agents).to_be_focused()

    page.goto(page.url)
    expect(page.get_by_role("searchbox")).to_have_value("expense report")
    expect(agents).to_be_checked()
    expect(titles).to_have_count(count)
    assert_page_is_valid(page)


def test_query_without_results_is_audited_only_after_typing_stops(page, server):
    page.clock.install()
    open_page(page, server, "/")
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 60"))
    for text in ("qzx", "qzxv", "qzxvw"):
        page.get_by_role("searchbox").fill(text)
        page.clock.run_for(500)
        expect(page).to_have_url(f"{server.url}/?q={text}")
    expect(page.get_by_text("No matching resources")).to_be_visible()
    assert list_audited_queries(server, "qzx") == []
    page.clock.run_for(3000)
    assert wait_until(lambda: list_audited_queries(server, "qzx")) == ["qzxvw"]

    page.get_by_role("searchbox").fill("payroll")
    page.clock.run_for(500)
    expect(page.locator(".result").first).to_be_visible()
    assert list_audited_queries(server, "payroll") == ["payroll"]


def test_search_works_without_scripts(browser, server):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        open_page(page, server, "/")
        page.get_by_role("checkbox", name="Deprecated").check()
        click_button(page, "Apply filters")
        expect(page.locator(".result")).to_contain_text(["urn:air:acme.example:api:reports"])


def test_catalog_markup_is_escaped_on_search_and_resource_pages(page, server):
    open_page(page, server, "/")
    page.keyboard.type("zeppelin")
    result = page.locator(".result", has_text=MARKUP_IDENTIFIER, has=page.locator(".relevance"))
    expect(result).to_contain_text(f"Books a zeppelin. {MARKUP}")
    assert_page_is_valid(page)
    result.get_by_role("link").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Zeppelin {MARKUP}")
    expect(page.locator(".list").first).to_contain_text(f"moor{MARKUP}")
    assert_page_is_valid(page)
    click_button(page, "Copy: Registry search")
    expect(page.get_by_text("Copied")).to_be_visible()
    copied = json.loads(page.evaluate("navigator.clipboard.readText()"))
    assert copied["mcpServers"]["ardor-registry"]["url"] == f"{server.url}/mcp"


def test_claimed_and_verified_badges_differ(page, server, web):
    site, signer = web.add_site("travel.example"), Signer("travel.example")
    claim = {"type": "SOC2", "uri": site.get_url("/soc2.pdf"), "mediaType": "application/pdf"}
    signer.publish_keys(site)
    unsigned = create_entry("travel.example", "gondola", trustManifest={"attestations": [claim]})
    site.publish_catalog(signer.sign_whole_entry(unsigned))
    add_source(server, "travel.example")
    open_page(page, server, "/", q="gondola")
    expect(page.locator(".badge.verified")).to_have_text(
        ["Publisher's domain", "Signature verified"]
    )
    expect(page.locator(".badge.claimed")).to_have_text(["Claimed: SOC2"])
    click_button(page, "gondola", "link")
    expect(page.locator("li", has_text="Check: signature")).to_contain_text("Passed")
    expect(page.locator("li", has_text="Attestation: SOC2")).to_contain_text("Claimed")
    assert_page_is_valid(page)


def test_review_records_bulk_decisions_and_shows_a_changed_entrys_diff(
    admin_page, server, tmp_path
):
    held, other, rejected = (f"urn:air:partner.example:{name}" for name in ("a", "b", "c"))
    other_entries = create_entry("partner.example", "b"), create_entry("partner.example", "c")
    unsigned = {"trustManifest": {}}

    def publish_description(description):
        changed = create_markup_entry(held, description=description, **unsigned)
        add_source(
            server, write_markup_catalog(tmp_path / "c.json", changed, *other_entries), review=True
        )
        server.admin.post("/admin/sources/refresh", json={"locations": [str(tmp_path / "c.json")]})

    publish_description(f"first {MARKUP}")
    click_button(admin_page, "Review", "link")
    expect(admin_page.locator(".queue > li")).to_contain_text(
        ["The entry's source requires review"] * 3
    )
    assert_page_is_valid(admin_page)
    admin_page.get_by_label(f"Select {rejected}").check()
    click_button(admin_page, "Reject selected")
    expect_error(admin_page, 400, "A rejection needs a reason")
    admin_page.get_by_label("Reason").fill(MARKUP)
    click_button(admin_page, "Reject selected")
    expect_notice(admin_page, "Rejected 1 entry")
    admin_page.get_by_label("Select all").check()
    click_button(admin_page, "Approve selected")
    expect_notice(admin_page, "Approved 2 entries")
    assert [
        bool(get_served_entry(server, identifier)) for identifier in (held, other, rejected)
    ] == [True, True, False]

    publish_description(f"second\u200b {MARKUP}")
    open_page(admin_page, server, "/console/review/entry", id=held)
    row = admin_page.locator("tr", has=admin_page.locator("del"))
    expect(row.locator("td")).to_contain_text(["first", "second⟨U+200B⟩"])
    assert_page_is_valid(admin_page)
    publish_description("third")
    click_button(admin_page, "Approve")
    expect_error(admin_page, 404, "has changed since it was shown")
    assert get_served_entry(server, held)["description"] == f"first {MARKUP}"
    expect(row).to_contain_text("third")
    click_button(admin_page, "Approve")
    expect_notice(admin_page, "Approved 1 entry")
    assert get_served_entry(server, held)["description"] == "third"


def test_revocation_is_previewed_applied_undone_and_audited(admin_page, server):
    open_page(admin_page, server, "/console/resource", id=MARKUP_IDENTIFIER)
    click_button(admin_page, "Revoke…", "link")
    expect(admin_page.locator(".preview")).to_contain_text("This will hide 1 entry")
    assert get_served_entry(server, MARKUP_IDENTIFIER)
    assert_page_is_valid(admin_page)
    admin_page.get_by_label("Reason").fill(MARKUP)
    click_button(admin_page, "Revoke")
    expect_notice(admin_page, "1 entry hidden")
    assert not get_served_entry(server, MARKUP_IDENTIFIER)
    assert_page_is_valid(admin_page)
    click_button(admin_page, f"Undo the revocation of {MARKUP_IDENTIFIER}")
    expect_notice(admin_page, "Undid")
    assert get_served_entry(server, MARKUP_IDENTIFIER)

    click_button(admin_page, "Audit", "link")
    click_button(admin_page, "Verify the audit chain", "link")
    expect_notice(admin_page, "is intact")
    admin_page.get_by_label("Event contains").fill("$(name)")
    click_button(admin_page, "Filter")
    expect(admin_page.locator("tbody a")).to_contain_text(["revoke.undo", "revoke"])
    admin_page.locator("tbody a").last.click()
    expect(admin_page.locator("dl")).to_contain_text(MARKUP)
    assert_page_is_valid(admin_page)


def test_audit_shows_a_searchs_outcome_and_overview_lists_zero_result_queries(admin_page, server):
    server.search_entries("qqj kkw")
    response = server.http.post("/search", json={"query": {"text": f"zeppelin {MARKUP}"}})
    outcome = {
        "identifier": MARKUP_IDENTIFIER,
        "version": MARKUP,
        "outcome": "failed",
        "detail": MARKUP,
    }
    server.http.post(f"/searches/{response.headers['Ardor-Search-Id']}/outcomes", json=outcome)
    open_page(admin_page, server, "/console/audit", contains="onerror")
    assert_page_is_valid(admin_page)
    click_button(admin_page, f"zeppelin {MARKUP}", "link")
    steps = [f"zeppelin {MARKUP}", "Deprecation", MARKUP_IDENTIFIER, "Failed"]
    expect(admin_page.locator(".steps > li")).to_contain_text(steps)
    assert_page_is_valid(admin_page)

    click_button(admin_page, "Overview", "link")
    searches = server.admin.get("/admin/audit?limit=1000").json()
    expect(admin_page.locator(".headline").first).to_have_text(str(len(searches)))
    expect(admin_page.locator(".chart", has=admin_page.locator("rect"))).to_have_count(3)
    assert_page_is_valid(admin_page)
    click_button(admin_page, "qqj kkw", "link")
    expect(admin_page.locator("tbody tr")).to_contain_text(["qqj kkw"])


def test_source_can_be_added_refreshed_quarantined_and_removed(admin_page, server, web):
    site, kite = web.add_site("kites.example"), create_entry("kites.example", "kite")
    site.publish_catalog(kite, {**kite, "identifier": MARKUP})
    click_button(admin_page, "Sources", "link")
    admin_page.get_by_label("Domain, URL or path").fill("kites.example")
    assert_page_is_valid(admin_page)
    click_button(admin_page, "Add and crawl")
    expect(admin_page.locator(".finding").first).to_contain_text("identifier-invalid")
    assert_page_is_valid(admin_page)
    site.publish_catalog({**kite, "description": "Flies."})
    click_button(admin_page, "Refresh")
    expect_notice(admin_page, "Crawled 1 source.")
    assert get_served_entry(server, kite["identifier"])["description"] == "Flies."

    source_url = admin_page.url
    click_button(admin_page, "Quarantine…", "link")
    admin_page.get_by_label("Reason").fill("under investigation")
    click_button(admin_page, "Revoke")
    expect_notice(admin_page, "1 entry hidden")
    assert not get_served_entry(server, kite["identifier"])
    admin_page.goto(source_url)
    admin_page.get_by_text("Remove this source").click()
    click_button(admin_page, "Remove it and its 1 entry")
    expect_notice(admin_page, "Source removed")

    click_button(admin_page, "Quarantine…", "link")
    admin_page.get_by_label("Reason").fill("it spams")
    click_button(admin_page, "Revoke")
    expect_notice(admin_page, "finder.example")
    click_button(admin_page, "Sources", "link")
    expect(admin_page.get_by_role("table", name="Upstreams")).to_contain_text("Quarantined")


def test_catalog_check_shows_each_finding_under_its_line(page, server):
    text = "\n" + json.dumps(
        create_manifest(create_markup_entry(), create_markup_entry("no-urn")), indent=2
    )
    open_page(page, server, "/console/check")
    page.get_by_role("textbox").fill(text)
    click_button(page, "Check")
    expect_notice(page, "1 entry read and 1 refused, with 1 error")
    line = page.locator(".line:has(+ .finding .bad)")
    expect(line).to_have_text('"identifier": "no-urn",')
    expect(page.get_by_role("textbox")).to_have_value(text)
    assert_page_is_valid(page)


def test_api_reference_lists_every_operation_without_broken_links(page, server):
    paths = server.http.get("/openapi.json").json()["paths"]
    open_page(page, server, "/docs")
    operations = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert set(page.locator("h3:has(.method)").all_inner_texts()) == operations
    broken_link_script = (
        "[...document.links].filter(a => a.hash && !document.getElementById(a.hash.slice(1)))"
    )
    assert page.evaluate(broken_link_script) == []
    assert_page_is_valid(page)


def test_single_sign_on_starts_a_session_and_sign_out_ends_it(page, server, identity):
    identity.id_token_claims = {"groups": ["platform"], "name": MARKUP}
    open_page(page, server, "/console/review", state="rejected")
    assert_page_is_valid(page)
    click_button(page, "Continue with single sign-on", "link")
    click_button(page, "Allow", "link")
    expect(page).to_have_url(f"{server.url}/console/review?state=rejected")
    expect(page.locator(".account")).to_contain_text(f"{MARKUP} Roles: auditor, curator, reader")
    assert page.evaluate("document.cookie") == ""
    click_button(page, "Sign out")
    expect_notice(page, "signed out")
    open_page(page, server, "/console/review")
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
