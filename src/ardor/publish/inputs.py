"""Reads artifacts from files and directories, and prepares them for publishing.

Cards and API descriptions become redacted JSON. A skill with supporting files becomes a zip.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ardor.catalog import media
from ardor.catalog.artifacts import (
    SKILL_FILE,
    Artifact,
    UnrecognizedArtifactError,
    read_artifact,
)
from ardor.catalog.serialization import Json, encode_json, get_object
from ardor.catalog.skill_directory import pack_skill
from ardor.config import Limits
from ardor.errors import InvalidArgument
from ardor.publish.input_search import (
    MEDIA_TYPES_BY_FILE_NAME,
    InputSearch,
    has_artifact_name,
    is_bundle_manifest,
    is_server_card,
    resembles_artifact,
)
from ardor.publish.project import PROJECT_FILE, ResourceConfig
from ardor.publish.redaction import redact_secrets

_EXCLUDE_HINT = (
    f"Fix the file, or skip it with `ardor init --exclude PATTERN` or `exclude` in {PROJECT_FILE}."
)


class NoInputsError(InvalidArgument):
    """A directory contains no artifact."""


@dataclass(frozen=True, slots=True)
class BuildInput:
    """An artifact that is ready to publish, with its project file settings."""

    resource: ResourceConfig
    artifact: Artifact
    content: bytes
    """The bytes to publish."""
    was_redacted: bool = False
    omitted_files: tuple[str, ...] = ()
    """Paths in a skill's directory that are not published with it."""
    origin: str = ""
    """The URL, or the file and position, of an input that is not a whole file."""
    artifact_url: str = ""
    """Where the artifact is already published. If set, `content` is empty."""

    @property
    def source(self) -> str:
        """The path or URL that identifies this input in messages."""
        resource = self.resource
        return str(
            self.origin or resource.path or resource.endpoint or get_public_url(resource.mcp)
        )

    @property
    def version(self) -> str:
        return self.resource.version or self.artifact.version


def read_inputs(
    paths: Iterable[Path],
    resources: Iterable[ResourceConfig],
    limits: Limits,
    *,
    exclude: Iterable[str] = (),
    output_directory: Path | None = None,
    report_skipped: Callable[[str], None] | None = None,
    is_verbatim: bool = False,
) -> list[BuildInput]:
    """Read each artifact at or under `paths` once, with its settings from `resources`.

    Directory searches and skills skip `output_directory` and the glob patterns in `exclude`. Raises
    `InvalidArgument` for an unreadable artifact and `NoInputsError` for a directory with none.
    `report_skipped`, if given, receives a message for each hidden directory of skills and, in place
    of an error, for each unreadable file that only resembles an artifact. `is_verbatim` is passed
    to `pack_skill`.
    """
    resources_by_file, patterns = _index_resources_by_file(resources), list(exclude)

    def read_file(file: Path, search: InputSearch) -> BuildInput:
        resource = resources_by_file.get(file.resolve()) or ResourceConfig.model_construct(
            path=file
        )
        return _read_input(resource, file, limits, search, is_verbatim)

    inputs_by_file: dict[Path, BuildInput] = {}
    for path in paths:
        search = InputSearch(path if path.is_dir() else path.parent, patterns, output_directory)
        if path.is_dir():
            inputs = _read_directory(path, search, read_file, report_skipped)
        else:
            inputs = {path: read_file(path, search)}
        inputs_by_file |= {file.resolve(): item for file, item in inputs.items()}
    return list(inputs_by_file.values())


def get_input_file(path: Path) -> Path:
    """Return `path`, or its `SKILL.md` if it is a directory. Raises `InvalidArgument` if absent."""
    file = path / SKILL_FILE if path.is_dir() else path
    if not file.is_file():
        raise InvalidArgument(f"the resource {path} is neither a file nor a skill directory")
    return file


def create_document_input(resource: ResourceConfig, document: Json, media_type: str) -> BuildInput:
    """Redact and encode a card or API description. Raises `InvalidArgument` if that fails."""
    try:
        document = _apply_version(document, media_type, resource.version)
        redacted = redact_secrets(document, media_type)
        content = encode_json(redacted)
    except ValueError, RecursionError:
        message = "the document nests too deeply, or contains NaN, Infinity or a lone surrogate"
        raise InvalidArgument(message) from None
    return BuildInput(resource, read_artifact(redacted, media_type), content, redacted != document)


def _apply_version(document: Json, media_type: str, version: str | None) -> Json:
    """Return `document` with `version`, because an entry's version must equal its artifact's."""
    member = next((name for name in ("info", "serverInfo") if get_object(document, name)), None)
    if not version or read_artifact(document, media_type).version in ("", version):
        return document
    if document.get("signatures"):
        raise InvalidArgument(f"`version` ({version}) differs from that of the signed card")
    if member and "version" in document[member]:
        return document | {member: document[member] | {"version": version}}
    return document | {"version": version}


def get_public_url(url: str | None) -> str:
    """Return `url` without its userinfo, query and fragment, which may contain a credential."""
    return re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", url or "")


def _index_resources_by_file(resources: Iterable[ResourceConfig]) -> dict[Path, ResourceConfig]:
    resources_by_file: dict[Path, ResourceConfig] = {}
    for resource in resources:
        if resource.path:
            file = get_input_file(resource.path).resolve()
            if resources_by_file.setdefault(file, resource) is not resource:
                raise InvalidArgument(f"two resources have the path {resource.path}; remove one")
    return resources_by_file


def _read_directory(
    directory: Path,
    search: InputSearch,
    read_file: Callable[[Path, InputSearch], BuildInput],
    report_skipped: Callable[[str], None] | None,
) -> dict[Path, BuildInput]:
    inputs = {}
    for file in search.iter_candidates(directory):
        try:
            item = read_file(file, search)
        except InvalidArgument as error:
            is_unrecognized = isinstance(error.__cause__, UnrecognizedArtifactError)
            if not has_artifact_name(file) and (is_unrecognized or not resembles_artifact(file)):
                continue
            if has_artifact_name(file) or not report_skipped:
                raise InvalidArgument(f"{error}\n{_EXCLUDE_HINT}") from None
            report_skipped(str(error))
        else:
            if (
                item.artifact.type != media.MCP
                or has_artifact_name(file)
                or is_server_card(item.artifact)
            ):
                inputs[file] = item
    hints = [
        f"the hidden directory {path} was skipped; pass it as a PATH to include its skills"
        for path in search.hidden_skill_directories
    ]
    if report_skipped:
        for hint in hints:
            report_skipped(hint)
    if not inputs:
        message = f"{directory} contains no card, SKILL.md or OpenAPI description"
        raise NoInputsError("\n".join([message, *([] if report_skipped else hints)]))
    return _omit_redundant_bundles(inputs)


def _omit_redundant_bundles(inputs: dict[Path, BuildInput]) -> dict[Path, BuildInput]:
    """Omit each MCP bundle manifest that has a server card in its directory or a parent."""
    card_directories = {
        file.parent
        for file, item in inputs.items()
        if item.artifact.type == media.MCP and not is_bundle_manifest(item.artifact)
    }
    return {
        file: item
        for file, item in inputs.items()
        if not is_bundle_manifest(item.artifact) or card_directories.isdisjoint(file.parents)
    }


def _read_input(
    resource: ResourceConfig, path: Path, limits: Limits, search: InputSearch, is_verbatim: bool
) -> BuildInput:
    try:
        if path.stat().st_size > limits.artifact_bytes:
            raise InvalidArgument(
                f"the file exceeds limits.artifact_bytes ({limits.artifact_bytes:,})"
            )
        content = path.read_bytes()
        artifact = read_artifact(content, MEDIA_TYPES_BY_FILE_NAME.get(path.name.lower()))
        if not artifact.name and not resource.name:
            raise InvalidArgument("the artifact has no name; set `name`, or `info.title` in an API")
        if artifact.type == media.SKILL:
            return _create_skill_input(resource, path, limits, search, is_verbatim)
        if artifact.type in media.SKILL_PACKAGINGS:
            return BuildInput(resource, artifact, content)
        return create_document_input(resource, artifact.document, artifact.type)
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot build {path}: {error}") from error


def _create_skill_input(
    resource: ResourceConfig,
    skill_file: Path,
    limits: Limits,
    search: InputSearch,
    is_verbatim: bool,
) -> BuildInput:
    """Pack a skill. An adjacent card with secrets is omitted, because packing does not redact."""
    secret_cards = [
        file
        for name, media_type in MEDIA_TYPES_BY_FILE_NAME.items()
        if media_type in (media.MCP, media.A2A)
        and (file := skill_file.with_name(name)).is_file()
        and not search.is_excluded(file)
        and _read_input(resource, file, limits, search, is_verbatim).was_redacted
    ]
    content, omitted_files = pack_skill(
        skill_file,
        limits,
        lambda path: path in secret_cards or search.is_excluded(path),
        is_verbatim=is_verbatim,
    )
    artifact = read_artifact(content, None if content.startswith(b"PK") else media.SKILL)
    return BuildInput(resource, artifact, content, bool(secret_cards), omitted_files)
