"""Reads for the console that the ARD API does not offer."""

from typing import NamedTuple

from ardor.catalog import wire
from ardor.catalog.entry import ArtifactPart
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json
from ardor.catalog.tools import Tool
from ardor.errors import NotFound, Unavailable
from ardor.policy.authorization import Caller, has_role, require_role
from ardor.registry.copy_admission import build_served_entry
from ardor.registry.query_filters import read_conditions
from ardor.registry.replica.reader import ReaderFactory
from ardor.registry.services.browse import BrowseService, select_matches
from ardor.registry.services.review import admit_stored_entry
from ardor.settings import Settings
from ardor.store import sources
from ardor.store.database import Database
from ardor.trust.verdict import Verdict

_MAX_LISTED_VERSIONS = 50


class EntryDetails(NamedTuple):
    """An entry with its parts, checks and source."""

    entry: Json
    """The entry as it is served."""
    versions: list[Json]
    """Every version that this caller may see, the latest first."""
    parts: tuple[ArtifactPart, ...]
    """The parts of its artifact that are not tools."""
    tools: list[Tool]
    """The tools that this caller may see."""
    hidden_tool_count: int
    content: bytes | None
    """The stored bytes of a linked artifact. They may be private, so never display them."""
    verdict: Verdict
    host: Json | None
    first_seen: float
    source_kind: str
    source: str | None
    """The source's location. Only curators get it, because it may be a path on the server."""


class DetailService:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        open_reader: ReaderFactory,
        browse_service: BrowseService,
    ) -> None:
        self._database = database
        self._settings = settings
        self._open_reader = open_reader
        self._browse_service = browse_service

    def list_page(self, caller: Caller, filter: wire.Filter, offset: int, limit: int) -> list[Json]:
        """Return a page of the searchable entries that match `filter`, sorted by name."""
        require_role(caller, "reader")
        conditions = read_conditions(wire.Query(filter=filter), self._settings.limits)
        reader = self._open_reader(caller)
        selection = reader.select_searchable(conditions)
        return reader.list_page(selection, "displayName", False, offset, limit)

    def count_values(
        self, caller: Caller, query: wire.Query, fields: list[str]
    ) -> dict[str, dict[str, int]]:
        """Return the count of every value of each of `fields`, among the matches of `query`."""
        require_role(caller, "reader")
        conditions = read_conditions(query, self._settings.limits)
        reader = self._open_reader(caller)
        selection = select_matches(reader, conditions, query.text)
        return {field: reader.count_facet(selection, field) for field in fields}

    def get_details(
        self, caller: Caller, identifier: str, version: str | None = None
    ) -> EntryDetails:
        """Return the details of the entry that `BrowseService.look_up_entry` finds.

        Raises `Unavailable` if the entry has changed in the store and is not indexed yet.
        """
        entry = self._browse_service.look_up_entry(caller, identifier, version)
        key, version = parse_identifier(identifier).key, entry.get("version", "")
        reader = self._open_reader(caller)
        indexed = [
            document | {"ardor": None} for document in reader.list_indexed_documents(key, version)
        ]
        if not indexed:
            raise NotFound(f"this registry has no {identifier}")
        with self._database.begin_read() as connection:
            _, copies, sources_by_id = admit_stored_entry(connection, key, self._settings)
        # The store may be ahead of the view, with content that this caller may not see.
        for copy in copies:
            document = build_served_entry(copy.entry, {}, reader.now) | {"ardor": None}
            if copy.state == "served" and document in indexed:
                source, digest = sources_by_id[copy.source_id], copy.entry.verdict.artifact_digest
                tools, hidden_tool_count = reader.list_tools(key, version)
                parts = copy.entry.parts
                return EntryDetails(
                    entry,
                    reader.list_versions(key, _MAX_LISTED_VERSIONS),
                    parts[: max(len(parts) - len(tools) - hidden_tool_count, 0)],
                    tools,
                    hidden_tool_count,
                    sources.load_blob(self._database, copy.source_id, digest) if digest else None,
                    copy.entry.verdict.apply_expiry(reader.now),
                    copy.entry.host,
                    copy.first_seen,
                    source.kind,
                    source.location if has_role(caller, "curator") else None,
                )
        raise Unavailable(f"{identifier} is being updated; try again in a moment")
