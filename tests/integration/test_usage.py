"""Learning and the overview, through a real server, the CLI and the gateway."""

import json

import anyio
import pytest

from tests.support.api import build_auth_headers, issue_token, post_as_admin
from tests.support.commands import run_server, wait_until
from tests.support.gateway import call_tool, find_tools, open_gateway, write_client_config
from tests.support.registry import write_catalog
from tests.support.scripted_server import ScriptedServer, define_tool
from tests.support.web import create_entry

LEDGER = "urn:air:acme.example:ledger"
QUERY = "send the invoice to a customer"
UNSERVED_QUERY = "why do bees dance in a hive"
TOOLS = [{"name": "send_invoice", "description": "Send an invoice to a customer."}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("usage")
    entries = [
        create_entry("acme.example", "ledger", description="Invoices.", data={"tools": TOOLS}),
        create_entry("acme.example", "planner", description="Plan sprints and tasks."),
        create_entry("acme.example", "board", description="Kanban boards."),
    ]
    catalog = write_catalog(directory / "catalog.json", *entries)
    with run_server(
        directory, catalog, config="[search]\nmultilingual = false\ncutoff = 0"
    ) as server:
        yield server


def test_overview_why_and_reset_follow_the_reported_calls(server):
    for path in ("/search", "/tools/search"):
        response = server.admin.post(path, json={"query": {"text": QUERY}})
        outcome = {"identifier": LEDGER, "tool": "send_invoice"}
        outcome |= {"searchId": response.headers["Ardor-Search-Id"]}
        outcome |= {"argumentsDigest": "sha256:" + "0" * 64}
        outcomes = [outcome | {"outcome": name} for name in ("succeeded", "failed", "refused")]
        server.admin.post("/tools/outcomes", json={"outcomes": outcomes}).raise_for_status()
    body = {"query": {"text": QUERY}, "pageSize": 1}
    page_token = post_as_admin(server, "/search", **body)["pageToken"]
    for weak_body in (body | {"pageToken": page_token}, {"query": {"text": UNSERVED_QUERY}}):
        page = post_as_admin(server, "/search", **weak_body)
        assert page["results"][0]["ardor"]["match"] == "weak"
    post_as_admin(server, "/search", query={"text": QUERY, "filter": {"tags": ["absent"]}})
    server.search_entries(UNSERVED_QUERY)

    overview = json.loads(server.run_ardor("overview", "--json").stdout)
    assert (overview["searchCount"], overview["unmetCount"]) == (7, 3)
    assert overview["unmetDemand"] == [{"text": UNSERVED_QUERY, "searchCount": 2}]
    assert overview["topTools"] == [
        {"identifier": LEDGER, "tool": "send_invoice", "callCount": 4, "successCount": 2}
    ]
    output = server.run_ardor("overview").stdout
    assert UNSERVED_QUERY in output and "send_invoice" in output
    headers = build_auth_headers(issue_token(server, "curator", "curator")["token"])
    assert server.http.get("/admin/overview", headers=headers).status_code == 403
    assert server.admin.get("/admin/overview?days=0").status_code == 400

    params = {"identifier": LEDGER, "query": "bill a client"}
    wait_until(lambda: server.admin.get("/admin/why", params=params).text.count("learned") == 2, 60)
    output = server.run_ardor("why", LEDGER, "--query", "bill a client").stdout
    assert output.count("successes 1, callers 1") == 2
    assert "usage" in output and QUERY not in output
    assert "discarded: 2." in server.run_ardor("learning", "reset", LEDGER).stdout
    wait_until(lambda: "learned" not in server.admin.get("/admin/why", params=params).text)


@pytest.mark.anyio
async def test_private_index_learns_from_the_gateways_calls(tmp_path):
    server = ScriptedServer(tmp_path / "server")
    server.set_tools(
        define_tool("echo", "Repeats a message to a customer.", text="string"),
        define_tool("mail", "Sends a message to a customer.", text="string"),
    )
    client_config = write_client_config(tmp_path, scripted=server.stdio_config)
    query, settings = "deliver a message to the customer", {"search": {"multilingual": False}}
    async with open_gateway(None, client_config, settings=settings) as gateway:
        tools = await find_tools(gateway, query)
        assert list(tools) == ["mail", "echo"]
        result = await call_tool(gateway, tools["echo"]["identifier"], "echo", {"text": "a"})
        assert not result.is_error
    async with open_gateway(None, client_config, settings=settings) as gateway:
        with anyio.fail_after(60):
            while list(await find_tools(gateway, query)) != ["echo", "mail"]:
                await anyio.sleep(0.5)
