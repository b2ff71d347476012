"""Source definitions: parses user-supplied locations and lists local manifest files."""

import hashlib
import os
import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct

from ardor.catalog.identifier import is_domain
from ardor.errors import InvalidArgument, format_truncated

SourceKind = Literal["file", "folder", "url", "domain", "mcp-registry", "submission"]

OFFICIAL_MCP_REGISTRY = "https://registry.modelcontextprotocol.io"

_MANIFEST_SUFFIXES = (".json", ".jsonld")
_WATCHED_SUFFIXES = (*_MANIFEST_SUFFIXES, ".md", ".yaml", ".yml", ".zip", ".gz")
_FILE_NAME_PATTERN = re.compile(r"[^/]*\.(json\w*|ya?ml|toml|txt|csv|html?)", re.IGNORECASE)


class Source(Struct, frozen=True, omit_defaults=True):
    kind: SourceKind
    location: str
    vouched: bool = False
    """True if entries listed on the source's own origin have `operator` authority."""
    allow_hosts: tuple[str, ...] = ()
    """If set, the only other hosts whose catalogs are read. Accepts `*.example.com` patterns."""
    credential_env: str | None = None
    """The environment variable that holds a bearer token for the source's origin."""
    content: bytes | None = None
    """A submission's manifest."""
    publisher: str | None = None
    """For a directory, the publisher in the identifiers of its skills."""


def parse_source_location(text: str) -> tuple[SourceKind, str]:
    """Return the kind and the normalized location of the user-supplied source `text`.

    A domain is normalized to a bare name, and any other site to a URL with the path `/`. Parsing a
    normalized location returns it unchanged. Raises `InvalidArgument` if `text` is not a source.
    """
    text = text.strip()
    if text == "mcp-registry":
        return "mcp-registry", text
    if text.startswith("mcp-registry:"):
        base = _normalize_url(text.removeprefix("mcp-registry:"))._replace(query="").geturl()
        base = base.rstrip("/").removesuffix("/servers").removesuffix("/v0.1")
        return (
            "mcp-registry",
            "mcp-registry" if base == OFFICIAL_MCP_REGISTRY else f"mcp-registry:{base}",
        )
    if "://" not in text and (local_source := _parse_local_path(text)):
        return local_source
    if text.startswith(("/", ".", "~")):
        raise InvalidArgument(f"there is no file or directory {format_truncated(text)}")
    url = _normalize_url(text)
    if url.geturl() == f"https://{url.hostname}/" and is_domain(url.netloc):
        return "domain", url.netloc
    return "url", url.geturl()


def is_literal_host(host: str) -> bool:
    """Return True if `host` is an IP address or `localhost`."""
    with suppress(ValueError):
        return bool(ip_address(host))
    return host == "localhost"


def find_files(directory: Path) -> list[Path]:
    """List the files under `directory`, except hidden ones and those in `node_modules`.

    Unreadable subdirectories are skipped. Raises `OSError` if `directory` itself is unreadable.
    """

    def raise_if_root(error: OSError) -> None:
        if error.filename == str(directory):
            raise error

    files = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_if_root):
        subdirectories[:] = filter(_is_included, subdirectories)
        files += [Path(parent, name) for name in filter(_is_included, names)]
    return sorted(files)


def find_manifest_files(directory: Path) -> list[Path]:
    """List the JSON files among `find_files(directory)`."""
    return list(filter(is_manifest_file, find_files(directory)))


def is_manifest_file(path: Path) -> bool:
    return path.name.lower().endswith(_MANIFEST_SUFFIXES)


def is_skill_file(path: Path) -> bool:
    return path.name.lower() == "skill.md"


def compute_source_fingerprint(source: Source) -> str | None:
    """Return a hash that changes when a local `source` is edited; None for other sources."""
    if source.kind not in ("file", "folder"):
        return None
    path, hasher = Path(source.location), hashlib.sha256()
    with suppress(OSError):
        for file in _find_watched_files(path) if source.kind == "folder" else [path]:
            with suppress(OSError):
                stat = file.stat()
                hasher.update(
                    f"{file!r} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode()
                )
        hasher.update(b"listed")
    return hasher.hexdigest()


def _find_watched_files(directory: Path) -> list[Path]:
    """List the files under `directory` that may be manifests, artifacts or part of a skill."""
    files = find_files(directory)
    skill_prefixes = tuple(f"{file.parent}{os.sep}" for file in files if is_skill_file(file))
    return [
        file
        for file in files
        if file.name.lower().endswith(_WATCHED_SUFFIXES) or str(file).startswith(skill_prefixes)
    ]


def _is_included(name: str) -> bool:
    return name == ".well-known" or not (name.startswith(".") or name == "node_modules")


def _parse_local_path(text: str) -> tuple[SourceKind, str] | None:
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100  (keep symlinks unresolved)
        if text and path.is_dir():
            return "folder", str(path)
        if path.is_file():
            return "file", str(path)
    return None


def _normalize_url(text: str) -> SplitResult:
    """Normalize a user-supplied URL, whose scheme may be omitted."""
    is_schemeless = "://" not in text
    try:
        url = urlsplit(f"//{text}" if is_schemeless else text)
        host, port = (url.hostname or "").removesuffix(".").encode("idna").decode(), url.port
    except ValueError:
        raise InvalidArgument(
            f"{format_truncated(text)} is not a file, a directory, a URL or a domain"
        ) from None
    if is_schemeless and (
        _FILE_NAME_PATTERN.fullmatch(text) or not (is_literal_host(host) or is_domain(host))
    ):
        raise InvalidArgument(
            f"there is no file or directory {format_truncated(text)}, and it is not a domain"
        )
    if url.username is not None:
        raise InvalidArgument("remove the credentials from the URL and set credential_env instead")
    scheme = url.scheme or ("http" if is_literal_host(host) and port != 443 else "https")
    if not host or not text.isprintable() or scheme not in ("http", "https"):
        raise InvalidArgument(f"{format_truncated(text)} is not an https:// URL")
    if scheme == "http" and not is_literal_host(host):
        raise InvalidArgument(f"plain HTTP is only for addresses and localhost; use https://{host}")
    netloc = f"[{host}]" if ":" in host else host
    if port not in (None, 443 if scheme == "https" else 80):
        netloc += f":{port}"
    return SplitResult(scheme, netloc, url.path or "/", url.query, "")
