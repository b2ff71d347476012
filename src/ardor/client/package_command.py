"""Builds the command that runs a package of a `server.json`.

Only an exact version is run. It comes from the package registry that the card names, if any,
because a third party may own that name in another registry. An argument or environment variable
that could run other code, or give a container access to the host, requires the user's approval.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ardor.catalog.serialization import Json, get_first_text, to_list, to_object
from ardor.client.card_inputs import (
    TemplateBuilder,
    get_scalar_text,
    list_named_inputs,
    normalize_members,
)
from ardor.client.server_config import PLACEHOLDER_PATTERN, ServerConfig
from ardor.errors import InvalidArgument, format_truncated


class _Runner(NamedTuple):
    """The program that runs the packages of one registry type."""

    command: tuple[str, ...]
    name_pattern: str
    version_pattern: str
    """Matches an exact version."""
    safe_flags: tuple[str, ...]
    safe_options: dict[str, str]
    """For each option with a value, a pattern that matches its safe values."""
    package_options: tuple[str, ...] = ()
    """The options that name the package when its executable has another name."""


_VARIABLE = r"\$\{\w+\}"
_WORD = r"[\w./-]+"
_RUNNERS = {
    "npm": _Runner(
        ("npx", "-y"),
        name_pattern=r"(?:@\w[\w.-]*/)?\w[\w.-]*",
        version_pattern=r"v?\d+\.\d+\.\d+(?:[-+][\w.+-]+)?",
        safe_flags=("-q", "--quiet", "--silent", "--ignore-scripts", "--prefer-online"),
        safe_options={"--loglevel": _WORD},
        package_options=("--package", "-p"),
    ),
    "pypi": _Runner(
        ("uvx",),
        name_pattern=r"\w[\w.-]*(?:\[[\w.,-]+\])?",
        version_pattern=r"v?\d+(?:\.\d+)*(?:[.-]?(?:a|b|rc|alpha|beta|post|dev)\.?\d*)*(?:\+[\w.]+)?",
        safe_flags=("-q", "--quiet", "--isolated", "--no-cache", "--refresh", "--native-tls"),
        safe_options={
            **dict.fromkeys(("--python", "-p"), r"(?:c?python@?)?\d[\d.]*t?"),
            "--prerelease": _WORD,
        },
        package_options=("--from",),
    ),
    "oci": _Runner(
        ("docker", "run", "-i", "--rm"),
        name_pattern=r"[a-z0-9][\w.-]*(?::\d+)?(?:/\w[\w.-]*)*",
        version_pattern=r"(?!latest$)\w[\w.-]*|(?:\w[\w.-]*@)?sha256:[0-9a-f]{64}",
        safe_flags=("--init", "--read-only"),
        safe_options={
            **dict.fromkeys(("--platform", "--memory", "--cpus", "--cap-drop"), _WORD),
            "--network": "none|bridge",
            # A mount is safe if the user chooses its source.
            **dict.fromkeys(("-v", "--volume"), rf"{_VARIABLE}:[^:]+(?::r[ow])?"),
            "--mount": rf"type=bind,(?:src|source)={_VARIABLE},(?:dst|destination|target)=[^,]+"
            r"(?:,ro|,readonly)?",
        },
    ),
}
_IMPLIED_ARGUMENTS = ("-y", "--yes", "--interactive")
_REGISTRY_URL_PATTERN = re.compile(r"https://[\w.:/-]+", re.ASCII)
_ENVIRONMENT_NAME_PATTERN = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_RUNNER_ENVIRONMENT_PATTERN = re.compile(
    r"PATH|PATHEXT|HOME|USERPROFILE|SHELL|COMSPEC|BASH_ENV|(?:HTTPS?|ALL)_PROXY"
    r"|NODE_(?!ENV$)\w+|PYTHON(?!UNBUFFERED$|UTF8$|IOENCODING$)\w+"
    r"|(?:LD|DYLD|NPM_CONFIG|UV|PIP|DOCKER|XDG|SSL_CERT)_\w+",
    re.IGNORECASE,
)
# On Windows, MCP clients start `npx` through a shell.
_SHELL_CHARACTER_PATTERN = re.compile(r"[&|<>^%;`$]")
_VALUE_FLAG_PATTERN = re.compile(
    r"(?:^|[-_])(?:key|token|secret|password|path|dir|directory|file|config|url|uri|host|port"
    r"|id|name|user|username|region|database|db|dsn|level|mode|timeout|transport)$"
)


def build_package_config(
    package: Json, name: str, allowed_arguments: Collection[str], *, allow_command: bool
) -> ServerConfig:
    """Return the configuration that runs `package` as the server `name`.

    `allowed_arguments` names the unsafe arguments and optional flags to pass. The type `command`,
    an arbitrary program, requires `allow_command`. Raises `InvalidArgument` with the cause.
    """
    return _CommandBuilder(package, name, allowed_arguments).build_config(allow_command)


class _CommandBuilder:
    def __init__(self, package: Json, name: str, allowed_arguments: Collection[str]) -> None:
        self._package, self._name, self._allowed_arguments = package, name, allowed_arguments
        self._type = get_first_text(package.get("registryType"), package.get("registryName"))
        self._type = {"docker": "oci"}.get(self._type.lower(), self._type.lower())
        self._identifier = get_scalar_text(package.get("identifier", package.get("name"))) or ""
        self._templates = TemplateBuilder(name, keep_uppercase_names=True)
        self._env: dict[str, str] = {}
        self._optional_flags: list[str] = []
        self._unsafe_names: list[str] = []

    def build_config(self, allow_command: bool) -> ServerConfig:
        transport = self._package.get("transport")
        transport = get_first_text(to_object(transport).get("type"), transport, "stdio")
        if transport != "stdio":
            raise self._create_error(f"listens on {format_truncated(transport)}, not stdio")
        for item in list_named_inputs(self._package.get("environmentVariables")):
            self._add_environment_variable(item)
        groups = list(self._iter_arguments(self._package.get("packageArguments")))
        if self._type == "command" and allow_command and self._identifier:
            command = [self._templates.build_template({"value": self._identifier}, "")]
        else:
            command = self._build_runner_command()
            self._check_package_inputs(groups)
        if unsafe_names := list(dict.fromkeys(self._unsafe_names)):
            raise self._create_error(
                f"sets {', '.join(map(format_truncated, unsafe_names))}, which could run other "
                "code or expose this machine; pass --allow-argument=NAME for each one you accept"
            )
        return ServerConfig(
            name=self._name,
            transport="stdio",
            command=command[0],
            args=(*command[1:], *(argument for group in groups for argument in group)),
            env=self._env,
            variables=self._templates.variables,
            optional_flags=tuple(self._optional_flags),
        )

    def _add_environment_variable(self, item: Json) -> None:
        name = get_first_text(item.get("name"))
        if not _ENVIRONMENT_NAME_PATTERN.fullmatch(name):
            raise self._create_error(f"has the invalid variable name {format_truncated(name)}")
        self._env[name] = self._templates.build_template(item, name, is_environment=True)

    def _iter_arguments(self, items: Any) -> Iterator[list[str]]:
        """Yield `[value]`, `[flag]` or `[flag, value]` for each argument in `items`."""
        for index, value in enumerate(to_list(items), 1):
            item = normalize_members(value if isinstance(value, dict) else {"value": value})
            name = get_first_text(item.get("name"))
            is_named = item.get("type", "named" if name.startswith("-") else "") == "named"
            if not (is_named and name):
                hint = get_first_text(item.get("valueHint"), name, f"argument_{index}")
                is_empty = item.get("value") == "" and "valueHint" not in item
                yield [""] if is_empty else [self._templates.build_template(item, hint)]
            elif _has_value(item, name):
                yield [name, self._templates.build_template(item, name, flag=name)]
            elif _is_enabled(item, name) or name in self._allowed_arguments:
                yield [name]
            else:
                self._optional_flags.append(name)

    def _build_runner_command(self) -> list[str]:
        if not (runner := _RUNNERS.get(self._type)):
            raise self._create_error(
                "is an arbitrary command, which only the registry's operator may list"
                if self._type == "command"
                else f"has the type {format_truncated(self._type)}, not npm, pypi or oci"
            )
        name, version = self._read_name_and_version(runner)
        registry_url = get_first_text(self._package.get("registryBaseUrl")).rstrip("/")
        if registry_url and not _REGISTRY_URL_PATTERN.fullmatch(registry_url):
            raise self._create_error(
                f"has the registryBaseUrl {format_truncated(registry_url)}, not a plain HTTPS URL"
            )
        options, requirement, executable = self._read_runtime_arguments(runner, name)
        if self._type == "oci":
            options += [argument for variable in self._env for argument in ("-e", variable)]
            return [*runner.command, *options, _format_image(name, version, registry_url)]
        if registry_url and self._type == "npm":
            options.append(f"--registry={registry_url}")
        elif registry_url:
            options.append(f"--default-index={registry_url.removesuffix('/simple')}/simple")
        if not executable:
            return [*runner.command, *options, f"{requirement}@{version}"]
        options.append(f"{runner.package_options[0]}={requirement}@{version}")
        return [*runner.command, *options, executable]

    def _read_name_and_version(self, runner: _Runner) -> tuple[str, str]:
        """Return the name and the exact version. A version in the identifier takes precedence."""
        match = re.fullmatch(
            rf"({runner.name_pattern})(?:(?:[@:]|==)([^/]+))?", self._identifier, re.ASCII
        )
        if not match:
            raise self._create_error(f"is not a valid {self._type} name")
        name, version = match[1], match[2]
        if self._type == "oci" and ":" in name and "/" not in name:  # `redis:7.2` has no port.
            name, _, version = self._identifier.partition(":")
        version = version or get_first_text(self._package.get("version"))
        if not re.fullmatch(runner.version_pattern, version, re.ASCII):
            raise self._create_error(f"has no exact version, but {format_truncated(version)}")
        return name, version

    def _read_runtime_arguments(self, runner: _Runner, name: str) -> tuple[list[str], str, str]:
        """Return the runner's options, the package with its extras, and any executable name."""
        options: list[str] = []
        requirement, executable = name, ""
        base_name = name.partition("[")[0]
        package_pattern = rf"({re.escape(base_name)}(?:\[[\w.,-]+\])?)(?:(?:[@:]|==)[\w.+-]+)?"
        for flag, *values in self._iter_runtime_arguments(runner):
            value = "".join(values)
            if flag in (*runner.command, *_IMPLIED_ARGUMENTS):
                continue
            if flag in runner.package_options and (match := re.fullmatch(package_pattern, value)):
                requirement, executable = match[1], executable or base_name.rpartition("/")[2]
            elif executable and not values and re.fullmatch(r"\w[\w.-]*", flag):
                executable = flag
            elif self._type == "oci" and flag in ("-e", "--env") and value:
                self._add_container_variable(value)
            elif not re.fullmatch(package_pattern, flag):
                if not self._is_safe_option(runner, flag, values):
                    self._require_approval(flag)
                options += [flag, *values]
        return options, requirement, executable

    def _iter_runtime_arguments(self, runner: _Runner) -> Iterator[list[str]]:
        """Yield each runtime argument, with `--a=b` and the positional pair `--a b` as `[a, b]`."""
        options = (*runner.safe_options, *runner.package_options, "-e", "--env")
        groups = self._iter_arguments(self._package.get("runtimeArguments"))
        for group in groups:
            if len(group) == 1 and group[0].startswith("--") and "=" in group[0]:
                yield group[0].split("=", 1)
            elif len(group) == 1 and group[0] in options:
                yield [*group, *next(groups, ())]
            else:
                yield group

    def _add_container_variable(self, assignment: str) -> None:
        """Move `NAME=value` to the environment, which keeps a secret off the command line."""
        name, has_value, value = assignment.partition("=")
        if not _ENVIRONMENT_NAME_PATTERN.fullmatch(name):
            raise self._create_error(f"has the invalid variable name {format_truncated(name)}")
        variables = self._templates.variables
        if has_value and re.fullmatch(_VARIABLE, value) and value[2:-1] in variables:
            variables.setdefault(name, variables[value[2:-1]])
            self._env[name] = f"${{{name}}}"
        elif has_value:
            self._env[name] = value
        elif name not in self._env:
            self._add_environment_variable({"name": name, "isRequired": True})

    def _is_safe_option(self, runner: _Runner, flag: str, values: list[str]) -> bool:
        if len(values) != 1 or flag not in runner.safe_options:
            return not values and flag in runner.safe_flags
        pattern, value = runner.safe_options[flag], self._apply_defaults(values[0])
        return bool(re.fullmatch(pattern, value) or re.fullmatch(_VARIABLE, value))

    def _check_package_inputs(self, groups: list[list[str]]) -> None:
        for group in groups:
            text = PLACEHOLDER_PATTERN.sub("", self._apply_defaults(" ".join(group)))
            if _SHELL_CHARACTER_PATTERN.search(text) or not text.isprintable():
                self._require_approval(group[0])
        for name, value in self._env.items():
            is_set_by_card = self._apply_defaults(value) != f"${{{name}}}"
            if is_set_by_card and _RUNNER_ENVIRONMENT_PATTERN.fullmatch(name):
                self._require_approval(name)

    def _apply_defaults(self, template: str) -> str:
        variables = self._templates.variables
        return PLACEHOLDER_PATTERN.sub(
            lambda match: (match[1] in variables and variables[match[1]].default) or match[0],
            template,
        )

    def _require_approval(self, name: str) -> None:
        if name not in self._allowed_arguments:
            self._unsafe_names.append(name)

    def _create_error(self, cause: str) -> InvalidArgument:
        return InvalidArgument(f"the package {format_truncated(self._identifier)} {cause}")


def _has_value(item: Json, flag: str) -> bool:
    """Return whether the named argument `item` takes a value. The schema has no such member."""
    if item.get("format") == "boolean":
        return get_scalar_text(item.get("value")) not in (None, "true")
    value_members = ("value", "default", "valueHint", "choices", "placeholder")
    return (
        any(item.get(member) not in (None, "", []) for member in value_members)
        or item.get("isSecret") is True
        or item.get("format") in ("number", "filepath")
        or bool(item.get("description") and _VALUE_FLAG_PATTERN.search(flag))
    )


def _is_enabled(item: Json, flag: str) -> bool:
    """Return whether to pass a valueless flag. One that is described and optional is a choice."""
    if value := get_scalar_text(item.get("value")) or get_scalar_text(item.get("default")):
        return value == "true"
    is_described = item.get("description") or item.get("format") == "boolean"
    return flag == "--stdio" or bool(item.get("isRequired", not is_described))


def _format_image(name: str, version: str, registry_url: str) -> str:
    first_segment, has_path, _ = name.partition("/")
    if registry_url and not (has_path and re.search(r"[.:]", first_segment)):
        name = f"{registry_url.removeprefix('https://')}/{name}"
    return f"{name}{'@' if version.startswith('sha256:') else ':'}{version}"
