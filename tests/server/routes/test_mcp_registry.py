"""The MCP registry API: its parameters, its access rules, and our own crawler as its client."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import quote

import pytest
from starlette.testclient import TestClient

from ardor.catalog import media
from ardor.crawl.mcp_registry import OFFICIAL_META_KEY
from ardor.policy.authorization import ADMIN
from ardor.registry.services import requests
from ardor.server.app import create_app
from ardor.store.changelog import compact_log
from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.api import add_source, build_auth_headers, post_as_admin
from tests.support.commands import run_server
from tests.support.registry import RegistryDriver, write_catalog
from tests.support.web import create_entry

PATH = "/v0.1/servers"
POLICY = """
[[rules]]
name = "banned"
effect = "deny"
when = "entry.displayName == 'banned'"
"""


def create_card(name, namespace="example.acme"):
    remote = {"type": "streamable-http", "url": f"https://acme.example/{name}"}
    return {"name": f"{namespace}/{name}", "description": f"Does {name}.", "remotes": [remote]}


def create_server(name, version="1.0.0", **members):
    members = members if "url" in members else {"data": create_card(name)} | members
    return create_entry("acme.example", name, version=version, **members)


def format_item(item):
    return f"{item['server']['name'].partition('/')[2]}@{item['server']['version']}"


class ApiDriver(RegistryDriver):
    """A registry with an in-process client of its MCP registry API."""

    def __init__(self, directory, database=None, **settings):
        super().__init__(directory, database, **settings)
        self.http = TestClient(create_app(self.registry), "http://localhost")

    def create_token(self, *groups):
        request = requests.IssueToken(
            name="-".join(["reader", *groups]), roles=["reader"], groups=groups
        )
        return self.token_service.issue_token(ADMIN, request).token

    def list_items(self, token=None, **params):
        response = self.http.get(PATH, params=params, headers=build_auth_headers(token))
        assert response.status_code == 200, response.text
        return response.json()["servers"]

    def list_servers(self, token=None, **params):
        return [*map(format_item, self.list_items(token, **params))]

    def get_version(self, name, version="latest", **params):
        return self.http.get(
            f"{PATH}/example.acme%2F{name}/versions/{quote(version, '')}", params=params
        )


@pytest.fixture
def api(tmp_path):
    with ApiDriver(tmp_path) as driver:
        yield driver


@pytest.fixture(scope="module")
def published_api(tmp_path_factory):
    with ApiDriver(tmp_path_factory.mktemp("published")) as driver:
        driver.add_catalog_file(
            "catalog",
            *(create_server("pager", version) for version in ("1.9.0", "1.10.0+b/1")),
            create_server("pager", "2.0.0", metadata={"status": "deprecated"}),
            *(create_server(f"{name}-{number:03}") for name in ("a", "b") for number in range(60)),
            create_server("agent", type=media.A2A),
            publish=True,
        )
        yield driver


def test_vs_code_pages_through_a_search_without_repeating_it(published_api):
    page = published_api.http.get(f"{PATH}?limit=50&version=latest&search=ACME/A-").json()
    cursor = page["metadata"]["nextCursor"]
    assert re.fullmatch(r"[\w-]+", cursor)
    last_page = published_api.http.get(f"{PATH}?limit=50&version=latest&cursor={cursor}").json()
    assert (last_page["metadata"]["count"], "nextCursor" in last_page["metadata"]) == (10, False)
    assert [*map(format_item, page["servers"] + last_page["servers"])] == [
        f"a-{number:03}@1.0.0" for number in range(60)
    ]


def test_page_size_defaults_to_30_and_is_at_most_100(published_api):
    assert (len(published_api.list_items()), len(published_api.list_items(limit=500))) == (30, 100)


def test_versions_have_their_status_and_the_latest_is_not_deprecated(published_api):
    items = published_api.http.get(f"{PATH}/example.acme%2Fpager/versions").json()["servers"]
    statuses = {format_item(item): item["_meta"][OFFICIAL_META_KEY] for item in items}
    assert {name: (meta["status"], meta["isLatest"]) for name, meta in statuses.items()} == {
        "pager@1.10.0+b/1": ("active", True),
        "pager@1.9.0": ("active", False),
        "pager@2.0.0": ("deprecated", False),
    }
    for version in ("latest", "1.10.0+b/1"):
        assert published_api.get_version("pager", version).json() == items[0]
        assert published_api.list_items(search="pager", version=version) == items[:1]
    assert items[0]["server"]["remotes"] == create_card("pager")["remotes"]


@pytest.mark.parametrize(
    ("suffix", "status"),
    [
        ("/example.acme%2Fagent/versions", 404),
        ("/example.acme%2Fpage/versions/latest", 404),
        ("/example.acme%2Fpager/versions/3.0.0", 404),
        ("?limit=0", 400),
        ("?cursor=%FF", 400),
        ("?cursor=e30", 400),
        ("?updated_since=yesterday", 400),
        ("?updated_since=2026-01-01T00:00:00Z&include_deleted=false", 400),
    ],
)
def test_errors_are_readable_from_any_origin(published_api, suffix, status):
    response = published_api.http.get(PATH + suffix)
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (status, "*")


def test_cors_applies_to_this_api_only(published_api):
    for suffix in ("", "/a%2Fb/versions", "/a%2Fb/versions/latest"):
        response = published_api.http.options(PATH + suffix)
        assert response.status_code == 204
        assert response.headers["Access-Control-Allow-Methods"] == "GET, OPTIONS"
        assert response.headers["Access-Control-Allow-Headers"] == "Authorization, Content-Type"
    response = published_api.http.get(PATH, headers=build_auth_headers("unknown"))
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (401, "*")
    assert "Access-Control-Allow-Origin" not in published_api.http.get("/agents").headers


@pytest.mark.parametrize("is_public", [True, False])
def test_marks_groups_and_policy_decide_what_a_caller_sees(tmp_path, is_public):
    (policy_file := tmp_path / "policy.toml").write_text(POLICY)
    settings = {"server": {"public": is_public}, "governance": {"policy_file": policy_file}}
    with ApiDriver(tmp_path, **settings) as api:
        api.add_catalog_file("open", create_server("open"), create_server("banned"), publish=True)
        api.add_catalog_file("internal", create_server("internal"))
        api.add_catalog_file("hr", create_server("payroll"), publish=True, groups=["hr"])
        api.add_catalog_file("held", create_server("held"), publish=True, review=True)
        assert api.list_servers(api.create_token("hr")) == [
            "internal@1.0.0",
            "open@1.0.0",
            "payroll@1.0.0",
        ]
        assert api.list_servers(api.create_token()) == ["internal@1.0.0", "open@1.0.0"]
        auditor = api.token_service.issue_token(
            ADMIN, requests.IssueToken(name="a", roles=["auditor"])
        )
        assert ("internal@1.0.0" in api.list_servers(auditor.token)) == is_public
        for name in ("internal", "payroll", "banned"):
            revocation_id = api.add_revocation(f"urn:air:acme.example:{name}")
            assert api.list_servers(include_deleted=True) == ["open@1.0.0"]
            api.undo_revocation(revocation_id)
            assert api.get_version(name).status_code == 404
        api.set_override("urn:air:acme.example:internal", publish=True)
        assert api.list_servers() == ["internal@1.0.0", "open@1.0.0"]


def test_revocation_applies_at_once_and_leaves_a_deleted_item(api):
    entries = [create_server("pager", version) for version in ("1.0.0", "2.0.0")]
    api.add_catalog_file("catalog", *entries, publish=True)
    assert api.list_servers(version="latest") == ["pager@2.0.0"]
    revocation_id = api.add_revocation(entries[0]["identifier"], version="2.0.0")
    assert api.list_servers() == api.list_servers(version="latest") == ["pager@1.0.0"]
    assert api.get_version("pager", "2.0.0").status_code == 404
    item = api.get_version("pager", "2.0.0", include_deleted=True).json()
    assert item["_meta"][OFFICIAL_META_KEY]["status"] == "deleted"
    assert "remotes" not in item["server"]
    assert item in api.list_items(updated_since="2026-01-01T00:00:00Z")
    api.undo_revocation(revocation_id)
    assert api.list_servers(version="latest") == ["pager@2.0.0"]


def test_name_belongs_to_the_publisher_of_its_namespace(api):
    card = create_card("pager") | {"remotes": []}
    copy = create_entry("aaa.example", "pager", version="9.0.0", data=card)
    api.add_catalog_file("catalog", copy, create_server("pager"), publish=True)
    assert api.list_servers() == ["pager@1.0.0"]


def test_fetched_card_is_served_and_follows_changes(tmp_path, new_database, web):
    site = web.add_http_site()
    card_url = site.put_page("/card.json", create_card("pager"))
    catalog_url = site.publish_catalog(
        create_server("pager", url=card_url),
        create_server("missing", url=site.get_url("/missing.json")),
        create_server("invalid", url=site.put_page("/invalid.json", [])),
    )
    with ApiDriver(tmp_path, new_database()) as api:
        api.add_source(catalog_url, publish=True)
        for remotes in (create_card("pager")["remotes"], create_card("moved")["remotes"]):
            site.put_page("/card.json", create_card("pager") | {"remotes": remotes})
            api.refresh_sources(catalog_url)
            assert [item["server"]["remotes"] for item in api.list_items()] == [remotes]


def test_updated_since_lists_an_entry_that_changed_without_a_timestamp(tmp_path, new_database):
    with ApiDriver(tmp_path, new_database()) as api:
        path = api.add_catalog_file("catalog", create_server("a"), create_server("b"), publish=True)
        since = datetime.now(UTC).isoformat()
        assert api.list_servers(updated_since=since) == []
        write_catalog(path, create_server("a"), create_server("b", description="Changed."))
        api.refresh_sources(path)
        assert api.list_servers(updated_since=since) == ["b@1.0.0"]
        compact_log(api.database, time.time())
        assert "b@1.0.0" in api.list_servers(updated_since=since)


def test_own_crawler_mirrors_the_api_with_its_revocations_and_removals(tmp_path):
    entries = [create_server(f"tool-{number:03}") for number in range(105)]
    catalog = write_catalog(tmp_path / "catalog.json", *entries)
    with (
        run_server(tmp_path / "origin", config=KEYWORD_ONLY_CONFIG) as origin,
        RegistryDriver(tmp_path) as mirror,
    ):

        def list_mirrored_cards():
            post_as_admin(origin, "/admin/sources/refresh")
            mirror.refresh_sources(location)
            pages = [mirror.browse_service.list_entries(ADMIN, page_size=100)]
            if token := pages[0].get("pageToken"):
                pages.append(mirror.browse_service.list_entries(ADMIN, page_token=token))
            return [
                (item["data"]["name"], item["data"]["remotes"])
                for page in pages
                for item in page["items"]
            ]

        add_source(origin, catalog, publish=True)
        mirror.add_source(location := f"mcp-registry:{origin.url}")
        expected_cards = [(entry["data"]["name"], entry["data"]["remotes"]) for entry in entries]
        assert list_mirrored_cards() == expected_cards
        post_as_admin(
            origin,
            "/admin/revocations",
            kind="identifier",
            value=entries[0]["identifier"],
            reason="test",
        )
        write_catalog(catalog, *entries[:-1])
        assert list_mirrored_cards() == expected_cards[1:-1]
