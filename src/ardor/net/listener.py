"""The listening socket of a registry or a gateway."""

import socket

from ardor.errors import InvalidArgument

KEEP_ALIVE_SECONDS = 75
"""Longer than that of clients and proxies, so that they close an idle connection first."""
_LISTEN_BACKLOG = 2048


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. Raise `InvalidArgument` if the address is unavailable."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_LISTEN_BACKLOG)
    except OSError as error:
        raise InvalidArgument(
            f"cannot listen on {host} port {port} ({error.strerror}); "
            "choose another with --host or --port"
        ) from None
