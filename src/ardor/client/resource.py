"""Verified resources, and the endpoints through which they are called."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, override
from urllib.parse import urljoin

from ardor.catalog import media
from ardor.catalog.artifacts import Artifact, Endpoint, is_readable_type, read_artifact
from ardor.catalog.entry import compute_digest
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import (
    Json,
    get_distinct_texts,
    get_first_text,
    to_list,
    to_object,
    to_objects,
)
from ardor.client.responses import Result
from ardor.client.skills import Skill, read_skill
from ardor.errors import FetchRefused, InvalidArgument, PermissionDenied, format_truncated
from ardor.net.addresses import DEFAULT_PORTS, check_url, filter_allowed_addresses, parse_url
from ardor.net.fetcher import Fetcher
from ardor.net.transport import GuardedDialer
from ardor.policy.facts import build_entry_facts
from ardor.trust.verdict import Check, Verdict

MCP_TRANSPORTS = ("streamable-http", "http", "sse")
A2A_TRANSPORTS = ("JSONRPC", "HTTP+JSON")

_URL_VARIABLE_PATTERN = re.compile(r"\{([^{}]*)\}")


class GateRefusal(PermissionDenied):
    """The resource or its `tool` may not be used. `checks` failed or could not be completed."""

    def __init__(self, identifier: str, checks: Iterable[Check], tool: str | None = None) -> None:
        self.identifier, self.checks = identifier, tuple(checks)
        reasons = "; ".join(f"{check.name}: {check.detail}" for check in self.checks)
        subject = "" if tool is None else f"the tool {format_truncated(tool)} of "
        super().__init__(f"{subject}{identifier} is refused. {reasons}")


@dataclass(frozen=True)
class Report:
    """A resource that passed its checks, but has not been approved for use."""

    result: Result
    entry: Json
    """The published entry in normal form, with an `ardor` member that the gate computed."""
    content: bytes = field(repr=False)
    """The verified bytes of the artifact. Inline data is its text, or else its canonical JSON."""
    verdict: Verdict
    checks: tuple[Check, ...]
    confirmations: tuple[str, ...] = ()
    """The reasons why its use requires confirmation."""

    @property
    def identifier(self) -> str:
        return parse_identifier(self.entry["identifier"]).key

    @property
    def publisher(self) -> str:
        return parse_identifier(self.entry["identifier"]).publisher

    @property
    def version(self) -> str:
        return str(self.entry.get("version", ""))

    @property
    def type(self) -> str:
        return media.canonicalize_type(self.entry["type"])

    @property
    def digest(self) -> str:
        """The artifact's digest. For inline data, it is that of the canonical JSON."""
        return self.verdict.artifact_digest or compute_digest(self.content)

    @property
    def authority(self) -> str:
        return str(self.entry["ardor"]["authority"])

    @property
    def auth(self) -> str:
        """The type of credential that the resource requires."""
        return str(self._facts["auth"])

    @property
    def scopes(self) -> frozenset[str]:
        """The scopes that the resource requests. A grant with any other scope is refused."""
        return frozenset(self._facts["scopes"])

    @property
    def cost(self) -> float | str:
        """The cost of one use: 0 if none is stated, and a string if it is not numeric."""
        cost: float | str = self._facts["cost"]
        return cost

    @cached_property
    def artifact(self) -> Artifact:
        """The card, skill or API description, read from `content`."""
        return read_artifact(self.content, self.type)

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        """The endpoints in the artifact. Their addresses have not been checked."""
        return self.artifact.endpoints if is_readable_type(self.type) else ()

    @property
    def access(self) -> list[str]:
        """Display lines that describe the access that the entry and its artifact request."""
        access = {
            "auth": self.auth,
            "scopes": " ".join(sorted(self.scopes)),
            "data": self._facts["dataClassification"],
            "region": self._facts["region"],
            "cost": self.cost,
        }
        try:
            access |= (
                _describe_requested_access(self.artifact) if is_readable_type(self.type) else {}
            )
        except InvalidArgument as error:
            access["unknown"] = f"the artifact cannot be read: {error}"
        return [f"{name}: {value}" for name, value in access.items() if value]

    @cached_property
    def _facts(self) -> Json:
        facts: Json = build_entry_facts(self.entry)["entry"]
        return facts


@dataclass(frozen=True)
class Resource(Report):
    """A resource that passed the gate."""

    def document(self) -> Json:
        """Return the verified OpenAPI description, workflow or card, parsed from JSON or YAML."""
        # The OpenAPI reader accepts a document of any shape.
        return read_artifact(self.content, media.OPENAPI).document

    def skill(self) -> Skill:
        """Return the verified skill. Raises `InvalidArgument` if this is not a valid skill."""
        if self.type not in media.SKILL_PACKAGINGS:
            raise InvalidArgument(f"{self.identifier} is not a skill, but {self.type}")
        return read_skill(self.content)


def _describe_requested_access(artifact: Artifact) -> dict[str, str]:
    document = artifact.document

    def iter_input_names(list_name: str, member: str) -> Iterator[str]:
        for item in to_objects(document.get(list_name)):
            for variable in to_objects(item.get(member)):
                yield get_first_text(variable.get("name"))

    schemes = {**to_object(document.get("components")), **document}.get("securitySchemes")
    values_by_label = {
        "endpoints": [endpoint.url for endpoint in artifact.endpoints],
        "packages": [
            get_first_text(package.get("identifier"))
            for package in to_objects(document.get("packages"))
        ],
        "headers": iter_input_names("remotes", "headers"),
        "environment": iter_input_names("packages", "environmentVariables"),
        "security schemes": to_object(schemes),
        "allowed tools": to_list(document.get("allowed-tools")),
    }
    return {name: ", ".join(get_distinct_texts(values)) for name, values in values_by_label.items()}


class Command(NamedTuple):
    """A command line that launches a package on this machine."""

    command: str
    args: tuple[str, ...]

    @override
    def __str__(self) -> str:
        return shlex.join((self.command, *self.args))


def select_endpoint(report: Report, transports: Collection[str]) -> Endpoint | None:
    """Return the first endpoint that uses one of `transports`, with SSE as the last choice.

    Each `{variable}` is replaced by its default. An endpoint that lacks one is skipped.
    Raises `InvalidArgument` or `FetchRefused` if its URL is invalid.
    """
    for template, transport in sorted(report.endpoints, key=lambda item: item.transport == "sse"):
        url = _apply_url_defaults(template, report.artifact.document)
        if transport in transports and "{" not in url:
            try:
                url = urljoin(report.entry.get("url", ""), url)
            except ValueError:
                raise InvalidArgument(
                    f"the endpoint {format_truncated(url)} is not a URL"
                ) from None
            parse_url(url)
            return Endpoint(url, transport)
    return None


def _apply_url_defaults(url: str, document: Json) -> str:
    """Return `url` with the variable values that its MCP remote or OpenAPI server declares."""
    servers = (*to_objects(document.get("remotes")), *to_objects(document.get("servers")))
    server = next((item for item in servers if get_first_text(item.get("url")) == url), {})

    def replace_variable(match: re.Match[str]) -> str:
        variable = to_object(to_object(server.get("variables")).get(match[1]))
        value = variable.get("value", variable.get("default"))
        return str(value) if isinstance(value, str | int) else match[0]

    return _URL_VARIABLE_PATTERN.sub(replace_variable, url)


async def validate_endpoint(url: str, fetcher: Fetcher) -> None:
    """Run the address check on `url`, which another program will connect to.

    Raises `FetchRefused` if it is not allowed, and `HostUnreachable` if it does not resolve.
    """
    parsed, settings = parse_url(url), fetcher.settings
    check_url(parsed, is_user_supplied=False)
    if "$" in url:
        raise FetchRefused(
            f"{format_truncated(url)} contains a $, which an MCP client would expand"
        )
    dialer = GuardedDialer(settings, fetcher.resolver, is_user_supplied=False)
    host, _ = dialer.get_route(
        parsed.raw_host.decode(), parsed.port or DEFAULT_PORTS[parsed.scheme]
    )
    filter_allowed_addresses(
        host, await fetcher.resolver.resolve_addresses(host), settings.allow_networks
    )
