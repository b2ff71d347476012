"""Formats a `ServerConfig` for each MCP client.

| Client         | Placeholder                                       | Remote transports |
| Claude Code    | `${NAME}`                                         | both              |
| Cursor         | `${env:NAME}`                                     | both              |
| VS Code        | `${input:name}`, defined in `inputs`              | both              |
| Codex          | a whole variable, header or bearer token, by name | streamable HTTP   |
| Claude Desktop | none                                              | none              |

A transport that a client lacks goes through a stdio bridge. Where a client has no placeholder,
the table has the marker `{{NAME}}`, which the caller replaces with the value.
"""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ardor.catalog.serialization import Json
from ardor.client.client_config import McpClient
from ardor.client.server_config import PLACEHOLDER_PATTERN, ServerConfig, to_variable_name
from ardor.errors import InvalidArgument, format_truncated

BRIDGE_PACKAGE = "mcp-remote@0.18.3"
MARKER_PATTERN = re.compile(r"\{\{(\w+)\}\}")

_PROJECT_CONFIG_PATHS = {
    McpClient.CLAUDE_CODE: ".mcp.json",
    McpClient.CURSOR: ".cursor/mcp.json",
    McpClient.VSCODE: ".vscode/mcp.json",
    McpClient.CODEX: ".codex/config.toml",
}
_PLACEHOLDER_FORMATTERS: dict[McpClient, Callable[[str], str]] = {
    McpClient.CLAUDE_CODE: lambda name: f"${{{name}}}",
    McpClient.CURSOR: lambda name: f"${{env:{name}}}",
    McpClient.VSCODE: lambda name: f"${{input:{_get_input_id(name)}}}",
}


def get_default_config_path(client: McpClient) -> Path:
    """Return the project's file for `client`, or the user's file for Claude Desktop."""
    if client in _PROJECT_CONFIG_PATHS:
        return Path(_PROJECT_CONFIG_PATHS[client])
    directories = {"darwin": "~/Library/Application Support", "win32": os.environ.get("APPDATA")}
    directory = Path(directories.get(sys.platform) or "~/.config").expanduser()
    return directory / "Claude" / "claude_desktop_config.json"


def is_bridge_required(config: ServerConfig, client: McpClient) -> bool:
    if client is McpClient.CLAUDE_DESKTOP:
        return config.transport != "stdio"
    return client is McpClient.CODEX and config.transport == "sse"


def format_server_table(config: ServerConfig, client: McpClient) -> Json:
    """Return the value under the server's name in the file of `client`."""
    format_placeholder = _PLACEHOLDER_FORMATTERS.get(client, _format_marker)

    def convert_template(template: str) -> str:
        return PLACEHOLDER_PATTERN.sub(
            lambda match: (
                format_placeholder(match[1]) if match[1] in config.variables else match[0]
            ),
            template,
        )

    converted = config.map_templates(convert_template)
    if is_bridge_required(config, client):
        converted = _build_bridge_config(converted, config, client)
    table: Json = {
        "command": converted.command,
        "args": list(converted.args),
        "url": converted.url,
        "env": dict(converted.env),
        "headers": dict(converted.headers),
    }
    if client is McpClient.CODEX:
        table = _move_codex_variables(table)
    elif client is not McpClient.CLAUDE_DESKTOP:
        table = {"type": config.transport.removeprefix("streamable-"), **table}
    return {key: value for key, value in table.items() if value}


def format_inputs(config: ServerConfig, client: McpClient) -> list[Json]:
    """Return the `inputs` with which VS Code prompts for the variables. Others have none."""
    return [
        {
            "type": "promptString",
            "id": _get_input_id(name),
            "description": f"{config.name}: {variable.description or name}",
            "password": variable.is_secret,
        }
        for name, variable in config.variables.items()
        if client is McpClient.VSCODE
    ]


def _format_marker(name: str) -> str:
    return f"{{{{{name}}}}}"


def _get_input_id(name: str) -> str:
    return name.lower().replace("_", "-")


def _build_bridge_config(
    converted: ServerConfig, config: ServerConfig, client: McpClient
) -> ServerConfig:
    """Return a command that relays stdio to the remote `config`; `converted` has its markers.

    The bridge expands `${NAME}` in a header, which keeps the value off the command line.
    """
    transport = "sse-only" if config.transport == "sse" else "http-only"
    args = ["-y", BRIDGE_PACKAGE, converted.url, "--transport", transport]
    env: dict[str, str] = {}
    for header, value in converted.headers.items():
        if not re.fullmatch(r"[\w-]+", header):
            raise InvalidArgument(f"{BRIDGE_PACKAGE} cannot send {format_truncated(header)}")
        template = config.headers[header]
        if client is McpClient.CODEX:  # It forwards only whole variables.
            env |= {name: _format_marker(name) for name in config.find_variables(template)}
        else:  # Claude Desktop on Windows splits an argument at a space.
            name = f"HEADER_{to_variable_name(header)}"
            env[name], template = value, f"${{{name}}}"
        args += ["--header", f"{header}:{template}"]
    return replace(
        converted, transport="stdio", command="npx", args=tuple(args), env=env, url="", headers={}
    )


def _move_codex_variables(table: Json) -> Json:
    """Move each value that is one variable to the key through which Codex reads that variable."""
    env, headers = table.pop("env"), table.pop("headers")
    table["env_vars"] = [name for name, value in env.items() if value == _format_marker(name)]
    table |= {
        "env": {name: value for name, value in env.items() if name not in table["env_vars"]},
        "bearer_token_env_var": "",
        "http_headers": {},
        "env_http_headers": {},
    }
    for header, value in headers.items():
        is_bearer = header.lower() == "authorization" and value.startswith("Bearer ")
        if is_bearer and (match := MARKER_PATTERN.fullmatch(value.removeprefix("Bearer "))):
            table["bearer_token_env_var"] = match[1]
        elif match := MARKER_PATTERN.fullmatch(value):
            table["env_http_headers"][header] = match[1]
        else:
            table["http_headers"][header] = value
    return table
