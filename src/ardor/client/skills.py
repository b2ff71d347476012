"""Reading and installing a skill. An archive is fully validated in memory before any write."""

import gzip
import hashlib
import io
import json
import re
import shutil
import stat
import tarfile
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from ardor.catalog.artifacts import MAX_UNPACKED_BYTES, SKILL_FILE, read_artifact
from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json
from ardor.client.files import (
    get_temporary_path,
    read_json_object,
    write_file_atomically,
)
from ardor.errors import InvalidArgument, format_truncated

MAX_FILES = 2_000
_MAX_PATH_LENGTH = 255
INSTALL_RECORD_FILE = ".ardor-files.json"
"""The file in a skill's directory that maps each path that Ardor installed to its digest."""

_MAX_NAME_LENGTH = 64
_UNSAFE_SEGMENT_PATTERN = re.compile(
    r'.*[\\:*?"<>|].*|.*[. ]|\.git|git~\d+|\.ardor-.*'
    r"|(?:con|prn|aux|nul|con(?:in|out)\$|(?:com|lpt)[1-9¹²³]) *(?:\..*)?",  # Windows devices
    re.IGNORECASE,
)


_ArchiveMember = tuple[str, int, IO[bytes] | None]
"""A name, a mode and the content, which is None unless the member is a regular file."""


class SkillFile(NamedTuple):
    content: bytes
    executable: bool = False


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    """The name of its directory: at most 64 of a-z, 0-9 and -."""
    files: dict[str, SkillFile]
    """The files by relative path, including `SKILL.md`."""

    def find_conflicts(self, parent: Path) -> list[Path]:
        """Return the existing paths that `write(parent)` would overwrite with other content."""
        paths = {parent / self.name / name: file for name, file in self.files.items()}
        return [
            path
            for path, file in paths.items()
            if path.exists() and not (path.is_file() and path.read_bytes() == file.content)
        ]

    def find_stale_files(self, parent: Path) -> list[Path]:
        """Return the unmodified files under `parent` that only an earlier version installed."""
        directory = parent / self.name
        current_paths = {directory / name for name in self.files}
        return [path for path in find_installed_files(directory) if path not in current_paths]

    def is_installed(self, parent: Path) -> bool:
        """Return whether `write(parent)` would change no file's content or executable bit."""
        paths = {parent / self.name / name: file for name, file in self.files.items()}
        return not (self.find_conflicts(parent) or self.find_stale_files(parent)) and all(
            path.is_file() and _is_executable(path) == file.executable
            for path, file in paths.items()
        )

    def write(self, parent: Path) -> Path:
        """Write the skill to the directory `parent / name`, and return that directory.

        A new directory appears atomically. In an existing one, stale files are removed.
        """
        directory = parent / self.name
        if directory.exists():
            for path in self.find_stale_files(parent):
                _remove_file(path, directory)
            self._write_files(directory)
            return directory
        temporary_directory = get_temporary_path(directory)
        try:
            self._write_files(temporary_directory)
            temporary_directory.rename(directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        return directory

    def _write_files(self, directory: Path) -> None:
        previous_digests = read_json_object(directory / INSTALL_RECORD_FILE)
        digests: Json = {}
        for name, file in self.files.items():
            digest = compute_digest(file.content)
            # An identical file that Ardor did not install belongs to the user.
            if name in previous_digests or not _has_file_with_digest(directory, name, digest):
                digests[name] = digest
            path, mode = directory / name, 0o777 if file.executable else 0o666
            keep_mode = path.is_file() and _is_executable(path) == file.executable
            write_file_atomically(path, file.content, mode, keep_mode=keep_mode)
        # Unlike `write_json_object`, this replaces a symlink, which could point to any file.
        content = json.dumps(digests, indent=2, ensure_ascii=False) + "\n"
        write_file_atomically(directory / INSTALL_RECORD_FILE, content.encode())


def find_installed_files(directory: Path) -> list[Path]:
    """Return the files that Ardor installed in `directory` and that are unmodified."""
    return [
        directory / name
        for name, digest in read_json_object(directory / INSTALL_RECORD_FILE).items()
        if _has_file_with_digest(directory, name, digest)
    ]


def remove_skill(directory: Path) -> None:
    """Remove the unmodified files that Ardor installed, and `directory` if it is then empty."""
    for path in find_installed_files(directory):
        _remove_file(path, directory)
    (directory / INSTALL_RECORD_FILE).unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IXUSR)


def _has_file_with_digest(directory: Path, name: str, digest: object) -> bool:
    """Return whether `name` is a regular file in `directory` with `digest`, via no symlink."""
    try:
        path = directory.resolve() / _validate_path(name)
    except InvalidArgument:
        return False
    return path.is_file() and path.resolve() == path and compute_digest(path.read_bytes()) == digest


def _remove_file(path: Path, directory: Path) -> None:
    """Remove `path`, and any subdirectories of `directory` that become empty."""
    path.unlink()
    with suppress(OSError):
        for parent in path.relative_to(directory).parents[:-1]:
            (directory / parent).rmdir()


def read_skill(content: bytes, default_name: str = "") -> Skill:
    """Parse `content`: a `SKILL.md`, or a zip or tar.gz archive with one at its root.

    `default_name` applies if its front matter has no name.
    Raises `InvalidArgument` if it is neither, if the archive is invalid, or if there is no name.
    """
    if (files := unpack_archive(content)) is None:
        files = {SKILL_FILE: SkillFile(content)}
    if SKILL_FILE not in files or files[SKILL_FILE].content.lstrip().startswith(b"{"):
        raise InvalidArgument(
            f"the skill is neither a {SKILL_FILE} nor an archive with one at its root"
        )
    name = read_artifact(files[SKILL_FILE].content, "application/agent-skills+md").name
    if not (name or default_name):
        raise InvalidArgument(f"the front matter of {SKILL_FILE} has no `name`")
    return Skill(_to_directory_name(name or default_name), files)


def _to_directory_name(name: str) -> str:
    """Return `name` as a portable directory name, with a hash if letters had to be dropped."""
    decomposed = unicodedata.normalize("NFKD", name).casefold()
    text = "".join(character for character in decomposed if not unicodedata.combining(character))
    slug = "-".join(re.findall(r"[a-z0-9]+", text))
    is_lossless = re.sub(r"[\W_]", "", text).isascii() and 0 < len(slug) <= _MAX_NAME_LENGTH
    if is_lossless and not _UNSAFE_SEGMENT_PATTERN.fullmatch(slug):
        return slug
    suffix = f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return (slug[: _MAX_NAME_LENGTH - len(suffix)].rstrip("-") or "skill") + suffix


def unpack_archive(content: bytes) -> dict[str, SkillFile] | None:
    """Return the files of a zip or tar.gz archive by path, or None if `content` is neither.

    Raises `InvalidArgument` if the archive is damaged, unsafe or too large.
    """
    iter_members = {b"PK": _iter_zip_members, b"\x1f\x8b": _iter_tar_members}.get(content[:2])
    return _read_members(iter_members(content)) if iter_members else None


def _read_members(members: Iterator[_ArchiveMember]) -> dict[str, SkillFile]:
    files: list[tuple[str, SkillFile]] = []
    remaining_bytes = MAX_UNPACKED_BYTES
    try:
        for name, mode, stream in members:
            if stream is None:
                raise InvalidArgument(
                    f"{format_truncated(name)} in the archive is not a plain file"
                )
            content = stream.read(remaining_bytes + 1)
            remaining_bytes -= len(content)
            if remaining_bytes < 0 or len(files) == MAX_FILES:
                raise _create_size_error()
            # An archive that was created on Windows has no modes.
            is_executable = bool(mode & stat.S_IXUSR) if mode else content.startswith(b"#!")
            files.append((_validate_path(name), SkillFile(content, is_executable)))
    except InvalidArgument:
        raise
    except Exception:  # zipfile and tarfile raise many exception types on a damaged archive.
        raise InvalidArgument("the skill's archive is damaged or encrypted") from None
    _check_path_collisions([name for name, _ in files])
    return dict(files)


def _iter_zip_members(content: bytes) -> Iterator[_ArchiveMember]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            mode = member.external_attr >> 16
            # Only the stored and deflate methods limit decompression to the requested size.
            is_bounded = member.compress_type <= zipfile.ZIP_DEFLATED
            is_regular = is_bounded and stat.S_IFMT(mode) in (0, stat.S_IFREG)
            if not member.is_dir():
                yield member.filename, mode, archive.open(member) if is_regular else None


def _iter_tar_members(content: bytes) -> Iterator[_ArchiveMember]:
    unpacked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_UNPACKED_BYTES + 1)
    if len(unpacked) > MAX_UNPACKED_BYTES:
        raise _create_size_error()
    with tarfile.open(fileobj=io.BytesIO(unpacked), mode="r:") as archive:
        for member in archive:
            if not member.isdir():
                stream = archive.extractfile(member) if member.isfile() else None
                yield member.name, member.mode, stream


def _validate_path(name: str) -> str:
    """Return `name` normalized, if it stays within its directory on every operating system."""
    path = PurePosixPath(name)
    is_unsafe = any(map(_UNSAFE_SEGMENT_PATTERN.fullmatch, path.parts))
    if (
        is_unsafe
        or path.is_absolute()
        or not (path.parts and name.isprintable())
        or len(name) > _MAX_PATH_LENGTH
    ):
        raise InvalidArgument(f"the skill's archive has the unsafe path {format_truncated(name)}")
    return str(path)


def _check_path_collisions(names: list[str]) -> None:
    """Reject a file whose path equals that of another file or a directory, ignoring case."""
    paths = [PurePosixPath(unicodedata.normalize("NFC", name).casefold()) for name in names]
    directories = {parent for path in paths for parent in path.parents}
    if len(set(paths) - directories) < len(names):
        raise InvalidArgument("the skill's archive has two files or directories with the same path")


def _create_size_error() -> InvalidArgument:
    return InvalidArgument(
        f"a skill has at most {MAX_FILES:,} files and {MAX_UNPACKED_BYTES:,} bytes"
    )
