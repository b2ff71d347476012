"""Replaces the secrets in a client's server configuration with named variables.

A client configuration does not mark its secrets, so the rules err on the side of replacing:

- The value of an environment variable, a header or a query parameter is secret unless its name is
  that of a known kind of setting, or it is a Boolean or a local path.
- An argument is kept, except for a value that a flag or an assignment names as a credential, a
  URL's password, and text that has the form of a token.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from ardor.client.server_config import (
    PLACEHOLDER_PATTERN,
    ServerConfig,
    Variable,
    to_variable_name,
)

_SECRET_NAME = re.compile(
    r"AUTH(?!OR(?!IZ))|TOKEN|KEY(?!WORD|SPACE|BOARD)|SECRET|PASSW|PASSPHRASE|PASSCODE|COOKIE"
    r"|CREDENTIAL|SESSION|SIGNATURE|BEARER|JWT|WEBHOOK|LICEN[CS]E"
    r"|(?:^|_)(?:PASS|PWD?|PAT|PIN|SIG|DSN|CREDS?|CODE)(?:_|$)"
)
_SETTING_NAME = re.compile(
    r"(?:^|_)(?:LEVEL|MODE|REGION|TZ|TIMEZONE|LANG|LANGUAGE|LOCALE|ENV|ENVIRONMENT|PORT|HOST"
    r"|TIMEOUT|SECONDS|MS|LIMIT|SIZE|TRANSPORT|FORMAT|ENCODING|VERSION|PROFILE|MODEL|TOOLSETS?"
    r"|DEBUG|PYTHONUNBUFFERED|SSLMODE|URL|URI|ENDPOINT|ACCEPT|CONTENT_TYPE|USER_AGENT"
    r"|(?:PYTHON)?PATH|DIR|DIRECTORY|FILE|ROOT|HOME)$"
)
_NON_SECRET_FLAG = re.compile(r"^NO_|_(?:FILE|PATH|DIR|MODE|TYPE|METHOD|ENV|VAR|TOKENS)$")
_CONSTANT = re.compile(
    r"|true|false|yes|no|on|off|none|[01]|oauth2?|basic|bearer|stdio|http|sse", re.IGNORECASE
)
_TOKEN = re.compile(
    r"(?:sk|pk|rk|gh[pousr]|github_pat|glpat|xox[a-z]|ntn|hf|pat)[-_][\w-]{8,}|eyJ[\w.-]{16,}"
    r"|.*(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-|[0-9]{12}|[0-9a-f]{24}"
    r"|(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{14}|(?:[a-z]{1,3}[A-Z]{1,3}){5}).*"
    r"|(?=.*(?i:secret|passw|token|key))(?=.*[0-9]|.*[a-z][-_][A-Z]{4}|.*[A-Z]{4}[-_][a-z])[^.]{8,}"
)
_WORD = re.compile(r"(?<![\w+.~%{-])(?<!sha256:)(?<!sha256-)[\w+.~%-]++(?:=+(?!\S))?")
_AUTHORIZATION = re.compile(r"\b((?:Bearer|Basic|Token) +)([^\s\"']+)", re.IGNORECASE)
_URL_USERINFO = re.compile(r"(://[^/:@\s]*:(?!\d+/)|://(?=[^/:@\s]+@))(\S+)(?=@)")
_DSN_PASSWORD = re.compile(
    r"((?<![\w.$/{:-])(?:jdbc:oracle:\w+:)?[\w.-]++[:/](?!/))(\S+)"
    r"(?=@(?:tcp\(|unix\(|(?://)?[\w.-]++:\d++\b))"
)
"""Matches `user:password@tcp(…)` and `user/password@host:port`, which have no URL scheme."""
_USER_OPTION_PASSWORD = re.compile(
    r"((?<!\S)(?:-u|--user)[ =][\"']?[^\s:]++:)(?!\d+\b)([^\s;\"']+)"
)
_CONNECTION_STRING_PASSWORD = re.compile(
    r"((?:; *|^(?=[^;]*;[\w ]+=))(?:password|pwd) *= *)"
    r"(\"[^\"]*\"|'[^']*'|\{[^}]*\}|[^;\s$][^;]*)(?=;|$)",
    re.IGNORECASE,
)
"""Matches `Password=…` between semicolons, where the value may contain spaces."""
_PASSWORD_PATTERNS = (
    _URL_USERINFO,
    _DSN_PASSWORD,
    _USER_OPTION_PASSWORD,
    _CONNECTION_STRING_PASSWORD,
)
_URL_PARAMETER = re.compile(r"([?&#]([^=&#?\s]+)=)([^&#\s\"']+)")
_URL_PATH_SECRET = re.compile(r"(/(?:token|key|api-?key|secret)/)([^/?#\s]{8,})", re.IGNORECASE)
_INLINE_ASSIGNMENT = re.compile(
    r"((?<![\w/.:{$?&#-])(?:(-{0,2}[A-Za-z][\w.-]*+)(?:=|: )|(--[\w-]++) +(?!-)))"
    r"(?=(\"[^\"]*\"|'[^']*'|[^\s;]+))"
)
_HEADER_ARGUMENT = re.compile(r"([\w-]+)(: ?| )(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_PACKAGE = re.compile(r"[\w@][\w@/.=-]*")
_SHORT_SECRET_FLAGS = ("-p", "-P", "-k", "-t", "-w")
_PACKAGE_RUNNERS = ("npx", "bunx", "pnpx", "uvx", "pipx")
_MAX_SCANNED_LENGTH = 4096
"""Longer text is replaced whole, which bounds the time that the patterns take."""


class RedactedConfig(NamedTuple):
    config: ServerConfig
    """The configuration, with a variable in place of each secret."""
    removed_values: dict[str, str]
    """The text that each new variable replaces. It must not leave this machine."""


def redact_config(config: ServerConfig) -> RedactedConfig:
    """Return `config` without its secrets, including those in the defaults of its variables."""
    return _ConfigRedactor(config).redact_config()


def find_secrets(text: str) -> dict[str, str]:
    """Return the secrets in `text`, such as a URL's password, by the name of a variable."""
    redactor = _ConfigRedactor(ServerConfig(name="", transport="stdio"))
    redactor.redact_text(text)
    return redactor.removed_values


def is_public_default(names: Sequence[str], value: Any) -> bool:
    """Return whether a schema's default `value`, under the keys `names`, may be published.

    A server may take a default from its environment, so a credential or an absolute path may not.
    """
    if isinstance(value, dict):
        return all(is_public_default([*names, key], item) for key, item in value.items())
    if isinstance(value, list):
        return all(is_public_default(names, item) for item in value)
    if value is None or _CONSTANT.fullmatch(text := str(value)):
        return True
    is_path = re.match(r"~?/\w|[A-Za-z]:[\\/]", text)
    has_secret = isinstance(value, str) and find_secrets(text)
    return not (is_path or has_secret or any(map(_is_secret_flag, names)))


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(to_variable_name(name)))


def get_program_name(command: str) -> str:
    """Return the name of the executable `command` without its directory and extension."""
    return PureWindowsPath(command).stem.lower()


def is_local_path(text: str) -> bool:
    return os.path.isabs(text) and os.path.exists(text)  # noqa: PTH110, PTH117  (never raise)


def _is_secret_flag(flag: str) -> bool:
    return is_secret_name(flag) and not _NON_SECRET_FLAG.search(to_variable_name(flag))


def _is_setting_name(name: str) -> bool:
    return bool(_SETTING_NAME.search(to_variable_name(name))) and not _is_secret_flag(name)


class _ConfigRedactor:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._variables = dict(config.variables)
        self.removed_values: dict[str, str] = {}

    def redact_config(self) -> RedactedConfig:
        config = self._config
        if config.variables:
            config = config.map_templates(self._extract_defaults)
        config = replace(
            config,
            env={name: self._redact_value(name, value, name) for name, value in config.env.items()},
            headers={name: self._redact_value(name, text) for name, text in config.headers.items()},
            url=self.redact_text(config.url),
            # Cursor accepts a whole command line in `command`.
            command=self._redact_argument("", config.command, is_secret=False)
            if " " in config.command
            else config.command,
            args=self._redact_arguments(config),
            cwd="",
        )
        for name, variable in list(self._variables.items()):
            default = variable.default or ""
            if variable.is_secret or is_secret_name(name) or self._contains_secret(default):
                self._mark_secret(name)
        return RedactedConfig(replace(config, variables=self._variables), self.removed_values)

    def _extract_defaults(self, template: str) -> str:
        """Move the default in each `${NAME:-default}` of `template` to its variable."""

        def extract_default(match: re.Match[str]) -> str:
            if match[2] is None or match[1] not in self._variables:
                return match[0]
            variable = self._variables[match[1]]
            self._variables[match[1]] = replace(
                variable, default=match[2] or None, is_required=bool(match[2])
            )
            return f"${{{match[1]}}}"

        return PLACEHOLDER_PATTERN.sub(extract_default, template)

    def _mark_secret(self, name: str) -> None:
        if variable := self._variables.get(name):
            if variable.default:
                self.removed_values[name] = variable.default
            self._variables[name] = replace(variable, is_secret=True, default=None, choices=())

    def _create_variable(self, hint: str, value: str, exact_name: str = "") -> str:
        """Return a placeholder for the secret `value`, named `exact_name` or after `hint`."""
        matches = list(PLACEHOLDER_PATTERN.finditer(value))
        has_literal = re.search(r"\w", PLACEHOLDER_PATTERN.sub("", value))
        if matches and not has_literal and not any(match[2] for match in matches):
            for match in matches:
                self._mark_secret(match[1])
            return value
        base_name = name = (
            exact_name
            if PLACEHOLDER_PATTERN.fullmatch(f"${{{exact_name}}}")
            else to_variable_name(f"{self._config.name} {hint}")
        )
        suffix = 1
        while name in self._variables and self.removed_values.get(name) != value:
            suffix += 1
            name = f"{base_name}_{suffix}"
        self._variables[name], self.removed_values[name] = Variable(is_secret=True), value
        return f"${{{name}}}"

    def _contains_secret(self, text: str) -> bool:
        return _ConfigRedactor(self._config).redact_text(text) != text

    def _redact_value(self, name: str, value: str, exact_name: str = "") -> str:
        """Redact the value of the environment variable, header or query parameter `name`."""
        if _CONSTANT.fullmatch(value) or (self._config.command and is_local_path(value)):
            return value
        if _is_setting_name(name) and not self._contains_secret(value):
            return value
        if authorization := _AUTHORIZATION.fullmatch(value):
            return authorization[1] + self._create_variable("token", authorization[2])
        return self._create_variable(re.sub(r"(?i)^x-", "", name), value, exact_name)

    def _redact_arguments(self, config: ServerConfig) -> tuple[str, ...]:
        if not config.args:
            return ()
        program = get_program_name(config.command)
        is_package_expected = program in _PACKAGE_RUNNERS
        short_flags = () if program in ("docker", "podman") else _SHORT_SECRET_FLAGS
        arguments = []
        for previous, argument in zip(("", *config.args), config.args, strict=False):
            flag, value, prefix = previous if _FLAG.fullmatch(previous) else "", argument, ""
            name, separator, assigned = argument.partition("=")
            if separator and _FLAG.fullmatch(name):
                flag, value, prefix = name, assigned, f"{name}="
            is_package = (is_package_expected or flag == "-m") and _PACKAGE.fullmatch(argument)
            if is_package and not _is_secret_flag(flag):  # its name may look like a token
                is_package_expected = is_package_expected and flag in ("--python", "-p")
                arguments.append(argument)
                continue
            is_secret = _is_secret_flag(flag) or (
                flag in short_flags and not re.fullmatch(r"[\d:]{1,11}", value)
            )
            if re.search("mysql|mariadb", program) and argument.startswith("-p") and argument[2:]:
                flag, prefix, value, is_secret = "--password", "-p", argument[2:], True
            is_flag = not prefix and re.fullmatch(r"--[a-z][a-z\d-]*|-[A-Za-z]", argument)
            arguments.append(
                argument if is_flag else prefix + self._redact_argument(flag, value, is_secret)
            )
        return tuple(arguments)

    def _redact_argument(self, flag: str, value: str, is_secret: bool) -> str:
        if _CONSTANT.fullmatch(value) or is_local_path(value):
            return value
        header = _HEADER_ARGUMENT.fullmatch(value)
        if header and (flag == "-H" or "HEADER" in to_variable_name(flag)):
            return header[1] + header[2] + self._redact_value(header[1], header[3])
        name, separator, assigned = value.partition("=")
        if flag in ("-e", "--env") and separator and name.isidentifier():
            return f"{name}={self._redact_value(name, assigned, name.upper())}"
        has_secret_member = any(map(is_secret_name, re.findall(r"([\w-]+)\\?[\"']\s*:", value)))
        has_password = flag in ("-u", "--user") and re.fullmatch(r"[^:]+:(?!\d+$).+", value)
        if is_secret or has_secret_member or has_password:
            return self._create_variable(flag if len(flag) > 2 else "secret", value)
        return self.redact_text(value)

    def redact_text(self, text: str) -> str:
        """Redact the secrets inside `text`: a URL, a connection string or a shell command."""
        if len(text) > _MAX_SCANNED_LENGTH:
            return self._create_variable("secret", text)

        def replace_with_variable(hint: str) -> Callable[[re.Match[str]], str]:
            return lambda match: match[1] + self._create_variable(hint, match[2])

        for pattern in _PASSWORD_PATTERNS:
            text = pattern.sub(replace_with_variable("password"), text)
        text = _URL_PATH_SECRET.sub(replace_with_variable("secret"), text)
        text = _URL_PARAMETER.sub(
            lambda match: match[1] + self._redact_value(match[2], match[3]), text
        )
        text = _AUTHORIZATION.sub(replace_with_variable("token"), text)
        return _WORD.sub(self._redact_word, self._redact_assignments(text))

    def _redact_assignments(self, text: str) -> str:
        """Redact each `NAME=value`, and each `name=value` or `--name value` for a credential."""
        pieces, end = [], 0
        for match in _INLINE_ASSIGNMENT.finditer(text):
            name, value = match[2] or match[3], match[4].strip("\"'")
            start = text.index(value, match.end())
            is_scheme = _CONSTANT.fullmatch(value) or value == "Token"
            if start >= end and not is_scheme and (name.isupper() or _is_secret_flag(name)):
                pieces += [text[end:start], self._redact_value(name, value)]
                end = start + len(value)
        return "".join([*pieces, text[end:]])

    def _redact_word(self, match: re.Match[str]) -> str:
        word = match[0]
        is_token = _TOKEN.fullmatch(word) and not word.startswith("--")
        return self._create_variable("secret", word) if is_token else word
