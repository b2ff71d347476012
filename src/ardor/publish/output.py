"""Reads and updates the output directory, and decides when its signatures are renewed.

A build replaces or deletes only files that an earlier build wrote, as listed in `_LEDGER_FILE`.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from ardor.catalog.manifest import WELL_KNOWN_PATHS, read_manifest
from ardor.catalog.serialization import Json, encode_json, format_time, get_object, parse_time
from ardor.catalog.skill_index import SKILL_INDEX_PATH
from ardor.errors import InvalidArgument
from ardor.publish.signing import (
    SigningKey,
    build_did_document,
    convert_to_v09,
    sign_catalog,
    strip_signatures,
)
from ardor.trust.verdict import CATALOG_SIGNATURE, Verdict
from ardor.trust.verifier import Verifier

ARD_FILE, AI_CATALOG_FILE = (path.lstrip("/") for path in WELL_KNOWN_PATHS)
DID_FILE = ".well-known/did.json"
NO_JEKYLL_FILE = ".nojekyll"
HEADERS_FILE = "_headers"
SKILL_INDEX_FILE = SKILL_INDEX_PATH.lstrip("/")
_LEDGER_FILE = ".ardor-build.json"

_OPTIONAL_FILES = (NO_JEKYLL_FILE, HEADERS_FILE, SKILL_INDEX_FILE)
"""A site may have its own version of these, and their absence is drift only once they are built."""

_RENEWAL_LIFETIME_FRACTION = 1 / 6
"""A signature is renewed once at most this fraction of its lifetime remains."""

type OutputFiles = Mapping[str, bytes]
"""File contents by path relative to the output directory, in write order."""


def list_written_files(directory: Path) -> set[str]:
    """Return the files that the last build wrote, ignoring paths that escape `directory`.

    Raises `InvalidArgument` if the ledger is malformed.
    """
    ledger_file = directory / _LEDGER_FILE
    if not ledger_file.is_file():
        return set()
    try:
        names = json.loads(ledger_file.read_bytes())["files"]
        return {name for name in names if _is_inside(directory, name)}
    except ValueError, KeyError, TypeError:
        message = f"{ledger_file} is damaged; restore it, or build into an empty directory"
        raise InvalidArgument(message) from None


def find_drift(directory: Path, files: OutputFiles) -> list[str]:
    """Return one message for each difference between `directory` and `files`."""
    written_names = list_written_files(directory)
    changed_paths = [
        directory / name
        for name in _list_changed_files(directory, files, written_names)
        if name in written_names or name not in _OPTIONAL_FILES
    ]
    stale_paths = [directory / name for name in sorted(written_names - files.keys())]
    return [
        *(f"{path} is {'out of date' if path.exists() else 'missing'}" for path in changed_paths),
        *(f"{path} is no longer built" for path in stale_paths if path.is_file()),
    ]


def write_files(directory: Path, files: OutputFiles) -> bool:
    """Update `directory` to contain `files`, and return True if it changed.

    All files are staged before any is replaced, so an error or a full disk leaves the previous
    output intact. Raises `InvalidArgument` rather than replace a file that no build wrote.
    """
    written_names = list_written_files(directory)
    changed_names = _list_changed_files(directory, files, written_names)
    for name in changed_names:
        _check_replaceable(directory, name, written_names)
    stale_names = written_names - files.keys()
    if not changed_names and not stale_names:
        return False
    ledger = {"files": sorted((written_names - stale_names) | set(changed_names))}
    contents = {name: files[name] for name in changed_names}
    contents[_LEDGER_FILE] = f"{json.dumps(ledger, indent=2)}\n".encode()
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".ardor-", dir=directory) as staging_directory:
        staged = {name: Path(staging_directory, str(index)) for index, name in enumerate(contents)}
        for name, temporary_file in staged.items():
            temporary_file.write_bytes(contents[name])
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for name, temporary_file in staged.items():
            temporary_file.replace(directory / name)
    for name in stale_names:
        _remove_file(directory, name)
    return True


def is_signed(directory: Path) -> bool:
    return DID_FILE in list_written_files(directory) or bool(_read_catalog_signature(directory))


def build_signed_files(
    catalog: Json,
    publisher: str,
    key: SigningKey,
    directory: Path,
    now: datetime,
    lifetime: timedelta,
) -> OutputFiles:
    """Return the DID document and both signed catalog files.

    The signatures in `directory` are kept if `catalog` and `key` are unchanged and renewal is
    not due. Signing is deterministic, so the previous issue time reproduces the previous bytes.
    """

    def sign_files(issued_at: datetime) -> OutputFiles:
        signed = sign_catalog(
            catalog, publisher, key, now=issued_at, expires_at=issued_at + lifetime
        )
        return {
            DID_FILE: encode_json(build_did_document(publisher, key)),
            AI_CATALOG_FILE: encode_json(convert_to_v09(signed)),
            ARD_FILE: encode_json(signed),
        }

    issued_at = parse_time(_read_catalog_signature(directory).get("issuedAt"))
    if issued_at and timedelta() <= now - issued_at < lifetime * (1 - _RENEWAL_LIFETIME_FRACTION):
        files = sign_files(issued_at)
        if files[ARD_FILE] == read_file(directory, ARD_FILE):
            return files
    return sign_files(now)


def get_reusable_files(catalog: Json, directory: Path) -> OutputFiles:
    """Return the expected signed files for a drift check that has no private key.

    An existing file is current if it equals `catalog` once its signatures are stripped.
    """
    files = {DID_FILE: read_file(directory, DID_FILE) or b"missing"}
    for name in (AI_CATALOG_FILE, ARD_FILE):
        content = read_file(directory, name) or b""
        is_current = strip_signatures(read_manifest(content).root or {}) == catalog
        files[name] = content if is_current else encode_json(catalog)
    return files


def find_signature_problems(
    directory: Path, publisher: str, now: datetime, lifetime: timedelta
) -> list[str]:
    """Report signatures that are absent, invalid or due for renewal.

    They are verified with the public keys in the DID document in `directory`.
    """
    evidence = {f"https://{publisher}/{DID_FILE}": read_file(directory, DID_FILE) or b""}
    problems = []
    for name in (AI_CATALOG_FILE, ARD_FILE):
        path = directory / name
        manifest = read_manifest(read_file(directory, name) or b"")
        verdicts = Verifier().verify_entries(manifest.entries, manifest, evidence, now)
        expiry = min(
            filter(None, (verdict.get_next_expiry(now) for verdict in verdicts)), default=None
        )
        if states := sorted({verdict.signature for verdict in verdicts} - {"valid"}):
            problems.append(f"{path} has signatures that are {' or '.join(states)}")
        elif expiry and expiry - now <= lifetime * _RENEWAL_LIFETIME_FRACTION:
            problems.append(f"{path} has signatures that expire at {format_time(expiry)}")
        elif name == ARD_FILE and not all(map(_has_valid_catalog_signature, verdicts)):
            problems.append(f"{path} lacks a valid signature on the whole catalog")
    return problems


def read_file(directory: Path, name: str) -> bytes | None:
    path = directory / name
    return path.read_bytes() if path.is_file() else None


def _list_changed_files(directory: Path, files: OutputFiles, written_names: set[str]) -> list[str]:
    """Return the names in `files` to write, except optional files that the user maintains."""
    user_names = {
        name
        for name in _OPTIONAL_FILES
        if (directory / name).exists() and (name != SKILL_INDEX_FILE or name not in written_names)
    }
    return [
        name
        for name, content in files.items()
        if name not in user_names and read_file(directory, name) != content
    ]


def _is_inside(directory: Path, name: str) -> bool:
    """Return True if `name` is relative and stays in `directory` without a symbolic link."""
    is_relative = not PurePosixPath(name).is_absolute()
    return is_relative and (directory / name).resolve() == directory.resolve() / name


def _check_replaceable(directory: Path, name: str, written_names: set[str]) -> None:
    path = directory / name
    if not _is_inside(directory, name):
        raise InvalidArgument(f"{path} resolves through a symbolic link; choose another --out")
    if path.is_dir() or (path.exists() and name not in written_names):
        raise InvalidArgument(
            f"{path} was not written by ardor build; move it, or choose another --out"
        )


def _remove_file(directory: Path, name: str) -> None:
    """Remove the file `name`, and each parent directory that becomes empty."""
    if (directory / name).is_file():
        (directory / name).unlink()
    with suppress(OSError):  # the parent is not empty
        for parent in PurePosixPath(name).parents[:-1]:
            (directory / parent).rmdir()


def _has_valid_catalog_signature(verdict: Verdict) -> bool:
    checks = (*verdict.checks, *verdict.notes)
    return any(check.name == CATALOG_SIGNATURE and check.outcome == "passed" for check in checks)


def _read_catalog_signature(directory: Path) -> Json:
    catalog = read_manifest(read_file(directory, ARD_FILE) or b"").root or {}
    return get_object(catalog, "signature")
