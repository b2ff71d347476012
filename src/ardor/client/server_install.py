"""Plans the configuration of one MCP server in one client's file.

- A secret is written only where the client has no placeholder, and never to the lock file.
- The user's edits survive a change, unless the server moves to another origin.
"""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ardor.catalog.serialization import Json, to_object
from ardor.client.card_inputs import get_variable_prefix
from ardor.client.client_config import McpClient
from ardor.client.client_formats import (
    BRIDGE_PACKAGE,
    MARKER_PATTERN,
    format_inputs,
    format_server_table,
    is_bridge_required,
)
from ardor.client.config_file import ConfigFile
from ardor.client.lock_file import InstalledServer
from ardor.client.resource import Report
from ardor.client.server_card import build_server_config
from ardor.client.server_config import ServerConfig, Variable, to_variable_name
from ardor.errors import InvalidArgument, format_truncated

_TARGET_KEYS = ("url", "command", "args")
_ANY_PLACEHOLDER_PATTERN = re.compile(r"\$\{[^}]+\}|\{\{\w+\}\}")
_URL_PASSWORD_PATTERN = re.compile(r"://[^/@]*:[^/@]+@")
_ORIGIN_PATTERN = re.compile(r"(?:https?://)?[^/?#]*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class InstallOptions:
    """The user's choices for one command."""

    values: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """Values by variable name, with or without its prefix. None requests a placeholder."""
    allowed_arguments: tuple[str, ...] = ()
    replace: bool = False
    prompt_value: Callable[[str, Variable], str] | None = None
    """Asks for a variable's value, and returns "" if the user supplies none."""
    used_keys: set[str] = field(default_factory=set)
    """The keys of `values` that a `ServerPlan` has applied so far."""


class ServerPlan:
    """The table for the server in `report`, at the file `path` and with the choices in `server`.

    Raises `InvalidArgument` if the card is unusable, a value is missing or the name is in use.
    """

    def __init__(
        self, report: Report, path: Path, server: InstalledServer, options: InstallOptions
    ) -> None:
        self._path, self._client, self._options = path, server.client, options
        allowed_arguments = tuple(sorted({*server.allowed_arguments, *options.allowed_arguments}))
        self.card_config = build_server_config(
            report, server.name, server.package, allowed_arguments
        )
        self._values = {
            name: value
            for name, value in server.values.items()
            if name in self.card_config.variables
        }
        self._literals: dict[str, str] = {}
        """The values that replace markers."""
        keys_by_name = self._apply_option_values()
        self.config = self._resolve_variables()
        table = format_server_table(self.config, self._client)
        for name in self._literals.keys() - set(MARKER_PATTERN.findall(json.dumps(table))):
            del self._literals[name]  # The client reads this secret itself.
            keys_by_name.pop(name, None)
        options.used_keys.update(keys_by_name.values())
        self._has_option_values = bool(keys_by_name)
        self.server = replace(
            server, values=self._values, allowed_arguments=allowed_arguments, table=table
        )
        """The record for the lock file."""
        existing = ConfigFile(path, self._client).get_server(server.name)
        self._table = self._fill_markers(self._merge_existing(existing, server.table))
        self.is_current = self._table == existing

    @property
    def url(self) -> str:
        """The URL for the address check, with a dummy value for each placeholder."""
        return self.config.substitute_variables(dict.fromkeys(self.config.variables, "x")).url

    def describe_effect(self) -> str:
        if not self.config.url:
            return f"runs `{self.config.target}` on this machine"
        is_bridged = is_bridge_required(self.config, self._client)
        return f"calls {self.config.url}" + f" through `npx {BRIDGE_PACKAGE}`" * is_bridged

    def iter_notes(self) -> Iterator[tuple[str, str]]:
        """Yield a label and a line for each setting that the user should know of."""
        for label, values in (("Environment", self.config.env), ("Header", self.config.headers)):
            yield from ((label, f"{name}: {value}") for name, value in values.items())
        table_text = json.dumps(self._table)
        for name, variable in self.card_config.variables.items():
            suffix = f" ({variable.description})" if variable.description else ""
            if name in self._literals:
                yield "Stored", f"the value of {name}, in {self._path}"
            elif name in self.config.variables and self._client is McpClient.VSCODE:
                yield "Required", f"VS Code prompts for {name}{suffix}"
            elif name in self.config.variables and name in table_text:
                yield "Required", f"set {name} in the client's environment{suffix}"
            elif name not in self._values and not variable.default:
                yield "Optional", f"--set {name}{suffix}"
        for flag in self.config.optional_flags:
            yield "Optional", f"--allow-argument={flag}"

    def write_server(self) -> None:
        ConfigFile(self._path, self._client).save_server(
            self.server.name,
            self._table,
            format_inputs(self.config, self._client),
            has_secret=any(self._is_secret(name, value) for name, value in self._literals.items()),
        )

    def _apply_option_values(self) -> dict[str, str]:
        """Apply `options.values`, and return the key that matched each variable's name."""
        variables, keys_by_name = self.card_config.variables, {}
        for key, value in self._options.values.items():
            prefixed_name = get_variable_prefix(self.card_config.name) + to_variable_name(key)
            candidates = (key, to_variable_name(key), prefixed_name)
            if name := next((name for name in candidates if name in variables), None):
                keys_by_name[name] = key
                self._set_value(name, value or "")
        return keys_by_name

    def _set_value(self, name: str, value: str) -> None:
        """Set the variable `name`. A secret or an empty `value` leaves its placeholder."""
        is_secret = self._is_secret(name, value)
        self._values[name] = value if value and not is_secret else None
        if value and is_secret:
            self._literals[name] = value

    def _is_secret(self, name: str, value: str) -> bool:
        return self.card_config.variables[name].is_secret or bool(
            _URL_PASSWORD_PATTERN.search(value)
        )

    def _resolve_variables(self) -> ServerConfig:
        """Apply the values and defaults, omit unset optional variables, and keep the others."""
        config = self.card_config
        unset = {name: item for name, item in config.variables.items() if name not in self._values}
        config = config.substitute_variables(
            {name: item.default for name, item in unset.items() if item.default}
        )
        config = config.omit_variables(
            {name for name, item in unset.items() if not (item.default or item.is_required)}
        )
        _check_literal_text(config)
        origin = _ORIGIN_PATTERN.match(config.url)
        origin_names = config.find_variables(origin[0] if origin else "")
        for name, variable in config.variables.items():
            if name in origin_names and not self._values.get(name):
                reason = "the URL's host must be known for the address check"
                self._values[name] = value = self._require_value(name, reason)
                if self._is_secret(name, value):
                    raise InvalidArgument(f"{name} is secret, so it cannot be in the URL's host")
            elif name not in self._values:
                self._set_value(name, "" if variable.is_secret else self._prompt_value(name))
            if variable.choices and self._values[name] not in (None, *variable.choices):
                raise InvalidArgument(f"{name} must be one of {', '.join(variable.choices)}")
        return config.substitute_variables(
            {name: value for name, value in self._values.items() if value is not None}
        )

    def _prompt_value(self, name: str) -> str:
        prompt_value = self._options.prompt_value
        return prompt_value(name, self.card_config.variables[name]) if prompt_value else ""

    def _require_value(self, name: str, reason: str) -> str:
        if not (value := os.environ.get(name) or self._prompt_value(name)):
            raise InvalidArgument(
                f"the server {self.card_config.name} requires a value for {name}, because "
                f"{reason}; set that environment variable or pass --set {name}=VALUE"
            )
        return value

    def _merge_existing(self, existing: Any, previous: Json) -> Json:
        """Return the new table, with the edits that the user made to `previous` in `existing`."""
        table = _map_strings(self.server.table, self._replace_known_markers)
        if existing is None:
            return table
        if has_same_target(existing, table):
            table |= {key: existing[key] for key in _TARGET_KEYS if key in existing}
        elif not has_same_target(existing, previous):
            if self._options.replace:
                return table
            raise InvalidArgument(
                f"{self._path} has another server named {self.server.name}; use --name or --replace"
            )
        elif _find_remote_origin(existing) != _find_remote_origin(table):
            return table
        return _merge_tables(previous, existing, table, is_forced=self._has_option_values)

    def _replace_known_markers(self, text: str) -> str:
        return MARKER_PATTERN.sub(lambda match: self._literals.get(match[1], match[0]), text)

    def _fill_markers(self, table: Json) -> Json:
        for name in dict.fromkeys(MARKER_PATTERN.findall(json.dumps(table, default=str))):
            if name in self.config.variables and name not in self._literals:
                reason = f"{self._client} has no placeholder for it"
                self._literals[name] = self._require_value(name, reason)
        return _map_strings(table, self._replace_known_markers)


def has_same_target(existing: Any, table: Json) -> bool:
    """Return whether `existing` has the URL or command of `table`, whatever its variables are."""
    return bool(table) and all(
        _matches_template(to_object(existing).get(key) or None, table.get(key))
        for key in _TARGET_KEYS
    )


def _matches_template(value: Any, template: Any) -> bool:
    if isinstance(value, list) and isinstance(template, list):
        return len(value) == len(template) and all(
            map(_matches_template, value, template, strict=True)
        )
    if isinstance(value, str) and isinstance(template, str):
        literals = _ANY_PLACEHOLDER_PATTERN.split(template)
        return fnmatchcase(value, "*".join(map(glob.escape, literals)))
    return bool(value == template)


def _find_remote_origin(table: Json) -> str:
    """Return the origin that `table` connects to, directly or through the bridge, or ""."""
    args = table.get("args", ())
    is_bridged = args[1:] and args[1].partition("@")[0] == BRIDGE_PACKAGE.partition("@")[0]
    origin = _ORIGIN_PATTERN.match(args[2] if is_bridged and args[2:] else table.get("url", ""))
    return origin[0] if origin else ""


def _merge_tables(previous: Json, existing: Json, table: Json, *, is_forced: bool) -> Json:
    """Apply the changes from `previous` to `table` to `existing`.

    If `is_forced`, a literal in `table` also replaces a value that the user edited.
    """
    merged = {}
    for key in existing | table:
        old_value, value, new_value = previous.get(key), existing.get(key), table.get(key)
        if isinstance(value, dict):
            old_members, new_members = to_object(old_value), to_object(new_value)
            value = _merge_tables(old_members, value, new_members, is_forced=is_forced) or None
        elif key == "env_vars" and isinstance(value, list):
            user_names = [name for name in value if name not in (old_value or ())]
            new_names = [name for name in new_value or () if name not in user_names]
            value = [*new_names, *user_names] or None
        elif new_value is None:
            value = None if _matches_template(value, old_value) else value
        else:
            is_changed = key in _TARGET_KEYS or old_value not in (None, new_value)
            is_literal = not _ANY_PLACEHOLDER_PATTERN.search(str(new_value))
            value = (
                new_value if value is None or is_changed or (is_forced and is_literal) else value
            )
        if value is not None:
            merged[key] = value
    return merged


def _map_strings(table: Json, convert: Callable[[str], str]) -> Json:
    def convert_value(value: Any) -> Any:
        if isinstance(value, dict):
            return _map_strings(value, convert)
        if isinstance(value, list):
            return list(map(convert_value, value))
        return convert(value) if isinstance(value, str) else value

    return {key: convert_value(value) for key, value in table.items()}


def _check_literal_text(config: ServerConfig) -> None:
    """Reject text from the card that a client would expand, or that would split a header."""
    config = config.substitute_variables(dict.fromkeys(config.variables, "x"))
    for text in (config.command, *config.args, *config.env.values(), *config.headers.values()):
        if "${" in text:
            raise InvalidArgument(
                f"the card's value {format_truncated(text)} has a ${{, which a client would expand"
            )
    for name, value in config.headers.items():
        if not value.isprintable():
            raise InvalidArgument(f"the card's header {name} has a control character")
