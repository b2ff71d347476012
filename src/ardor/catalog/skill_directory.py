"""Packs a skill's directory into the bytes to publish: its `SKILL.md`, or a reproducible zip.

A skill is its whole directory, without private and git-ignored files. At a repository's root it is
only `STANDARD_DIRECTORIES` and the files that it links to, because the rest is the repository's.
"""

import io
import re
import stat
import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from pathspec import GitIgnoreSpec

from ardor.catalog import media
from ardor.catalog.artifacts import SKILL_FILE, decode_text, read_artifact
from ardor.config import Limits
from ardor.errors import InvalidArgument

STANDARD_DIRECTORIES = ("scripts", "references", "assets")

_VERSION_CONTROL_DIRECTORIES = (".git", ".hg", ".svn", ".jj")
_PACKAGE_MANIFESTS = ("pyproject.toml", "package.json", "go.mod", "Cargo.toml", "pom.xml")
_MARKDOWN_LINK_TARGET = re.compile(r"\]\(([^)\s#?]{1,200})")
_GENERATED_FILE_NAME = re.compile(
    r"\.(?:git.*|hg|svn|jj|DS_Store|ardor.*|.*_cache)|\.?venv|__pycache__|node_modules|Thumbs\.db"
    r"|ardor(?:-catalog)?\.toml|ardor\.lock"
)
_PRIVATE_FILE_NAME = re.compile(
    r"\.(?!rels\Z).*"  # `.rels` is a required part of an unpacked Office document
    r"|.*\.(?:env|pem|key|p12|pfx|jwk|jks|tfstate)|id_(?:rsa|dsa|ecdsa|ed25519)"
    r"|(?:client_)?(?:secrets?|credentials)\.(?:json|ya?ml|toml|ini|txt)",
    re.IGNORECASE | re.DOTALL,
)


class PackedSkill(NamedTuple):
    content: bytes
    omitted_files: tuple[str, ...] = ()
    """The relative paths that were left out, except generated and excluded ones."""


def pack_skill(
    skill_file: Path,
    limits: Limits,
    is_excluded: Callable[[Path], bool] = lambda _: False,
    *,
    is_verbatim: bool = False,
) -> PackedSkill:
    """Pack `skill_file` with, if it is named `SKILL.md`, the files that belong to it.

    `is_excluded` selects paths to skip, unless they are linked or in `STANDARD_DIRECTORIES`. Raises
    `InvalidArgument` if the skill is malformed or exceeds `limits.artifact_bytes`, and `OSError` if
    a file is unreadable. Unless `is_verbatim`, `skill_file` gets UTF-8 and LF line endings, so that
    checkouts on different systems give one digest.
    """
    _check_size(skill_file.stat().st_size, limits)
    original = skill_file.read_bytes()
    markdown = decode_text(original)
    skill_content = original if is_verbatim else markdown.encode()
    if skill_file.name.lower() != SKILL_FILE.lower():
        return PackedSkill(skill_content)
    selector = _FileSelector(skill_file, markdown, is_excluded)
    files = selector.select_files()
    _check_size(sum(file.stat().st_size for file in files.values()), limits)
    content = _create_zip_archive(skill_content, files) if files else skill_content
    _check_size(len(content), limits)
    return PackedSkill(content, tuple(sorted(selector.omitted_files)))


class _FileSelector:
    def __init__(
        self, skill_file: Path, markdown: str, is_excluded: Callable[[Path], bool]
    ) -> None:
        self.omitted_files: list[str] = []
        self._skill_file, self._directory = skill_file, skill_file.parent
        self._resolved_directory = self._directory.resolve()
        self._markdown, self._is_excluded = markdown, is_excluded
        links = [Path(link) for link in _MARKDOWN_LINK_TARGET.findall(unquote(markdown))]
        self._linked_paths = {path for link in links for path in (link, *link.parents)}
        self._is_repository = _is_repository_root(self._resolved_directory, markdown)
        self._is_ignored = _create_ignore_predicate(self._resolved_directory / skill_file.name)

    def select_files(self) -> dict[str, Path]:
        """Return the files by archive path. A symbolic link to a selected path becomes a copy."""
        paths = list(self._iter_paths(Path()))
        links = [path for path in paths if (self._directory / path).is_symlink()]
        files = {path: self._resolved_directory / path for path in set(paths) - set(links)}
        targets = list(files.values())
        for link in links:
            target = (self._directory / link).resolve()
            is_inside = target.is_relative_to(self._resolved_directory)
            copies = [file for file in targets if is_inside and file.is_relative_to(target)]
            files |= {link / file.relative_to(target): file for file in copies}
            if not copies:
                self.omitted_files.append(link.as_posix())
        return {path.as_posix(): file for path, file in files.items()}

    def _iter_paths(self, parent: Path) -> Iterator[Path]:
        """Yield the relative paths of the selected files and symbolic links under `parent`."""
        for child in (self._directory / parent).iterdir():
            path = parent / child.name
            is_declared = path.parts[0] in STANDARD_DIRECTORIES or path in self._linked_paths
            if (
                child == self._skill_file
                or _GENERATED_FILE_NAME.fullmatch(child.name)
                or (not is_declared and self._is_excluded(child))
            ):
                continue
            is_directory = child.is_dir(follow_symlinks=False)
            name = path.as_posix() + "/" * is_directory
            if self._is_repository and not is_declared:
                if name in self._markdown:
                    self.omitted_files.append(name)
            elif (
                _PRIVATE_FILE_NAME.fullmatch(child.name)
                or not child.name.isprintable()
                or (not is_declared and self._is_ignored(name))
            ):
                self.omitted_files.append(name)
            elif is_directory:
                yield from self._iter_paths(path)
            elif child.is_symlink() or child.is_file():
                yield path


def _find_repository(directory: Path) -> Path | None:
    for parent in (directory, *directory.parents):
        if any((parent / name).exists() for name in _VERSION_CONTROL_DIRECTORIES):
            return parent
    return None


def _is_repository_root(directory: Path, markdown: str) -> bool:
    """Return True for a checkout's root, or an exported package that is not named as the skill."""
    if repository := _find_repository(directory):
        return repository == directory
    return (
        any((directory / name).exists() for name in _PACKAGE_MANIFESTS)
        and read_artifact(markdown.encode(), media.SKILL).name != directory.name
    )


def _create_ignore_predicate(skill_file: Path) -> Callable[[str], bool]:
    """Return a function that matches a path, relative to the skill, against `.gitignore` files.

    If the repository ignores `skill_file` itself, only the files within the skill apply.
    """
    directory = skill_file.parent

    @cache
    def load_patterns(parent: Path) -> GitIgnoreSpec:
        file = parent / ".gitignore"
        text = file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""
        try:
            return GitIgnoreSpec.from_lines(text.splitlines())
        except (ValueError, re.error) as error:
            raise InvalidArgument(f"{file} has an invalid pattern: {error}") from None

    def is_ignored(name: str, root: Path) -> bool:
        path = directory / name
        for parent in path.relative_to(root).parents:  # the nearest file takes precedence
            relative_name = path.relative_to(root / parent).as_posix() + "/" * name.endswith("/")
            if (
                result := load_patterns(root / parent).check_file(relative_name).include
            ) is not None:
                return result
        return False

    root = _find_repository(directory) or directory
    if is_ignored(skill_file.name, root):
        root = directory
    return lambda name: is_ignored(name, root)


def _check_size(byte_count: int, limits: Limits) -> None:
    if byte_count > limits.artifact_bytes:
        raise InvalidArgument(
            f"the skill has {byte_count:,} bytes, "
            f"which exceeds limits.artifact_bytes ({limits.artifact_bytes:,})"
        )


def _create_zip_archive(skill_content: bytes, files: dict[str, Path]) -> bytes:
    """Create a reproducible zip: fixed order, and no timestamps, owners or compression."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        _add_member(archive, SKILL_FILE, skill_content, is_executable=False)
        for name, file in sorted(files.items()):
            content = file.read_bytes()
            # A checkout on Windows has no executable bit.
            is_executable = bool(file.stat().st_mode & stat.S_IXUSR) or content.startswith(b"#!")
            _add_member(archive, name, content, is_executable=is_executable)
    return buffer.getvalue()


def _add_member(
    archive: zipfile.ZipFile, name: str, content: bytes, *, is_executable: bool
) -> None:
    member = zipfile.ZipInfo(name)
    member.create_system = 3  # Unix, so that extractors apply the file mode
    member.external_attr = (0o100755 if is_executable else 0o100644) << 16
    archive.writestr(member, content)
