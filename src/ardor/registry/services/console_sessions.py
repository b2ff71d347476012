"""Tracks which console sessions are open.

Each start and end is an audit event, so every replica sees it. As with API tokens, only a digest is
stored, so read access to the database is not enough to create a session.
"""

import json

from ardor.policy.authorization import Caller
from ardor.store.audit import hash_chain
from ardor.store.changelog import begin_change, read_head
from ardor.store.database import Database

_START_ACTION, _END_ACTION = "session.start", "session.end"


class SessionStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def start_session(self, caller: Caller, digest: str) -> int:
        """Open the session `digest`, and return the number of its audit event."""
        detail = {"session": digest, "groups": sorted(caller.groups)}
        with begin_change(self._database) as change:
            change.record_event(caller, _START_ACTION, detail)
            return read_head(change.connection).act

    def end_session(self, caller: Caller, digest: str) -> None:
        with begin_change(self._database) as change:
            change.record_event(caller, _END_ACTION, {"session": digest})

    def load_groups(self, digest: str, start_event_number: int) -> list[str] | None:
        """Return the caller's groups at the start of the session `digest`, or None if it has ended.

        A sign-out ends a session, and so does a restore, which may have rolled one back.
        """
        with self._database.begin_read() as connection:
            events = hash_chain.find_events(connection, {"session": digest}, start_event_number)
        if [event.action for event in events] != [_START_ACTION]:
            return None
        groups: list[str] = json.loads(events[0].detail).get("groups", [])
        return groups
