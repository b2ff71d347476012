"""Parsing of artifacts: MCP server cards, A2A agent cards, skills and OpenAPI descriptions.

Each format is reduced to one `Artifact` model. Artifacts are untrusted, so a member of the wrong
type is ignored.
"""

import gzip
import io
import json
import re
import tarfile
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ardor.catalog import media
from ardor.catalog.entry import ArtifactPart
from ardor.catalog.normalization import MAX_VERSION_LENGTH
from ardor.catalog.openapi import OperationReader
from ardor.catalog.safe_yaml import parse_yaml
from ardor.catalog.serialization import (
    Json,
    get_distinct_texts,
    get_first_text,
    to_list,
    to_object,
    to_objects,
)
from ardor.catalog.tools import Tool, get_example_requests, read_a2a_skills, read_mcp_tools
from ardor.errors import InvalidArgument, get_paste_hint

_MCP_MEMBERS = frozenset({"remotes", "packages", "serverInfo", "tools", "transport"})
_A2A_MEMBERS = frozenset({"supportedInterfaces", "defaultInputModes", "preferredTransport"})

SKILL_FILE = "SKILL.md"
SKILL_ZIP = "application/agent-skills+zip"
SKILL_GZIP = "application/agent-skills+gzip"

MAX_PART_NAME_LENGTH = 200
MAX_PART_DESCRIPTION_LENGTH = 1_024
MAX_PART_EXAMPLES = 5
MAX_EXAMPLE_LENGTH = 300
MAX_UNPACKED_BYTES = 16 * 1024 * 1024
_MAX_REPAIRED_LENGTH = 32_000
# A key with a value on its line, and the more indented lines after it. `{{` starts a template.
_INLINE_MEMBER_PATTERN = re.compile(
    r"^(?P<indent> *)(?P<key>[\w-]+):[ \t]+(?P<value>(?!\{\{)\S.*(?:\n+(?P=indent)[ \t].*)*)",
    re.MULTILINE,
)
_FRONT_MATTER_PATTERN = re.compile(r"\s*(---[ \t]*\n.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


class Endpoint(NamedTuple):
    """The address of a resource. `url` is as published, and may contain `{variables}`."""

    url: str
    transport: str = ""
    """`streamable-http` or `sse` for MCP; `JSONRPC`, `HTTP+JSON` or `GRPC` for A2A."""


@dataclass(frozen=True, slots=True)
class Artifact:
    """The format-independent description of a resource."""

    type: str
    """The canonical media type."""
    name: str = ""
    title: str = ""
    description: str = ""
    version: str = ""
    tags: tuple[str, ...] = ()
    tools: tuple[Tool, ...] = ()
    examples: tuple[str, ...] = ()
    """The author's example requests, excluding those of individual parts."""
    endpoints: tuple[Endpoint, ...] = ()
    """In order of preference."""
    document: Json = field(default_factory=dict, repr=False)
    """The parsed artifact; for a skill, its front matter."""
    unresolved_references: tuple[str, ...] = ()
    """Each `$ref` in an OpenAPI operation whose target is in another file or is missing."""

    @property
    def parts(self) -> tuple[ArtifactPart, ...]:
        """The text of each tool."""
        return tuple(
            ArtifactPart(tool.name, get_first_text(tool.description), tool.examples)
            for tool in self.tools
        )


def build_endpoints(candidates: Iterable[tuple[Any, Any]]) -> tuple[Endpoint, ...]:
    """Return the distinct endpoints among the (URL, transport) pairs in `candidates`."""
    endpoints = (
        Endpoint(get_first_text(url), get_first_text(transport))
        for url, transport in candidates
        if isinstance(url, str)
    )
    return tuple(dict.fromkeys(endpoint for endpoint in endpoints if endpoint.url))


def detect_media_type(document: Json) -> str | None:
    """Infer the media type from the members of `document`. Return None if it is unknown."""
    schema = get_first_text(document.get("$schema"))
    if get_first_text(document.get("openapi"), document.get("swagger")) and "info" in document:
        return media.OPENAPI
    if "modelcontextprotocol" in schema:
        return media.MCP
    if document.keys() & _A2A_MEMBERS or document.keys() >= {"name", "skills", "url"}:
        return media.A2A
    if document.keys() & _MCP_MEMBERS and document.keys() & {"name", "serverInfo"}:
        return media.MCP
    # A minimal server card. A scoped npm package looks the same, except for the leading @.
    owner, slash, _ = get_first_text(document.get("name")).partition("/")
    if slash and "." in owner and owner[0] != "@" and document.keys() >= {"version", "description"}:
        return media.MCP
    return None


def read_mcp_card(card: Json) -> Artifact:
    """Read an MCP server card, a `server.json`, or a legacy card with `serverInfo`."""
    members = {**card, **to_object(card.get("serverInfo"))}
    transport = to_object(card.get("transport"))
    remotes = [
        (remote.get("url"), remote.get("type")) for remote in to_objects(card.get("remotes"))
    ]
    default_remote = (
        transport.get("url") or transport.get("endpoint") or card.get("url"),
        get_first_text(transport.get("type"), card.get("transport"), "streamable-http"),
    )
    return Artifact(
        media.MCP,
        name=get_first_text(members.get("name")),
        title=get_first_text(members.get("title")),
        description=get_first_text(members.get("description")),
        version=get_first_text(members.get("version")),
        tags=get_distinct_texts(to_list(card.get("tags"))),
        tools=read_mcp_tools(card.get("tools")),
        examples=get_example_requests(card.get("examples")),
        endpoints=build_endpoints(remotes or [default_remote]),
        document=card,
    )


def read_a2a_card(card: Json) -> Artifact:
    """Read an A2A 1.0 or 0.3 agent card."""
    skills = to_objects(card.get("skills"))
    supported, additional = (
        to_objects(card.get(f"{prefix}Interfaces")) for prefix in ("supported", "additional")
    )
    interfaces = [
        *((item.get("url"), item.get("protocolBinding")) for item in supported),
        (card.get("url"), get_first_text(card.get("preferredTransport"), "JSONRPC")),
        *((item.get("url"), item.get("transport")) for item in additional),
    ]
    return Artifact(
        media.A2A,
        name=get_first_text(card.get("name")),
        description=get_first_text(card.get("description")),
        version=get_first_text(card.get("version")),
        tags=get_distinct_texts(tag for skill in skills for tag in to_list(skill.get("tags"))),
        tools=read_a2a_skills(skills),
        endpoints=build_endpoints(interfaces),
        document=card,
    )


def read_skill_front_matter(front_matter: Json) -> Artifact:
    """Read the front matter of a `SKILL.md`."""
    members = {**to_object(front_matter.get("metadata")), **front_matter}
    return Artifact(
        media.SKILL,
        name=get_first_text(members.get("name")),
        description=get_first_text(members.get("description")),
        version=get_first_text(members.get("version")),
        tags=get_distinct_texts(to_list(members.get("tags"))),
        examples=get_example_requests(members.get("examples")),
        document=front_matter,
    )


def read_openapi(api: Json) -> Artifact:
    """Read an OpenAPI 3 or Swagger 2 description."""
    info = to_object(api.get("info"))
    servers = [server.get("url") for server in to_objects(api.get("servers"))]
    if host := get_first_text(api.get("host")):
        scheme = "http" if api.get("schemes") == ["http"] else "https"
        servers.append(f"{scheme}://{host}{get_first_text(api.get('basePath'))}")
    reader = OperationReader(api)
    tools = reader.read_tools()
    return Artifact(
        media.OPENAPI,
        name=get_first_text(info.get("title")),
        description=get_first_text(info.get("description"), info.get("summary")),
        version=get_first_text(info.get("version")),
        tags=get_distinct_texts(tag.get("name") for tag in to_objects(api.get("tags"))),
        tools=tools,
        endpoints=build_endpoints((server, "") for server in servers),
        document=api,
        unresolved_references=tuple(reader.unresolved_references),
    )


_READERS = {
    media.MCP: read_mcp_card,
    media.A2A: read_a2a_card,
    media.OPENAPI: read_openapi,
    "application/vnd.oai.openapi": read_openapi,
    "application/vnd.oai.openapi+yaml": read_openapi,
    "application/openapi+yaml": read_openapi,
    **dict.fromkeys(media.SKILL_PACKAGINGS, read_skill_front_matter),
}


class UnrecognizedArtifactError(InvalidArgument):
    """The document parses, but is not in a supported artifact format."""

    def __init__(self) -> None:
        super().__init__(
            "the document is not an MCP server card, a server.json, an A2A agent card, "
            "a SKILL.md with front matter or an OpenAPI description"
        )


def is_readable_type(type: str) -> bool:
    """Return True if `read_artifact` supports the media type `type`."""
    return media.canonicalize_type(type) in _READERS


def read_artifact(content: bytes | Json, type: str | None = None) -> Artifact:
    """Read `content`, raw or parsed, as the media type `type`, which is detected if omitted.

    Raises only `InvalidArgument`, whatever the content.
    """
    media_type = media.canonicalize_type(type) if type else None
    if media_type and media_type not in _READERS:
        raise InvalidArgument(f"there is no reader for artifacts of type {media_type}")
    document, packaging = (
        parse_artifact_content(content, media_type)
        if isinstance(content, bytes)
        else (content, None)
    )
    if not isinstance(document, dict):
        raise UnrecognizedArtifactError
    media_type = media_type or packaging or detect_media_type(document)
    if not media_type:
        raise UnrecognizedArtifactError
    artifact = _READERS[media_type](document)
    return replace(artifact, type=media_type) if media_type in media.SKILL_PACKAGINGS else artifact


class ArtifactSummary(NamedTuple):
    """What a registry stores of an artifact."""

    parts: tuple[ArtifactPart, ...] = ()
    version: str = ""
    tools: tuple[Tool, ...] = ()
    """The tools that the last of `parts` describe."""


def extract_parts(entry: Json, content: bytes | None = None) -> tuple[ArtifactPart, ...]:
    """Return the `parts` of `summarize_artifact`."""
    return summarize_artifact(entry, content).parts


def summarize_artifact(entry: Json, content: bytes | None = None) -> ArtifactSummary:
    """Return the version and the tools, skills or operations of the artifact of `entry`.

    `content` is the fetched artifact, unless it is inline. Parts are truncated to the limits, and
    a summary part comes first if the artifact has text that `entry` lacks. An unreadable artifact
    has an empty summary.
    """
    data = entry.get("data", content)
    artifact_data = data.encode(errors="replace") if isinstance(data, str) else data
    if not artifact_data:
        return ArtifactSummary()
    media_type = get_first_text(entry.get("type"))
    try:
        artifact = read_artifact(
            artifact_data, media_type if is_readable_type(media_type) else None
        )
    except InvalidArgument:
        return ArtifactSummary()
    parts = artifact.parts
    if artifact.examples or artifact.description not in get_first_text(entry.get("description")):
        name = artifact.title or artifact.name or get_first_text(entry.get("displayName"))
        parts = (ArtifactPart(name, artifact.description, artifact.examples), *parts)
    version = artifact.version
    is_valid_version = len(version) <= MAX_VERSION_LENGTH and version.isprintable()
    return ArtifactSummary(
        tuple(map(_truncate_part, parts)), version if is_valid_version else "", artifact.tools
    )


def _truncate_part(part: ArtifactPart) -> ArtifactPart:
    examples = tuple(example[:MAX_EXAMPLE_LENGTH] for example in part.examples[:MAX_PART_EXAMPLES])
    return ArtifactPart(
        part.name[:MAX_PART_NAME_LENGTH], part.description[:MAX_PART_DESCRIPTION_LENGTH], examples
    )


def parse_artifact_content(content: bytes, media_type: str | None) -> tuple[Any, str | None]:
    """Return the parsed document, and the media type if the packaging determines it.

    Raises `InvalidArgument` if `content` is not JSON, YAML or a skill.
    """
    if packaging := {b"PK": SKILL_ZIP, b"\x1f\x8b": SKILL_GZIP}.get(content[:2]):
        return _parse_front_matter(decode_text(_extract_skill_file(content, packaging))), packaging
    text = decode_text(content)
    if not text.strip():
        raise InvalidArgument("the document is empty")
    if text.lstrip().startswith(("```", "//", "/*")):
        raise InvalidArgument("the document begins with a code fence or a comment; remove it")
    if text.lstrip().startswith(("{", "[")):
        return _parse_json(text), None
    if media_type in media.SKILL_PACKAGINGS:
        return _parse_front_matter(text), None
    if not media_type and _FRONT_MATTER_PATTERN.match(text):
        front_matter = _parse_front_matter(text)
        if isinstance(front_matter, dict) and front_matter.keys() >= {"name", "description"}:
            return front_matter, media.SKILL
        return front_matter, None
    return parse_yaml(text), None


def decode_text(content: bytes) -> str:
    """Decode `content`, dropping a byte-order mark and normalizing line endings.

    Raises `InvalidArgument` if it is not valid Unicode.
    """
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise InvalidArgument("the document is not UTF-8 text; save it as UTF-8") from None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at").lower() + get_paste_hint(text, error.lineno)
        raise InvalidArgument(f"the JSON is malformed at {position}: {cause}") from None
    except RecursionError, ValueError:
        raise InvalidArgument(
            "the JSON nests too deeply, or has a number with too many digits"
        ) from None


def _parse_front_matter(text: str) -> Any:
    match = _FRONT_MATTER_PATTERN.match(text)
    if not match:
        raise InvalidArgument(
            "the skill has no front matter; put its name and description between lines of ---"
        )
    front_matter = text[: match.end(1)]
    try:
        return parse_yaml(front_matter)
    except InvalidArgument:
        if len(front_matter) > _MAX_REPAIRED_LENGTH:
            raise
    return parse_yaml(_INLINE_MEMBER_PATTERN.sub(_quote_invalid_value, front_matter))


def _quote_invalid_value(member: re.Match[str]) -> str:
    """Quote a value that YAML rejects and agents read as text, such as `Use when: asked`."""
    try:
        parse_yaml(member[0])
    except InvalidArgument:
        text = json.dumps(" ".join(member["value"].split()), ensure_ascii=False)
        return f"{member['indent']}{member['key']}: {text}" + "\n" * member[0].count("\n")
    return member[0]


def _extract_skill_file(archive: bytes, packaging: str) -> bytes:
    """Return the `SKILL.md` at the root of `archive`, without writing to disk."""
    try:
        if packaging == SKILL_ZIP:
            with (
                zipfile.ZipFile(io.BytesIO(archive)) as zip_file,
                zip_file.open(SKILL_FILE) as file,
            ):
                # Only the stored and deflate methods bound the size of a partial read.
                if zip_file.getinfo(SKILL_FILE).compress_type <= zipfile.ZIP_DEFLATED:
                    return file.read(MAX_UNPACKED_BYTES)
        else:
            tar_stream = io.BytesIO(
                gzip.GzipFile(fileobj=io.BytesIO(archive)).read(MAX_UNPACKED_BYTES)
            )
            with tarfile.open(fileobj=tar_stream, mode="r:") as tar:
                for member in tar:
                    is_skill = member.name.removeprefix("./") == SKILL_FILE and member.isfile()
                    if is_skill and (member_file := tar.extractfile(member)):
                        return member_file.read(MAX_UNPACKED_BYTES)
    except Exception:  # these modules raise many exception types for a corrupt archive
        pass
    raise InvalidArgument(f"the archive has no readable {SKILL_FILE} at its root")
