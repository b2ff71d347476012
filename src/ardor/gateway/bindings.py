"""Decides which commands may run, and which credentials a resource receives.

- A command runs only if a client config, the lock file or `[[gateway.resources]]` permits it.
- A variable that a card names is read from the environment only if the operator has mapped it.
- A credential goes only to the entry, and the origin or command, for which it was set.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from ardor.catalog.serialization import get_first_text, get_object, to_objects
from ardor.client.lock_file import Pin
from ardor.client.resource import GateRefusal, Report
from ardor.client.responses import get_identifier_key
from ardor.client.server_card import build_server_config
from ardor.client.server_config import MissingVariablesError, ServerConfig
from ardor.errors import ArdorError, InvalidArgument, Unauthenticated
from ardor.net.addresses import get_origin, get_url_host
from ardor.settings import GatewayResourceSettings, GatewaySettings
from ardor.trust.verdict import Check


class BoundServer(NamedTuple):
    """An MCP server's configuration, with its variables expanded."""

    config: ServerConfig
    is_user_supplied: bool
    """Whether it is from a client config, and so exempt from the address check."""


class BoundCredential(NamedTuple):
    token: str
    header: str | None
    """The header that the operator chose, if any."""

    def to_headers(self, default_header: str = "Authorization") -> dict[str, str]:
        """Return the request header. Only `Authorization` has a scheme, by default `Bearer`."""
        header = self.header or default_header
        needs_scheme = header.lower() == "authorization" and " " not in self.token
        return {header: f"Bearer {self.token}" if needs_scheme else self.token}


class ResourceBindings:
    """The bindings in `settings`, and the servers in the user's client configs."""

    def __init__(self, settings: GatewaySettings, user_servers: Sequence[ServerConfig]) -> None:
        self._tables, self._user_servers = settings.resources, user_servers
        self._catalog_variables = settings.catalog_credentials

    def read_catalog_tokens(self) -> dict[str, str]:
        """Return the token of each origin whose manifests and artifacts require one."""
        return {
            origin: _read_secret(variable, "gateway.catalog_credentials")
            for origin, variable in self._catalog_variables.items()
        }

    def bind_server(self, report: Report, pin: Pin | None) -> BoundServer:
        """Return the configuration that reaches the MCP server of `report`, which `pin` locks.

        Raises `GateRefusal` if its command is not permitted, and `Unauthenticated` or
        `InvalidArgument` if a credential or variable is missing.
        """
        for user_config in self._user_servers:
            if is_same_server(user_config, report, is_pinned=pin is not None):
                return BoundServer(user_config.expand_variables(os.environ), is_user_supplied=True)
        tables = list(self._iter_tables(report))
        installed = pin.servers[0] if pin and pin.servers else None
        has_command = any(table.command for table in tables) or (installed and installed.package)
        config = build_server_config(
            report,
            package=True if has_command else None,
            allowed_arguments=installed.allowed_arguments if installed else (),
        )
        command = [config.command, *config.args]
        if installed:
            values = {name: value for name, value in installed.values.items() if value is not None}
            config = config.substitute_variables(values)
        if config.url:
            return BoundServer(_bind_remote(report, config, tables), is_user_supplied=False)
        table = next((item for item in tables if shlex.split(item.command or "") == command), None)
        if not (table or pin):
            hint = "add it to a client config named on the command line, "
            detail = (
                f"it would run `{config.target}`; to permit that, "
                f"{hint if report.authority == 'operator' else ''}pin it with `ardor add`, "
                "or set it as `command` in [[gateway.resources]]"
            )
            raise GateRefusal(report.identifier, [Check("launch", "failed", detail)])
        return BoundServer(_expand_variables(report, config, table), is_user_supplied=False)

    def find_credential(self, report: Report, url: str) -> BoundCredential | None:
        """Return the credential of `report` at `url`. Raises `Unauthenticated` if it is missing."""
        for table in self._iter_tables(report):
            if table.credential_env and _is_same_origin(table, url):
                return _read_credential(table.credential_env, table.header)
        _require_no_authentication(report, url)
        return None

    def _iter_tables(self, report: Report) -> Iterator[GatewayResourceSettings]:
        key = report.identifier
        return (table for table in self._tables if get_identifier_key(table.identifier) == key)


def is_same_server(config: ServerConfig, report: Report, *, is_pinned: bool = False) -> bool:
    """Return True if the user's `config` reaches the server that `report` describes.

    Their URLs or command lines must be equal. An entry that was imported under the name of
    `config` needs only the same host, executable or package, because its secrets are redacted.

    Any publisher can copy a URL or a command line into an entry that other rules govern. So an
    entry must be the operator's, `is_pinned` in the lock file, or from the URL's own domain.
    """
    if not (is_pinned or report.authority == "operator" or _is_publisher_url(report, config.url)):
        return False
    with suppress(ArdorError):
        if build_server_config(report, package=not config.url).target == config.target:
            return True
    server_name = get_object(report.entry, "metadata").get("serverName")
    if server_name != config.name or report.authority != "operator":
        return False
    if config.url:
        hosts = (_parse_host(endpoint.url) for endpoint in report.endpoints)
        return any(host is None or host == _parse_host(config.url) for host in hosts)
    packages = to_objects(report.artifact.document.get("packages"))
    names = (PurePath(get_first_text(package.get("identifier"))).name for package in packages)
    return any(name and name in config.target for name in names)


def create_credential_error(identifier: str, url: str, cause: str) -> Unauthenticated:
    """Return the error that names the setting for the credential of `identifier` at `url`."""
    return Unauthenticated(
        f"{cause}; the gateway's operator must set credential_env in [[gateway.resources]] "
        f'with identifier = "{identifier}" and origin = "{get_origin(url)}"'
    )


def _is_publisher_url(report: Report, url: str) -> bool:
    is_proven = report.authority in ("origin", "signed")
    return is_proven and f".{_parse_host(url)}".endswith(f".{report.publisher.lower()}")


def _parse_host(url: str) -> str | None:
    """Return the host of `url`, or None if a placeholder hides it."""
    with suppress(ArdorError):
        return None if "{" in (host := get_url_host(url)) else host
    return None


def _bind_remote(
    report: Report, config: ServerConfig, tables: list[GatewayResourceSettings]
) -> ServerConfig:
    for table in tables:
        url = config.substitute_variables(_get_defaults(config) | _read_variables(table)).url
        if not _is_same_origin(table, url):
            continue
        if not table.credential_env:
            return _expand_variables(report, config, table)
        headers = _read_credential(table.credential_env, table.header).to_headers()
        (header,) = map(str.lower, headers)
        templates = {name: text for name, text in config.headers.items() if name.lower() != header}
        used_names = config.find_variables(config.url, *templates.values())
        variables = {name: config.variables[name] for name in used_names}
        config = replace(config, headers=templates, variables=variables)
        config = _expand_variables(report, config, table)
        return replace(config, headers={**config.headers, **headers})
    if not config.find_variables(config.url):
        _require_no_authentication(report, config.url)
    return _expand_variables(report, config, None)


def _expand_variables(
    report: Report, config: ServerConfig, table: GatewayResourceSettings | None
) -> ServerConfig:
    try:
        return config.expand_variables(_read_variables(table) if table else {})
    except MissingVariablesError as error:
        raise InvalidArgument(
            f"{error}; the gateway's operator must map each in `variables` of "
            f'[[gateway.resources]] with identifier = "{report.identifier}" and its '
            + ("origin" if config.url else "command")
        ) from None


def _get_defaults(config: ServerConfig) -> dict[str, str]:
    return {name: item.default for name, item in config.variables.items() if item.default}


def _read_variables(table: GatewayResourceSettings) -> dict[str, str]:
    return {
        name: _read_secret(source, "`variables` in [[gateway.resources]]")
        for name, source in table.variables.items()
    }


def _read_credential(variable: str, header: str | None) -> BoundCredential:
    token = _read_secret(variable, "credential_env in [[gateway.resources]]").strip()
    if not (token.isascii() and token.isprintable()):
        raise Unauthenticated(f"the gateway's variable {variable} is not one line of ASCII")
    return BoundCredential(token, header)


def _read_secret(variable: str, setting: str) -> str:
    if not (value := os.environ.get(variable, "")).strip():
        raise Unauthenticated(
            f"{variable} is not set in the gateway's environment; {setting} names it"
        )
    return value


def _require_no_authentication(report: Report, url: str) -> None:
    if report.auth.lower() not in ("", "none"):
        raise create_credential_error(report.identifier, url, "the resource requires a credential")


def _is_same_origin(table: GatewayResourceSettings, url: str) -> bool:
    with suppress(ArdorError):
        return table.origin is not None and get_origin(table.origin) == get_origin(url)
    return False
