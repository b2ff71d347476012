"""Runs oidc-provider, a certified OpenID Connect provider, with one user and one client."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from tests.support.peers import ENVIRONMENTS, run_peer_server
from tests.support.prerequisites import skip_outside_ci

CLIENT_ENVIRONMENT = {"OIDC_CLIENT_SECRET": "s3cret+/:%"}
PACKAGE_DIRECTORY = ENVIRONMENTS / "oidc-provider/lib/node_modules/oidc-provider"


@contextmanager
def run_oidc_provider(directory, console_url):
    """Yield the `[oidc]` table for a registry at `console_url` that has `CLIENT_ENVIRONMENT`."""
    if not (PACKAGE_DIRECTORY.exists() and (node := shutil.which("node"))):
        skip_outside_ci(f"{PACKAGE_DIRECTORY} or node is absent; run `make peers`")
    script = Path(__file__).with_suffix(".mjs")
    command = [node, script, PACKAGE_DIRECTORY, f"{console_url}/console/oidc/callback"]
    with run_peer_server(command, directory) as issuer:
        yield f"""
[oidc]
issuer = "{issuer}"
audience = "ardor"
client_id = "ardor-console"
client_secret_env = "OIDC_CLIENT_SECRET"
roles = {{ platform = ["curator", "auditor"] }}
"""
