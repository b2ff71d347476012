"""Reads the MCP configuration files of Claude Code, Claude Desktop, Cursor, VS Code and Codex."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from io import StringIO
from pathlib import Path
from typing import Any

import msgspec
from dotenv import dotenv_values

from ardor.catalog.serialization import Json, get_string, to_object, to_objects
from ardor.client.files import read_config_text
from ardor.client.jsonc import parse_jsonc
from ardor.client.server_config import (
    PLACEHOLDER_PATTERN,
    ServerConfig,
    Transport,
    Variable,
    parse_transport,
    to_variable_name,
)
from ardor.config import parse_toml
from ardor.errors import InvalidArgument, format_truncated

_CLIENT_PLACEHOLDER_PATTERN = re.compile(r"\$\{([^{}]+)\}")


class McpClient(StrEnum):
    CLAUDE_CODE = "claude-code"
    CLAUDE_DESKTOP = "claude-desktop"
    CURSOR = "cursor"
    VSCODE = "vscode"
    CODEX = "codex"


@dataclass(frozen=True)
class ClientConfig:
    """The servers in one configuration file."""

    client: McpClient
    servers: list[ServerConfig] = field(default_factory=list)
    """The enabled servers, with unique names."""
    disabled_names: list[str] = field(default_factory=list)
    skipped_names: list[str] = field(default_factory=list)
    """The stdio servers of an uploaded file."""
    errors: dict[str, str] = field(default_factory=dict)
    """For each server that could not be read, a message that names the file and the cause."""


type _Scalar = str | int | float | bool


class _ServerTable(msgspec.Struct):
    """The members of a server that any of the clients defines."""

    type: str = ""
    transport: Any = ""
    command: str = ""
    args: list[_Scalar] | None = None
    env: dict[str, _Scalar | None] | None = None
    env_file: str = msgspec.field(name="envFile", default="")
    cwd: str = ""
    url: str = ""
    headers: dict[str, _Scalar | None] | None = None
    env_vars: list[str | Json] = []
    bearer_token_env_var: str = ""
    http_headers: dict[str, _Scalar | None] = {}
    env_http_headers: dict[str, str] = {}


def read_client_config(path: Path, client: McpClient | None = None) -> ClientConfig:
    """Read the servers in `path`, converting the placeholders of `client`, which is detected.

    Raises `InvalidArgument` if the file is not a client configuration, and `OSError`.
    """
    return parse_client_config(read_config_text(path), path, client)


def parse_client_config(
    text: str, path: Path, client: McpClient | None = None, *, is_upload: bool = False
) -> ClientConfig:
    """Parse `text`, the content of `path`. Raises as `read_client_config` does.

    With `is_upload`, the text comes from another machine: stdio servers are skipped, and no local
    file or directory is read or named.
    """
    document = parse_client_document(text, path, client)
    if document and not is_client_config(document):
        raise InvalidArgument(
            f"{path} is not an MCP client configuration: "
            "it has no `mcpServers`, `servers` or `mcp_servers` object"
        )
    config = ClientConfig(client or detect_client(path, document))
    servers: dict[str, ServerConfig] = {}
    for name, table, project_directory in _iter_server_tables(path, document, config.client):
        if to_object(table).get("disabled") is True or to_object(table).get("enabled") is False:
            config.disabled_names.append(name)
            continue
        if isinstance(table, dict):
            table = {key: value for key, value in table.items() if value is not None}
        try:
            members = msgspec.convert(table, _ServerTable)
            if is_upload and _get_transport(members) == "stdio":
                config.skipped_names.append(name)
                continue
            reader = _ServerReader(
                None if is_upload else path, document, config.client, project_directory
            )
            server = reader.read_server(name, members)
        except (InvalidArgument, msgspec.ValidationError) as error:
            config.errors[name] = f"the server {format_truncated(name)} in {path}: {error}"
            continue
        # Several projects in ~/.claude.json may use one name.
        suffix = 1
        while replace(servers.setdefault(server.name, server), cwd=server.cwd) != server:
            suffix += 1
            server = replace(server, name=f"{name}-{suffix}")
    config.servers.extend(servers.values())
    return config


def parse_client_document(text: str, path: Path, client: McpClient | None = None) -> Json:
    """Parse `text`, the content of `path`. Raises `InvalidArgument` unless it is an object."""
    is_toml = (client or detect_client(path, {})) is McpClient.CODEX
    document = parse_toml(text, path) if is_toml else parse_jsonc(text, path)
    if not isinstance(document, dict):
        raise InvalidArgument(f"{path} does not contain a JSON object")
    return document


def is_client_config(document: Json) -> bool:
    """Return whether the parsed file `document` has the shape of an MCP client configuration."""
    containers = (
        *(document.get(key) for key in ("mcpServers", "servers", "mcp_servers")),
        to_object(document.get("mcp")).get("servers"),
        *(to_object(item).get("mcpServers") for item in _get_projects(document).values()),
    )
    return any(isinstance(item, dict) for item in containers) or _is_flat(document)


def detect_client(path: Path, document: Json) -> McpClient:
    """Infer the client from `path` and its parsed content. The fallback is Claude Code."""
    path = path.absolute()
    if path.suffix.lower() == ".toml":
        return McpClient.CODEX
    if path.name == "claude_desktop_config.json":
        return McpClient.CLAUDE_DESKTOP
    if path.parent.name == ".cursor":
        return McpClient.CURSOR
    is_vscode_path = path.parent.name == ".vscode" or any(
        map(path.match, ("User/mcp.json", "User/profiles/*/mcp.json"))
    )
    has_servers = "servers" in document or "servers" in to_object(document.get("mcp"))
    if (is_vscode_path or has_servers) and "mcpServers" not in document:
        return McpClient.VSCODE
    return McpClient.CLAUDE_CODE


def get_servers_pointer(document: Json, client: McpClient) -> tuple[str, ...]:
    """Return the keys that lead from the root of `document` to the object of its servers."""
    if client is McpClient.CODEX:
        return ("mcp_servers",)
    if client is McpClient.VSCODE:
        is_settings_file = "servers" in to_object(document.get("mcp"))
        return ("mcp", "servers") if is_settings_file else ("servers",)
    return () if client is McpClient.CLAUDE_CODE and _is_flat(document) else ("mcpServers",)


def _is_flat(document: Json) -> bool:
    """Return whether the servers are top-level members, as in a Claude Code plugin."""
    values = [value for key, value in document.items() if key != "$schema"]
    return (
        "mcpServers" not in document
        and all(isinstance(value, dict) for value in values)
        and any(get_string(value, "command", "url") for value in values)
    )


def _get_projects(document: Json) -> Json:
    return to_object(document.get("projects"))


def _iter_server_tables(
    path: Path, document: Json, client: McpClient
) -> Iterator[tuple[str, Any, Path | None]]:
    """Yield the name, the value and the project directory, if any, of each server."""
    directory = path.absolute().parent
    project_directory = directory if path.name == ".mcp.json" else None
    if directory.name in (".vscode", ".cursor", ".codex") and directory.parent != Path.home():
        project_directory = directory.parent
    servers = document
    for key in get_servers_pointer(document, client):
        servers = to_object(servers.get(key))
    for name, table in servers.items():
        if name != "$schema":
            yield name, table, project_directory
    for project_path, project in _get_projects(document).items():
        for name, table in to_object(to_object(project).get("mcpServers")).items():
            yield name, table, Path(project_path)


class _ServerReader:
    """Converts one server of a client's file to a `ServerConfig`."""

    def __init__(
        self, path: Path | None, document: Json, client: McpClient, project_directory: Path | None
    ) -> None:
        """`path` is None for an uploaded file, whose placeholders never name local directories."""
        self._client = client
        self._has_project = bool(path and project_directory and project_directory.is_dir())
        self._workspace = project_directory or Path.cwd()
        inputs = to_objects(to_object(document.get("mcp", document)).get("inputs"))
        self._inputs = {get_string(item, "id"): item for item in inputs}
        self._variables: dict[str, Variable] = {}
        self._local_names: set[str] = set()
        self._predefined = self._get_predefined_values(path) if path else {}

    def _get_predefined_values(self, path: Path) -> dict[str, str]:
        return {
            "workspaceFolder": str(self._workspace),
            "workspaceRoot": str(self._workspace),
            "workspaceFolderBasename": self._workspace.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
            "CLAUDE_PROJECT_DIR": str(self._workspace),
            "CLAUDE_PLUGIN_ROOT": str(path.absolute().parent),
        }

    def read_server(self, name: str, table: _ServerTable) -> ServerConfig:
        transport = _get_transport(table)
        if transport != "stdio":
            url, headers = self._convert_to_template(table.url), self._read_headers(table)
            return ServerConfig(
                name=name, transport=transport, url=url, headers=headers, variables=self._variables
            )
        env = self._read_env(table)
        # A bridge such as mcp-remote expands, in its arguments, the variables of its own `env`.
        self._local_names = {key for key, value in env.items() if value != f"${{{key}}}"}
        cwd = self._convert_to_template(table.cwd)
        if (cwd or self._has_project) and not cwd.startswith("${"):
            cwd = str(self._workspace / os.path.expanduser(cwd))  # noqa: PTH111 (it never raises)
        return ServerConfig(
            name=name,
            transport=transport,
            command=self._convert_to_template(table.command),
            args=tuple(map(self._convert_to_template, table.args or ())),
            env=env,
            cwd=cwd,
            variables=self._variables,
        )

    def _read_env(self, table: _ServerTable) -> dict[str, str]:
        env: dict[str, str] = {}
        if table.env_file:
            env_path = self._workspace / self._convert_to_template(table.env_file)
            if not env_path.is_file():
                raise InvalidArgument(f"its `envFile`, {env_path}, does not exist")
            values = dotenv_values(stream=StringIO(read_config_text(env_path)), interpolate=False)
            env = {key: value for key, value in values.items() if value is not None}
        for item in table.env_vars:
            name = item if isinstance(item, str) else get_string(item, "name")
            env[name] = self._declare_variable(name, Variable(is_required=False))
        return env | self._convert_values(table.env)

    def _read_headers(self, table: _ServerTable) -> dict[str, str]:
        headers = self._convert_values(table.headers or table.http_headers)
        for header, name in table.env_http_headers.items():
            headers[header] = self._declare_variable(name, Variable(is_required=False))
        if name := table.bearer_token_env_var:
            headers["Authorization"] = (
                f"Bearer {self._declare_variable(name, Variable(is_secret=True))}"
            )
        return headers

    def _convert_values(self, values: dict[str, _Scalar | None] | None) -> dict[str, str]:
        items = (values or {}).items()
        return {key: self._convert_to_template(value) for key, value in items if value is not None}

    def _convert_to_template(self, value: _Scalar) -> str:
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        if self._client in (McpClient.CLAUDE_DESKTOP, McpClient.CODEX):  # They expand nothing.
            return text
        return _CLIENT_PLACEHOLDER_PATTERN.sub(self._convert_placeholder, text)

    def _convert_placeholder(self, match: re.Match[str]) -> str:
        prefix, _, name = match[1].partition(":")
        if not name.startswith("-"):
            if prefix == "env" and name:
                return self._declare_variable(name, Variable())
            if prefix == "input" and name:
                return self._declare_variable(to_variable_name(name), self._read_input(name))
            if prefix in ("command", "config") and name:
                raise InvalidArgument(f"only VS Code can expand {format_truncated(match[0])}")
        if prefix in self._predefined:
            return self._predefined[prefix]
        if (placeholder := PLACEHOLDER_PATTERN.fullmatch(match[0])) and (
            prefix not in self._local_names
        ):
            # One use without a default makes the variable required.
            has_default = placeholder[2] is not None
            if not (has_default and prefix in self._variables):
                self._variables[prefix] = Variable(default="" if has_default else None)
        return match[0]

    def _read_input(self, input_id: str) -> Variable:
        definition = self._inputs.get(input_id, {})
        return Variable(
            description=get_string(definition, "description"),
            is_secret=definition.get("password") is True,
            default=get_string(definition, "default") or None,
        )

    def _declare_variable(self, name: str, variable: Variable) -> str:
        """Register `variable` under `name`, and return its placeholder."""
        placeholder = f"${{{name}}}"
        if not PLACEHOLDER_PATTERN.fullmatch(placeholder) or ":" in name:
            raise InvalidArgument(f"{format_truncated(name)} is not a valid variable name")
        self._variables[name] = variable
        return placeholder


def _get_transport(table: _ServerTable) -> Transport:
    declared = table.type or (table.transport if isinstance(table.transport, str) else "")
    if not (table.command or table.url):
        raise InvalidArgument("it has neither `command` nor `url`")
    transport = parse_transport(declared or ("stdio" if table.command else ""), table.url)
    if not transport:
        raise InvalidArgument(f"its type {format_truncated(declared)} is not stdio, http or sse")
    member = "command" if transport == "stdio" else "url"
    if not getattr(table, member):
        raise InvalidArgument(f"its type is {declared}, but it has no `{member}`")
    return transport
