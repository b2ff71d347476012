"""Runs third-party ARD implementations and MCP servers, each from its own environment."""

import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.commands import find_free_port, wait_until
from tests.support.prerequisites import skip_outside_ci

ENVIRONMENTS = Path(__file__).parents[2] / ".venv-peers"


def get_peer_command(name, executable):
    """Return the command prefix for a peer. If it is not installed, skip, or fail in CI."""
    path = ENVIRONMENTS / name / "bin" / executable
    if not path.exists():
        reason = f"{path} is absent; run `make peers`"
        skip_outside_ci(reason)
    return [str(path)]


def create_reference_server_configs(directory):
    """Return client config entries for the filesystem, git and time servers, by name.

    The first two operate on `directory`, which is initialized as a git repository.
    """
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    commands = {
        "filesystem": [*get_peer_command("mcp-filesystem", "mcp-server-filesystem"), directory],
        "git": [*get_peer_command("mcp-servers", "mcp-server-git"), "--repository", directory],
        "time": [*get_peer_command("mcp-servers", "mcp-server-time"), "--local-timezone", "UTC"],
    }
    return {
        name: {"command": command, "args": [*map(str, args)]}
        for name, (command, *args) in commands.items()
    }


def get_peer_environment(home):
    """Return an environment without the user's tokens, proxies or settings."""
    return {"PATH": os.defpath, "HOME": str(home), "HF_HUB_OFFLINE": "1", "COLUMNS": "200"}


@contextmanager
def run_peer_server(command, directory):
    """Run a server that accepts `--host` and `--port`, and yield its URL."""
    port, log = find_free_port(), directory / "peer.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            cwd=directory,
            env=get_peer_environment(directory),
            stdout=output,
            stderr=output,
        )

    def is_listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, timeout=120)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
