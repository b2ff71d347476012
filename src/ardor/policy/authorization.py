"""Callers and role checks.

Each service method checks its own role, so the result is the same through every interface.
"""

from typing import NamedTuple

from ardor.errors import PermissionDenied, Unauthenticated
from ardor.settings import Role


class Caller(NamedTuple):
    """The identity behind a request. Policy rules see all but `name` as `caller`."""

    id: str = "anonymous"
    roles: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    publishers: frozenset[str] = frozenset()
    """The publishers for which this caller may submit entries."""
    name: str = ""
    """The user's name according to the identity provider. It is neither unique nor verified."""


ANONYMOUS = Caller()
ADMIN = Caller("admin", frozenset({"admin"}))
SYSTEM = Caller("system", frozenset({"admin"}))
"""The registry itself, when it applies its settings."""


def format_caller(caller_id: str, name: str | None) -> str:
    """Return `caller_id`, preceded by the user's `name` if there is one."""
    return f"{name} ({caller_id})" if name else caller_id


def has_role(caller: Caller, role: Role) -> bool:
    """Return True if `caller` has `role`. `admin` implies every role, and `curator` can read."""
    roles = caller.roles
    return role in roles or "admin" in roles or (role == "reader" and "curator" in roles)


def require_role(caller: Caller, role: Role) -> None:
    """Raise unless `caller` has `role`: `Unauthenticated` if anonymous, else `PermissionDenied`."""
    if has_role(caller, role):
        return
    if caller.id == ANONYMOUS.id:
        hint = "; server.public = true opens a registry to anyone" if role == "reader" else ""
        raise Unauthenticated(
            f"this operation needs a token with the {role} role: set ARDOR_TOKEN{hint}"
        )
    raise PermissionDenied(f"this operation needs the {role} role, which {caller.id} does not have")


def require_publisher(caller: Caller, publisher: str) -> None:
    """Raise as `require_role` does unless `caller` may submit entries for `publisher`.

    A token covers the publishers that it lists and their subdomains. Only an admin may submit
    an identifier without a publisher.
    """
    require_role(caller, "publisher")
    is_covered = any(f".{publisher}".endswith(f".{domain}") for domain in caller.publishers)
    if not is_covered and not has_role(caller, "admin"):
        raise PermissionDenied(
            f"{caller.id} may not publish for {publisher or 'an identifier without a publisher'}"
        )
