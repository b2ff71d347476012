"""A temporary PgBouncer on loopback, in transaction pooling mode."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import make_url

from tests.support.commands import find_free_port, wait_until
from tests.support.prerequisites import skip_outside_ci

CONFIG_TEMPLATE = """
[databases]
* = host={url.host} port={url.port} user={url.username}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {pool_size}
server_round_robin = 1
"""


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_pgbouncer(database_url, pool_size):
    """Yield the URL of `database_url` through a pool of `pool_size` server connections."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        skip_outside_ci("PgBouncer is not installed")
    url, port = make_url(database_url), find_free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PgBouncer refuses to run as root
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as config:
        config.write(CONFIG_TEMPLATE.format(url=url, port=port, pool_size=pool_size))
        config.flush()
        Path(config.name).chmod(0o644)
        with subprocess.Popen([program, config.name], user=user) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield str(url.set(port=port))
            finally:
                process.kill()
