"""The usage snippets of a resource's page. Catalog text is quoted for each language.

The client's own code decides what can be installed, so a snippet has no option that would fail.
"""

import json
import shlex
from contextlib import suppress
from typing import NamedTuple

from ardor.catalog import media
from ardor.catalog.serialization import Json
from ardor.client.resource import Report
from ardor.client.responses import Result
from ardor.client.server_card import build_server_config, has_remote
from ardor.client.skills import read_skill
from ardor.errors import ArdorError, InvalidArgument
from ardor.registry.services.details import EntryDetails
from ardor.server.console.request import ConsoleRequest

_GATEWAY_TYPES = {media.MCP, media.OPENAPI, media.A2A, *media.SKILL_PACKAGINGS}
_PYTHON_TEMPLATE = """\
{imports}from ardor.client import {names}

identifier = {identifier!a}
with Client({arguments}) as client:
    {statement}"""
_GATE_COMMENT = "# Checks the signature, the digest, revocation and policy.\n    "


class Snippet(NamedTuple):
    label: str
    code: str
    note: str = ""


def build_snippets(request: ConsoleRequest, details: EntryDetails) -> list[Snippet]:
    """Return the snippets that work for the resource in `details`."""
    report = _create_report(details)
    is_ambiguous = len(details.versions) > 1 or bool(request.get_param("version"))
    version = details.entry.get("version", "") if is_ambiguous else ""
    snippets = [
        _build_cli_snippet(request, details.entry["identifier"], version, report),
        _build_python_snippet(request, details.entry, version, is_readable=bool(report)),
    ]
    needs_token = _is_token_required(request, details)
    if report and report.type in _GATEWAY_TYPES:
        with suppress(InvalidArgument):  # the gateway cannot use an unreadable card
            snippets.append(_build_gateway_snippet(request, report, needs_token=needs_token))
    return [*snippets, _build_registry_snippet(request, needs_token=needs_token)]


def _is_token_required(request: ConsoleRequest, details: EntryDetails) -> bool:
    """Return True if an anonymous caller does not see the entry and every tool in `details`."""
    if not request.is_signed_in:
        return False
    try:
        public_details = request.registry.detail_service.get_details(
            request.authenticator.anonymous_caller,
            details.entry["identifier"],
            details.entry.get("version"),
        )
    except ArdorError:
        return True
    public_names = {tool.name for tool in public_details.tools}
    return any(tool.name not in public_names for tool in details.tools)


def _create_report(details: EntryDetails) -> Report | None:
    """Return the report that a gate would give, or None if the artifact was not read."""
    entry, content = details.entry, details.content
    if "data" in entry:
        data = entry["data"]
        content = (data if isinstance(data, str) else json.dumps(data)).encode()
    elif not details.verdict.artifact_digest:
        return None
    return Report(Result(entry), entry, content or b"", details.verdict, ())


def _build_cli_snippet(
    request: ConsoleRequest, identifier: str, version: str, report: Report | None
) -> Snippet:
    # A terminal interprets control characters even inside quotes.
    version_flags = [f"--version={version}"] if version and version.isprintable() else []
    registry = shlex.quote(request.base_url)
    target = f"{shlex.join([identifier, *version_flags])} \\\n  --registry {registry}"
    if not report:
        note = "The registry could not read its artifact, which `ardor add` must verify."
        return Snippet("Command line", f"ardor show {target}", note)
    try:
        options, note = _get_install_options(report)
    except InvalidArgument as error:
        options, note = "", f"This only pins it in `ardor.lock`, because {error}."
    return Snippet("Command line", f"ardor add {target} {options}".rstrip(), note)


def _get_install_options(report: Report) -> tuple[str, str]:
    """Return the options of `ardor add` and their effect. Raise `InvalidArgument` if none apply."""
    if report.type in media.SKILL_PACKAGINGS:
        read_skill(report.content, "skill")
        return "--skills .agents/skills", "This checks the skill, and writes it into your project."
    if report.type != media.MCP:
        return "", "This checks it, and pins it in `ardor.lock`."
    build_server_config(report)
    note = "`--client` also takes `cursor`, `vscode`, `codex` and `claude-desktop`."
    if has_remote(report):
        network_note = "A private address must be in your `fetch.allow_networks` setting."
        return "--client claude-code", f"{note} {network_note}"
    return "--client claude-code --package", f"Its package runs on your machine. {note}"


def _build_python_snippet(
    request: ConsoleRequest, entry: Json, version: str, *, is_readable: bool
) -> Snippet:
    target = f"identifier, {version!a}" if version else "identifier"
    if not is_readable:
        statement = f"entry = client.lookup({target})"
    elif entry["ardor"].get("confirm"):  # `check` refuses it without a `confirm` callback
        statement = f"{_GATE_COMMENT}report = Gate(client).inspect({target})"
    else:
        statement = f"{_GATE_COMMENT}resource = Gate(client).check({target})"
    code = _PYTHON_TEMPLATE.format(
        imports="import os\n\n" * request.is_signed_in,
        names="Client, Gate" if is_readable else "Client",
        identifier=entry["identifier"],
        arguments=repr(request.base_url) + ', os.getenv("ARDOR_TOKEN")' * request.is_signed_in,
        statement=statement,
    )
    return Snippet("Python", code)


def _build_gateway_snippet(
    request: ConsoleRequest, report: Report, *, needs_token: bool
) -> Snippet:
    server: Json = {"command": "ardor", "args": ["gateway", "--registry", request.base_url]}
    if needs_token:
        server["env"] = {"ARDOR_TOKEN": "${ARDOR_TOKEN}"}
    is_skill = report.type in media.SKILL_PACKAGINGS
    tool_names = "`read_skill`" if is_skill else "`find_tools` and `call_tool`"
    note = f"Add this to your MCP client's config. An agent then uses it through {tool_names}."
    if report.type == media.MCP and not report.artifact.endpoints:
        note += " The gateway starts a package only after `ardor add` has pinned it."
    return Snippet("Gateway", _format_client_config("ardor", server), note)


def _build_registry_snippet(request: ConsoleRequest, *, needs_token: bool) -> Snippet:
    server: Json = {"type": "http", "url": f"{request.base_url}mcp"}
    if needs_token:
        server["headers"] = {"Authorization": "Bearer ${ARDOR_TOKEN}"}
    note = "With this config an agent finds resources but cannot call them. It needs no install."
    return Snippet("Registry search", _format_client_config("ardor-registry", server), note)


def _format_client_config(name: str, server: Json) -> str:
    members = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in server.items())
    return f'{{"mcpServers": {{"{name}": {{\n  {",\n  ".join(members)}\n}}}}}}'
