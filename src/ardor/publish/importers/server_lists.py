"""Reads the files that list many resources: MCP client configurations and CSV inventories."""

import re
from collections.abc import Iterable
from pathlib import Path

from ardor.catalog.artifacts import detect_media_type
from ardor.client.client_config import (
    ClientConfig,
    is_client_config,
    parse_client_config,
    parse_client_document,
)
from ardor.client.files import decode_config_text
from ardor.config import read_text
from ardor.errors import InvalidArgument
from ardor.publish.importers.csv_inventory import CSV_SUFFIXES, Inventory, parse_inventory
from ardor.publish.importers.server_cards import create_server_candidate
from ardor.publish.project import ResourceConfig

PROJECT_CONFIG_PATHS = (".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", ".codex/config.toml")
"""Where the clients keep a project's configuration."""

_CONFIG_FILE_NAMES = (".mcp.json", "mcp.json", "claude_desktop_config.json", ".claude.json")
_HTTP_URL_PATTERN = re.compile(r"https?://|\$\{", re.IGNORECASE)
"""A URL that starts with a variable gets its scheme from that variable."""


def is_server_list(path: Path) -> bool:
    """Return True if `path` is a CSV file or a client configuration, even a malformed one."""
    suffix = path.suffix.lower()
    if not path.is_file() or suffix in (".md", ".yaml", ".yml", ".zip", ".gz"):
        return False
    if suffix in (*CSV_SUFFIXES, ".toml", ".xlsx", ".xls", ".ods"):
        return True
    try:
        document = parse_client_document(read_text(path), path)
    except InvalidArgument:
        return path.name in _CONFIG_FILE_NAMES
    is_config = is_client_config(document) or path.name in _CONFIG_FILE_NAMES
    return is_config and not detect_media_type(document)


def read_server_lists(paths: Iterable[Path], publisher: str) -> Inventory:
    """Return the resources in `paths`, without connecting to any or starting a command.

    Raises `InvalidArgument`, naming the file and the cause, if one has an error or no resource.
    """
    merged = Inventory([], [])
    for path in paths:
        inventory = parse_server_list(path.read_bytes(), path, publisher)
        merged.candidates.extend(inventory.candidates)
        merged.notes.extend(inventory.notes)
    return merged


def parse_server_list(
    content: bytes, path: Path, publisher: str, *, is_upload: bool = False
) -> Inventory:
    """Return the resources in `content`, whose format `path` indicates.

    See `parse_client_config` for `is_upload`. Raises as `read_server_lists` does.
    """
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InvalidArgument(f"{path} is a workbook; save its sheet as CSV")
    if path.suffix.lower() in CSV_SUFFIXES:
        return parse_inventory(content, str(path), publisher)
    config = parse_client_config(decode_config_text(content, path), path, is_upload=is_upload)
    return _convert_client_config(config, path, publisher)


def _convert_client_config(config: ClientConfig, path: Path, publisher: str) -> Inventory:
    if config.skipped_names and not (config.errors or config.servers):
        raise InvalidArgument(
            f"{path} has only stdio servers, which a registry never starts; "
            "import them with `ardor import` on their machine"
        )
    if config.errors or not config.servers:
        raise InvalidArgument("\n".join(config.errors.values()) or f"{path} has no enabled server")
    servers, notes = [], []
    for server in config.servers:
        if server.command or _HTTP_URL_PATTERN.match(server.url):
            servers.append(server)
        else:
            notes.append(
                f"{path}: the server {server.name} was skipped; "
                "its URL does not start with https:// or http://"
            )
    if not servers:
        raise InvalidArgument("\n".join(notes))
    candidates = [
        create_server_candidate(
            server,
            ResourceConfig.model_construct(metadata={"serverName": server.name}),
            publisher,
            f"{path}, server {server.name}",
        )
        for server in servers
    ]
    notes += [f"{path}: the server {name} is disabled" for name in config.disabled_names]
    notes += (
        f"{path}: the stdio server {name} was skipped; use `ardor import` on its machine"
        for name in config.skipped_names
    )
    return Inventory(candidates, notes)
