"""Connects an agent framework's own MCP client to `ardor gateway`, over stdio.

Each function takes the gateway's client configs, and `registry`, `token` and `config`. Any other
keyword argument goes to the framework's class. A framework is imported only by its own function.
"""

import os
import sys
from importlib import import_module
from typing import Any

from ardor.errors import ArdorError

TIMEOUT_SECONDS = 300
"""For the gateway's start and for each call. The frameworks' default of 5 s is too short."""

type _Path = str | os.PathLike[str]


def create_openai_server(*client_configs: _Path, **options: Any) -> Any:
    """Return an `agents.mcp.MCPServerStdio` for the OpenAI Agents SDK, not yet connected."""
    mcp = _import_framework("agents.mcp", "openai-agents")
    parameters, options = _build_command(*client_configs, **options)
    defaults = {"name": "ardor", "client_session_timeout_seconds": TIMEOUT_SECONDS}
    return mcp.MCPServerStdio(parameters, **defaults | options)


def create_langchain_adapter(*client_configs: _Path, **options: Any) -> Any:
    """Return a `langchain.mcp.MCPAdapter`. Other `options` go to its `fastmcp.Client`."""
    mcp = _import_framework("langchain.mcp", "langchain[mcp]")
    fastmcp = import_module("fastmcp.client")
    parameters, options = _build_command(*client_configs, **options)
    transport = fastmcp.StdioTransport(**parameters, keep_alive=False)
    return mcp.MCPAdapter(fastmcp.Client(transport, **{"timeout": TIMEOUT_SECONDS} | options))


def create_pydantic_ai_toolset(*client_configs: _Path, **options: Any) -> Any:
    """Return a `pydantic_ai.mcp.MCPToolset`."""
    mcp = _import_framework("pydantic_ai.mcp", "pydantic-ai-slim[mcp]")
    parameters, options = _build_command(*client_configs, **options)
    transport = import_module("fastmcp.client").StdioTransport(**parameters, keep_alive=False)
    # By default, two tool errors in a row, such as refusals, would end the agent's run.
    defaults = {"id": "ardor", "init_timeout": TIMEOUT_SECONDS, "tool_error_behavior": "failed"}
    return mcp.MCPToolset(transport, **defaults | options)


def create_adk_toolset(*client_configs: _Path, **options: Any) -> Any:
    """Return a `McpToolset` for Google's Agent Development Kit. Its runner closes it."""
    mcp = _import_framework("google.adk.tools.mcp_tool", "google-adk[mcp]")
    parameters, options = _build_command(*client_configs, **options)
    connection = mcp.StdioConnectionParams(server_params=parameters, timeout=TIMEOUT_SECONDS)
    return mcp.McpToolset(connection_params=connection, **options)


def _build_command(
    *client_configs: _Path,
    registry: str | None = None,
    token: str | None = None,
    config: _Path | None = None,
    **options: Any,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the gateway's `command`, `args` and `env`, and the remaining `options`.

    An MCP client passes few variables to a server by default. The gateway gets them all, because
    its credentials are there, and it gives each server only its own.
    """
    arguments = ["-P", "-m", "ardor", "gateway"]
    for flag, value in (("--registry", registry), ("--config", config)):
        if value:
            arguments.append(f"{flag}={os.fspath(value)}")
    if client_configs:
        arguments += ["--", *(os.fspath(path) for path in client_configs)]
    environment = dict(os.environ)
    if token:  # a command line is visible to other users
        environment["ARDOR_TOKEN"] = token
        if registry:
            environment["ARDOR_REGISTRY"] = registry
    return {"command": sys.executable, "args": arguments, "env": environment}, options


def _import_framework(module: str, requirement: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ArdorError(
            f"{module} cannot be imported; run `pip install --upgrade '{requirement}'`"
        ) from error
