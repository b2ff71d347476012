"""Converts a verified `server.json` or server card to a `ServerConfig`."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import replace
from urllib.parse import urljoin

from ardor.catalog import media
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json, get_first_text, to_object, to_objects
from ardor.client.card_inputs import TemplateBuilder, list_named_inputs, normalize_members
from ardor.client.package_command import build_package_config
from ardor.client.resource import Report
from ardor.client.server_config import ServerConfig, parse_transport
from ardor.errors import InvalidArgument, format_truncated

_MAX_QUALIFIED_TOOL_NAME_LENGTH = 64
"""A host's limit on `mcp__SERVER__TOOL`."""
_ASSUMED_TOOL_NAME_LENGTH = 32
_MIN_NAME_LENGTH = 8
_MAX_NAME_LENGTH = 32
_HEADER_NAME_PATTERN = re.compile(r"[\w!#%&'*+.^`|~-]+", re.ASCII)


def build_server_config(
    report: Report,
    name: str = "",
    package: bool | None = None,
    allowed_arguments: Collection[str] = (),
) -> ServerConfig:
    """Return the configuration of the MCP server in `report`. Its URL has not been checked.

    `package` selects a package (True), a remote (False), or a remote if there is one (None).
    `allowed_arguments` names the unsafe arguments and optional flags that the user accepts.
    Raises `InvalidArgument` if the card has no usable remote or package.
    """
    if report.type != media.MCP:
        raise InvalidArgument(f"{report.identifier} is not an MCP server, but {report.type}")
    name = name or get_server_name(report)
    if not package and (remote := _select_remote(report)):
        config = _build_remote_config(report, remote, name)
    elif package is False:
        raise InvalidArgument("the server's card names no streamable HTTP or SSE URL")
    elif not to_objects(report.artifact.document.get("packages")):
        raise InvalidArgument(
            f"the server's card names no {'' if package else 'URL and no '}package"
        )
    else:
        config = _select_package_config(report, name, allowed_arguments)
    templates = (config.command, config.url, *config.args)
    names = config.find_variables(*templates, *config.env.values(), *config.headers.values())
    return replace(config, variables={name: config.variables[name] for name in names})


def get_server_name(report: Report) -> str:
    """Return a default name with which the server's tool names fit a host's length limit."""
    segments = parse_identifier(report.identifier).name.split(":")
    words = re.findall(r"\w+", " ".join(item for item in segments if item != "mcp"), re.ASCII)
    tool_name_length = max(
        (len(part.name) for part in report.artifact.parts), default=_ASSUMED_TOOL_NAME_LENGTH
    )
    available_length = _MAX_QUALIFIED_TOOL_NAME_LENGTH - len("mcp____") - tool_name_length
    max_length = max(_MIN_NAME_LENGTH, min(available_length, _MAX_NAME_LENGTH))
    for candidate in (words, [word for word in words if word not in ("mcp", "server")]):
        if len(name := "-".join(candidate) or "server") <= max_length:
            return name
    suffix = f"-{hashlib.sha256(report.identifier.encode()).hexdigest()[:4]}"
    stem = name[: max_length - len(suffix) + 1]
    return (stem.rpartition("-")[0] or stem[:-1]) + suffix


def has_remote(report: Report) -> bool:
    """Return whether the card in `report` names a streamable HTTP or SSE URL."""
    return _select_remote(report) is not None


def is_imported_command(report: Report) -> bool:
    """Return whether `report` is a stdio server that was imported from a client configuration."""
    is_imported = "serverName" in to_object(report.entry.get("metadata"))
    return is_imported and report.authority == "operator" and not has_remote(report)


def _select_remote(report: Report) -> Json | None:
    """Return the first streamable HTTP remote, or else the first SSE remote."""
    remotes = list(map(normalize_members, to_objects(report.artifact.document.get("remotes"))))
    remotes = remotes or [{"url": url, "type": transport} for url, transport in report.endpoints]
    for transport in ("streamable-http", "sse"):
        for remote in remotes:
            url = get_first_text(remote.get("url"))
            declared = get_first_text(remote.get("type"), remote.get("transportType"))
            if url and parse_transport(declared, url) == transport:
                return remote | {"url": url, "type": transport}
    return None


def _build_remote_config(report: Report, remote: Json, name: str) -> ServerConfig:
    templates = TemplateBuilder(name, keep_uppercase_names=report.authority == "operator")
    url = remote["url"]
    try:
        url = url if url.startswith(("{", "${")) else urljoin(report.entry.get("url", ""), url)
    except ValueError:
        raise InvalidArgument(f"the endpoint {format_truncated(url)} is not a URL") from None
    url = templates.build_url_template(url, remote.get("variables"))
    inputs = {
        get_first_text(item.get("name")).lower(): item
        for item in list_named_inputs(remote.get("headers"))
    }
    if report.auth.lower() == "bearer":
        declared = inputs.get("authorization", {})
        bearer = {"name": "Authorization", "value": "Bearer {token}", "isSecret": True}
        inputs["authorization"] = (declared if declared.get("value") else bearer) | {
            "isRequired": True
        }
    headers = {}
    for item in inputs.values():
        if not _HEADER_NAME_PATTERN.fullmatch(header := get_first_text(item.get("name"))):
            raise InvalidArgument(f"the card has the invalid header {format_truncated(header)}")
        headers[header] = templates.build_template(item, header.lower())
    return ServerConfig(
        name=name, transport=remote["type"], url=url, headers=headers, variables=templates.variables
    )


def _select_package_config(
    report: Report, name: str, allowed_arguments: Collection[str]
) -> ServerConfig:
    """Return the configuration of the first usable package, or raise the cause for each."""
    causes = []
    for package in to_objects(report.artifact.document.get("packages")):
        try:
            return build_package_config(
                normalize_members(package),
                name,
                allowed_arguments,
                allow_command=report.authority == "operator",
            )
        except InvalidArgument as error:
            causes.append(str(error))
    raise InvalidArgument("; ".join(causes))
