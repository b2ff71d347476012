"""The client-independent configuration of one MCP server."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from ardor.errors import InvalidArgument

type Transport = Literal["stdio", "streamable-http", "sse"]

PLACEHOLDER_PATTERN = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}", re.ASCII)
"""Matches `${NAME}` and `${NAME:-default}`."""

_TRANSPORTS: dict[str, Transport] = {
    "stdio": "stdio",
    "local": "stdio",
    "http": "streamable-http",
    "streamable": "streamable-http",
    "streamablehttp": "streamable-http",
    "sse": "sse",
}


@dataclass(frozen=True, slots=True)
class Variable:
    """A value that the user supplies."""

    description: str = ""
    is_secret: bool = False
    is_required: bool = True
    """If False and it has no value, an argument, `env` entry or header with it is omitted."""
    default: str | None = None
    choices: tuple[str, ...] = ()
    flag: str = ""
    """The argument, such as `--port`, that precedes the value and is omitted with it."""


class MissingVariablesError(InvalidArgument):
    """The required variables in `names` have no value."""

    def __init__(self, server_name: str, names: list[str]) -> None:
        super().__init__(f"the server {server_name} requires a value for {', '.join(names)}")
        self.names = names


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The command that starts an MCP server, or the URL that reaches it.

    `command`, `args`, `cwd`, `url` and the values of `env` and `headers` are templates. In them,
    `${NAME}` and `${NAME:-default}` are placeholders if `variables` has `NAME`, and text otherwise.
    """

    name: str
    transport: Transport
    command: str = ""
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str = ""
    url: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    variables: Mapping[str, Variable] = field(default_factory=dict)
    optional_flags: tuple[str, ...] = ()
    """The flags that the server's card offers and `args` does not include."""

    @property
    def target(self) -> str:
        """The URL or the shell-quoted command line, for display."""
        return self.url or shlex.join((self.command, *self.args))

    def find_variables(self, *templates: str) -> list[str]:
        """Return the distinct names of the variables that `templates` use."""
        names = (match[1] for text in templates for match in PLACEHOLDER_PATTERN.finditer(text))
        return [name for name in dict.fromkeys(names) if name in self.variables]

    def map_templates(self, convert: Callable[[str], str]) -> Self:
        """Return a copy with `convert` applied to each template."""
        return replace(
            self,
            command=convert(self.command),
            args=tuple(map(convert, self.args)),
            env={name: convert(value) for name, value in self.env.items()},
            cwd=convert(self.cwd),
            url=convert(self.url),
            headers={name: convert(value) for name, value in self.headers.items()},
        )

    def substitute_variables(self, values: Mapping[str, str]) -> Self:
        """Return a copy in which only the variables named in `values` are replaced."""
        remaining = {name: item for name, item in self.variables.items() if name not in values}

        def replace_placeholder(match: re.Match[str]) -> str:
            if match[1] in remaining or match[1] not in self.variables:
                return match[0]
            return values[match[1]] or match[2] or ""

        config = self.map_templates(lambda text: PLACEHOLDER_PATTERN.sub(replace_placeholder, text))
        return replace(config, variables=remaining)

    def omit_variables(self, names: set[str]) -> Self:
        """Return a copy without the arguments, `env` entries and headers that use `names`."""
        args: list[str] = []
        for argument in self.args:
            if not (used_names := names.intersection(self.find_variables(argument))):
                args.append(argument)
            elif args and any(self.variables[name].flag == args[-1] for name in used_names):
                args.pop()

        def filter_templates(templates: Mapping[str, str]) -> dict[str, str]:
            return {
                key: text
                for key, text in templates.items()
                if names.isdisjoint(self.find_variables(text))
            }

        env, headers = filter_templates(self.env), filter_templates(self.headers)
        config = replace(self, args=tuple(args), env=env, headers=headers)
        return config.substitute_variables(dict.fromkeys(names, ""))

    def expand_variables(self, values: Mapping[str, str]) -> Self:
        """Return a copy without placeholders. `values`, such as `os.environ`, overrides defaults.

        Raises `MissingVariablesError` if a required variable has neither a value nor a default.
        """
        if not self.variables:
            return self
        resolved = {name: values.get(name, item.default) for name, item in self.variables.items()}
        unset_names = [name for name, value in resolved.items() if value is None]
        if missing_names := [name for name in unset_names if self.variables[name].is_required]:
            raise MissingVariablesError(self.name, missing_names)
        return self.omit_variables(set(unset_names)).substitute_variables(
            {name: value for name, value in resolved.items() if value is not None}
        )


def to_variable_name(text: str) -> str:
    """Return `text` as an environment variable name: `api-key` and `apiKey` become `API_KEY`."""
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text))
    name = "_".join(words).upper() or "VALUE"
    return f"_{name}" if name[0].isdigit() else name


def parse_transport(declared: str, url: str) -> Transport | None:
    """Return the transport called `declared`, or None. If that is empty, infer it from `url`."""
    if declared:
        return _TRANSPORTS.get(re.sub(r"[-_]", "", declared).lower())
    return "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "streamable-http"
