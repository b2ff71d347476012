"""Decides whether a caller may call a tool now, from the revocations and the policy."""

import msgspec

from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json
from ardor.catalog.tool_calls import ToolCheck, ToolCheckRequest, ToolCheckResponse, ToolDecision
from ardor.catalog.tools import to_storable_object
from ardor.errors import InvalidArgument
from ardor.policy.authorization import Caller, require_role
from ardor.policy.rules import PolicyDecision
from ardor.registry.replica.reader import ReaderFactory, ScopedReader
from ardor.registry.services.revocations import RevocationService


class ToolCheckService:
    def __init__(self, open_reader: ReaderFactory, revocations: RevocationService) -> None:
        self._open_reader, self._revocations = open_reader, revocations

    def check_tools(self, caller: Caller, request: ToolCheckRequest) -> ToolCheckResponse:
        """Return a decision for each tool. A hidden entry gets the decision of an unknown one."""
        require_role(caller, "reader")
        reader = self._open_reader(caller)
        return ToolCheckResponse(
            decisions=[self._check_tool(reader, check) for check in request.tools]
        )

    def _check_tool(self, reader: ScopedReader, check: ToolCheck) -> ToolDecision:
        key = parse_identifier(check.identifier).key
        revocation = self._revocations.check_revocation(
            reader.caller, key, check.version, check.digests, check.keys, check.name
        )
        entry_confirm = reader.find_confirmation_rules(key, check.version)
        decision = PolicyDecision()
        if entry_confirm is not None:
            decision = reader.evaluate_tool(key, check.version, check)
        elif check.entry is not None:
            entry = _parse_entry(check.entry) | {"identifier": key}
            decision = reader.policy.evaluate_tool(entry, check, reader.caller, reader.now)
        return ToolDecision(
            served=entry_confirm is not None,
            revoked=(revocation.reason or "no reason is given") if revocation.revoked else None,
            denied=dict(decision.denied),
            confirm=dict(decision.confirm),
            needs_entry=bool(reader.policy.tool_rules)
            and entry_confirm is None
            and check.entry is None,
            entry_confirm=entry_confirm or [],
        )


def _parse_entry(text: str) -> Json:
    try:
        entry = to_storable_object(msgspec.json.decode(text))
    except ValueError, RecursionError:
        entry = {}
    if not entry:
        raise InvalidArgument("`entry` is not the JSON text of an entry, or it nests too deeply")
    return entry
