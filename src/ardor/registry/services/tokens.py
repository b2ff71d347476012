"""Issues, revokes and looks up API tokens. Only their digests are stored."""

import hashlib
import secrets
import time

from ardor.catalog.identifier import is_domain
from ardor.catalog.serialization import format_time
from ardor.errors import InvalidArgument, NotFound, format_truncated
from ardor.policy.authorization import Caller, require_role
from ardor.registry.replica.consistency import ChangeCoordinator
from ardor.registry.replica.revocations import RevocationWatcher
from ardor.registry.services.requests import IssueToken
from ardor.registry.services.responses import IssuedToken, TokenSummary, format_optional_time
from ardor.store import governance
from ardor.store.records import StoredToken

_TOKEN_BYTES = 32
_SECONDS_PER_DAY = 86_400


def generate_token() -> str:
    return f"ardor_{secrets.token_urlsafe(_TOKEN_BYTES)}"


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class TokenService:
    def __init__(self, changes: ChangeCoordinator, revocations: RevocationWatcher) -> None:
        self._changes = changes
        self._revocations = revocations

    def get_caller(self, digest: str) -> Caller | None:
        """Return the caller whose token has `digest`, or None if no such token is active."""
        self._revocations.require_fresh()
        token = self._revocations.tokens.get(digest)
        if (
            token is None
            or token.revoked_at
            or token.suspended_at
            or token.expires_at <= time.time()
        ):
            return None
        return Caller(
            f"token:{token.name}",
            roles=frozenset(token.grants["roles"]),
            groups=frozenset(token.grants["groups"]),
            publishers=frozenset(token.grants["publishers"]),
        )

    def issue_token(self, caller: Caller, request: IssueToken) -> IssuedToken:
        """Create a token. Its secret appears in the result and nowhere else."""
        require_role(caller, "admin")
        publishers = [publisher.lower() for publisher in request.publishers]
        for publisher in publishers:
            if not is_domain(publisher):
                raise InvalidArgument(
                    f"the publisher {format_truncated(publisher)} is not a domain name, "
                    "such as acme.example"
                )
        if "publisher" in request.roles and not publishers:
            raise InvalidArgument(
                "the publisher role needs `publishers`; name the domains that the token covers"
            )
        secret = generate_token()
        with self._changes.apply_change(wait_for_index=False) as change:
            token = governance.add_token(
                change,
                digest=hash_token(secret),
                name=request.name,
                grants={"roles": request.roles, "groups": request.groups, "publishers": publishers},
                expires_at=change.now + request.days * _SECONDS_PER_DAY,
            )
            summary = _summarize_token(token).model_dump()
            change.record_event(caller, "token.issue", summary)
        return IssuedToken(**summary, token=secret)

    def revoke_token(self, caller: Caller, token_id: int) -> TokenSummary:
        """Revoke `token_id`. Raise `NotFound` if it is unknown or already revoked."""
        require_role(caller, "admin")
        with self._changes.apply_change(wait_for_index=False) as change:
            token = governance.revoke_token(change, token_id)
            if token is None:
                raise NotFound(f"there is no active token {token_id}; see `ardor tokens list`")
            change.record_event(caller, "token.revoke", {"id": token_id, "name": token.name})
        return _summarize_token(token)

    def confirm_token(self, caller: Caller, token_id: int) -> TokenSummary:
        """Reactivate `token_id`, which a restore has suspended."""
        require_role(caller, "admin")
        with self._changes.apply_change(wait_for_index=False) as change:
            token = governance.confirm_token(change, token_id)
            if token is None:
                raise NotFound(f"token {token_id} is not suspended; see `ardor tokens list`")
            change.record_event(caller, "token.confirm", {"id": token_id, "name": token.name})
        return _summarize_token(token)

    def list_tokens(self, caller: Caller) -> list[TokenSummary]:
        require_role(caller, "admin")
        return [_summarize_token(token) for token in self._revocations.tokens.values()]


def _summarize_token(token: StoredToken) -> TokenSummary:
    return TokenSummary(
        id=token.id,
        name=token.name,
        **token.grants,
        expires_at=format_time(token.expires_at),
        revoked_at=format_optional_time(token.revoked_at),
        suspended_at=format_optional_time(token.suspended_at),
    )
