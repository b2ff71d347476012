"""The read operations of the MCP registry API, over this registry's MCP entries."""

import base64
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from datetime import datetime
from itertools import islice

import msgspec

from ardor.catalog.serialization import Json, format_time
from ardor.crawl.mcp_registry import OFFICIAL_META_KEY
from ardor.errors import InvalidArgument, NotFound, format_truncated
from ardor.policy.authorization import ANONYMOUS, Caller, has_role
from ardor.registry.replica.mcp_servers import McpServerIndex, ServerVersion
from ardor.registry.server_json import SCHEMA_URL, ServerJson
from ardor.store.audit import hash_chain
from ardor.store.changelog import read_keys_changed_after
from ardor.store.database import Database

MAX_PAGE_SIZE = 100
LATEST_VERSION = "latest"

_IRRELEVANT_ACTIONS = ("audit.", "session.", "token.", "sources.refresh", "entry.submit")
"""Prefixes of audit actions that change a listing only through the entries in the change log."""

_Cursor = tuple[str, str, str]
"""The name and version of the previous page's last item, and the search text."""


class McpRegistryService:
    """An anonymous caller sees only published entries, because any web page can call this API."""

    def __init__(self, database: Database, index: McpServerIndex) -> None:
        self._database, self._index = database, index

    def list_servers(
        self,
        caller: Caller,
        *,
        limit: int,
        cursor: str = "",
        search: str = "",
        version: str = "",
        updated_since: datetime | None = None,
        include_deleted: bool | None = None,
    ) -> Json:
        """Return a page of the server versions whose name contains `search`."""
        if updated_since and include_deleted is False:
            raise InvalidArgument("updated_since lists deletions; omit include_deleted=false")
        include_deleted = bool(include_deleted or updated_since)
        last_name, last_version, cursor_search = _decode_cursor(cursor) if cursor else ("", "", "")
        search = (search or cursor_search).lower()  # VS Code sends it with the first page only
        versions = self._list_versions(caller)
        start = bisect_right(versions, (last_name, last_version), key=_get_sort_key)
        is_updated = self._create_update_filter(updated_since)
        matches = (
            item
            for item in islice(versions, start, None)
            if search in item.record.name.lower()
            and _is_match(item, version, include_deleted)
            and is_updated(item)
        )
        page = [*islice(matches, min(limit, MAX_PAGE_SIZE))]
        response = _render_list(page)
        if next(matches, None):
            response["metadata"]["nextCursor"] = _encode_cursor((*_get_sort_key(page[-1]), search))
        return response

    def list_server_versions(self, caller: Caller, name: str, include_deleted: bool) -> Json:
        """Return every version of `name`, the latest first. Raise `NotFound` if there is none."""
        versions = self._find_versions(caller, name, "", include_deleted)
        versions.sort(key=lambda item: (item.is_latest, item.record.published_at), reverse=True)
        return _render_list(versions)

    def get_server_version(
        self, caller: Caller, name: str, version: str, include_deleted: bool
    ) -> Json:
        """Return `version` of `name`, which may be `latest`, or raise `NotFound`."""
        return _render_version(self._find_versions(caller, name, version, include_deleted)[0])

    def _list_versions(self, caller: Caller) -> list[ServerVersion]:
        if caller.id == ANONYMOUS.id or not has_role(caller, "reader"):
            return self._index.list_versions(ANONYMOUS, only_published=True)
        return self._index.list_versions(caller, only_published=False)

    def _find_versions(
        self, caller: Caller, name: str, version: str, include_deleted: bool
    ) -> list[ServerVersion]:
        versions = self._list_versions(caller)
        start = bisect_left(versions, name, key=lambda item: item.record.name)
        end = bisect_right(versions, name, key=lambda item: item.record.name)
        if matches := [
            item for item in versions[start:end] if _is_match(item, version, include_deleted)
        ]:
            return matches
        suffix = f" with version {format_truncated(version)}" if version else ""
        raise NotFound(f"this registry has no MCP server {format_truncated(name)}{suffix}")

    def _create_update_filter(self, since: datetime | None) -> Callable[[ServerVersion], bool]:
        """Return a predicate that is True for each version that may have changed after `since`.

        An entry can change without a new `updatedAt`, so the change log decides. An audit event,
        such as a revocation or a policy change, can affect every entry.
        """
        if since is None:
            return lambda _: True
        timestamp = since.timestamp()
        with self._database.begin_read() as connection:
            keys = read_keys_changed_after(connection, timestamp)
            last_event_at = hash_chain.get_last_timestamp(connection, _IRRELEVANT_ACTIONS)
        if keys is None or (last_event_at and last_event_at > timestamp):
            return lambda _: True
        return lambda item: item.record.key in keys or item.record.updated_at > timestamp


def _get_sort_key(item: ServerVersion) -> tuple[str, str]:
    return item.record.name, item.record.version


def _is_match(item: ServerVersion, version: str, include_deleted: bool) -> bool:
    if item.status == "deleted" and not include_deleted:
        return False
    return item.is_latest if version == LATEST_VERSION else version in ("", item.record.version)


def _render_list(versions: list[ServerVersion]) -> Json:
    # A removed or hidden entry has no `deleted` item, so a mirror must always list in full.
    metadata = {"count": len(versions), "listsAllDeletions": False}
    return {"servers": [*map(_render_version, versions)], "metadata": metadata}


def _render_version(item: ServerVersion) -> Json:
    """Render `item`. A revoked version has no remote or package that a client could install."""
    record = item.record
    server: ServerJson | msgspec.Raw = record.document
    if item.status == "deleted":
        server = ServerJson(SCHEMA_URL, record.name, "This version is revoked.", record.version)
    status = {
        "status": item.status,
        "publishedAt": format_time(record.published_at),
        "updatedAt": format_time(record.updated_at),
        "isLatest": item.is_latest,
    }
    return {"server": server, "_meta": {OFFICIAL_META_KEY: status}}


def _encode_cursor(cursor: _Cursor) -> str:
    """Encode `cursor` as base64url without padding, because VS Code does not URL-encode it."""
    return base64.urlsafe_b64encode(msgspec.json.encode(cursor)).decode().rstrip("=")


def _decode_cursor(text: str) -> _Cursor:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{text}=="), type=_Cursor)
    except ValueError:
        raise InvalidArgument("the cursor is invalid; start again without one") from None
