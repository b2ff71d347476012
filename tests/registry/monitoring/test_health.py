import json
import time

import pytest

from ardor.catalog import media
from ardor.errors import InvalidArgument, NotFound, PermissionDenied
from ardor.policy.authorization import ADMIN
from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.commands import run_server, wait_until
from tests.support.registry import READER, RegistryDriver, write_catalog
from tests.support.resources import run_expense_server
from tests.support.scripted_server import ScriptedServer, define_tool
from tests.support.web import create_entry

IDENTIFIER = "urn:air:acme.example:crm"
HEALTH = {"enabled": True, "interval_seconds": 3600}
READ, WRITE = define_tool("read", id="string"), define_tool("write", id="string")


@pytest.fixture
def registry(tmp_path, web):
    with RegistryDriver(tmp_path, fetch=web.settings, health=HEALTH) as driver:
        yield driver


@pytest.fixture
def server(tmp_path):
    server = ScriptedServer(tmp_path / "server")
    server.set_tools(READ, WRITE)
    with server.serve_http() as resource:
        server.card = resource.card
        yield server


def create_remote_entry(url, name="crm", **members):
    card = {"name": f"example.acme/{name}", "remotes": [{"type": "streamable-http", "url": url}]}
    return create_entry("acme.example", name, data=card, **members)


def probe_entry(registry, **options):
    [result] = registry.health_service.probe_entries(ADMIN, [IDENTIFIER], **options)
    assert registry.look_up_entry(IDENTIFIER)["ardor"]["health"] == result.status
    return result


def get_drift(result):
    return result.status, result.added, result.removed, result.changed


def test_tools_are_compared_with_the_card_until_the_card_is_updated(registry, server):
    def publish_card(*tools):
        card = server.card | {"tools": tools}
        registry.add_catalog_file("catalog", create_entry("acme.example", "crm", data=card))

    publish_card(READ, WRITE)
    assert probe_entry(registry).status == "up"
    live_tools = define_tool("read", id="integer"), define_tool("delete")
    server.set_tools(*live_tools)
    expected = ("drifted", ["delete"], ["write"], ["read"])
    assert get_drift(probe_entry(registry)) == expected
    assert get_drift(probe_entry(registry, accept=True)) == expected
    publish_card(*live_tools)
    assert probe_entry(registry).status == "up"
    assert server.read_events() == []


@pytest.mark.parametrize("card_members", [{}, {"tools": ["read", "write"]}])
def test_first_probe_is_the_baseline_for_what_the_card_omits(
    tmp_path, new_database, web, server, card_members
):
    with RegistryDriver(tmp_path, new_database(), fetch=web.settings, health=HEALTH) as registry:
        entry = create_entry("acme.example", "crm", data=server.card | card_members)
        registry.add_catalog_file("catalog", entry)
        assert probe_entry(registry).status == "up"
        server.set_tools(READ, WRITE | {"description": "Also emails the record."})
        registry.start()
        first, second = probe_entry(registry), probe_entry(registry)
        assert get_drift(first) == ("drifted", [], [], ["write"])
        assert second.since == first.since
        assert probe_entry(registry, accept=True).status == "up"
        assert probe_entry(registry).status == "up"


def test_sse_server_is_down_once_it_stops(registry, acme):
    with run_expense_server("sse") as resource:
        url = acme.put_page("/card.json", resource.card)
        registry.add_catalog_file("catalog", create_entry("acme.example", "crm", url=url))
        assert probe_entry(registry).status == "up"
    assert probe_entry(registry).status == "down"


@pytest.mark.parametrize(
    ("status", "expected"), [(401, "up"), (403, "up"), (404, "down"), (503, "down")]
)
def test_mcp_endpoint_status_decides_its_health(registry, acme, status, expected):
    url = acme.put_page("/mcp", status=status)
    registry.add_catalog_file("catalog", create_remote_entry(f"{url}?key=hunter2"))
    result = probe_entry(registry)
    assert (result.status, result.endpoint) == (expected, url)
    assert "hunter2" not in result.model_dump_json()


@pytest.mark.parametrize(("status", "expected"), [(404, "up"), (501, "up"), (502, "down")])
def test_http_api_gets_only_head_requests(registry, acme, status, expected):
    api = {"openapi": "3.1.0", "info": {"title": "CRM"}, "paths": {}}
    api["servers"] = [{"url": acme.put_page("/v1", status=status)}]
    entry = create_entry("acme.example", "crm", type=media.OPENAPI, data=api)
    registry.add_catalog_file("catalog", entry)
    assert probe_entry(registry).status == expected
    assert {request.method for request in acme.get_requests("/v1")} == {"HEAD"}


def test_address_outside_allow_networks_is_not_contacted(tmp_path, web):
    site = web.add_http_site("localhost")
    with RegistryDriver(tmp_path, fetch={"offline": True}, health=HEALTH) as registry:
        registry.add_catalog_file("catalog", create_remote_entry(site.put_page("/mcp")))
        result = probe_entry(registry)
    assert (result.status, site.get_requests()) == ("unknown", [])
    assert "allow_networks" in result.detail


def test_only_latest_unrevoked_operator_entries_are_probed(registry, acme):
    acme.publish_catalog(create_remote_entry(acme.get_url("/crawled"), "crawled"))
    registry.add_source("acme.example")
    registry.add_catalog_file(
        "catalog",
        create_remote_entry(acme.get_url("/old"), version="1.0.0"),
        create_remote_entry(acme.get_url("/new"), version="2.0.0"),
        create_entry("acme.example", "package-only"),
    )
    service = registry.health_service
    assert [result.version for result in service.probe_entries(ADMIN, [])] == ["2.0.0"]
    assert registry.search_names("crm", {"ardor.health": "down"}) == ["crm@2.0.0"]
    assert registry.search_names("crm", {"ardor.health": "up"}) == []
    assert acme.get_requests("/old") == acme.get_requests("/crawled") == []
    assert "health" not in registry.look_up_entry(IDENTIFIER, "1.0.0")["ardor"]
    with pytest.raises(NotFound, match="is not probed"):
        service.probe_entries(ADMIN, ["urn:air:acme.example:crawled"])
    revocation_id = registry.add_revocation(IDENTIFIER)
    assert service.probe_entries(ADMIN, []) == []
    registry.undo_revocation(revocation_id)
    assert "health" not in registry.look_up_entry(IDENTIFIER)["ardor"]


def test_one_replica_runs_a_round_and_every_replica_serves_it(tmp_path, new_database, web, acme):
    url = acme.put_page("/mcp", status=401)
    options = {"database": new_database(), "fetch": web.settings, "health": HEALTH}
    with (
        RegistryDriver(tmp_path, **options) as first,
        RegistryDriver(tmp_path, **options) as second,
    ):
        first.add_catalog_file("catalog", create_remote_entry(url))
        first.health_service.run_due_round()
        wait_until(lambda: (second.look_up_entry(IDENTIFIER) or {}).get("ardor", {}).get("health"))
        request_count = len(acme.get_requests("/mcp"))
        second.health_service.run_due_round()
        assert len(acme.get_requests("/mcp")) == request_count
        second.health_service.run_due_round(time.time() + HEALTH["interval_seconds"])
        assert len(acme.get_requests("/mcp")) > request_count


def test_probing_needs_the_setting_and_the_curator_role(registry):
    with pytest.raises(PermissionDenied):
        registry.health_service.list_health(READER)
    registry.start(health={})
    with pytest.raises(InvalidArgument, match=r"health\.enabled"):
        registry.health_service.probe_entries(ADMIN, [])


def test_command_reports_a_scheduled_probe_and_drift(tmp_path, web, server):
    entry = create_entry("acme.example", "crm", data=server.card)
    catalog = write_catalog(tmp_path / "catalog.json", entry)
    config = f"{KEYWORD_ONLY_CONFIG}\n{web.toml}\n[health]\nenabled = true"
    with run_server(tmp_path / "registry", catalog, config=config) as registry:
        wait_until(lambda: registry.admin.get("/admin/health").json())
        assert (
            json.loads(registry.run_ardor("health", "list", "--json").stdout)[0]["status"] == "up"
        )
        server.set_tools(READ, WRITE, define_tool("delete"))
        result = registry.run_ardor("health", "probe")
        assert (result.returncode, "added: delete" in result.stdout) == (1, True)
        assert registry.search_entries("crm")[0]["ardor"]["health"] == "drifted"
        page = registry.http.get("/console/resource", params={"id": IDENTIFIER})
        assert "tools differed from the approved ones" in page.text
        assert registry.run_ardor("health", "probe", IDENTIFIER, "--accept").returncode == 0
