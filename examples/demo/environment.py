"""The demo's environment: publishers' HTTPS sites and real registries, all on loopback.

Only this module is simulated: a temporary certificate authority and `connect_to` replace the
public web. The `ardor` command builds the catalogs and runs the registries.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
import trustme
import uvicorn
from mcp import StdioServerParameters
from starlette.applications import Starlette
from starlette.staticfiles import StaticFiles

from ardor.errors import ArdorError
from ardor.net.settings import FetchSettings

LOOPBACK = "127.0.0.1"
ARDOR_COMMAND = [sys.executable, "-m", "ardor"]


def run_ardor(*args: object, **variables: str) -> str:
    """Run `ardor` with `args` and the environment `variables`, and return its stdout."""
    command = [*ARDOR_COMMAND, *map(str, args)]
    result = subprocess.run(
        command, env=_build_environment(**variables), capture_output=True, text=True
    )
    if result.returncode:
        raise ArdorError(f"ardor {args[0]} failed:\n{result.stderr}")
    return result.stdout


def _build_environment(**variables: str) -> dict[str, str]:
    """Omit the user's ARDOR_ variables, which could name a real registry or database."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ARDOR_")}
    return {**inherited, "ARDOR_OFFLINE": "1", "ARDOR_SEARCH__MULTILINGUAL": "false", **variables}


@dataclass
class DemoRegistry:
    url: str
    process: subprocess.Popen[bytes]
    log_path: Path
    admin_token: str = field(repr=False)

    def run_ardor(self, *args: object) -> str:
        """Run a command as this registry's operator."""
        return run_ardor(*args, ARDOR_REGISTRY=self.url, ARDOR_TOKEN=self.admin_token)

    def wait_until_ready(self) -> None:
        with httpx2.Client(trust_env=False) as http:
            while self.process.poll() is None:
                with suppress(httpx2.TransportError):
                    if http.get(f"{self.url}/readyz").is_success:
                        return
                time.sleep(0.1)
        raise ArdorError(f"the registry stopped:\n{self.log_path.read_text()}")


class DemoEnvironment(ExitStack):
    """A context manager that stops its servers and deletes its files on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="ardor-demo-"))
        )
        os.environ["XDG_STATE_HOME"] = str(self._directory)  # Tool pins are temporary too.
        self._certificate_authority = trustme.CA()
        self._certificate_authority.cert_pem.write_to_path(self._directory / "ca.pem")
        self._ports: dict[str, int] = {}

    @property
    def fetch_settings(self) -> FetchSettings:
        """The settings that route a client to the publishers. The real web needs none."""
        table = {"allow_networks": [LOOPBACK], "ca_file": self._directory / "ca.pem"}
        routes = {domain: f"{LOOPBACK}:{port}" for domain, port in self._ports.items()}
        return FetchSettings.model_validate({**table, "connect_to": routes, "offline": True})

    def publish_site(self, domain: str, service: Starlette) -> None:
        """Build and sign the catalog in the directory `domain`, and serve it with `service`."""
        key, site, pem = (
            self._directory / f"{domain}.{suffix}" for suffix in ("key", "site", "pem")
        )
        project = Path(__file__).parent / domain / "ardor-catalog.toml"
        run_ardor("keys", "generate", key)
        run_ardor("build", "--project", project, "--key", key, "--out", site)
        service.mount("/", StaticFiles(directory=site))
        self._certificate_authority.issue_cert(domain).private_key_and_cert_chain_pem.write_to_path(
            pem
        )
        listener = self.enter_context(socket.create_server((LOOPBACK, 0)))
        self._ports[domain] = listener.getsockname()[1]
        options: Any = {"log_config": None, "ws": "none", "timeout_graceful_shutdown": 1}
        server = uvicorn.Server(uvicorn.Config(service, ssl_certfile=pem, **options))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)

    def create_gateway_command(
        self, registry: DemoRegistry, token: str, settings: str, **variables: str
    ) -> StdioServerParameters:
        """Return the command of a gateway with the TOML `settings`, which searches with `token`."""
        (config := self._directory / "gateway.toml").write_text(settings)
        args = [*ARDOR_COMMAND[1:], "gateway", "--registry", registry.url, "--config", str(config)]
        env = _build_environment(
            ARDOR_TOKEN=token,
            ARDOR_FETCH=self.fetch_settings.model_dump_json(exclude_unset=True),
            **variables,
        )
        return StdioServerParameters(
            command=sys.executable, args=args, env=env, cwd=self._directory
        )

    def start_registry(self, source: str, **variables: str) -> DemoRegistry:
        """Start a registry that crawls `source`, with `variables` as additional settings."""
        with socket.create_server((LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        data, log_path, token = (
            self._directory / f"{port}",
            self._directory / f"{port}.log",
            secrets.token_hex(),
        )
        fetch = self.fetch_settings.model_dump_json(exclude_unset=True)
        process = subprocess.Popen(
            [*ARDOR_COMMAND, "serve", source, "--data", data, "--port", str(port)],
            env=_build_environment(ARDOR_ADMIN_TOKEN=token, ARDOR_FETCH=fetch, **variables),
            cwd=self._directory,
            stdout=self.enter_context(log_path.open("wb")),
            stderr=subprocess.STDOUT,
        )
        self.callback(process.wait)
        self.callback(process.terminate)
        return DemoRegistry(f"http://localhost:{port}", process, log_path, token)
