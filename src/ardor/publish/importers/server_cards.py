"""Describes a configured MCP server as a `server.json`, with variables in place of its secrets."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.catalog.naming import create_slug, reverse_domain
from ardor.catalog.serialization import Json, encode_json, get_first_text
from ardor.client.server_config import PLACEHOLDER_PATTERN, ServerConfig
from ardor.client.tool_definitions import SchemaPath, filter_schema_defaults
from ardor.errors import InvalidArgument
from ardor.publish.importers.config_secrets import (
    find_secrets,
    is_local_path,
    is_public_default,
    is_secret_name,
    redact_config,
)
from ardor.publish.inputs import BuildInput
from ardor.publish.project import ResourceConfig

UNKNOWN_VERSION = "0.0.0"
REDACTED_TEXT = "[redacted]"
NOT_CONNECTED = "no connection was requested"

_SCHEMAS_URL = "https://static.modelcontextprotocol.io/schemas"
_CARD_SCHEMA_URL = f"{_SCHEMAS_URL}/v1/server-card.schema.json"
_SERVER_JSON_SCHEMA_URL = f"{_SCHEMAS_URL}/2025-12-11/server.schema.json"
_MAX_CARD_TEXT_LENGTH = 100
"""The schema's limit on `title` and `description`."""
_MIN_SECRET_LENGTH = 6
_PINNED_PACKAGES = {
    "npx": ("npm", re.compile(r"((?:@[\w.-]+/)?\w[\w.-]*)@(\d+\.\d+\.\d+(?:[-+][\w.+-]+)?)")),
    "uvx": ("pypi", re.compile(r"(\w[\w.-]*(?:\[[\w.,-]+\])?)(?:@|==)(\d+(?:\.\d+)*)")),
}


@dataclass(frozen=True)
class Candidate:
    """An input and, if it is an MCP server, the configuration that connects to it."""

    item: BuildInput
    server: ServerConfig | None = field(default=None, repr=False)
    """As the user wrote it, so it may hold secrets."""
    removed_values: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The secrets of `server`, by the name of the variable that replaces each in `item`."""
    is_generated: bool = False
    """True if the card was generated, so that the server's own description completes it."""

    def skip_probe(self, reason: str = NOT_CONNECTED) -> ProbeResult:
        """Return `item` without tools, with `reason` as the error if it has a server."""
        return ProbeResult(self.item, reason if self.server else "")

    def mask_secrets(self, text: str) -> str:
        """Return `text`, which the server produced, without the secrets that it was given."""
        for spelling in self._secret_spellings:
            text = text.replace(spelling, REDACTED_TEXT)
        return text

    @cached_property
    def _secret_spellings(self) -> list[str]:
        """Each secret as it is, URL-encoded and JSON-escaped, the longest secret first."""
        variables = self.server.variables if self.server else {}
        values = [
            *self.removed_values.items(),
            *((name, os.getenv(name, "")) for name in variables),
        ]
        values += [item for _, value in values for item in find_secrets(value).items()]
        secrets = [value for name, value in values if _is_distinctive_secret(name, value)]
        if self.server and self.server.command:
            secrets = [value for value in secrets if not is_local_path(value)]
        return [
            spelling
            for secret in sorted(secrets, key=len, reverse=True)
            for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1])
        ]


class ProbeResult(NamedTuple):
    item: BuildInput
    error: str = ""
    """Why the tools were not listed. It contains no secret."""


def create_server_candidate(
    config: ServerConfig, resource: ResourceConfig, publisher: str, origin: str
) -> Candidate:
    """Return the card of `config`, as yet without tools. `origin` names the input in messages."""
    public_config, removed_values = redact_config(_resolve_paths(config))
    card = create_card(config.name, resource, publisher)
    if resource.endpoint:
        card["remotes"] = [{"type": config.transport, "url": resource.endpoint}]
    elif public_config.url:
        card["remotes"] = [_build_remote(public_config)]
    else:
        card["$schema"] = _SERVER_JSON_SCHEMA_URL
        card["packages"] = [_build_package(public_config)]
    item = create_generated_input(resource, card, media.MCP, origin)
    return Candidate(item, config, removed_values, is_generated=True)


def create_card(name: str, resource: ResourceConfig, publisher: str) -> Json:
    """Return the required members of a card for the server `name`."""
    return {
        "$schema": _CARD_SCHEMA_URL,
        "name": f"{reverse_domain(publisher)}/{create_slug(name)}",
        "title": (resource.display_name or name)[:_MAX_CARD_TEXT_LENGTH],
        "version": resource.version or UNKNOWN_VERSION,
        "description": (resource.description or resource.display_name or name)[
            :_MAX_CARD_TEXT_LENGTH
        ],
    }


def create_generated_input(
    resource: ResourceConfig, document: Json, media_type: str, origin: str
) -> BuildInput:
    """Encode a generated `document`. Its entry has a version only if `resource` sets one.

    Otherwise an upgrade of the server would add a second entry, and leave the first in place.
    """
    try:
        content = encode_json(document)
    except ValueError, RecursionError:
        message = f"{origin} nests too deeply, or contains NaN, Infinity or a lone surrogate"
        raise InvalidArgument(message) from None
    artifact = replace(read_artifact(document, media_type), version="")
    return BuildInput(resource, artifact, content, origin=origin)


def add_listing(candidate: Candidate, info: Json, tools: Iterable[Json]) -> BuildInput:
    """Return the input of `candidate` with the `info` and `tools` that its server reported."""

    def mask_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mask_value(child) for key, child in value.items()}
        if isinstance(value, list):
            return list(map(mask_value, value))
        return candidate.mask_secrets(value) if isinstance(value, str) else value

    def is_default_public(path: SchemaPath, value: Any) -> bool:
        names = [key for key in path if isinstance(key, str)]
        return is_public_default(names, value) and mask_value(value) == value

    item, info = candidate.item, mask_value(info)
    resource, card = item.resource, dict(item.artifact.document)
    if candidate.is_generated:
        card["version"] = get_first_text(resource.version, info.get("version"), UNKNOWN_VERSION)
        if description := get_first_text(resource.description, info.get("description")):
            card["description"] = description[:_MAX_CARD_TEXT_LENGTH]
            resource = resource.model_copy(update={"description": description})
    card["tools"] = [
        mask_value(
            {
                member: filter_schema_defaults(value, is_default_public)
                if member.endswith("Schema")
                else value
                for member, value in tool.items()
            }
        )
        for tool in tools
    ]
    listed = create_generated_input(resource, card, media.MCP, item.source)
    artifact = replace(listed.artifact, version=item.artifact.version)
    return replace(item, resource=resource, artifact=artifact, content=listed.content)


def _is_distinctive_secret(name: str, value: str) -> bool:
    """Return False for a value, such as the password `postgres`, that is also ordinary text."""
    if len(value) < _MIN_SECRET_LENGTH:
        return False
    if value.isalpha() and value.islower():
        return is_secret_name(name) and len(value) > 2 * _MIN_SECRET_LENGTH
    return is_secret_name(name) or any(map(str.isdigit, value)) or bool(find_secrets(value))


def _resolve_paths(config: ServerConfig) -> ServerConfig:
    """Make the command and each argument absolute if it is a file in the working directory."""

    def resolve_path(text: str) -> str:
        path = os.path.normpath(Path(config.cwd).absolute() / text)
        is_explicit = text.startswith(("./", "../"))
        is_file = re.search(r"[./]", text) and os.path.isfile(path)  # noqa: PTH113  (never raises)
        is_relative = not Path(text).is_absolute()
        return path if is_relative and (is_file or (is_explicit and is_local_path(path))) else text

    if not config.command:
        return config
    return replace(
        config, command=resolve_path(config.command), args=tuple(map(resolve_path, config.args))
    )


def _build_input(config: ServerConfig, template: str, member: str = "value") -> Json:
    """Return the `server.json` input whose `member` is `template`, with its variables."""
    names = config.find_variables(template)
    text = PLACEHOLDER_PATTERN.sub(
        lambda match: f"{{{match[1]}}}" if match[1] in names else match[0], template
    )
    variables = {name: _describe_variable(config, name) for name in names}
    return {member: text} | ({"variables": variables} if variables else {})


def _describe_variable(config: ServerConfig, name: str) -> Json:
    variable = config.variables[name]
    optional_members = {"description": variable.description, "default": variable.default}
    return {
        "isRequired": variable.is_required,
        "isSecret": variable.is_secret,
        **{member: value for member, value in optional_members.items() if value},
    }


def _build_named_inputs(config: ServerConfig, templates: Mapping[str, str]) -> list[Json]:
    inputs = []
    for name, template in templates.items():
        variables = [config.variables[name] for name in config.find_variables(template)]
        if variables and template == f"${{{name}}}":
            inputs.append({"name": name, **_describe_variable(config, name)})
        else:
            flags = {
                "isRequired": all(variable.is_required for variable in variables),
                "isSecret": any(variable.is_secret for variable in variables),
            }
            inputs.append({"name": name, **flags, **_build_input(config, template)})
    return inputs


def _build_remote(config: ServerConfig) -> Json:
    remote = {"type": config.transport, **_build_input(config, config.url, "url")}
    headers = _build_named_inputs(config, config.headers)
    return remote | ({"headers": headers} if headers else {})


def _build_package(config: ServerConfig) -> Json:
    """Return an npm or PyPI package if `config` runs one at an exact version, else the command."""
    arguments = list(config.args)
    package: Json = {"registryType": "command", "identifier": config.command}
    if config.command in _PINNED_PACKAGES:
        registry_type, pattern = _PINNED_PACKAGES[config.command]
        index = int(arguments[:1] in (["-y"], ["--yes"]))
        if match := pattern.fullmatch("".join(arguments[index : index + 1])):
            package = {"registryType": registry_type, "identifier": match[1], "version": match[2]}
            arguments = arguments[index + 1 :]
    optional_members = {
        "packageArguments": [
            {"type": "positional", **_build_input(config, argument)} for argument in arguments
        ],
        "environmentVariables": _build_named_inputs(
            config, {name: value for name, value in config.env.items() if value}
        ),
    }
    members = {member: value for member, value in optional_members.items() if value}
    return {**package, "transport": {"type": "stdio"}, **members}
