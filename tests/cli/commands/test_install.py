"""`ardor add`, `install`, `update` and `remove`, with a real registry and real MCP servers."""

import base64
import io
import json
import shutil
import stat
import tomllib
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from ardor.catalog.artifacts import SKILL_ZIP
from ardor.client.client_config import McpClient, read_client_config
from ardor.client.client_formats import BRIDGE_PACKAGE
from ardor.client.lock_file import LockFile
from ardor.client.mcp_session import open_session
from ardor.net.fetcher import Fetcher
from ardor.net.settings import FetchSettings
from tests.support.commands import ADMIN_TOKEN, find_free_port, run_server
from tests.support.peers import get_peer_command
from tests.support.registry import write_catalog
from tests.support.repository import Repository
from tests.support.resources import run_expense_server
from tests.support.web import create_entry

ACME = "urn:air:acme.example:"
PEERS = Path(__file__).parents[2] / "peers"
CONFIG_PATHS = {
    McpClient.CLAUDE_CODE: ".mcp.json",
    McpClient.CLAUDE_DESKTOP: "claude_desktop_config.json",
    McpClient.CURSOR: ".cursor/mcp.json",
    McpClient.VSCODE: ".vscode/mcp.json",
    McpClient.CODEX: ".codex/config.toml",
}
SECRET = {"isRequired": True, "isSecret": True}
SKILL = b"---\r\nname: Trip Notes\r\ndescription: Write notes.\r\n---\r\n"
SKILL_FILES = {
    "1.0.0": {"SKILL.md": SKILL, "bin/run": b"\0\xff", "old.md": b"old", "data/empty": b""},
    "2.0.0": {"SKILL.md": SKILL, "bin/run": b"\1", "new.md": b"new", "data": b""},
}


def create_server(name, version="1.0.0", metadata=None, **card):
    card = {"name": f"example.acme/{name}", "version": version, **card}
    return create_entry("acme.example", name, version=version, metadata=metadata or {}, data=card)


def create_skill(version):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in SKILL_FILES[version].items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100755 if name.startswith("bin/") else 0o100644) << 16
            archive.writestr(member, content)
    url = f"data:application/zip;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return create_entry("acme.example", "notes", version=version, type=SKILL_ZIP, url=url)


def create_crm(version, tools, mode):
    package = {
        "registryType": "npm",
        "identifier": "crm",
        "version": version,
        "environmentVariables": [{"name": "CRM_KEY", **SECRET}, {"name": "MODE", "value": mode}],
        "packageArguments": [{"valueHint": "team", "isRequired": True, "choices": ["a", "b"]}],
    }
    tools = [
        {"name": name, "inputSchema": {"type": "object", "properties": {parameter: {}}}}
        for name, parameter in tools.items()
    ]
    return create_server("crm", version, packages=[package], tools=tools)


def create_remote(name, url, version="1.0.0", **members):
    return create_server(
        name, version, remotes=[{"type": "streamable-http", "url": url, **members}]
    )


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("registry")
    package_name, _, version = (PEERS / "mcp-filesystem.npm").read_text().strip().rpartition("@")
    package = {
        "registryType": "npm",
        "identifier": package_name,
        "version": version,
        "packageArguments": [{"type": "positional", "valueHint": "root", "isRequired": True}],
    }
    headers = [{"name": "X-Version", "value": "2 beta"}, {"name": "X-Key", **SECRET}]
    with run_expense_server() as http_server, run_expense_server("sse") as sse_server:
        servers = {"http": http_server, "sse": sse_server}
        entries = [
            *(
                create_server(
                    name,
                    metadata={"auth": "bearer"},
                    remotes=[server.card["remotes"][0] | {"headers": headers}],
                )
                for name, server in servers.items()
            ),
            create_server("files", packages=[package]),
            create_crm("1.0.0", {"find": "name", "save_note": "text", "export": "id"}, "old"),
            create_crm("2.0.0", {"find": "name", "save_note": "body", "purge": "id"}, "new"),
            create_crm("3.0.0-beta.1", {}, "new"),
            *map(create_skill, SKILL_FILES),
            create_remote("moving", "https://a.acme.example/"),
            create_remote("moving", "https://b.acme.example/", "2.0.0"),
            create_remote("tenant", "https://{tenant}.acme.example/", headers=[{"name": "X-Key"}]),
            create_remote("doomed", "https://a.acme.example/", headers=headers),
            create_remote("leaky", "https://a.acme.example/", headers={"X": "${env:HOME}"}),
        ]
        catalog = write_catalog(directory / "catalog.json", *entries)
        with run_server(directory, catalog, config="[search]\nkeyword_only = true\n") as registry:
            yield SimpleNamespace(registry=registry, servers=servers)


@pytest.fixture
def ardor(deployment, tmp_path, monkeypatch):
    """Runs a command line in `tmp_path`. In it, `@name` stands for an identifier."""
    monkeypatch.setenv("ARDOR_REGISTRY", deployment.registry.url)
    monkeypatch.setenv("ARDOR_TOKEN", ADMIN_TOKEN)
    monkeypatch.setenv("ARDOR_FETCH__ALLOW_NETWORKS", '["127.0.0.0/8", "::1/128"]')

    def run_command(command_line, *args, exit_code=0, input=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(input))
        words = command_line.replace("@", ACME).split()
        result = Repository(tmp_path, {}).run_ardor(*words, *args)
        assert result.code == exit_code, result.out + result.err
        return result.out + result.err

    return run_command


def read_servers(directory, name=".mcp.json"):
    return json.loads((directory / name).read_text())["mcpServers"]


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def edit_server(directory, name, **members):
    servers = read_servers(directory)
    servers[name] |= members
    (directory / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))


def link_npm_peer(directory, peer, executable):
    """Link the installed `peer` into `directory`, so that the real npx runs it offline."""
    [command] = get_peer_command(peer, executable)
    package_name = (PEERS / f"{peer}.npm").read_text().rpartition("@")[0]
    package = Path(command).parents[1] / "lib/node_modules" / package_name
    for name, target in ((package_name, package), (f".bin/{executable}", command)):
        link = directory / "node_modules" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)


async def call_configured_server(path, values, tool, arguments):
    """Start the only server in the client's file `path`, and return the text of one call."""
    [server] = read_client_config(path).servers
    directory = str(path.parent.parent if path.parent.name.startswith(".") else path.parent)
    server = server.expand_variables(values)
    env = {"HOME": directory, "npm_config_offline": "true", "npm_config_update_notifier": "false"}
    async with (
        Fetcher(FetchSettings(offline=True)) as fetcher,
        open_session(replace(server, cwd=directory, env=server.env | env), fetcher) as session,
    ):
        return (await session.call_tool(tool, arguments)).content[0].text


@pytest.mark.anyio
@pytest.mark.parametrize("client", McpClient)
@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_remote_server_receives_its_headers_from_each_client(
    ardor, deployment, tmp_path, monkeypatch, client, transport
):
    values = {f"MCP_{transport.upper()}_TOKEN": "t0ken", f"MCP_{transport.upper()}_X_KEY": "k3y"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    path, requests = tmp_path / CONFIG_PATHS[client], deployment.servers[transport].requests
    output = ardor(f"add @{transport} --yes --mcp-config", path)
    is_desktop = client is McpClient.CLAUDE_DESKTOP
    assert "t0ken" not in output + (tmp_path / "ardor.lock").read_text()
    assert ("t0ken" in path.read_text()) == is_desktop
    assert not is_desktop or stat.S_IMODE(path.stat().st_mode) == 0o600
    is_bridged = is_desktop or (client, transport) == (McpClient.CODEX, "sse")
    assert (BRIDGE_PACKAGE in path.read_text()) == is_bridged
    if is_bridged:
        link_npm_peer(tmp_path, "mcp-remote", "mcp-remote")
    arguments = {"amount": 3, "purpose": "tea"}
    assert (
        await call_configured_server(path, values, "file_expense", arguments) == "Filed 3 for tea"
    )
    headers = next(item for item in reversed(requests) if "content-type" in item)
    assert [headers[name] for name in ("authorization", "x-key", "x-version")] == [
        "Bearer t0ken",
        "k3y",
        "2 beta",
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("client", McpClient)
async def test_package_starts_with_the_prompted_value_from_each_client(ardor, tmp_path, client):
    link_npm_peer(tmp_path, "mcp-filesystem", "mcp-server-filesystem")
    path, root = tmp_path / CONFIG_PATHS[client], tmp_path / "my files"
    root.mkdir()
    ardor("add @files --mcp-config", path, input=f"{root}\ny\n")
    assert str(root) in await call_configured_server(path, {}, "list_allowed_directories", {})


def test_each_client_gets_its_documented_placeholder_syntax(ardor, deployment, tmp_path):
    for client in ("claude-code", "cursor", "vscode", "codex"):
        ardor(f"add @http --yes --client {client}")
    assert read_servers(tmp_path)["http"]["headers"]["X-Key"] == "${MCP_HTTP_X_KEY}"
    cursor_headers = read_servers(tmp_path, ".cursor/mcp.json")["http"]["headers"]
    assert cursor_headers["Authorization"] == "Bearer ${env:MCP_HTTP_TOKEN}"
    vscode = json.loads((tmp_path / ".vscode/mcp.json").read_text())
    assert vscode["servers"]["http"]["headers"]["X-Key"] == "${input:mcp-http-x-key}"
    assert [(item["type"], item["id"], item["password"]) for item in vscode["inputs"]] == [
        ("promptString", "mcp-http-x-key", True),
        ("promptString", "mcp-http-token", True),
    ]
    assert tomllib.loads((tmp_path / ".codex/config.toml").read_text())["mcp_servers"]["http"] == {
        "url": deployment.servers["http"].card["remotes"][0]["url"],
        "bearer_token_env_var": "MCP_HTTP_TOKEN",
        "http_headers": {"X-Version": "2 beta"},
        "env_http_headers": {"X-Key": "MCP_HTTP_X_KEY"},
    }


def test_registry_name_and_optional_header_are_written_on_request(ardor, tmp_path):
    command_line = "add @tenant --yes --client claude-code --name example.acme/t --set tenant=eu"
    assert "--set MCP_EXAMPLE_ACME_T_X_KEY" in ardor(command_line)
    ardor(f"{command_line} --set x-key")
    assert read_servers(tmp_path)["example.acme/t"] == {
        "type": "http",
        "url": "https://eu.acme.example/",
        "headers": {"X-Key": "${MCP_EXAMPLE_ACME_T_X_KEY}"},
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("@tenant --client cursor", "--set MCP_TENANT_TENANT=VALUE"),
        ("@crm --package --client codex", "MCP_CRM_TEAM, because codex has no placeholder"),
        ("@http --mcp-config claude_desktop_config.json", "MCP_HTTP_X_KEY"),
        ("@crm --package --client cursor --set team=c", "one of a, b"),
        ("@crm --package --client cursor --set taem=a", "--set taem was not applied"),
        ("@crm --package --client cursor --set CRM_KEY=s3cr3t", "--set CRM_KEY was not applied"),
        ("@crm --client cursor", "--package"),
        ("@leaky --client cursor", "would expand"),
        ("@notes --client cursor", "is for an MCP server"),
    ],
)
def test_server_that_cannot_start_is_not_written(ardor, tmp_path, arguments, cause):
    output = ardor(f"add {arguments} --yes", exit_code=1)
    assert cause in output
    assert "s3cr3t" not in output
    assert read_tree(tmp_path) == {}


def test_install_restores_the_pinned_files_in_a_clone(ardor, tmp_path):
    for client in ("vscode", "codex"):
        ardor(f"add @crm --version 1.0.0 --package --set team=b --client {client} --yes")
    ardor("add @notes --version 1.0.0 --skills skills --yes")
    expected = read_tree(tmp_path)
    for name in (".vscode", ".codex", "skills"):
        shutil.rmtree(tmp_path / name)
    ardor("install")
    assert read_tree(tmp_path) == expected
    for name, content in SKILL_FILES["1.0.0"].items():
        path = tmp_path / "skills/trip-notes" / name
        assert (path.read_bytes(), bool(path.stat().st_mode & 0o100)) == (content, "bin/" in name)
    assert ardor("install").count("already installed") == 2
    ardor("install --client claude-code")
    assert read_servers(tmp_path)["crm"]["args"] == ["-y", "crm@1.0.0", "b"]


@pytest.mark.parametrize("path", ["../outside/mcp.json", "./.git/mcp.json"])
def test_install_asks_before_it_writes_outside_the_project(ardor, tmp_path, path):
    ardor("add @moving --mcp-config project/a.json --lock project/ardor.lock --yes")
    lock_path = tmp_path / "project/ardor.lock"
    lock_path.write_text(lock_path.read_text().replace("./a.json", path))
    files = read_tree(tmp_path)
    ardor("install --lock project/ardor.lock", exit_code=1)
    assert read_tree(tmp_path) == files
    ardor("install --lock project/ardor.lock", input="y\n")
    assert (tmp_path / "project" / path).exists()


def test_update_shows_the_changes_and_keeps_the_users_edits(ardor, tmp_path):
    ardor("add @crm --version 1.0.0 --package --set team=a --client claude-code --yes")
    edit_server(tmp_path, "crm", env={"CRM_KEY": "mine", "MODE": "old", "EXTRA": "1"}, timeout=5)
    files = read_tree(tmp_path)
    output = ardor("update --dry-run")
    ardor("update", exit_code=1, input="n\n")
    assert read_tree(tmp_path) == files
    assert [
        line.partition("pin")[2].strip() for line in output.splitlines() if "Since" in line
    ] == [
        "its digest changed",
        "changed tool: save_note, from (text) to (body)",
        "new tool: purge",
        "removed tool: export",
        "changed package: crm, from 1.0.0 npm to 2.0.0 npm",
        "changed variable: MODE",
        "its version changed from '1.0.0' to '2.0.0'",
    ]
    ardor("update @crm --yes")
    assert read_servers(tmp_path)["crm"] == {
        "type": "stdio",
        "command": "npx",
        "args": ["-y", "crm@2.0.0", "a"],
        "env": {"CRM_KEY": "mine", "MODE": "new", "EXTRA": "1"},
        "timeout": 5,
    }
    assert "up to date" in ardor("update")


def test_update_keeps_a_stored_secret_and_never_downgrades_a_prerelease(ardor, tmp_path):
    name = "claude_desktop_config.json"
    ardor(f"add @crm --version 1.0.0 --mcp-config {name}", input="a\ns3cr3t\ny\n")
    ardor("update --yes")
    assert read_servers(tmp_path, name)["crm"]["env"] == {"CRM_KEY": "s3cr3t", "MODE": "new"}
    ardor("add @crm --version 3.0.0-beta.1 --set CRM_KEY=rotated --yes")
    assert "up to date" in ardor("update --yes")
    assert read_servers(tmp_path, name)["crm"]["env"]["CRM_KEY"] == "rotated"


def test_users_header_is_dropped_only_when_the_origin_changes(ardor, tmp_path):
    ardor("add @moving --version 1.0.0 --client claude-code --yes")
    edit_server(tmp_path, "moving", headers={"X-Key": "mine"})
    ardor("install")
    assert read_servers(tmp_path)["moving"]["headers"] == {"X-Key": "mine"}
    assert "new endpoint: https://b.acme.example/" in ardor("update --yes")
    assert read_servers(tmp_path)["moving"] == {"type": "http", "url": "https://b.acme.example/"}


def test_another_server_is_replaced_only_on_request_and_then_has_one_owner(ardor, tmp_path):
    ardor("add @moving --client claude-code --yes")
    command_line = "add @http --name moving --client claude-code --yes"
    assert "--replace" in ardor(command_line, exit_code=1)
    ardor(f"{command_line} --replace")
    ardor("install")
    ardor("remove @moving")
    assert "X-Key" in read_servers(tmp_path)["moving"]["headers"]


def test_update_replaces_a_skill_unless_the_user_edited_it(ardor, tmp_path):
    ardor("add @notes --version 1.0.0 --skills skills --yes")
    directory = tmp_path / "skills/trip-notes"
    (directory / "bin/run").write_text("edited")
    assert "bin/run was edited" in ardor("update --yes", exit_code=1)
    (directory / "bin/run").write_bytes(SKILL_FILES["1.0.0"]["bin/run"])
    output = ardor("update --yes")
    for change in ("changed file: bin/run", "new file: new.md", "removed file: old.md"):
        assert change in output
    files = read_tree(directory)
    del files[".ardor-files.json"]
    assert files == SKILL_FILES["2.0.0"]


def test_remove_keeps_what_the_user_changed(ardor, tmp_path):
    ardor("add @notes --skills skills --yes")
    ardor("add @moving --client claude-code --yes")
    (tmp_path / "skills/trip-notes/new.md").write_text("edited")
    edit_server(tmp_path, "moving", url="https://mine.example/")
    assert "has no pin" in ardor("remove @notes @other", exit_code=1)
    assert ardor("remove @notes @moving").count("Kept") == 2
    assert read_tree(tmp_path).keys() == {"ardor.lock", ".mcp.json", "skills/trip-notes/new.md"}
    assert (list(read_servers(tmp_path)), LockFile(tmp_path / "ardor.lock").pins) == (
        ["moving"],
        {},
    )


def test_revoked_server_is_not_installed_and_the_printed_command_removes_it(ardor, tmp_path):
    ardor("add @doomed --client vscode --yes")
    ardor("add @notes --skills skills --yes")
    ardor("revoke @doomed --reason compromised")
    shutil.rmtree(tmp_path / "skills")
    for command_line in ("install --client cursor", "update --yes", "lock check"):
        output = ardor(command_line, exit_code=1)
        assert "compromised" in output
        assert f"`ardor remove {ACME}doomed`" in output
    assert not (tmp_path / ".cursor").exists()
    assert (tmp_path / "skills/trip-notes/SKILL.md").exists()
    ardor("remove @doomed")
    assert json.loads((tmp_path / ".vscode/mcp.json").read_text()) == {"servers": {}, "inputs": []}
    assert "1 of 1 pins hold" in ardor("lock check")


def test_unreachable_registry_fails_the_check_without_advising_removal(ardor):
    ardor("add @notes --yes")
    output = ardor(f"lock check --json --registry http://127.0.0.1:{find_free_port()}", exit_code=1)
    result, _ = json.JSONDecoder().raw_decode(output)  # Standard error follows it.
    assert "cannot tell" in result["problems"][ACME + "notes"][0]
    assert result["remedies"] == {}


def test_pin_in_the_released_format_is_checked_installed_and_updated(ardor, tmp_path):
    ardor("add @crm --version 1.0.0 --yes")
    path = tmp_path / "ardor.lock"
    pin = json.loads(path.read_text())["resources"][ACME + "crm"]
    resources = {ACME + "crm": {name: pin[name] for name in ("version", "digest", "type")}}
    path.write_text(json.dumps({"lockVersion": 1, "resources": resources}))
    assert "1 of 1 pins hold" in ardor("lock check")
    assert "which are now: find, purge, save_note" in ardor("update --dry-run")
    assert "records no files" in ardor("install")
    ardor("install --client claude-code --package --yes")
    assert read_servers(tmp_path)["crm"]["args"] == ["-y", "crm@1.0.0", "${MCP_CRM_TEAM}"]
    assert "new tool: purge" in ardor("update --yes")


def test_server_that_the_pin_does_not_record_keeps_its_name_and_gains_its_headers(
    ardor, deployment, tmp_path
):
    ardor("add @http --yes")
    server = {"type": "http", "url": deployment.servers["http"].card["remotes"][0]["url"]}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"mcp-http": server}}))
    ardor("install --client claude-code")
    [(name, server)] = read_servers(tmp_path).items()
    assert (name, server["headers"]["X-Version"]) == ("mcp-http", "2 beta")


def test_url_with_a_password_is_secret_even_if_the_card_does_not_say_so(ardor, tmp_path):
    output = ardor("add @files --client claude-code", input="postgres://me:s3cr3t@db/a\ny\n")
    assert "set MCP_FILES_ROOT in the client's environment" in output
    assert b"s3cr3t" not in b"".join(read_tree(tmp_path).values())
