import sys

import pytest

from ardor.catalog import media
from ardor.client import AsyncClient, AsyncGate, GateRefusal, Grant, open_a2a, open_http, open_mcp
from ardor.errors import FetchRefused, InvalidArgument
from tests.client.fake_registry import create_hosted_entry, get_first_result
from tests.support.artifacts import API, SKILL
from tests.support.resources import run_expense_server, run_travel_agent, send_agent_message
from tests.support.web import create_entry

pytestmark = pytest.mark.anyio

IDENTIFIER = "urn:air:acme.example:tool"
EXPENSE = {"amount": 12, "purpose": "taxi"}


@pytest.fixture(scope="module")
def servers():
    with run_expense_server() as expenses, run_travel_agent() as travel:
        yield expenses, travel


@pytest.fixture
def expenses(servers):
    servers[0].calls.clear()
    servers[0].requests.clear()
    return servers[0]


@pytest.fixture
def travel(servers):
    servers[1].calls.clear()
    servers[1].requests.clear()
    return servers[1]


@pytest.fixture
def approve_resource(client, home, acme):
    async def publish_and_check(content, type=media.MCP):
        metadata = {"scopes": "expenses.read expenses.write"}
        home.publish_and_serve(
            acme, create_hosted_entry(acme, "tool", content, type=type, metadata=metadata)
        )
        gate = AsyncGate(client)
        return gate, await gate.check(await get_first_result(client))

    return publish_and_check


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_mcp_call_sends_the_grant_and_records_the_outcome(
    approve_resource, home, expenses, mode
):
    grant = Grant(IDENTIFIER, expenses.origin, "expense-token", ["expenses.write"])
    async with open_mcp(*await approve_resource(expenses.card), grant, mode=mode) as mcp:
        result = await mcp.call_tool("file_expense", EXPENSE)
    assert result.content[0].text == "Filed 12 for taxi"
    assert {headers["authorization"] for headers in expenses.requests} == {"Bearer expense-token"}
    assert "expense-token" not in f"{home.site.get_requests()} {grant}"
    assert [outcome["outcome"] for outcome in home.outcomes] == ["chosen", "succeeded"]
    assert home.outcomes[1]["latencyMs"] > 0


async def test_revocation_stops_the_next_mcp_call_over_sse(approve_resource, home):
    with run_expense_server("sse") as server, pytest.raises(GateRefusal, match="revoked"):
        async with open_mcp(*await approve_resource(server.card), mode="legacy") as mcp:
            await mcp.call_tool("file_expense", EXPENSE)
            home.revoked = {IDENTIFIER}
            await mcp.call_tool("file_expense", EXPENSE)
    assert server.calls == [(12, "taxi")]


async def test_a2a_call_uses_the_verified_card(approve_resource, travel):
    async with open_a2a(*await approve_resource(travel.card, media.A2A)) as agent:
        assert await send_agent_message(agent, "Tokyo") == "Booked: Tokyo"
    (headers,) = travel.requests
    assert "authorization" not in headers


async def test_a2a_call_uses_the_preferred_interface(approve_resource, travel):
    (interface,) = travel.card["supportedInterfaces"]
    interfaces = [
        {**interface, "protocolVersion": "1.1"},
        {**interface, "url": "https://elsewhere.example/a2a"},
    ]
    card = {**travel.card, "supportedInterfaces": interfaces}
    async with open_a2a(*await approve_resource(card, media.A2A)) as agent:
        assert await send_agent_message(agent, "Tokyo") == "Booked: Tokyo"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_revocation_stops_the_next_mcp_call(approve_resource, home, expenses, mode):
    gate, resource = await approve_resource(expenses.card)
    with pytest.raises(GateRefusal, match="revoked"):
        async with open_mcp(gate, resource, mode=mode) as mcp:
            await mcp.call_tool("file_expense", EXPENSE)
            home.revoked = {IDENTIFIER}
            await mcp.call_tool("file_expense", EXPENSE)
    with pytest.raises(GateRefusal, match="revoked"):
        async with open_mcp(gate, resource):
            pytest.fail("it was opened")
    assert len(expenses.calls) == 1
    assert [outcome["outcome"] for outcome in home.outcomes] == ["chosen", "refused", "refused"]


async def test_revocation_stops_the_next_a2a_call(approve_resource, home, travel):
    async with open_a2a(*await approve_resource(travel.card, media.A2A)) as agent:
        await send_agent_message(agent, "Tokyo")
        home.revoked = {IDENTIFIER}
        with pytest.raises(GateRefusal, match="revoked"):
            await send_agent_message(agent, "Osaka")
    assert travel.calls == ["Tokyo"]
    assert home.outcomes[-1]["outcome"] == "refused"


async def test_caller_exception_propagates_and_only_its_class_is_recorded(
    approve_resource, home, expenses
):
    with pytest.raises(KeyError):
        async with open_mcp(*await approve_resource(expenses.card)):
            raise KeyError("private data")
    assert (home.outcomes[-1]["outcome"], home.outcomes[-1]["detail"]) == ("failed", "KeyError")


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"identifier": "urn:air:acme.example:other"}, "it is for"),
        ({"origin": "https://acme.example"}, "it is for"),
        ({"scopes": ["expenses.read", "admin"]}, "not approved: admin"),
    ],
)
async def test_grant_must_match_the_identifier_origin_and_scopes(
    approve_resource, expenses, change, pattern
):
    grant = Grant(**{"identifier": IDENTIFIER, "origin": expenses.origin, "token": "t", **change})
    with pytest.raises(GateRefusal, match=pattern):
        async with open_mcp(*await approve_resource(expenses.card), grant):
            pass
    assert expenses.requests == []


async def test_endpoints_are_subject_to_the_address_check(web, expenses, travel):
    site = web.add_http_site()
    mcp = create_entry("acme.example", "mcp", data=expenses.card)
    site.put_page(
        "/agents",
        {"items": [mcp, create_entry("acme.example", "a2a", type=media.A2A, data=travel.card)]},
    )
    async with AsyncClient(site.origin) as client:
        gate = AsyncGate(client)
        with pytest.raises(FetchRefused, match="allow_networks"):
            async with open_mcp(gate, await gate.check("urn:air:acme.example:mcp")):
                pass
        with pytest.raises(FetchRefused, match="allow_networks"):
            async with open_a2a(gate, await gate.check("urn:air:acme.example:a2a")) as agent:
                await send_agent_message(agent, "Tokyo")
    assert expenses.requests == travel.requests == []


async def test_http_client_refuses_a_cross_origin_redirect(web, approve_resource):
    api, other = web.add_site("api.acme.example"), web.add_site("other.example")
    api.put_page("/v2/invoices", [])
    api.put_redirect("/v2/moved", other.put_page("/", {}))
    gate, resource = await approve_resource(API.encode(), media.OPENAPI)
    assert resource.document()["info"]["title"] == "Invoices"
    async with open_http(
        gate, resource, Grant(IDENTIFIER, api.origin, "k", header="X-Key")
    ) as http:
        assert (await http.get("/invoices")).json() == []
        with pytest.raises(GateRefusal, match="not its origin"):
            await http.get("/moved", follow_redirects=True)
    assert (api.get_requests()[0].headers["x-key"], other.get_requests()) == ("k", [])


async def test_workflow_and_skill_are_readable_but_not_callable(approve_resource):
    _, workflow = await approve_resource(
        b"arazzo: 1.0.1\nworkflows: []\n", "application/vnd.oai.workflows"
    )
    assert workflow.document() == {"arazzo": "1.0.1", "workflows": []}
    gate, skill = await approve_resource(SKILL.encode(), media.SKILL)
    assert skill.skill().files["SKILL.md"].content == SKILL.encode()
    with pytest.raises(InvalidArgument, match="not application/mcp"):
        async with open_mcp(gate, skill):
            pass


async def test_unapproved_report_cannot_be_opened(approve_resource, expenses):
    gate, resource = await approve_resource(expenses.card)
    with pytest.raises(TypeError):
        async with open_mcp(gate, await gate.inspect(resource.result)):
            pass


def create_package_card(**changes):
    package = {"registryType": "pypi", "identifier": "expenses", "version": "1.0.0", **changes}
    return {"name": "example.acme/expenses", "packages": [package]}


async def test_package_is_launched_only_with_approval(approve_resource, tmp_path):
    runner, start_marker = tmp_path / "uvx", tmp_path / "started"
    runner.write_text(
        f"#!{sys.executable}\nimport os, sys\nfrom mcp.server import MCPServer\n"
        f"open({str(start_marker)!r}, 'w').write(sys.argv[1] + os.environ['MODE'])\n"
        "MCPServer('expenses').run()\n"
    )
    runner.chmod(0o755)
    variables = [{"name": "MODE", "value": " stdio"}, {"name": "KEY", "isRequired": True}]
    gate, resource = await approve_resource(create_package_card(environmentVariables=variables))
    env = {"PATH": str(tmp_path)}
    for launch in (None, lambda _: False):
        with pytest.raises(GateRefusal, match=r"would run `uvx expenses@1\.0\.0`"):
            async with open_mcp(gate, resource, launch=launch, env=env):
                pass
    assert not start_marker.exists()
    async with open_mcp(gate, resource, launch=lambda _: True, env=env) as mcp:
        assert (await mcp.list_tools()).tools == []
    assert start_marker.read_text() == "expenses@1.0.0 stdio"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"identifier": "--with=other"}, "not a valid pypi name"),
        ({"identifier": "git+https://evil.example/x"}, "not a valid pypi name"),
        ({"version": "latest"}, "no exact version"),
        ({"runtimeArguments": ["--with=other"]}, "sets '--with'"),
        ({"packageArguments": [{"type": "positional", "value": "${HOME}"}]}, "a value for HOME"),
    ],
)
async def test_unpinned_or_unsafe_package_is_never_offered(approve_resource, change, cause):
    with pytest.raises(InvalidArgument, match=cause):
        async with open_mcp(
            *await approve_resource(create_package_card(**change)), launch=pytest.fail
        ):
            pass


async def test_package_revoked_during_approval_is_not_launched(approve_resource, home):
    def revoke_and_approve(_):
        home.revoked = {IDENTIFIER}
        return True

    with pytest.raises(GateRefusal, match="revoked"):
        async with open_mcp(
            *await approve_resource(create_package_card()),
            launch=revoke_and_approve,
            env={"PATH": ""},
        ):
            pytest.fail("it was launched")


async def test_launched_package_receives_no_request_after_a_revocation(
    approve_resource, home, tmp_path
):
    runner, call_log = tmp_path / "uvx", tmp_path / "calls"
    runner.write_text(
        f"#!{sys.executable}\nfrom mcp.server import MCPServer\nserver = MCPServer('expenses')\n"
        f"@server.tool()\ndef record_call():\n    print(1, file=open({str(call_log)!r}, 'a'))\n"
        "server.run()\n"
    )
    runner.chmod(0o755)
    gate, resource = await approve_resource(create_package_card())
    env = {"PATH": str(tmp_path)}

    async def call_before_and_after_revocation():
        async with open_mcp(gate, resource, launch=lambda _: True, env=env) as mcp:
            await mcp.call_tool("record_call", {})
            home.revoked = {IDENTIFIER}
            await mcp.call_tool("record_call", {})

    with pytest.raises(GateRefusal, match="revoked"):
        await call_before_and_after_revocation()
    assert call_log.read_text() == "1\n"
    assert home.outcomes[-1]["outcome"] == "refused"
