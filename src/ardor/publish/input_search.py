"""Finds the files in a directory tree that may be artifacts."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from ardor.catalog import media
from ardor.catalog.artifacts import SKILL_FILE, Artifact
from ardor.catalog.serialization import get_first_text, to_objects
from ardor.catalog.skill_directory import STANDARD_DIRECTORIES
from ardor.publish.output import list_written_files

MEDIA_TYPES_BY_FILE_NAME = {
    "server.json": media.MCP,
    "server-card.json": media.MCP,
    "agent-card.json": media.A2A,
    "agent_card.json": media.A2A,
    "skill.md": media.SKILL,
    **{f"openapi.{extension}": media.OPENAPI for extension in ("json", "yaml", "yml")},
}

_IGNORED_DIRECTORY = re.compile(r"\.(?!well-known$).*|node_modules|venv|__pycache__|site-packages")
_IGNORED_JSON_FILE = re.compile(r"\..*|[tj]sconfig.*|(package(-lock)?|npm-shrinkwrap)\.json")
# Custom agents, commands and rules have the same front matter as a skill.
_PROMPT_FILE = re.compile(
    r"(?:agents|commands|prompts|instructions|rules|chatmodes)/(?!.*\.skill\.md).*"
    r"|.*\.(?:agent|prompt|instructions|chatmode)\.md"
)
_OPENAPI_VERSION = re.compile(rb"""^\W{0,5}(?:openapi|swagger)["']?:\s*["']?\d""", re.MULTILINE)
_ARTIFACT_MEMBER = re.compile(
    rb'"(?:remotes|registryType|serverInfo|supportedInterfaces|defaultInputModes)"\s*:'
    rb'|"(?:openapi|swagger)"\s*:\s*"\d|static\.modelcontextprotocol\.io'
)
_TEMPLATE_DELIMITER = re.compile(rb"\{\{|\{%|<%")
_BUNDLE_VERSION_MEMBERS = frozenset({"manifest_version", "dxt_version", "mcpb_version"})
_SAMPLE_BYTES = 1024 * 1024
_FRONT_MATTER_SEARCH_BYTES = 16


class InputSearch:
    """Searches `root`, skipping the glob patterns in `exclude` and the output of builds."""

    def __init__(self, root: Path, exclude: Iterable[str], output_directory: Path | None) -> None:
        self.hidden_skill_directories: list[Path] = []
        """Skipped directories such as `.agents/skills`, which often hold third parties' skills."""
        self._root = root
        self._patterns = [pattern.rstrip("/") for pattern in exclude]
        self._output_directory = output_directory and output_directory.resolve()
        self._built_files: set[Path] = set()
        self._add_built_files(root)

    def is_excluded(self, path: Path) -> bool:
        """Return True if `path`, which is under the root, is excluded or is a build's output."""
        names = (path.name, path.relative_to(self._root).as_posix())
        return (
            path in self._built_files
            or any(fnmatch(name, pattern) for name in names for pattern in self._patterns)
            or (path.is_dir() and path.resolve() == self._output_directory)
        )

    def iter_candidates(self, directory: Path) -> Iterator[Path]:
        """Yield the files under `directory` that may be artifacts."""
        self._add_built_files(directory)
        paths = [path for path in sorted(directory.iterdir()) if not self.is_excluded(path)]
        yield from (path for path in paths if not path.is_dir() and _is_candidate(path))
        is_skill = (directory / SKILL_FILE).is_file()
        for path in filter(Path.is_dir, paths):
            if _IGNORED_DIRECTORY.fullmatch(path.name):
                if any(path.glob(f"skills/*/{SKILL_FILE}")):
                    self.hidden_skill_directories.append(path / "skills")
            elif is_skill and path.name in STANDARD_DIRECTORIES:
                continue
            elif not path.is_symlink():
                yield from self.iter_candidates(path)
            else:  # follow a link only to skills, so that a cycle cannot occur
                files = (*path.glob(SKILL_FILE), *sorted(path.glob(f"*/{SKILL_FILE}")))
                yield from (file for file in files if not self.is_excluded(file.parent))

    def _add_built_files(self, directory: Path) -> None:
        self._built_files.update(directory / name for name in list_written_files(directory))


def has_artifact_name(file: Path) -> bool:
    return file.name.lower() in MEDIA_TYPES_BY_FILE_NAME


def resembles_artifact(file: Path) -> bool:
    """Return True if the unreadable `file` is a damaged artifact, not other data or a template."""
    sample = _read_sample(file)
    has_marker = _ARTIFACT_MEMBER.search(sample) or _OPENAPI_VERSION.search(sample)
    return bool(has_marker and not _TEMPLATE_DELIMITER.search(sample))


def is_server_card(artifact: Artifact) -> bool:
    """Return False for other JSON with a `name` and `tools` or `packages`, such as a lock file."""
    card = artifact.document
    return bool(
        artifact.endpoints
        or "modelcontextprotocol" in get_first_text(card.get("$schema"))
        or card.keys() & {"serverInfo", "transport"}
        or ("/" in artifact.name and not artifact.name.startswith("@"))
        or any("identifier" in package for package in to_objects(card.get("packages")))
        or any("name" in tool for tool in to_objects(card.get("tools")))
    )


def is_bundle_manifest(artifact: Artifact) -> bool:
    """Return True for the `manifest.json` of an MCP bundle."""
    return not _BUNDLE_VERSION_MEMBERS.isdisjoint(artifact.document)


def _is_candidate(file: Path) -> bool:
    name = file.name.lower()
    if has_artifact_name(file):
        return True
    if not file.is_file():
        return False
    if name.endswith((".yaml", ".yml")):
        return bool(_OPENAPI_VERSION.search(file.read_bytes().replace(b"\0", b"")))
    if name.endswith(".md") and "skill" in name:
        is_prompt = _PROMPT_FILE.fullmatch(f"{file.parent.name}/{name}")
        return not is_prompt and b"---" in _read_sample(file)[:_FRONT_MATTER_SEARCH_BYTES]
    return name.endswith(".json") and not _IGNORED_JSON_FILE.fullmatch(name)


def _read_sample(file: Path) -> bytes:
    """Return the start of `file` without NUL bytes, so that UTF-16 text matches ASCII patterns."""
    with file.open("rb") as stream:
        return stream.read(_SAMPLE_BYTES).replace(b"\0", b"")
