"""Reading the configuration files of MCP clients."""

import json

import pytest

from ardor.client.client_config import McpClient, is_client_config, read_client_config
from ardor.client.server_config import MissingVariablesError, Variable
from ardor.errors import InvalidArgument


@pytest.fixture
def read_config(tmp_path):
    def read_config(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_client_config(path)

    return read_config


@pytest.mark.parametrize("is_flat", [False, True])
def test_claude_code_placeholders_expand_with_defaults(read_config, tmp_path, is_flat):
    servers = {
        "db": {
            "command": "${CLAUDE_PLUGIN_ROOT}/db",
            "args": ["--port", 5432, "${MODE:-read}", "$HOME"],
            "env": {"KEY": "${DB_KEY}", "DEBUG": True},
        }
    }
    config = read_config(".mcp.json", servers if is_flat else {"mcpServers": servers})
    [server] = config.servers
    expanded = server.expand_variables({"DB_KEY": "${MODE}"})
    assert config.client is McpClient.CLAUDE_CODE
    assert (expanded.command, expanded.cwd) == (f"{tmp_path}/db", str(tmp_path))
    assert expanded.args == ("--port", "5432", "read", "$HOME")
    assert expanded.env == {"KEY": "${MODE}", "DEBUG": "true"}
    with pytest.raises(MissingVariablesError, match=r"db requires a value for DB_KEY$"):
        server.expand_variables({})


def test_claude_json_projects_are_merged_under_unique_names(read_config):
    def build_project(url):
        return {"mcpServers": {"wiki": {"type": "http", "url": url}}}

    projects = {f"/{index}": build_project(f"https://{host}/") for index, host in enumerate("aba")}
    config = read_config(".claude.json", {"numStartups": 3, "projects": projects})
    assert [(server.name, server.url) for server in config.servers] == [
        ("wiki", "https://a/"),
        ("wiki-2", "https://b/"),
    ]


def test_vscode_comments_inputs_and_env_file_are_read(read_config, tmp_path):
    (tmp_path / ".env").write_text("REGION=eu\nKEY=overridden\n")
    config = read_config(
        ".vscode/mcp.json",
        """\ufeff{ // A "comment".
          "inputs": [{"id": "api-key", "description": "The key", "password": true},],
          /* Another. */ "servers": {"files": {
            "command": "serve", "args": ["${workspaceFolder}", "//a,]", "${env:USER}"],
            "envFile": "${workspaceFolder}/.env", "env": {"KEY": "${input:api-key}"},
          }},
        }""",
    )
    [server] = config.servers
    assert config.client is McpClient.VSCODE
    assert server.args == (str(tmp_path), "//a,]", "${USER}")
    assert server.env == {"REGION": "eu", "KEY": "${API_KEY}"}
    assert server.variables == {"API_KEY": Variable("The key", is_secret=True), "USER": Variable()}


def test_cursor_transport_is_inferred_from_the_url(read_config):
    servers = {
        "new": {"url": "https://a/mcp", "headers": {"X-Key": "${env:KEY}"}},
        "old": {"url": "https://a/sse", "command": None},
    }
    new, old = read_config(".cursor/mcp.json", {"mcpServers": servers}).servers
    assert (new.transport, old.transport) == ("streamable-http", "sse")
    assert new.expand_variables({"KEY": "k"}).headers == {"X-Key": "k"}


@pytest.mark.parametrize("name", ["claude_desktop_config.json", ".cursor/mcp.json"])
def test_placeholder_that_a_bridge_expands_stays_literal(read_config, name):
    bridge = {"command": "bridge", "args": ["Authorization:${AUTH}"], "env": {"AUTH": "Bearer t"}}
    [server] = read_config(name, {"mcpServers": {"a": bridge}}).servers
    assert server.expand_variables({"AUTH": "other"}).args == ("Authorization:${AUTH}",)


def test_codex_variables_are_read_and_unset_optional_ones_are_omitted(read_config):
    config = read_config(
        "config.toml",
        """
        [mcp_servers.local]
        command = "serve"
        env_vars = ["KEY", "UNSET"]
        env = { MODE = "${literal}" }
        [mcp_servers.remote]
        url = "https://a/mcp"
        bearer_token_env_var = "KEY"
        http_headers = { X-Version = "2" }
        env_http_headers = { X-Team = "UNSET" }
        [mcp_servers.off]
        command = "serve"
        enabled = false
        """,
    )
    local, remote = (server.expand_variables({"KEY": "k"}) for server in config.servers)
    assert local.env == {"KEY": "k", "MODE": "${literal}"}
    assert remote.headers == {"X-Version": "2", "Authorization": "Bearer k"}
    assert config.disabled_names == ["off"]


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({}, "neither `command` nor `url`"),
        ("npx", "Expected `object`"),
        ({"command": "a", "args": "b"}, "$.args"),
        ({"type": "ws", "url": "wss://a"}, "'ws' is not stdio, http or sse"),
        ({"type": "http", "command": "a"}, "no `url`"),
        ({"command": "${command:pick}"}, "only VS Code"),
        ({"command": "a", "envFile": "missing"}, "does not exist"),
    ],
)
def test_invalid_server_is_reported_and_the_others_are_read(read_config, server, cause):
    config = read_config("mcp.json", {"mcpServers": {"bad": server, "good": {"command": "a"}}})
    assert [server.name for server in config.servers] == ["good"]
    assert cause in config.errors["bad"]
    assert "mcp.json" in config.errors["bad"]


@pytest.mark.parametrize("text", ["[]", "{,}", '{"a": 1, "a": 2}', '{"name": "x"}', "{/* }"])
def test_invalid_file_raises_an_error_that_names_it(read_config, text):
    with pytest.raises(InvalidArgument, match=r"mcp\.json"):
        read_config("mcp.json", text)


def test_openapi_servers_array_is_not_a_client_config():
    assert not is_client_config({"openapi": "3.1.0", "servers": [{"url": "https://a"}]})
