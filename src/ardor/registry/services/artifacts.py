"""Serves the artifacts that came from local files and submissions.

An artifact that was fetched is never served: the fetch may have used a source's credential, or
have reached a private network.
"""

from ardor.errors import NotFound, format_truncated
from ardor.policy.authorization import Caller, require_role
from ardor.registry.replica.reader import ReaderFactory
from ardor.store import sources
from ardor.store.database import Database


class ArtifactService:
    def __init__(self, database: Database, open_reader: ReaderFactory) -> None:
        self._database = database
        self._open_reader = open_reader

    def load_artifact(self, caller: Caller, digest: str) -> bytes:
        """Return the artifact with `digest`.

        Raises `NotFound` unless it is the hosted artifact of an entry that `caller` may see.
        """
        require_role(caller, "reader")
        for source_id in self._open_reader(caller).find_hosting_sources(digest):
            if (content := sources.load_blob(self._database, source_id, digest)) is not None:
                return content
        raise NotFound(f"this registry hosts no artifact {format_truncated(digest)}")
