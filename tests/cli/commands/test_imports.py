"""`ardor import`, with real MCP servers and a running registry."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest

from ardor.client.client_config import read_client_config
from ardor.client.mcp_session import inspect_server
from ardor.net.fetcher import Fetcher
from tests.support.artifacts import write_tree
from tests.support.commands import find_free_port, run_server
from tests.support.peers import create_reference_server_configs
from tests.support.resources import run_expense_server, run_travel_agent

TOKEN = "expenses-token-4711"
API_KEY = "time-api-key-0815"
CONFIG = "[governance]\nreview_submissions = false\n[search]\nkeyword_only = true\n"
SKILL = "---\nname: posters\ndescription: Renders event posters.\n---\nRun core/render.py.\r\n"
INVENTORY = (
    "name,description,url,owner\r\nPayroll,Pays salaries,https://pay.acme.example/mcp,hr\r\n"
)


def write_config(directory, **servers):
    write_tree(directory, {".mcp.json": {"mcpServers": servers}})


def run_import(registry, directory, *args, publisher="acme.example", **options):
    """Return the result of `ardor import --json`, and its entries by name."""
    result = registry.run_ardor(
        "import", *args, "--publisher", publisher, "--json", cwd=directory, **options
    )
    entries = json.loads(result.stdout)["entries"] if result.stdout else []
    return result, {entry["identifier"].split(":")[3]: entry for entry in entries}


def get_changes(entries):
    return {name: entry["change"] for name, entry in entries.items()}


def get_audit_head(registry):
    return registry.admin.get("/admin/audit/verify").json()["head"]


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("registry"), config=CONFIG) as server:
        yield server


@pytest.fixture(scope="module")
def company(registry, tmp_path_factory):
    """Three stdio servers, an HTTP server behind a token, a skill and a CSV file, imported."""
    directory = tmp_path_factory.mktemp("company")
    servers = create_reference_server_configs(directory / "repository")
    servers["time"]["env"] = {"TIME_API_KEY": API_KEY}
    write_tree(directory, {"skills/posters/SKILL.md": SKILL, "skills/posters/core/render.py": "1"})
    # With this file, the request exceeds `limits.request_bytes`.
    (directory / "skills/posters/font.bin").write_bytes(bytes(range(256)) * 20_000)
    (directory / "tools.csv").write_text(INVENTORY, newline="")
    with run_expense_server(token=TOKEN) as expenses:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        write_config(
            directory, **servers, expenses={"url": f"{expenses.origin}/mcp", "headers": headers}
        )
        targets = (".mcp.json", "skills", "tools.csv")
        result, entries = run_import(registry, directory, *targets, input="y\n")
        assert result.returncode == 0, result.stderr
        yield SimpleNamespace(directory=directory, targets=targets, result=result, entries=entries)


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("list the files in a directory", "filesystem:mcp"),
        ("show the commit log", "git:mcp"),
        ("convert between timezones", "time:mcp"),
        ("expense report", "expenses:mcp"),
        ("event poster", "posters:skill"),
        ("salaries", "payroll:mcp"),
    ],
)
def test_everything_is_searchable_after_one_import(registry, company, query, name):
    assert registry.search_entries(query)[0]["identifier"] == f"urn:air:acme.example:{name}"


def test_commands_and_unreachable_servers_are_shown(company):
    assert "mcp-server-git --repository" in company.result.stderr
    assert "tools.csv, line 2: no tools were listed" in company.result.stderr


def test_secrets_reach_neither_the_registry_nor_the_output(registry, company):
    stored = b"".join(
        file.read_bytes() for file in (registry.log.parent / "data").glob("ardor.db*")
    )
    assert b"TIME_API_KEY" in stored
    for secret in (TOKEN, API_KEY):
        assert secret.encode() not in stored
        assert secret not in company.result.stdout + company.result.stderr


def test_card_keeps_schemas_and_annotations_and_is_at_its_url(registry, company):
    entry = registry.http.get("/agents/urn:air:acme.example:filesystem:mcp").json()
    tools = {tool["name"]: tool for tool in registry.http.get(entry["url"]).json()["tools"]}
    assert tools["write_file"]["inputSchema"]["required"] == ["path", "content"]
    assert tools["write_file"]["annotations"]["destructiveHint"] is True


def test_added_servers_start_with_the_imported_tools(registry, company, tmp_path, monkeypatch):
    monkeypatch.setenv("ARDOR_FETCH__ALLOW_NETWORKS", '["127.0.0.0/8", "::1/128"]')
    names = ("filesystem", "git", "time", "expenses")
    for name in names:
        options = ("--yes", "--mcp-config", ".mcp.json")
        result = registry.run_ardor(
            "add", company.entries[name]["identifier"], *options, cwd=tmp_path
        )
        assert result.returncode == 0, result.stderr

    async def count_tools(server):
        async with Fetcher() as fetcher:
            config = server.expand_variables({"TIME_API_KEY": API_KEY, "EXPENSES_TOKEN": TOKEN})
            return len((await inspect_server(config, fetcher, stderr=sys.__stderr__)).tools)

    servers = read_client_config(tmp_path / ".mcp.json").servers
    assert {server.name: asyncio.run(count_tools(server)) for server in servers} == {
        name: company.entries[name]["tools"] for name in names
    }


def test_added_skill_is_complete(registry, company, tmp_path):
    identifier, installed = company.entries["posters"]["identifier"], tmp_path / "skills/posters"
    result = registry.run_ardor("add", identifier, "--yes", "--skills", "skills", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name in ("SKILL.md", "core/render.py", "font.bin"):
        source = company.directory / "skills/posters" / name
        assert (installed / name).read_bytes() == source.read_bytes()


def test_second_run_changes_only_what_changed(registry, company):
    head = get_audit_head(registry)
    _, entries = run_import(registry, company.directory, *company.targets, "--yes")
    assert set(get_changes(entries).values()) == {"unchanged"}
    assert get_audit_head(registry) == head
    (company.directory / "tools.csv").write_text(INVENTORY.replace("hr", "finance"), newline="")
    _, entries = run_import(registry, company.directory, *company.targets, input="n\n")
    assert get_changes(entries) == {
        **dict.fromkeys(("filesystem", "git", "time"), "kept"),
        **dict.fromkeys(("expenses", "posters"), "unchanged"),
        "payroll": "updated",
    }
    assert "git_log" in registry.search_entries("commit log")[0]["capabilities"]


@pytest.mark.parametrize(
    ("options", "answer", "is_started", "is_stored"),
    [
        ((), "n\n", False, True),
        ((), "", False, True),
        (("--yes", "--dry-run"), "", False, False),
        (("--yes",), "", True, True),
    ],
)
def test_command_starts_only_with_consent(
    registry, tmp_path, options, answer, is_started, is_stored
):
    script = "open('started', 'w'); raise SystemExit('no license')"
    write_config(tmp_path, marker={"command": sys.executable, "args": ["-c", script]})
    head = get_audit_head(registry)
    result, entries = run_import(registry, tmp_path, ".mcp.json", *options, input=answer)
    assert (result.returncode, entries["marker"]["tools"]) == (0, 0)
    assert (tmp_path / "started").exists() == is_started
    assert ("it logged: no license" in result.stderr) == is_started
    assert (get_audit_head(registry) != head) == is_stored
    registry.admin.delete(
        "/admin/submissions", params={"identifier": entries["marker"]["identifier"]}
    )


def test_urls_and_cards_are_imported_and_an_unreadable_url_fails(registry, tmp_path):
    missing_url = f"http://127.0.0.1:{find_free_port()}/mcp"
    operations = {"/vents": {"get": {"operationId": "listVents"}}}
    api = {"openapi": "3.1.0", "info": {"title": "Vents", "version": "1"}, "paths": operations}
    with run_expense_server("sse") as server, run_travel_agent() as agent:
        card = server.card | {"name": "example.live/card"}
        write_tree(tmp_path, {"server.json": card, "openapi.json": api})
        targets = (f"{server.origin}/sse", f"{agent.origin}/a2a", missing_url, ".")
        result, entries = run_import(registry, tmp_path, *targets, publisher="live.example")
    assert {name: entry["tools"] for name, entry in entries.items()} == dict.fromkeys(
        ("expenses", "flights", "card", "vents"), 1
    )
    assert result.returncode == 1
    assert f"cannot list the tools of {missing_url}" in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("mcp.json", '{"mcpServers": {', "line 1"),
        ("mcp.json", {"mcpServers": {"empty": {}}}, "empty"),
        ("mcp.json", {"mcpServers": {"Row": {"url": "https://a.example"}}}, "rename or remove"),
        ("config.toml", "[mcp_servers.a", "not valid TOML"),
        ("more.csv", "name,url\nA,ftp://a.example\n", "line 2"),
        ("book.xlsx", "PK", "save its sheet as CSV"),
        ("skills/a/SKILL.md", "no front matter", "front matter"),
    ],
)
def test_bad_input_names_the_file_and_changes_nothing(registry, tmp_path, name, content, cause):
    write_tree(tmp_path, {"good.csv": "name,description\nRow,A valid row\n", name: content})
    head = get_audit_head(registry)
    result, _ = run_import(registry, tmp_path, "good.csv", name.partition("/")[0])
    assert result.returncode == 1
    assert name in result.stderr
    assert cause in result.stderr
    assert get_audit_head(registry) == head


def test_large_inventory_is_sent_in_batches_and_held_for_review(tmp_path):
    port = find_free_port()
    rows = (f"Row {index},http://127.0.0.1:{port}/{index}\n" for index in range(501))
    write_tree(tmp_path, {"rows.csv": "name,url\n" + "".join(rows)})
    with run_server(tmp_path, config="[search]\nkeyword_only = true\n") as registry:
        result = registry.run_ardor("import", tmp_path / "rows.csv", "--publisher", "acme.example")
        assert result.stdout == "501 added.\n501 held for review: see `ardor review list`.\n"
        assert registry.search_entries("row") == []
        listing = registry.run_ardor("sources", "list").stdout
        assert "501 healthy submissions are omitted" in listing
        assert "submission:" not in listing


def test_server_that_moves_from_a_url_to_a_command_requires_the_package_option(registry, tmp_path):
    identifier = "urn:air:acme.example:wiki:mcp"
    add_arguments = ("add", identifier, "--yes", "--client", "cursor")
    write_config(tmp_path, wiki={"url": "https://wiki.acme.example/mcp"})
    run_import(registry, tmp_path, ".mcp.json", "--no-connect")
    assert registry.run_ardor(*add_arguments, cwd=tmp_path).returncode == 0
    write_config(tmp_path, wiki={"command": "wiki-server"})
    run_import(registry, tmp_path, ".mcp.json", "--no-connect")
    assert "pass --package" in registry.run_ardor(*add_arguments, cwd=tmp_path).stderr
    assert "wiki-server" not in (tmp_path / ".cursor/mcp.json").read_text()


def test_pin_without_a_version_holds_until_it_is_updated(registry, tmp_path):
    identifier, project = "urn:air:pins.example:posters:skill", tmp_path / "project"
    write_tree(tmp_path, {"skills/posters/SKILL.md": SKILL, "project/README.md": ""})
    run_import(registry, tmp_path, "skills", publisher="pins.example")
    registry.run_ardor("add", identifier, "--yes", cwd=project)
    later = SKILL.replace("---\nRun", 'metadata: {version: "2.0.0"}\n---\nRun')
    write_tree(tmp_path, {"skills/posters/SKILL.md": later})
    run_import(registry, tmp_path, "skills", publisher="pins.example")
    assert registry.http.get(f"/agents/{identifier}").json()["version"] == "2.0.0"
    result = registry.run_ardor("install", "--skills", "skills", cwd=project)
    assert result.returncode == 0, result.stderr
    assert (project / "skills/posters/SKILL.md").read_bytes() == SKILL.encode()
    changes = registry.run_ardor("update", "--dry-run", cwd=project).stdout
    assert "changed file: SKILL.md" in changes
    assert "its url changed" not in changes
