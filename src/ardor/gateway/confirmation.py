"""Asks the person at the MCP host to confirm a call, through elicitation.

Before protocol version 2026-07-28 the gateway sends a request. From that version on it returns the
prompt, and the host repeats the call with the answer and a single-use state token.
"""

import json
import secrets
from typing import Any, NamedTuple

from cachetools import TTLCache
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ardor.client.model_output import sanitize_line
from ardor.client.resource import GateRefusal
from ardor.client.tool_gate import ToolConfirmation, compute_arguments_digest
from ardor.trust.verdict import Check

_MAX_PENDING_PROMPTS = 1_000
_PROMPT_TIMEOUT_SECONDS = 600
_MAX_LINE_LENGTH = 300
_MAX_VALUE_LENGTH = 1_000
_REQUEST_KEY = "confirmation"
_FORM_SCHEMA = {"type": "object", "properties": {}}
_FORM_CAPABILITY = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)

type _RequestKey = tuple[str, str, str, tuple[str, ...]]


class InputRequired(Exception):
    """The call ends with `result`, which asks the host to prompt and then repeat it."""

    def __init__(self, result: types.InputRequiredResult) -> None:
        self.result = result


class _PendingPrompt(NamedTuple):
    request_key: _RequestKey
    earlier_answers: dict[_RequestKey, bool]


class PendingPrompts(TTLCache[str, _PendingPrompt]):
    """One caller's unanswered prompts, by state token."""

    def __init__(self) -> None:
        super().__init__(_MAX_PENDING_PROMPTS, _PROMPT_TIMEOUT_SECONDS)


class ConfirmationPrompt:
    """The confirmation callback of the one `tools/call` request in `context` and `params`."""

    def __init__(
        self,
        context: ServerRequestContext[Any],
        params: types.CallToolRequestParams,
        pending_prompts: PendingPrompts,
    ) -> None:
        self._context, self._pending_prompts = context, pending_prompts
        self._answers: dict[_RequestKey, bool] = {}
        if params.request_state and (prompt := pending_prompts.pop(params.request_state, None)):
            answer = (params.input_responses or {}).get(_REQUEST_KEY)
            self._answers = prompt.earlier_answers | {prompt.request_key: _is_accepted(answer)}

    async def __call__(self, request: ToolConfirmation) -> bool:
        """Return the person's answer.

        Raises `InputRequired`, or `GateRefusal` if the host does not support elicitation.
        """
        digest = compute_arguments_digest(request.arguments)
        key = (request.identifier, request.tool, digest, request.reasons)
        if key in self._answers:
            return self._answers[key]
        session, message = self._context.session, _format_prompt(request)
        if not session.check_client_capability(_FORM_CAPABILITY):
            detail = (
                f"a person must confirm it ({'; '.join(request.reasons)}), "
                "but this MCP host does not support elicitation"
            )
            check = Check("confirmation", "incomplete", detail)
            raise GateRefusal(request.identifier, [check], request.tool)
        if self._context.protocol_version in MODERN_PROTOCOL_VERSIONS:
            token = secrets.token_urlsafe()
            self._pending_prompts[token] = _PendingPrompt(key, self._answers)
            params = types.ElicitRequestFormParams(message=message, requested_schema=_FORM_SCHEMA)
            requests = {_REQUEST_KEY: types.ElicitRequest(params=params)}
            raise InputRequired(
                types.InputRequiredResult(input_requests=requests, request_state=token)
            )
        try:
            answer = await session.elicit_form(message, _FORM_SCHEMA, self._context.request_id)
        except MCPError:
            return False
        return _is_accepted(answer)


def _is_accepted(answer: object) -> bool:
    return isinstance(answer, types.ElicitResult) and answer.action == "accept"


def _format_prompt(request: ToolConfirmation) -> str:
    """Give each argument a line, so that a long value cannot hide the others."""

    def format_value(value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)
        text = text if text.isprintable() else json.dumps(value)
        omitted_count = len(text) - _MAX_VALUE_LENGTH
        suffix = f"… ({omitted_count:,} more characters)" if omitted_count > 0 else ""
        return text[:_MAX_VALUE_LENGTH] + suffix

    lines = [
        f"Allow a call to {format_value(request.tool)} of {format_value(request.identifier)}?",
        *(f"Reason: {sanitize_line(reason, _MAX_LINE_LENGTH)}" for reason in request.reasons),
        *(
            f"{format_value(key)}: {format_value(value)}"
            for key, value in request.arguments.items()
        ),
    ]
    return "\n".join(lines)
