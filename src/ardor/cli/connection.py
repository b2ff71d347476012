"""Selects the registry that a command connects to, and the token that it sends."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, Concatenate

from ardor.cli.options import ConfigOption, DataOption, RegistryOption
from ardor.cli.terminal import print_warning
from ardor.client import Client
from ardor.client.responses import normalize_base_url
from ardor.data_directory import ADMIN_TOKEN_FILE, PORT_FILE
from ardor.errors import FetchRefused, HostUnreachable, Unavailable
from ardor.net.addresses import get_origin
from ardor.settings import Settings, load_settings

LONG_TIMEOUT_SECONDS = 3600
"""Timeout for requests that block until the registry has finished the operation."""


@contextmanager
def connect_registry(
    registry: str | None, settings: Settings, *, admin: bool = True
) -> Iterator[Client]:
    """Yield a client for the URL `registry`, or for the local registry if it is None.

    With `admin`, the admin token is the fallback credential, for the local registry only.
    Raises `Unavailable` if the registry is unreachable.
    """
    local_url = get_local_registry_url(settings)
    url = normalize_base_url(registry or local_url)
    token = get_user_token(url)
    if admin and not token and _normalize_loopback_host(url) == local_url:
        token = os.environ.get("ARDOR_ADMIN_TOKEN")
        with suppress(OSError):
            token = token or (settings.data / ADMIN_TOKEN_FILE).read_text()
    try:
        with Client(url, token, settings.fetch) as client:
            yield client
    except HostUnreachable as error:
        hint = "start one with `ardor serve`, or select one with --registry"
        raise Unavailable(f"the registry is unreachable: {error}\n{hint}") from None


def get_local_registry_url(settings: Settings) -> str:
    """Return the URL of the registry that last ran in the data directory, else the default."""
    port = settings.server.port
    with suppress(OSError, ValueError):
        port = int((settings.data / PORT_FILE).read_text())
    return f"http://127.0.0.1:{port}"


def get_user_token(url: str) -> str | None:
    """Return `ARDOR_TOKEN`, or None if `ARDOR_REGISTRY` has a different origin than `url`."""
    token = os.environ.get("ARDOR_TOKEN")
    token_registry = os.environ.get("ARDOR_REGISTRY", "").strip()
    if not (token and token_registry):
        return token
    with suppress(FetchRefused):
        token_origin = _normalize_loopback_host(get_origin(token_registry))
        if token_origin == _normalize_loopback_host(get_origin(url)):
            return token
    print_warning(f"ARDOR_TOKEN is for ARDOR_REGISTRY, and so is not sent to {url}", "dim")
    return None


def _normalize_loopback_host(url: str) -> str:
    return re.sub(r"^(https?://)(?:localhost|\[::1\])(?=[:/]|$)", r"\g<1>127.0.0.1", url)


def inject_client(command: Callable[Concatenate[Client, ...], None]) -> Callable[..., None]:
    """Add the registry options to `command`, and pass it a client as its first argument."""

    def run_command(
        *,
        registry: RegistryOption = None,
        config: ConfigOption = None,
        data: DataOption = None,
        **options: Any,
    ) -> None:
        with connect_registry(registry, load_settings(config, data=data)) as client:
            command(client, **options)

    parameters = list(inspect.signature(command).parameters.values())[1:]
    parameters += list(inspect.signature(run_command).parameters.values())[:-1]
    wraps(command, assigned=("__name__", "__doc__"))(run_command)
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
