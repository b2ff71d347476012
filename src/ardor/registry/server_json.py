"""Converts an MCP entry and its card to a `server.json` that is valid in schema 2025-12-11.

Only the schema's members are copied, so a card's tools and extensions are not served. A remote,
package or icon that violates the schema is omitted, and never costs the server its listing.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Literal, override
from urllib.parse import unquote, urljoin

import msgspec
from msgspec import Meta, Struct, field

from ardor.catalog.artifacts import Artifact
from ardor.catalog.identifier import Identifier, get_publisher_hosts, parse_identifier
from ardor.catalog.serialization import Json, get_first_text, to_objects
from ardor.client.card_inputs import list_named_inputs, normalize_members
from ardor.client.server_config import parse_transport
from ardor.policy.facts import build_entry_facts

SCHEMA_URL = "https://static.modelcontextprotocol.io/schemas/2025-12-11/server.schema.json"
FALLBACK_VERSION = "0.0.0"

_MAX_NAME_LENGTH, _MAX_TEXT_LENGTH, _MAX_VERSION_LENGTH = 200, 100, 255
_FALLBACK_NAMESPACE = "invalid.unknown"
_NAME_PATTERN = re.compile(r"[a-zA-Z0-9.-]+/[a-zA-Z0-9._-]+")
_URL_PATTERN = r"^https?://[^\s]+\Z"
_BEARER_HEADER = {
    "name": "Authorization",
    "value": "Bearer {token}",
    "variables": {"token": {"isRequired": True, "isSecret": True}},
}

_Url = Annotated[str, Meta(pattern=_URL_PATTERN)]


class _Object(Struct, rename="camel", omit_defaults=True):
    """Base class of the schema's objects."""


class _Input(_Object, kw_only=True):
    description: str | None = None
    format: Literal["string", "number", "boolean", "filepath"] | None = None
    is_required: bool | None = None
    is_secret: bool | None = None
    value: str | None = None
    default: str | None = None
    placeholder: str | None = None
    choices: list[str] | None = None

    def __post_init__(self) -> None:
        """Remove a literal secret, because the card may have been fetched with a credential."""
        if self.is_secret:
            self.default = None
            self.value = self.value if self.value and "{" in self.value else None


class _TemplateInput(_Input, kw_only=True):
    variables: dict[str, _Input] | None = None


class _KeyValueInput(_TemplateInput):
    name: str


class _Argument(_TemplateInput):
    type: Literal["named", "positional"]
    name: str | None = None
    value_hint: str | None = None
    is_repeated: bool | None = None

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.type == "named" and self.name is None:
            raise ValueError("a named argument has no name")
        if self.type == "positional" and self.value is None:
            self.value_hint = self.value_hint or self.name or "value"


class _Transport(_Object):
    type: Literal["stdio", "streamable-http", "sse"]
    url: _Url | None = None
    headers: list[_KeyValueInput] = []
    variables: dict[str, _Input] | None = None

    def __post_init__(self) -> None:
        if self.type != "stdio" and self.url is None:
            raise ValueError("an HTTP transport has no URL")


class _Package(_Object):
    # A client may pass the identifier of any other type, such as `command`, to its default runner.
    registry_type: Literal["npm", "pypi", "oci", "nuget", "mcpb", "cargo"]
    identifier: str
    transport: _Transport
    version: Annotated[str, Meta(min_length=1, max_length=_MAX_VERSION_LENGTH)] | None = None
    registry_base_url: _Url | None = None
    file_sha256: Annotated[str, Meta(pattern=r"^[a-f0-9]{64}\Z")] | None = None
    runtime_hint: str | None = None
    runtime_arguments: list[_Argument] = []
    package_arguments: list[_Argument] = []
    environment_variables: list[_KeyValueInput] = []

    def __post_init__(self) -> None:
        if self.version == "latest":
            self.version = None


class _Icon(_Object):
    src: Annotated[str, Meta(pattern=_URL_PATTERN, max_length=255)]
    mime_type: (
        Literal["image/png", "image/jpeg", "image/jpg", "image/svg+xml", "image/webp"] | None
    ) = None
    sizes: list[Annotated[str, Meta(pattern=r"^([0-9]+x[0-9]+|any)\Z")]] = []
    theme: Literal["light", "dark"] | None = None


class _Repository(_Object):
    url: _Url
    source: str
    id: str | None = None
    subfolder: str | None = None


class ServerJson(_Object):
    """An MCP server as the registry API describes it."""

    schema: str = field(name="$schema")
    name: str
    description: str
    version: str
    title: str | None = None
    website_url: str | None = None
    repository: _Repository | None = None
    icons: list[_Icon] = []
    remotes: list[_Transport] = []
    packages: list[_Package] = []


def build_server_json(entry: Json, card: Artifact) -> ServerJson:
    """Describe the served `entry`, whose text and version take precedence over those of `card`."""
    document, name = card.document, _select_name(entry, card)
    title = get_first_text(entry.get("displayName"), card.title, name)
    website_url = get_first_text(document.get("websiteUrl"))
    packages = map(_normalize_package, to_objects(document.get("packages")))
    return ServerJson(
        schema=SCHEMA_URL,
        name=name,
        description=_truncate_text(
            get_first_text(entry.get("description"), card.description, title)
        ),
        version=(entry.get("version") or card.version or FALLBACK_VERSION)[:_MAX_VERSION_LENGTH],
        title=_truncate_text(title),
        website_url=website_url if re.match(_URL_PATTERN, website_url) else None,
        repository=next(_convert_valid(_Repository, to_objects(document.get("repository"))), None),
        icons=[*_convert_valid(_Icon, to_objects(document.get("icons")))],
        remotes=[*_convert_valid(_Transport, _iter_remotes(entry, card))],
        packages=[*_convert_valid(_Package, packages)],
    )


def is_publisher_name(name: str, identifier: Identifier) -> bool:
    """Return True if the namespace of `name` is the publisher's reversed domain, or is under it."""
    namespace = name.partition("/")[0].lower()
    return f"{namespace}.".startswith(f"{_get_namespace(identifier)}.")


def _get_namespace(identifier: Identifier) -> str:
    """Return the reversed domain of the publisher, which is `io.github.NAME` for an account."""
    hosts = get_publisher_hosts(identifier)
    namespace = ".".join(reversed(hosts[-1].split("."))) if hosts else _FALLBACK_NAMESPACE
    return re.sub(r"[^a-z0-9.-]", "-", namespace)


def _select_name(entry: Json, card: Artifact) -> str:
    """Return the card's name, or else one in the publisher's namespace.

    Clients allow servers by name, so a crawled publisher cannot use another's namespace.
    """
    identifier = parse_identifier(entry["identifier"])
    is_valid = _NAME_PATTERN.fullmatch(card.name) and len(card.name) <= _MAX_NAME_LENGTH
    is_trusted = entry["ardor"]["authority"] in ("operator", "imported")
    if is_valid and (is_trusted or is_publisher_name(card.name, identifier)):
        return card.name
    segments = [segment for segment in identifier.name.split(":") if segment != "mcp"]
    local_name = re.sub(r"[^a-zA-Z0-9._-]+", "-", unquote("-".join(segments))) or "mcp"
    return f"{_get_namespace(identifier)[: _MAX_NAME_LENGTH // 2]}/{local_name}"[:_MAX_NAME_LENGTH]


def _iter_remotes(entry: Json, card: Artifact) -> Iterator[Json]:
    remotes = [*map(normalize_members, to_objects(card.document.get("remotes")))]
    for remote in remotes or [{"url": url, "type": name} for url, name in card.endpoints]:
        url = get_first_text(remote.get("url"))
        declared_type = get_first_text(remote.get("type"), remote.get("transportType"))
        transport = parse_transport(declared_type, url)
        if transport not in ("streamable-http", "sse"):
            continue
        if url.startswith("/"):
            with suppress(ValueError):
                url = urljoin(entry.get("url", ""), url)
        headers = list_named_inputs(remote.get("headers"))
        header_names = {get_first_text(header.get("name")).lower() for header in headers}
        auth = build_entry_facts(entry)["entry"]["auth"]
        if auth.lower() == "bearer" and "authorization" not in header_names:
            headers.append(_BEARER_HEADER)
        yield remote | {"type": transport, "url": url, "headers": headers}


def _normalize_package(package: Json) -> Json:
    """Return `package` with the member names and defaults of the current schema."""
    package = normalize_members(package)
    for name in ("runtimeArguments", "packageArguments"):
        if isinstance(package.get(name), list):
            package[name] = [*map(normalize_members, package[name])]
    package["environmentVariables"] = list_named_inputs(package.get("environmentVariables"))
    return {"transport": {"type": "stdio"}} | package


def _convert_valid[T](object_type: type[T], items: Iterable[Json]) -> Iterator[T]:
    """Yield each of `items` that is a valid `object_type`."""
    for item in items:
        with suppress(msgspec.ValidationError):
            yield msgspec.convert(item, object_type)


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 1]}…"
