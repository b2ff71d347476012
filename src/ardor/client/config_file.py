"""Adds and removes servers in an MCP client's file, keeping its comments and its layout."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ardor.catalog.serialization import Json, to_object
from ardor.client.client_config import (
    McpClient,
    detect_client,
    get_servers_pointer,
    parse_client_document,
)
from ardor.client.files import read_config_text, write_file_atomically
from ardor.client.jsonc import Pointer, delete_jsonc_value, set_jsonc_value
from ardor.client.toml_editing import delete_toml_value, set_toml_value
from ardor.errors import InvalidArgument


class ConfigFile:
    """A snapshot of the file `path`, which may be absent, in the format of `client`.

    `client` is detected if omitted. Raises `InvalidArgument` if the file is invalid.
    """

    def __init__(self, path: Path, client: McpClient | None = None) -> None:
        self.path = path
        text = read_config_text(path) if path.exists() else ""
        self._newline = next((newline for newline in ("\r\n", "\r") if newline in text), "\n")
        self._text = text.replace(self._newline, "\n")
        self._document = parse_client_document(self._text, path, client)
        self.client = client or detect_client(path, self._document)
        self._servers_pointer = get_servers_pointer(self._document, self.client)
        self._inputs_pointer = (*self._servers_pointer[:-1], "inputs")
        self._check_type(self._servers_pointer, dict, "an object")
        if self.client is McpClient.VSCODE:
            self._check_type(self._inputs_pointer, list, "an array")

    def get_server(self, name: str) -> Any:
        """Return the value under the server `name`, or None if there is none."""
        return self._get_value((*self._servers_pointer, name))

    def save_server(
        self, name: str, table: Json, inputs: Iterable[Json] = (), *, has_secret: bool = False
    ) -> None:
        """Write `table` as the server `name`, and those of VS Code's `inputs` that are absent.

        If `has_secret` is set, the file becomes readable only by its owner.
        """
        used_ids = self._find_used_input_ids()
        self._set_value((*self._servers_pointer, name), table)
        for definition in inputs:
            existing_ids = self._list_input_ids()
            if definition["id"] in existing_ids or not self._is_input_used(definition["id"]):
                continue
            if existing_ids:
                self._set_value((*self._inputs_pointer, len(existing_ids)), definition)
            else:
                self._set_value(self._inputs_pointer, [definition])
        self._delete_unused_inputs(used_ids)
        self._write_text(has_secret=has_secret)

    def remove_server(self, name: str) -> None:
        """Remove the server `name`, if it is present, and the `inputs` that only it used."""
        if self.get_server(name) is not None:
            used_ids = self._find_used_input_ids()
            self._delete_value((*self._servers_pointer, name))
            self._delete_unused_inputs(used_ids)
            self._write_text(has_secret=False)

    def _check_type(self, pointer: tuple[str, ...], expected_type: type, description: str) -> None:
        if not isinstance(self._get_value(pointer), expected_type | None):
            raise InvalidArgument(f"`{'.'.join(pointer)}` in {self.path} is not {description}")

    def _list_input_ids(self) -> list[Any]:
        is_vscode = self.client is McpClient.VSCODE
        inputs = self._get_value(self._inputs_pointer) if is_vscode else None
        return [to_object(definition).get("id") for definition in inputs or ()]

    def _is_input_used(self, input_id: object) -> bool:
        return f"${{input:{input_id}}}" in json.dumps(self._document, ensure_ascii=False)

    def _find_used_input_ids(self) -> list[Any]:
        return list(filter(self._is_input_used, self._list_input_ids()))

    def _delete_unused_inputs(self, input_ids: list[Any]) -> None:
        for input_id in input_ids:
            if not self._is_input_used(input_id):
                self._delete_value((*self._inputs_pointer, self._list_input_ids().index(input_id)))

    def _get_value(self, pointer: Pointer) -> Any:
        value: Any = self._document
        for key in pointer:
            value = to_object(value).get(str(key))
        return value

    def _set_value(self, pointer: Pointer, value: Any) -> None:
        """Set only the members that differ, so that the comments beside the others stay."""
        existing = self._get_value(pointer)
        if isinstance(existing, dict) and isinstance(value, dict):
            for key, member in value.items():
                self._set_value((*pointer, key), member)
            for key in existing.keys() - value.keys():
                self._delete_value((*pointer, key))
        elif self._get_value(pointer[:-1]) is None:
            self._set_value(pointer[:-1], {pointer[-1]: value})
        elif existing != value:
            set_value = set_toml_value if self.client is McpClient.CODEX else set_jsonc_value
            self._replace_text(set_value(self._text, pointer, value))

    def _delete_value(self, pointer: Pointer) -> None:
        delete_value = delete_toml_value if self.client is McpClient.CODEX else delete_jsonc_value
        self._replace_text(delete_value(self._text, pointer))

    def _replace_text(self, text: str) -> None:
        self._text, self._document = text, parse_client_document(text, self.path, self.client)

    def _write_text(self, *, has_secret: bool) -> None:
        content = self._text.replace("\n", self._newline).encode(errors="backslashreplace")
        mode = 0o600 if has_secret else 0o666
        write_file_atomically(self.path.resolve(), content, mode, keep_mode=not has_secret)
