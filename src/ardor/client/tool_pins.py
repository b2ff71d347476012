"""Compares the tools of a running MCP server with the approved ones.

- If the card lists tools, no other tool is approved, and each member that it states must match.
- Whatever the card omits is pinned by the first connection, unless screening flags it.
- A later difference from those pins is stored as a pending change, until a person accepts it.
"""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json, get_first_text, to_list, to_object
from ardor.client.files import read_json_object, write_json_object
from ardor.client.lock_file import LockFile, Pin
from ardor.client.resource import Report
from ardor.client.tool_definitions import (
    PINNED_MEMBERS,
    compute_tool_digest,
    compute_tool_digests,
    is_schema_match,
)
from ardor.errors import InvalidArgument
from ardor.policy.screening import screen_entry

log = logging.getLogger("ardor.client")

_PENDING_SUFFIX = ".pending"
_ANNOTATION_NAMES = ("title", "readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")
_ACCEPT_HINT = "a person can review it with `ardor lock accept`"
_CARD_HINT = "the card must be updated and approved first"

_unsaved_records: dict[Path, ToolRecord] = {}
"""Records that could not be written. They bind until this process exits."""


class ToolComparison(NamedTuple):
    """The tools of a running server, by name."""

    approved: dict[str, Json]
    """The definitions that may be offered and called."""
    violations: dict[str, str]
    """Why each other tool is not approved."""


class ToolRecord(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A file of pinned or of pending definitions."""

    identifier: str
    scope: str
    """The digest of the card, or the path of the client config, that describes the server."""
    tools: dict[str, Json]
    lock_file: str = ""
    """The lock file that holds the pins too, if there is one."""


class ToolPins:
    """The approved tools of the server `identifier`, as the card or config `scope` describes it."""

    def __init__(
        self,
        identifier: str,
        scope: str,
        card_tools: Iterable[Any] = (),
        lock_file: Path | None = None,
    ) -> None:
        self.identifier, self.scope = identifier, scope
        self._card_tools = {tool["name"]: tool for tool in map(_read_card_tool, card_tools)}
        self._card_tools.pop("", None)
        self._lock_file = None if self._card_tools else lock_file
        key = compute_digest(f"{identifier} {scope}".encode(errors="replace")).partition(":")[2]
        self._path = _get_pins_directory() / f"{key}.json"
        self._pending_path = self._path.with_suffix(_PENDING_SUFFIX)

    @classmethod
    def from_report(cls, report: Report, lock_file: Path | None = None) -> Self:
        """Return the pins of `report`'s server. Those in `lock_file` take precedence."""
        return cls(report.identifier, report.digest, read_card_tools(report).values(), lock_file)

    def load_definitions(self) -> dict[str, Json]:
        """Return the definitions that were pinned on this machine, by name."""
        record = _read_record(self._path)
        return record.tools if record else {}

    def compare_tools(self, live_tools: Iterable[Json]) -> ToolComparison:
        """Compare the complete listing `live_tools` with the card and the pins, and update both.

        Raises `InvalidArgument` if a file of pins is invalid.
        """
        approved, violations, unlisted = {}, {}, {}
        for tool in live_tools:
            name, card_tool = tool["name"], self._card_tools.get(tool["name"], {})
            if self._card_tools and not card_tool:
                violations[name] = f"the approved card does not list it; {_CARD_HINT}"
            elif members := ", ".join(iter_card_mismatches(card_tool, tool)):
                violations[name] = f"it differs from the approved card in {members}; {_CARD_HINT}"
            elif "inputSchema" in card_tool:
                approved[name] = card_tool
            else:
                unlisted[name] = tool
        if unlisted or not self._card_tools:
            violations |= self._compare_with_pins(unlisted)
        approved |= {name: tool for name, tool in unlisted.items() if name not in violations}
        return ToolComparison(approved, violations)

    def save_definitions(self, tools: dict[str, Json]) -> None:
        """Pin `tools`, in addition to the tools of other names."""
        _write_record(self._path, self._create_record(self.load_definitions() | tools))
        if self._lock_file and (pin := self._find_lock_pin()):
            digests = dict(sorted((pin.tools | compute_tool_digests(tools.values())).items()))
            if digests != pin.tools:
                LockFile(self._lock_file).save_pin(self.identifier, replace(pin, tools=digests))

    def _compare_with_pins(self, tools: dict[str, Json]) -> dict[str, str]:
        record, lock_pin = _read_record(self._path), self._find_lock_pin()
        stored_digests = compute_tool_digests(record.tools.values()) if record else {}
        digests = (lock_pin and lock_pin.tools) or stored_digests
        is_first_use = not (record or digests)
        violations = {}
        for name, tool in tools.items():
            if name in digests:
                if digests[name] != compute_tool_digest(tool):
                    violations[name] = f"it has changed since it was pinned; {_ACCEPT_HINT}"
            elif not (is_first_use or self._card_tools):
                violations[name] = f"it is new since the server was pinned; {_ACCEPT_HINT}"
            elif flags := ", ".join(reason.code for reason in screen_entry(tool)):
                violations[name] = f"screening flagged it ({flags}); {_ACCEPT_HINT}"
        has_new_pins = bool(tools.keys() - digests.keys() - violations.keys())
        if is_first_use or has_new_pins or (lock_pin and not lock_pin.tools):
            self.save_definitions({name: tools[name] for name in tools if name not in violations})
        self._save_pending({name: tools[name] for name in violations})
        return violations

    def _save_pending(self, tools: dict[str, Json]) -> None:
        record = self._create_record(tools) if tools else None
        if record != _read_record(self._pending_path):
            _write_record(self._pending_path, record)

    def _find_lock_pin(self) -> Pin | None:
        pin = LockFile(self._lock_file).pins.get(self.identifier) if self._lock_file else None
        return pin if pin and pin.digest == self.scope else None

    def _create_record(self, tools: dict[str, Json]) -> ToolRecord:
        lock_file = str(self._lock_file.absolute()) if self._lock_file else ""
        return ToolRecord(self.identifier, self.scope, tools, lock_file)


class PendingChange(NamedTuple):
    """New or changed definitions of one server, as a connection last saw them."""

    pins: ToolPins
    tools: dict[str, Json]
    path: Path

    def accept_tools(self) -> None:
        """Pin exactly `tools`, whatever the server lists by now."""
        self.pins.save_definitions(self.tools)
        self.path.unlink(missing_ok=True)


def load_pending_changes() -> list[PendingChange]:
    """Return the changes on this machine that await review, sorted by identifier."""
    changes = []
    for path in _get_pins_directory().glob(f"*{_PENDING_SUFFIX}"):
        if record := _read_record(path):
            lock_file = Path(record.lock_file) if record.lock_file else None
            pins = ToolPins(record.identifier, record.scope, lock_file=lock_file)
            changes.append(PendingChange(pins, record.tools, path))
    return sorted(changes, key=lambda change: (change.pins.identifier, change.pins.scope))


def get_state_directory() -> Path:
    """Return the user's directory for Ardor's client-side state, following the XDG convention."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "ardor"


def _get_pins_directory() -> Path:
    return get_state_directory() / "tool-pins"


def read_card_tools(report: Report) -> dict[str, Json]:
    """Return the pinned members of each tool that the card in `report` lists, by name."""
    items = to_list(report.artifact.document.get("tools"))
    if items == ["dynamic"]:  # The marker of an early draft of the card format.
        return {}
    return {tool["name"]: tool for tool in map(_read_card_tool, items) if tool["name"]}


def _read_card_tool(item: Any) -> Json:
    """Return the pinned members that a card states, in the form of a live definition."""
    members = {"name": item} if isinstance(item, str) else to_object(item)
    annotations = to_object(members.get("annotations"))
    members = members | {
        "name": get_first_text(members.get("name")),
        "inputSchema": to_object(members.get("inputSchema") or members.get("input_schema")),
        "annotations": {
            name: annotations[name] for name in _ANNOTATION_NAMES if name in annotations
        },
    }
    return {"name": ""} | {name: members[name] for name in PINNED_MEMBERS if members.get(name)}


def iter_card_mismatches(card_tool: Json, live_tool: Json) -> Iterator[str]:
    """Yield each member of `card_tool` that `live_tool` lacks or contradicts."""
    for name, expected in card_tool.items():
        actual = live_tool.get(name)
        if isinstance(expected, str):
            is_match = expected.split() == str(actual or "").split()
        elif name == "annotations":
            is_match = all(to_object(actual).get(key) == expected[key] for key in expected)
        else:
            is_match = expected == actual or is_schema_match(expected, actual)
        if not is_match:
            yield name


def _read_record(path: Path) -> ToolRecord | None:
    if path in _unsaved_records:
        return _unsaved_records[path]
    try:
        return msgspec.convert(read_json_object(path), ToolRecord) if path.exists() else None
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{path} is not a file of tool pins: {error}") from None


def _write_record(path: Path, record: ToolRecord | None) -> None:
    """Write `record` to `path`, or remove `path` if it is None."""
    _unsaved_records.pop(path, None)
    try:
        if record:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json_object(path, msgspec.to_builtins(record))
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Cannot write %s (%s); set XDG_STATE_HOME to keep pins", path, error.strerror)
        if record:
            _unsaved_records[path] = record
