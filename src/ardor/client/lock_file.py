"""Pins resources in `ardor.lock`, and checks the pins against the registry."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec
from msgspec import field
from msgspec.structs import replace

from ardor.catalog.attachments import is_digest_url
from ardor.catalog.serialization import Json, to_object
from ardor.client.api import AsyncClient
from ardor.client.client_config import McpClient
from ardor.client.files import read_json_object, write_json_object
from ardor.client.gate import AsyncGate, RevocationSubject, check_revocation
from ardor.client.pin_contents import format_names, iter_content_changes, summarize_artifact
from ardor.client.resource import GateRefusal, Report
from ardor.client.responses import Result, select_entry
from ardor.errors import InvalidArgument, NotFound, format_truncated

MAX_CONCURRENT_CHECKS = 8


class InstalledServer(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A server in an MCP client's file, and the user's choices for it. It holds no secret."""

    path: str = field(name="path")
    """The client's file, as `LockFile.format_path` returns it."""
    client: McpClient = field(name="client")
    name: str = field(name="name")
    package: bool = field(name="package", default=False)
    values: dict[str, str | None] = field(name="values", default={})
    """The value of each variable that the user set, or None for a placeholder."""
    allowed_arguments: tuple[str, ...] = field(name="allowedArguments", default=())
    table: Json = field(name="table", default={})
    """What Ardor wrote, which distinguishes the user's later edits."""


class Pin(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The approved state of one resource, as stored in the lock file."""

    version: str = field(name="version", default="")
    digest: str = field(name="digest")
    type: str = field(name="type")
    url: str = field(name="url", default="")
    auth: str = field(name="auth", default="")
    scopes: tuple[str, ...] = field(name="scopes", default=())
    keys: tuple[str, ...] = field(name="keys", default=())
    """The publisher's keys that signed it, empty if it was unsigned."""
    attestations: tuple[str, ...] = field(name="attestations", default=())
    """The attestation types whose issuer was verified."""
    tools: dict[str, str] = field(name="tools", default={})
    """The digest of each tool in the artifact or, if it lists none, at the first connection."""
    contents: dict[str, dict[str, str]] = field(name="contents", default={})
    """The artifact's `Contents`, from which a change is described."""
    servers: tuple[InstalledServer, ...] = field(name="servers", default=())
    skills: tuple[str, ...] = field(name="skills", default=())
    """The directories that hold the skill, as `LockFile.format_path` returns them."""

    @classmethod
    def from_report(cls, report: Report) -> Self:
        url = report.entry.get("url", "")
        tools, contents = summarize_artifact(report)
        return cls(
            version=report.version,
            digest=report.digest,
            type=report.type,
            url="" if url.startswith("data:") or is_digest_url(url) else url,
            auth=report.auth,
            scopes=tuple(sorted(report.scopes)),
            keys=report.verdict.keys if report.verdict.signature == "valid" else (),
            attestations=tuple(report.entry["ardor"].get("attestations", ())),
            tools=tools,
            contents=contents,
        )

    def iter_changes(self, current: Pin) -> Iterator[str]:
        """Yield each change in `current` that requires approval.

        A rotated key or an added attestation does not.
        """
        if self.digest != current.digest:
            yield from self._iter_content_changes(current)
        # The path of an artifact often holds its version or digest.
        has_same_origin = self.url.split("/")[:3] == current.url.split("/")[:3]
        is_url_implied = self.digest != current.digest and has_same_origin
        for name in ("version", "type", "url", "auth"):
            old_value, new_value = getattr(self, name), getattr(current, name)
            if old_value != new_value and not (name == "url" and is_url_implied):
                yield f"its {name} changed from {old_value!r} to {new_value!r}"
        if added_scopes := sorted(set(current.scopes) - set(self.scopes)):
            yield f"it requests more scopes: {' '.join(added_scopes)}"
        if self.keys and not current.keys:
            yield "it is no longer signed"
        if lost_attestations := sorted(set(self.attestations) - set(current.attestations)):
            types = ", ".join(lost_attestations)
            yield f"an attestation has expired or is no longer verified: {types}"

    def _iter_content_changes(self, current: Pin) -> Iterator[str]:
        yield "its digest changed"
        if self.contents:
            changed_tools = (
                name for name, digest in current.tools.items() if self.tools.get(name) != digest
            )
            yield from iter_content_changes(self.contents, current.contents, changed_tools)
            return
        for kind in ("tool", "endpoint", "package", "file"):
            if names := format_names(current.contents.get(kind, ())):
                yield f"the pin did not record its {kind}s, which are now: {names}"


class _LockDocument(msgspec.Struct):
    lock_version: Literal[1] = field(name="lockVersion")
    resources: dict[str, Pin] = field(name="resources")


class LockFile:
    """A snapshot of the lock file at `path`. Raises `InvalidArgument` if the file is invalid."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._document = read_json_object(path) or {"lockVersion": 1, "resources": {}}
        try:
            self.pins = msgspec.convert(self._document, _LockDocument).resources
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"{path} is not a lock file of this version: {error}") from None

    def save_pin(self, identifier: str, pin: Pin) -> None:
        """Write `pin` for `identifier`, keeping the rest of the file."""
        server_keys = {(server.path, server.name) for server in pin.servers}
        for other_identifier, other in self.pins.items():  # `pin` may have replaced their files.
            servers = tuple(
                server for server in other.servers if (server.path, server.name) not in server_keys
            )
            skills = tuple(path for path in other.skills if path not in pin.skills)
            if (servers, skills) != (other.servers, other.skills):
                self._set_pin(other_identifier, replace(other, servers=servers, skills=skills))
        self._set_pin(identifier, pin)
        self._write_document()

    def remove_pin(self, identifier: str) -> None:
        """Remove the pin for `identifier`, if there is one, keeping the rest of the file."""
        self.pins.pop(identifier, None)
        self._document["resources"].pop(identifier, None)
        self._write_document()

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the lock file or to `~` if it is under either, or absolute."""
        path = Path(os.path.abspath(path))  # noqa: PTH100 (symlinks must not be resolved)
        for directory, prefix in ((self.path.parent.resolve(), "./"), (Path.home(), "~/")):
            if path.is_relative_to(directory):
                return prefix + path.relative_to(directory).as_posix()
        return path.as_posix()

    def parse_path(self, text: str) -> Path:
        """Return the path for which `format_path` returned `text`."""
        if not text.isprintable():
            raise InvalidArgument(f"{self.path} has the invalid path {format_truncated(text)}")
        return Path.home() / text[2:] if text.startswith("~/") else self.path.parent / text

    def is_project_path(self, path: Path) -> bool:
        """Return whether `path` resolves under the lock file's directory, and not into `.git`."""
        path, directory = path.resolve(), self.path.parent.resolve()
        return path.is_relative_to(directory) and ".git" not in map(str.lower, path.parts)

    def _set_pin(self, identifier: str, pin: Pin) -> None:
        self.pins[identifier] = pin
        self._document["resources"][identifier] = msgspec.to_builtins(pin)

    def _write_document(self) -> None:
        self._document["resources"] = dict(sorted(self._document["resources"].items()))
        write_json_object(self.path, self._document)


class PinStatus(NamedTuple):
    """The result of checking one pin."""

    violations: list[str]
    report: Report | None = None
    """The resource as it is published now, if it passed the gate."""
    is_revoked: bool = False
    is_incomplete: bool = False
    """True if a check could not be completed, and none failed."""


async def check_pins(gate: AsyncGate, pins: Mapping[str, Pin]) -> dict[str, PinStatus]:
    """Return the status of each pin, by identifier."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_CHECKS)

    async def check_identifier(identifier: str) -> PinStatus:
        async with semaphore:
            return await check_pin(gate, identifier, pins[identifier])

    return dict(zip(pins, await asyncio.gather(*map(check_identifier, pins)), strict=True))


async def look_up_pinned_entry(registry: AsyncClient, identifier: str, pin: Pin) -> Json:
    """Return the entry that `pin` refers to, or raise `NotFound`.

    A pin without a version refers to an entry without one, preferably that with its digest. The
    latest version is the fallback, so that the caller can describe the change.
    """

    def has_other_digest(entry: Json) -> bool:
        return to_object(entry.get("ardor")).get("artifactDigest") not in (None, pin.digest)

    latest = await registry.lookup(identifier, pin.version)
    if pin.version or not (latest.get("version") or has_other_digest(latest)):
        return latest
    entries = [item for item in await registry.list_versions(identifier) if not item.get("version")]
    matches = [entry for entry in entries if not has_other_digest(entry)]
    return select_entry(matches or entries or [latest], identifier, None)


async def check_pin(gate: AsyncGate, identifier: str, pin: Pin) -> PinStatus:
    """Compare the resource `identifier`, at the pinned version, with `pin`."""
    # A revoked resource cannot be looked up, so check revocation first to get the reason.
    subject = RevocationSubject(identifier, pin.version, [pin.digest], pin.keys)
    revocation = await check_revocation(gate.client, subject)
    if revocation.is_blocking:
        is_revoked = revocation.outcome == "failed"
        return PinStatus([revocation.detail], is_revoked=is_revoked, is_incomplete=not is_revoked)
    try:
        entry = await look_up_pinned_entry(gate.client, identifier, pin)
        report = await gate.inspect(Result(entry, gate.client.url))
    except NotFound:
        return PinStatus(
            ["the registry no longer serves it: it has changed, expired or been withdrawn"]
        )
    except GateRefusal as refusal:
        return PinStatus(
            [f"{check.name}: {check.detail}" for check in refusal.checks],
            is_incomplete=all(check.outcome == "incomplete" for check in refusal.checks),
        )
    return PinStatus(list(pin.iter_changes(Pin.from_report(report))), report)
