"""Reads, replaces and previews the policy. It is stored, so all replicas enforce the same one."""

import logging
from pathlib import Path

from ardor.catalog.entry import compute_digest
from ardor.config import read_text
from ardor.errors import InvalidArgument
from ardor.policy.authorization import SYSTEM, Caller, require_role
from ardor.policy.rules import Policy
from ardor.registry.replica.consistency import ChangeCoordinator
from ardor.registry.replica.inspector import ReplicaInspector
from ardor.registry.replica.revocations import RevocationWatcher
from ardor.registry.services.responses import PolicyPreview
from ardor.store import governance
from ardor.store.changelog import Change, begin_change, read_head
from ardor.store.database import Database

log = logging.getLogger("ardor")

_MAX_PREVIEW_ENTRIES = 200


class PolicyService:
    def __init__(
        self,
        database: Database,
        file: Path | None,
        changes: ChangeCoordinator,
        inspector: ReplicaInspector,
        revocations: RevocationWatcher,
    ) -> None:
        self._database = database
        self._file = file
        self._changes = changes
        self._inspector = inspector
        self._revocations = revocations
        self._loaded_text: str | None = None
        self._last_read_text: str | None = None
        self._reload_count = 0
        self.file_error: str | None = None
        """Why the policy file is not the active policy."""

    def load_file(self) -> None:
        """Load the file at startup. Raise `InvalidArgument` if it is invalid and none is stored."""
        self.watch_file(debounce=False)
        if self.file_error and not self.get_policy_text(SYSTEM):
            raise InvalidArgument(self.file_error)

    def watch_file(self, *, debounce: bool = True) -> None:
        """Store the policy file if it has changed, or set `file_error` if it is invalid.

        With `debounce`, wait for two equal reads, because the file may be partially written.
        """
        if self._file is None:
            return
        if (reload_count := self._revocations.reload_count) != self._reload_count:
            self._reload_count, self._loaded_text = (
                reload_count,
                None,
            )  # the stored policy may be older
        try:
            text = _read_policy_file(self._file)
            previous_text, self._last_read_text = self._last_read_text, text
            if text != self._loaded_text and (text == previous_text or not debounce):
                Policy.parse(text)
                with begin_change(self._database) as change:
                    _store_policy(change, SYSTEM, text)
                self._loaded_text = text
            if text == self._loaded_text:
                self.file_error = None
        except InvalidArgument as error:
            message = f"{self._file}: {error}"
            if message != self.file_error:
                log.error(
                    "the policy file is invalid, so the previous policy stays active: %s", message
                )
            self.file_error = message

    def get_policy_text(self, caller: Caller) -> str:
        require_role(caller, "curator")
        with self._database.begin_read() as connection:
            return read_head(connection).policy

    def replace_policy(self, caller: Caller, text: str) -> None:
        """Activate `text`. Raise `InvalidArgument` if it is invalid or a policy file is set."""
        require_role(caller, "admin")
        if self._file:
            raise InvalidArgument(
                "this registry reads its policy from governance.policy_file; edit that file"
            )
        Policy.parse(text)
        with self._changes.apply_change() as change:
            _store_policy(change, caller, text)

    def preview_policy(self, caller: Caller, text: str) -> PolicyPreview:
        """Return what the policy `text` would hide from, or reveal to, a reader in no group."""
        require_role(caller, "curator")
        preview = self._inspector.preview_policy(Policy.parse(text), _MAX_PREVIEW_ENTRIES)
        return PolicyPreview.model_validate(preview)


def _read_policy_file(file: Path) -> str:
    try:
        return read_text(file)
    except OSError as error:
        raise InvalidArgument(f"it cannot be read: {error.strerror}") from None


def _store_policy(change: Change, caller: Caller, text: str) -> None:
    if text != read_head(change.connection).policy:
        governance.set_policy(change, text)
        change.record_event(
            caller, "policy.change", {"digest": compute_digest(text.encode()), "policy": text}
        )
